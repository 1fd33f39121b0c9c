//! The `providers` settings: hosted model services outside the organisation.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use http::{HeaderValue, Uri};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, is_label};

/// An OpenAI-compatible service outside the organisation. It is a setting, so that a Model's author cannot send its key elsewhere.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Provider {
    /// The provider's base URL: the part before `/chat/completions`.
    pub url: String,
    pub key_file: Option<PathBuf>,
    /// The header that holds the bare key, in place of `Authorization: Bearer`.
    pub key_header: Option<String>,
    /// A file of CA certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// Headers that are sent with every request to the provider.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Query parameters that are added to every request to the provider.
    #[serde(default)]
    pub query: BTreeMap<String, String>,
    /// The APIs that the provider serves. Defaults to all APIs.
    pub apis: Option<Vec<ProviderApi>>,
    /// Whether clients may ask the provider to store their responses.
    #[serde(default)]
    pub allow_store: bool,
    /// Request fields and tool types that clients may use, although the Model's price does not cover them.
    #[serde(default)]
    pub allow_unpriced: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProviderApi {
    Chat,
    Completions,
    Responses,
    Messages,
    Embeddings,
    Rerank,
    Audio,
}

/// They describe the connection or the body, or would hold a secret.
const RESERVED_HEADERS: [&str; 11] = [
    "accept-encoding",
    "api-key",
    "authorization",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "host",
    "transfer-encoding",
    "upgrade",
    "x-api-key",
];

pub(super) fn check(providers: &BTreeMap<String, Provider>, check: &mut Check<'_>) {
    for (name, provider) in providers {
        if !is_label(name) {
            check.fail(&format!("providers.{name}"), "must be named with 1 to 63 letters, digits, `-` and `_`");
        }
        if let Some(why) = url_error(&provider.url) {
            check.fail(&format!("providers.{name}.url"), why);
        }
        if !provider.key_header.as_deref().is_none_or(is_label) {
            check.fail(&format!("providers.{name}.keyHeader"), "must be a header's name");
        }
        for (header, value) in &provider.headers {
            if let Some(why) = header_error(header, value) {
                check.fail(&format!("providers.{name}.headers.{header}"), why);
            }
        }
        if provider.apis.as_ref().is_some_and(Vec::is_empty) {
            check.fail(&format!("providers.{name}.apis"), "must list at least one API; leave it out for all");
        }
    }
}

fn header_error(name: &str, value: &str) -> Option<&'static str> {
    if !is_label(name) {
        Some("must be a header's name")
    } else if RESERVED_HEADERS.iter().any(|reserved| name.eq_ignore_ascii_case(reserved)) {
        Some("is set by llmgw; a key belongs in `keyFile`")
    } else {
        HeaderValue::try_from(value).is_err().then_some("must be one line of text")
    }
}

fn url_error(url: &str) -> Option<&'static str> {
    let uri = url.parse::<Uri>().unwrap_or_default();
    let Some(authority) = uri.authority() else { return Some("must be a URL such as https://api.example.com/v1") };
    let is_loopback = authority.host().trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    match uri.scheme_str() {
        _ if authority.as_str().contains('@') => Some("must not hold a password; use `keyFile`"),
        _ if url.contains(['?', '#']) => Some("must have no query; use `query`"),
        _ if uri.path().trim_end_matches('/').ends_with("/completions") => Some("must end before /chat/completions"),
        Some("https") => None,
        Some("http") if is_loopback => None,
        _ => Some("must start with https://, unless its host is a loopback address"),
    }
}
