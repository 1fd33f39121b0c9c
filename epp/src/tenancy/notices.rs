//! Tells the controller what the picker learns from requests: exhausted budgets and unknown JWT signing keys.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use llmgw_proto::v1;
use llmgw_tenancy::{Amount, BudgetId};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Tenancy;

/// The shortest time between two notices to the controller.
const INTERVAL: Duration = Duration::from_millis(500);
const MAX_BUDGETS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Notices {
    /// The exhausted budgets, each with its spend.
    exhausted_budgets: Mutex<BTreeMap<BudgetId, Amount>>,
    /// The issuers whose signing keys need refreshing, by their names in the settings.
    issuers: Mutex<BTreeSet<String>>,
}

impl Notices {
    pub(crate) fn add_exhausted(&self, budgets: impl IntoIterator<Item = (BudgetId, Amount)>) {
        for (budget, spent) in budgets {
            let mut waiting = self.exhausted_budgets.lock();
            if waiting.len() < MAX_BUDGETS {
                waiting.insert(budget, spent);
            }
        }
    }

    pub(super) fn ask_for_keys(&self, issuer: &str) {
        self.issuers.lock().insert(issuer.into());
    }
}

pub(super) async fn keep_sending(tenancy: &Tenancy) {
    loop {
        sleep(INTERVAL).await;
        let budgets = std::mem::take(&mut *tenancy.notices.exhausted_budgets.lock());
        let issuers = std::mem::take(&mut *tenancy.notices.issuers.lock());
        if budgets.is_empty() && issuers.is_empty() {
            continue;
        }
        let notices = v1::Notices {
            exhausted_budgets: budgets.clone().into_iter().map(Into::into).collect(),
            issuers_to_refresh: issuers.into_iter().collect(),
        };
        // Only the budgets are retried, because a controller that restarts fetches every issuer's keys anyway.
        if tenancy.call(notices, async |mut controller, call| controller.notify(call).await).await.is_err() {
            tenancy.notices.add_exhausted(budgets);
        }
    }
}
