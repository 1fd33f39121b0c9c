//! Rate limits, budgets and other policies of a scope, and how a scope inherits them from its parents.

use llmgw_config::is_model_name;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{Amount, Period, labels};

const MAX_COUNT: u64 = 1_000_000_000_000;
const MAX_MODELS: usize = 256;

/// The limits of one org, team, project or key. Rate limits, concurrency, budgets and model lists apply at every level. For most other fields, the level nearest to the key wins.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    /// The most requests in any minute.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub rpm: Option<u64>,
    /// The most tokens in any minute, not counting cached input.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub tpm: Option<u64>,
    /// The most requests in flight at once.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u64>,
    /// The budget for each UTC day, in the units of the Models' prices.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub daily_budget: Option<Amount>,
    /// The budget for each calendar month, in the units of the Models' prices.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub monthly_budget: Option<Amount>,
    /// The models that may be used, by served name or alias. An empty list allows none.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub models: Option<Vec<String>>,
    /// A free model, which answers when a budget does not cover a request.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub budget_fallback: Option<String>,
    /// The priority band.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub band: Option<String>,
    /// The routing profile for requests that do not name one.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub routing_profile: Option<String>,
    /// The team shares no prefix cache with other teams. This is the default.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub isolate_cache: Option<bool>,
    /// Requests may name their replica.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub allow_pinning: Option<bool>,
    /// Whether requests may go to a provider outside the organisation. At least one level must set true, and no level may set false.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub allow_external: Option<bool>,
    /// Tags that are added to each request's own tags, for breaking down usage.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub tags: Option<Vec<String>>,
    /// The entry of the `contentExports` setting to which prompts and responses are exported.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub export_to: Option<String>,
    /// Limits that are only reported when they are exceeded. They refuse no requests.
    #[serde(skip_serializing_if = "Quota::is_empty")]
    pub observe: Quota,
}

/// Rate limits, a concurrency limit and budgets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Quota {
    /// The most requests in any minute.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub rpm: Option<u64>,
    /// The most tokens in any minute, not counting cached input.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub tpm: Option<u64>,
    /// The most requests in flight at once.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u64>,
    /// The budget for each UTC day, in the units of the Models' prices.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub daily_budget: Option<Amount>,
    /// The budget for each calendar month, in the units of the Models' prices.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub monthly_budget: Option<Amount>,
}

impl Quota {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn budget(&self, period: Period) -> Option<Amount> {
        if period == Period::Day { self.daily_budget } else { self.monthly_budget }
    }

    fn under(self, above: Self) -> Self {
        Self {
            rpm: stricter(self.rpm, above.rpm),
            tpm: stricter(self.tpm, above.tpm),
            concurrency: stricter(self.concurrency, above.concurrency),
            daily_budget: stricter(self.daily_budget, above.daily_budget),
            monthly_budget: stricter(self.monthly_budget, above.monthly_budget),
        }
    }
}

fn stricter<T: Ord>(own: Option<T>, above: Option<T>) -> Option<T> {
    own.into_iter().chain(above).min()
}

/// A limit whose value is missing or commented out must not pass for no limit.
fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    let value = Option::deserialize(deserializer)?;
    value.map(Some).ok_or_else(|| de::Error::custom("a limit needs a value; leave it out to set none"))
}

impl Limits {
    pub fn enforced(&self) -> Quota {
        let Self { rpm, tpm, concurrency, daily_budget, monthly_budget, .. } = *self;
        Quota { rpm, tpm, concurrency, daily_budget, monthly_budget }
    }

    pub fn has_budget(&self) -> bool {
        self.daily_budget.or(self.monthly_budget).is_some()
    }

    /// Whether requests must be counted here.
    pub fn is_metered(&self) -> bool {
        !self.enforced().is_empty() || !self.observe.is_empty()
    }

    /// The effective limits of a scope that sets `self` and inherits `above`.
    pub fn under(self, above: Self) -> Self {
        let models = match (self.models, above.models) {
            (Some(own), Some(above)) => Some(own.into_iter().filter(|name| above.contains(name)).collect()),
            (own, above) => own.or(above),
        };
        Self {
            rpm: stricter(self.rpm, above.rpm),
            tpm: stricter(self.tpm, above.tpm),
            concurrency: stricter(self.concurrency, above.concurrency),
            daily_budget: stricter(self.daily_budget, above.daily_budget),
            monthly_budget: stricter(self.monthly_budget, above.monthly_budget),
            models,
            budget_fallback: self.budget_fallback.or(above.budget_fallback),
            band: self.band.or(above.band),
            routing_profile: self.routing_profile.or(above.routing_profile),
            isolate_cache: self.isolate_cache.or(above.isolate_cache),
            allow_pinning: self.allow_pinning.or(above.allow_pinning),
            allow_external: stricter(self.allow_external, above.allow_external),
            tags: [above.tags, self.tags].into_iter().flatten().reduce(|above, own| [above, own].concat()),
            export_to: self.export_to.or(above.export_to),
            observe: self.observe.under(above.observe),
        }
    }

    /// The first field that is out of range, and why.
    pub fn first_error(&self) -> Option<(&'static str, String)> {
        let counts = [
            ("rpm", self.rpm),
            ("tpm", self.tpm),
            ("concurrency", self.concurrency),
            ("observe.rpm", self.observe.rpm),
            ("observe.tpm", self.observe.tpm),
            ("observe.concurrency", self.observe.concurrency),
        ];
        if let Some((field, _)) = counts.iter().find(|(_, count)| count.is_some_and(|n| !(1..=MAX_COUNT).contains(&n)))
        {
            return Some((field, format!("must be from 1 to {MAX_COUNT}; leave it unset for no limit")));
        }
        if !self.tags.as_deref().is_none_or(labels::are_tags) {
            return Some(("tags", labels::TAG_RULE.into()));
        }
        let models = self.models.as_deref().unwrap_or_default();
        if models.len() > MAX_MODELS {
            return Some(("models", format!("must have at most {MAX_MODELS} names")));
        }
        let mut names = models
            .iter()
            .map(|name| ("models", name))
            .chain(self.budget_fallback.iter().map(|name| ("budgetFallback", name)));
        let (field, _) = names.find(|(_, name)| !is_model_name(name))?;
        Some((field, "a model's name is 1 to 253 printable ASCII characters without spaces".into()))
    }
}
