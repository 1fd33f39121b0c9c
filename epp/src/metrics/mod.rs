//! The picker's Prometheus metrics. Every label value comes from the routes, the settings or a fixed set. The exception
//! is team names, whose number is capped.

mod state;
mod table;
mod teams;

use std::{collections::HashSet, fmt, sync::Arc};

use llmgw_config::Settings;
use llmgw_epp_core::dispatch::{CacheDecision, RouteTable};
use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{counter::Counter, gauge::Gauge, histogram::Histogram},
};

use self::{
    table::{Family, Table},
    teams::Teams,
};
use crate::{hub::Hub, pipeline::RequestLog};

pub(crate) struct Metrics {
    pub(crate) controller_connected: Gauge,
    pub(crate) live_pickers: Gauge,
    requests: Table<Counter, 3>,
    goodput: Table<Counter, 1>,
    errors: Table<Counter, 2>,
    duration: Table<Histogram, 2>,
    ttft: Table<Histogram, 2>,
    tpot: Table<Histogram, 2>,
    tokens: Table<Counter, 2>,
    cached_tokens: Table<Counter, 1>,
    estimated: Table<Counter, 1>,
    retries: Table<Counter, 1>,
    resumes: Table<Counter, 1>,
    fallbacks: Table<Counter, 2>,
    wait: Table<Histogram, 2>,
    rejected: Table<Counter, 2>,
    considered: Table<Histogram, 1>,
    filtered: Table<Counter, 1>,
    cache_decisions: Table<Counter, 2>,
    match_ratio: Table<Histogram, 1>,
    tokenizing: Table<Counter, 2>,
    prefills: Table<Counter, 2>,
    teams: Teams,
}

fn seconds() -> Histogram {
    Histogram::new([
        0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 120.0, 300.0, 900.0,
    ])
}

fn token_gaps() -> Histogram {
    Histogram::new([0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1.0])
}

fn shares() -> Histogram {
    Histogram::new([0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0])
}

fn replica_counts() -> Histogram {
    Histogram::new([1.0, 2.0, 4.0, 8.0, 16.0, 64.0, 256.0])
}

impl Metrics {
    pub(crate) fn new(settings: &Settings) -> Self {
        let counter = Counter::default;
        Self {
            controller_connected: Gauge::default(),
            live_pickers: Gauge::default(),
            requests: Table::new("llmgw_requests", "Requests, by how they ended", ["model", "pool", "status"], counter),
            goodput: Table::new(
                "llmgw_goodput_requests",
                "Requests that were answered within the SLO",
                ["model"],
                counter,
            ),
            errors: Table::new("llmgw_request_errors", "Failed requests, by error code", ["model", "code"], counter),
            duration: Table::new(
                "llmgw_request_duration_seconds",
                "From arrival to the end",
                ["model", "pool"],
                seconds,
            ),
            ttft: Table::new(
                "llmgw_ttft_seconds",
                "From arrival to a stream's first token",
                ["model", "pool"],
                seconds,
            ),
            tpot: Table::new(
                "llmgw_tpot_seconds",
                "The mean time between a stream's tokens",
                ["model", "pool"],
                token_gaps,
            ),
            tokens: Table::new("llmgw_tokens", "Tokens used", ["model", "direction"], counter),
            cached_tokens: Table::new(
                "llmgw_cached_tokens",
                "Prompt tokens that came from a cache",
                ["model"],
                counter,
            ),
            estimated: Table::new(
                "llmgw_usage_estimated",
                "Requests whose tokens the gateway counted",
                ["model"],
                counter,
            ),
            retries: Table::new("llmgw_retries", "Attempts after the first", ["model"], counter),
            resumes: Table::new(
                "llmgw_resumes",
                "Times that a stream was resumed on another replica",
                ["model"],
                counter,
            ),
            fallbacks: Table::new(
                "llmgw_fallbacks",
                "Requests that another model served",
                ["model", "fallback"],
                counter,
            ),
            wait: Table::new("llmgw_admission_wait_seconds", "Time in the queue", ["band", "model"], seconds),
            rejected: Table::new(
                "llmgw_admission_rejected",
                "Requests that never left the queue",
                ["band", "reason"],
                counter,
            ),
            considered: Table::new(
                "llmgw_candidates_considered",
                "Replicas scored in a pick",
                ["model"],
                replica_counts,
            ),
            cache_decisions: Table::new(
                "llmgw_cache_decision",
                "Picks, by how caches affected the choice",
                ["model", "decision"],
                counter,
            ),
            match_ratio: Table::new(
                "llmgw_prefix_match_ratio",
                "The share of a prompt cached on its replica",
                ["model"],
                shares,
            ),
            filtered: Table::new("llmgw_candidates_filtered", "Replicas left out of picks", ["model"], counter),
            tokenizing: Table::new(
                "llmgw_tokenize",
                "Prompts for a precise index, by tokenization outcome",
                ["model", "outcome"],
                counter,
            ),
            prefills: Table::new(
                "llmgw_prefills",
                "Prefills assigned to a prefill replica",
                ["model", "outcome"],
                counter,
            ),
            teams: Teams::new(&settings.metrics),
        }
    }

