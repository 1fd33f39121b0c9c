//! Tracks the connected Envoys. Each Envoy sends its version on a load stats stream, which stays open while that Envoy
//! runs. The picker never asks for a load report, so the stream adds no work to requests.

use std::{pin::Pin, sync::Arc};

use envoy_types::pb::envoy::{
    config::core::v3::node::UserAgentVersionType,
    service::load_stats::v3::{
        LoadStatsRequest, LoadStatsResponse, load_reporting_service_server::LoadReportingService,
    },
};
use futures_util::{Stream, StreamExt, stream};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::hub::Hub;

pub(crate) struct LoadStatsService {
    pub(crate) hub: Arc<Hub>,
    pub(crate) stop: CancellationToken,
}

/// Removes an Envoy's version from the list when its stream ends.
struct ConnectedEnvoy {
    hub: Arc<Hub>,
    version: String,
}

impl Drop for ConnectedEnvoy {
    fn drop(&mut self) {
        let mut versions = self.hub.insight.envoy_versions.lock();
        if let Some(place) = versions.iter().position(|version| *version == self.version) {
            versions.swap_remove(place);
        }
    }
}

#[tonic::async_trait]
impl LoadReportingService for LoadStatsService {
    type StreamLoadStatsStream = Pin<Box<dyn Stream<Item = Result<LoadStatsResponse, Status>> + Send>>;

    async fn stream_load_stats(
        &self,
        request: Request<Streaming<LoadStatsRequest>>,
    ) -> Result<Response<Self::StreamLoadStatsStream>, Status> {
        let mut messages = request.into_inner();
        let hub = self.hub.clone();
        let connection = self.stop.clone().run_until_cancelled_owned(async move {
            let Ok(Some(first)) = messages.message().await else { return };
            let version = version_in(first).unwrap_or_else(|| "unknown".into());
            hub.insight.envoy_versions.lock().push(version.clone());
            let _connected = ConnectedEnvoy { hub, version };
            while let Ok(Some(_)) = messages.message().await {}
        });
        Ok(Response::new(Box::pin(stream::once(connection).flat_map(|_| stream::empty()))))
    }
}

fn version_in(first: LoadStatsRequest) -> Option<String> {
    let UserAgentVersionType::UserAgentBuildVersion(build) = first.node?.user_agent_version_type? else { return None };
    let version = build.version?;
    Some(format!("{}.{}.{}", version.major_number, version.minor_number, version.patch))
}
