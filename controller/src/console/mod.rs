//! The web console. It has its own port, so that exposing it does not expose the admin port.

mod blocks;
mod chart;
mod formatting;
mod guard;
mod once;
mod page;
mod pages;
mod routes;
mod snippets;

use std::sync::Arc;

use llmgw_proto::transport::Connection;
use tracing::debug;

use crate::hub::Hub;

pub(crate) async fn serve(connection: Connection, hub: Arc<Hub>) {
    let Ok(_room) = hub.console.connections.try_acquire() else { return };
    if let Err(error) = connection.serve_web(hub.settings.tls.as_ref(), routes::router(&hub).into()).await {
        debug!(%error, "console caller refused");
    }
}
