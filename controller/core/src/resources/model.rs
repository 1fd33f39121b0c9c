//! The Model resource.

use std::time::Duration;

use llmgw_config::{
    OBJECT_NAME_PATTERN, OBJECT_NAME_RULE, Problem, Problems, Settings, duration, is_model_name, is_object_name,
    yaml::Document,
};
use llmgw_fleet::{Adapter, parameters::Parameters};
use llmgw_tenancy::{Amount, Price};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;

use super::{
    DURATION_PATTERN, Endpoint, MAX_REPLICAS, Prefill, Profile, Provider, Resource, Scaling, Slo,
    adapters::{self, MAX_ADAPTERS},
    aliases::WeightedAlias,
    endpoint::{self, EndpointSpec},
    profile::{Inherited, ProfileSpec},
    provider::{self, MAX_PROVIDERS},
};

const NAME_RULE: &str = "must be 1 to 253 printable ASCII characters without spaces";
const NAME_PATTERN: &str = "^[!-~]{1,253}$";
const DEFAULT_PRIORITY: u32 = 100;
const MAX_PROFILES: usize = 32;
const MAX_MEDIA_TOKENS: u32 = 1_000_000;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
enum Delivery {
    Direct,
    Relay,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
enum PrefixIndex {
    Approximate,
    Precise,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Spread {
    #[default]
    Auto,
    Nodes,
    Zones,
}

/// A valid Model.
#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    pub name: String,
    /// The resource's `metadata.generation`, if it has one.
    pub generation: Option<u64>,
    /// The value of [`super::RESTART_ANNOTATION`].
    pub restart_annotation: Option<String>,
    pub served_name: String,
    pub aliases: Vec<String>,
    pub weighted_aliases: Vec<WeightedAlias>,
    /// The fallback models. Building a [`crate::Catalog`] resolves each to its served name.
    pub fallbacks: Vec<String>,
    pub routing_profile: Option<String>,
    pub price: Price,
    pub audio_minute_price: Option<Amount>,
    pub parameters: Parameters,
    pub tokens_per_media_part: Option<u32>,
    pub is_relayed: bool,
    pub has_precise_index: bool,
    pub adapters: Vec<Adapter>,
    pub prefill: Option<Prefill>,
    /// Engines that something else runs.
    pub endpoints: Vec<Endpoint>,
    pub providers: Vec<Provider>,
    /// The number of replicas that llmgw should run, over all profiles. With `scaling`, the autoscaler sets it.
    pub replicas: u32,
    pub scaling: Option<Scaling>,
    pub slo: Option<Slo>,
    pub priority: u32,
    pub source_secret: Option<String>,
    /// Highest priority first.
    pub profiles: Vec<Profile>,
    pub rollout: Rollout,
    pub spread: Spread,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.?maxSurge.orValue(1) > 0 || self.?maxUnavailable.orValue(1) > 0", "message": "cannot have both `maxSurge` and `maxUnavailable` at 0"},
]))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Rollout {
    /// The most extra replicas to run during a rollout, if there is room. 1 if left out.
    pub max_surge: u32,
    /// The most replicas to stop before their replacements are ready, when there is no room for extra ones. 1 if left out.
    pub max_unavailable: u32,
    /// How long a new replica must be ready before an old one is stopped. `5s` if left out.
    #[serde(deserialize_with = "duration")]
    #[schemars(with = "String", pattern(DURATION_PATTERN))]
    pub min_ready: Duration,
}

impl Default for Rollout {
    fn default() -> Self {
        Self { max_surge: 1, max_unavailable: 1, min_ready: Duration::from_secs(5) }
    }
}

/// Prices in budget units per million tokens, with up to 6 decimal places.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct PriceSpec {
    /// The price of a million prompt tokens. It and `output` are required, unless the price has only `audioMinute`.
    input: Option<Amount>,
    /// The price of a million prompt tokens that the engine had cached. As `input` if left out.
    cached_input: Option<Amount>,
    /// The price of a million output tokens, reasoning included.
    output: Option<Amount>,
    /// The price of a minute of audio that is transcribed or translated. As 3,000 tokens of input if left out.
    audio_minute: Option<Amount>,
}

impl PriceSpec {
    fn for_tokens(&self) -> Option<Price> {
        let input = self.input?;
        Some(Price { input, cached_input: self.cached_input.unwrap_or(input), output: self.output? })
    }

    fn is_complete(&self) -> bool {
        let has_only_audio = self.audio_minute.is_some() && self.input.or(self.cached_input).or(self.output).is_none();
        has_only_audio || self.for_tokens().is_some()
    }
}

