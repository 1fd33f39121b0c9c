//! Reads a usage object in any of the dialects of engines, providers and proxies.

use crate::{
    Error,
    json::{Cursor, Kind},
};

/// The token counts from one or more usage objects. A count that is absent, null or invalid is `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Counts {
    /// OpenAI's `prompt_tokens`, which includes cached tokens.
    prompt: Option<u32>,
    /// `input_tokens`, which includes cached tokens in the Responses API, and excludes them in Anthropic's API.
    input: Option<u32>,
    output: Option<u32>,
    total: Option<u32>,
    /// The cached tokens, from any field that counts them as part of the prompt.
    cached: Option<u32>,
    /// Anthropic's counts of cache reads and writes, which proxies also put beside `prompt_tokens`.
    cache_read: Option<u32>,
    cache_written: Option<u32>,
    /// The part of `cache_written` that is cached for an hour.
    cache_written_for_long: Option<u32>,
    /// The duration of a transcription's audio.
    seconds: Option<u32>,
}

impl Counts {
    /// Consumes a usage object.
    pub(super) fn read(cursor: &mut Cursor<'_>) -> Result<Self, Error> {
        let mut counts = Self::default();
        counts.read_members(cursor)?;
        Ok(counts)
    }

    pub(super) fn of_audio(seconds: f64) -> Self {
        Self { seconds: Some(seconds.ceil() as u32), ..Self::default() }
    }

    /// Consumes llama.cpp's `timings`.
    pub(super) fn read_timings(cursor: &mut Cursor<'_>) -> Result<Self, Error> {
        let mut counts = Self::default();
        cursor.object(|cursor, key, _| {
            let value = cursor.raw_value()?;
            match key.raw {
                "prompt_n" => counts.input = count_of(value),
                "cache_n" => counts.cache_read = count_of(value),
                "predicted_n" => counts.output = count_of(value),
                _ => {}
            }
            Ok(())
        })?;
        Ok(counts)
    }

    fn read_members(&mut self, cursor: &mut Cursor<'_>) -> Result<(), Error> {
        cursor.object(|cursor, key, _| {
            let figure = match key.raw {
                "prompt_tokens" | "promptTokens" => &mut self.prompt,
                "input_tokens" | "inputTokens" => &mut self.input,
                "completion_tokens" | "output_tokens" | "completionTokens" | "outputTokens" => &mut self.output,
                "total_tokens" | "totalTokens" => &mut self.total,
                "cached_tokens" | "prompt_cache_hit_tokens" | "num_cached_tokens" => &mut self.cached,
                "cache_read_input_tokens" | "cacheReadInputTokens" => &mut self.cache_read,
                "cache_creation_input_tokens" | "cacheWriteInputTokens" => &mut self.cache_written,
                "ephemeral_1h_input_tokens" => &mut self.cache_written_for_long,
                "seconds" => &mut self.seconds,
                "prompt_tokens_details" | "input_tokens_details" | "prompt_token_details"
                    if cursor.peek() == Kind::Object =>
                {
                    self.cached = self.cached.max(Self::read(cursor)?.cached);
                    return Ok(());
                }
                // Anthropic, Groq and Cohere put counts in nested objects.
                "cache_creation" | "usage" | "billed_units" | "tokens" if cursor.peek() == Kind::Object => {
                    return self.read_members(cursor);
                }
                _ => return cursor.skip(),
            };
            // When a figure appears under two names, one of them is often a placeholder.
            *figure = (*figure).max(count_of(cursor.raw_value()?));
            Ok(())
        })
    }

    pub(super) fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Whether these counts include a nonzero output or total count.
    pub(super) fn covers_output(self) -> bool {
        self.output.or(self.total).is_some_and(|count| count > 0)
    }

    /// Merges in a later report. Counts are running totals, so later ones replace earlier ones, except that a later
    /// zero is treated as a placeholder.
    pub(super) fn update(&mut self, later: Self) {
        let counted = |figure: Option<u32>| figure.filter(|count| *count > 0);
        let latest = |new: Option<u32>, old: Option<u32>| counted(new).or(old).or(new);
        let splits_input_anew =
            later.input.is_some() && counted(later.cache_read).or(counted(later.cache_written)).is_some();
        if splits_input_anew {
            self.input = later.input;
        }
        *self = Self {
            prompt: latest(later.prompt, self.prompt),
            input: latest(later.input, self.input),
            output: latest(later.output, self.output),
            total: latest(later.total, self.total.filter(|_| counted(later.output).is_none())),
            cached: latest(later.cached, self.cached),
            cache_read: latest(later.cache_read, self.cache_read),
            cache_written: latest(later.cache_written, self.cache_written),
            cache_written_for_long: latest(later.cache_written_for_long, self.cache_written_for_long),
            seconds: latest(later.seconds, self.seconds),
        };
    }

    pub(super) fn audio_seconds(self) -> Option<u64> {
        self.seconds.map(u64::from)
    }

    /// Returns the surcharge for cache writes, in input tokens. Anthropic charges 1.25 times the input price for a
    /// token that it caches, or twice the price if it caches the token for an hour.
    pub(super) fn cache_write_premium(self) -> u64 {
        let written = u64::from(self.cache_written.unwrap_or(0));
        let for_long = u64::from(self.cache_written_for_long.unwrap_or(0)).min(written);
        for_long + (written - for_long).div_ceil(4)
    }

    /// The whole prompt, cached tokens included.
    pub(super) fn prompt_tokens(self) -> Option<u64> {
        let [prompt, input, output, total, cached, read, written] =
            [self.prompt, self.input, self.output, self.total, self.cached, self.cache_read, self.cache_written]
                .map(|figure| u64::from(figure.unwrap_or(0)));
        let beside = read + written;
        // The field's name says whether cached tokens are included, unless the numbers show otherwise.
        let whole = |stated: u64, is_named_whole: bool| {
            let adds_up_apart = total == stated + beside + output;
            let adds_up_within = total == stated + output;
            if beside == 0 && cached > stated {
                return stated + cached;
            }
            let excludes_cache = beside > stated || adds_up_apart;
            let includes_cache = !excludes_cache && (is_named_whole || adds_up_within);
            if includes_cache { stated } else { stated + beside }
        };
        let tokens = match (prompt, input) {
            (0, 0) if beside == 0 => total.saturating_sub(output),
            (0, input) => whole(input, cached > 0),
            (prompt, _) => whole(prompt, true),
        };
        (tokens > 0).then_some(tokens)
    }

    pub(super) fn cached_tokens(self) -> Option<u64> {
        self.cached.max(self.cache_read).map(u64::from)
    }

    /// Returns the output count, or the total minus the prompt if that is larger. Some providers count reasoning tokens
    /// only in the total.
    pub(super) fn output_tokens(self) -> Option<u64> {
        let by_total =
            self.total.zip(self.prompt_tokens()).map(|(total, prompt)| u64::from(total).saturating_sub(prompt));
        self.output.map(u64::from).max(by_total)
    }

    /// The input tokens of an API that generates nothing, where the total is also input.
    pub(super) fn all_input_tokens(self) -> Option<u64> {
        self.prompt_tokens().max(self.total.filter(|total| *total > 0).map(u64::from))
    }
}

/// Parses a count. Some upstreams send `12.0` or `"12"`.
fn count_of(value: &str) -> Option<u32> {
    value.parse().ok().or_else(|| {
        let number: f64 = value.trim_matches('"').parse().ok()?;
        (0.0..=f64::from(u32::MAX)).contains(&number).then(|| number.round() as u32)
    })
}
