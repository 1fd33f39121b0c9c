//! The `metrics` and `tracing` settings.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::Check;
use crate::units::duration;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Metrics {
    /// How many teams get their own metric series in one picker. The other teams share one series.
    pub max_teams: usize,
    /// A team that sends nothing for this long gives up its series.
    #[serde(deserialize_with = "duration")]
    pub team_idle_timeout: Duration,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { max_teams: 100, team_idle_timeout: Duration::from_secs(86_400) }
    }
}

impl Metrics {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        check.within("metrics.maxTeams", self.max_teams, 0..=10_000);
        check.duration("metrics.teamIdleTimeout", self.team_idle_timeout);
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Tracing {
    /// The URL of a collector's OTLP/gRPC port. Tracing is off if this is unset.
    pub endpoint: Option<String>,
    pub sample_ratio: f64,
    /// A client's `traceparent` decides whether its request is sampled.
    pub follow_client: bool,
    pub service_name: String,
    pub resource_attributes: BTreeMap<String, String>,
    /// Headers that are sent with each export of traces.
    pub headers: BTreeMap<String, String>,
    /// A file of CA certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The timeout for one export, and for the final exports when the picker stops.
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    /// The most traces that may wait for export. Further traces are dropped.
    pub max_queued_traces: usize,
}

impl Default for Tracing {
    fn default() -> Self {
        Self {
            endpoint: None,
            sample_ratio: 1.0,
            follow_client: true,
            service_name: "llmgw".into(),
            resource_attributes: BTreeMap::new(),
            headers: BTreeMap::new(),
            ca_file: None,
            timeout: Duration::from_secs(5),
            max_queued_traces: 4096,
        }
    }
}

impl Tracing {
    pub fn uses_tls(&self) -> bool {
        self.endpoint.as_ref().is_some_and(|endpoint| endpoint.starts_with("https://"))
    }

    pub(super) fn check(&self, check: &mut Check<'_>) {
        if !self.endpoint.as_deref().is_none_or(is_origin) {
            check
                .fail("tracing.endpoint", "must be a URL without a path, such as http://collector:4317, for OTLP/gRPC");
        }
        check.within("tracing.sampleRatio", self.sample_ratio, 0.0..=1.0);
        if self.service_name.is_empty() {
            check.fail("tracing.serviceName", "cannot be empty");
        }
        for (name, value) in &self.headers {
            let is_name = !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
            if !is_name || !value.bytes().all(|b| b == b' ' || b.is_ascii_graphic()) {
                check.fail(&format!("tracing.headers.{name}"), "must be a header's name, with a value in ASCII");
            }
        }
        if self.ca_file.is_some() && !self.uses_tls() {
            check.fail("tracing.caFile", "needs an https:// endpoint");
        }
        check.duration("tracing.timeout", self.timeout);
        check.within("tracing.maxQueuedTraces", self.max_queued_traces, 1..=1_000_000);
    }
}

fn is_origin(url: &str) -> bool {
    let host = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://")).unwrap_or_default();
    let host = host.strip_suffix('/').unwrap_or(host);
    !host.is_empty() && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.:[]".contains(&b))
}
