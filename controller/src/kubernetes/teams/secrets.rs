//! Delivers a Team's keys as Secrets. The controller can access a namespace's Secrets only after a RoleBinding there
//! allows it.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::{
    ByteString,
    api::{core::v1::Secret, rbac::v1::RoleBinding},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use llmgw_controller_core::{
    Team,
    tenancy::{SecretName, teams},
};
use llmgw_tenancy::{Path, Secret as KeySecret};
use tokio::time::{Instant, timeout};

use super::{CALL_TIMEOUT, Kind, Resources};
use crate::{hub::Hub, source::ACTOR, state::tenants::RegistryError};

const ENTRY: &str = "api-key";
/// The resync interval, which repairs a Secret that someone has deleted or changed.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(4);

#[derive(Debug, thiserror::Error)]
enum DeliveryError {
    #[error(
        "the namespace has not agreed; run `kubectl -n {namespace} create rolebinding llmgw-team-{team} \
         --clusterrole {name}-key-delivery --serviceaccount {home}:{name}-controller`"
    )]
    NotAgreed { namespace: String, team: String, name: String, home: String },
    #[error("it exists, and is not this Team's")]
    Foreign,
    #[error("{0}")]
    Api(#[from] kube::Error),
    #[error(transparent)]
    Store(#[from] RegistryError),
    #[error("the API server does not answer")]
    Timeout,
}

pub(super) struct Deliveries {
    client: Client,
    /// The latest sync of each Team, by the Team's name.
    latest: HashMap<String, LastSync>,
}

/// The cached result of syncing all of a Team's Secrets.
struct LastSync {
    at: Instant,
    /// The cache key: the Team's uid, and each Secret with its key's secrets.
    wanted: (String, Vec<(SecretName, Vec<KeySecret>)>),
    result: Result<(), String>,
}

impl Deliveries {
    pub(super) fn new(client: Client) -> Self {
        Self { client, latest: HashMap::new() }
    }

    pub(super) fn forget_all_but(&mut self, resources: &Resources) {
        self.latest.retain(|name, _| resources.contains_key(name));
    }

    /// Syncs all of a Team's Secrets, unless that was done recently. Returns the first failure.
    pub(super) async fn sync(&mut self, hub: &Hub, team: &Team, uid: &str) -> Result<(), String> {
        let wanted = || {
            let secrets_of = |key| hub.tenants.read(|tree, _| tree.find(key).map(|entry| entry.scope.secrets.clone()));
            let keys = team.deliveries().map(|(key, secret)| (secret.clone(), secrets_of(key).unwrap_or_default()));
            (uid.to_owned(), keys.collect())
        };
        if let Some(last) = self.latest.get(&team.name)
            && last.wanted == wanted()
        {
            let interval = if last.result.is_ok() { RESYNC_INTERVAL } else { RETRY_INTERVAL };
            if last.at.elapsed() < interval {
                return last.result.clone();
            }
        }
        let mut result = Ok(());
        for (key, secret) in team.deliveries() {
            let delivery = Delivery { client: &self.client, hub, team, uid, key, secret };
            result = result.and(delivery.deliver().await.map_err(|error| format!("the Secret {secret}: {error}")));
        }
        self.latest
            .insert(team.name.clone(), LastSync { at: Instant::now(), wanted: wanted(), result: result.clone() });
        result
    }
}

struct Delivery<'a> {
    client: &'a Client,
    hub: &'a Hub,
    team: &'a Team,
    uid: &'a str,
    key: &'a Path,
    secret: &'a SecretName,
}

impl Delivery<'_> {
    async fn deliver(&self) -> Result<(), DeliveryError> {
        self.check_role_binding().await?;
        let api = Api::<Secret>::namespaced(self.client.clone(), &self.secret.namespace);
        let existing = with_timeout(api.get_opt(&self.secret.name)).await?;
        let owner = self.owner();
        let is_this_team = |other: &OwnerReference| (&other.kind, &other.name) == (&owner.kind, &owner.name);
        if existing.as_ref().is_some_and(|secret| !secret.owner_references().iter().any(is_this_team)) {
            return Err(DeliveryError::Foreign);
        }
        if existing.as_ref().is_some_and(|secret| self.is_current(secret)) {
            return Ok(());
        }
        let write = async |key: String, dry_run: bool| {
            let blank = || Secret {
                metadata: ObjectMeta { name: Some(self.secret.name.clone()), ..Default::default() },
                ..Default::default()
            };
            let mut secret = existing.clone().unwrap_or_else(blank);
            secret.metadata.owner_references = Some(vec![owner.clone()]);
            secret.data.get_or_insert_default().insert(ENTRY.into(), ByteString(key.into()));
            let params = PostParams { dry_run, ..PostParams::default() };
            match existing {
                Some(_) => with_timeout(api.replace(&self.secret.name, &params, &secret)).await,
                None => with_timeout(api.create(&params, &secret)).await,
            }
        };
        // A dry run comes first, because issuing a secret makes the old one expire even if the write then fails.
        write("trial".into(), true).await?;
        let issue = self.hub.tenants.edit_without_waiting(ACTOR, |editor| teams::issue_for_delivery(editor, self.key));
        write(issue.await?.0, false).await.map(drop)
    }

    /// Checks that the namespace has this Team's RoleBinding. Access granted for another team does not count.
    async fn check_role_binding(&self) -> Result<(), DeliveryError> {
        let bindings = Api::<RoleBinding>::namespaced(self.client.clone(), &self.secret.namespace);
        match with_timeout(bindings.get_metadata(&format!("llmgw-team-{}", self.team.name))).await {
            Err(DeliveryError::Api(kube::Error::Api(status))) if matches!(status.code, 403 | 404) => {
                let settings = &self.hub.settings.kubernetes;
                Err(DeliveryError::NotAgreed {
                    namespace: self.secret.namespace.clone(),
                    team: self.team.name.clone(),
                    name: settings.name.clone(),
                    home: settings.namespace.clone(),
                })
            }
            found => found.map(drop),
        }
    }

    fn is_current(&self, secret: &Secret) -> bool {
        let held = secret.data.as_ref().and_then(|data| str::from_utf8(&data.get(ENTRY)?.0).ok()).unwrap_or_default();
        self.hub.tenants.read(|tree, _| tree.find(self.key).is_some_and(|key| key.has_current_secret(held)))
    }

    /// The owner reference to the Team, which makes Kubernetes delete the Secret with the Team.
    fn owner(&self) -> OwnerReference {
        let resource = Kind::Team.resource();
        OwnerReference {
            api_version: resource.api_version,
            kind: resource.kind,
            name: self.team.name.clone(),
            uid: self.uid.into(),
            ..OwnerReference::default()
        }
    }
}

async fn with_timeout<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, DeliveryError> {
    Ok(timeout(CALL_TIMEOUT, call).await.map_err(|_| DeliveryError::Timeout)??)
}
