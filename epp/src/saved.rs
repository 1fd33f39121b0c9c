//! Keeps the controller's last snapshot on disk, so that a picker can start while the controller is down.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use prost::Message;
use tokio::task::spawn_blocking;
use tracing::{info, warn};

pub(crate) struct SnapshotFile {
    /// The file's contents as a plural noun, such as `routes`. It is used in the file's name and in logs.
    what: &'static str,
    path: PathBuf,
    pub(crate) is_failing: bool,
}

impl SnapshotFile {
    pub(crate) fn new(directory: &Path, what: &'static str) -> Self {
        Self { what, path: directory.join(what).with_extension("bin"), is_failing: false }
    }

    fn header(&self) -> String {
        format!("llmgw {} 1\n", self.what)
    }

    /// Returns the snapshot and the time at which it was last known to be current.
    pub(crate) async fn load<M: Message + Default>(&self, max_age: Duration) -> Option<(M, SystemTime)> {
        let confirmed_at = tokio::fs::metadata(&self.path).await.and_then(|file| file.modified()).ok()?;
        let what = self.what;
        let age = confirmed_at.elapsed().unwrap_or_default();
        let bytes = tokio::fs::read(&self.path).await.ok()?;
        let message = bytes.strip_prefix(self.header().as_bytes()).and_then(|rest| M::decode(rest).ok());
        match &message {
            None => warn!(path = %self.path.display(), "saved {what} are damaged; waiting for the controller"),
            Some(_) if age > max_age => info!("saved {what} are too old; waiting for the controller"),
            Some(_) => info!(age_s = age.as_secs(), "starting from saved {what}"),
        }
        message.filter(|_| age <= max_age).map(|message| (message, confirmed_at))
    }

    /// Replaces the file atomically, and sets its modification time to `confirmed_at`. `encode` runs on a blocking
    /// thread.
    pub(crate) async fn save(&mut self, confirmed_at: SystemTime, encode: impl FnOnce() -> Vec<u8> + Send + 'static) {
        let path = self.path.clone();
        let header = self.header();
        let write = move || {
            let temporary = path.with_extension("tmp");
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
            file.write_all(header.as_bytes())?;
            file.write_all(&encode())?;
            file.set_modified(confirmed_at)?;
            file.sync_data()?;
            fs::rename(temporary, path)
        };
        let result = spawn_blocking(write).await.unwrap_or_else(|error| Err(io::Error::other(error)));
        let was_failing = std::mem::replace(&mut self.is_failing, result.is_err());
        if !was_failing && let Err(error) = result {
            warn!(path = %self.path.display(), %error, "{} cannot be saved", self.what);
        }
    }

    pub(crate) async fn remove(&self) {
        let _ = tokio::fs::remove_file(&self.path).await;
    }

    /// Updates the timestamp of a file whose content has not changed.
    pub(crate) async fn renew(&mut self, confirmed_at: SystemTime) {
        let path = self.path.clone();
        let renewed = spawn_blocking(move || File::open(path)?.set_modified(confirmed_at)).await;
        self.is_failing |= !matches!(renewed, Ok(Ok(())));
    }
}
