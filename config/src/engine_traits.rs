//! What differs between engines, in one table. Their launch commands are in `agent/core/src/engines`.

use crate::{EngineMetrics, PriorityOrder};

/// The capabilities and quirks of one kind of engine.
#[derive(Debug)]
pub struct EngineTraits {
    /// The engine's name, as resources and settings spell it.
    pub name: &'static str,

    // Running it.
    /// The engine is part of llmgw's own binary, and so needs no image.
    pub is_built_in: bool,
    pub weights: WeightsFormat,
    /// Which layout it loads from a repository that has Mistral's consolidated weights beside the usual shards.
    pub consolidated_weights: ConsolidatedWeights,
    /// The lowest compute capability, as major and minor, on which it runs FP8. `None` if it has neither
    /// `--quantization` nor `--dtype`.
    pub min_fp8_capability: Option<(u32, u32)>,
    pub runs_on_several_nodes: bool,
    pub runs_under_ray: bool,
    /// The flag that makes its `serve` subcommand list all of its flags.
    pub serve_help_flag: &'static str,
    /// The engine accepts a prefix of a flag's name, as Python's argparse does.
    pub accepts_abbreviated_flags: bool,
    /// The spellings of the flag that sets its batch size, if it has one. llmgw uses the first.
    pub slot_flags: &'static [&'static str],
    /// The batch size applies to each data-parallel rank, and not to all of them together.
    pub has_slots_per_rank: bool,
    /// The flags that make its data-parallel ranks share one copy's GPUs.
    pub dp_attention_flags: &'static [&'static str],
    /// The spellings of the flag that multiplies its workers for context parallelism.
    pub context_parallel_flags: &'static [&'static str],
    /// Which names the engine uses for its tool call and reasoning parsers, or `None` if it needs no parsers.
    pub parser_names: Option<ParserNames>,

    // Watching it.
    pub health_path: &'static str,
    /// The routes that may tell its version, and the field that has it.
    pub version_paths: &'static [&'static str],
    pub version_field: &'static str,
    pub metrics: fn() -> EngineMetrics,
    /// The route that gives the ports of the engine's KV events, or `None` if it publishes none.
    pub kv_events: Option<KvEventsRoute>,

    // Sending it requests.
    pub priority_order: PriorityOrder,
    /// The header for the priority of a Messages request, whose `priority` field the engine drops.
    pub priority_header: &'static str,
    pub cache_salt: CacheSalt,
    pub running_usage: RunningUsage,
    pub adapters: AdapterLoading,
    /// An adapter is asked for as `MODEL:ADAPTER`.
    pub names_adapters_after_model: bool,
    /// On the Responses and rerank routes it takes an adapter's name, and answers with the base model.
    pub ignores_adapters_on_some_routes: bool,
    /// How prefill and decode replicas are called, or `None` if the engine does not support disaggregation.
    pub disaggregation: Option<Disaggregation>,

    // Reading its responses.
    /// It answers a request for any model's name with the model that it serves.
    pub answers_any_name: bool,
    /// It closes the connection after a stream, and says so only if it is asked to close it.
    pub closes_after_stream: bool,
    /// It also answers 500 to a request that it does not understand.
    pub refuses_with_500: bool,
    /// The engine reports usage separately for each sequence, and counts the prompt each time.
    pub counts_each_sequence: bool,
    /// It takes any `max_tokens`, and stops at the end of its context.
    pub accepts_any_output_cap: bool,
    /// It ends a completion without `max_tokens` after 16 tokens.
    pub has_default_completion_cap: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WeightsFormat {
    /// In Hugging Face's layout.
    Directory,
    GgufFile,
    /// It loads none.
    Unneeded,
}

/// When an engine loads `consolidated.safetensors`, unless a flag chooses the layout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConsolidatedWeights {
    Always,
    /// Only if the source contains one of these names.
    OnlyFor(&'static [&'static str]),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ParserNames {
    Vllm,
    Sglang,
}

/// Where an engine tells the ports of its KV events. Each route has a format of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvEventsRoute {
    EventSources,
    ServerInfo,
}

