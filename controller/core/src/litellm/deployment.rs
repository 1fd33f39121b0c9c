//! One entry of LiteLLM's `model_list`, and where it sends requests.

use std::collections::BTreeMap;

use llmgw_config::{EndpointUrl, is_public_address};
use serde_json::{Map, Value, json};

/// LiteLLM's prefixes for engines that people run themselves, with the kind of engine that each is most like.
const OWN_ENGINES: [(&str, &str); 6] = [
    ("hosted_vllm", "vllm"),
    ("vllm", "vllm"),
    ("ollama", "vllm"),
    ("ollama_chat", "vllm"),
    ("lm_studio", "vllm"),
    ("llamafile", "llamacpp"),
];
/// With these prefixes, only `api_base` tells a self-hosted engine from an external service.
const COMPATIBLE: [&str; 4] = ["openai", "openai_like", "custom_openai", "text-completion-openai"];
/// Prefix, URL, and the variable from which LiteLLM takes the key.
const SERVICES: [(&str, &str, &str); 15] = [
    ("openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    ("anthropic", "https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    ("azure", "", "AZURE_API_KEY"),
    ("cerebras", "https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    ("deepinfra", "https://api.deepinfra.com/v1/openai", "DEEPINFRA_API_KEY"),
    ("deepseek", "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    ("fireworks_ai", "https://api.fireworks.ai/inference/v1", "FIREWORKS_AI_API_KEY"),
    ("gemini", "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    ("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    ("mistral", "https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    ("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    ("perplexity", "https://api.perplexity.ai", "PERPLEXITYAI_API_KEY"),
    ("sambanova", "https://api.sambanova.ai/v1", "SAMBANOVA_API_KEY"),
    ("together_ai", "https://api.together.xyz/v1", "TOGETHERAI_API_KEY"),
    ("xai", "https://api.x.ai/v1", "XAI_API_KEY"),
];
const INTERNAL_SUFFIXES: [&str; 7] = [".local", ".localhost", ".internal", ".svc", ".lan", ".corp", ".home.arpa"];
/// What people write where an engine needs no key, since LiteLLM's client insists on one.
const PLACEHOLDER_KEYS: [&str; 8] = ["", "none", "empty", "dummy", "fake", "fake-key", "not-needed", "unused"];
const OLLAMA_URL: &str = "http://localhost:11434";

pub(super) type Variables = BTreeMap<String, String>;

/// A mapping whose fields are removed as they are converted, so that the remaining ones can be reported.
#[derive(Debug, Default)]
pub(super) struct Fields(pub(super) Map<String, Value>);

impl Fields {
    pub(super) fn of(value: Option<Value>) -> Self {
        if let Some(Value::Object(fields)) = value { Self(fields) } else { Self::default() }
    }

    pub(super) fn take(&mut self, name: &str) -> Option<Value> {
        self.0.shift_remove(name).filter(|value| !value.is_null())
    }

    /// Takes a field as text. If it refers to a variable that is not set, it is left in place.
    pub(super) fn take_text(&mut self, name: &str, variables: &Variables) -> Option<String> {
        let text = text_of(self.0.get(name)?, variables)?;
        self.take(name).map(|_| text)
    }

    /// Takes a field as a number. If it is not a number or is negative, it is left in place.
    pub(super) fn take_number(&mut self, name: &str, variables: &Variables) -> Option<f64> {
        let number: f64 = text_of(self.0.get(name)?, variables)?.parse().ok()?;
        if number.is_finite() && number >= 0.0 {
            self.take(name);
            Some(number)
        } else {
            None
        }
    }

    pub(super) fn left_over(&self) -> impl Iterator<Item = &String> {
        self.0.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name)
    }
}

pub(super) fn text_of(value: &Value, variables: &Variables) -> Option<String> {
    match value {
        Value::String(text) => match variable_in(text) {
            Some(name) => variables.get(name).cloned(),
            None => Some(text.clone()),
        },
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

pub(super) fn variable_in(text: &str) -> Option<&str> {
    text.strip_prefix("os.environ/")
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum ApiKey {
    None,
    Known(String),
    /// The key comes from this environment variable, which is not set here.
    Unset(String),
}

#[derive(Debug)]
pub(super) enum Destination {
    Engine {
        url: EndpointUrl,
        engine: &'static str,
    },
    /// An external provider. `settings` is its entry in the `providers` setting, without the API key.
    Service {
        name: String,
        settings: Value,
        is_guessed: bool,
    },
}

#[derive(Debug)]
pub(super) struct Deployment {
    /// The model's name at the engine or the service.
    pub(super) model: String,
    pub(super) destination: Destination,
    pub(super) key: ApiKey,
    /// LiteLLM sent this deployment the default key of its prefix's service, such as `OPENAI_API_KEY`, although it is
    /// not that service. That key is not carried over.
    pub(super) lacks_default_key: bool,
}

impl Deployment {
    /// Reads a deployment, and removes the fields that it uses from `params`. The error says why it cannot be
    /// converted.
    pub(super) fn read(params: &mut Fields, variables: &Variables) -> Result<Self, String> {
        let written = params.take_text("model", variables).ok_or("it has no `model`, or its variable is not set")?;
        let (prefix, model) = split_model(&written, params.take_text("custom_llm_provider", variables));
        // Strip the prefixes that only tell LiteLLM how to call an Azure deployment.
        let hint = ["responses/", "o_series/", "gpt5_series/"].into_iter().find(|hint| model.starts_with(hint));
        let model = model[hint.map_or(0, str::len)..].to_owned();
        if model.contains('*') {
            return Err("it passes any model's name on; write a Model for each that is used".into());
        }
        let api_base = ["api_base", "base_url"].into_iter().find_map(|name| params.take_text(name, variables));
        if params.left_over().any(|name| name == "api_base" || name == "base_url") {
            return Err("the variable in its `api_base` is not set".into());
        }
        let destination = destination(&prefix, &model, api_base, params, variables)?;
        let default_variable = SERVICES.iter().find(|(known, ..)| *known == prefix).map(|(.., variable)| *variable);
        let is_known_service = matches!(destination, Destination::Service { is_guessed: false, .. });
        let default_key = default_variable.filter(|_| is_known_service).map(|name| format!("os.environ/{name}").into());
        let written_key = params.take("api_key");
        let lacks_default_key = written_key.is_none()
            && !is_known_service
            && default_variable.is_some_and(|name| variables.contains_key(name));
        Ok(Self { model, destination, key: api_key(written_key.or(default_key), variables), lacks_default_key })
    }
}

fn split_model(written: &str, custom_provider: Option<String>) -> (String, String) {
    match (custom_provider, written.split_once('/')) {
        (Some(provider), Some((prefix, model))) if provider == prefix => (provider, model.into()),
        (Some(provider), _) => (provider, written.into()),
        (None, Some((prefix, model))) => (prefix.into(), model.into()),
        (None, None) => (if written.starts_with("claude") { "anthropic" } else { "openai" }.into(), written.into()),
    }
}

fn api_key(written: Option<Value>, variables: &Variables) -> ApiKey {
    let Some(written) = written else { return ApiKey::None };
    match (text_of(&written, variables), written.as_str().and_then(variable_in)) {
        (Some(key), _) if PLACEHOLDER_KEYS.contains(&&*key.to_lowercase()) => ApiKey::None,
        (Some(key), _) => ApiKey::Known(key),
        (None, Some(variable)) => ApiKey::Unset(variable.into()),
        (None, None) => ApiKey::None,
    }
}

fn destination(
    prefix: &str,
    model: &str,
    api_base: Option<String>,
    params: &mut Fields,
    variables: &Variables,
) -> Result<Destination, String> {
    let own_engine = OWN_ENGINES.iter().find(|(known, _)| *known == prefix).map(|(_, engine)| *engine);
    let service_url = SERVICES.iter().find(|(known, ..)| *known == prefix).map(|(_, url, _)| *url);
    let is_compatible = COMPATIBLE.contains(&prefix);
    if own_engine.is_none() && service_url.is_none() && !is_compatible {
        return Err(format!("`{prefix}` has no API that llmgw can pass requests to"));
    }
    let default_url = if prefix.starts_with("ollama") { Some(OLLAMA_URL) } else { service_url };
    let base = api_base.as_deref().or(default_url).filter(|url| !url.is_empty()).ok_or("it has no `api_base`")?;
    let base = base.trim().trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1/messages");
    let url: EndpointUrl = base.parse().map_err(|why| format!("its `api_base` {why}"))?;
    if !url.is_hosted_service() && (own_engine.is_some() || (is_compatible && looks_internal(&url))) {
        return Ok(Destination::Engine { url, engine: own_engine.unwrap_or("vllm") });
    }
    let settings = match prefix {
        "azure" => azure(&url, model, params.take_text("api_version", variables)),
        "anthropic" => json!({"url": format!("{url}/v1"), "keyHeader": "x-api-key", "apis": ["chat", "messages"]}),
        "gemini" => {
            json!({"url": format!("{}/openai", base.trim_end_matches("/openai")), "apis": ["chat", "embeddings"]})
        }
        _ => json!({"url": base}),
    };
    let is_guessed = is_compatible && !url.is_hosted_service();
    let is_named_by_host = api_base.is_some() && (is_compatible || own_engine.is_some());
    let name = if is_named_by_host { url.host } else { prefix.into() };
    Ok(Destination::Service { name, settings, is_guessed })
}

fn azure(url: &EndpointUrl, deployment: &str, api_version: Option<String>) -> Value {
    let written = url.to_string();
    let resource = written.split("/openai/deployments").next().unwrap_or_default().trim_end_matches("/openai");
    match api_version.filter(|version| version.starts_with("20")) {
        Some(version) => json!({
            "url": format!("{resource}/openai/deployments/{deployment}"),
            "keyHeader": "api-key",
            "query": {"api-version": version},
            "apis": ["chat", "completions", "embeddings", "audio"],
        }),
        None => json!({"url": format!("{resource}/openai/v1"), "keyHeader": "api-key"}),
    }
}

/// Guesses whether a URL is self-hosted: it has a private address, an internal host name, or a name without TLS.
pub(super) fn looks_internal(url: &EndpointUrl) -> bool {
    match url.ip() {
        Some(ip) => !is_public_address(ip),
        None => !url.has_tls || !url.host.contains('.') || INTERNAL_SUFFIXES.iter().any(|end| url.host.ends_with(end)),
    }
}
