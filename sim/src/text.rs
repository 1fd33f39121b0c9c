//! The simulated model's language. A token is a word of up to eight bytes, and its output follows from its input.

use llmgw_load::prompts::{WORDS, mix};
use xxhash_rust::xxh3::xxh3_64;

const MAX_TOKEN_BYTES: usize = 8;

pub(crate) fn token_of(piece: &[u8]) -> u32 {
    xxh3_64(piece) as u32 >> 8
}

pub(crate) fn tokenize(text: &str, tokens: &mut Vec<u32>) {
    tokens.extend(text.split_ascii_whitespace().flat_map(|word| word.as_bytes().chunks(MAX_TOKEN_BYTES)).map(token_of));
}

/// A prompt's continuation, and the hashes of the cache blocks of both together.
pub(crate) struct Continuation {
    pub(crate) words: Vec<&'static str>,
    pub(crate) tokens: Vec<u32>,
    pub(crate) blocks: Vec<u64>,
}

/// Each word depends on all the tokens before it and on `choice`, so a response that was cut off can be resumed.
pub(crate) fn continue_from(prompt: &[u32], length: u32, choice: u32, salt: &str, block_size: u32) -> Continuation {
    let salt = xxh3_64(salt.as_bytes());
    let mut result =
        Continuation { words: Vec::with_capacity(length as usize), tokens: Vec::new(), blocks: Vec::new() };
    let mut state = 0;
    for position in 0..prompt.len() + length as usize {
        let token = if let Some(token) = prompt.get(position) {
            *token
        } else {
            let word = WORDS[mix(state, choice) as usize % WORDS.len()];
            result.words.push(word);
            token_of(word.as_bytes())
        };
        result.tokens.push(token);
        state = mix(state, token);
        if (position + 1).is_multiple_of(block_size as usize) {
            result.blocks.push(state ^ salt);
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_can_be_resumed_and_is_then_cached() {
        let mut prompt = Vec::new();
        tokenize("tell me a story", &mut prompt);
        let whole = continue_from(&prompt, 40, 0, "", 4);
        tokenize(&whole.words[..15].join(" "), &mut prompt);
        let rest = continue_from(&prompt, 25, 0, "", 4);
        assert_eq!((rest.words.as_slice(), &rest.blocks), (&whole.words[15..], &whole.blocks));
        assert_ne!(continue_from(&prompt, 25, 0, "salt", 4).blocks[0], whole.blocks[0]);
    }
}
