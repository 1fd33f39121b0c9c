//! The other pickers' load on a replica. It is known only while updates arrive from all of them.

use super::{InFlightLoad, Replica};
use crate::Time;

#[derive(Debug, Clone, Copy)]
pub(super) struct PeerLoad {
    /// The number of pickers, including this one.
    pickers: u32,
    pub(super) load: InFlightLoad,
    /// This picker's sequences at the last peer sync.
    ours: u32,
    /// The number of consecutive syncs at which no picker had a request on the replica.
    pub(super) idle_syncs: u32,
}

impl PeerLoad {
    /// How many sequences this picker may have, out of the `room` that the peers' load leaves. The free part is divided
    /// among all pickers, because peers may take their share before the next sync.
    pub(super) fn allowance(self, room: u32) -> u32 {
        room.min(self.ours + room.saturating_sub(self.ours).div_ceil(self.pickers))
    }
}

impl Replica {
    /// The load of this picker and its peers together.
    pub(crate) fn known_load(&self) -> InFlightLoad {
        self.peer_load.map_or(self.load, |peer_load| self.load.plus(peer_load.load))
    }

    /// Replaces the peers' load. `reported` holds the number of pickers and the other pickers' total load. Returns the
    /// prefill cost that peers have added.
    pub(crate) fn set_peer_load(
        &mut self,
        reported: Option<(u32, InFlightLoad)>,
        prefill_seconds: Option<f64>,
        now: Time,
    ) -> u64 {
        let before = self.known_load();
        let pending = self.pending_prefill(prefill_seconds, now);
        let had_peer_load = self.peer_load.is_some();
        let idle_before = self.peer_load.map_or(0, |peer_load| peer_load.idle_syncs);
        self.peer_load = reported.map(|(pickers, load)| {
            let idle_syncs = if self.load.plus(load).requests == 0 { idle_before.saturating_add(1) } else { 0 };
            PeerLoad { pickers, load, ours: self.load.sequences, idle_syncs }
        });
        let after = self.known_load();
        if had_peer_load != reported.is_some() {
            // The last scrape included the peers' load either way. What changes is whether that load counts as known.
            if let Some(snapshot) = &mut self.snapshot {
                snapshot.recount(before, after);
            }
        } else if after.requests < before.requests {
            self.slots.record_end();
        }
        self.prefill_changed(before, pending, now);
        after.prefill().saturating_sub(before.prefill())
    }
}
