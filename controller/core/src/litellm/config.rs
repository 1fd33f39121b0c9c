//! Turns a `config.yaml` into Models and settings.

use std::collections::BTreeMap;

use llmgw_config::{Wildcard, is_model_name};
use llmgw_fleet::parameters::Parameters;
use serde_json::{Map, Value, json};

use super::{
    deployment::{ApiKey, Deployment, Destination, Fields, Variables, looks_internal, text_of, variable_in},
    upstreams::{Upstreams, unused_name},
};

/// The fields of `litellm_params` that LiteLLM uses as defaults for requests.
const REQUEST_FIELDS: [&str; 11] = [
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "max_completion_tokens",
    "seed",
    "stop",
    "frequency_penalty",
    "presence_penalty",
    "reasoning_effort",
    "dimensions",
];
/// LiteLLM's name for a price, llmgw's name for it, and the factor that converts it to llmgw's unit.
const PRICES: [(&str, &str, f64); 4] = [
    ("input_cost_per_token", "input", 1e6),
    ("output_cost_per_token", "output", 1e6),
    ("cache_read_input_token_cost", "cachedInput", 1e6),
    ("input_cost_per_second", "audioMinute", 60.0),
];
/// Fields of `model_info` that only describe a model, and are dropped without a note.
const DESCRIPTIONS: [&str; 4] = ["id", "mode", "base_model", "access_groups"];
const MAX_RETRIES: f64 = 3.0;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("it has no `model_list`, so it is not LiteLLM's config.yaml, or its models are in LiteLLM's database")]
    NoModels,
}

#[derive(Debug)]
pub struct Converted {
    pub models: Vec<Value>,
    pub settings: Value,
    /// API keys, by the names of their files.
    pub keys: BTreeMap<String, String>,
    /// Notes on what was not converted or needs checking. They never contain a secret.
    pub notes: Vec<String>,
}

/// Converts LiteLLM's configuration. `key_directory` is where the gateways will find the API key files.
pub fn convert_config(config: Value, environment: Variables, key_directory: &str) -> Result<Converted, ConfigError> {
    let mut config = Fields::of(Some(config));
    let Some(Value::Array(entries)) = config.take("model_list") else { return Err(ConfigError::NoModels) };
    let mut converter = Converter { variables: environment, ..Converter::default() };
    for (name, value) in Fields::of(config.take("environment_variables")).0 {
        if let Some(text) = text_of(&value, &converter.variables) {
            converter.variables.insert(name, text);
        }
    }
    let credentials = config.take("credential_list").unwrap_or_default();
    for (index, entry) in entries.into_iter().enumerate() {
        converter.add_deployment(&format!("model_list[{index}]"), entry, &credentials);
    }
    let mut settings = Map::from_iter([("auth".into(), json!({"enabled": true}))]);
    for section in ["litellm_settings", "router_settings", "general_settings"] {
        let mut fields = Fields::of(config.take(section));
        converter.add_aliases(&mut fields);
        converter.add_fallbacks(&mut fields);
        converter.add_settings(&mut fields, &mut settings);
        converter.note_left_over(section, &fields);
    }
    converter.notes.extend(config.left_over().map(|name| format!("{name} is not carried over")));
    Ok(converter.finish(settings, key_directory))
}

#[derive(Default)]
struct Converter {
    variables: Variables,
    /// Each `model_name`, with its Model's spec.
    specs: Vec<(String, Value)>,
    upstreams: Upstreams,
    notes: Vec<String>,
}

impl Converter {
    fn add_deployment(&mut self, place: &str, entry: Value, credentials: &Value) {
        let mut entry = Fields::of(Some(entry));
        let name = entry.take_text("model_name", &self.variables).unwrap_or_default();
        if !is_model_name(&name) || name.matches('*').count() > 1 {
            let why = "its `model_name` must be ASCII without spaces, and have at most one `*`";
            self.notes.push(format!("{place} is left out: {why}"));
            return;
        }
        let place = format!("{place} ({name})");
        let mut params = Fields::of(entry.take("litellm_params"));
        if let Some(wanted) = params.take("litellm_credential_name") {
            let found =
                credentials.as_array().into_iter().flatten().find(|credential| credential["credential_name"] == wanted);
            params.0.extend(Fields::of(found.map(|credential| credential["credential_values"].clone())).0);
        }
        let deployment = match Deployment::read(&mut params, &self.variables) {
            Ok(deployment) => deployment,
            Err(why) => {
                self.notes.push(format!("{place} is left out: {why}"));
                return;
            }
        };
        let mut spec = self.spec_of(&name).take();
        let mut info = Fields::of(entry.take("model_info"));
        let is_external = matches!(deployment.destination, Destination::Service { .. });
        let price = self.take_price(&place, is_external, &mut params, &mut info);
        self.set_once(&place, &mut spec, "price", price);
        let parameters = take_defaults(&mut params, &self.variables);
        self.set_once(&place, &mut spec, "parameters", parameters);
        self.add_destination(&place, deployment, &mut params, &mut spec);
        *self.spec_of(&name) = spec;
        info.0.retain(|field, _| !DESCRIPTIONS.contains(&field.as_str()) && !field.starts_with("supports_"));
        self.note_left_over(&place, &entry);
        self.note_left_over(&format!("{place}.litellm_params"), &params);
        self.note_left_over(&format!("{place}.model_info"), &info);
    }

