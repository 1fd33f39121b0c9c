//! A simulated engine's size and speed, and presets that were fitted to real engines.

use std::time::Duration;

use clap::value_parser;
use humantime::parse_duration;

#[derive(Debug, Clone, PartialEq)]
pub struct EngineConfig {
    pub slots: u32,
    pub kv_tokens: u32,
    pub block_size: u32,
    pub prefill_chunk: u32,
    pub step_time: Duration,
    pub prefill_token_time: Duration,
    pub sequence_time: Duration,
    pub context_token_time: Duration,
    /// The time for a million pairs of a prompt token and a token before it.
    pub attention_time: Duration,
    /// The size of a second KV cache, in CPU memory.
    pub offload_tokens: u32,
    /// The time to load one token's KV from CPU memory.
    pub offload_token_time: Duration,
    pub priority_scheduling: bool,
}

/// Real engines with vLLM's defaults. docs/simulator.md names the measurements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Preset {
    /// Llama 3.1 8B in FP8 on one H200
    #[value(name = "llama-8b-h200")]
    Llama8bH200,
    /// Qwen3-32B on two H100s
    #[value(name = "qwen3-32b-h100")]
    Qwen32bH100,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            slots: 64,
            kv_tokens: 1_200_000,
            block_size: 16,
            prefill_chunk: 2048,
            step_time: Duration::from_millis(10),
            prefill_token_time: Duration::from_micros(50),
            sequence_time: Duration::from_micros(20),
            context_token_time: Duration::from_nanos(20),
            attention_time: Duration::ZERO,
            offload_tokens: 0,
            offload_token_time: Duration::from_micros(4),
            priority_scheduling: false,
        }
    }
}

impl From<Preset> for EngineConfig {
    fn from(preset: Preset) -> Self {
        let vllm = Self { slots: 1024, prefill_chunk: 8192, ..Self::default() };
        match preset {
            Preset::Llama8bH200 => Self {
                kv_tokens: 945_029,
                step_time: Duration::from_micros(4400),
                prefill_token_time: Duration::from_nanos(14_100),
                sequence_time: Duration::from_micros(20),
                context_token_time: Duration::from_nanos(32),
                attention_time: Duration::from_micros(1000),
                ..vllm
            },
            Preset::Qwen32bH100 => Self {
                kv_tokens: 280_000,
                step_time: Duration::from_micros(14_600),
                prefill_token_time: Duration::from_nanos(54_800),
                sequence_time: Duration::from_micros(52),
                context_token_time: Duration::from_nanos(48),
                attention_time: Duration::from_micros(1500),
                ..vllm
            },
        }
    }
}

/// The work of one step.
#[derive(Debug, Default)]
pub(super) struct Batch {
    sequences: u32,
    prompt_tokens: u32,
    context_tokens: u32,
    /// Pairs of a prompt token and an earlier token, which attention must compute.
    pairs: u64,
    /// Tokens whose KV is loaded from CPU memory.
    pub(super) loaded_tokens: u32,
}

impl Batch {
    pub(super) fn add_decode(&mut self, context_tokens: u32) {
        self.sequences += 1;
        self.context_tokens = self.context_tokens.saturating_add(context_tokens);
    }

    /// Adds `tokens` of a prompt that follow `computed` earlier ones.
    pub(super) fn add_prefill(&mut self, computed: u32, tokens: u32) {
        self.add_decode(computed + tokens);
        self.prompt_tokens += tokens;
        self.pairs += u64::from(tokens) * u64::from(computed + tokens / 2);
    }
}

impl EngineConfig {
    pub(super) fn step_duration(&self, batch: &Batch) -> Duration {
        self.step_time
            + self.prefill_token_time * batch.prompt_tokens
            + self.sequence_time * batch.sequences
            + self.context_token_time * batch.context_tokens
            + self.attention_time.mul_f64(batch.pairs as f64 / 1e6)
            + self.offload_token_time * batch.loaded_tokens
    }
}

/// Each flag replaces one value of the preset, or of the defaults.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct EngineFlags {
    /// Take the size and speed of a real engine, in place of the defaults below
    #[arg(long, value_name = "NAME")]
    preset: Option<Preset>,
    /// Sequences in one batch [default: 64]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    slots: Option<u32>,
    /// Size of the KV cache, in tokens [default: 1200000]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    kv_tokens: Option<u32>,
    /// Tokens in one cache block [default: 16]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    block_size: Option<u32>,
    /// Prompt tokens computed in one step [default: 2048]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    prefill_chunk: Option<u32>,
    /// Fixed time of a step [default: 10ms]
    #[arg(long, value_parser = parse_duration)]
    step_time: Option<Duration>,
    /// Time added to a step for each prompt token in it [default: 50us]
    #[arg(long, value_parser = parse_duration)]
    prefill_token_time: Option<Duration>,
    /// Time added to a step for each sequence in it [default: 20us]
    #[arg(long, value_parser = parse_duration)]
    sequence_time: Option<Duration>,
    /// Time added to a step for each token of context in it [default: 20ns]
    #[arg(long, value_parser = parse_duration)]
    context_token_time: Option<Duration>,
    /// Time added to a step for each million pairs of a prompt token in it and an earlier token [default: 0s]
    #[arg(long, value_parser = parse_duration)]
    attention_time: Option<Duration>,
    /// Size of a second KV cache in CPU memory, in tokens [default: 0]
    #[arg(long)]
    offload_tokens: Option<u32>,
    /// Time added to a step for each token loaded from the CPU cache [default: 4us]
    #[arg(long, value_parser = parse_duration)]
    offload_token_time: Option<Duration>,
    /// Order the queue by the request's `priority`, lowest first
    #[arg(long)]
    priority_scheduling: bool,
}

impl EngineFlags {
    pub fn config(&self) -> EngineConfig {
        let base = self.preset.map(EngineConfig::from).unwrap_or_default();
        EngineConfig {
            slots: self.slots.unwrap_or(base.slots),
            kv_tokens: self.kv_tokens.unwrap_or(base.kv_tokens),
            block_size: self.block_size.unwrap_or(base.block_size),
            prefill_chunk: self.prefill_chunk.unwrap_or(base.prefill_chunk),
            step_time: self.step_time.unwrap_or(base.step_time),
            prefill_token_time: self.prefill_token_time.unwrap_or(base.prefill_token_time),
            sequence_time: self.sequence_time.unwrap_or(base.sequence_time),
            context_token_time: self.context_token_time.unwrap_or(base.context_token_time),
            attention_time: self.attention_time.unwrap_or(base.attention_time),
            offload_tokens: self.offload_tokens.unwrap_or(base.offload_tokens),
            offload_token_time: self.offload_token_time.unwrap_or(base.offload_token_time),
            priority_scheduling: self.priority_scheduling,
        }
    }
}
