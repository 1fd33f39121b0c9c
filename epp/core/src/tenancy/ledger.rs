//! One picker's own usage counters. Without Redis they are the limiter, and with Redis they take over during an outage.

use llmgw_tenancy::{Amount, Millis, Period, Scope, ScopeId, Spend, SpendHistory};
use rustc_hash::FxHashMap;

use super::{
    ActualUsage, LimitKind, LimitReading, QuotaRequest, Refusal, Verdict,
    spend_counter::SpendCounter,
    window::{REQUESTS, TOKENS, Window},
};

/// If a request's longest response would leave other requests too little of a budget, it gets only 1/N of what is free.
/// N grows from `FEWEST_PARTS` to `MOST_PARTS` with the number of open requests, so that a burst leaves room for its
/// last requests.
const FEWEST_PARTS: u64 = 4;
const MOST_PARTS: u64 = 16;

/// A limit check. Its last argument is the number of other pickers. It returns the exceeded limit, if any, and the wait
/// in seconds.
type Check = fn(&Account, &Scope, &QuotaRequest, u64) -> Option<(LimitKind, i64)>;

/// The in-memory rate limit and budget counters of every scope.
#[derive(Debug, Default)]
pub struct Ledger {
    accounts: FxHashMap<ScopeId, Account>,
    /// Each other picker is assumed to use as much of every limit as this one does.
    other_pickers: u64,
    open: usize,
}

#[derive(Debug, Default)]
struct Account {
    window: Window,
    open: u64,
    reserved: i64,
    spend: SpendCounter,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LimitUse {
    /// The requests and tokens of the last minute.
    pub requests: u64,
    pub tokens: u64,
    pub open_requests: u64,
}

impl Ledger {
    pub fn set_pickers(&mut self, pickers: u32) {
        self.other_pickers = pickers.saturating_sub(1).into();
    }

    /// Checks the quota request against the limits of all its scopes, and reserves it in all of them or in none.
    pub fn reserve(&mut self, quota: &QuotaRequest) -> Verdict {
        let second = quota.at / 1000;
        for scope in &quota.scopes {
            self.accounts.entry(scope.id).or_default().window.slide(second);
        }
        let uncovered = self.worst_refusal(quota, Account::over_budget);
        let waived = quota.may_waive && uncovered.is_some();
        let refusal = uncovered.filter(|_| !waived).or_else(|| self.worst_refusal(quota, Account::over_rate));
        let reserved = if waived || refusal.is_some() { Amount(0) } else { self.affordable(quota) };
        if refusal.is_none() {
            self.hold(quota, reserved);
        }
        let reading = |Account { window, open, .. }: &Account| LimitReading {
            requests: window.totals[REQUESTS] * (self.other_pickers + 1),
            tokens: window.totals[TOKENS].saturating_mul(self.other_pickers + 1),
            open_requests: open * (self.other_pickers + 1),
            reset_seconds: window.reset(second),
        };
        let readings = self.accounts_of(quota).map(|(_, account)| reading(account)).collect();
        Verdict { refusal, waived, reserved, readings }
    }

    /// Counts a request that has been admitted.
    pub fn hold(&mut self, quota: &QuotaRequest, reserved: Amount) {
        self.open += 1;
        let second = quota.at / 1000;
        for scope in &quota.scopes {
            let account = self.accounts.entry(scope.id).or_default();
            account.spend.allow_for_clock_step(quota.at);
            account.window.slide(second);
            account.window.add(second, [1, quota.tokens]);
            account.window.add_debt(second, quota.tokens, scope.limits.tpm);
            account.open += 1;
            account.reserved = account.reserved.saturating_add(reserved.0);
        }
    }

    /// Undoes [`Self::hold`], except for what was `used`. `used` is `None` if no engine received the request.
    pub fn release(&mut self, quota: &QuotaRequest, reserved: Amount, used: Option<ActualUsage>, now: Millis) {
        self.open -= 1;
        let began = quota.at / 1000;
        let tokens = used.map_or(0, |used| used.tokens);
        for scope in &quota.scopes {
            let Some(account) = self.accounts.get_mut(&scope.id) else { continue };
            account.open = account.open.saturating_sub(1);
            account.reserved = (account.reserved - reserved.0).max(0);
            account.window.refund(began, [used.is_none().into(), quota.tokens.saturating_sub(tokens)]);
            let excess = tokens.saturating_sub(quota.tokens);
            if excess > 0 {
                account.window.add(now / 1000, [0, excess]);
                account.window.add_debt(now / 1000, excess, scope.limits.tpm);
            }
            if account.window.cancel_debt(began, quota.tokens, scope.limits.tpm) {
                account.window.add_debt(began, tokens, scope.limits.tpm);
            }
        }
    }

    /// Adds the cost of a request that `ended` to the spend of every level.
    pub fn charge(&mut self, quota: &QuotaRequest, cost: Amount, ended: Millis) {
        for scope in &quota.scopes {
            if let Some(account) = self.accounts.get_mut(&scope.id) {
                account.spend.charge(quota.at, cost, ended);
            }
        }
    }

    /// Raises a scope's daily and monthly spend to the figures from the store or Redis, if those are higher.
    pub fn learn(&mut self, scope: ScopeId, figures: [Spend; 2], now: Millis) {
        self.accounts.entry(scope).or_default().spend.learn(figures, now);
    }

    pub fn spend(&self, scope: ScopeId) -> SpendHistory {
        self.accounts.get(&scope).map(|account| account.spend.history).unwrap_or_default()
    }

