//! Resources from the files and directories given with `-f`.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use llmgw_config::{Problem, Problems, Settings, yaml};
use llmgw_controller_core::{Catalog, Checkpoint, ResourceFile};
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use serde::Deserialize;
use tokio::task::spawn_blocking;
use tracing::{error, info, warn};

use crate::Source;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Stops the descent into a cycle of symlinks.
const MAX_DEPTH: usize = 8;

type ReadResult = Result<Vec<ResourceFile>, Problems>;

/// A [`Source`] that polls resource files, and keeps the last valid catalog.
pub struct Files {
    paths: Arc<[PathBuf]>,
    settings: Arc<Settings>,
    catalog: Catalog,
    loaded: Vec<ResourceFile>,
    /// The latest read that was validated, whether or not it was accepted.
    last_validated: ReadResult,
    valid: Gauge,
    reloads: Counter,
}

impl Files {
    /// Fails on a mistake in the files: at start there is no last good configuration to fall back on.
    pub fn open(paths: &[PathBuf], settings: Arc<Settings>, registry: &mut Registry) -> Result<Self, Problems> {
        let loaded = read(paths)?;
        let catalog = Catalog::from_files(&loaded, &settings)?;
        let valid = Gauge::default();
        let reloads = Counter::default();
        valid.set(1);
        registry.register("llmgw_resources_valid", "0 while the resource files have a mistake", valid.clone());
        registry.register("llmgw_resource_reloads", "Changes to the resource files that were applied", reloads.clone());
        Ok(Self { paths: paths.into(), settings, catalog, last_validated: Ok(loaded.clone()), loaded, valid, reloads })
    }

    /// At startup, waits while the files lack a Model from `checkpoint` and were modified within `removal_delay`, since
    /// they may be half written.
    pub async fn wait_until_complete(&mut self, checkpoint: &Checkpoint) -> Result<(), Problems> {
        let lacks_some =
            |catalog: &Catalog| checkpoint.models().any(|name| catalog.models.iter().all(|model| model.name != name));
        let mut has_waited = false;
        while lacks_some(&self.catalog) {
            let modified = |file: &ResourceFile| fs::metadata(&file.name).and_then(|file| file.modified()).ok();
            let age = self.loaded.iter().filter_map(modified).max().and_then(|newest| newest.elapsed().ok());
            if age.is_none_or(|age| age >= self.settings.controller.removal_delay) {
                return refuse_empty(self.loaded.clone(), |_| true).map(drop);
            }
            if !has_waited {
                has_waited = true;
                warn!("the resource files have just lost a Model; waiting in case they are half written");
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            self.loaded = read(&self.paths)?;
            self.catalog = Catalog::from_files(&self.loaded, &self.settings)?;
            self.last_validated = Ok(self.loaded.clone());
        }
        Ok(())
    }

    /// Parses and validates the files. Logs an error and returns `None` if they are invalid.
    async fn validate(&self, files: ReadResult) -> Option<Update> {
        let settings = self.settings.clone();
        let had_content = |name: &str| self.loaded.iter().any(|old| old.name == name && !is_empty(old));
        let files = files.and_then(|files| refuse_empty(files, had_content));
        let old_catalog = self.catalog.clone();
        let old_files = self.loaded.clone();
        let parse = move || {
            let files = files?;
            let catalog = Catalog::from_files(&files, &settings)?;
            let may_be_truncated =
                catalog.lacks_any_of(&old_catalog) || old_files.iter().any(|old| looks_truncated(old, &files));
            Ok::<_, Problems>(Update { catalog, files, may_be_truncated })
        };
        let result = spawn_blocking(parse).await.ok()?;
        self.valid.set(result.is_ok().into());
        result.inspect_err(|problems| error!(%problems, "resources rejected; the last good ones keep serving")).ok()
    }
}

/// Resource files that have changed and are valid.
struct Update {
    catalog: Catalog,
    files: Vec<ResourceFile>,
    /// The update removes something, so a file may be only half written.
    may_be_truncated: bool,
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
        let delay = self.settings.controller.removal_delay;
        let mut previous = self.last_validated.clone();
        let mut pending: Option<(Update, Instant)> = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let paths = self.paths.clone();
            let Ok(current) = spawn_blocking(move || read(&paths)).await else { continue };
            // Act only when two reads in a row agree, since a file may be in the middle of a write.
            if current != previous {
                pending = None;
                self.last_validated = previous.clone();
                previous = current;
                continue;
            }
            if current != self.last_validated {
                self.last_validated = current.clone();
                pending = self.validate(current).await.map(|update| (update, Instant::now()));
                if pending.as_ref().is_some_and(|(update, _)| update.may_be_truncated) {
                    warn!(?delay, "the resource files take something away; waiting in case they are half written");
                }
            }
            if let Some((update, _)) =
                pending.take_if(|(update, since)| !update.may_be_truncated || since.elapsed() >= delay)
            {
                info!(models = update.catalog.models.len(), pools = update.catalog.pools.len(), "resources reloaded");
                self.catalog = update.catalog;
                self.loaded = update.files;
                self.reloads.inc();
                return;
            }
        }
    }
}

