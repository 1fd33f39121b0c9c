//! A Model's `endpoints`.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use http::Uri;
use llmgw_config::{EngineKind, OBJECT_NAME_PATTERN, OBJECT_NAME_RULE, Problem, is_object_name, yaml::Document};
use llmgw_fleet::Role;
use schemars::JsonSchema;
use serde::Deserialize;

const DEFAULT_POOL: &str = "external";
/// SGLang's own.
const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;

/// An engine to which requests can be sent.
#[derive(Debug, Clone, PartialEq)]
pub struct Endpoint {
    pub name: String,
    pub host: String,
    pub port: u16,
    pub engine: EngineKind,
    pub pool: String,
    pub max_concurrency: Option<u32>,
    /// Requests that may wait inside the engine, if that has been measured.
    pub target_waiting: Option<u32>,
    pub priority: u32,
    pub weight: u32,
    pub takes_adapters: bool,
    pub role: Option<Role>,
    pub fabric: Option<String>,
    pub bootstrap_port: u16,
    /// An agent runs it.
    pub is_managed: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping such as {url: \"http://10.0.0.5:8000\"}")]
pub(super) struct EndpointSpec {
    /// As in `http://10.0.0.5:8000`.
    #[schemars(length(max = 2048), pattern("^ *http://"))]
    url: String,
    /// `vllm` if left out.
    #[serde(default)]
    engine: EngineKind,
    /// For headers, logs and metrics. Its host and port if left out.
    #[schemars(pattern(OBJECT_NAME_PATTERN))]
    name: Option<String>,
    /// Endpoints that fill up together. `external` if left out.
    #[schemars(pattern(OBJECT_NAME_PATTERN))]
    pool: Option<String>,
    /// The sequences that the engine runs at once. Learned if left out.
    #[schemars(range(min = 1, max = 1_000_000))]
    max_concurrency: Option<u32>,
    /// Higher is filled first. 100 if left out.
    priority: Option<u32>,
    /// Its capacity, where 100 is usual.
    #[schemars(range(min = 1, max = 100_000))]
    weight: Option<u32>,
    /// Its half of an answer, where a Model's `prefill` splits the work. Both halves if left out.
    role: Option<Role>,
    /// Only endpoints with the same are paired.
    #[schemars(pattern(OBJECT_NAME_PATTERN))]
    fabric: Option<String>,
    /// Where SGLang's prefill waits for its decode. 8998 if left out.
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
        let (mut addresses, mut names, mut priorities) = (HashSet::new(), HashSet::new(), HashMap::new());
        for (index, spec) in specs.into_iter().enumerate() {
            let problem =
                |field: &str, message: &str| document.problem(&format!("spec.endpoints[{index}].{field}"), message);
            match Self::read(spec, model, problem) {
                Ok(endpoint) if !addresses.insert((endpoint.host.clone(), endpoint.port)) => {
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
        let (host, port) = host_and_port(&spec.url).map_err(|message| problem("url", message))?;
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
        if spec.role.is_some() && spec.engine == EngineKind::Llamacpp {
            return Err(problem("role", "needs vLLM or SGLang"));
        }
        let place = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        Ok(Self {
            name: format!("{model}/{}", spec.name.unwrap_or(place)),
            host,
            port,
            engine: spec.engine,
            pool: spec.pool.unwrap_or_else(|| DEFAULT_POOL.to_owned()),
            max_concurrency: spec.max_concurrency,
            target_waiting: None,
            priority: spec.priority.unwrap_or(100),
            weight: spec.weight.unwrap_or(100),
            role: spec.role,
            fabric: spec.fabric,
            bootstrap_port: spec.bootstrap_port.unwrap_or(DEFAULT_BOOTSTRAP_PORT),
            takes_adapters: spec.engine != EngineKind::Llamacpp,
            is_managed: false,
        })
    }
}

fn host_and_port(url: &str) -> Result<(String, u16), &'static str> {
    const SHAPE: &str = "must look like http://HOST:PORT";
    let uri: Uri = url.trim().parse().map_err(|_| SHAPE)?;
    let authority = uri.authority().ok_or(SHAPE)?;
    match uri.scheme_str() {
        Some("http") => {}
        Some("https") => return Err("must start with http://: engines are reached without TLS"),
        _ => return Err(SHAPE),
    }
    if authority.as_str().contains('@') {
        return Err("must not hold a user name or password");
    }
    if !matches!(uri.path(), "/" | "/v1" | "/v1/") || uri.query().is_some() {
        return Err("must have no path other than /v1");
    }
    let port = match &authority.as_str()[authority.host().len()..] {
        "" => 80,
        _ => authority.port_u16().filter(|port| *port != 0).ok_or("must have a port from 1 to 65535")?,
    };
    let host = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
    let is_name = host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b))
        && host.bytes().any(|b| b.is_ascii_alphabetic());
    match host.parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() => {
            Err("must name a host to connect to, such as 127.0.0.1, not an address to listen on")
        }
        Ok(ip) => Ok((ip.to_string(), port)),
        Err(_) if is_name => Ok((host, port)),
        Err(_) => Err("must have a valid IP address or host name"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_as_people_write_them() {
        for (url, host, port) in [
            ("http://10.0.0.5:8000", "10.0.0.5", 8000),
            ("http://GPU-1.example.com:8000/v1/", "gpu-1.example.com", 8000),
            ("http://vllm_1/", "vllm_1", 80),
            ("http://[::1]:8000/v1", "::1", 8000),
        ] {
            assert_eq!(host_and_port(url), Ok((host.to_owned(), port)));
        }
    }

    #[test]
    fn urls_that_cannot_work_are_refused() {
        let urls = [
            "",
            "a:8000",
            "https://a",
            "http://a/x",
            "http://a:99999",
            "http://a:0",
            "http://u:p@a",
            "http://0.0.0.0:1",
        ];
        for url in urls.into_iter().chain(["http://10.0.0.256:1", "http://a?x", "http://:80"]) {
            assert!(host_and_port(url).is_err(), "{url}");
        }
    }
}
