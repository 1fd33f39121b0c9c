//! The conversations that occupy a replica's KV cache between their turns, and how fast other prompts push them out.

use std::{collections::BTreeMap, time::Duration};

use crate::Time;

#[derive(Debug, Default)]
pub(crate) struct WorkingSet {
    /// The idle contexts, keyed by the time until which each is expected back and by its conversation.
    idle: BTreeMap<(Time, u64), IdleContext>,
    tokens_by_band: Vec<u64>,
    /// The share of recent time that has gone to long prefills, as it was at `measured_at`.
    prefill_share: f64,
    measured_at: Time,
    /// The time constant with which `prefill_share` decays.
    horizon: Duration,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct IdleContext {
    pub(crate) tokens: u64,
    pub(crate) band: usize,
}

impl WorkingSet {
    /// Adds an idle conversation, and then drops entries until the working set fits into `capacity` tokens.
    pub(crate) fn add(&mut self, conversation: u64, until: Time, context: IdleContext, capacity: u64) {
        self.remove(conversation, until);
        self.tokens_by_band.resize(self.tokens_by_band.len().max(context.band + 1), 0);
        self.tokens_by_band[context.band] += context.tokens;
        self.idle.insert((until, conversation), context);
        while self.idle_tokens(usize::MAX) > capacity {
            self.remove_first();
        }
    }

    pub(crate) fn remove(&mut self, conversation: u64, until: Time) {
        if let Some(context) = self.idle.remove(&(until, conversation)) {
            self.tokens_by_band[context.band] -= context.tokens;
        }
    }

    pub(crate) fn tokens_of(&self, conversation: u64, until: Time) -> u64 {
        self.idle.get(&(until, conversation)).map_or(0, |context| context.tokens)
    }

    pub(crate) fn expire(&mut self, now: Time) {
        while self.idle.first_key_value().is_some_and(|((until, _), _)| *until <= now) {
            self.remove_first();
        }
    }

    fn remove_first(&mut self) {
        if let Some((_, context)) = self.idle.pop_first() {
            self.tokens_by_band[context.band] -= context.tokens;
        }
    }

    /// The idle tokens of this band and all higher bands.
    pub(crate) fn idle_tokens(&self, band: usize) -> u64 {
        self.tokens_by_band.iter().take(band.saturating_add(1)).sum()
    }

    pub(crate) fn note_long_prefill(&mut self, takes: Duration, horizon: Duration, now: Time) {
        self.prefill_share = self.prefill_share(now) + share_of(takes, horizon);
        self.measured_at = now;
        self.horizon = horizon;
    }

    pub(crate) fn retract_long_prefill(&mut self, takes: Duration) {
        self.prefill_share = (self.prefill_share - share_of(takes, self.horizon)).max(0.0);
    }

    pub(crate) fn prefill_share(&self, now: Time) -> f64 {
        if self.horizon.is_zero() {
            return self.prefill_share;
        }
        self.prefill_share * (-now.saturating_sub(self.measured_at).div_duration_f64(self.horizon)).exp()
    }
}

fn share_of(takes: Duration, horizon: Duration) -> f64 {
    if takes >= horizon { 1.0 } else { takes.div_duration_f64(horizon) }
}