pub(crate) fn read(paths: &[PathBuf]) -> ReadResult {
    read_to_depth(paths, 0)
}

/// Reads resource files recursively. `ctl apply` needs this, since it would prune the teams in a skipped subdirectory.
pub fn read_tree(paths: &[PathBuf]) -> ReadResult {
    read_to_depth(paths, MAX_DEPTH)
}

fn read_to_depth(paths: &[PathBuf], depth: usize) -> ReadResult {
    let mut files = Vec::new();
    let mut seen = HashSet::new();
    for path in paths {
        let name = path.display().to_string();
        let members = if path.is_dir() {
            resource_files_in(path, depth)
                .map_err(|error| Problem::in_file(&name, format!("cannot be listed: {error}")))?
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

/// Rejects the empty files for which `is_suspect` is true. A failed `command > file` leaves an empty file, which must
/// not delete the models that were in it.
pub(crate) fn refuse_empty(files: Vec<ResourceFile>, is_suspect: impl Fn(&str) -> bool) -> ReadResult {
    let empty = files.iter().filter(|file| is_empty(file) && is_suspect(&file.name));
    let message = "has become empty; to remove its models, leave a comment in it";
    Problems(empty.map(|file| Problem::in_file(&file.name, message)).collect()).or(files)
}

/// Whitespace and a byte-order mark count as empty, since a failed shell redirect may leave either behind.
fn is_empty(file: &ResourceFile) -> bool {
    yaml::decode(&file.name, &file.bytes).is_ok_and(|text| text.trim().is_empty())
}

/// Whether the file that was `old` now stops in the middle of a line, or has fewer fields in its last document.
fn looks_truncated(old: &ResourceFile, files: &[ResourceFile]) -> bool {
    let Some(new) = files.iter().find(|new| new.name == old.name && new.bytes != old.bytes) else { return false };
    let ends_a_line =
        |file: &ResourceFile| yaml::decode(&file.name, &file.bytes).is_ok_and(|text| text.ends_with('\n'));
    let documents = |file: &ResourceFile| yaml::documents(&file.name, &file.bytes).unwrap_or_default();
    let has_shrunk = |last: &yaml::Document| {
        let name = last.parse::<Named>().ok();
        documents(old).iter().any(|before| before.node_count() > last.node_count() && before.parse().ok() == name)
    };
    (ends_a_line(old) && !ends_a_line(new)) || documents(new).last().is_some_and(has_shrunk)
}

/// The kind and name that identify a resource.
#[derive(PartialEq, Deserialize)]
struct Named {
    kind: String,
    metadata: Metadata,
}

#[derive(PartialEq, Deserialize)]
struct Metadata {
    name: String,
}

/// Lists the resource files in `directory`, down to `depth` levels of subdirectories. Hidden entries are skipped, since
/// they belong to editors or to Kubernetes volume mounts.
fn resource_files_in(directory: &Path, depth: usize) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        let is_resource = [".yaml", ".yml", ".json"].iter().any(|extension| name.ends_with(extension));
        match entry.path() {
            _ if name.starts_with('.') => {}
            path if path.is_dir() && depth > 0 => found.extend(resource_files_in(&path, depth - 1)?),
            path if is_resource && !path.is_dir() => found.push(path),
            _ => {}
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
    fn a_file_looks_truncated_if_its_last_resource_has_shrunk_wherever_that_stood() {
        let resource = |name, spec| format!("---\nkind: Model\nmetadata: {{name: {name}}}\nspec: {spec}\n");
        let file = |text: String| ResourceFile { name: "m.yaml".into(), bytes: text.into() };
        let old = file(resource("a", "[1, 2]") + &resource("b", "[1, 2]"));
        let start = resource("new", "[1]") + &resource("a", "[1, 2]");
        assert!(looks_truncated(&old, &[file(start.clone() + &resource("b", "[1]"))]));
        assert!(!looks_truncated(&old, &[file(start + &resource("b", "[1, 2]") + &resource("c", "[]"))]));
    }

    #[test]
    fn a_missing_file_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let message = read(&[directory.path().join("gone.yaml")]).unwrap_err().to_string();
        assert!(message.contains("gone.yaml: cannot be read"), "{message}");
    }
}
