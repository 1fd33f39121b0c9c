//! Reads the numbers that scheduling needs from an engine's Prometheus text.

use std::collections::BTreeMap;

use llmgw_config::EngineMetrics;

/// The reason why an engine such as Ollama cannot be scraped. It does not count as a failure.
pub const NO_METRICS: &str = "it publishes no metrics";

const START_TIME: &str = "process_start_time_seconds";

/// One reading of an engine, or of one of its data-parallel ranks.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct EngineStats {
    pub running: u32,
    pub waiting: u32,
    /// The KV cache usage, from 0 to 1. It is the mean over ranks, since the engine spreads its requests over them.
    pub kv_usage: Option<f64>,
    pub kv_capacity_tokens: Option<u64>,
    /// The size of the engine's KV cache in CPU memory.
    pub offload_capacity_tokens: Option<u64>,
    /// The sum of the engine's counters of work. Only its changes mean anything.
    pub work_done: Option<u64>,
    /// Whether `work_done` moves during a request, and not only at its end.
    pub counts_live: bool,
    /// The output so far, or `None` if the engine does not count output while it decodes.
    pub decoded: Option<Decoded>,
    pub start_time: Option<u64>,
}

/// A live counter of an engine's output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decoded {
    /// The tokens of all sequences.
    Tokens(u64),
    /// The number of decode steps, in each of which every running sequence got a token.
    Batches(u64),
}