    fn add_destination(&mut self, place: &str, deployment: Deployment, params: &mut Fields, spec: &mut Value) {
        let Deployment { model, destination, key, lacks_default_key } = deployment;
        if lacks_default_key {
            self.notes.push(format!(
                "{place} gets no key, where LiteLLM sent it OPENAI_API_KEY; give it an `api_key` if it needs one"
            ));
        }
        let mut entry = json!({"model": model});
        if let Some(slots) = params.take_number("max_parallel_requests", &self.variables) {
            entry["maxConcurrency"] = (slots as u32).max(1).into();
        }
        // LiteLLM tries the lowest order first, and llmgw the highest priority.
        let order = params.take_number("order", &self.variables).map(|order| (order as u32).min(100));
        if let Some(order) = order {
            entry["priority"] = (101 - order).into();
        }
        match destination {
            Destination::Engine { url, engine } => {
                if !looks_internal(&url) {
                    let hint = "if it is an outside service, write `openai/` before its model and import again";
                    self.notes
                        .push(format!("{place} is taken for an engine of your own, which every key may reach; {hint}"));
                }
                entry["url"] = format!("{url}/v1").into();
                entry["engine"] = engine.into();
                if key != ApiKey::None || url.has_tls {
                    entry["credential"] = self.upstreams.credential(&url, key).into();
                }
                if let Some(order) = order.filter(|order| *order != 1) {
                    entry["pool"] = format!("order-{order}").into();
                }
                if let Some(weight) = params.take_number("weight", &self.variables) {
                    entry["weight"] = ((weight * 100.0).round() as u32).clamp(1, 100_000).into();
                }
                self.add_endpoint(place, entry, spec);
            }
            Destination::Service { name, mut settings, is_guessed } => {
                if is_guessed {
                    let hint = "if it is an engine of your own, write `hosted_vllm/` before its model and import again";
                    self.notes.push(format!("{place} is taken for an outside service; {hint}"));
                }
                if let Some(organization) = params.take_text("organization", &self.variables) {
                    settings["headers"] = json!({"OpenAI-Organization": organization});
                }
                entry["name"] = self.upstreams.provider(&name, settings, key, list_in(spec, "providers")).into();
                push_to(spec, "providers", entry);
            }
        }
    }

    fn add_endpoint(&mut self, place: &str, mut entry: Value, spec: &mut Value) {
        let endpoints = list_in(spec, "endpoints");
        let same_url = Vec::from_iter(endpoints.iter().filter(|other| other["url"] == entry["url"]));
        if same_url.iter().any(|other| other["model"] == entry["model"]) {
            self.notes.push(format!("{place} is left out: an earlier entry has the same engine and model"));
            return;
        }
        if !same_url.is_empty() {
            entry["name"] = format!("endpoint-{}", endpoints.len() + 1).into();
        }
        push_to(spec, "endpoints", entry);
    }

    fn take_price(&mut self, place: &str, is_external: bool, params: &mut Fields, info: &mut Fields) -> Option<Value> {
        // LiteLLM's `input_cost_per_second` is for a second of audio only on transcription models. On other models it
        // is for a second of request time.
        let takes_audio = info.0.get("mode").is_some_and(|mode| mode == "audio_transcription");
        let mut given = Map::new();
        for (theirs, ours, factor) in PRICES.into_iter().filter(|(_, ours, _)| takes_audio || *ours != "audioMinute") {
            let in_info = info.take_number(theirs, &self.variables);
            if let Some(cost) = params.take_number(theirs, &self.variables).or(in_info) {
                given.insert(ours.into(), ((cost * factor * 1e6).round() / 1e6).into());
            }
        }
        let has = |name: &str| given.contains_key(name);
        let is_complete = has("audioMinute") || (has("input") && has("output"));
        if is_external && !is_complete {
            let why = "llmgw has no table of providers' prices, and budgets go by the Model's `price`";
            self.notes.push(format!("{place} has no whole price in the file; set one, since {why}"));
        }
        if given.is_empty() {
            return None;
        }
        for name in ["input", "output"] {
            given.entry(name).or_insert(0.into());
        }
        Some(given.into())
    }

