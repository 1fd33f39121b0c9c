//! The issuers whose tokens stand for keys, and the OpenID provider at which people sign in.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Check, is_label, section};
use crate::{is_secure_url, units::duration};

const MAX_ISSUERS: usize = 64;
const SECURE_URL_RULE: &str = "must be an https:// URL, or an http:// one on loopback";

/// An issuer of JWTs for workloads.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Issuer {
    /// The issuer's URL, exactly as in the `iss` claim.
    pub url: Option<String>,
    /// Use the Kubernetes cluster in which the controller runs as the issuer, in place of `url`.
    pub in_cluster: bool,
    pub audience: String,
    pub algorithms: Vec<SigningAlgorithm>,
    /// The URL of the issuer's public keys, for an issuer without a discovery document.
    pub jwks_url: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// How often the controller fetches the issuer's public keys.
    #[serde(deserialize_with = "duration")]
    pub refresh_interval: Duration,
}

/// A JWT signing algorithm. Only public-key algorithms are allowed, because anyone who has a shared secret can forge a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum SigningAlgorithm {
    RS256,
    RS384,
    RS512,
    PS256,
    PS384,
    PS512,
    ES256,
    ES384,
    EdDSA,
}

impl Default for Issuer {
    fn default() -> Self {
        Self {
            url: None,
            in_cluster: false,
            audience: "llmgw".into(),
            algorithms: vec![SigningAlgorithm::RS256, SigningAlgorithm::ES256],
            jwks_url: None,
            ca_file: None,
            refresh_interval: Duration::from_secs(300),
        }
    }
}

pub(super) fn check_issuers(issuers: &BTreeMap<String, Issuer>, check: &mut Check<'_>) {
    if issuers.len() > MAX_ISSUERS {
        check.fail("auth.issuers", format!("can have at most {MAX_ISSUERS}"));
    }
    for (name, issuer) in issuers {
        let field = |field: &str| format!("auth.issuers.{name}{field}");
        if !is_label(name) {
            check.fail(&field(""), "needs a name of 1 to 63 letters, digits, `-` and `_`");
        }
        if issuer.url.is_some() == issuer.in_cluster {
            check.fail(&field(""), "needs either `url` or `inCluster: true`");
        }
        let (url_field, url) =
            if issuer.jwks_url.is_some() { (".jwksUrl", &issuer.jwks_url) } else { (".url", &issuer.url) };
        if !url.as_deref().is_none_or(is_secure_url) {
            check.fail(&field(url_field), SECURE_URL_RULE);
        }
        if issuer.in_cluster && (issuer.jwks_url.is_some() || issuer.ca_file.is_some()) {
            check.fail(&field(".inCluster"), "takes its keys from the API server, so it has no `jwksUrl` or `caFile`");
        }
        if issuer.audience.is_empty() {
            check.fail(&field(".audience"), "cannot be empty");
        }
        if issuer.algorithms.is_empty() {
            check.fail(&field(".algorithms"), "cannot be empty");
        }
        check.duration(&field(".refreshInterval"), issuer.refresh_interval);
        let same_issuer =
            issuers.iter().find(|(_, other)| (&other.url, other.in_cluster) == (&issuer.url, issuer.in_cluster));
        if let Some((first, _)) = same_issuer.filter(|(first, _)| *first != name) {
            check.fail(&field(""), format!("is the same issuer as `{first}`"));
        }
    }
}

/// A person's role. Each role sees everything that the role listed before it sees.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    #[default]
    Member,
    TeamAdmin,
    Viewer,
    Operator,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Member, Self::TeamAdmin, Self::Viewer, Self::Operator];

    pub fn name(self) -> &'static str {
        match self {
            Self::Member => "member",
            Self::TeamAdmin => "team-admin",
            Self::Viewer => "viewer",
            Self::Operator => "operator",
        }
    }

    /// Such a role belongs to no team, and needs none.
    pub fn sees_everything(self) -> bool {
        self >= Self::Viewer
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Oidc {
    /// The OpenID provider's issuer URL. Single sign-on is off if this is unset.
    pub issuer: Option<String>,
    pub client_id: String,
    pub client_secret_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// The scopes to request besides `openid`. Defaults to whichever of `email`, `profile`, `groups` and `offline_access` the provider lists.
    pub scopes: Option<Vec<String>>,
    pub groups_claim: String,
    /// The team and role that each of the provider's groups grants, in addition to the groups that Team resources name.
    #[serde(deserialize_with = "section")]
    pub groups: BTreeMap<String, GroupGrant>,
    /// How often the provider is asked for each person's groups.
    #[serde(deserialize_with = "duration")]
    pub recheck_interval: Duration,
    /// A person's access ends when the provider has not confirmed it for this long.
    #[serde(deserialize_with = "duration")]
    pub max_unconfirmed: Duration,
}

/// The team and role that the members of one group get.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GroupGrant {
    /// The team that the group's members join, as `ORG/TEAM`.
    pub team: Option<String>,
    pub role: Role,
}

impl Default for Oidc {
    fn default() -> Self {
        Self {
            issuer: None,
            client_id: "llmgw".into(),
            client_secret_file: None,
            ca_file: None,
            scopes: None,
            groups_claim: "groups".into(),
            groups: BTreeMap::new(),
            recheck_interval: Duration::from_secs(300),
            max_unconfirmed: Duration::from_secs(86_400),
        }
    }
}

impl Oidc {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        if !self.issuer.as_deref().is_none_or(is_secure_url) {
            check.fail("console.oidc.issuer", SECURE_URL_RULE);
        }
        if self.issuer.is_some() != self.client_secret_file.is_some() {
            check.fail("console.oidc", "needs both `issuer` and `clientSecretFile`");
        }
        for (field, value) in [("clientId", &self.client_id), ("groupsClaim", &self.groups_claim)] {
            if value.is_empty() {
                check.fail(&format!("console.oidc.{field}"), "cannot be empty");
            }
        }
        for (group, grant) in &self.groups {
            let field = format!("console.oidc.groups.{group}");
            let is_team = |path: &str| path.split('/').count() == 2 && !path.split('/').any(str::is_empty);
            match &grant.team {
                Some(team) if !is_team(team) => check.fail(&format!("{field}.team"), "must be of the form ORG/TEAM"),
                Some(_) if grant.role.sees_everything() => {
                    check.fail(&field, "cannot have a `team` beside this role, which sees every team");
                }
                None if !grant.role.sees_everything() => {
                    check.fail(&field, "needs a `team`, or the role `viewer` or `operator`");
                }
                _ => {}
            }
        }
        check.duration("console.oidc.recheckInterval", self.recheck_interval);
        if self.max_unconfirmed < self.recheck_interval {
            check.fail("console.oidc.maxUnconfirmed", "cannot be shorter than `recheckInterval`");
        }
    }
}