/// The requests whose cached prompts an engine keeps apart by `cache_salt`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheSalt {
    /// The engine takes no salt. While several teams use it, requests carry llama.cpp's `cache_prompt: false` instead.
    Unsupported,
    /// The salt applies to generation requests, but not to embeddings or rerank.
    Generation,
    AllRoutes,
}

/// How an engine is asked for the usage so far in each chunk of a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunningUsage {
    /// With `stream_options.continuous_usage_stats`. This also suits an engine that ignores the option and reports
    /// usage only at the end.
    ContinuousUsageStats,
    /// With llama.cpp's `timings_per_token`.
    TimingsPerToken,
}

/// When an engine loads LoRA adapters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AdapterLoading {
    Unsupported,
    AtLaunch,
    OnDemand,
}

/// How a prefill replica and a decode replica are called.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disaggregation {
    /// The decode request is sent when the prefill has been answered.
    Sequential,
    /// Both are sent at once, and neither replica answers alone.
    Concurrent,
}

pub(crate) const VLLM: EngineTraits = EngineTraits {
    name: "vllm",
    is_built_in: false,
    weights: WeightsFormat::Directory,
    consolidated_weights: ConsolidatedWeights::Always,
    min_fp8_capability: Some((7, 5)),
    runs_on_several_nodes: true,
    runs_under_ray: true,
    serve_help_flag: "--help=all",
    accepts_abbreviated_flags: true,
    slot_flags: &["--max-num-seqs"],
    has_slots_per_rank: true,
    dp_attention_flags: &[],
    context_parallel_flags: &["--prefill-context-parallel-size", "-pcp"],
    parser_names: Some(ParserNames::Vllm),
    health_path: "/health",
    version_paths: &["/version"],
    version_field: "version",
    metrics: vllm_metrics,
    kv_events: Some(KvEventsRoute::EventSources),
    priority_order: PriorityOrder::LowerFirst,
    priority_header: "x-vllm-priority",
    cache_salt: CacheSalt::AllRoutes,
    running_usage: RunningUsage::ContinuousUsageStats,
    adapters: AdapterLoading::OnDemand,
    names_adapters_after_model: false,
    ignores_adapters_on_some_routes: false,
    disaggregation: Some(Disaggregation::Sequential),
    answers_any_name: false,
    closes_after_stream: false,
    refuses_with_500: false,
    counts_each_sequence: false,
    accepts_any_output_cap: false,
    has_default_completion_cap: true,
};

pub(crate) const SGLANG: EngineTraits = EngineTraits {
    name: "sglang",
    is_built_in: false,
    weights: WeightsFormat::Directory,
    consolidated_weights: ConsolidatedWeights::OnlyFor(&["mistral-large-3", "mistral-small-4", "leanstral"]),
    min_fp8_capability: Some((8, 0)),
    runs_on_several_nodes: true,
    runs_under_ray: false,
    serve_help_flag: "--help",
    accepts_abbreviated_flags: true,
    slot_flags: &["--max-running-requests"],
    has_slots_per_rank: false,
    dp_attention_flags: &["--enable-dp-attention"],
    context_parallel_flags: &[],
    parser_names: Some(ParserNames::Sglang),
    // Its /health generates a token, and takes a second over it.
    health_path: "/ready",
    version_paths: &["/server_info", "/get_server_info"],
    version_field: "version",
    metrics: sglang_metrics,
    kv_events: Some(KvEventsRoute::ServerInfo),
    priority_order: PriorityOrder::HigherFirst,
    priority_header: "x-override-priority",
    cache_salt: CacheSalt::Generation,
    running_usage: RunningUsage::ContinuousUsageStats,
    // It loads them later only for a caller with its admin key.
    adapters: AdapterLoading::AtLaunch,
    names_adapters_after_model: true,
    ignores_adapters_on_some_routes: true,
    disaggregation: Some(Disaggregation::Concurrent),
    answers_any_name: true,
    closes_after_stream: false,
    refuses_with_500: false,
    counts_each_sequence: false,
    accepts_any_output_cap: false,
    has_default_completion_cap: true,
};

