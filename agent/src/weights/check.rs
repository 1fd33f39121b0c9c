//! Whether a model's weights are all there.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use llmgw_agent_core::{engines::Launch, supervisor::PrepareError};
use llmgw_config::engine_traits::WeightsFormat;
use llmgw_config::{EngineKind, Settings};
use serde::Deserialize;

const EXTENSIONS: [&str; 5] = ["safetensors", "bin", "pt", "pth", "gguf"];
/// What a clone without Git LFS has in place of a large file.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub struct Weights {
    pub path: PathBuf,
    pub engine: EngineKind,
    /// The profile names a loader, which may want other files, or none.
    pub is_any_format: bool,
}

/// Each message continues the sentence "the weights at PATH".
#[derive(Debug, thiserror::Error)]
pub(crate) enum WeightsError {
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("are a directory, and llama.cpp needs a GGUF file")]
    Directory,
    #[error("hold no weight file")]
    NoFile,
    #[error("are empty")]
    Empty,
    #[error("are Git LFS pointers; run `git lfs pull` there")]
    Pointers,
    #[error("are incomplete: {0} is missing or empty")]
    Incomplete(String),
}

impl Weights {
    /// For weights that the agent itself can see.
    pub(crate) fn check_for(launch: &Launch, settings: &Settings) -> Result<(), PrepareError> {
        let workload = &launch.replica.workload;
        let is_any_format = workload.arguments().has_any(&["--load-format"]);
        let weights = Self { path: launch.weights(settings).into(), engine: workload.engine, is_any_format };
        weights.check().map_err(|error| PrepareError::Other(weights.describe(&error)))
    }

    pub(crate) fn check(&self) -> Result<(), WeightsError> {
        let path = &self.path;
        if !path.is_dir() {
            return check_file(path);
        } else if self.engine.traits().weights == WeightsFormat::GgufFile {
            return Err(WeightsError::Directory);
        }
        let entries = fs::read_dir(path)?;
        if self.engine.traits().weights == WeightsFormat::Unneeded || self.is_any_format {
            return Ok(());
        }
        let is_weights =
            |file: &Path| file.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found == *known));
        let files = entries.flatten().map(|entry| entry.path());
        let files: Vec<_> = files.filter(|file| is_weights(file) && !file.ends_with("training_args.bin")).collect();
        if !files.iter().any(|file| check_file(file).is_ok()) {
            let first = files.first().ok_or(WeightsError::NoFile)?;
            return check_file(first);
        }
        let parts = indexed_parts(path);
        match parts.iter().find(|part| check_file(&path.join(part)).is_err()) {
            Some(part) if parts.iter().any(|other| path.join(other).exists()) => {
                Err(WeightsError::Incomplete(part.clone()))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn describe(&self, error: &WeightsError) -> String {
        format!("the weights at {} {error}", self.path.display())
    }
}

fn check_file(path: &Path) -> Result<(), WeightsError> {
    let mut start = Vec::new();
    match File::open(path)?.take(LFS_POINTER.len() as u64).read_to_end(&mut start)? {
        0 => Err(WeightsError::Empty),
        _ if start == LFS_POINTER => Err(WeightsError::Pointers),
        _ => Ok(()),
    }
}

fn indexed_parts(directory: &Path) -> BTreeSet<String> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let bytes = fs::read(directory.join("model.safetensors.index.json")).unwrap_or_default();
    serde_json::from_slice::<Index>(&bytes).into_iter().flat_map(|index| index.weight_map.into_values()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_or_incomplete_weights_are_reported() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(directory.path().join(name), text).unwrap();
        let at = |name: &str, engine| {
            let weights = Weights { path: directory.path().join(name), engine, is_any_format: false };
            weights.check().map_err(|error| error.to_string())
        };
        let verdict = || at("", EngineKind::Vllm).err().unwrap_or_default();
        assert!(at("absent", EngineKind::Vllm).unwrap_err().starts_with("cannot be read: No such file"));
        write("training_args.bin", "no weights");
        assert_eq!(verdict(), "hold no weight file");
        write("a.safetensors", "version https://git-lfs.example/spec/v1");
        assert!(verdict().starts_with("are Git LFS pointers"));
        write("a.safetensors", "weights");
        write("model.safetensors.index.json", r#"{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}"#);
        assert_eq!(verdict(), "are incomplete: b.safetensors is missing or empty");
        write("b.safetensors", "weights");
        assert_eq!(verdict(), "");
        assert!(at("", EngineKind::Llamacpp).is_err() && at("a.safetensors", EngineKind::Llamacpp).is_ok());
    }
}
