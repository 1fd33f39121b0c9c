//! Settings for the agent's cache of model weights.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use schemars::JsonSchema;
use serde::Deserialize;

use super::Check;
use crate::{ByteSize, units::duration};

/// A node's cache of the weights that `hf://` and `s3://` name.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct WeightCache {
    /// The cache's directory. Defaults to `weights` in the agent's state directory.
    pub directory: Option<PathBuf>,
    pub quota: ByteSize,
    /// The disk space that a download must leave free.
    pub keep_free: ByteSize,
    /// The share of the disk that a download must leave free. The larger of this and `keepFree` applies.
    pub keep_free_share: f64,
    /// Outside Kubernetes, the directory of Secrets. Each Secret is a subdirectory with a file for each entry.
    pub secrets_directory: Option<PathBuf>,
    /// The URL for `hf://` downloads. Defaults to `HF_ENDPOINT`, or else the Hugging Face Hub.
    pub hub_endpoint: Option<String>,
    /// The URL for `s3://` downloads. Defaults to `AWS_ENDPOINT_URL`, or else Amazon S3.
    pub s3_endpoint: Option<String>,
    /// A download that receives nothing for this long reconnects.
    #[serde(deserialize_with = "duration")]
    pub stall_timeout: Duration,
    /// A download fails once the pauses between its attempts without progress add up to this long.
    #[serde(deserialize_with = "duration")]
    pub retry_for: Duration,
}

impl Default for WeightCache {
    fn default() -> Self {
        Self {
            directory: None,
            quota: ByteSize::mib(1 << 20),
            keep_free: ByteSize::mib(2 << 10),
            keep_free_share: 0.0,
            secrets_directory: None,
            hub_endpoint: None,
            s3_endpoint: None,
            stall_timeout: Duration::from_secs(60),
            retry_for: Duration::from_secs(360),
        }
    }
}

impl WeightCache {
    pub fn directory(&self) -> &Path {
        self.directory.as_deref().unwrap_or(Path::new("/var/lib/llmgw/weights"))
    }

    pub(super) fn check(&self, check: &mut Check<'_>) {
        if !self.directory().is_absolute() || self.directory().parent().is_none() {
            check.fail("agent.weights.directory", "must be an absolute path below /");
        }
        for (field, url) in [("hubEndpoint", &self.hub_endpoint), ("s3Endpoint", &self.s3_endpoint)] {
            if !url.as_ref().is_none_or(|url| url.starts_with("https://") || url.starts_with("http://")) {
                check.fail(&format!("agent.weights.{field}"), "must start with https:// or http://");
            }
        }
        check.within("agent.weights.keepFreeShare", self.keep_free_share, 0.0..=0.9);
        check.duration("agent.weights.retryFor", self.retry_for);
        check.duration("agent.weights.stallTimeout", self.stall_timeout);
    }
}
