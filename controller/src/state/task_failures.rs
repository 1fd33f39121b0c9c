//! The current failures of the background tasks for teams and identities, for the log and for `ctl doctor`.

use std::collections::BTreeMap;

use llmgw_controller_core::checkup::TaskFailureKind;
use parking_lot::Mutex;
use tracing::warn;

/// The reason for each current failure, by kind and subject.
#[derive(Default)]
pub(crate) struct TaskFailures(Mutex<BTreeMap<TaskFailureKind, BTreeMap<String, String>>>);

impl TaskFailures {
    /// Records a failure, or clears it if `reason` is `None`. A reason is logged when it is new.
    pub(crate) fn set(&self, kind: TaskFailureKind, subject: &str, reason: Option<String>) {
        let mut all = self.0.lock();
        let of_kind = all.entry(kind).or_default();
        let Some(reason) = reason else {
            of_kind.remove(subject);
            return;
        };
        if of_kind.get(subject) != Some(&reason) {
            warn!(?kind, subject, reason, "trouble; `llmgw ctl doctor` says what to do");
            of_kind.insert(subject.into(), reason);
        }
    }

    /// Replaces all failures of this kind.
    pub(crate) fn set_all(&self, kind: TaskFailureKind, reasons: BTreeMap<String, String>) {
        self.0.lock().entry(kind).or_default().retain(|subject, _| reasons.contains_key(subject));
        for (subject, reason) in reasons {
            self.set(kind, &subject, Some(reason));
        }
    }

    pub(crate) fn list(&self) -> Vec<(TaskFailureKind, String)> {
        let mut list = Vec::new();
        for (kind, of_kind) in self.0.lock().iter() {
            list.extend(of_kind.iter().map(|(subject, reason)| (*kind, format!("{subject} ({reason})"))));
        }
        list
    }
}
