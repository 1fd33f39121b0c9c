//! The Team resource: a team's limits, projects, groups and service accounts.

use std::collections::BTreeSet;

use llmgw_config::{OBJECT_NAME_RULE, Problem, Problems, Settings, is_object_name, yaml::Document};
use llmgw_tenancy::{Limits, Path, TokenRule};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use super::Resource;
use crate::tenancy::{Groups, SecretName, limits_error, rule_error};

const MAX_SCOPES: usize = 2000;
const MAX_GROUPS: usize = 64;
const MAX_PROBLEMS: usize = 50;
/// The longest name of a key.
const MAX_NAME_BYTES: usize = 63;

/// A valid Team.
#[derive(Debug, Clone, PartialEq)]
pub struct Team {
    /// The name of the resource, which may differ from the team's.
    pub name: String,
    pub path: Path,
    pub adopt: bool,
    pub groups: Groups,
    /// The team, its projects and their keys, parents first.
    pub(crate) scopes: Vec<TeamScope>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TeamScope {
    pub path: Path,
    pub limits: Limits,
    pub token_rule: Option<TokenRule>,
    pub secret: Option<SecretName>,
}

/// A team, with all that it needs to use the models.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.org == oldSelf.org && (has(self.name) ? has(oldSelf.name) && self.name == oldSelf.name : !has(oldSelf.name))", "message": "`org` and `name` cannot change, since that would revoke every key"},
]))]
struct TeamSpec {
    /// The team's organisation, which is created if it does not exist.
    #[schemars(length(min = 1, max = 63))]
    org: String,
    /// The team's name in its org. That of the resource if left out.
    #[schemars(length(min = 1, max = 63))]
    name: Option<String>,
    /// Takes over a team, projects and keys of these names that were made with `llmgw ctl`.
    adopt: Option<bool>,
    /// Limits on all of the team's keys together.
    limits: Option<Limits>,
    /// Groups at the OpenID provider. Their people get an account in the team when they first sign in.
    groups: Option<Groups>,
    /// The team's projects. A project removed from this list is deleted, and its keys are revoked.
    projects: Option<Vec<ProjectSpec>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ProjectSpec {
    /// The project's name in the team.
    name: String,
    /// Limits on all of the project's keys together.
    limits: Option<Limits>,
    /// Service accounts whose pods may call the API with their projected token. Each counts as a key named `NAMESPACE:NAME`.
    service_accounts: Option<Vec<ServiceAccountSpec>>,
    /// The project's keys. A key removed from this list is revoked.
    keys: Option<Vec<KeySpec>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ServiceAccountSpec {
    /// The service account's namespace.
    namespace: String,
    /// The service account's name. Every service account of the namespace if left out.
    name: Option<String>,
    /// The cluster's name in the settings' `auth.issuers`. `kubernetes` if left out.
    issuer: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct KeySpec {
    /// The key's name in the project.
    name: String,
    /// Limits on this key alone.
    limits: Option<Limits>,
    /// JWTs that match this rule stand for the key, which then has no secret.
    token: Option<TokenRule>,
    /// The Kubernetes Secret to which the key's secret is written. Without this or `token`, `llmgw ctl keys rotate` issues one.
    secret: Option<SecretName>,
}

impl Team {
    pub fn spec_schema(generator: SchemaGenerator) -> Schema {
        generator.into_root_schema_for::<TeamSpec>()
    }

    pub(super) fn read(document: &Document, settings: &Settings) -> Result<Self, Problems> {
        let Resource::<TeamSpec> { metadata, spec, .. } = document.parse()?;
        if !is_object_name(&metadata.name) {
            return Err(document.problem("metadata.name", OBJECT_NAME_RULE).into());
        }
        let org = Path::below(None, &spec.org).map_err(|why| document.problem("spec.org", why))?;
        let name_field = if spec.name.is_some() { "spec.name" } else { "metadata.name" };
        let path = Path::below(Some(&org), spec.name.as_ref().unwrap_or(&metadata.name));
        let path = path.map_err(|why| document.problem(name_field, why))?;

        let mut reader =
            Reader { document, settings, scopes: Vec::new(), paths: BTreeSet::new(), problems: Vec::new() };
        let groups = spec.groups.unwrap_or_default();
        let names = || groups.members.iter().chain(&groups.admins);
        if names().count() > MAX_GROUPS || names().any(|name| !(1..=256).contains(&name.len())) {
            reader.report("spec.groups", format!("can have {MAX_GROUPS} names, each of 1 to 256 bytes"));
        }
        reader.add("spec", &org, path.name(), spec.limits);
        for (index, project) in spec.projects.into_iter().flatten().enumerate() {
            reader.read_project(&format!("spec.projects[{index}]"), &path, project);
        }
        if reader.scopes.len() > MAX_SCOPES {
            reader.report("spec.projects", format!("can have {MAX_SCOPES} projects and keys in all"));
        }
        let team =
            Self { name: metadata.name, path, adopt: spec.adopt.unwrap_or(false), groups, scopes: reader.scopes };
        Problems(reader.problems).or(team)
    }

    pub fn without_deliveries(mut self) -> Self {
        for scope in &mut self.scopes {
            scope.secret = None;
        }
        self
    }

    /// The team's keys that are delivered in Secrets, each with its Secret.
    pub fn deliveries(&self) -> impl Iterator<Item = (&Path, &SecretName)> {
        self.scopes.iter().filter_map(|scope| Some((&scope.path, scope.secret.as_ref()?)))
    }
}

struct Reader<'a> {
    document: &'a Document,
    settings: &'a Settings,
    scopes: Vec<TeamScope>,
    paths: BTreeSet<Path>,
    problems: Vec<Problem>,
}

impl Reader<'_> {
    fn read_project(&mut self, field: &str, team: &Path, project: ProjectSpec) {
        if project.name.contains('@') {
            self.report(&format!("{field}.name"), "cannot hold `@`, which is for people's own projects".into());
        }
        let Some(path) = self.add(field, team, &project.name, project.limits).map(|scope| scope.path.clone()) else {
            return;
        };
        for (index, account) in project.service_accounts.into_iter().flatten().enumerate() {
            let field = format!("{field}.serviceAccounts[{index}]");
            if !is_object_name(&account.namespace) || !account.name.as_deref().is_none_or(is_object_name) {
                self.report(&field, format!("each name {OBJECT_NAME_RULE}"));
                continue;
            }
            self.read_key(&field, &path, account.into_key());
        }
        for (index, key) in project.keys.into_iter().flatten().enumerate() {
            self.read_key(&format!("{field}.keys[{index}]"), &path, key);
        }
    }

    fn read_key(&mut self, field: &str, project: &Path, key: KeySpec) {
        if let Some(why) = key.token.as_ref().and_then(|rule| rule_error(rule, self.settings)) {
            self.report(field, why);
        }
        if let Some(secret) = &key.secret {
            let mistake = if key.token.is_some() {
                Some("cannot stand beside `token`".to_owned())
            } else if !is_object_name(&secret.namespace) || !is_object_name(&secret.name) {
                Some(format!("each name {OBJECT_NAME_RULE}"))
            } else {
                self.scopes.iter().any(|other| other.secret == key.secret).then(|| "is another key's too".to_owned())
            };
            if let Some(why) = mistake {
                self.report(&format!("{field}.secret"), why);
            }
        }
        if let Some(scope) = self.add(field, project, &key.name, key.limits) {
            scope.token_rule = key.token;
            scope.secret = key.secret;
        }
    }

    fn add(&mut self, field: &str, parent: &Path, name: &str, limits: Option<Limits>) -> Option<&mut TeamScope> {
        let limits = limits.unwrap_or_default();
        if let Some((limit, why)) = limits_error(&limits, &Limits::default(), self.settings) {
            self.report(&format!("{field}.limits.{limit}"), why);
        }
        let path = match Path::below(Some(parent), name) {
            Ok(path) => path,
            Err(why) => {
                self.report(&format!("{field}.name"), why);
                return None;
            }
        };
        if !self.paths.insert(path.clone()) {
            self.report(&format!("{field}.name"), "is declared twice".into());
            return None;
        }
        self.scopes.push(TeamScope { path, limits, token_rule: None, secret: None });
        self.scopes.last_mut()
    }

    /// Records a problem, up to a limit, since finding each one's line takes a pass over the file.
    fn report(&mut self, field: &str, why: String) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(self.document.problem(field, why));
        }
    }
}

impl ServiceAccountSpec {
    fn into_key(self) -> KeySpec {
        let mut name = format!("{}:{}", self.namespace, self.name.as_deref().unwrap_or("*"));
        let issuer = self.issuer.as_deref().unwrap_or("kubernetes");
        if issuer != "kubernetes" {
            name = format!("{issuer}:{name}");
        }
        if name.len() > MAX_NAME_BYTES {
            name = format!("{name:.54}-{:08x}", xxh3_64(name.as_bytes()) as u32);
        }
        let rule = TokenRule::of_service_account(issuer, &self.namespace, self.name.as_deref());
        KeySpec { name, limits: None, token: Some(rule), secret: None }
    }
}
