//! Reads the numbers that scheduling needs from an engine's Prometheus text.

use llmgw_config::EngineMetrics;

const START_TIME: &str = "process_start_time_seconds";

/// One reading of an engine, over all its data-parallel ranks.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct EngineStats {
    pub running: u32,
    pub waiting: u32,
    /// From 0 to 1: the mean over ranks, since the engine spreads its requests over them.
    pub kv_usage: Option<f64>,
    pub kv_capacity_tokens: Option<u64>,
    /// The sum of the engine's counters of work. Only its changes mean anything.
    pub work_done: Option<u64>,
    /// Whether `work_done` moves during a request, and not only at its end.
    pub counts_live: bool,
    /// `None` if the engine does not count output while it generates it.
    pub decoded: Option<Decoded>,
    pub start_time: Option<u64>,
}

/// A live counter of an engine's output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decoded {
    /// The tokens of all sequences.
    Tokens(u64),
    /// Batches, in each of which every running sequence got a token.
    Batches(u64),
}

impl EngineStats {
    /// During a long prefill, only KV use moves.
    pub fn has_moved_since(&self, old: &Self) -> bool {
        old.work_done != self.work_done || old.kv_usage < self.kv_usage
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the engine does not publish {0}")]
pub struct MissingMetric(String);

#[derive(Debug, Clone, Copy, Default)]
struct Total {
    sum: f64,
    series: u32,
}

impl Total {
    fn found(self) -> Option<f64> {
        (self.series > 0).then_some(self.sum)
    }
}

pub fn parse(text: &str, names: &EngineMetrics) -> Result<EngineStats, MissingMetric> {
    let wanted = [
        Some(names.running.as_str()),
        Some(names.waiting.as_str()),
        names.kv_usage.as_deref(),
        names.kv_capacity.as_deref(),
        names.prompt_tokens.as_deref(),
        names.generated_tokens.as_deref(),
        names.steps.as_deref(),
        Some(START_TIME),
    ];
    let mut totals = [Total::default(); 8];
    for line in text.lines().map(str::trim_start) {
        let (name, rest) = line.split_at(line.find(['{', ' ', '\t']).unwrap_or(line.len()));
        let name = if names.also_waiting.contains(&name) { &names.waiting } else { name };
        let Some(slot) = wanted.iter().position(|wanted| *wanted == Some(name)) else { continue };
        if let Some(value) = sample_value(rest, name.ends_with("_total")) {
            totals[slot].sum += value;
            totals[slot].series += 1;
        }
    }
    let [running, waiting, kv_usage, kv_capacity, prompt, generated, steps, start_time] = totals;
    let required = |total: Total, name: &str| total.found().ok_or_else(|| MissingMetric(name.to_owned()));
    let counters = [prompt, generated, steps].into_iter().filter_map(Total::found);
    Ok(EngineStats {
        running: required(running, &names.running)?.min(1e6) as u32,
        waiting: required(waiting, &names.waiting)?.min(1e6) as u32,
        kv_usage: match &names.kv_usage {
            Some(name) => Some((required(kv_usage, name)? / f64::from(kv_usage.series)).min(1.0)),
            None => None,
        },
        kv_capacity_tokens: kv_capacity.found().map(|tokens| tokens as u64).filter(|tokens| *tokens > 1),
        work_done: counters.reduce(|a, b| a + b).map(|work| work as u64),
        counts_live: if names.steps.is_some() { steps.series > 0 } else { generated.series > 0 },
        decoded: match names.steps {
            None => generated.found().map(|tokens| Decoded::Tokens(tokens as u64)),
            Some(_) => steps.found().filter(|_| names.steps_are_batches).map(|steps| Decoded::Batches(steps as u64)),
        },
        start_time: start_time.found().map(|seconds| (seconds * 1000.0) as u64),
    })
}

/// What one series adds to its metric. `None` for one that repeats another, or that makes no sense.
fn sample_value(after_name: &str, is_counter: bool) -> Option<f64> {
    let (mut cache_tokens, mut block_size, mut blocks) = (None, None, None);
    let mut is_repeat = false;
    let rest = read_labels(after_name, |name, value| match name {
        // SGLang repeats a total for each rank of one model copy, and breaks a gauge down by priority.
        "tp_rank" | "pp_rank" if !after_name.contains("dp_rank=") || name == "pp_rank" => is_repeat |= value != "0",
        "priority" => is_repeat |= !value.is_empty() && !is_counter,
        // vLLM states its cache size in the labels of a gauge that is always 1.
        "kv_cache_size_tokens" => cache_tokens = value.parse::<f64>().ok(),
        "block_size" => block_size = value.parse::<f64>().ok(),
        "num_gpu_blocks" => blocks = value.parse::<f64>().ok(),
        _ => {}
    })?;
    let stated = cache_tokens.or(block_size.zip(blocks).map(|(size, count)| size * count));
    let value = stated.or_else(|| rest.split_whitespace().next()?.parse().ok())?;
    (!is_repeat && value.is_finite() && value >= 0.0).then_some(value)
}

/// Calls `each` with every label, and returns what follows them.
fn read_labels<'a>(text: &'a str, mut each: impl FnMut(&'a str, &'a str)) -> Option<&'a str> {
    let Some(mut rest) = text.strip_prefix('{') else { return Some(text) };
    loop {
        rest = rest.trim_start_matches([',', ' ']);
        if let Some(after) = rest.strip_prefix('}') {
            return Some(after);
        }
        let (name, quoted) = rest.split_once("=\"")?;
        let mut escaped = false;
        let end = quoted.bytes().position(|b| {
            !std::mem::take(&mut escaped) && {
                escaped = b == b'\\';
                b == b'"'
            }
        })?;
        each(name, &quoted[..end]);
        rest = &quoted[end + 1..];
    }
}

