//! The `relay` settings, for the delivery mode in which the picker calls the engine itself.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Check;
use crate::ByteSize;

/// Limits for Models with `delivery: Relay`.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Relay {
    pub max_response_bytes: ByteSize,
    /// The memory budget for one picker's open Relay requests and their responses so far. Above half of it, new
    /// requests are delivered `Direct`. Usage can reach twice this value.
    pub max_total_bytes: ByteSize,
    /// How many times one stream may be resumed. A request that crashes engines reaches one replica more than this, and at least two.
    pub max_resumes: u32,
}

impl Default for Relay {
    fn default() -> Self {
        Self { max_response_bytes: ByteSize::mib(64), max_total_bytes: ByteSize::mib(1024), max_resumes: 1 }
    }
}

impl Relay {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        check.within("relay.maxResponseBytes", self.max_response_bytes, ByteSize::kib(1)..=ByteSize::mib(1024));
        check.within("relay.maxTotalBytes", self.max_total_bytes, ByteSize::kib(1)..=ByteSize::mib(1 << 16));
        check.within("relay.maxResumes", self.max_resumes, 0..=100);
    }
}
