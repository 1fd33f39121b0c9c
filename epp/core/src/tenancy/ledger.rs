//! One picker's own counts. They are the limiter without Redis, and beside Redis they stand by for an outage.

use llmgw_tenancy::{Amount, Millis, Period, Scope, ScopeId, Spend};
use rustc_hash::FxHashMap;

use super::{
    Bound, Claim, Reading, Refusal, Used, Verdict,
    window::{REQUESTS, TOKENS, Window},
};

/// Takes the number of other pickers, and returns what is exceeded and the wait in seconds.
type Check = fn(&Account, &Scope, &Claim, u64) -> Option<(Bound, i64)>;

#[derive(Debug, Default)]
pub struct Ledger {
    accounts: FxHashMap<ScopeId, Account>,
    /// The others are taken to use as much of every limit as this one does.
    other_pickers: u64,
    open: usize,
}

#[derive(Debug, Default)]
struct Account {
    window: Window,
    open: u64,
    reserved: i64,
    purses: [Purse; 2],
}

/// Spend that is never more than the truth: charges add to it, and a higher figure from elsewhere replaces it.
#[derive(Debug, Default)]
struct Purse {
    spend: Spend,
    raised_at: Millis,
    /// Charged here since it was raised.
    own: Spend,
}

impl Ledger {
    pub fn set_pickers(&mut self, pickers: u32) {
        self.other_pickers = pickers.saturating_sub(1).into();
    }

    /// Reserves at every level, or at none.
    pub fn reserve(&mut self, claim: &Claim) -> Verdict {
        let second = claim.at / 1000;
        for scope in &claim.scopes {
            self.accounts.entry(scope.id).or_default().window.slide(second);
        }
        let first = |check: Check| {
            let refusals = claim.scopes.iter().enumerate().filter_map(|(index, scope)| {
                let (bound, wait_seconds) = check(self.accounts.get(&scope.id)?, scope, claim, self.other_pickers)?;
                Some(Refusal { scope: index, bound, wait_seconds })
            });
            refusals.min_by_key(|refusal| (!matches!(refusal.bound, Bound::Spent(_)), -refusal.wait_seconds))
        };
        let uncovered = first(Account::over_budget);
        let waived = claim.may_waive && uncovered.is_some();
        let refusal = uncovered.filter(|_| !waived).or_else(|| first(Account::over_rate));
        if refusal.is_none() {
            self.hold(claim, waived);
        }
        let reading = |Account { window, .. }: &Account| Reading {
            requests: window.totals[REQUESTS] * (self.other_pickers + 1),
            tokens: window.totals[TOKENS].saturating_mul(self.other_pickers + 1),
            reset_seconds: window.reset(second),
        };
        let readings = claim.scopes.iter().filter_map(|scope| self.accounts.get(&scope.id)).map(reading).collect();
        Verdict { refusal, waived, readings }
    }

    /// Counts a request that has been admitted.
    pub fn hold(&mut self, claim: &Claim, waived: bool) {
        self.open += 1;
        for scope in &claim.scopes {
            let account = self.accounts.entry(scope.id).or_default();
            account.window.slide(claim.at / 1000);
            account.window.add(claim.at / 1000, [1, claim.tokens]);
            account.open += 1;
            account.reserved = account.reserved.saturating_add(if waived { 0 } else { claim.cost.0 });
        }
    }

    /// Undoes [`Self::hold`], but for what was `used`. `None`: no engine was given the request.
    pub fn release(&mut self, claim: &Claim, waived: bool, used: Option<Used>, now: Millis) {
        self.open -= 1;
        let tokens = used.map_or(0, |used| used.tokens);
        for scope in &claim.scopes {
            let Some(account) = self.accounts.get_mut(&scope.id) else { continue };
            account.open = account.open.saturating_sub(1);
            account.reserved = (account.reserved - if waived { 0 } else { claim.cost.0 }).max(0);
            account.window.refund(claim.at / 1000, [used.is_none().into(), claim.tokens.saturating_sub(tokens)]);
            if tokens > claim.tokens {
                account.window.add(now / 1000, [0, tokens - claim.tokens]);
            }
        }
    }

