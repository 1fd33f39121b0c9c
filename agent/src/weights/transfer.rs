//! Downloads one file, resuming after interruptions, and verifies its checksum.

use std::{
    fs,
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use http::{StatusCode, header::CONTENT_RANGE};
use llmgw_agent_core::weights::{File, Verifier};
use tokio_util::sync::CancellationToken;

use super::{
    error::FetchError,
    origin::{Backoff, Origin},
};
use crate::driver::blocking;

/// This many bytes are written and hashed at a time, on a blocking thread.
const BATCH_BYTES: usize = 4 << 20;

/// One entry's download. It is ended by its token and never dropped, so that no write outlives it.
pub(super) struct Transfer<'a> {
    pub(super) origin: &'a Origin,
    pub(super) revision: &'a str,
    pub(super) retry_for: Duration,
    pub(super) done_bytes: Arc<AtomicU64>,
    pub(super) cancellation: CancellationToken,
}

/// A partly downloaded file, and the checksum of its bytes so far.
struct PartialFile {
    path: PathBuf,
    file: fs::File,
    verifier: Verifier,
    length: u64,
    done_bytes: Arc<AtomicU64>,
}

impl Transfer<'_> {
    pub(super) async fn get(&self, mut file: File, path: PathBuf) -> Result<(), FetchError> {
        self.unless_cancelled(self.origin.complete(&mut file)).await?;
        loop {
            let own = file.clone();
            let place = path.clone();
            let done_bytes = self.done_bytes.clone();
            let cancellation = self.cancellation.clone();
            let partial = blocking(move || PartialFile::open(&own, &place, done_bytes, &cancellation)).await?;
            let was_resumed = partial.length > 0;
            let found = self.fill(partial, &file).await?.finish();
            if found == file.checksum.digest() {
                return Ok(());
            }
            self.done_bytes.fetch_sub(file.size, Ordering::Relaxed);
            tokio::fs::remove_file(&path).await.map_err(FetchError::at(&path))?;
            // A power cut may have spoiled what was there.
            if !was_resumed {
                return Err(FetchError::Checksum { expected: format!("{:.64}", file.checksum.digest()), found });
            }
        }
    }

    pub(super) async fn unless_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, FetchError>>,
    ) -> Result<T, FetchError> {
        self.cancellation.run_until_cancelled(work).await.unwrap_or(Err(FetchError::Cancelled))
    }

    async fn fill(&self, mut partial: PartialFile, file: &File) -> Result<Verifier, FetchError> {
        let mut backoff = Backoff::new(self.retry_for);
        while partial.length < file.size {
            let before = partial.length;
            let (extended, ending) = self.attempt(partial, file).await?;
            partial = extended;
            if partial.length > before {
                backoff = Backoff::new(self.retry_for);
            }
            if partial.length < file.size {
                let error = ending.err().unwrap_or(FetchError::Connection("the file ended early".into()));
                self.unless_cancelled(backoff.pause_after(error)).await?;
            }
        }
        Ok(partial.verifier)
    }

    /// The outer error is the disk's, and the inner one the connection's.
    async fn attempt(
        &self,
        mut partial: PartialFile,
        file: &File,
    ) -> Result<(PartialFile, Result<(), FetchError>), FetchError> {
        let mut response = match self.unless_cancelled(self.origin.read(self.revision, file, partial.length)).await {
            Ok(response) => response,
            Err(error) => return Ok((partial, Err(error))),
        };
        let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
        let start = range.and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
        // A server that ignores ranges sends the beginning again.
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { start } else { Some(0) };
        let mut to_skip = start
            .and_then(|start| partial.length.checked_sub(start))
            .ok_or(FetchError::InvalidResponse("it is of another range"))?;
        let mut batch = Vec::new();
        loop {
            let chunk = self.unless_cancelled(async { Ok(response.chunk().await?) }).await;
            if let Ok(Some(chunk)) = &chunk {
                let skipped = to_skip.min(chunk.len() as u64);
                to_skip -= skipped;
                batch.extend_from_slice(&chunk[skipped as usize..]);
                if partial.length + batch.len() as u64 > file.size {
                    return Err(FetchError::InvalidResponse("the file is longer than it is listed"));
                } else if batch.len() < BATCH_BYTES {
                    continue;
                }
            }
            (partial, batch) = blocking(move || partial.append(&batch).map(|()| (partial, batch))).await?;
            batch.clear();
            if !matches!(chunk, Ok(Some(_))) {
                return Ok((partial, chunk.map(drop)));
            }
        }
    }
}

impl PartialFile {
    /// Reads what is there already, since a hash cannot be saved.
    fn open(
        wanted: &File,
        path: &Path,
        done_bytes: Arc<AtomicU64>,
        cancellation: &CancellationToken,
    ) -> Result<Self, FetchError> {
        let open = || {
            if let Some(directory) = path.parent() {
                fs::create_dir_all(directory)?;
            }
            let file = fs::File::options().read(true).append(true).create(true).open(path)?;
            if file.metadata()?.len() > wanted.size {
                file.set_len(0)?;
            }
            Ok((file.metadata()?.len(), file))
        };
        let (present, file) = open().map_err(FetchError::at(path))?;
        let mut partial =
            Self { path: path.into(), file, verifier: wanted.checksum.verifier(wanted.size), length: 0, done_bytes };
        let mut batch = Vec::new();
        while partial.length < present {
            if cancellation.is_cancelled() {
                return Err(FetchError::Cancelled);
            }
            batch.resize((present - partial.length).min(BATCH_BYTES as u64) as usize, 0);
            partial.file.read_exact(&mut batch).map_err(FetchError::at(path))?;
            partial.count(&batch);
        }
        Ok(partial)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), FetchError> {
        self.file.write_all(bytes).map_err(FetchError::at(&self.path))?;
        self.count(bytes);
        Ok(())
    }

    fn count(&mut self, bytes: &[u8]) {
        self.verifier.update(bytes);
        self.length += bytes.len() as u64;
        self.done_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
    }
}