/// What to serve, and the ways in which llmgw may run it.
#[derive(Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.profiles) || has(self.endpoints) || has(self.providers)", "message": "needs `profiles`, or `endpoints` for engines that something else runs, or `providers`"},
    {"rule": "has(self.profiles) || !(has(self.source) || has(self.replicas) || has(self.scaling) || has(self.rollout))", "fieldPath": ".profiles", "message": "is required beside `source`, `replicas`, `scaling` and `rollout`"},
    {"rule": "!has(self.replicas) || !has(self.scaling)", "fieldPath": ".replicas", "message": "cannot stand beside `scaling`"},
    {"rule": "!has(self.source) || self.source.matches('^(/|hf://|s3://)')", "fieldPath": ".source", "message": "must be an absolute path, hf://org/repo@revision or s3://bucket/prefix"},
    {"rule": "has(self.source) || !has(self.profiles) || self.profiles.all(p, has(p.source) || p.?engine.orValue('') == 'sim')", "fieldPath": ".source", "message": "is required: the path of the weights"},
    {"rule": "!has(self.profiles) || self.profiles.all(p, self.profiles.exists_one(q, (has(q.name) ? q.name : 'default') == (has(p.name) ? p.name : 'default')))", "fieldPath": ".profiles", "message": "must each have a `name` of their own"},
]))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ModelSpec {
    /// What clients send as `model`. The resource's name if left out.
    #[schemars(pattern(NAME_PATTERN))]
    served_name: Option<String>,
    /// Other names that clients may send. One `*` stands for any text, as in `claude-*`.
    #[serde(default)]
    #[schemars(inner(pattern(NAME_PATTERN)))]
    aliases: Vec<String>,
    /// Aliases shared with other Models. Each Model gets conversations in proportion to its weight.
    #[serde(default)]
    weighted_aliases: Vec<WeightedAlias>,
    /// Default and maximum values for the fields of a request.
    #[serde(default)]
    parameters: Parameters,
    /// The models that answer when this one has no working replica, in order.
    #[serde(default)]
    fallbacks: Vec<String>,
    /// The routing profile that picks a replica for a request. The setting `routing.defaultProfile` if left out.
    routing_profile: Option<String>,
    /// With `Relay` the picker calls the engine, and another replica continues a stream whose engine dies. `Direct` if left out.
    delivery: Option<Delivery>,
    /// How pickers track cached prefixes. `Precise` uses the engines' own KV cache events. `Approximate` if left out.
    prefix_index: Option<PrefixIndex>,
    /// LoRA adapters, each of which is served under its own name.
    #[serde(default)]
    #[schemars(length(max = MAX_ADAPTERS))]
    adapters: Vec<Adapter>,
    /// Has another Model prefill long prompts and transfer the KV cache to this Model's replicas with `role: Decode`.
    prefill: Option<Prefill>,
    /// What requests cost against budgets. 1 unit for a million tokens of any kind if left out.
    price: Option<PriceSpec>,
    /// The tokens assumed for an image or other media part until the engine reports usage. 1,000 if left out.
    #[schemars(range(max = MAX_MEDIA_TOKENS))]
    tokens_per_media_part: Option<u32>,
    /// Existing engines that llmgw routes to but does not run.
    endpoints: Option<Vec<EndpointSpec>>,
    /// Services outside the organisation, for the keys that have `allowExternal`.
    #[schemars(length(max = MAX_PROVIDERS))]
    providers: Option<Vec<Provider>>,
    /// The path of the weights as the engine sees it, or `hf://org/repo@revision` or `s3://bucket/prefix` to have them downloaded.
    #[schemars(length(max = 4096))]
    source: Option<String>,
    /// A Secret with `HF_TOKEN`, or with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, for the download.
    #[schemars(length(max = 253), pattern(OBJECT_NAME_PATTERN))]
    source_secret: Option<String>,
    /// Lets the number of replicas follow the load, in place of `replicas`.
    scaling: Option<Scaling>,
    /// The latency targets that define capacity for `ctl bench`, `ctl plan` and `scaling`. The first two assume 2s and 50ms if it is left out.
    slo: Option<Slo>,
    /// When no GPU is free, this Model preempts replicas of lower-priority Models above their `scaling.min`. 100 if left out.
    priority: Option<u32>,
    /// The number of replicas to run, over all profiles. 1 if left out.
    #[schemars(range(max = MAX_REPLICAS))]
    replicas: Option<u32>,
    /// The engines and hardware on which a replica may run.
    #[schemars(length(min = 1, max = MAX_PROFILES))]
    profiles: Option<Vec<ProfileSpec>>,
    /// How replicas are replaced after a change.
    rollout: Option<Rollout>,
    /// `Auto`, the default, spreads replicas over nodes unless that takes room that larger Models need. `Nodes` and `Zones` spread them whatever it costs.
    spread: Option<Spread>,
}

