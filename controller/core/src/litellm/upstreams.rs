//! The settings `providers` and `credentials` that imported Models need, and the files with their keys.

use std::collections::BTreeMap;

use llmgw_config::EndpointUrl;
use serde_json::{Map, Value, json};

use super::deployment::ApiKey;

const MAX_NAME_BYTES: usize = 56;

#[derive(Debug, Default)]
pub(super) struct Upstreams {
    providers: Vec<Upstream>,
    credentials: Vec<Upstream>,
}

#[derive(Debug)]
struct Upstream {
    name: String,
    settings: Value,
    key: ApiKey,
}

impl Upstreams {
    /// Finds or adds a provider with these settings and this key, and returns its name. Providers that are listed in
    /// `taken` are not reused.
    pub(super) fn provider(&mut self, hint: &str, settings: Value, key: ApiKey, taken: &[Value]) -> String {
        let is_same = |upstream: &&Upstream| upstream.settings == settings && upstream.key == key;
        let mut same = self.providers.iter().filter(is_same);
        if let Some(known) = same.find(|upstream| taken.iter().all(|other| other["name"] != upstream.name)) {
            return known.name.clone();
        }
        let name = self.unused_name(hint);
        self.providers.push(Upstream { name: name.clone(), settings, key });
        name
    }

    /// Finds or adds a credential that sends this key only to this URL, and returns its name.
    pub(super) fn credential(&mut self, url: &EndpointUrl, key: ApiKey) -> String {
        let settings = json!({"urls": [url.to_string()]});
        if let Some(known) =
            self.credentials.iter().find(|upstream| upstream.settings == settings && upstream.key == key)
        {
            return known.name.clone();
        }
        let name = self.unused_name(&url.host);
        self.credentials.push(Upstream { name: name.clone(), settings, key });
        name
    }

    pub(super) fn add_to(&self, settings: &mut Map<String, Value>, key_directory: &str) {
        let entry = |upstream: &Upstream| {
            let mut entry = upstream.settings.clone();
            if upstream.key != ApiKey::None {
                entry["keyFile"] = format!("{key_directory}/{}", upstream.name).into();
            }
            (upstream.name.clone(), entry)
        };
        for (section, entries) in [("providers", &self.providers), ("credentials", &self.credentials)] {
            if !entries.is_empty() {
                settings.insert(section.into(), Map::from_iter(entries.iter().map(entry)).into());
            }
        }
    }

    /// Returns the API keys whose values are known, by file name.
    pub(super) fn known_keys(&self) -> BTreeMap<String, String> {
        let known = |upstream: &Upstream| match &upstream.key {
            ApiKey::Known(key) => Some((upstream.name.clone(), key.clone())),
            _ => None,
        };
        self.all().filter_map(known).collect()
    }

    /// The name of each file that is still to be written, and the variable that LiteLLM reads its key from.
    pub(super) fn missing_keys(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all().filter_map(|upstream| match &upstream.key {
            ApiKey::Unset(variable) => Some((upstream.name.as_str(), variable.as_str())),
            _ => None,
        })
    }

    fn all(&self) -> impl Iterator<Item = &Upstream> {
        self.providers.iter().chain(&self.credentials)
    }

    fn unused_name(&self, hint: &str) -> String {
        unused_name(hint, |name| self.all().any(|upstream| upstream.name == name))
    }
}

/// Derives a valid resource or setting name from `hint`, and appends a number if that name is taken.
pub(super) fn unused_name(hint: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let lower = hint.to_ascii_lowercase();
    let words = Vec::from_iter(lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()));
    let joined = if words.is_empty() { "model".into() } else { words.join("-") };
    let stem = joined[..joined.len().min(MAX_NAME_BYTES)].trim_end_matches('-');
    let mut name = stem.to_owned();
    let mut number = 1;
    while is_taken(&name) {
        number += 1;
        name = format!("{stem}-{number}");
    }
    name
}
