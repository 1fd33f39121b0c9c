//! Watches the controller for routes. The last routes stay in use while the controller is down.

use std::{convert::Infallible, path::PathBuf, sync::Arc};

use llmgw_proto::{
    MAX_SNAPSHOT_BYTES, Malformed, Reconnect, tls,
    transport::{Address, ConnectError, root_cause},
    v1::routes_client::RoutesClient,
};
use tokio::sync::watch;
use tonic::transport::Channel;
use tracing::{info, warn};

use crate::{
    hub::Hub,
    insight,
    report::reports,
    routes::{LatestRoutes, apply, keep_saved},
    saved::SnapshotFile,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum WatchError {
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("{}", root_cause(.0))]
    Call(#[from] tonic::Status),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the controller ended the watch")]
    Ended,
    #[error("its epoch is older than that of a controller before it")]
    Stale,
}

pub(crate) async fn follow(hub: Arc<Hub>, controller: Address, state_dir: Option<PathBuf>) {
    let saving = async {
        if let Some(directory) = state_dir {
            keep_saved(&hub, SnapshotFile::new(&directory, "routes")).await;
        }
    };
    tokio::join!(stay_connected(&hub, &controller, &hub.routes), apply(hub.clone()), saving);
}

async fn stay_connected(hub: &Arc<Hub>, controller: &Address, latest: &watch::Sender<LatestRoutes>) {
    let mut epoch = 0;
    let mut reconnect = Reconnect::default();
    loop {
        let Err(error) = receive(hub, controller, latest, &mut epoch).await;
        let was_current = latest.send_if_modified(|latest| std::mem::take(&mut latest.is_current));
        hub.mark_controller_unreachable();
        if reconnect.should_log(&error, was_current) {
            warn!(%controller, %error, "no controller; keeping the last routes and trying again");
        }
        reconnect.back_off().await;
    }
}

async fn receive(
    hub: &Arc<Hub>,
    controller: &Address,
    latest: &watch::Sender<LatestRoutes>,
    epoch: &mut u64,
) -> Result<Infallible, WatchError> {
    let channel = controller.connect(hub.settings.tls.as_ref()).await?;
    tokio::select! {
        biased;
        never = insight::keep_reporting(hub, channel.clone()) => match never {},
        ended = watch_routes(hub, controller, channel, latest, epoch) => ended,
    }
}

async fn watch_routes(
    hub: &Arc<Hub>,
    controller: &Address,
    channel: Channel,
    latest: &watch::Sender<LatestRoutes>,
    epoch: &mut u64,
) -> Result<Infallible, WatchError> {
    let mut client = RoutesClient::new(channel).max_decoding_message_size(MAX_SNAPSHOT_BYTES);
    let call = tls::call(reports(hub.clone()), hub.settings.tls.as_ref()).await.map_err(ConnectError::from)?;
    let mut snapshots = client.watch(call).await?.into_inner();
    while let Some(snapshot) = snapshots.message().await? {
        if snapshot.epoch < *epoch {
            return Err(WatchError::Stale);
        }
        *epoch = snapshot.epoch;
        let previous = latest.send_replace(LatestRoutes { snapshot: Some(Arc::new(snapshot)), is_current: true });
        if !previous.is_current {
            info!(%controller, "watching routes");
        }
    }
    Err(WatchError::Ended)
}
