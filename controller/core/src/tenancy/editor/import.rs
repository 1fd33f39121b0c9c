//! Imports teams and keys that were created in another system, such as LiteLLM.

use std::collections::HashSet;

use llmgw_tenancy::{Level, Limits, Millis, Path, Secret, secret::Hash};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Editor, TenancyError, invalid};

const MAX_PREFIX_BYTES: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportedScope {
    pub path: Path,
    pub limits: Limits,
    pub key: Option<ImportedKey>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ImportedKey {
    #[serde(with = "hex")]
    #[schemars(with = "String")]
    pub sha256: Hash,
    /// The visible part of the secret, by which people recognise the key.
    pub prefix: String,
    pub expires_at: Option<Millis>,
}

/// Adds the scopes that are new, and returns notes about the others.
///
/// A second import neither undoes a change nor brings back a key that was revoked or rotated since the first.
pub fn import(editor: &mut Editor<'_>, scopes: &[ImportedScope]) -> Result<Vec<String>, TenancyError> {
    let tree = editor.tree;
    let known_paths = HashSet::<_>::from_iter(tree.entries().map(|entry| &entry.scope.path));
    let secrets = tree.entries().flat_map(|entry| &entry.scope.secrets);
    let mut known_hashes = HashSet::<_>::from_iter(secrets.map(|secret| secret.hash));
    let mut warnings = Vec::new();
    for ImportedScope { path, limits, key } in scopes {
        if key.is_some() != (path.level() == Level::Key) {
            return Err(invalid(path, "key", "is for keys, and each needs one".into()));
        }
        let is_new_secret = key.as_ref().is_none_or(|key| known_hashes.insert(key.sha256));
        let has_parent = path.parent().is_none_or(|parent| editor.find(&parent).is_ok());
        match tree.find(path) {
            Some(_) if key.is_some() && is_new_secret => {
                warnings.push(format!("{path} exists with another secret, and stays as it is"))
            }
            Some(entry) if entry.scope.limits != *limits => {
                warnings.push(format!("{path} exists, and keeps its own limits"))
            }
            Some(_) => {}
            None if known_paths.contains(path) || !has_parent => {
                warnings.push(format!("{path} was deleted here, and is left out"))
            }
            None if !is_new_secret => {
                warnings.push(format!("{path} is left out, since its secret is or was another key's"))
            }
            None => {
                editor.create(path, limits.clone(), key.as_ref().and_then(|key| key.expires_at), false)?;
                if let Some(key) = key {
                    add_secret(editor, path, key)?;
                }
            }
        }
    }
    Ok(warnings)
}

fn add_secret(editor: &mut Editor<'_>, path: &Path, key: &ImportedKey) -> Result<(), TenancyError> {
    let prefix: String = key.prefix.chars().filter(char::is_ascii_graphic).take(MAX_PREFIX_BYTES).collect();
    let mut entry = editor.find(path)?.clone();
    let detail = json!({"prefix": prefix});
    entry.scope.secrets.push(Secret { hash: key.sha256, prefix, expires_at: None });
    editor.stage(entry, "import", detail);
    Ok(())
}