pub(crate) const LLAMACPP: EngineTraits = EngineTraits {
    name: "llamacpp",
    is_built_in: false,
    weights: WeightsFormat::GgufFile,
    consolidated_weights: ConsolidatedWeights::Always,
    min_fp8_capability: None,
    runs_on_several_nodes: false,
    runs_under_ray: false,
    serve_help_flag: "--help",
    accepts_abbreviated_flags: false,
    slot_flags: &["--parallel", "-np"],
    has_slots_per_rank: false,
    dp_attention_flags: &[],
    context_parallel_flags: &[],
    parser_names: None,
    health_path: "/health",
    version_paths: &["/props"],
    version_field: "build_info",
    metrics: llamacpp_metrics,
    kv_events: None,
    priority_order: PriorityOrder::Unsupported,
    // It is sent only if the settings give this engine a priority order.
    priority_header: "x-vllm-priority",
    cache_salt: CacheSalt::Unsupported,
    running_usage: RunningUsage::TimingsPerToken,
    adapters: AdapterLoading::Unsupported,
    names_adapters_after_model: false,
    ignores_adapters_on_some_routes: false,
    disaggregation: None,
    answers_any_name: true,
    closes_after_stream: true,
    refuses_with_500: true,
    counts_each_sequence: true,
    accepts_any_output_cap: true,
    has_default_completion_cap: false,
};

/// The simulator speaks as vLLM does, and has a command line of its own.
pub(crate) const SIM: EngineTraits = EngineTraits {
    name: "sim",
    is_built_in: true,
    weights: WeightsFormat::Unneeded,
    min_fp8_capability: None,
    runs_under_ray: false,
    serve_help_flag: "--help",
    accepts_abbreviated_flags: false,
    slot_flags: &["--slots"],
    has_slots_per_rank: false,
    context_parallel_flags: &[],
    parser_names: None,
    ..VLLM
};

fn vllm_metrics() -> EngineMetrics {
    EngineMetrics {
        running: "vllm:num_requests_running".into(),
        waiting: "vllm:num_requests_waiting".into(),
        also_waiting: &[],
        kv_usage: Some("vllm:kv_cache_usage_perc".into()),
        kv_capacity: Some("vllm:cache_config_info".into()),
        offload_capacity: Some("vllm:kv_offload_config_info"),
        prompt_tokens: Some("vllm:prompt_tokens_total".into()),
        generated_tokens: Some("vllm:generation_tokens_total".into()),
        steps: None,
        steps_are_batches: false,
    }
}

fn sglang_metrics() -> EngineMetrics {
    EngineMetrics {
        running: "sglang:num_running_reqs".into(),
        waiting: "sglang:num_queue_reqs".into(),
        also_waiting: &["sglang:num_decode_prealloc_queue_reqs", "sglang:num_prefill_bootstrap_queue_reqs"],
        kv_usage: Some("sglang:token_usage".into()),
        kv_capacity: Some("sglang:max_total_num_tokens".into()),
        offload_capacity: Some("sglang:hicache_host_total_tokens"),
        prompt_tokens: Some("sglang:prompt_tokens_total".into()),
        generated_tokens: Some("sglang:generation_tokens_total".into()),
        // The two counters above move only when a request ends.
        steps: Some("sglang:realtime_tokens_total".into()),
        steps_are_batches: false,
    }
}

fn llamacpp_metrics() -> EngineMetrics {
    EngineMetrics {
        running: "llamacpp:requests_processing".into(),
        waiting: "llamacpp:requests_deferred".into(),
        also_waiting: &[],
        kv_usage: None,
        kv_capacity: None,
        offload_capacity: None,
        prompt_tokens: Some("llamacpp:prompt_tokens_total".into()),
        generated_tokens: Some("llamacpp:tokens_predicted_total".into()),
        steps: Some("llamacpp:n_decode_total".into()),
        steps_are_batches: true,
    }
}