impl Model {
    pub fn spec_schema(generator: SchemaGenerator) -> Schema {
        generator.into_root_schema_for::<ModelSpec>()
    }

    /// Each field that is at odds with the settings, and why.
    pub(super) fn field_errors_under(&self, settings: &Settings) -> Vec<(String, String)> {
        let mut field_errors = provider::field_errors(&self.providers, settings);
        field_errors.extend(endpoint::field_errors(&self.endpoints, settings));
        if let Some(name) = &self.routing_profile {
            let known = Vec::from_iter(settings.routing.profiles().into_keys());
            if !known.contains(name) {
                let why = format!("no profile is named `{name}`; there are: {}", known.join(", "));
                field_errors.push(("spec.routingProfile".into(), why));
            }
        }
        let most = settings.admission.hold_timeout;
        if self.scaling.and_then(|scaling| scaling.hold_timeout) > Some(most) {
            let why = format!("must be at most the setting admission.holdTimeout, which is {}s", most.as_secs());
            field_errors.push(("spec.scaling.holdTimeout".into(), why));
        }
        field_errors
    }

    /// The Model's aliases and served name, without the names of its adapters.
    pub(super) fn own_names(&self) -> impl Iterator<Item = &String> {
        self.aliases.iter().chain([&self.served_name])
    }

    /// All the names that refer to this Model alone, including those of its adapters.
    pub(super) fn exclusive_names(&self) -> impl Iterator<Item = &String> {
        self.own_names().chain(self.adapters.iter().map(|adapter| &adapter.name))
    }

    pub(crate) fn profile(&self, name: &str) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.workload.profile == name)
    }

    /// The number of replicas that preemption must leave.
    pub(crate) fn min_replicas(&self) -> u32 {
        self.scaling.map_or(self.replicas, |scaling| scaling.min)
    }

    /// Reads a Model, and runs the checks that need only its own document. The catalog checks names across Models.
    pub(super) fn read(document: &Document) -> Result<Self, Problems> {
        let (model, problems) = Self::read_with_problems(document)?;
        Problems(problems).or(model)
    }

    /// Reads a Model that was accepted before, without validation. A stricter rule must not stop its engines.
    pub(super) fn read_accepted(document: &Document) -> Result<Self, Problems> {
        Ok(Self::read_with_problems(document)?.0)
    }

    fn read_with_problems(document: &Document) -> Result<(Self, Vec<Problem>), Problems> {
        let Resource::<ModelSpec> { metadata, spec, .. } = document.parse()?;
        let mut problems = Vec::new();
        if !is_object_name(&metadata.name) {
            let hint = "put the name that clients send in spec.servedName";
            problems.push(document.problem("metadata.name", format!("{OBJECT_NAME_RULE}; {hint}")));
        }
        problems.extend(spec.field_errors().into_iter().map(|(field, message)| document.problem(&field, message)));

        let served_name = spec.served_name.unwrap_or_else(|| metadata.name.clone());
        let endpoints = Endpoint::read_all(spec.endpoints.unwrap_or_default(), &metadata.name, document, &mut problems);
        let has_precise_index = spec.prefix_index == Some(PrefixIndex::Precise);
        let inherited = Inherited {
            served_name: &served_name,
            source: spec.source.as_deref(),
            has_precise_index,
            adapters: &spec.adapters,
        };
        let specs = spec.profiles.into_iter().flatten().take(MAX_PROFILES);
        let profiles = Profile::read_all(specs, &inherited, document, &mut problems);
        let price = spec.price.unwrap_or_default();
        let default_replicas = match spec.scaling {
            Some(scaling) => scaling.min,
            None if profiles.is_empty() => 0,
            None => 1,
        };
        let model = Self {
            adapters: spec.adapters,
            prefill: spec.prefill,
            name: metadata.name,
            generation: metadata.generation,
            restart_annotation: metadata.annotations.and_then(|annotations| annotations.restarted_at),
            served_name,
            aliases: spec.aliases,
            weighted_aliases: spec.weighted_aliases,
            parameters: spec.parameters,
            fallbacks: spec.fallbacks,
            routing_profile: spec.routing_profile,
            price: price.for_tokens().unwrap_or_default(),
            audio_minute_price: price.audio_minute,
            tokens_per_media_part: spec.tokens_per_media_part,
            is_relayed: spec.delivery == Some(Delivery::Relay),
            has_precise_index,
            endpoints,
            providers: spec.providers.unwrap_or_default(),
            replicas: spec.replicas.unwrap_or(default_replicas),
            scaling: spec.scaling,
            slo: spec.slo,
            priority: spec.priority.unwrap_or(DEFAULT_PRIORITY),
            source_secret: spec.source_secret,
            profiles,
            rollout: spec.rollout.unwrap_or_default(),
            spread: spec.spread.unwrap_or_default(),
        };
        // A profile or an endpoint that could not be read would make these look like further mistakes.
        if problems.is_empty() {
            let field_errors = adapters::field_errors(&model).into_iter().chain(model.role_error());
            problems.extend(field_errors.map(|(field, why)| document.problem(&field, why)));
        }
        Ok((model, problems))
    }
}

