//! Saves the fleet's checkpoint as a file in the controller's state directory.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use llmgw_controller_core::Checkpoint;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    fleet: T,
}

/// The file that holds the fleet's checkpoint outside Kubernetes.
pub struct StateFile(PathBuf);

impl StateFile {
    /// Opens the state file, and returns it with the saved checkpoint, if any. A file that cannot be parsed is an error
    /// and is left untouched, since it holds the operator's cordons.
    pub fn open(directory: &Path) -> io::Result<(Self, Option<Checkpoint>)> {
        let path = directory.join("fleet.json");
        let fail = |why: String| io::Error::other(format!("{} {why}", path.display()));
        let damaged = |error| fail(format!("is damaged ({error}); delete it to start without its cordons"));
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((Self(path), None)),
            read => read.map_err(|error| fail(format!("cannot be read: {error}")))?,
        };
        let stored: Stored<serde_json::Value> = serde_json::from_slice(&bytes).map_err(damaged)?;
        if stored.format > FORMAT {
            return Err(fail("was written by a newer llmgw".into()));
        }
        let checkpoint = serde_json::from_value(stored.fleet).map_err(damaged)?;
        Ok((Self(path), Some(checkpoint)))
    }

    /// Blocks until the checkpoint would survive a power cut.
    pub(crate) fn save(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        let draft = self.0.with_extension("tmp");
        // Only the owner may read the file, since a profile's environment variables may hold secrets.
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(&Stored { format: FORMAT, fleet: checkpoint })?)?;
        file.sync_data()?;
        fs::rename(draft, &self.0)?;
        if let Some(directory) = self.0.parent() {
            File::open(directory)?.sync_all()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_damaged_or_newer_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let open = || StateFile::open(directory.path()).map_err(|error| error.to_string());
        let (file, nothing) = open().unwrap();
        file.save(&Checkpoint::default().confined_to("a")).unwrap();
        assert_eq!((nothing, open().unwrap().1), (None, Some(Checkpoint::default().confined_to("a"))));
        for (text, expected) in [("{\"format\": 2, \"fleet\": 0}", "by a newer llmgw"), ("{\"form", "is damaged")] {
            fs::write(&file.0, text).unwrap();
            assert!(open().err().unwrap().contains(expected));
        }
    }
}