    /// A figure that was learned after the request `ended` may include it. Counting too little heals, and too much does not.
    pub fn charge(&mut self, claim: &Claim, cost: Amount, ended: Millis) {
        let starts = Period::BOTH.map(|period| period.start(claim.at));
        for scope in &claim.scopes {
            let purses = self.accounts.get_mut(&scope.id).into_iter().flat_map(|account| &mut account.purses);
            for (purse, start) in purses.zip(starts).filter(|(purse, _)| purse.raised_at <= ended) {
                purse.spend.add(start, cost);
                purse.own.add(start, cost);
            }
        }
    }

    /// Takes a figure from the store or from Redis, if it is higher.
    pub fn learn(&mut self, scope: ScopeId, spend: [Spend; 2], now: Millis) {
        for (purse, spend) in self.accounts.entry(scope).or_default().purses.iter_mut().zip(spend) {
            if spend >= purse.spend {
                let raised_at = if spend.amount > purse.spend.since(spend.start) { now } else { purse.raised_at };
                *purse = Purse { spend, raised_at, own: Spend::default() };
            }
        }
    }

    pub fn spend(&self, scope: ScopeId) -> [Spend; 2] {
        self.accounts.get(&scope).map(|account| account.purses.each_ref().map(|purse| purse.spend)).unwrap_or_default()
    }

    /// Requests that hold a reservation.
    pub fn open(&self) -> usize {
        self.open
    }

    pub fn forget(&mut self, scope: ScopeId) {
        self.accounts.remove(&scope);
    }

    pub fn retain(&mut self, exists: impl Fn(ScopeId) -> bool) {
        self.accounts.retain(|id, _| exists(*id));
    }
}

impl Account {
    fn over_budget(&self, scope: &Scope, claim: &Claim, others: u64) -> Option<(Bound, i64)> {
        let over = |(period, purse): (Period, &Purse)| {
            let budget = scope.limits.budget(period).filter(|_| claim.cost.0 > 0)?;
            let start = period.start(claim.at);
            let room = i128::from(budget.0) - i128::from(purse.spend.since(start).0) - i128::from(claim.cost.0);
            let unseen = i128::from(others) * (i128::from(purse.own.since(start).0) + i128::from(self.reserved));
            match room {
                ..0 => Some(Bound::Spent(period)),
                _ => (i128::from(self.reserved) + unseen > room).then_some(Bound::Reserved(period)),
            }
        };
        // The month comes first, since its wait is the longer.
        let bounds = Period::BOTH.into_iter().zip(&self.purses).rev().filter_map(over);
        bounds.min_by_key(|bound| !matches!(bound, Bound::Spent(_))).map(|bound| (bound, 0))
    }

    fn over_rate(&self, scope: &Scope, claim: &Claim, others: u64) -> Option<(Bound, i64)> {
        let room = |limit: Option<u64>, wanted: u64| limit.map(|limit| limit.saturating_sub(wanted) / (others + 1));
        let in_window = |bound, kind: usize, room: Option<u64>| {
            let room = room.filter(|room| self.window.totals[kind] > *room)?;
            Some((bound, self.window.wait_for(kind, room, claim.at / 1000)))
        };
        let excesses = [
            in_window(Bound::Requests, REQUESTS, room(scope.limits.rpm, 1)),
            in_window(Bound::Tokens, TOKENS, room(scope.limits.tpm, claim.tokens)),
            room(scope.limits.concurrency, 1).filter(|room| self.open > *room).map(|_| (Bound::Concurrency, 0)),
        ];
        excesses.into_iter().flatten().min_by_key(|(_, wait)| -wait)
    }
}
