//! The Model resource.

use std::{collections::BTreeMap, time::Duration};

use llmgw_config::{OBJECT_NAME_RULE, Problems, duration, is_model_name, is_object_name, yaml::Document};
use llmgw_tenancy::{Amount, Price};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;

use super::{
    DURATION_PATTERN, Endpoint, Profile, Resource,
    endpoint::EndpointSpec,
    profile::{Inherited, ProfileSpec},
};

const NAME_RULE: &str = "must be 1 to 253 printable ASCII characters without spaces";
const NAME_PATTERN: &str = "^[!-~]{1,253}$";
const MAX_REPLICAS: u32 = 10_000;
const MAX_PROFILES: usize = 32;
const MAX_MEDIA_TOKENS: u32 = 1_000_000;

/// A valid Model.
#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    pub name: String,
    /// Kubernetes' count of its changes.
    pub generation: Option<u64>,
    pub served_name: String,
    pub aliases: Vec<String>,
    /// Served names, once the model is in a [`crate::Catalog`].
    pub fallbacks: Vec<String>,
    pub routing_profile: Option<String>,
    pub price: Price,
    pub tokens_per_media_part: Option<u32>,
    /// Engines that something else runs.
    pub endpoints: Vec<Endpoint>,
    /// Engines that llmgw runs, of any of the profiles.
    pub replicas: u32,
    /// Highest priority first.
    pub profiles: Vec<Profile>,
    pub rollout: Rollout,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.?maxSurge.orValue(1) > 0 || self.?maxUnavailable.orValue(1) > 0", "message": "cannot have both `maxSurge` and `maxUnavailable` at 0"},
]))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Rollout {
    /// Replicas beyond the wanted number, while there is room for them. 1 if left out.
    pub max_surge: u32,
    /// Replicas that may be stopped before their replacements are there, when there is no room. 1 if left out.
    pub max_unavailable: u32,
    /// For how long a new replica must be ready before an old one goes. `5s` if left out.
    #[serde(deserialize_with = "duration")]
    #[schemars(with = "String", pattern(DURATION_PATTERN))]
    pub min_ready: Duration,
}

impl Default for Rollout {
    fn default() -> Self {
        Self { max_surge: 1, max_unavailable: 1, min_ready: Duration::from_secs(5) }
    }
}

/// Units for a million tokens, with up to 6 decimal places.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct PriceSpec {
    /// For the prompt.
    #[schemars(with = "f64", range(min = 0))]
    input: Amount,
    /// For the part of a prompt that the engine had cached. As `input` if left out.
    #[schemars(with = "Option<f64>", range(min = 0))]
    cached_input: Option<Amount>,
    /// For the answer, reasoning included.
    #[schemars(with = "f64", range(min = 0))]
    output: Amount,
}

impl From<PriceSpec> for Price {
    fn from(PriceSpec { input, cached_input, output }: PriceSpec) -> Self {
        Self { input, cached_input: cached_input.unwrap_or(input), output }
    }
}

/// What to serve, and the ways in which llmgw may run it.
#[derive(Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.profiles) || has(self.endpoints)", "message": "needs `profiles`, or `endpoints` for engines that something else runs"},
    {"rule": "has(self.profiles) || !(has(self.source) || has(self.replicas) || has(self.rollout))", "fieldPath": ".profiles", "message": "is required beside `source`, `replicas` and `rollout`"},
    {"rule": "!has(self.source) || self.source.startsWith('/')", "fieldPath": ".source", "message": "must be an absolute path, such as /models/Llama-3.3-70B-Instruct"},
    {"rule": "has(self.source) || !has(self.profiles) || self.profiles.all(p, has(p.source) || p.?engine.orValue('') == 'sim')", "fieldPath": ".source", "message": "is required: the path of the weights"},
    {"rule": "!has(self.profiles) || self.profiles.all(p, self.profiles.exists_one(q, (has(q.name) ? q.name : 'default') == (has(p.name) ? p.name : 'default')))", "fieldPath": ".profiles", "message": "must each have a `name` of their own"},
]))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ModelSpec {
    /// What clients send as `model`. The resource's name if left out.
    #[schemars(pattern(NAME_PATTERN))]
    served_name: Option<String>,
    /// Other names that clients may send.
    #[serde(default)]
    #[schemars(inner(pattern(NAME_PATTERN)))]
    aliases: Vec<String>,
    /// The models that answer when this one has no working replica, in order.
    #[serde(default)]
    fallbacks: Vec<String>,
    /// How a replica is picked for a request. The setting `routing.defaultProfile` if left out.
    routing_profile: Option<String>,
    /// What requests cost against budgets. 1 unit for a million tokens of any kind if left out.
    price: Option<PriceSpec>,
    /// What an image or another media part is taken to be, until the engine has counted. 1,000 if left out.
    #[schemars(range(max = MAX_MEDIA_TOKENS))]
    tokens_per_media_part: Option<u32>,
    /// Engines that something else runs.
    endpoints: Option<Vec<EndpointSpec>>,
    /// The path of the weights, as the engine sees it.
    #[schemars(length(max = 4096))]
    source: Option<String>,
    /// Of all profiles together. 1 if left out.
    #[schemars(range(max = MAX_REPLICAS))]
    replicas: Option<u32>,
    /// The engines and hardware on which a replica may run.
    #[schemars(length(min = 1, max = MAX_PROFILES))]
    profiles: Option<Vec<ProfileSpec>>,
    /// How replicas are replaced after a change.
    rollout: Option<Rollout>,
}

