//! Where the prompts and answers of teams that opt in are sent.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, is_label};
use crate::ByteSize;

const MAX_EXPORTS: usize = 256;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ContentExport {
    /// An OTLP/HTTP URL that ends with `/v1/traces` or `/v1/logs`.
    pub url: String,
    /// A file with the value of the `Authorization` header.
    pub authorization_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// The most text that is exported of one prompt, and of one response.
    pub max_text_bytes: ByteSize,
    /// The most content that one picker buffers for one team. Further requests are not exported.
    pub max_held_bytes: ByteSize,
}

impl Default for ContentExport {
    fn default() -> Self {
        Self {
            url: String::new(),
            authorization_file: None,
            ca_file: None,
            max_text_bytes: ByteSize::kib(256),
            max_held_bytes: ByteSize::mib(32),
        }
    }
}

impl ContentExport {
    pub fn sends_logs(&self) -> bool {
        self.url.ends_with("/v1/logs")
    }
}

pub(super) fn check(exports: &BTreeMap<String, ContentExport>, check: &mut Check<'_>) {
    if exports.len() > MAX_EXPORTS {
        check.fail("contentExports", format!("can have at most {MAX_EXPORTS}"));
    }
    for (name, export) in exports {
        let field = |field: &str| format!("contentExports.{name}{field}");
        if !is_label(name) {
            check.fail(&field(""), "needs a name of 1 to 63 letters, digits, `-` and `_`");
        }
        let is_http =
            export.url.parse::<http::Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
        if !is_http || !(export.sends_logs() || export.url.ends_with("/v1/traces")) {
            check.fail(&field(".url"), "must be an OTLP/HTTP URL that ends with /v1/traces or /v1/logs");
        }
        check.within(&field(".maxTextBytes"), export.max_text_bytes, ByteSize::kib(1)..=ByteSize::mib(1));
        check.within(&field(".maxHeldBytes"), export.max_held_bytes, ByteSize::kib(64)..=ByteSize::mib(256));
    }
}
