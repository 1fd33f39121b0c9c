//! A tokenized prompt, stored as the prefix hashes of its KV blocks.

use std::sync::Arc;

use serde::Deserialize;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The prefix hash of each whole block of a prompt.
pub(crate) type Chain = Arc<[u64]>;

/// A prompt that an engine has tokenized.
#[derive(Debug, Clone)]
pub struct Tokens {
    pub(crate) count: u64,
    /// The served name of the model whose tokenizer produced the tokens.
    pub(crate) model: Arc<str>,
    /// One chain for each KV block size that the model's replicas use.
    chains: Vec<(usize, Chain)>,
}

/// Returns the hash that a prompt's chain starts from. It depends on the adapter and the salt, because engines do not
/// share cached blocks across adapters or salts.
pub(super) fn root(adapter: Option<&str>, salt: Option<&str>) -> u64 {
    xxh3_64_with_seed(salt.unwrap_or_default().as_bytes(), xxh3_64(adapter.unwrap_or_default().as_bytes()))
}

pub(super) fn content_hashes(tokens: &[u32], block_size: usize) -> Vec<u64> {
    let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
    bytes.chunks_exact(block_size.max(1).saturating_mul(4)).map(xxh3_64).collect()
}

pub(super) fn prefix_hash(parent: u64, content: u64) -> u64 {
    xxh3_64_with_seed(&content.to_le_bytes(), parent)
}

impl Tokens {
    /// Parses an engine's response from `/tokenize`.
    pub fn read(
        response: &[u8],
        model: Arc<str>,
        block_sizes: &[usize],
        adapter: Option<&str>,
        salt: Option<&str>,
    ) -> Option<Self> {
        #[derive(Deserialize)]
        struct TokenizeResponse {
            tokens: Vec<u32>,
        }
        let TokenizeResponse { tokens } = serde_json::from_slice(response).ok()?;
        let chain = |size: &usize| {
            let prefix_hashes =
                content_hashes(&tokens, *size).into_iter().scan(root(adapter, salt), |parent, content| {
                    *parent = prefix_hash(*parent, content);
                    Some(*parent)
                });
            (*size, prefix_hashes.collect())
        };
        let chains = block_sizes.iter().map(chain).collect();
        (!tokens.is_empty()).then_some(Self { count: tokens.len() as u64, model, chains })
    }

    pub(crate) fn chain(&self, block_size: usize) -> Option<&Chain> {
        self.chains.iter().find(|(size, _)| *size == block_size).map(|(_, chain)| chain)
    }
}
