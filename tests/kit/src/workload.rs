//! Requests for benchmarks and tests, in the two forms that the virtual and the real fleet need.

use std::time::Duration;

use llmgw_load::{
    agents::{self, Turn},
    prompts::chat_body,
};
use llmgw_sim::engine::{EngineConfig, Job, Preset};

/// The block size of the Mooncake traces.
pub const BLOCK_TOKENS: u32 = 512;

/// A real engine's size and speed, with the traces' blocks.
pub fn preset(preset: Preset) -> EngineConfig {
    EngineConfig { block_size: BLOCK_TOKENS, ..preset.into() }
}

/// An engine of few slots and a large cache, for tests of what happens when slots run out.
pub fn engine_config() -> EngineConfig {
    EngineConfig { sequence_time: Duration::ZERO, block_size: BLOCK_TOKENS, ..EngineConfig::default() }
}

/// The flags of `llmgw sim-engine` for `config`, running `speed` times faster.
pub fn engine_flags(config: &EngineConfig, speed: u32) -> String {
    let EngineConfig { slots, kv_tokens, block_size, prefill_chunk, .. } = config;
    let [step, prefill, sequence, context, attention] = [
        config.step_time,
        config.prefill_token_time,
        config.sequence_time,
        config.context_token_time,
        config.attention_time,
    ]
    .map(|time| time.as_nanos());
    format!(
        "--slots {slots} --kv-tokens {kv_tokens} --block-size {block_size} --prefill-chunk {prefill_chunk} --step-time {step}ns \
         --prefill-token-time {prefill}ns --sequence-time {sequence}ns --context-token-time {context}ns \
         --attention-time {attention}ns --speed {speed}"
    )
}

/// One request of a workload.
#[derive(Debug, Clone, Default)]
pub struct Call {
    /// The id of each block's text, including a partial last block. Empty for a prompt without text, which no cache has.
    pub blocks: Vec<u64>,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// The band, or empty for the default.
    pub band: &'static str,
    pub tenant: &'static str,
    /// Set for a coding agent's turn, whose blocks are smaller.
    pub session: Option<String>,
}

impl Call {
    /// A prompt that shares nothing with that of any other `number`.
    pub fn unique(number: u64, prompt_tokens: u32, output_tokens: u32) -> Self {
        let blocks =
            (0..u64::from(prompt_tokens.div_ceil(BLOCK_TOKENS))).map(|block| 1 << 62 | number << 16 | block).collect();
        Self { blocks, prompt_tokens, output_tokens, ..Self::default() }
    }

    /// A streamed chat request for the model `sim`, in which the simulator counts exactly `prompt_tokens`.
    pub fn body(&self) -> String {
        chat_body("sim", &self.blocks, self.block_tokens(), self.prompt_tokens, self.output_tokens)
    }

    pub fn of_turn(turn: Turn) -> Self {
        let Turn { session, blocks, prompt_tokens, output_tokens, .. } = turn;
        Self { blocks, prompt_tokens, output_tokens, session: Some(session), ..Self::default() }
    }

    fn block_tokens(&self) -> u32 {
        if self.session.is_some() { agents::BLOCK_TOKENS } else { BLOCK_TOKENS }
    }

    pub fn headers(&self) -> Vec<(&'static str, &'static str)> {
        [("x-llmgw-band", self.band), ("x-llmgw-tenant", self.tenant)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .collect()
    }

    pub(crate) fn job(&self, id: u64, priority: i64) -> Job {
        let blocks = self.blocks.iter().copied().take((self.prompt_tokens / self.block_tokens()) as usize).collect();
        Job {
            id,
            blocks,
            prompt_tokens: self.prompt_tokens,
            output_tokens: self.output_tokens,
            priority,
            is_prefilled: false,
        }
    }
}

/// Conversations of up to five turns that begin within `span`, each turn repeating the prompt of the one before.
pub fn conversations(count: u64, span: Duration) -> Vec<(Duration, Call)> {
    let mut calls = Vec::new();
    let mut rng = fastrand::Rng::with_seed(5);
    for conversation in 0..count {
        let mut at = span.mul_f64(rng.f64());
        let mut tokens = rng.u32(1000..12_000);
        for _ in 0..rng.u32(1..6) {
            calls.push((at, Call::unique(conversation, tokens, rng.u32(50..300))));
            at += Duration::from_secs_f64(10.0 + rng.f64() * 20.0);
            tokens += rng.u32(500..3000);
        }
    }
    calls
}

/// The result of a call. `ttft` and `total` are measured from `sent`.
#[derive(Debug, Clone, Default)]
pub struct Served {
    pub call: Call,
    pub sent: Duration,
    pub ttft: Duration,
    pub total: Duration,
    pub cached_tokens: u32,
    /// The engine that served the call, or `None` if it was refused.
    pub engine: Option<usize>,
}

impl Served {
    /// A request that failed counts as infinitely slow.
    pub fn ttft_seconds(&self) -> f64 {
        if self.engine.is_some() { self.ttft.as_secs_f64() } else { f64::INFINITY }
    }
}

pub fn quantile(samples: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = samples.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share) as usize).min(sorted.len() - 1)]
}