    pub(crate) fn count(&self, record: &RequestLog) {
        let model = record.served_model();
        let pool = record.pool();
        let band = &*record.band;
        self.requests.update([model, pool, &record.status.to_string()], Counter::inc);
        self.teams.count(record);
        if let Some(code) = record.code {
            self.errors.update([model, code], Counter::inc);
        }
        if let Some(reason) = record.rejection() {
            self.rejected.update([band, reason], Counter::inc);
        }
        let (Some(grant), Some(trace)) = (&record.grant, &record.dispatch_trace) else { return };
        self.cache_decisions.update([model, grant.cache.name()], Counter::inc);
        if grant.cache != CacheDecision::NotIndexed {
            self.match_ratio.update([model], |histogram| histogram.observe(grant.match_ratio));
        }
        self.duration.update([model, pool], |histogram| histogram.observe(record.duration.as_secs_f64()));
        if let Some(ttft) = record.ttft {
            self.ttft.update([model, pool], |histogram| histogram.observe(ttft.as_secs_f64()));
        }
        if let Some(tpot) = record.tpot {
            self.tpot.update([model, pool], |histogram| histogram.observe(tpot.as_secs_f64()));
        }
        self.wait.update([band, model], |histogram| histogram.observe(trace.waited.as_secs_f64()));
        self.considered.update([model], |histogram| histogram.observe(trace.scored as f64));
        self.tokens.update([model, "prompt"], |tokens| tokens.inc_by(record.usage.prompt));
        self.tokens.update([model, "completion"], |tokens| tokens.inc_by(record.usage.completion));
        for (table, count) in [
            (&self.goodput, record.is_goodput().into()),
            (&self.cached_tokens, record.usage.cached.unwrap_or(0)),
            (&self.estimated, record.usage.estimated.into()),
            (&self.retries, record.attempts.saturating_sub(1) as u64),
            (&self.resumes, record.resumes.unwrap_or(0).into()),
            (&self.filtered, trace.filtered as u64),
        ] {
            table.update([model], |counter| counter.inc_by(count));
        }
        if let Some(asked_for) = record.model.as_deref().filter(|asked_for| *asked_for != model) {
            self.fallbacks.update([asked_for, model], Counter::inc);
        }
    }

    pub(crate) fn count_tokenizing(&self, model: &str, outcome: &'static str) {
        self.tokenizing.update([model, outcome], Counter::inc);
    }

    pub(crate) fn count_prefill(&self, model: &str, has_responded: bool) {
        self.prefills.update([model, if has_responded { "ok" } else { "failed" }], Counter::inc);
    }

    pub(crate) fn forget_all_but(&self, table: &RouteTable) {
        let adapters = table.models.iter().flat_map(|model| &model.adapters).map(|adapter| &*adapter.name);
        let models: HashSet<&str> = table.models.iter().map(|model| &*model.served_name).chain(adapters).collect();
        // The series of a removed pool are kept, or the failures that emptied the pool would vanish before a scrape.
        let keep = |label: &str, value: &str| match label {
            "model" | "fallback" => value.is_empty() || models.contains(value),
            _ => true,
        };
        for family in self.families() {
            family.retain(&keep);
        }
    }

    fn families(&self) -> Vec<&dyn Family> {
        vec![
            &self.requests,
            &self.goodput,
            &self.errors,
            &self.duration,
            &self.ttft,
            &self.tpot,
            &self.tokens,
            &self.cached_tokens,
            &self.estimated,
            &self.retries,
            &self.resumes,
            &self.fallbacks,
            &self.wait,
            &self.rejected,
            &self.considered,
            &self.filtered,
            &self.cache_decisions,
            &self.match_ratio,
            &self.tokenizing,
            &self.prefills,
        ]
    }
}

pub(crate) struct Exporter(pub(crate) Arc<Hub>);

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exporter")
    }
}

impl Collector for Exporter {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for family in self.0.metrics.families() {
            family.encode(&mut encoder)?;
        }
        state::encode(&self.0, &mut encoder)
    }
}

/// Exports the per-team metrics. They are separate because access to them is more restricted.
pub(crate) struct TeamExporter(pub(crate) Arc<Hub>);

impl fmt::Debug for TeamExporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TeamExporter")
    }
}

impl Collector for TeamExporter {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        self.0.metrics.teams.encode(&mut encoder, self.0.clock.now())
    }
}
