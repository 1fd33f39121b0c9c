//! Estimates the tokens in a stream's output, for engines that give no running count.

use std::ops::{AddAssign, Sub};

use crate::prefix::BYTES_PER_TOKEN;

/// A longer run of letters is seldom one token.
const LONGEST_WORD_BYTES: u64 = 12;
/// Most tokenizers cut numbers into groups of this many digits.
const DIGITS_PER_TOKEN: u64 = 3;

/// The amount of output that a stream has carried.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Output {
    /// The number of choices and deltas that held output.
    pub(super) pieces: u64,
    /// The tokens estimated from their text.
    text_tokens: u64,
}

impl Output {
    /// One piece of output, whose text [`tokens_in`] has estimated at `text_tokens`.
    pub(super) fn piece(text_tokens: u64) -> Self {
        Self { pieces: 1, text_tokens: text_tokens.max(1) }
    }

    /// Returns the estimated tokens. If the estimate from the text is at most 25% above the number of pieces, the
    /// engine is assumed to send one token per piece, and the number of pieces is used.
    pub(super) fn tokens(self) -> u64 {
        if self.text_tokens * 4 <= self.pieces * 5 { self.pieces } else { self.text_tokens }
    }
}

impl AddAssign for Output {
    fn add_assign(&mut self, more: Self) {
        self.pieces += more.pieces;
        self.text_tokens += more.text_tokens;
    }
}

impl Sub for Output {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self { pieces: self.pieces - earlier.pieces, text_tokens: self.text_tokens - earlier.text_tokens }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Letter,
    Digit,
    Space,
    Symbol,
}

impl Class {
    fn of(byte: u8) -> Self {
        match byte {
            b'0'..=b'9' => Self::Digit,
            _ if byte.is_ascii_alphabetic() || !byte.is_ascii() => Self::Letter,
            _ if byte.is_ascii_whitespace() => Self::Space,
            _ => Self::Symbol,
        }
    }
}

/// Estimates the tokens in `text` by splitting it as a pre-tokenizer does: into words, groups of digits and runs of
/// symbols.
pub(super) fn tokens_in(text: &str) -> u64 {
    let mut runs = text.as_bytes().chunk_by(|a, b| Class::of(*a) == Class::of(*b)).peekable();
    let mut tokens = 0;
    let mut follows_space = false;
    while let Some(run) = runs.next() {
        let length = run.len() as u64;
        let class = Class::of(run[0]);
        let next = runs.peek().map(|next| Class::of(next[0]));
        tokens += match class {
            // One space or symbol joins the word after it.
            Class::Space => u64::from(length > 1 && next.is_some()),
            Class::Symbol if length == 1 && next == Some(Class::Letter) && !follows_space => 0,
            Class::Digit => length.div_ceil(DIGITS_PER_TOKEN),
            Class::Letter | Class::Symbol if length <= LONGEST_WORD_BYTES => 1,
            Class::Letter | Class::Symbol => length / BYTES_PER_TOKEN,
        };
        follows_space = class == Class::Space;
    }
    tokens
}
