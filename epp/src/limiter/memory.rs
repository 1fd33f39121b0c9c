//! A limiter that keeps its counts in this picker's memory.

use std::{future::ready, sync::Arc};

use futures_util::future::BoxFuture;
use llmgw_epp_core::{Error, tenancy::QuotaRequest};

use super::{Clock, Decision, Limiter, Reservation, SharedLedger};

/// Enforces this picker's share of every limit. If there is only one picker, its share is the whole limit.
pub struct MemoryLimiter {
    ledger: SharedLedger,
    clock: Clock,
}

impl MemoryLimiter {
    pub fn new(ledger: SharedLedger, clock: Clock) -> Self {
        Self { ledger, clock }
    }
}

impl Limiter for MemoryLimiter {
    fn reserve(&self, quota: Arc<QuotaRequest>) -> BoxFuture<'_, Result<Decision, Error>> {
        let verdict = self.ledger.lock().reserve(&quota);
        let reservation = verdict.refusal.is_none().then(|| {
            let ledger = self.ledger.clone();
            let clock = self.clock.clone();
            let reserved = verdict.reserved;
            Reservation::new(move |used| {
                let mut ledger = ledger.lock();
                let now = clock();
                ledger.release(&quota, reserved, used, now);
                if let Some(used) = used {
                    ledger.charge(&quota, used.cost, now);
                }
            })
        });
        Box::pin(ready(Ok((verdict, reservation))))
    }
}
