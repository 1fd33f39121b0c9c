//! The last routes on disk, so that a picker can start while the controller is away.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use llmgw_proto::v1::RouteSnapshot;
use prost::Message;
use tokio::{fs, io::AsyncWriteExt};
use tracing::{info, warn};

const HEADER: &[u8] = b"llmgw routes 1\n";

pub(crate) struct RouteCache {
    path: PathBuf,
    is_failing: bool,
}

impl RouteCache {
    pub(crate) fn in_directory(directory: &Path) -> Self {
        Self { path: directory.join("routes.bin"), is_failing: false }
    }

    pub(crate) async fn load(&self, max_age: Duration) -> Option<RouteSnapshot> {
        let age = fs::metadata(&self.path).await.and_then(|file| file.modified()).ok()?.elapsed().unwrap_or_default();
        let bytes = fs::read(&self.path).await.ok()?;
        let snapshot = bytes.strip_prefix(HEADER).and_then(|rest| RouteSnapshot::decode(rest).ok());
        match &snapshot {
            None => warn!(path = %self.path.display(), "saved routes are damaged; waiting for the controller"),
            Some(_) if age > max_age => info!("saved routes are too old; waiting for the controller"),
            Some(_) => info!(age_s = age.as_secs(), "starting from saved routes"),
        }
        snapshot.filter(|_| age <= max_age)
    }

    pub(crate) async fn save(&mut self, snapshot: &RouteSnapshot) {
        let result = self.write(snapshot).await;
        if let (false, Err(error)) = (std::mem::replace(&mut self.is_failing, result.is_err()), result) {
            warn!(path = %self.path.display(), %error, "routes cannot be saved");
        }
    }

    async fn write(&self, snapshot: &RouteSnapshot) -> io::Result<()> {
        let draft = self.path.with_extension("tmp");
        let mut file = fs::File::create(&draft).await?;
        file.write_all(&[HEADER, &snapshot.encode_to_vec()].concat()).await?;
        file.sync_data().await?;
        fs::rename(draft, &self.path).await
    }
}
