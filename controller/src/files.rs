//! Resources from the files and directories given with `-f`.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use llmgw_config::{Problem, Problems, Settings, yaml};
use llmgw_controller_core::{Catalog, ResourceFile};
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use tokio::task::spawn_blocking;
use tracing::{error, info};

use crate::Source;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

type Reading = Result<Vec<ResourceFile>, Problems>;

pub struct Files {
    paths: Arc<[PathBuf]>,
    settings: Arc<Settings>,
    catalog: Catalog,
    loaded: Vec<ResourceFile>,
    judged: Reading,
    valid: Gauge,
    reloads: Counter,
}

impl Files {
    /// Fails on a mistake in the files: at start there is no last good configuration to fall back on.
    pub fn open(paths: &[PathBuf], settings: Arc<Settings>, registry: &mut Registry) -> Result<Self, Problems> {
        let loaded = read(paths)?;
        let catalog = Catalog::from_files(&loaded, &settings)?;
        let (valid, reloads) = (Gauge::default(), Counter::default());
        valid.set(1);
        registry.register("llmgw_resources_valid", "0 while the resource files have a mistake", valid.clone());
        registry.register("llmgw_resource_reloads", "Changes to the resource files that were applied", reloads.clone());
        Ok(Self { paths: paths.into(), settings, catalog, judged: Ok(loaded.clone()), loaded, valid, reloads })
    }

    /// Returns whether the files were good.
    async fn reload(&mut self, files: Reading) -> bool {
        let settings = self.settings.clone();
        let files = files.and_then(|files| refuse_truncated(files, &self.loaded));
        let parse = move || files.and_then(|files| Ok((Catalog::from_files(&files, &settings)?, files)));
        let Ok(result) = spawn_blocking(parse).await else { return false };
        let is_good = result.is_ok();
        self.valid.set(is_good.into());
        match result {
            Ok((catalog, files)) => {
                info!(models = catalog.models.len(), pools = catalog.pools.len(), "resources reloaded");
                (self.catalog, self.loaded) = (catalog, files);
                self.reloads.inc();
            }
            Err(problems) => error!(%problems, "resources rejected; the last good ones keep serving"),
        }
        is_good
    }
}

impl Source for Files {
    fn catalog(&self) -> Catalog {
        self.catalog.clone()
    }

    fn validity(&self) -> Option<Gauge> {
        Some(self.valid.clone())
    }

    /// Polls, because change notifications miss the symlink swaps of a ConfigMap and edits over NFS.
    async fn changed(&mut self) {
        let mut previous = self.judged.clone();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let paths = self.paths.clone();
            let Ok(current) = spawn_blocking(move || read(&paths)).await else { continue };
            // A file that is being written reads differently twice running.
            if current == previous && current != self.judged {
                self.judged = current.clone();
                if self.reload(current.clone()).await {
                    return;
                }
            }
            previous = current;
        }
    }
}

pub(crate) fn read(paths: &[PathBuf]) -> Result<Vec<ResourceFile>, Problems> {
    let mut files = Vec::new();
    let mut seen = HashSet::new();
    for path in paths {
        let name = path.display().to_string();
        let members = if path.is_dir() {
            resource_files_in(path).map_err(|error| Problem::in_file(&name, format!("cannot be listed: {error}")))?
        } else {
            vec![path.clone()]
        };
        for member in members {
            // A file may be named both by itself and through its directory.
            if seen.insert(fs::canonicalize(&member).unwrap_or_else(|_| member.clone())) {
                files.push(ResourceFile { name: member.display().to_string(), bytes: yaml::read_file(&member)? });
            }
        }
    }
    Ok(files)
}

/// A redirect from a command that failed leaves an empty file, which must not delete the models that were in it.
fn refuse_truncated(files: Vec<ResourceFile>, before: &[ResourceFile]) -> Result<Vec<ResourceFile>, Problems> {
    let had_content = |name: &str| before.iter().any(|old| old.name == name && !old.bytes.is_empty());
    let truncated = files.iter().filter(|file| file.bytes.is_empty() && had_content(&file.name));
    let message = "has become empty; to remove its models, leave a comment in it";
    Problems(truncated.map(|file| Problem::in_file(&file.name, message)).collect()).or(files)
}

/// Like `kubectl apply -f`, this does not descend. Hidden files are editors' and Kubernetes' own.
fn resource_files_in(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        let is_resource = [".yaml", ".yml", ".json"].iter().any(|extension| name.ends_with(extension));
        if is_resource && !name.starts_with('.') && !entry.path().is_dir() {
            found.push(entry.path());
        }
    }
    found.sort();
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_gives_its_visible_resource_files_once_each() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["b.yaml", "a.YML", "c.json", ".b.yaml", "b.yaml~", "notes.txt"] {
            fs::write(directory.path().join(name), name).unwrap();
        }
        fs::create_dir(directory.path().join("old.yaml")).unwrap();
        let files = read(&[directory.path().into(), directory.path().join("b.yaml")]).unwrap();
        let contents: Vec<_> = files.iter().map(|file| String::from_utf8_lossy(&file.bytes)).collect();
        assert_eq!(contents, ["a.YML", "b.yaml", "c.json"]);
    }

    #[test]
    fn a_missing_file_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let message = read(&[directory.path().join("gone.yaml")]).unwrap_err().to_string();
        assert!(message.contains("gone.yaml: cannot be read"), "{message}");
    }
}
