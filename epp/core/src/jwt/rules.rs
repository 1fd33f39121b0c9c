//! Finds the key whose rule matches a token, without trying every rule.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use llmgw_tenancy::{Scope, TokenRule};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Claims, TokenError};

/// The bucket of the rules that have a wildcard in every claim.
const ONLY_WILDCARDS: u64 = 0;

/// The API keys that have a token rule, indexed by the hash of one claim that the rule requires.
#[derive(Debug, Default)]
pub(crate) struct RuleIndex(HashMap<u64, Vec<Arc<Scope>>, rustc_hash::FxBuildHasher>);

impl RuleIndex {
    pub(crate) fn insert(&mut self, key: &Arc<Scope>) {
        if let Some(rule) = &key.token_rule {
            self.0.entry(bucket_of(rule)).or_default().push(key.clone());
        }
    }

    pub(crate) fn remove(&mut self, key: &Scope) {
        let Some(bucket) = key.token_rule.as_deref().map(bucket_of) else { return };
        let Some(keys) = self.0.get_mut(&bucket) else { return };
        keys.retain(|other| other.id != key.id);
        if keys.is_empty() {
            self.0.remove(&bucket);
        }
    }

    /// Finds the key for a token. The most specific rule wins, and ties go to the key whose path sorts first. A token
    /// that matches rules of two teams is rejected, so that no team can capture another's prompts.
    pub(crate) fn find(&self, issuer: &str, claims: &Claims) -> Result<&Arc<Scope>, TokenError> {
        let buckets = claims.pairs().map(|(name, value)| hash_of(name, value)).chain([ONLY_WILDCARDS]);
        let mut best: Option<(_, &Arc<Scope>)> = None;
        for key in buckets.filter_map(|bucket| self.0.get(&bucket)).flatten() {
            let Some(rule) = key.token_rule.as_ref().filter(|rule| rule.issuer == issuer && claims.satisfy(rule))
            else {
                continue;
            };
            let rank = (rule.specificity(), Reverse(&key.path));
            match best {
                Some((_, other)) if other.path.team() != key.path.team() => {
                    return Err(TokenError::SeveralTeams(other.path.team().into(), key.path.team().into()));
                }
                Some((best_rank, _)) if best_rank >= rank => {}
                _ => best = Some((rank, key)),
            }
        }
        best.map(|(_, key)| key).ok_or_else(|| TokenError::NoRule(claims.subject().into()))
    }
}

/// Returns a rule's bucket. Its longest exact claim is the most likely to be unique to it.
fn bucket_of(rule: &TokenRule) -> u64 {
    let longest = rule.exact_claims().max_by_key(|(_, value)| value.len());
    longest.map_or(ONLY_WILDCARDS, |(name, value)| hash_of(name, value))
}

fn hash_of(name: &str, value: &str) -> u64 {
    xxh3_64_with_seed(value.as_bytes(), xxh3_64(name.as_bytes()))
}
