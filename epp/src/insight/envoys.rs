//! Envoy names its version when it offers to report load, and keeps that stream for as long as it lives.
//! No report is ever asked for, so this costs requests nothing.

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

pub(crate) struct Roll {
    pub(crate) hub: Arc<Hub>,
    pub(crate) stop: CancellationToken,
}

struct Present(Arc<Hub>, String);

impl Drop for Present {
    fn drop(&mut self) {
        let mut versions = self.0.insight.envoy_versions.lock();
        if let Some(place) = versions.iter().position(|version| *version == self.1) {
            versions.swap_remove(place);
        }
    }
}

#[tonic::async_trait]
impl LoadReportingService for Roll {
    type StreamLoadStatsStream = Pin<Box<dyn Stream<Item = Result<LoadStatsResponse, Status>> + Send>>;

    async fn stream_load_stats(
        &self,
        request: Request<Streaming<LoadStatsRequest>>,
    ) -> Result<Response<Self::StreamLoadStatsStream>, Status> {
        let (mut messages, hub) = (request.into_inner(), self.hub.clone());
        let stay = self.stop.clone().run_until_cancelled_owned(async move {
            let Ok(Some(first)) = messages.message().await else { return };
            let present = Present(hub, version_in(first).unwrap_or_else(|| "unknown".into()));
            present.0.insight.envoy_versions.lock().push(present.1.clone());
            while let Ok(Some(_)) = messages.message().await {}
        });
        Ok(Response::new(Box::pin(stream::once(stay).flat_map(|_| stream::empty()))))
    }
}

fn version_in(first: LoadStatsRequest) -> Option<String> {
    let UserAgentVersionType::UserAgentBuildVersion(build) = first.node?.user_agent_version_type? else { return None };
    let version = build.version?;
    Some(format!("{}.{}.{}", version.major_number, version.minor_number, version.patch))
}
