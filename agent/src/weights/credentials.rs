//! The tokens and keys for a download. They are read for each one, so a renewed Secret needs no restart.

use std::{collections::BTreeMap, io::ErrorKind, path::PathBuf, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::Api;

use super::error::FetchError;

pub(crate) const ENTRIES: [&str; 5] =
    ["HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION"];
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// Where a Model's `sourceSecret` is found.
pub(crate) enum Secrets {
    Directory(Option<PathBuf>),
    Cluster(Box<Api<Secret>>),
}

pub(super) struct Credentials {
    /// `None` for the agent's environment.
    secret: Option<String>,
    values: BTreeMap<&'static str, String>,
}

impl Secrets {
    pub(super) async fn read(&self, name: Option<&str>) -> Result<Credentials, FetchError> {
        let unreadable =
            |why: String| FetchError::Setup(format!("the Secret `{}` cannot be read: {why}", name.unwrap_or_default()));
        let mut found = Vec::new();
        match (name, self) {
            (None, _) => found.extend(ENTRIES.map(|key| std::env::var(key).ok().map(String::into_bytes))),
            (Some(_), Self::Directory(None)) => {
                return Err(unreadable("agent.weights.secretsDirectory is not set".into()));
            }
            (Some(name), Self::Directory(Some(directory))) => {
                let folder = directory.join(name);
                let failed = |error| unreadable(format!("{}: {error}", folder.display()));
                drop(tokio::fs::read_dir(&folder).await.map_err(failed)?);
                for key in ENTRIES {
                    found.push(match tokio::fs::read(folder.join(key)).await {
                        Err(error) if error.kind() == ErrorKind::NotFound => None,
                        read => Some(read.map_err(failed)?),
                    });
                }
            }
            (Some(name), Self::Cluster(secrets)) => {
                let got = tokio::time::timeout(CALL_TIMEOUT, secrets.get_opt(name)).await;
                let secret =
                    got.map_err(|late| unreadable(late.to_string()))?.map_err(|error| unreadable(error.to_string()))?;
                let mut data =
                    secret.ok_or_else(|| unreadable("the models' namespace has none of that name".into()))?.data;
                found.extend(ENTRIES.map(|key| Some(data.as_mut()?.remove(key)?.0)));
            }
        }
        let cleaned = |bytes: Vec<u8>| llmgw_config::trim_secret(&String::from_utf8_lossy(&bytes)).to_owned();
        let values = ENTRIES.into_iter().zip(found).filter_map(|(key, bytes)| Some((key, cleaned(bytes?))));
        Ok(Credentials {
            secret: name.map(Into::into),
            values: values.filter(|(_, value)| !value.is_empty()).collect(),
        })
    }
}

impl Credentials {
    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    /// What to do when access is denied.
    pub(super) fn hint(&self, key: &str) -> String {
        match (&self.secret, self.get(key)) {
            (Some(secret), Some(_)) => format!("check the name, and that {key} in the Secret `{secret}` may read it"),
            (Some(secret), None) => format!("the Secret `{secret}` has no entry {key}"),
            (None, Some(_)) => format!("check the name, and that the agent's {key} may read it"),
            (None, None) => format!("check the name, or give the Model a `sourceSecret` with {key}"),
        }
    }
}
