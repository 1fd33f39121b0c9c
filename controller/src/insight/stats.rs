//! Feeds a picker's statistics into model health, the recent request rates and the traffic history.

use llmgw_controller_core::{
    Observation, Outcomes,
    traffic::{
        Counts, ErrorClass,
        history::{Series, Sums},
    },
};
use llmgw_proto::v1::{ErrorCount, PickerStats, TrafficCounts, TrafficSeries};

use crate::{hub::Hub, state::tenants::now};

/// Takes the traffic counts and the errors out of `stats`, which then describes only the current state.
pub(super) fn apply_report(hub: &Hub, stream: u64, stats: &mut PickerStats) {
    let traffic = std::mem::take(&mut stats.traffic);
    hub.tenants.traffic_log.add_errors(std::mem::take(&mut stats.errors));
    if hub.settings.console.enabled {
        add_to_history(hub, &traffic);
    }
    let mut outcomes = Vec::new();
    for series in traffic.into_iter().filter(|series| series.late_at.is_none() && !series.model.is_empty()) {
        let TrafficCounts {
            requests,
            goodput,
            failed,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            ttft_ms,
            answered,
            errors,
            ..
        } = series.counts.unwrap_or_default();
        let counts = Counts { requests, goodput, failed, prompt_tokens, cached_tokens, completion_tokens, ttft_ms };
        hub.insight.traffic.lock().add(series.model.clone(), &counts, hub.now());
        let classify = |ErrorCount { status, code, count }| (ErrorClass::of(status, &code), code, count);
        outcomes.push(Outcomes { model: series.model, answered, errors: errors.into_iter().map(classify).collect() });
    }
    let ejected = stats.endpoints.iter().filter(|endpoint| endpoint.is_ejected);
    let observation = Observation {
        ejected: ejected.map(|endpoint| (endpoint.name.clone(), endpoint.ejection.clone())).collect(),
        unusable: stats.unusable_models.iter().cloned().collect(),
        outcomes,
    };
    // Returning false schedules no extra reconcile pass, since the next periodic pass is soon enough.
    hub.apply_report(|fleet, now| {
        fleet.picker_observed(stream, observation, now);
        false
    });
}

fn add_to_history(hub: &Hub, traffic: &[TrafficSeries]) {
    let now = now();
    let mut history = hub.tenants.traffic_log.history.lock();
    history.mark_watched(now);
    for TrafficSeries { model, counts, team, band, late_at } in traffic {
        // A series without a band also lacks teams, errors and goodput, so it is left out of the history.
        let Some(counts) = counts.as_ref().filter(|_| !band.is_empty()) else { continue };
        let series = Series { team: team.clone(), band: band.clone(), model: model.clone() };
        history.add(late_at.map_or(now, |at| at.clamp(0, now)), &series, sums_of(counts));
    }
}

fn sums_of(counts: &TrafficCounts) -> Sums {
    // Counts are capped, so that no sum in the store overflows.
    let bounded = |count: u64| count.min(1 << 40) as i64;
    let mut sums = Sums {
        requests: bounded(counts.requests),
        goodput: bounded(counts.goodput),
        prompt_tokens: bounded(counts.prompt_tokens),
        cached_tokens: bounded(counts.cached_tokens),
        completion_tokens: bounded(counts.completion_tokens),
        ..Sums::default()
    };
    for error in &counts.errors {
        sums.add_errors(ErrorClass::of(error.status, &error.code), bounded(error.count));
    }
    for (histogram, times) in [(&mut sums.ttft, &counts.ttft_ms), (&mut sums.queue, &counts.queue_ms)] {
        for (millis, count) in times {
            histogram.add(*millis, bounded(*count));
        }
    }
    sums
}
