//! Enforces rate limits and budgets. A request reserves its estimated use, and settles its actual use when it ends.

mod memory;
mod redis;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use llmgw_epp_core::{
    Error,
    tenancy::{ActualUsage, Ledger, QuotaRequest, Verdict},
};
use llmgw_tenancy::Millis;
use parking_lot::Mutex;

pub use self::{
    memory::MemoryLimiter,
    redis::{RedisLimiter, RedisSetupError},
};

pub type Clock = Arc<dyn Fn() -> Millis + Send + Sync>;
pub type SharedLedger = Arc<Mutex<Ledger>>;
/// There is a reservation unless the verdict is a refusal.
pub type Decision = (Verdict, Option<Reservation>);

pub trait Limiter: Send + Sync {
    /// Reserves the quota request atomically: in all of its scopes, such as the key and its team, or in none.
    fn reserve(&self, quota: Arc<QuotaRequest>) -> BoxFuture<'_, Result<Decision, Error>>;

    /// Whether the counts that pickers share are unreachable.
    fn is_degraded(&self) -> bool {
        false
    }

    /// Completes when the settlements made so far have been sent to Redis, if Redis is in use.
    fn flush(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

type Settle = Box<dyn FnOnce(Option<ActualUsage>) + Send + Sync>;

/// A request's hold on its limits. Dropping it unsettled refunds everything.
pub struct Reservation(Option<Settle>);

impl Reservation {
    fn new(settle: impl FnOnce(Option<ActualUsage>) + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(settle)))
    }

    pub fn settle(mut self, used: ActualUsage) {
        if let Some(settle) = self.0.take() {
            settle(Some(used));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(settle) = self.0.take() {
            settle(None);
        }
    }
}
