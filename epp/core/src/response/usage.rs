use serde::Deserialize;

/// The tokens that one request used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// Cached tokens included.
    pub prompt: u64,
    /// `None` when the engine does not say.
    pub cached: Option<u64>,
    pub completion: u64,
    /// The engine's final count never came, so part of this is ours.
    pub estimated: bool,
}

/// A `usage` object from any of the three APIs.
#[derive(Debug, Deserialize)]
struct Wire {
    #[serde(alias = "input_tokens")]
    prompt_tokens: Option<u32>,
    #[serde(alias = "output_tokens")]
    completion_tokens: Option<u32>,
    total_tokens: Option<u32>,
    #[serde(alias = "input_tokens_details")]
    prompt_tokens_details: Option<Details>,
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
}

#[derive(Debug, Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

/// The latest figures from an engine. They are running totals, so a new one replaces the old.
#[derive(Debug, Default)]
pub(super) struct Reported {
    input: Option<u32>,
    output: Option<u32>,
    cached: Option<u32>,
    /// Anthropic's API counts these two beside its input, where OpenAI's counts them within.
    cache_read: Option<u32>,
    cache_written: Option<u32>,
}

impl Reported {
    /// Returns whether `json` was a usage object.
    pub(super) fn update(&mut self, json: &[u8]) -> bool {
        let Ok(wire) = serde_json::from_slice::<Wire>(json) else { return false };
        let only_total = wire.total_tokens.filter(|_| wire.completion_tokens.is_none());
        self.input = wire.prompt_tokens.or(only_total).or(self.input);
        self.output = wire.completion_tokens.or(self.output);
        self.cached = wire.prompt_tokens_details.and_then(|details| details.cached_tokens).or(self.cached);
        self.cache_read = wire.cache_read_input_tokens.or(self.cache_read);
        self.cache_written = wire.cache_creation_input_tokens.or(self.cache_written);
        true
    }

    /// Fills the gaps with our own counts.
    pub(super) fn settle(&self, is_complete: bool, prompt_estimate: u64, tokens_seen: u64) -> Usage {
        let beside = [self.cache_read, self.cache_written].into_iter().flatten().map(u64::from).sum::<u64>();
        let output = self.output.map(u64::from);
        Usage {
            prompt: self.input.map_or(prompt_estimate, |input| u64::from(input) + beside),
            cached: self.cached.or(self.cache_read).map(u64::from),
            completion: if is_complete { output.unwrap_or(tokens_seen) } else { output.unwrap_or(0).max(tokens_seen) },
            estimated: !is_complete || self.input.is_none(),
        }
    }
}
