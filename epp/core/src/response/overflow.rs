//! Recognises the error messages in which engines and providers say that a prompt or an output cap is too large.

/// llama.cpp's wording, sent with status 500, for an embeddings or rerank input that is too long.
pub(super) const BATCH_OVERFLOW: &str = "is too large to process";
/// Wordings which say that the prompt is too long, alone or together with the output cap.
const OVERFLOW_WORDINGS: [&str; 10] = [
    // vLLM, SGLang and OpenAI.
    "context length",
    // vLLM, when the check fails in its engine rather than in its API server.
    "maximum model length",
    // vLLM, for a cap that is above the whole context.
    "cannot be greater than max_model_len",
    // vLLM's Responses API.
    "exceeds the max_model_len",
    // SGLang, when the KV cache is smaller than the context.
    "tokens) exceeds the maximum allowed length",
    // These two wordings are llama.cpp's.
    "context size",
    BATCH_OVERFLOW,
    // OpenAI's Responses API.
    "context window",
    // These two wordings are Anthropic's.
    "prompt is too long",
    "exceed context limit",
];
/// Wordings which say that the cap exceeds the model's output limit. In a message, the limit follows the wording.
const OUTPUT_LIMIT_WORDINGS: [&str; 4] =
    ["supports at most ", "must be less than or equal to `", "valid range of max_tokens is [1, ", "max_tokens: * > "];
/// Other errors about the cap, from which no limit can be parsed.
const OTHER_CAP_WORDINGS: [&str; 3] = ["max_model_len", "tokens is too large", "maximum output tokens"];
/// Wordings which say that the prompt alone is too long, so that lowering the cap would not help.
const PROMPT_ALONE_WORDINGS: [&str; 10] = [
    "your messages resulted in",
    "input exceeds the context window",
    "is longer than the maximum model length",
    "exceeds the max_model_len",
    "exceeds model's maximum context length",
    "even without any output tokens",
    "is longer than the model's context length",
    "exceeds the maximum allowed length",
    "exceeds the available context size",
    "prompt is too long",
];
/// The text before and after an exact count of the prompt's tokens. vLLM's "at least N" is only a lower bound, and
/// deliberately matches none of these.
const PROMPT_COUNTS: [(&str, &str); 5] = [
    ("your prompt contains ", " input tokens"),
    ("your request has ", " input tokens"),
    ("(", " in the messages"),
    (": ", " tokens from the input"),
    ("exceed context limit: ", " + "),
];
const CONTEXT_LENGTHS: [&str; 5] =
    ["context length is ", "context length of ", "max_model_len=", "max_total_tokens=", " + * > "];

/// The token counts and limits found in an engine's error message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Overflow {
    pub(super) context_tokens: Option<u64>,
    pub(super) prompt_tokens: Option<u64>,
    pub(super) output_limit: Option<u64>,
    pub(super) is_prompt_alone: bool,
}

pub(super) fn is_overflow(message: &str) -> bool {
    let message = message.to_lowercase();
    OVERFLOW_WORDINGS.iter().any(|words| message.contains(words))
}

impl Overflow {
    /// `None` if the message is about neither the context nor the cap.
    pub(super) fn read(message: &str) -> Option<Self> {
        let has_any = |wordings: &[&str]| wordings.iter().any(|words| message.contains(words));
        let number_after = |wordings: &[&str]| wordings.iter().find_map(|words| number_between(message, words, ""));
        let is_about_cap = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
        let output_limit = number_after(&OUTPUT_LIMIT_WORDINGS).filter(|_| has_any(&is_about_cap));
        (is_overflow(message) || output_limit.is_some() || has_any(&OTHER_CAP_WORDINGS)).then(|| Self {
            context_tokens: number_after(&CONTEXT_LENGTHS),
            prompt_tokens: PROMPT_COUNTS.iter().find_map(|(before, after)| number_between(message, before, after)),
            output_limit,
            is_prompt_alone: has_any(&PROMPT_ALONE_WORDINGS),
        })
    }
}

/// Finds the number between `before` and `after` in `message`. A `*` in `before` matches any other number.
fn number_between(message: &str, before: &str, after: &str) -> Option<u64> {
    let (lead, middle) = before.split_once('*').unwrap_or((before, ""));
    message.split(lead).skip(1).find_map(|rest| {
        let rest = if middle.is_empty() { rest } else { split_number(rest).1.strip_prefix(middle)? };
        let (number, rest) = split_number(rest);
        number.parse().ok().filter(|_| rest.starts_with(after))
    })
}

fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_exact_counts_are_taken_from_a_refusal() {
        for (message, expected) in [
            ("max_tokens=5000 cannot be greater than max_model_len=2048. Please", [Some(2048), None, None]),
            ("max_tokens=5000 cannot be greater than max_model_len=max_total_tokens=2048.", [Some(2048), None, None]),
            (
                "This model's maximum context length is 2048 tokens. However, you requested 1500 output tokens and \
                 your prompt contains at least 549 input tokens, for a total of at least 2049 tokens.",
                [Some(2048), None, None],
            ),
            (
                "Requested token count exceeds the model's maximum context length of 4096 tokens. You requested a \
                 total of 5100 tokens: 100 tokens from the input messages and 5000 tokens for the completion.",
                [Some(4096), Some(100), None],
            ),
            (
                "input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000",
                [Some(200_000), Some(188_240), None],
            ),
            ("max_tokens is too large: 32000. This model supports at most 16384 completion", [None, None, Some(16384)]),
            ("max_tokens: 128000 > 64000, which is the maximum allowed number of output", [None, None, Some(64000)]),
        ] {
            let read = Overflow::read(message).unwrap();
            assert_eq!([read.context_tokens, read.prompt_tokens, read.output_limit], expected, "{message}");
            assert!(!read.is_prompt_alone);
        }
        assert_eq!(Overflow::read("`top_p` must be less than or equal to `1`"), None);
    }
}