#[cfg(test)]
mod tests {
    use llmgw_config::EngineKind;

    use super::*;

    fn read(kind: EngineKind, text: &str) -> Result<EngineStats, MissingMetric> {
        parse(text, &kind.default_metrics())
    }

    #[test]
    fn reads_recorded_vllm() {
        let stats = read(EngineKind::Vllm, include_str!("../recordings/vllm/metrics.txt")).unwrap();
        assert_eq!((stats.running, stats.waiting, stats.kv_capacity_tokens), (2, 4, Some(6400)));
        assert_eq!((stats.work_done, stats.counts_live), (Some(1615 + 346), true));
        assert!((stats.kv_usage.unwrap() - 0.0408).abs() < 1e-4 && stats.start_time.is_some());
    }

    #[test]
    fn reads_recorded_llamacpp_without_kv() {
        let stats = read(EngineKind::Llamacpp, include_str!("../recordings/llamacpp/metrics.txt")).unwrap();
        assert_eq!((stats.running, stats.waiting, stats.kv_usage, stats.counts_live), (2, 4, None, true));
    }

    #[test]
    fn data_parallel_counts_add_up_and_kv_use_is_their_mean() {
        let stats = read(EngineKind::Vllm, include_str!("../recordings/vllm/metrics-data-parallel.txt")).unwrap();
        assert_eq!((stats.running, stats.waiting, stats.kv_capacity_tokens), (1, 1, Some(12_800)));
        assert!((stats.kv_usage.unwrap() - 0.0102).abs() < 1e-4);
    }

    #[test]
    fn sglang_ranks_and_priorities_are_counted_once() {
        let text = r#"
            sglang:num_running_reqs{model_name="a,\"}b",tp_rank="0",pp_rank="0",priority=""} 5 1700000000
            sglang:num_running_reqs{model_name="m",tp_rank="1",pp_rank="0",priority=""} 5
            sglang:num_running_reqs{model_name="m",tp_rank="0",pp_rank="1",priority=""} 5
            sglang:num_running_reqs{model_name="m",tp_rank="0",pp_rank="0",priority="3"} 2
            sglang:num_queue_reqs{dp_rank="0",tp_rank="0"} 1
            sglang:num_queue_reqs{dp_rank="1",tp_rank="4"} 2
            sglang:token_usage{tp_rank="0"} 0.5
            sglang:num_decode_prealloc_queue_reqs{tp_rank="0"} 4
            sglang:generation_tokens_total{priority="3"} 10
        "#;
        let stats = read(EngineKind::Sglang, text).unwrap();
        assert_eq!((stats.running, stats.waiting, stats.kv_usage, stats.counts_live), (5, 7, Some(0.5), false));
        assert_eq!(stats.work_done, Some(10));
    }

    #[test]
    fn a_named_gauge_that_is_absent_or_nonsense_is_reported() {
        let base = "vllm:num_requests_running 1\nvllm:num_requests_waiting 0\n";
        for rest in ["", "vllm:kv_cache_usage_perc NaN", "vllm:kv_cache_usage_perc{a=\"", "vllm:kv_cache_usage_perc -1"]
        {
            let missing = read(EngineKind::Vllm, &format!("{base}{rest}")).unwrap_err();
            assert_eq!(missing.to_string(), "the engine does not publish vllm:kv_cache_usage_perc");
        }
    }
}
