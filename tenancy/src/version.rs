//! The version by which gateways and the controller detect a store that was lost or rolled back.

use crate::Millis;

/// Identifies a store and its revision. It is read from the audit log, which is never pruned and which backups keep.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StoreVersion {
    /// The time of the store's first change. It is 0 for a store that has had none.
    pub store_id: Millis,
    pub revision: i64,
    /// The time of the change that made this revision.
    pub changed_at: Millis,
}

impl StoreVersion {
    /// The state after one more change.
    pub fn next(self, now: Millis) -> Self {
        Self {
            store_id: if self.is_blank() { now } else { self.store_id },
            revision: self.revision + 1,
            changed_at: now,
        }
    }

    /// The same for a store that has been replaced. Its revision passes any that a gateway may have from the old one.
    pub fn next_after_replacement(self, now: Millis) -> Self {
        Self { revision: now.max(self.revision + 1), ..self.next(now) }
    }

    pub fn is_blank(self) -> bool {
        self.store_id == 0
    }
}
