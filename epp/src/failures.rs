//! Envoy's log of connections to engines that failed.
//!
//! ext_proc alone does not say why an attempt was retried, nor whether a stream that stops was cut by its client or by
//! its engine.

use std::{
    collections::{HashSet, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use envoy_types::pb::envoy::{
    config::core::v3::{address::Address, socket_address::PortSpecifier},
    data::accesslog::v3::HttpAccessLogEntry,
    service::accesslog::v3::{
        StreamAccessLogsMessage, StreamAccessLogsResponse, access_log_service_server::AccessLogService,
        stream_access_logs_message::LogEntries,
    },
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::hub::Hub;

const REMEMBERED: usize = 16_384;
/// Envoy flushes its log far more often than this.
const REPORT_DELAY: Duration = Duration::from_secs(1);

/// A request's id, and the engine that it was sent to.
type Attempt = (String, SocketAddr);

#[derive(Default)]
pub(crate) struct Failures {
    recent: Mutex<(HashSet<Attempt>, VecDeque<Attempt>)>,
    reported: Notify,
}

impl Failures {
    /// Waits briefly for the report, which may be just behind the end of the stream.
    pub(crate) async fn include(&self, attempt: &Attempt) -> bool {
        let found = async {
            loop {
                let reported = self.reported.notified();
                if self.recent.lock().0.contains(attempt) {
                    return;
                }
                reported.await;
            }
        };
        tokio::time::timeout(REPORT_DELAY, found).await.is_ok()
    }

    fn remember(&self, attempt: Attempt) {
        let (set, order) = &mut *self.recent.lock();
        set.insert(attempt.clone());
        order.push_back(attempt);
        if order.len() > REMEMBERED {
            order.pop_front().map(|oldest| set.remove(&oldest));
        }
    }
}

pub(crate) struct FailureLog {
    pub(crate) hub: Arc<Hub>,
    pub(crate) stop: CancellationToken,
}

#[tonic::async_trait]
impl AccessLogService for FailureLog {
    async fn stream_access_logs(
        &self,
        request: Request<Streaming<StreamAccessLogsMessage>>,
    ) -> Result<Response<StreamAccessLogsResponse>, Status> {
        let mut messages = request.into_inner();
        while let Some(Ok(Some(message))) = self.stop.run_until_cancelled(messages.message()).await {
            let Some(LogEntries::HttpLogs(logs)) = message.log_entries else { continue };
            for attempt in logs.log_entry.into_iter().filter_map(attempt_of) {
                self.hub.dispatch(|dispatcher, now| dispatcher.connection_failed(attempt.1, now));
                self.hub.failures.remember(attempt);
            }
            self.hub.failures.reported.notify_waiters();
        }
        Ok(Response::new(StreamAccessLogsResponse::default()))
    }
}

fn attempt_of(entry: HttpAccessLogEntry) -> Option<Attempt> {
    let Address::SocketAddress(socket) = entry.common_properties?.upstream_remote_address?.address? else {
        return None;
    };
    let PortSpecifier::PortValue(port) = socket.port_specifier? else { return None };
    Some((entry.request?.request_id, SocketAddr::new(socket.address.parse().ok()?, port.try_into().ok()?)))
}
