//! Made-up prompts of an exact length.

/// Each is one token, to the simulator and to most real tokenizers.
pub const WORDS: [&str; 32] = [
    "the", "river", "carries", "small", "boats", "past", "quiet", "fields", "and", "old", "mills", "while", "birds",
    "circle", "above", "every", "morning", "people", "walk", "along", "its", "banks", "to", "market", "with", "bread",
    "apples", "cheese", "under", "a", "wide", "sky",
];

/// A streamed chat request in which the simulator counts exactly `prompt_tokens`, and a real tokenizer about as many.
/// Each id in `blocks` determines the text of `block_tokens` words, and the last may be cut short.
pub fn chat_body(model: &str, blocks: &[u64], block_tokens: u32, prompt_tokens: u32, output_tokens: u32) -> String {
    const TEMPLATE_TOKENS: u32 = 3;
    const NAMING_WORDS: u32 = 8;
    let filler_words = WORDS.iter().cycle().take(block_tokens.saturating_sub(NAMING_WORDS) as usize);
    let filler = String::from_iter(filler_words.flat_map(|word| [word, " "]));
    let mut words_left = prompt_tokens.saturating_sub(TEMPLATE_TOKENS);
    let mut body = String::with_capacity(words_left as usize * 6 + 256);
    body += &format!(
        r#"{{"model":{},"stream":true,"stream_options":{{"include_usage":true}},"max_tokens":{output_tokens},"#,
        serde_json::Value::from(model)
    );
    body += r#""ignore_eos":true,"messages":[{"role":"user","content":""#;
    for block in blocks {
        // A block's first words encode its id, which makes its text unique.
        let words = words_left.min(block_tokens);
        let name = mix(*block, 0);
        for place in 0..words.min(NAMING_WORDS) {
            body.push_str(WORDS[(name >> (5 * place)) as usize % WORDS.len()]);
            body.push(' ');
        }
        let rest = words.saturating_sub(NAMING_WORDS) as usize;
        if words == block_tokens {
            body.push_str(&filler);
        } else {
            body.extend(filler.split_inclusive(' ').take(rest));
        }
        words_left = words_left.saturating_sub(block_tokens);
    }
    body + r#""}]}"#
}

/// One step of the rolling hash that chooses words.
pub fn mix(state: u64, token: u32) -> u64 {
    let product = (state ^ u64::from(token)).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    product ^ (product >> 29)
}
