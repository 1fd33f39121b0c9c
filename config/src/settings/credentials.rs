//! The `credentials` settings: secrets for endpoints, and the URLs to which each may be sent.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, is_label};
use crate::EndpointUrl;

/// An API key for the organisation's own engines. It is a setting, so that a Model's author cannot send the key elsewhere.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Credential {
    /// The URLs to which the key may be sent. An endpoint that names the credential must be at or below one of them.
    pub urls: Vec<String>,
    pub key_file: Option<PathBuf>,
    /// The header that holds the bare key, in place of `Authorization: Bearer`.
    pub key_header: Option<String>,
    /// A file of CA certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
}

impl Credential {
    pub fn may_go_to(&self, url: &EndpointUrl) -> bool {
        self.urls.iter().any(|listed| EndpointUrl::pattern(listed).is_ok_and(|listed| listed.covers(url)))
    }
}

pub(super) fn check(credentials: &BTreeMap<String, Credential>, check: &mut Check<'_>) {
    for (name, credential) in credentials {
        if !is_label(name) {
            check.fail(&format!("credentials.{name}"), "must be named with 1 to 63 letters, digits, `-` and `_`");
        }
        if credential.urls.is_empty() {
            check.fail(&format!("credentials.{name}.urls"), "must list where the credential may go");
        }
        for (index, url) in credential.urls.iter().enumerate() {
            let field = format!("credentials.{name}.urls[{index}]");
            match EndpointUrl::pattern(url) {
                Ok(url) if url.is_hosted_service() => check.fail(&field, "is a hosted service; put it in `providers`"),
                Ok(_) => {}
                Err(why) => check.fail(&field, why),
            }
        }
        if !credential.key_header.as_deref().is_none_or(is_label) {
            check.fail(&format!("credentials.{name}.keyHeader"), "must be a header's name");
        }
    }
}
