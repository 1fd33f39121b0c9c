//! Scopes, spend and prices.

use llmgw_tenancy::{Amount, CacheUse, Limits, Price, Scope, ScopeId, Secret, Spend, StoreVersion};

use super::Malformed;
use crate::v1;

impl From<&Scope> for v1::TenantScope {
    fn from(scope: &Scope) -> Self {
        let secret = |secret: &Secret| v1::KeySecret { sha256: secret.hash.into(), expires_at: secret.expires_at };
        Self {
            id: scope.id,
            parent: scope.parent,
            path: scope.path.to_string(),
            limits: Some(scope.limits.clone().into()),
            expires_at: scope.expires_at,
            secrets: scope.secrets.iter().map(secret).collect(),
            is_suspended: scope.is_suspended,
        }
    }
}

impl TryFrom<v1::TenantScope> for Scope {
    type Error = Malformed;

    fn try_from(scope: v1::TenantScope) -> Result<Self, Malformed> {
        let secret = |v1::KeySecret { sha256, expires_at }| {
            // No part of a secret leaves the controller.
            Ok(Secret {
                hash: Vec::try_into(sha256).map_err(|_| Malformed("sha256"))?,
                prefix: String::new(),
                expires_at,
            })
        };
        Ok(Self {
            id: scope.id,
            parent: scope.parent,
            path: scope.path.parse().map_err(|_| Malformed("path"))?,
            limits: scope.limits.unwrap_or_default().into(),
            expires_at: scope.expires_at,
            secrets: scope.secrets.into_iter().map(secret).collect::<Result<_, _>>()?,
            is_suspended: scope.is_suspended,
        })
    }
}

impl From<Limits> for v1::TenantLimits {
    fn from(limits: Limits) -> Self {
        Self {
            rpm: limits.rpm,
            tpm: limits.tpm,
            concurrency: limits.concurrency,
            daily_budget: limits.daily_budget.map(|amount| amount.0),
            monthly_budget: limits.monthly_budget.map(|amount| amount.0),
            models: limits.models.map(|names| v1::ModelNames { names }),
            budget_fallback: limits.budget_fallback,
            band: limits.band,
            routing_profile: limits.routing_profile,
            isolate_cache: limits.isolate_cache,
            allow_pinning: limits.allow_pinning,
            allow_external: limits.allow_external,
        }
    }
}

impl From<v1::TenantLimits> for Limits {
    fn from(limits: v1::TenantLimits) -> Self {
        Self {
            rpm: limits.rpm,
            tpm: limits.tpm,
            concurrency: limits.concurrency,
            daily_budget: limits.daily_budget.map(Amount),
            monthly_budget: limits.monthly_budget.map(Amount),
            models: limits.models.map(|models| models.names),
            budget_fallback: limits.budget_fallback,
            band: limits.band,
            routing_profile: limits.routing_profile,
            isolate_cache: limits.isolate_cache,
            allow_pinning: limits.allow_pinning,
            allow_external: limits.allow_external,
        }
    }
}

impl From<(ScopeId, [Spend; 2])> for v1::ScopeSpend {
    fn from((id, [day, month]): (ScopeId, [Spend; 2])) -> Self {
        Self { id, day_start: day.start, day: day.amount.0, month_start: month.start, month: month.amount.0 }
    }
}

impl From<v1::ScopeSpend> for [Spend; 2] {
    fn from(spend: v1::ScopeSpend) -> Self {
        [(spend.day_start, spend.day), (spend.month_start, spend.month)]
            .map(|(start, amount)| Spend { start, amount: Amount(amount) })
    }
}

impl From<Price> for v1::ModelPrice {
    fn from(price: Price) -> Self {
        Self { input: price.input.0, cached_input: price.cached_input.0, output: price.output.0 }
    }
}

impl From<v1::ModelPrice> for Price {
    fn from(price: v1::ModelPrice) -> Self {
        Self { input: Amount(price.input), cached_input: Amount(price.cached_input), output: Amount(price.output) }
    }
}

impl From<StoreVersion> for v1::StoreVersion {
    fn from(StoreVersion { store_id, revision, changed_at }: StoreVersion) -> Self {
        Self { store_id, revision, changed_at }
    }
}

impl From<v1::StoreVersion> for StoreVersion {
    fn from(v1::StoreVersion { store_id, revision, changed_at }: v1::StoreVersion) -> Self {
        Self { store_id, revision, changed_at }
    }
}

impl From<(&str, CacheUse)> for v1::ModelCacheUse {
    fn from((model, CacheUse { salt, until }): (&str, CacheUse)) -> Self {
        Self { model: model.into(), salt, until }
    }
}

impl From<&v1::ModelCacheUse> for CacheUse {
    fn from(cache_use: &v1::ModelCacheUse) -> Self {
        Self { salt: cache_use.salt, until: cache_use.until }
    }
}