impl EngineStats {
    /// Whether the engine has made progress since `old`. During a long prefill, only the KV cache usage changes.
    pub fn has_moved_since(&self, old: &Self) -> bool {
        old.work_done != self.work_done || old.kv_usage < self.kv_usage
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the engine does not publish {0}")]
pub struct MissingMetric(String);

/// An engine's page of metrics.
#[derive(Debug, Clone, PartialEq)]
pub struct Scrape {
    pub whole: EngineStats,
    /// The statistics of each data-parallel rank in order, if the engine has several.
    pub ranks: Vec<EngineStats>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Total {
    sum: f64,
    series: u32,
}

/// The total of each metric that is wanted, in the order of [`wanted`].
type Totals = [Total; 9];
/// The indices of the two cache capacities. Every worker of a rank may report them, so they are not summed.
const CAPACITIES: [usize; 2] = [3, 4];

impl Total {
    fn found(self) -> Option<f64> {
        (self.series > 0).then_some(self.sum)
    }
}

fn wanted(names: &EngineMetrics) -> [Option<&str>; 9] {
    [
        Some(names.running.as_str()),
        Some(names.waiting.as_str()),
        names.kv_usage.as_deref(),
        names.kv_capacity.as_deref(),
        names.offload_capacity,
        names.prompt_tokens.as_deref(),
        names.generated_tokens.as_deref(),
        names.steps.as_deref(),
        Some(START_TIME),
    ]
}

fn added(a: &Totals, b: &Totals) -> Totals {
    std::array::from_fn(|index| Total { sum: a[index].sum + b[index].sum, series: a[index].series + b[index].series })
}

/// Returns the engine's statistics over all of its data-parallel ranks.
pub fn parse(text: &str, names: &EngineMetrics) -> Result<EngineStats, MissingMetric> {
    Ok(parse_ranks(text, names)?.whole)
}

pub fn parse_ranks(text: &str, names: &EngineMetrics) -> Result<Scrape, MissingMetric> {
    let wanted = wanted(names);
    let mut by_rank = BTreeMap::<Option<u8>, Totals>::new();
    for line in text.lines().map(str::trim_start) {
        let (name, rest) = line.split_at(line.find(['{', ' ', '\t']).unwrap_or(line.len()));
        let name = if names.also_waiting.contains(&name) { &names.waiting } else { name };
        let Some(slot) = wanted.iter().position(|wanted| *wanted == Some(name)) else { continue };
        let Some((rank, value)) = read_sample(rest, name.ends_with("_total")) else { continue };
        let total = &mut by_rank.entry(rank).or_default()[slot];
        total.sum = if CAPACITIES.contains(&slot) { total.sum.max(value) } else { total.sum + value };
        total.series += 1;
    }
    // vLLM's count of blocks is that of all its ranks, on each rank's series.
    let rank_count = by_rank.keys().flatten().count().max(1) as f64;
    if !text.contains("kv_cache_size_tokens=") && text.contains("num_gpu_blocks=") {
        for totals in by_rank.values_mut() {
            totals[CAPACITIES[0]].sum /= rank_count;
        }
    }
    let whole = stats_of(by_rank.values().fold(Totals::default(), |sum, rank| added(&sum, rank)), names)?;
    let common = by_rank.remove(&None).unwrap_or_default();
    // A request header selects a rank by its index on this server, so no rank may be missing.
    let numbers =
        by_rank.first_key_value().zip(by_rank.last_key_value()).and_then(|(first, last)| first.0.zip(*last.0));
    let is_complete =
        numbers.is_some_and(|(first, last)| first < last && usize::from(last - first) + 1 == by_rank.len());
    // Some engine routes ignore the requested rank, so work on any rank counts as progress for all of them.
    let stats_of_rank =
        |rank| stats_of(added(&common, rank), names).map(|own| EngineStats { work_done: whole.work_done, ..own });
    let ranks = by_rank.values().map(stats_of_rank).collect::<Result<Vec<_>, _>>();
    let has_unranked_requests = common[0].series > 0;
    let ranks = if is_complete && !has_unranked_requests { ranks.unwrap_or_default() } else { Vec::new() };
    Ok(Scrape { whole, ranks })
}

fn stats_of(totals: Totals, names: &EngineMetrics) -> Result<EngineStats, MissingMetric> {
    let [running, waiting, kv_usage, kv_capacity, offload_capacity, prompt, generated, steps, start_time] = totals;
    let required = |total: Total, name: &str| total.found().ok_or_else(|| MissingMetric(name.to_owned()));
    // A gauge whose labels lack the size has the value 1, which is not a size.
    let size = |total: Total| (total.sum > f64::from(total.series)).then_some(total.sum.min(1e12) as u64);
    let counters = [prompt, generated, steps].into_iter().filter_map(Total::found);
    Ok(EngineStats {
        running: required(running, &names.running)?.min(1e6) as u32,
        waiting: required(waiting, &names.waiting)?.min(1e6) as u32,
        kv_usage: match &names.kv_usage {
            Some(name) => Some((required(kv_usage, name)? / f64::from(kv_usage.series)).min(1.0)),
            None => None,
        },
        kv_capacity_tokens: size(kv_capacity),
        offload_capacity_tokens: size(offload_capacity),
        work_done: counters.reduce(|a, b| a + b).map(|work| work as u64),
        counts_live: if names.steps.is_some() { steps.series > 0 } else { generated.series > 0 },
        decoded: match names.steps {
            None => generated.found().map(|tokens| Decoded::Tokens(tokens as u64)),
            Some(_) => steps.found().filter(|_| names.steps_are_batches).map(|steps| Decoded::Batches(steps as u64)),
        },
        start_time: start_time.found().map(|seconds| (seconds * 1000.0) as u64),
    })
}

/// Parses one series into its data-parallel rank and its value. Returns `None` if the series duplicates another or is
/// invalid.
fn read_sample(after_name: &str, is_counter: bool) -> Option<(Option<u8>, f64)> {
    let mut cache_tokens = None;
    let mut block_size = None;
    let mut blocks = None;
    let mut rank = None;
    let mut is_repeat = false;
    let rest = read_labels(after_name, |name, value| match name {
        "engine" | "dp_rank" => rank = value.parse().ok(),
        // SGLang repeats a total for each rank of one model copy, and breaks a gauge down by priority.
        "tp_rank" | "pp_rank" if !after_name.contains("dp_rank=") || name == "pp_rank" => is_repeat |= value != "0",
        "priority" => is_repeat |= !value.is_empty() && !is_counter,
        // vLLM states its caches' sizes in the labels of gauges that are always 1.
        "kv_cache_size_tokens" | "cpu_kv_cache_size_tokens" => cache_tokens = value.parse::<f64>().ok(),
        "block_size" => block_size = value.parse::<f64>().ok(),
        "num_gpu_blocks" => blocks = value.parse::<f64>().ok(),
        _ => {}
    })?;
    let stated = cache_tokens.or(block_size.zip(blocks).map(|(size, count)| size * count));
    let value = stated.or_else(|| rest.split_whitespace().next()?.parse().ok())?;
    (!is_repeat && value.is_finite() && value >= 0.0).then_some((rank, value))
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
        let end = quoted.bytes().position(|byte| {
            let is_closing_quote = !escaped && byte == b'"';
            escaped = !escaped && byte == b'\\';
            is_closing_quote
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
    fn each_data_parallel_rank_has_its_own_reading() {
        let ranks = |text| parse_ranks(text, &EngineKind::Vllm.default_metrics()).unwrap().ranks;
        let recorded = ranks(include_str!("../recordings/vllm/metrics-data-parallel.txt"));
        assert_eq!(Vec::from_iter(recorded.iter().map(|rank| rank.kv_capacity_tokens)), [Some(6400); 2]);
        assert_eq!(recorded[0].running + recorded[1].running, 1);
        assert_eq!(ranks(include_str!("../recordings/vllm/metrics.txt")), []);
    }

    #[test]
    fn the_size_of_a_cache_in_cpu_memory_is_read_once_for_each_rank() {
        let vllm = "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\nvllm:kv_cache_usage_perc 0\n";
        for (size, expected) in [("800000", Some(800_000)), ("None", None)] {
            let page =
                format!(r#"{vllm}vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{size}",engine="0"}} 1.0"#);
            assert_eq!(read(EngineKind::Vllm, &page).unwrap().offload_capacity_tokens, expected);
        }
        let sglang = r#"
            sglang:num_running_reqs{dp_rank="0",tp_rank="0"} 0
            sglang:num_queue_reqs{dp_rank="0",tp_rank="0"} 0
            sglang:token_usage{dp_rank="0",tp_rank="0"} 0
            sglang:hicache_host_total_tokens{dp_rank="0",tp_rank="0"} 5000
            sglang:hicache_host_total_tokens{dp_rank="0",tp_rank="1"} 5000
        "#;
        assert_eq!(read(EngineKind::Sglang, sglang).unwrap().offload_capacity_tokens, Some(5000));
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
