//! Resources from the files and directories given with `-f`.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
};

use llmgw_config::{Problem, Problems, yaml};
use llmgw_controller_core::ResourceFile;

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
pub(crate) fn refuse_truncated(
    files: Vec<ResourceFile>,
    before: &[ResourceFile],
) -> Result<Vec<ResourceFile>, Problems> {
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
