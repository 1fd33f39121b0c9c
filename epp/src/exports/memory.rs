//! Limits the memory that captured prompts and responses take, for each team and in total.

use std::{collections::HashMap, sync::Arc};

use llmgw_tenancy::ScopeId;
use parking_lot::Mutex;
use tokio::sync::Notify;

const MAX_TOTAL_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(super) struct MemoryBudget {
    held: Mutex<Held>,
    emptied: Notify,
}

#[derive(Default)]
struct Held {
    by_team: HashMap<ScopeId, usize>,
    total: usize,
}

/// One request's part of the memory budget, released on drop.
pub(super) struct MemoryReservation {
    memory: Arc<MemoryBudget>,
    team: ScopeId,
    team_limit: usize,
    bytes: usize,
}

impl MemoryBudget {
    pub(super) async fn until_empty(&self) {
        loop {
            let emptied = self.emptied.notified();
            if self.held.lock().total == 0 {
                return;
            }
            emptied.await;
        }
    }
}

impl MemoryReservation {
    pub(super) fn new(memory: Arc<MemoryBudget>, team: ScopeId, team_limit: usize) -> Self {
        Self { memory, team, team_limit, bytes: 0 }
    }

    /// Reserves `bytes` more if they fit, and returns whether they did. A team may not grow to more than the memory
    /// that remains free, so it cannot starve other teams.
    pub(super) fn grow(&mut self, bytes: usize) -> bool {
        let mut held = self.memory.held.lock();
        let of_team = held.by_team.get(&self.team).copied().unwrap_or(0) + bytes;
        let left_free = MAX_TOTAL_BYTES.saturating_sub(held.total + bytes);
        let fits = of_team <= self.team_limit.min(left_free);
        if fits {
            held.by_team.insert(self.team, of_team);
            held.total += bytes;
            self.bytes += bytes;
        }
        fits
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        let mut held = self.memory.held.lock();
        held.total -= self.bytes;
        match held.by_team.get_mut(&self.team) {
            Some(of_team) if *of_team > self.bytes => *of_team -= self.bytes,
            _ => drop(held.by_team.remove(&self.team)),
        }
        if held.total == 0 {
            self.memory.emptied.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn teams_whose_destinations_hang_leave_room_for_another() {
        let memory = Arc::<MemoryBudget>::default();
        let mut reservations =
            Vec::from_iter((0..20).map(|team| MemoryReservation::new(memory.clone(), team, 32 << 20)));
        for _ in 0..40 {
            for reservation in &mut reservations {
                reservation.grow(1 << 20);
            }
        }
        assert!(reservations.iter().all(|reservation| (1 << 20..=32 << 20).contains(&reservation.bytes)));
        assert!(MemoryReservation::new(memory.clone(), 99, 32 << 20).grow(1 << 20));
        reservations.clear();
        let held = memory.held.lock();
        assert_eq!((held.total, held.by_team.len()), (0, 0));
    }
}
