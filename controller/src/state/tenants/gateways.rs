//! Waits for gateways to confirm that access has been withdrawn.

use std::{sync::Arc, time::Duration};

use llmgw_controller_core::tenancy::{GatewayState, GatewayView, Gateways};
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use super::now;

/// How long a disconnected gateway has to reconnect, as after a restart of the controller.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a connected gateway has to save its keys.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a new gateway waits for the list of gateways to be saved. A slow store must not leave it without keys.
const SAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// Tracks which gateways are connected, and which revision each has confirmed.
#[derive(Clone, Default)]
pub(crate) struct GatewayTracker {
    gateways: watch::Sender<Gateways>,
    /// Counts the finished attempts to save `gateways` to the store.
    saves: watch::Sender<u64>,
    save_due: Arc<Notify>,
}

/// Marks a gateway as connected until this is dropped.
pub(crate) struct Connection {
    tracker: GatewayTracker,
    name: String,
}

impl GatewayTracker {
    /// Registers a gateway that is about to get keys, and waits until that has been saved.
    pub(crate) async fn connect(&self, name: String) -> Connection {
        self.change(|gateways| gateways.connect(&name));
        let connection = Connection { tracker: self.clone(), name };
        let mut saves = self.saves.subscribe();
        // Wait for two save attempts, since the one in progress may have begun before this change.
        let enough = *saves.borrow() + 2;
        let saved = async {
            while *saves.borrow_and_update() < enough {
                self.save_due.notify_one();
                let _ = saves.changed().await;
            }
        };
        let _ = timeout(SAVE_TIMEOUT, saved).await;
        connection
    }

    /// The saving task calls this after each attempt. Returns when the next one is due.
    pub(super) async fn await_next_save(&self, interval: Duration) {
        self.saves.send_modify(|saves| *saves += 1);
        let _ = timeout(interval, self.save_due.notified()).await;
    }

    pub(crate) fn change<T: Default>(&self, change: impl FnOnce(&mut Gateways) -> T) -> T {
        let mut result = T::default();
        self.gateways.send_modify(|gateways| result = change(gateways));
        result
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(&*self.gateways.borrow()).unwrap_or_default()
    }

    pub(crate) fn views(&self, revision: i64) -> Vec<GatewayView> {
        self.gateways.borrow().views(revision, now())
    }

    pub(crate) fn disconnected(&self) -> Vec<String> {
        self.views(0).into_iter().filter(|view| view.state != GatewayState::Connected).map(|view| view.name).collect()
    }

    pub(crate) fn away(&self) -> Vec<String> {
        self.views(0).into_iter().filter(|view| view.state == GatewayState::Away).map(|view| view.name).collect()
    }

    /// Waits a few seconds for the gateways to confirm `revision`, and returns the gateways that have not.
    pub(crate) async fn unconfirmed(&self, revision: i64) -> Vec<GatewayView> {
        let lagging = |gateways: &Gateways| {
            Vec::from_iter(gateways.views(revision, now()).into_iter().filter(|view| !view.has_confirmed))
        };
        let mut changes = self.gateways.subscribe();
        let none_but_stopped =
            |gateways: &Gateways| lagging(gateways).iter().all(|view| view.state == GatewayState::Stopped);
        let none_connected =
            |gateways: &Gateways| lagging(gateways).iter().all(|view| view.state != GatewayState::Connected);
        let _ = timeout(RECONNECT_TIMEOUT, changes.wait_for(none_but_stopped)).await;
        let _ = timeout(CONFIRM_TIMEOUT, changes.wait_for(none_connected)).await;
        lagging(&self.gateways.borrow())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.tracker.change(|gateways| gateways.disconnect(&self.name));
    }
}
