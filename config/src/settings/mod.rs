//! The tree behind `--config`. Every setting has a default, and an unknown key is an error.

mod admission;
mod agent;
mod budgets;
mod console;
mod control;
mod credentials;
mod exports;
mod identity;
mod kubernetes;
mod monitoring;
mod providers;
mod relay;
mod routing;
mod scheduling;
mod serving;
mod sharing;
mod tenancy;
mod weights;

use std::{collections::BTreeMap, fmt::Display, ops::RangeInclusive, path::Path, time::Duration};

pub use admission::{Admission, Band};
pub use agent::{Agent, GpuProbe, Gpus, Install, PORTS_PER_SHARD, SimulatedNode};
pub use budgets::Budgets;
pub use console::Console;
pub use control::{Controller, Tls};
pub use credentials::Credential;
pub use exports::ContentExport;
pub use identity::{GroupGrant, Issuer, Oidc, Role, SigningAlgorithm};
pub use kubernetes::{Kubernetes, PullPolicy};
pub use monitoring::{Metrics, Tracing};
pub use providers::{Provider, ProviderApi};
pub use relay::Relay;
pub use routing::Routing;
pub use scheduling::{ApproxTree, Picker, PickerKind, PreciseIndex, Prefix, Profile, SessionAffinity};
use schemars::{JsonSchema, Schema, generate::SchemaSettings};
use serde::{Deserialize, Deserializer};
pub use serving::{Limits, Log, LogLevel, Runtime, Timeouts};
pub use sharing::Sharing;
pub use tenancy::{Auth, Redis, RedisMode, Store, Usage, WhenDown};
pub use weights::WeightCache;

use crate::{
    EngineKind, EngineMetrics, MetricOverrides, PriorityOrder, Problems,
    yaml::{self, Document},
};

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    #[serde(deserialize_with = "section")]
    pub auth: Auth,
    #[serde(deserialize_with = "section")]
    pub console: Console,
    #[serde(deserialize_with = "section")]
    pub store: Store,
    #[serde(deserialize_with = "section")]
    pub redis: Redis,
    #[serde(deserialize_with = "section")]
    pub sharing: Sharing,
    #[serde(deserialize_with = "section")]
    pub usage: Usage,
    #[serde(deserialize_with = "section")]
    pub budgets: Budgets,
    #[serde(deserialize_with = "section")]
    pub admission: Admission,
    #[serde(deserialize_with = "section")]
    pub routing: Routing,
    #[serde(deserialize_with = "section")]
    pub relay: Relay,
    #[serde(deserialize_with = "section")]
    pub providers: BTreeMap<String, Provider>,
    #[serde(deserialize_with = "section")]
    pub credentials: BTreeMap<String, Credential>,
    #[serde(deserialize_with = "section")]
    pub limits: Limits,
    #[serde(deserialize_with = "section")]
    pub timeouts: Timeouts,
    #[serde(deserialize_with = "section")]
    pub engines: BTreeMap<EngineKind, Engine>,
    #[serde(deserialize_with = "section")]
    pub controller: Controller,
    #[serde(deserialize_with = "section")]
    pub agent: Agent,
    pub tls: Option<Tls>,
    #[serde(deserialize_with = "section")]
    pub kubernetes: Kubernetes,
    #[serde(deserialize_with = "section")]
    pub runtime: Runtime,
    #[serde(deserialize_with = "section")]
    pub log: Log,
    #[serde(deserialize_with = "section")]
    pub metrics: Metrics,
    #[serde(deserialize_with = "section")]
    pub tracing: Tracing,
    #[serde(deserialize_with = "section")]
    pub content_exports: BTreeMap<String, ContentExport>,
}

/// Reads null as the default, since a section whose settings are all commented out is null in YAML.
fn section<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Overrides of llmgw's built-in metric names, paths and priority order for one kind of engine.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Engine {
    metrics: MetricOverrides,
    metrics_path: Option<String>,
    health_path: Option<String>,
    priority: Option<PriorityOrder>,
}

impl Settings {
    /// The JSON Schema of all settings, without references. The schema of the chart's values is made from it.
    pub fn schema() -> Schema {
        let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
        settings.into_generator().into_root_schema_for::<Self>()
    }

    pub fn pickers_share(&self) -> bool {
        self.sharing.enabled.unwrap_or(!self.redis.urls.is_empty())
    }

    /// Reads the settings file, or returns the defaults without one. `scorers` lists the scorers that a profile may
    /// use.
    pub fn load(path: Option<&Path>, scorers: &[&str]) -> Result<Self, Problems> {
        match path {
            Some(path) => Self::parse(&path.display().to_string(), &yaml::read_file(path)?, scorers),
            None => Ok(Self::default()),
        }
    }

    pub fn parse(file: &str, bytes: &[u8], scorers: &[&str]) -> Result<Self, Problems> {
        let documents = yaml::documents(file, bytes)?;
        let document = match documents.as_slice() {
            [] => return Ok(Self::default()),
            [document] => document,
            [_, second, ..] => return Err(second.problem("", "settings must be one YAML document").into()),
        };
        let mut settings: Self = document.parse()?;
        let mut check = Check { document, scorers, problems: Problems(Vec::new()) };
        settings.check(&mut check);
        settings.admission.sort_bands();
        check.problems.or(settings)
    }

