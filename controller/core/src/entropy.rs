//! Random words that cannot be guessed from one another.

use sha2::{Digest, Sha256};

/// Without the letters that look like digits.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

#[derive(Debug)]
pub(crate) struct Entropy {
    seed: [u8; 32],
    drawn: u64,
}

impl Entropy {
    pub(crate) fn new(seed: [u8; 32]) -> Self {
        Self { seed, drawn: 0 }
    }

    pub(crate) fn bytes(&mut self) -> [u8; 32] {
        self.drawn += 1;
        Sha256::new().chain_update(self.seed).chain_update(self.drawn.to_le_bytes()).finalize().into()
    }

    /// Of at most 32 characters.
    pub(crate) fn word(&mut self, length: usize) -> String {
        self.bytes().iter().take(length).map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
    }
}
