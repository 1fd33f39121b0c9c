//! Tracks what a request has reserved and used, and settles its bill exactly once.

use std::sync::Arc;

use llmgw_epp_core::{
    Api,
    dispatch::{Forecast, Grant, HiddenOutputStart},
    request::Request,
    response::{BillingOutcome, EngineWork, Usage},
    tenancy::{ActualUsage, Allowance, Cap, ModelCatalog},
};
use llmgw_tenancy::{Amount, Millis, Price, ScopeId};

use crate::limiter::Reservation;

/// One request's reservation, the work done for it so far, and its final bill.
#[derive(Default)]
pub(super) struct Billing {
    /// Set once the key's limits have admitted the request. Always `None` when auth is off.
    account: Option<Account>,
    /// The price of the model that the request was last sent to.
    price: Option<Price>,
    work: EngineWork,
    bill: Option<Bill>,
}

/// What a request's limits have granted it.
pub(super) struct Account {
    pub(super) key_id: ScopeId,
    pub(super) at: Millis,
    /// The model catalog, with the prices at the time of admission.
    pub(super) catalog: Arc<ModelCatalog>,
    pub(super) reservation: Option<Reservation>,
    /// Set if a budget applies.
    pub(super) allowance: Option<Allowance>,
    pub(super) forecast: Forecast,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Bill {
    pub(super) usage: Usage,
    /// Set if the request is charged to an API key.
    pub(super) charge: Option<Charge>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Charge {
    pub(super) key_id: ScopeId,
    pub(super) at: Millis,
    pub(super) cost: Amount,
}

impl Billing {
    pub(super) fn open(&mut self, account: Account) {
        self.account = Some(account);
    }

    /// Returns the cap on output tokens that keeps the granted replica's response within the reservation and within the
    /// Model's parameters.
    pub(super) fn cap_for(&self, request: &Request, grant: &Grant) -> Option<Cap> {
        let priced = |account: &Account| Some((account.allowance?, account.catalog.price(&grant.served_model)));
        Cap::of(request, grant, self.account.as_ref().and_then(priced))
    }

    /// Like [`Self::cap_for`], but for a request that is still queued for `model`.
    pub(super) fn likely_cap(&self, request: &Request, model: &str) -> Option<Cap> {
        let account = self.account.as_ref()?;
        account.allowance?.cap(request, account.catalog.price(model), account.forecast.context_tokens)
    }

    /// Records that the request is being sent to an engine of `model`.
    pub(super) fn begin_work(&mut self, api: Api, model: &str) {
        self.price = self.account.as_ref().map(|account| account.catalog.price_on(api, model));
    }

    /// Records the engine's total work so far, replacing the earlier total.
    pub(super) fn observe(&mut self, work: EngineWork) {
        self.work = work;
    }

    pub(super) fn has_responded(&self) -> bool {
        self.work.has_responded
    }

    /// Set if the bill is open, and the engine may have generated more than it has sent.
    pub(super) fn hidden(&self) -> Option<HiddenOutputStart> {
        self.work.hidden.filter(|_| self.bill.is_none())
    }

    /// Whether an API key would be charged if the request ended now, for whatever reason.
    pub(super) fn is_billable(&self) -> bool {
        self.account.is_some() && self.work.has_responded
    }

    /// The bill if the request ended now.
    pub(super) fn so_far(&self) -> Bill {
        let usage = self.work.charge(BillingOutcome::Abandoned { hidden_tokens: 0 });
        let charge = self.account.as_ref().zip(self.price).map(|(account, price)| Charge {
            key_id: account.key_id,
            at: account.at,
            cost: ActualUsage::of(usage, price).cost,
        });
        Bill { usage, charge }
    }

    /// Settles the reservation and returns the bill. Later calls return the same bill.
    pub(super) fn settle(&mut self, billing_outcome: BillingOutcome) -> Bill {
        if let Some(bill) = self.bill {
            return bill;
        }
        let usage = self.work.charge(billing_outcome);
        let used = self.price.map(|price| ActualUsage::of(usage, price));
        let charge = self.account.take().map(|account| {
            // A request that was never sent to an engine is refunded in full, by dropping its reservation.
            if let Some((reservation, used)) = account.reservation.zip(used) {
                reservation.settle(used);
            }
            Charge { key_id: account.key_id, at: account.at, cost: used.map_or(Amount(0), |used| used.cost) }
        });
        *self.bill.insert(Bill { usage, charge })
    }
}