    /// Sets a field that LiteLLM has for each deployment, and llmgw once for a Model. The first value wins.
    fn set_once(&mut self, place: &str, spec: &mut Value, field: &str, value: Option<Value>) {
        let Some(value) = value else { return };
        match spec.get(field) {
            None => spec[field] = value,
            Some(earlier) if *earlier == value => {}
            Some(_) => self.notes.push(format!("{place} has the {field} of an earlier entry, in place of its own")),
        }
    }

    fn add_aliases(&mut self, fields: &mut Fields) {
        for (alias, target) in Fields::of(fields.take("model_group_alias")).0 {
            let target = target.as_str().or(target["model"].as_str()).unwrap_or_default();
            if self.has_model(target) && !self.has_model(&alias) && is_model_name(&alias) {
                push_to(self.spec_of(target), "aliases", alias.into());
            } else {
                self.notes.push(format!("the alias `{alias}` for `{target}` is left out"));
            }
        }
    }

    fn add_fallbacks(&mut self, fields: &mut Fields) {
        let listed = fields.take("fallbacks").unwrap_or_default();
        let by_model = listed.as_array().into_iter().flatten().filter_map(Value::as_object).flatten();
        let mut by_model = BTreeMap::from_iter(by_model.map(|(name, others)| (name.clone(), others.clone())));
        let default_fallbacks = by_model.remove("*").or(fields.take("default_fallbacks"));
        for name in Vec::from_iter(self.specs.iter().map(|(name, _)| name.clone())) {
            let others = by_model.remove(&name).or(default_fallbacks.clone()).unwrap_or_default();
            for other in others.as_array().into_iter().flatten().filter(|other| **other != name) {
                let other = other.as_str().unwrap_or("?");
                if self.has_model(other) && !other.contains('*') {
                    push_to(self.spec_of(&name), "fallbacks", other.into());
                } else {
                    self.notes.push(format!("the fallback `{other}` of `{name}` is left out, since it has no Model"));
                }
            }
        }
        self.notes
            .extend(by_model.keys().map(|name| format!("the fallbacks of `{name}` are left out, with that model")));
    }

    fn add_settings(&mut self, fields: &mut Fields, settings: &mut Map<String, Value>) {
        let variables = &self.variables;
        let mut set = |section: &str, name: &str, value: Option<Value>| {
            if let Some(value) = value {
                settings.entry(section).or_insert(json!({}))[name] = value;
            }
        };
        let seconds = |seconds: f64| Value::from(format!("{}s", seconds.ceil().max(1.0)));
        let retries = fields.take_number("num_retries", variables);
        set("routing", "retries", retries.map(|count| (count.min(MAX_RETRIES) as u32).into()));
        let allowed_fails = fields.take_number("allowed_fails", variables);
        set("routing", "breakerFaults", allowed_fails.map(|count| (count.min(99.0) as u32 + 1).into()));
        let cooldown = fields.take_number("cooldown_time", variables);
        set("routing", "cooldown", cooldown.map(seconds));
        set("routing", "maxCooldown", cooldown.map(seconds));
        for name in ["request_timeout", "timeout"] {
            set("timeouts", "total", fields.take_number(name, variables).map(seconds));
        }
        if fields.0.get("redis_password").is_none_or(Value::is_null) {
            let host = fields.take_text("redis_host", variables);
            let port = fields.take_text("redis_port", variables).unwrap_or("6379".into());
            set("redis", "urls", host.map(|host| json!([format!("redis://{host}:{port}")])));
        }
        if fields.take("master_key").is_some() {
            self.notes.push("the master key is no key of llmgw's; create one for each client that has used it".into());
        }
    }

