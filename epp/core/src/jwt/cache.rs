//! Caches the JWTs whose signatures have been verified.

use std::sync::Arc;

use llmgw_tenancy::secret::Hash;
use schnellru::{LruMap, Unlimited};

use super::VerifiedToken;

/// Enough for about 40,000 service account tokens. An evicted token is simply verified again.
const MAX_BYTES: usize = 32 << 20;
const BYTES_PER_ENTRY: usize = 200;

/// An LRU cache of verified JWTs, limited by their size in bytes.
pub struct TokenCache {
    tokens: LruMap<Hash, Arc<VerifiedToken>, Unlimited, rustc_hash::FxBuildHasher>,
    bytes: usize,
}

impl Default for TokenCache {
    fn default() -> Self {
        Self { tokens: LruMap::with_hasher(Unlimited, rustc_hash::FxBuildHasher), bytes: 0 }
    }
}

impl TokenCache {
    pub fn get(&mut self, hash: &Hash) -> Option<Arc<VerifiedToken>> {
        self.tokens.get(hash).cloned()
    }

    pub fn insert(&mut self, hash: Hash, token: Arc<VerifiedToken>) {
        if let Some(replaced) = self.tokens.remove(&hash) {
            self.bytes -= bytes_of(&replaced);
        }
        self.bytes += bytes_of(&token);
        self.tokens.insert(hash, token);
        while self.bytes > MAX_BYTES
            && let Some((_, oldest)) = self.tokens.pop_oldest()
        {
            self.bytes -= bytes_of(&oldest);
        }
    }
}

fn bytes_of(token: &VerifiedToken) -> usize {
    token.claims.bytes + BYTES_PER_ENTRY
}