    pub fn metrics_of(&self, kind: EngineKind) -> EngineMetrics {
        let base = kind.default_metrics();
        match self.engines.get(&kind) {
            Some(engine) => engine.metrics.over(base),
            None => base,
        }
    }

    pub fn metrics_path_of(&self, kind: EngineKind) -> &str {
        self.engines.get(&kind).and_then(|engine| engine.metrics_path.as_deref()).unwrap_or("/metrics")
    }

    pub fn health_path_of(&self, kind: EngineKind) -> &str {
        self.engines.get(&kind).and_then(|engine| engine.health_path.as_deref()).unwrap_or(kind.traits().health_path)
    }

    pub fn priority_order_of(&self, kind: EngineKind) -> PriorityOrder {
        self.engines.get(&kind).and_then(|engine| engine.priority).unwrap_or(kind.traits().priority_order)
    }

    fn check(&self, check: &mut Check<'_>) {
        self.auth.check(check);
        self.console.check(&self.auth, check);
        self.store.check(check);
        self.redis.check(check);
        self.sharing.check(&self.redis, check);
        self.usage.check(check);
        self.budgets.check(check);
        self.admission.check(check);
        self.routing.check(check);
        self.relay.check(check);
        providers::check(&self.providers, check);
        credentials::check(&self.credentials, check);
        self.limits.check(check);
        self.timeouts.check(check);
        self.controller.check(check);
        self.agent.check(check);
        if let Some(tls) = &self.tls {
            tls.check(check);
        }
        self.kubernetes.check(check);
        self.runtime.check(check);
        self.metrics.check(check);
        self.tracing.check(check);
        exports::check(&self.content_exports, check);
        for (kind, engine) in &self.engines {
            for field in engine.metrics.blank_mandatory() {
                check.fail(&format!("engines.{kind}.metrics.{field}"), "cannot be empty: scheduling needs this metric");
            }
            for (field, path) in [("metricsPath", &engine.metrics_path), ("healthPath", &engine.health_path)] {
                let is_path = |path: &String| path.starts_with('/') && path.bytes().all(|b| b.is_ascii_graphic());
                if !path.as_ref().is_none_or(is_path) {
                    check.fail(&format!("engines.{kind}.{field}"), "must be a URL path that starts with /");
                }
            }
        }
    }
}

/// A name that can stand in a header or a metric label.
fn is_label(name: &str) -> bool {
    (1..=63).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
}

/// Collects the validation errors that types alone cannot catch.
struct Check<'a> {
    document: &'a Document,
    scorers: &'a [&'a str],
    problems: Problems,
}