    fn finish(mut self, mut settings: Map<String, Value>, key_directory: &str) -> Converted {
        self.upstreams.add_to(&mut settings, key_directory);
        for (file, variable) in self.upstreams.missing_keys() {
            self.notes.push(format!("{variable} is not set here; write its key to {key_directory}/{file}"));
        }
        let mut models: Vec<Value> = Vec::new();
        for (served_name, mut spec) in self.specs {
            let name = unused_name(&served_name, |name| models.iter().any(|model| model["metadata"]["name"] == name));
            if served_name.contains('*') {
                push_to(&mut spec, "aliases", served_name.as_str().into());
            } else if served_name != name {
                spec["servedName"] = served_name.as_str().into();
            }
            // LiteLLM charges nothing for an engine that it has no price for.
            if spec.get("price").or(spec.get("providers")).is_none() {
                spec["price"] = json!({"input": 0, "output": 0});
            }
            models.push(
                json!({"apiVersion": "llmgw.dev/v1alpha1", "kind": "Model", "metadata": {"name": name}, "spec": spec}),
            );
        }
        Converted { models, settings: settings.into(), keys: self.upstreams.known_keys(), notes: self.notes }
    }

    fn has_model(&self, name: &str) -> bool {
        self.specs.iter().any(|(model, _)| model == name)
    }

    fn spec_of(&mut self, name: &str) -> &mut Value {
        let index = match self.specs.iter().position(|(model, _)| model == name) {
            Some(index) => index,
            None => {
                self.specs.push((name.into(), json!({})));
                self.specs.len() - 1
            }
        };
        &mut self.specs[index].1
    }

    fn note_left_over(&mut self, place: &str, fields: &Fields) {
        self.notes.extend(fields.left_over().map(|name| format!("{place}.{name} is not carried over")));
    }
}

/// Takes the request defaults out of `params`. A value that llmgw would refuse stays there, and is reported as not
/// carried over.
fn take_defaults(params: &mut Fields, variables: &Variables) -> Option<Value> {
    let extra = Fields::of(params.take("extra_body")).0;
    let plain = REQUEST_FIELDS.into_iter().filter_map(|name| Some((name.to_owned(), params.take(name)?)));
    let mut defaults = Map::new();
    for (name, value) in Vec::from_iter(plain).into_iter().chain(extra) {
        let value = resolved(&name, value, variables);
        let is_unset = value.as_str().and_then(variable_in).is_some();
        let alone = Parameters { defaults: [(name.clone(), value.clone())].into(), ..Parameters::default() };
        let destination = if alone.field_errors().is_empty() && !is_unset { &mut defaults } else { &mut params.0 };
        destination.insert(name, value);
    }
    (!defaults.is_empty()).then(|| json!({"defaults": defaults}))
}

/// Resolves a reference to an environment variable, and parses the text of a numeric field.
fn resolved(name: &str, value: Value, variables: &Variables) -> Value {
    let Some(text) = text_of(&value, variables).filter(|_| value.is_string()) else { return value };
    let is_numeric = REQUEST_FIELDS.contains(&name) && name != "stop";
    if is_numeric && let Ok(number) = text.trim().parse::<serde_json::Number>() {
        return Value::Number(number);
    }
    Value::String(text)
}

fn push_to(spec: &mut Value, field: &str, item: Value) {
    match &mut spec[field] {
        Value::Array(list) => list.push(item),
        absent => *absent = json!([item]),
    }
}

fn list_in<'a>(spec: &'a Value, field: &str) -> &'a [Value] {
    spec[field].as_array().map_or(&[], Vec::as_slice)
}

/// The names that stand for several models in a key's list: access groups, and patterns.
#[derive(Debug, Default)]
pub struct ModelGroups(Vec<(String, Vec<String>)>);

impl ModelGroups {
    pub fn of(config: &Value) -> Self {
        let entry = |entry: &Value| {
            let groups = serde_json::from_value(entry["model_info"]["access_groups"].clone()).unwrap_or_default();
            Some((entry["model_name"].as_str()?.to_owned(), groups))
        };
        Self(config["model_list"].as_array().into_iter().flatten().filter_map(entry).collect())
    }

    /// Returns the models that `name` stands for. Without any, returns the pattern that matches it, or else `name`.
    pub(super) fn expand(&self, name: &str) -> Vec<String> {
        let pattern = Wildcard::of(name);
        let is_match = |(model, groups): &&(String, Vec<String>)| {
            model == name
                || groups.iter().any(|group| group == name)
                || pattern.as_ref().is_some_and(|pattern| pattern.matches(model))
        };
        let models = Vec::from_iter(self.0.iter().filter(is_match).map(|(model, _)| model.clone()));
        if !models.is_empty() {
            return models;
        }
        let serves_it = |model: &&String| Wildcard::of(model).is_some_and(|pattern| pattern.matches(name));
        vec![self.0.iter().map(|(model, _)| model).find(serves_it).map_or(name, String::as_str).into()]
    }
}
