//! A Model's `endpoints`.

use std::collections::{HashMap, HashSet};

use llmgw_config::engine_traits::AdapterLoading;
use llmgw_config::{
    EndpointUrl, EngineKind, OBJECT_NAME_PATTERN, OBJECT_NAME_RULE, Problem, Settings, is_model_name, is_object_name,
    is_public_address, yaml::Document,
};
use llmgw_fleet::{Role, rules::FieldError};
use schemars::JsonSchema;
use serde::Deserialize;

const DEFAULT_POOL: &str = "external";
/// SGLang's default.
const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;

/// An engine to which requests can be sent.
#[derive(Debug, Clone, PartialEq)]
pub struct Endpoint {
    pub name: String,
    pub url: EndpointUrl,
    /// A key of the setting `credentials`.
    pub credential: Option<String>,
    /// What the engine calls the model, if that is not the served name.
    pub model: Option<String>,
    pub engine: EngineKind,
    pub pool: String,
    pub max_concurrency: Option<u32>,
    /// The number of requests that may queue inside the engine, if a benchmark has determined it.
    pub target_waiting: Option<u32>,
    pub priority: u32,
    pub weight: u32,
    pub takes_adapters: bool,
    pub role: Option<Role>,
    pub fabric: Option<String>,
    pub bootstrap_port: u16,
    /// Whether an llmgw agent runs the engine.
    pub is_managed: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping such as {url: \"http://10.0.0.5:8000\"}")]
pub(super) struct EndpointSpec {
    /// The engine's URL, such as `http://10.0.0.5:8000` or `https://gpu.example.com/llm/v1`.
    #[schemars(length(max = 2048), pattern("^ *https?://"))]
    url: String,
    /// A key of the setting `credentials`, which has the engine's API key or its certificate authority.
    #[schemars(length(max = 63))]
    credential: Option<String>,
    /// What the engine calls the model. The served name if left out.
    #[schemars(length(max = 253))]
    model: Option<String>,
    /// The kind of engine. `vllm` if left out.
    #[serde(default)]
    engine: EngineKind,
    /// The endpoint's name in headers, logs and metrics. Its host and port if left out.
    #[schemars(pattern(OBJECT_NAME_PATTERN))]
    name: Option<String>,
    /// The name of a group of endpoints that share a priority and fill up together. `external` if left out.
    #[schemars(pattern(OBJECT_NAME_PATTERN))]
    pool: Option<String>,
    /// The sequences that the engine runs at once. Learned if left out.
    #[schemars(range(min = 1, max = 1_000_000))]
    max_concurrency: Option<u32>,
    /// Endpoints with a higher priority get requests first. 100 if left out.
    priority: Option<u32>,
    /// The endpoint's capacity relative to others. 100 if left out.
    #[schemars(range(min = 1, max = 100_000))]
    weight: Option<u32>,
    /// Whether the engine does prefill or decode, when a Model's `prefill` separates them. Both if left out.
    role: Option<Role>,
    /// The engine's network fabric. Prefill and decode endpoints are paired only on the same fabric.
    #[schemars(pattern(OBJECT_NAME_PATTERN))]
    fabric: Option<String>,
    /// The port on which an SGLang prefill engine accepts decode engines. 8998 if left out.
    bootstrap_port: Option<u16>,
}

impl Endpoint {
    pub(super) fn read_all(
        specs: Vec<EndpointSpec>,
        model: &str,
        document: &Document,
        problems: &mut Vec<Problem>,
    ) -> Vec<Self> {
        let mut endpoints = Vec::new();
        let mut addresses = HashSet::new();
        let mut names = HashSet::new();
        let mut priorities = HashMap::new();
        for (index, spec) in specs.into_iter().enumerate() {
            let problem =
                |field: &str, message: &str| document.problem(&format!("spec.endpoints[{index}].{field}"), message);
            match Self::read(spec, model, problem) {
                Ok(endpoint) if !addresses.insert((endpoint.url.clone(), endpoint.model.clone())) => {
                    problems.push(problem("url", "is listed twice"));
                }
                Ok(endpoint) if !names.insert(endpoint.name.clone()) => problems.push(problem("name", "is used twice")),
                Ok(endpoint)
                    if *priorities.entry(endpoint.pool.clone()).or_insert(endpoint.priority) != endpoint.priority =>
                {
                    problems.push(problem(
                        "priority",
                        "must be the same throughout a pool; give this endpoint a `pool` of its own",
                    ));
                }
                Ok(endpoint) => endpoints.push(endpoint),
                Err(problem) => problems.push(problem),
            }
        }
        endpoints
    }

