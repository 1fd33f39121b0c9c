//! The models' names and prices, and which of them a key may reach.

use std::sync::Arc;

use llmgw_tenancy::{Amount, Price};

use super::Identity;
use crate::{Api, Error, dispatch::RouteTable, model_names::ModelNames, request::AUDIO_TOKENS_PER_SECOND};

/// Looks up a model by name, and checks which models a key may use.
#[derive(Debug, Default)]
pub struct ModelCatalog {
    names: ModelNames<Arc<CatalogEntry>>,
}

#[derive(Debug)]
struct CatalogEntry {
    served_name: Arc<str>,
    aliases: Vec<String>,
    fallbacks: Vec<String>,
    is_external: bool,
    price: Price,
    audio_minute_price: Option<Amount>,
    tokens_per_media_part: Option<u32>,
}

/// The models that may serve a request, and their prices.
#[derive(Debug)]
pub struct ModelSelection {
    pub asked: ModelChoice,
    /// The free model that is used when a budget does not cover the request.
    pub free: Option<ModelChoice>,
    pub tokens_per_media_part: Option<u32>,
    pub(super) price: Price,
    /// The highest prices among the model and its fallbacks.
    pub(super) highest_price: Price,
}

/// A model and its permitted fallbacks, by their served names.
#[derive(Debug)]
pub struct ModelChoice {
    pub model: Arc<str>,
    pub fallbacks: Vec<Arc<str>>,
}

impl ModelCatalog {
    pub fn new(table: &RouteTable) -> Self {
        let mut names = ModelNames::default();
        for route in table.models.iter().filter(|route| !route.only_prefills) {
            let weighted = route.weighted_aliases.iter().map(|(alias, _)| alias);
            let entry = Arc::new(CatalogEntry {
                served_name: route.served_name.as_str().into(),
                aliases: route.aliases.iter().chain(weighted).cloned().collect(),
                fallbacks: route.fallbacks.clone(),
                is_external: route.is_external,
                price: route.price,
                audio_minute_price: route.audio_minute_price,
                tokens_per_media_part: route.tokens_per_media_part,
            });
            names.add(route, &entry);
            // Each adapter gets its own entry, because a `models` allowlist permits an adapter only by the adapter's
            // own name.
            for name in route.adapters.iter().map(|adapter| adapter.name.clone()) {
                let target =
                    CatalogEntry { served_name: name.clone(), aliases: Vec::new(), fallbacks: Vec::new(), ..*entry };
                names.add_exact(name, target.into());
            }
        }
        Self { names }
    }

    /// Returns a model's token price. For a weighted alias, this is the price of one of its models.
    pub fn price(&self, name: &str) -> Price {
        self.price_on(Api::Chat, name)
    }

    pub fn price_on(&self, api: Api, name: &str) -> Price {
        self.names.exactly(name).map(|entry| entry.price_on(api)).unwrap_or_default()
    }

    /// Every name that the key may send, sorted.
    pub fn names<'a>(&'a self, identity: &'a Identity) -> impl Iterator<Item = &'a str> {
        let is_allowed = |name: &&str| self.names.targets(name).iter().any(|target| target.model.is_allowed(identity));
        self.names.listed().into_iter().map(|name| &**name).filter(is_allowed)
    }

    /// Resolves `name` to the models that may serve the request. `conversation` is called only if several models share
    /// the name.
    pub fn selection(
        &self,
        identity: &Identity,
        api: Api,
        name: &str,
        conversation: impl FnOnce() -> u64,
    ) -> Result<ModelSelection, Error> {
        let Some(entry) = self.names.choose(name, |entry| entry.is_allowed(identity), conversation) else {
            return Err(match self.names.targets(name).first() {
                None => Error::UnknownModel(name.into()),
                Some(entry) if entry.model.is_external && !identity.allows_external() => {
                    Error::ExternalForbidden(name.into())
                }
                Some(_) => Error::ModelForbidden(name.into()),
            });
        };
        let free =
            identity.nearest(|limits| limits.budget_fallback.as_deref()).and_then(|name| self.names.exactly(name));
        let free = free.filter(|free| free.price_on(api).is_free() && free.is_allowed(identity));
        let asked = self.choice(entry, api, identity);
        let price = entry.price_on(api);
        Ok(ModelSelection {
            highest_price: asked.fallbacks.iter().map(|name| self.price_on(api, name)).fold(price, max_price),
            asked,
            free: free.map(|free| self.choice(free, api, identity)),
            tokens_per_media_part: entry.tokens_per_media_part,
            price,
        })
    }

    /// Returns the model with the fallbacks that the key may use. No budget is checked for a free model, so if the key
    /// has a budget, a free model may fall back only to other free models.
    fn choice(&self, entry: &CatalogEntry, api: Api, identity: &Identity) -> ModelChoice {
        let must_be_free = entry.price_on(api).is_free() && identity.has_budget();
        let fallbacks = entry.fallbacks.iter().filter_map(|name| self.names.exactly(name));
        let permitted =
            fallbacks.filter(|other| other.is_allowed(identity) && (other.price_on(api).is_free() || !must_be_free));
        ModelChoice {
            model: entry.served_name.clone(),
            fallbacks: permitted.map(|other| other.served_name.clone()).collect(),
        }
    }
}

impl ModelSelection {
    /// Raises the price used for the reservation, because a fallback model with this `price` is about to serve the
    /// request.
    pub fn allow_for(&mut self, price: Price) {
        self.price = max_price(self.price, price);
    }
}

fn max_price(one: Price, other: Price) -> Price {
    Price { input: one.input.max(other.input), output: one.output.max(other.output), ..one }
}

impl CatalogEntry {
    /// Audio is counted as tokens of input, and its transcript costs nothing.
    fn price_on(&self, api: Api) -> Price {
        if !api.takes_audio() {
            return self.price;
        }
        let by_minute = self.audio_minute_price.map(|price| Price::of_a_million(price, 60 * AUDIO_TOKENS_PER_SECOND));
        let input = by_minute.unwrap_or(self.price.input);
        Price { input, cached_input: input, output: Amount(0) }
    }

    /// Whether the key may use this model. Every level with a `models` allowlist must list it under one of its names,
    /// and an external model also needs `allowExternal`.
    fn is_allowed(&self, identity: &Identity) -> bool {
        let is_mine = |name: &String| **name == *self.served_name || self.aliases.contains(name);
        (!self.is_external || identity.allows_external())
            && identity.limits().filter_map(|limits| limits.models.as_ref()).all(|names| names.iter().any(is_mine))
    }
}