impl Model {
    pub fn spec_schema(generator: SchemaGenerator) -> Schema {
        generator.into_root_schema_for::<ModelSpec>()
    }

    /// The field and the message, if it names a routing profile that the settings lack.
    pub(super) fn routing_mistake<P>(&self, profiles: &BTreeMap<String, P>) -> Option<(String, String)> {
        let name = self.routing_profile.as_ref().filter(|name| !profiles.contains_key(*name))?;
        let known = Vec::from_iter(profiles.keys().cloned()).join(", ");
        Some(("spec.routingProfile".into(), format!("no profile is named `{name}`; there are: {known}")))
    }

    /// Checks all that one document can show. Names are checked against other models by the catalog.
    pub(super) fn read(document: &Document) -> Result<Self, Problems> {
        let Resource::<ModelSpec> { metadata, spec, .. } = document.parse()?;
        let mut problems = Vec::new();
        if !is_object_name(&metadata.name) {
            let hint = "put the name that clients send in spec.servedName";
            problems.push(document.problem("metadata.name", format!("{OBJECT_NAME_RULE}; {hint}")));
        }
        problems.extend(spec.mistakes().into_iter().map(|(field, message)| document.problem(&field, message)));

        let served_name = spec.served_name.unwrap_or_else(|| metadata.name.clone());
        let endpoints = Endpoint::read_all(spec.endpoints.unwrap_or_default(), &metadata.name, document, &mut problems);
        let inherited = Inherited { served_name: &served_name, source: spec.source.as_deref() };
        let specs = spec.profiles.into_iter().flatten().take(MAX_PROFILES);
        let profiles = Profile::read_all(specs, &inherited, document, &mut problems);
        Problems(problems).or(Self {
            name: metadata.name,
            generation: metadata.generation,
            served_name,
            aliases: spec.aliases,
            fallbacks: spec.fallbacks,
            routing_profile: spec.routing_profile,
            price: spec.price.map(Into::into).unwrap_or_default(),
            tokens_per_media_part: spec.tokens_per_media_part,
            endpoints,
            replicas: spec.replicas.unwrap_or((!profiles.is_empty()).into()),
            profiles,
            rollout: spec.rollout.unwrap_or_default(),
        })
    }
}

impl ModelSpec {
    fn mistakes(&self) -> Vec<(String, String)> {
        let mut mistakes = Vec::new();
        let mut require = |holds: bool, field: &str, message: &str| {
            mistakes.extend((!holds).then(|| (format!("spec.{field}"), message.to_owned())));
        };
        require(self.served_name.as_deref().is_none_or(is_model_name), "servedName", NAME_RULE);
        for (index, alias) in self.aliases.iter().enumerate() {
            require(is_model_name(alias), &format!("aliases[{index}]"), NAME_RULE);
        }
        let at_most = format!("must be at most {MAX_MEDIA_TOKENS}");
        require(self.tokens_per_media_part <= Some(MAX_MEDIA_TOKENS), "tokensPerMediaPart", &at_most);
        let profiles = self.profiles.as_ref().map_or(0, Vec::len);
        if profiles == 0 {
            let is_managed = self.source.is_some() || self.replicas.is_some() || self.rollout.is_some();
            require(!is_managed, "profiles", "is required beside `source`, `replicas` and `rollout`");
            require(is_managed || self.endpoints.is_some(), "profiles", "is required, unless there are `endpoints`");
            return mistakes;
        }
        require(profiles <= MAX_PROFILES, "profiles", &format!("must have at most {MAX_PROFILES} items"));
        require(self.replicas <= Some(MAX_REPLICAS), "replicas", &format!("must be at most {MAX_REPLICAS}"));
        let is_argument = |name: &str| !name.starts_with('-') && !name.contains(',');
        let why = "goes on a command line, so it cannot start with `-` or hold `,`";
        require(self.served_name.as_deref().is_none_or(is_argument), "servedName", why);
        let can_move = self.rollout.as_ref().is_none_or(|rollout| rollout.max_surge > 0 || rollout.max_unavailable > 0);
        require(can_move, "rollout", "cannot have both `maxSurge` and `maxUnavailable` at 0");
        mistakes
    }
}
