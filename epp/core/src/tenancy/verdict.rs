//! A limiter's decision, and the errors and headers that report it to a client.

use std::fmt;

use llmgw_tenancy::{Amount, Limits, Period, Scope, instant};

use super::QuotaRequest;
use crate::Error;

/// Whether a limiter has admitted a request, and what it has reserved.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Verdict {
    pub refusal: Option<Refusal>,
    /// Whether a budget did not cover the request, so that the free fallback model serves it.
    pub waived: bool,
    /// The amount that the request has reserved in each of its budgets.
    pub reserved: Amount,
    /// One reading for each of the quota request's scopes. The readings include this request if it was admitted.
    pub readings: Vec<LimitReading>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Refusal {
    /// The index of the limiting scope among the quota request's scopes.
    pub scope: usize,
    pub bound: LimitKind,
    /// The time until a per-minute limit has room again.
    pub wait_seconds: i64,
}

/// The kind of limit that has rejected a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LimitKind {
    Requests,
    Tokens,
    Concurrency,
    Spent(Period),
    /// The budget would cover the request, but for what open requests have reserved.
    Reserved(Period),
}

/// One scope's current usage of its rate limits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LimitReading {
    pub requests: u64,
    pub tokens: u64,
    pub open_requests: u64,
    pub reset_seconds: i64,
}

/// An exceeded limit, with the message for the client.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LimitExceeded {
    pub(crate) bound: LimitKind,
    pub(crate) wait_seconds: u64,
    message: String,
}

impl LimitKind {
    pub(crate) fn code(self) -> &'static str {
        match self {
            Self::Requests => "request_rate_exceeded",
            Self::Tokens => "token_rate_exceeded",
            Self::Concurrency => "concurrency_exceeded",
            Self::Spent(_) => "budget_exceeded",
            Self::Reserved(_) => "budget_reserved",
        }
    }
}

impl fmt::Display for LimitExceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Verdict {
    pub fn error(&self, quota: &QuotaRequest) -> Option<Error> {
        let Refusal { scope, bound, wait_seconds } = self.refusal?;
        let wait_seconds = wait_seconds.max(1) as u64;
        let message = quota.scopes.get(scope).map(|scope| describe(bound, scope, quota)).unwrap_or_default();
        Some(Error::Limited(Box::new(LimitExceeded { bound, wait_seconds, message })))
    }

    /// Returns OpenAI's rate limit headers, each for the level that has the least left.
    pub fn headers(&self, quota: &QuotaRequest) -> Vec<(&'static str, String)> {
        let mut headers = Vec::new();
        let mut add = |names: [&'static str; 3], limit: fn(&Limits) -> Option<u64>, used: fn(&LimitReading) -> u64| {
            let levels = quota.scopes.iter().zip(&self.readings).filter_map(|(scope, reading)| {
                limit(&scope.limits).map(|limit| (limit.saturating_sub(used(reading)), limit, reading.reset_seconds))
            });
            if let Some((left, limit, reset)) = levels.min() {
                headers.extend(names.into_iter().zip([limit.to_string(), left.to_string(), format!("{reset}s")]));
            }
        };
        add(
            ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
            |limits| limits.rpm,
            |reading| reading.requests,
        );
        add(
            ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
            |limits| limits.tpm,
            |reading| reading.tokens,
        );
        headers
    }
}

fn describe(bound: LimitKind, Scope { path, limits, .. }: &Scope, quota: &QuotaRequest) -> String {
    let owner = format!("{} `{path}`", path.level());
    let count = |limit: Option<u64>| limit.unwrap_or_default();
    match bound {
        LimitKind::Requests => format!("The {owner} has reached its limit of {} requests a minute.", count(limits.rpm)),
        LimitKind::Tokens => {
            format!("The {owner} has {} tokens a minute, and no room now for {} more.", count(limits.tpm), quota.tokens)
        }
        LimitKind::Concurrency => {
            format!("The {owner} has reached its limit of {} open requests.", count(limits.concurrency))
        }
        // OpenCode retries any error that contains text like `500` or `rate_limit`, so this message has no amount or
        // name.
        LimitKind::Spent(period) => format!(
            "What is left of the {}'s {} budget does not cover this request. The budget resets at {}.",
            path.level(),
            period.adjective(),
            instant(period.end(quota.at)).unwrap_or_default()
        ),
        LimitKind::Reserved(period) => {
            format!("Open requests have reserved the rest of the {} budget of the {owner}.", period.adjective())
        }
    }
}