    fn read(spec: EndpointSpec, model: &str, problem: impl Fn(&str, &str) -> Problem) -> Result<Self, Problem> {
        let url: EndpointUrl = spec.url.parse().map_err(|message| problem("url", message))?;
        if !spec.model.as_deref().is_none_or(is_model_name) {
            return Err(problem("model", "must be 1 to 253 printable ASCII characters without spaces"));
        }
        for (field, name) in [("name", &spec.name), ("pool", &spec.pool), ("fabric", &spec.fabric)] {
            if !name.as_deref().is_none_or(is_object_name) {
                return Err(problem(field, OBJECT_NAME_RULE));
            }
        }
        if spec.max_concurrency.is_some_and(|slots| !(1..=1_000_000).contains(&slots)) {
            return Err(problem("maxConcurrency", "must be from 1 to 1000000; leave it out to have it learned"));
        }
        if spec.weight.is_some_and(|weight| !(1..=100_000).contains(&weight)) {
            return Err(problem("weight", "must be from 1 to 100000"));
        }
        if spec.role.is_some() && spec.engine.traits().disaggregation.is_none() {
            return Err(problem("role", "needs vLLM or SGLang"));
        }
        if spec.role.is_some() && (url.has_tls || !url.prefix.is_empty() || spec.credential.is_some()) {
            return Err(problem("role", "needs an engine that is reached without TLS, a path prefix or a credential"));
        }
        let place = url.host_and_port() + &url.prefix;
        Ok(Self {
            name: format!("{model}/{}", spec.name.unwrap_or(place)),
            url,
            credential: spec.credential,
            model: spec.model,
            engine: spec.engine,
            pool: spec.pool.unwrap_or_else(|| DEFAULT_POOL.to_owned()),
            max_concurrency: spec.max_concurrency,
            target_waiting: None,
            priority: spec.priority.unwrap_or(100),
            weight: spec.weight.unwrap_or(100),
            role: spec.role,
            fabric: spec.fabric,
            bootstrap_port: spec.bootstrap_port.unwrap_or(DEFAULT_BOOTSTRAP_PORT),
            takes_adapters: spec.engine.traits().adapters != AdapterLoading::Unsupported,
            is_managed: false,
        })
    }

    /// Checks that the endpoint sends no key or prompt where the settings forbid it. Returns the field at fault and the
    /// reason.
    fn first_error_under(&self, settings: &Settings) -> Option<(&'static str, String)> {
        let mut providers = settings.providers.values().filter_map(|provider| provider.url.parse::<EndpointUrl>().ok());
        if self.url.is_hosted_service() || providers.any(|provider| provider.covers(&self.url)) {
            return Some(("url", "is a service outside the organisation; list it in `providers` instead".into()));
        }
        let Some(name) = &self.credential else {
            let is_public = self.url.has_tls && self.url.ip().is_some_and(is_public_address);
            return is_public.then(|| ("credential", "is required for HTTPS to a public address".into()));
        };
        match settings.credentials.get(name) {
            None => Some(("credential", format!("the setting `credentials` has no `{name:.63}`"))),
            Some(credential) if credential.may_go_to(&self.url) => None,
            Some(_) => Some(("url", format!("is not among the `urls` to which the credential `{name}` may go"))),
        }
    }
}

pub(super) fn field_errors(endpoints: &[Endpoint], settings: &Settings) -> Vec<FieldError> {
    let mistake = |(index, endpoint): (usize, &Endpoint)| {
        let (field, why) = endpoint.first_error_under(settings)?;
        Some((format!("spec.endpoints[{index}].{field}"), why))
    };
    endpoints.iter().enumerate().filter_map(mistake).collect()
}
