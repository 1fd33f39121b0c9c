//! A benchmark in words and tables.

use std::fmt::Write;

use serde_json::Value;

use crate::{
    ctl::get::age,
    table::{self, Column, joined, list, show},
};

pub(in crate::ctl) const COLUMNS: &[Column] = &[
    ("NAME", |own| show(&own["name"])),
    ("CLASS", |own| show(&own["gpuClass"])),
    ("ENGINE", |own| show(&own["engineVersion"])),
    ("TOKENS", |own| format!("{}+{}", own["promptTokens"], own["outputTokens"])),
    ("CONCURRENCY", |own| show(&own["capacities"][0]["maxConcurrencyAtSlo"])),
    ("REQ/S", |own| figure(&own["capacities"][0]["requestsPerSecond"])),
    ("AGE", |own| age(&own["measuredAt"])),
    ("STATUS", status),
];

const STEPS: &[Column] = &[
    ("CONCURRENCY", |step| show(&step["concurrency"])),
    ("REQUESTS", |step| show(&step["requests"])),
    ("REQ/S", |step| figure(&step["requestsPerSecond"])),
    ("TOKENS/S", |step| figure(&step["tokensPerSecond"])),
    ("TTFT-P50", |step| ms(&step["ttftP50Ms"])),
    ("TTFT-P95", |step| ms(&step["ttftP95Ms"])),
    ("TTFT-P99", |step| ms(&step["ttftP99Ms"])),
    ("TPOT-P50", |step| ms(&step["tpotP50Ms"])),
    ("TPOT-P99", |step| ms(&step["tpotP99Ms"])),
    ("CACHED", |step| step["cachedPercent"].as_f64().map_or("-".into(), |percent| format!("{percent:.0}%"))),
    ("SLO", |step| show(&step["verdict"])),
];

/// To about three digits.
pub(in crate::ctl) fn figure(value: &Value) -> String {
    let Some(number) = value.as_f64() else { return show(value) };
    let decimals = [100.0, 10.0, 1.0].iter().filter(|limit| number < **limit).count();
    let text = format!("{number:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

fn ms(value: &Value) -> String {
    format!("{}ms", figure(value))
}

pub(in crate::ctl) fn slo_words(slo: &Value) -> String {
    let limits =
        [("TTFT", &slo["ttftP99Ms"]), ("TPOT", &slo["tpotP99Ms"])].into_iter().filter(|(_, limit)| limit.is_number());
    joined(limits.map(|(what, limit)| format!("a p99 {what} of {}", ms(limit))), " and ")
}

pub(in crate::ctl) fn shape_words(shape: &Value) -> String {
    format!("prompts of {} tokens and answers of {}", shape["promptTokens"], shape["outputTokens"])
}

fn status(benchmark: &Value) -> String {
    match (&benchmark["stale"], &benchmark["applied"]["measuredAt"]) {
        (why @ Value::String(_), _) => format!("stale: {}", show(why)),
        (_, Value::Null) => "not applied".into(),
        (_, at) if *at == benchmark["measuredAt"] => "applied".into(),
        _ => "an earlier one is applied".into(),
    }
}

pub(in crate::ctl) fn describe(benchmark: &Value) -> String {
    let version = benchmark["engineVersion"]
        .is_string()
        .then(|| format!(", engine version {}", show(&benchmark["engineVersion"])));
    let mut text = format!("{}{}: {}\n", show(&benchmark["name"]), version.unwrap_or_default(), shape_words(benchmark));
    let _ = writeln!(text, "SLO: {}", slo_words(&benchmark["slo"]));
    let ramps = list(&benchmark["ramps"]);
    for (ramp, capacity) in ramps.iter().zip(list(&benchmark["capacities"])) {
        let mut steps = ramp["steps"].clone();
        for step in steps.as_array_mut().into_iter().flatten() {
            let is_met = step["concurrency"].as_u64() <= capacity["maxConcurrencyAtSlo"].as_u64();
            step["verdict"] = step["failure"].as_str().unwrap_or(if is_met { "met" } else { "missed" }).into();
        }
        let title = if ramps.len() > 1 {
            format!("With {}% of each prompt shared:\n", ramp["prefixPercent"])
        } else {
            String::new()
        };
        let _ = writeln!(text, "\n{title}{}\n{}", table::of(&steps, STEPS), capacity_words(capacity));
    }
    if benchmark["hadTraffic"] == true {
        text += "Clients used the model meanwhile, so the real capacity may be higher.\n";
    }
    let applied = &benchmark["applied"];
    if applied.is_object() {
        let [weight, running, waiting] = ["weight", "maxConcurrency", "targetWaiting"].map(|key| &applied[key]);
        let rate = figure(&applied["requestsPerSecond"]);
        let _ = writeln!(
            text,
            "In force: weight {weight}; {running} running and {waiting} waiting on a replica; scaling by {rate} requests a second."
        );
    }
    text + &if benchmark["profile"].is_null() {
        "Status: not stored\n".into()
    } else {
        format!("Status: {}\n", status(benchmark))
    }
}

fn capacity_words(capacity: &Value) -> String {
    if capacity.is_null() {
        return "Even one request at a time misses the SLO.".into();
    }
    let (concurrency, rate) = (&capacity["maxConcurrencyAtSlo"], figure(&capacity["requestsPerSecond"]));
    let more = if capacity["isBounded"] == true { "" } else { " The SLO was never missed, so there may be more." };
    format!("Capacity: {concurrency} requests at once, and {rate} a second.{more}")
}