impl Check<'_> {
    fn fail(&mut self, field: &str, message: impl Display) {
        self.problems.0.push(self.document.problem(field, message));
    }

    fn within<T: PartialOrd + Display>(&mut self, field: &str, value: T, range: RangeInclusive<T>) {
        if !range.contains(&value) {
            self.fail(field, format!("must be from {} to {}, not {value}", range.start(), range.end()));
        }
    }

    fn duration(&mut self, field: &str, value: Duration) {
        if !(Duration::from_millis(10)..=Duration::from_secs(7 * 86_400)).contains(&value) {
            self.fail(field, format!("must be from 10ms to 7days, not {}", humantime::format_duration(value)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ByteSize;

    fn parse(text: &str) -> Result<Settings, String> {
        Settings::parse("s.yaml", text.as_bytes(), &["queue"]).map_err(|problems| problems.to_string())
    }

    #[test]
    fn an_empty_file_or_section_means_the_defaults() {
        for text in ["", "---\n", "{}", "# nothing\n", "routing:\nlimits:\n  # maxRequestBytes: 1MiB\n"] {
            assert_eq!(parse(text), Ok(Settings::default()), "{text:?}");
        }
    }

    #[test]
    fn values_have_units() {
        let settings = parse("admission: {queueTtl: 1m 30s}\nlimits: {maxRequestBytes: 1MiB}").unwrap();
        assert_eq!(settings.admission.queue_ttl, Duration::from_secs(90));
        assert_eq!(settings.limits.max_request_bytes, ByteSize::mib(1));
    }

    #[test]
    fn errors_name_line_and_field() {
        for (text, expected) in [
            ("admission:\n  queueTtl: 30\n", "s.yaml:2: admission.queueTtl: `30` is not a duration"),
            ("admission:\n  kvCeiling: 1\n  queueTtl: soon\n", "s.yaml:3: admission.queueTtl: `soon` is not"),
            ("limits:\n  maxRequestBytes: 12\n", "s.yaml:2: limits.maxRequestBytes: `12` is not a size"),
            ("admission:\n\n  queue_ttl: 30s\n", "s.yaml:3: admission.queue_ttl: unknown field"),
            ("routing:\n  retries: 9\n", "s.yaml:2: routing.retries: must be from 0 to 3"),
            ("admission:\n  kvCeiling: .nan\n", "s.yaml:2: admission.kvCeiling: "),
            ("timeouts: {idle: 0s}", "s.yaml:1: timeouts.idle: must be from 10ms"),
            ("routing:\n  defaultProfile: nope\n", "s.yaml:2: routing.defaultProfile: no profile is named `nope`"),
            (
                "routing:\n  profiles:\n    p:\n      scorers: {luck: 1}\n",
                "s.yaml:4: routing.profiles.p.scorers.luck: is not",
            ),
            ("engines:\n  unknown: {}\n", "s.yaml:2: engines.unknown: "),
            ("engines:\n  vllm:\n    metrics: {running: ''}\n", "s.yaml:3: engines.vllm.metrics.running: "),
            ("agent:\n  portRange: [20000, 20003]\n", "s.yaml:2: agent.portRange: must be [FIRST, LAST]"),
            ("agent:\n  fabrics:\n  - {name: a}\n", "s.yaml:3: agent.fabrics[0]: needs `hcas` or `gidPrefix`"),
            (
                "agent:\n  fabrics:\n  - {name: a, hcas: [mlx5_0]}\n  - {name: b, hcas: [mlx5_0]}\n",
                "s.yaml:4: agent.fabrics[1].hcas: `mlx5_0` is already in `a`",
            ),
            ("tls:\n  ca: ca.pem\n  cert: a.pem\n", "s.yaml:1: tls.key: is required"),
            ("redis:\n  urls: [redis:6379]\n", "s.yaml:2: redis.urls[0]: must be a URL"),
            ("sharing: {enabled: true}", "s.yaml:1: sharing.enabled: needs `redis.urls`"),
            ("providers: {p: {url: 'http://a.example/v1'}}", "s.yaml:1: providers.p.url: must start with https://"),
            ("providers: {p: {url: 'https://u:key@a.example'}}", "s.yaml:1: providers.p.url: must not hold"),
            ("providers: {p: {url: 'https://a/v1/chat/completions'}}", "s.yaml:1: providers.p.url: must end before"),
            ("auth: {enabled: true, allowExternal: true}", "s.yaml:1: auth.allowExternal: is for a gateway without"),
            ("store: {sqlitePath: a, postgresUrlFile: b}", "s.yaml:1: store: takes only one"),
            ("console: {enabled: true}", "s.yaml:1: console.enabled: needs `auth.enabled`"),
            ("metrics: {maxTeams: 10001}", "s.yaml:1: metrics.maxTeams: must be from 0 to 10000"),
            ("tracing: {endpoint: 'collector:4317'}", "s.yaml:1: tracing.endpoint: must be a URL"),
            ("tracing: {endpoint: 'http://c:4318/v1/traces'}", "s.yaml:1: tracing.endpoint: must be a URL without"),
            ("tracing: {sampleRatio: 10}", "s.yaml:1: tracing.sampleRatio: must be from 0 to 1"),
            ("tracing: {headers: {a b: c}}", "s.yaml:1: tracing.headers.a b: must be a header's name"),
            ("tracing: {endpoint: 'http://c', caFile: ca.pem}", "s.yaml:1: tracing.caFile: needs an https://"),
            ("log: {}\n---\nlog: {}\n", "s.yaml:3: settings must be one YAML document"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn bands_are_sorted_and_must_make_sense_together() {
        let bands = |low: &str| {
            parse(&format!("admission:\n  bands:\n  - {low}\n  - {{name: hi, priority: 9, saturationCeiling: 1}}"))
        };
        let admission = bands("{name: lo, priority: 1, saturationCeiling: 0.5}").unwrap().admission;
        assert_eq!((admission.band_named("lo"), admission.default_band()), (Some(1), 0));
        for (low, field) in [
            ("{name: lo, priority: 1, saturationCeiling: 2}", "3: admission.bands[0].saturationCeiling"),
            ("{name: hi, priority: 1, saturationCeiling: 1}", "4: admission.bands[1].name"),
            ("{name: lo, priority: 9, saturationCeiling: 1}", "4: admission.bands[1].priority"),
        ] {
            assert!(bands(low).unwrap_err().starts_with(&format!("s.yaml:{field}")), "{low}");
        }
    }

    #[test]
    fn metric_names_are_overridden_for_one_engine() {
        let settings =
            parse("engines: {vllm: {metrics: {kvUsage: 'vllm:gpu_cache_usage_perc', kvCapacity: ''}}}").unwrap();
        let vllm = settings.metrics_of(EngineKind::Vllm);
        assert_eq!(vllm.kv_usage.as_deref(), Some("vllm:gpu_cache_usage_perc"));
        assert_eq!(vllm.kv_capacity, None);
        assert_eq!(vllm.running, "vllm:num_requests_running");
        assert_eq!(settings.metrics_of(EngineKind::Sim), EngineKind::Sim.default_metrics());
    }
}
