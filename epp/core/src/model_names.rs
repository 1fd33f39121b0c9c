//! The names that clients may send, and the models that they stand for.

use std::sync::Arc;

use llmgw_config::Wildcard;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::dispatch::ModelRoute;

/// Maps served names and aliases to models. `T` is the caller's handle for a model.
#[derive(Debug)]
pub(crate) struct ModelNames<T> {
    exact: FxHashMap<Arc<str>, Vec<Target<T>>>,
    /// The wildcard aliases, which are tried only if a name is not in `exact`.
    wildcards: Vec<(Wildcard, Vec<Target<T>>)>,
}

/// A model that a name resolves to. Only a weighted alias has several targets.
#[derive(Debug)]
pub(crate) struct Target<T> {
    pub(crate) model: T,
    served_name: Arc<str>,
    weight: u32,
}

impl<T> Default for ModelNames<T> {
    fn default() -> Self {
        Self { exact: FxHashMap::default(), wildcards: Vec::new() }
    }
}

impl<T: Clone> ModelNames<T> {
    /// Adds a model under its served name and all its aliases.
    pub(crate) fn add(&mut self, route: &ModelRoute, model: &T) {
        let served_name: Arc<str> = route.served_name.as_str().into();
        self.add_exact(served_name.clone(), model.clone());
        let plain = route.aliases.iter().filter(|alias| **alias != route.served_name).map(|alias| (alias, 1));
        let weighted = route.weighted_aliases.iter().map(|(alias, weight)| (alias, *weight));
        for (alias, weight) in plain.chain(weighted) {
            self.targets_of(alias).push(Target { model: model.clone(), served_name: served_name.clone(), weight });
        }
    }

    pub(crate) fn add_exact(&mut self, name: Arc<str>, model: T) {
        self.exact.insert(name.clone(), vec![Target { model, served_name: name, weight: 1 }]);
    }

    fn targets_of(&mut self, alias: &str) -> &mut Vec<Target<T>> {
        let Some(wildcard) = Wildcard::of(alias) else { return self.exact.entry(alias.into()).or_default() };
        let place = self.wildcards.iter().position(|(known, _)| *known == wildcard).unwrap_or_else(|| {
            self.wildcards.push((wildcard, Vec::new()));
            self.wildcards.len() - 1
        });
        &mut self.wildcards[place].1
    }

    /// Empty for a name that is not known.
    pub(crate) fn targets(&self, name: &str) -> &[Target<T>] {
        let matching = || self.wildcards.iter().find(|(wildcard, _)| wildcard.matches(name)).map(|(_, all)| all);
        self.exact.get(name).or_else(matching).map_or(&[], Vec::as_slice)
    }

    /// Looks up `name` without trying wildcard aliases. For a weighted alias, this returns its first model.
    pub(crate) fn exactly(&self, name: &str) -> Option<&T> {
        Some(&self.exact.get(name)?.first()?.model)
    }

    /// The names without wildcards, sorted.
    pub(crate) fn listed(&self) -> Vec<&Arc<str>> {
        let mut names = Vec::from_iter(self.exact.keys());
        names.sort();
        names
    }

    /// Chooses one of the permitted models that `name` resolves to, by weight. A conversation always gets the same one.
    pub(crate) fn choose(
        &self,
        name: &str,
        is_permitted: impl Fn(&T) -> bool,
        conversation: impl FnOnce() -> u64,
    ) -> Option<&T> {
        let targets = self.targets(name);
        let conversation = if targets.len() > 1 { conversation() } else { 0 };
        let permitted = targets.iter().filter(|target| is_permitted(&target.model));
        let chosen = permitted.max_by(|one, other| one.score(conversation).total_cmp(&other.score(conversation)))?;
        Some(&chosen.model)
    }
}

impl<T> Target<T> {
    /// Weighted rendezvous hashing. When a model's weight grows, conversations move only to that model.
    fn score(&self, conversation: u64) -> f64 {
        let hash = xxh3_64_with_seed(self.served_name.as_bytes(), conversation);
        let uniform = (f64::from((hash >> 32) as u32) + 0.5) / 2_f64.powi(32);
        f64::from(self.weight) / -uniform.ln()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(alias: &str, weights: [u32; 2]) -> ModelNames<&'static str> {
        let mut names = ModelNames::default();
        for (model, weight) in ["stable", "canary"].into_iter().zip(weights) {
            let weighted_aliases = vec![(alias.into(), weight)];
            names.add(&ModelRoute { served_name: model.into(), weighted_aliases, ..ModelRoute::default() }, &model);
        }
        names
    }

    fn on_canary(names: &ModelNames<&str>, name: &str) -> Vec<u64> {
        (0..10_000).filter(|conversation| names.choose(name, |_| true, || *conversation) == Some(&"canary")).collect()
    }

    #[test]
    fn weights_divide_conversations_and_a_growing_canary_loses_none() {
        let [none, few, more] = [0, 10, 30].map(|weight| on_canary(&split("chat", [100 - weight, weight]), "chat"));
        assert!(none.is_empty() && (900..1100).contains(&few.len()) && (2800..3200).contains(&more.len()));
        assert!(few.iter().all(|conversation| more.contains(conversation)));
        assert_eq!(on_canary(&split("claude-*", [90, 10]), "claude-opus"), few);
    }

    #[test]
    fn a_caller_gets_only_a_model_that_it_may_use() {
        let names = split("chat", [1, 99]);
        assert!((0..100).all(|draw| names.choose("chat", |model| *model == "stable", || draw) == Some(&"stable")));
        assert_eq!(names.choose("chat", |_| false, || 0), None);
    }
}
