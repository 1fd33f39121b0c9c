//! The web console. It has a port of its own, so that publishing it shows nothing else.

mod blocks;
mod chart;
mod guard;
mod page;
mod pages;
mod routes;
mod words;

use std::sync::Arc;

use llmgw_controller_core::throttle::Throttle;
use llmgw_proto::transport::Connection;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tracing::debug;

use self::pages::chat::PlaygroundKeys;
use crate::hub::Hub;

const MAX_CONNECTIONS: usize = 2048;

pub(crate) struct Console {
    throttle: Mutex<Throttle>,
    playground: PlaygroundKeys,
    connections: Semaphore,
}

impl Console {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            throttle: Mutex::new(Throttle::new(seed)),
            playground: PlaygroundKeys::default(),
            connections: Semaphore::new(MAX_CONNECTIONS),
        }
    }
}

pub(crate) async fn serve(connection: Connection, hub: Arc<Hub>) {
    let Ok(_room) = hub.console.connections.try_acquire() else { return };
    if let Err(error) = connection.serve_web(hub.settings.tls.as_ref(), routes::router(&hub).into()).await {
        debug!(%error, "console caller refused");
    }
}
