//! Weights that an agent downloads.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

const MAX_STEM: usize = 48;

/// A `source` that is not a path on the nodes. `path` has no `/` at either end, and may be empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Remote {
    Hub { repository: String, revision: String, path: String },
    S3 { bucket: String, path: String },
}

/// What a replica needs in order to download its weights, apart from their source.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Download {
    /// The revision is `None` until a shard has resolved it. No shard downloads before the controller has pinned one.
    pub revision: Option<String>,
    /// The Secret that has the credentials.
    pub secret: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub done_bytes: u64,
    /// The total size of the download. 0 until the files have been listed.
    pub total_bytes: u64,
}

/// Whether `text` is a valid revision: a commit, or the digest of a bucket's listing. Revisions are put into URLs.
pub fn is_revision(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether a relative path stays below the directory that it is joined to.
pub fn is_confined(path: &str) -> bool {
    let is_plain = |part: &str| !matches!(part, "" | "." | "..") && part.len() <= 255;
    path.split('/').all(is_plain) && !path.contains(|c: char| c.is_control() || c == '\\')
}

impl FromStr for Remote {
    type Err = &'static str;

    fn from_str(source: &str) -> Result<Self, Self::Err> {
        let is_name = |name: &str| {
            is_confined(name) && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
        };
        let (scheme, rest) = source.split_once("://").unwrap_or_default();
        let mut parts = rest.trim_end_matches('/').splitn(if scheme == "hf" { 3 } else { 2 }, '/');
        let mut next = || parts.next().unwrap_or_default();
        let remote = match scheme {
            "hf" => {
                let owner = next();
                let name = next();
                let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
                let revision = revision.replace("%2F", "/").replace("%2f", "/");
                if !is_name(owner) || !is_name(name) || !is_confined(&revision) {
                    return Err(
                        "must look like hf://org/repo, hf://org/repo@revision or hf://org/repo@revision/file.gguf",
                    );
                }
                Self::Hub { repository: format!("{owner}/{name}"), revision, path: next().into() }
            }
            "s3" => match next() {
                bucket if is_name(bucket) => Self::S3 { bucket: bucket.into(), path: next().into() },
                _ => return Err("must look like s3://bucket/prefix"),
            },
            _ => return Err("must be an absolute path on the nodes, hf://org/repo@revision or s3://bucket/prefix"),
        };
        if remote.path().is_empty() || is_confined(remote.path()) {
            Ok(remote)
        } else {
            Err("must have a path without `..`, `//`, backslashes or control characters")
        }
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub { repository, .. } => write!(f, "hf://{repository}")?,
            Self::S3 { bucket, .. } => write!(f, "s3://{bucket}")?,
        }
        if self.path().is_empty() { Ok(()) } else { write!(f, "/{}", self.path()) }
    }
}

impl Remote {
    pub fn path(&self) -> &str {
        let (Self::Hub { path, .. } | Self::S3 { path, .. }) = self;
        path
    }

    /// The file's name, if the source is one GGUF file and not a folder.
    pub fn file(&self) -> Option<&str> {
        self.path().rsplit('/').next().filter(|name| name.ends_with(".gguf"))
    }

    /// Returns the commit, if the source itself names one.
    pub fn commit(&self) -> Option<&str> {
        if let Self::Hub { revision, .. } = self { Some(&**revision).filter(|name| is_revision(name)) } else { None }
    }

    /// The name of the weights' directory in a node's cache. Two branches at the same commit share it.
    pub fn entry(&self, revision: &str) -> String {
        let place = self.to_string();
        let readable = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
        let stem: String = place.replacen("://", "-", 1).chars().take(MAX_STEM).map(readable).collect();
        format!("{stem}-{:032x}", xxh3_128(format!("{place}@{revision}").as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_split_into_its_parts() {
        let hub = |revision: &str, path: &str| {
            Ok(Remote::Hub { repository: "Org/Re.po".into(), revision: revision.into(), path: path.into() })
        };
        assert_eq!("hf://Org/Re.po/".parse(), hub("main", ""));
        assert_eq!("hf://Org/Re.po@refs%2Fpr%2F7/q4/a b.gguf".parse(), hub("refs/pr/7", "q4/a b.gguf"));
        assert_eq!("s3://b/x/y/".parse(), Ok(Remote::S3 { bucket: "b".into(), path: "x/y".into() }));
        for bad in
            ["hf://gpt2", "hf://a/..", "hf://a/b@", "hf://a/b@..", "hf://a/b?x", "s3://", "s3://b/../c", "gs://b"]
        {
            assert!(bad.parse::<Remote>().is_err(), "{bad}");
        }
    }

    #[test]
    fn an_entry_depends_on_the_commit_and_not_on_the_branch() {
        let entry = |source: &str, revision| source.parse::<Remote>().unwrap().entry(revision);
        assert_eq!(entry("hf://a/b@main", "1"), entry("hf://a/b@v1", "1"));
        assert_ne!(entry("hf://a/b", "1"), entry("hf://a/b", "2"));
        assert_ne!(entry("hf://a/b-c", "1"), entry("hf://a-b/c", "1"));
    }
}
