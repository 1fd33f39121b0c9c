//! The gRPC service with which `llmgw envoy` ends the requests that are still open at the end of Envoy's drain. Envoy
//! is still running then, so the clients get an error that says why.

use std::sync::Arc;

use llmgw_proto::v1::{EndRequestsRequest, EndRequestsResponse, drain_server::Drain};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tracing::warn;

use crate::{hub::Hub, pipeline::Mode};

pub(crate) struct DrainService(pub(crate) Arc<Hub>);

#[tonic::async_trait]
impl Drain for DrainService {
    async fn end_requests(&self, _: Request<EndRequestsRequest>) -> Result<Response<EndRequestsResponse>, Status> {
        let hub = &self.0;
        if hub.mode != Mode::OwnEnvoy || hub.insight.envoy_versions.lock().len() != 1 {
            return Err(Status::failed_precondition("this picker serves other gateways too"));
        }
        warn!(open_requests = hub.open_requests.len(), "ending the requests of an Envoy that stops");
        // Replace the cancellation token, so that the next Envoy's requests are not interrupted too.
        let of_open_requests = std::mem::replace(&mut *hub.interrupt.lock(), CancellationToken::new());
        of_open_requests.cancel();
        Ok(Response::new(EndRequestsResponse {}))
    }
}