    /// What this picker has admitted under a scope's limits.
    pub fn limit_use(&mut self, scope: ScopeId, now: Millis) -> LimitUse {
        let Some(account) = self.accounts.get_mut(&scope) else { return LimitUse::default() };
        account.window.slide(now / 1000);
        let totals = account.window.totals;
        LimitUse { requests: totals[REQUESTS], tokens: totals[TOKENS], open_requests: account.open }
    }

    /// The number of requests that hold a reservation.
    pub fn open(&self) -> usize {
        self.open
    }

    pub fn forget(&mut self, scope: ScopeId) {
        self.accounts.remove(&scope);
    }

    pub fn retain(&mut self, exists: impl Fn(ScopeId) -> bool) {
        self.accounts.retain(|id, _| exists(*id));
    }

    fn accounts_of<'a>(&'a self, quota: &'a QuotaRequest) -> impl Iterator<Item = (&'a Scope, &'a Account)> {
        quota.scopes.iter().filter_map(|scope| Some((&**scope, self.accounts.get(&scope.id)?)))
    }

    /// Returns the refusal to report. A spent budget takes precedence, followed by the refusal with the longest wait.
    fn worst_refusal(&self, quota: &QuotaRequest, check: Check) -> Option<Refusal> {
        let refusals = self.accounts_of(quota).enumerate().filter_map(|(index, (scope, account))| {
            let (bound, wait_seconds) = check(account, scope, quota, self.other_pickers)?;
            Some(Refusal { scope: index, bound, wait_seconds })
        });
        refusals.min_by_key(|refusal| (!matches!(refusal.bound, LimitKind::Spent(_)), -refusal.wait_seconds))
    }

    /// Returns the amount to reserve: `cost`, plus as much of `extra_cost` as every budget can spare.
    fn affordable(&self, quota: &QuotaRequest) -> Amount {
        let wanted = i128::from(quota.extra_cost.0);
        let mut granted = wanted;
        for (scope, account) in self.accounts_of(quota).filter(|_| wanted > 0) {
            for period in Period::BOTH {
                let Some(room) = account.room(scope, period, quota, self.other_pickers) else { continue };
                let free = room.unreserved / i128::from(self.other_pickers + 1);
                // The full extra cost is granted only if `1 / FEWEST_PARTS` of the free budget remains for other
                // requests.
                if free - wanted < free / i128::from(FEWEST_PARTS) {
                    granted = granted.min(free / i128::from(MOST_PARTS.min(FEWEST_PARTS + account.open)));
                }
            }
        }
        Amount(quota.cost.0 + granted as i64)
    }
}

/// What a budget would have left after a quota request's cost.
struct BudgetHeadroom {
    unspent: i128,
    /// `unspent` minus the reservations of in-flight requests, here and at other pickers.
    unreserved: i128,
}

impl Account {
    /// `None` if there is no such budget, or the quota request is exempt from it.
    fn room(&self, scope: &Scope, period: Period, quota: &QuotaRequest, others: u64) -> Option<BudgetHeadroom> {
        let budget = scope.budget(period, quota.at).filter(|_| quota.cost.0 > 0)?;
        let spent = self.spend.history.during(period, quota.at);
        let unspent = i128::from(budget.0) - i128::from(spent.0) - i128::from(quota.cost.0);
        let reserved = i128::from(self.reserved);
        let at_others = i128::from(others) * (i128::from(self.spend.unconfirmed(period, quota.at).0) + reserved);
        Some(BudgetHeadroom { unspent, unreserved: unspent - reserved - at_others })
    }

    fn over_budget(&self, scope: &Scope, quota: &QuotaRequest, others: u64) -> Option<(LimitKind, i64)> {
        let bound_of = |period| match self.room(scope, period, quota, others)? {
            BudgetHeadroom { unspent: ..0, .. } => Some(LimitKind::Spent(period)),
            BudgetHeadroom { unreserved: ..0, .. } => Some(LimitKind::Reserved(period)),
            BudgetHeadroom { .. } => None,
        };
        // The month comes first, since its wait is the longer.
        let bounds = [Period::Month, Period::Day].into_iter().filter_map(bound_of);
        bounds.min_by_key(|bound| !matches!(bound, LimitKind::Spent(_))).map(|bound| (bound, 0))
    }

    /// Checks `rpm`, `tpm` and `concurrency`. A request larger than a whole limit is admitted only if the window
    /// has counted nothing against that limit.
    fn over_rate(&self, scope: &Scope, quota: &QuotaRequest, others: u64) -> Option<(LimitKind, i64)> {
        let second = quota.at / 1000;
        let room = |limit: Option<u64>, wanted: u64| limit.map(|limit| limit.saturating_sub(wanted) / (others + 1));
        let in_window = |bound, kind: usize, room: Option<u64>| {
            let room = room.filter(|room| self.window.totals[kind] > *room)?;
            Some((bound, self.window.wait_for(kind, room, second)))
        };
        let excesses = [
            in_window(LimitKind::Requests, REQUESTS, room(scope.limits.rpm, 1)),
            in_window(LimitKind::Tokens, TOKENS, room(scope.limits.tpm, quota.tokens)),
            scope.limits.tpm.and(self.window.wait_for_debt(second)).map(|wait| (LimitKind::Tokens, wait)),
            room(scope.limits.concurrency, 1).filter(|room| self.open > *room).map(|_| (LimitKind::Concurrency, 0)),
        ];
        excesses.into_iter().flatten().min_by_key(|(_, wait)| -wait)
    }
}
