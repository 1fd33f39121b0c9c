//! Per-team metrics. Clients can invent tenant names, so the number of teams with their own series is capped.

use std::{collections::BTreeMap, fmt, time::Duration};

use llmgw_config::settings;
use llmgw_epp_core::{LabelMap, Time};
use llmgw_tenancy::{Millis, Period};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet},
    metrics::{MetricType, histogram::Histogram},
};

use crate::{pipeline::RequestLog, wall_clock};

const MICROS_PER_UNIT: f64 = 1e6;

pub(super) struct Teams {
    label_map: Mutex<LabelMap<Team>>,
    idle_timeout: Duration,
}

#[derive(Clone)]
struct Team {
    requests: [u64; Outcome::NAMES.len()],
    prompt_tokens: u64,
    completion_tokens: u64,
    cached_tokens: u64,
    cost_micros: u64,
    ttft: Histogram,
    /// The number of requests that exceeded a limit which is observed but not enforced, by the limit's name.
    over_observed: BTreeMap<&'static str, u64>,
    /// The spent shares of the daily and the monthly budget at the team's latest request, and the time of that request.
    budget_shares: ([Option<f64>; 2], Millis),
}

impl Default for Team {
    fn default() -> Self {
        let ttft = Histogram::new([0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 30.0, 120.0]);
        Self {
            requests: [0; _],
            prompt_tokens: 0,
            completion_tokens: 0,
            cached_tokens: 0,
            cost_micros: 0,
            ttft,
            over_observed: BTreeMap::new(),
            budget_shares: Default::default(),
        }
    }
}

#[derive(Clone, Copy)]
enum Outcome {
    Ok,
    Limited,
    ClientGone,
    ClientError,
    ServerError,
}

impl Outcome {
    const NAMES: [&str; 5] = ["ok", "limited", "client_gone", "client_error", "server_error"];

    fn of(record: &RequestLog) -> Self {
        match record.status {
            _ if record.code.is_none() => Self::Ok,
            _ if record.is_limited() => Self::Limited,
            _ if record.client_left() => Self::ClientGone,
            // A 429 that no limit caused is a full queue or a busy engine.
            429 | 500.. => Self::ServerError,
            _ => Self::ClientError,
        }
    }
}

impl Teams {
    pub(super) fn new(settings: &settings::Metrics) -> Self {
        Self { label_map: Mutex::new(LabelMap::new(settings.max_teams)), idle_timeout: settings.team_idle_timeout }
    }

    pub(super) fn count(&self, record: &RequestLog) {
        let Some(name) = record.team() else { return };
        let mut label_map = self.label_map.lock();
        let team = label_map.entry(name, record.arrived + record.duration);
        team.requests[Outcome::of(record) as usize] += 1;
        team.prompt_tokens += record.usage.prompt;
        team.completion_tokens += record.usage.completion;
        team.cached_tokens += record.usage.cached.unwrap_or(0);
        team.cost_micros = team.cost_micros.saturating_add_signed(record.cost().map_or(0, |cost| cost.0));
        if let Some(ttft) = record.ttft {
            team.ttft.observe(ttft.as_secs_f64());
        }
        match &record.warnings {
            Some(warnings) => {
                team.budget_shares = (warnings.team_shares, wall_clock());
                for (_, limit) in &warnings.observed {
                    *team.over_observed.entry(limit).or_default() += 1;
                }
            }
            // The request passed its limits, and none of those limits was a team budget.
            None if record.cost().is_some() => team.budget_shares = Default::default(),
            None => {}
        }
    }

    /// Idle teams are removed only here, during a scrape, so that their last requests are exported at least once.
    pub(super) fn encode(&self, encoder: &mut DescriptorEncoder<'_>, now: Time) -> fmt::Result {
        let mut label_map = self.label_map.lock();
        let teams = Vec::from_iter(label_map.iter().map(|(name, team)| (name.to_owned(), team.clone())));
        label_map.forget_idle(self.idle_timeout, now);
        drop(label_map);

        counters(encoder, "llmgw_team_requests", "A team's requests, by how they ended", &teams, |team| {
            Outcome::NAMES.into_iter().zip(team.requests).map(|(outcome, count)| (Some(("outcome", outcome)), count))
        })?;
        counters(encoder, "llmgw_team_tokens", "Tokens that a team has used", &teams, |team| {
            [("prompt", team.prompt_tokens), ("completion", team.completion_tokens)]
                .map(|(direction, count)| (Some(("direction", direction)), count))
        })?;
        counters(
            encoder,
            "llmgw_team_cached_tokens",
            "A team's prompt tokens that came from a cache",
            &teams,
            |team| [(None, team.cached_tokens)],
        )?;

        let help = "A team's requests that were over a limit which is only observed";
        counters(encoder, "llmgw_team_over_observed_limit", help, &teams, |team| {
            Vec::from_iter(team.over_observed.iter().map(|(limit, count)| (Some(("limit", *limit)), *count)))
        })?;
        encode_budget_shares(encoder, &teams)?;
        let help = "What a team has spent, in the units of prices";
        let mut costs = encoder.encode_descriptor("llmgw_team_cost", help, None, MetricType::Counter)?;
        for (name, team) in &teams {
            let units = team.cost_micros as f64 / MICROS_PER_UNIT;
            costs.encode_family(&[("team", &**name)])?.encode_counter::<NoLabelSet, _, u64>(&units, None)?;
        }
        let help = "From arrival to the first token of a team's streams";
        let mut ttfts = encoder.encode_descriptor("llmgw_team_ttft_seconds", help, None, MetricType::Histogram)?;
        for (name, team) in &teams {
            team.ttft.encode(ttfts.encode_family(&[("team", &**name)])?)?;
        }
        Ok(())
    }
}

fn encode_budget_shares(encoder: &mut DescriptorEncoder<'_>, teams: &[(String, Team)]) -> fmt::Result {
    let help = "The share of a team's budget that was spent at its latest request";
    let mut family = encoder.encode_descriptor("llmgw_team_budget_used_ratio", help, None, MetricType::Gauge)?;
    for (name, Team { budget_shares: (shares, seen_at), .. }) in teams {
        for (period, share) in Period::BOTH.into_iter().zip(shares) {
            if let Some(share) = share.filter(|_| wall_clock() < period.end(*seen_at)) {
                family.encode_family(&[("team", &**name), ("period", period.name())])?.encode_gauge(&share)?;
            }
        }
    }
    Ok(())
}

/// Encodes one counter family for all teams. `samples` returns a team's counts, each with an optional extra label.
fn counters<S: IntoIterator<Item = (Option<(&'static str, &'static str)>, u64)>>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    teams: &[(String, Team)],
    samples: impl Fn(&Team) -> S,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
    for (name, team) in teams {
        for (label, count) in samples(team) {
            let labels = Vec::from_iter([("team", &**name)].into_iter().chain(label));
            family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
        }
    }
    Ok(())
}
