//! The engine's state under vLLM's metric names.

use std::{fmt::Write, time::Duration};

use super::Options;
use crate::engine::Counters;

pub(super) fn render(counters: &Counters, options: &Options, started: Duration) -> String {
    let labels = format!("engine=\"0\",model_name={:?}", options.served_name());
    let mut text =
        format!("# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds {:?}\n", started.as_secs_f64());
    for (name, kind, value) in [
        ("num_requests_running", "gauge", counters.running.into()),
        ("num_requests_waiting", "gauge", counters.waiting.into()),
        ("kv_cache_usage_perc", "gauge", counters.kv_usage),
        ("prefix_cache_queries_total", "counter", counters.prompt_tokens as f64),
        ("prefix_cache_hits_total", "counter", counters.cached_tokens as f64),
        ("num_preemptions_total", "counter", counters.preemptions as f64),
        ("prompt_tokens_total", "counter", counters.prompt_tokens as f64),
        ("generation_tokens_total", "counter", counters.generated_tokens as f64),
    ] {
        let _ = writeln!(text, "# TYPE vllm:{name} {kind}\nvllm:{name}{{{labels}}} {value:?}");
    }
    let (block_size, blocks) = (options.engine.block_size, options.engine.kv_tokens / options.engine.block_size);
    let _ = writeln!(
        text,
        "# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{block_size=\"{block_size}\",enable_prefix_caching=\"True\",\
         engine=\"0\",kv_cache_size_tokens=\"{}\",num_gpu_blocks=\"{blocks}\"}} 1.0",
        blocks * block_size,
    );
    text
}
