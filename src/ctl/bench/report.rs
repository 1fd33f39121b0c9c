//! A benchmark in words and tables.

use std::fmt::Write;

use llmgw_controller_core::{
    capacity::{Ramp, Shape, Step},
    views::{AppliedView, BenchmarkView, CapacityView, SloView},
};

use crate::{
    ctl::get::age,
    table::{self, Column, joined, show},
};

pub(in crate::ctl) const COLUMNS: &[Column<BenchmarkView>] = &[
    ("NAME", |view| show(&view.name)),
    ("CLASS", |view| show(&view.gpu_class)),
    ("ENGINE", |view| show(&view.measurement.engine_version)),
    ("TOKENS", |view| format!("{}+{}", view.measurement.shape.prompt_tokens, view.measurement.shape.output_tokens)),
    ("CONCURRENCY", |view| show(&first_capacity(view).map(|capacity| capacity.max_concurrency_at_slo))),
    ("REQ/S", |view| show(&first_capacity(view).map(|capacity| figure(capacity.requests_per_second)))),
    ("AGE", |view| age(view.measurement.measured_at)),
    ("STATUS", status),
];

struct StepRow {
    step: Step,
    meets_slo: bool,
}

const STEPS: &[Column<StepRow>] = &[
    ("CONCURRENCY", |row| show(&row.step.concurrency)),
    ("REQUESTS", |row| show(&row.step.requests)),
    ("REQ/S", |row| figure(row.step.requests_per_second)),
    ("TOKENS/S", |row| figure(row.step.tokens_per_second)),
    ("TTFT-P50", |row| ms(row.step.ttft_p50_ms)),
    ("TTFT-P95", |row| ms(row.step.ttft_p95_ms)),
    ("TTFT-P99", |row| ms(row.step.ttft_p99_ms)),
    ("TPOT-P50", |row| ms(row.step.tpot_p50_ms)),
    ("TPOT-P99", |row| ms(row.step.tpot_p99_ms)),
    ("CACHED", |row| row.step.cached_percent.map_or("-".into(), |percent| format!("{percent:.0}%"))),
    ("SLO", |row| show(row.step.failure.as_deref().unwrap_or(if row.meets_slo { "met" } else { "missed" }))),
];

/// The capacity without a shared prefix, which is the one that counts.
fn first_capacity(benchmark: &BenchmarkView) -> Option<&CapacityView> {
    benchmark.capacities.first()?.as_ref()
}

/// Rounds to about three digits.
pub(in crate::ctl) fn figure(number: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|limit| number < **limit).count();
    let text = format!("{number:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

fn ms(millis: f64) -> String {
    format!("{}ms", figure(millis))
}

pub(in crate::ctl) fn describe_slo(slo: SloView) -> String {
    let ttft = slo.ttft_p99_ms.map(|limit| format!("a p99 TTFT of {}", ms(limit)));
    let tpot = slo.tpot_p99_ms.map(|limit| format!("a p99 TPOT of {}", ms(limit)));
    joined(ttft.into_iter().chain(tpot), " and ")
}

pub(in crate::ctl) fn describe_shape(shape: Shape) -> String {
    format!("prompts of {} tokens and answers of {}", shape.prompt_tokens, shape.output_tokens)
}

fn status(benchmark: &BenchmarkView) -> String {
    if let Some(why) = &benchmark.stale {
        return format!("stale: {}", show(why));
    }
    match &benchmark.applied {
        None => "not applied".into(),
        Some(applied) if applied.measured_at == benchmark.measurement.measured_at => "applied".into(),
        Some(_) => "an earlier one is applied".into(),
    }
}

pub(in crate::ctl) fn describe(benchmark: &BenchmarkView) -> String {
    let measurement = &benchmark.measurement;
    let mut text = show(&benchmark.name);
    if let Some(version) = &measurement.engine_version {
        let _ = write!(text, ", engine version {}", show(version));
    }
    let _ = writeln!(text, ": {}\nSLO: {}", describe_shape(measurement.shape), describe_slo(benchmark.slo));
    for (ramp, capacity) in measurement.ramps.iter().zip(&benchmark.capacities) {
        text.push('\n');
        if measurement.ramps.len() > 1 {
            let _ = writeln!(text, "With {}% of each prompt shared:", ramp.prefix_percent);
        }
        let _ = writeln!(text, "{}\n{}", steps_table(ramp, capacity.as_ref()), describe_capacity(capacity.as_ref()));
    }
    if measurement.had_traffic {
        text += "Clients used the model meanwhile, so the real capacity may be higher.\n";
    }
    if let Some(AppliedView { weight, max_concurrency, target_waiting, requests_per_second, .. }) = benchmark.applied {
        let rate = figure(requests_per_second);
        let _ = writeln!(
            text,
            "In force: weight {weight}; {max_concurrency} running and {target_waiting} waiting on a replica; \
             scaling by {rate} requests a second."
        );
    }
    let status = if benchmark.profile.is_some() { status(benchmark) } else { "not stored".into() };
    format!("{text}Status: {status}\n")
}

fn steps_table(ramp: &Ramp, capacity: Option<&CapacityView>) -> String {
    let row = |step: &Step| StepRow {
        step: step.clone(),
        meets_slo: capacity.is_some_and(|capacity| step.concurrency <= capacity.max_concurrency_at_slo),
    };
    table::of(&Vec::from_iter(ramp.steps.iter().map(row)), STEPS)
}

fn describe_capacity(capacity: Option<&CapacityView>) -> String {
    let Some(capacity) = capacity else { return "Even one request at a time misses the SLO.".into() };
    let rate = figure(capacity.requests_per_second);
    let more = if capacity.is_bounded { "" } else { " The SLO was never missed, so there may be more." };
    format!("Capacity: {} requests at once, and {rate} a second.{more}", capacity.max_concurrency_at_slo)
}