impl ModelSpec {
    fn field_errors(&self) -> Vec<(String, String)> {
        let mut field_errors = self.parameters.field_errors();
        let mut require = |holds: bool, field: &str, message: &str| {
            if !holds {
                field_errors.push((format!("spec.{field}"), message.to_owned()));
            }
        };
        require(self.served_name.as_deref().is_none_or(is_model_name), "servedName", NAME_RULE);
        for (index, alias) in self.aliases.iter().enumerate() {
            require(is_model_name(alias), &format!("aliases[{index}]"), NAME_RULE);
            require(alias.matches('*').count() <= 1, &format!("aliases[{index}]"), "may have only one `*`");
        }
        for (index, alias) in self.weighted_aliases.iter().enumerate() {
            let field = format!("weightedAliases[{index}].name");
            require(is_model_name(&alias.name), &field, NAME_RULE);
            require(alias.name.matches('*').count() <= 1, &field, "may have only one `*`");
            let is_repeated = self.weighted_aliases[..index].iter().any(|earlier| earlier.name == alias.name);
            require(!is_repeated, &field, "is listed twice");
        }
        require(self.price.as_ref().is_none_or(PriceSpec::is_complete), "price", "needs both `input` and `output`");
        let at_most = format!("must be at most {MAX_MEDIA_TOKENS}");
        require(self.tokens_per_media_part <= Some(MAX_MEDIA_TOKENS), "tokensPerMediaPart", &at_most);
        if let Some(slo) = &self.slo {
            slo.check(&mut require);
        }
        require(self.source_secret.as_deref().is_none_or(is_object_name), "sourceSecret", OBJECT_NAME_RULE);
        let profiles = self.profiles.as_ref().map_or(0, Vec::len);
        if profiles == 0 {
            let is_managed =
                self.source.is_some() || self.replicas.is_some() || self.scaling.is_some() || self.rollout.is_some();
            require(!is_managed, "profiles", "is required beside `source`, `replicas`, `scaling` and `rollout`");
            let has_others = self.endpoints.is_some() || self.providers.is_some();
            require(is_managed || has_others, "profiles", "is required, unless there are `endpoints` or `providers`");
            return field_errors;
        }
        require(profiles <= MAX_PROFILES, "profiles", &format!("must have at most {MAX_PROFILES} items"));
        require(self.replicas <= Some(MAX_REPLICAS), "replicas", &format!("must be at most {MAX_REPLICAS}"));
        require(self.replicas.is_none() || self.scaling.is_none(), "replicas", "cannot stand beside `scaling`");
        if let Some(scaling) = &self.scaling {
            scaling.check(&mut require);
        }
        let is_argument = |name: &str| !name.starts_with('-') && !name.contains(',');
        let why = "goes on a command line, so it cannot start with `-` or hold `,`";
        require(self.served_name.as_deref().is_none_or(is_argument), "servedName", why);
        let is_bounded = self.rollout.as_ref().is_none_or(|rollout| rollout.min_ready <= super::scaling::ONE_DAY);
        require(is_bounded, "rollout.minReady", "must be at most 24h");
        let can_move = self.rollout.as_ref().is_none_or(|rollout| rollout.max_surge > 0 || rollout.max_unavailable > 0);
        require(can_move, "rollout", "cannot have both `maxSurge` and `maxUnavailable` at 0");
        field_errors
    }
}
