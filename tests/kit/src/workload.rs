//! Requests for benchmarks and tests, in the two forms that the virtual and the real fleet need.

use std::time::Duration;

use llmgw_sim::engine::{EngineConfig, Job};
use serde_json::json;

/// As in the Mooncake traces.
pub const BLOCK_TOKENS: u32 = 512;

/// The engine of the published figures: the simulator's defaults, without a cost for each sequence.
pub fn engine_config() -> EngineConfig {
    EngineConfig { sequence_time: Duration::ZERO, block_size: BLOCK_TOKENS, ..EngineConfig::default() }
}

/// The flags of `llmgw sim-engine` for `config`, with every time divided by `haste`.
pub fn engine_flags(config: &EngineConfig, haste: u32) -> String {
    let EngineConfig { slots, kv_tokens, block_size, prefill_chunk, .. } = config;
    let [step, prefill, sequence, context] =
        [config.step_time, config.prefill_token_time, config.sequence_time, config.context_token_time]
            .map(|time| (time / haste).as_nanos());
    format!(
        "--slots {slots} --kv-tokens {kv_tokens} --block-size {block_size} --prefill-chunk {prefill_chunk} --step-time {step}ns \
         --prefill-token-time {prefill}ns --sequence-time {sequence}ns --context-token-time {context}ns"
    )
}

#[derive(Debug, Clone, Default)]
pub struct Call {
    /// Names the text of each block, the last and partial one included. Empty for a prompt without text, which no cache has.
    pub blocks: Vec<u64>,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// Empty for the default.
    pub band: &'static str,
    pub tenant: &'static str,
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
        const TEMPLATE_TOKENS: u32 = 3;
        let mut words = self.prompt_tokens.saturating_sub(TEMPLATE_TOKENS);
        let mut text = String::with_capacity(words as usize * 6);
        for block in &self.blocks {
            let mut rng = fastrand::Rng::with_seed(*block);
            for _ in 0..words.min(BLOCK_TOKENS) {
                let letters = rng.u64(..).to_le_bytes();
                text.extend(
                    letters[1..3 + usize::from(letters[0] % 5)].iter().map(|byte| char::from(b'a' + byte % 26)),
                );
                text.push(' ');
            }
            words = words.saturating_sub(BLOCK_TOKENS);
        }
        let options = json!({"include_usage": true});
        let frame = json!({"model": "sim", "stream": true, "stream_options": options, "max_tokens": self.output_tokens, "messages": [{"role": "user", "content": "@"}]});
        frame.to_string().replace('@', &text)
    }

    pub fn headers(&self) -> Vec<(&'static str, &'static str)> {
        [("x-llmgw-band", self.band), ("x-llmgw-tenant", self.tenant)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .collect()
    }

    pub(crate) fn job(&self, id: u64, priority: i64) -> Job {
        let blocks = self.blocks.iter().copied().take((self.prompt_tokens / BLOCK_TOKENS) as usize).collect();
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
    let (mut calls, mut rng) = (Vec::new(), fastrand::Rng::with_seed(5));
    for conversation in 0..count {
        let (mut at, mut tokens) = (span.mul_f64(rng.f64()), rng.u32(1000..12_000));
        for _ in 0..rng.u32(1..6) {
            calls.push((at, Call::unique(conversation, tokens, rng.u32(50..300))));
            (at, tokens) = (at + Duration::from_secs_f64(10.0 + rng.f64() * 20.0), tokens + rng.u32(500..3000));
        }
    }
    calls
}

/// What became of a call. Times run from its sending.
#[derive(Debug, Clone, Default)]
pub struct Served {
    pub call: Call,
    pub sent: Duration,
    pub ttft: Duration,
    pub total: Duration,
    pub cached_tokens: u32,
    /// `None` if it was refused.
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
