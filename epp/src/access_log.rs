//! Receives Envoy's access logs, which report facts about a request that ext_proc does not.
//!
//! ext_proc does not say why an attempt was retried, or whether the client or the engine cut a stream. It also does not
//! say whether a stream is silent because its client has stopped reading.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use envoy_types::pb::envoy::{
    config::core::v3::{address::Address, socket_address::PortSpecifier},
    data::accesslog::v3::HttpAccessLogEntry,
    service::accesslog::v3::{
        StreamAccessLogsMessage, StreamAccessLogsResponse, access_log_service_server::AccessLogService,
        stream_access_logs_message::LogEntries,
    },
};
use llmgw_epp_core::{Time, dispatch::FailedAttempt};
use llmgw_proto::envoy::{BACKLOG_INTERVAL, BACKLOGS_LOG, DEPARTURES_LOG, STREAM_BUFFER_BYTES};
use parking_lot::Mutex;
use schnellru::{ByLength, LruMap};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::hub::Hub;

const MAX_TRACKED_REQUESTS: u32 = 16_384;
/// The time that an access log entry gets to arrive. Envoy flushes its logs far more often than this.
const REPORT_DELAY: Duration = Duration::from_secs(1);

/// What Envoy's access logs have reported about one request.
#[derive(Debug, Default)]
struct Reports {
    attempts: Vec<(SocketAddr, FailedAttempt)>,
    client_left: bool,
    /// When the client was last seen with a backlog of unread response bytes.
    backlog_seen_at: Option<Time>,
}

/// The access log entries of recent requests. A request can wait here for its own entries.
pub(crate) struct AccessLog {
    /// By request id.
    recent: Mutex<LruMap<String, Reports, ByLength, std::hash::RandomState>>,
    reported: Notify,
}

impl Default for AccessLog {
    fn default() -> Self {
        let recent = LruMap::with_hasher(ByLength::new(MAX_TRACKED_REQUESTS), Default::default());
        Self { recent: Mutex::new(recent), reported: Notify::new() }
    }
}

impl AccessLog {
    /// Returns whether the engine, and not the client, cut a response. Waits briefly for the log entry, which may
    /// arrive just after the stream ends.
    pub(crate) async fn engine_has_failed(&self, request_id: &str, engine: SocketAddr) -> bool {
        let has_cut = |(address, failure): &(_, _)| *address == engine && *failure != FailedAttempt::TurnedAway;
        let verdict = |reports: &Reports| {
            if reports.attempts.iter().any(has_cut) { Some(true) } else { reports.client_left.then_some(false) }
        };
        self.wait_for(request_id, verdict).await.unwrap_or(false)
    }

    /// Whether Envoy may make another attempt: at most one of the request's `earlier` attempts lost its connection to
    /// the engine. Waits briefly for their log entries, and returns false if too few arrive to tell.
    pub(crate) async fn allows_attempt(&self, request_id: &str, earlier: usize) -> bool {
        let verdict = |reports: &Reports| {
            let breaks =
                reports.attempts.iter().filter(|(_, failure)| *failure == FailedAttempt::ConnectionLost).count();
            let harmless = reports.attempts.len() - breaks;
            if harmless + 1 >= earlier {
                Some(true)
            } else if breaks > 1 {
                Some(false)
            } else {
                None
            }
        };
        self.wait_for(request_id, verdict).await.unwrap_or(false)
    }

    async fn wait_for<T>(&self, request_id: &str, verdict: impl Fn(&Reports) -> Option<T>) -> Option<T> {
        let reached = async {
            loop {
                let reported = self.reported.notified();
                if let Some(verdict) = self.recent.lock().peek(request_id).and_then(&verdict) {
                    return verdict;
                }
                reported.await;
            }
        };
        tokio::time::timeout(REPORT_DELAY, reached).await.ok()
    }

    /// Whether the latest report on an HTTP/2 stream shows that its client has stopped reading.
    pub(crate) fn has_client_backlog(&self, request_id: &str, now: Time) -> bool {
        let backlog_seen_at = self.recent.lock().peek(request_id).and_then(|reports| reports.backlog_seen_at);
        backlog_seen_at.is_some_and(|at| now <= at + BACKLOG_INTERVAL + REPORT_DELAY)
    }

    pub(crate) fn attempt_failed(&self, request_id: String, engine: SocketAddr, failure: FailedAttempt) {
        self.update(request_id, |reports| reports.attempts.push((engine, failure)));
    }

    pub(crate) fn client_left(&self, request_id: String) {
        self.update(request_id, |reports| reports.client_left = true);
    }

    pub(crate) fn record_client_backlog(&self, request_id: String, now: Time) {
        self.update(request_id, |reports| reports.backlog_seen_at = Some(now));
    }

    fn update(&self, request_id: String, change: impl FnOnce(&mut Reports)) {
        if let Some(reports) = self.recent.lock().get_or_insert(request_id, Reports::default) {
            change(reports);
        }
    }

    /// Wakes the requests that wait for a report.
    pub(crate) fn end_batch(&self) {
        self.reported.notify_waiters();
    }
}

pub(crate) struct AccessLogReceiver {
    pub(crate) hub: Arc<Hub>,
    pub(crate) stop: CancellationToken,
}

#[tonic::async_trait]
impl AccessLogService for AccessLogReceiver {
    async fn stream_access_logs(
        &self,
        request: Request<Streaming<StreamAccessLogsMessage>>,
    ) -> Result<Response<StreamAccessLogsResponse>, Status> {
        let mut messages = request.into_inner();
        // Only a stream's first message names its log.
        let mut log_name = String::new();
        while let Some(Ok(Some(message))) = self.stop.run_until_cancelled(messages.message()).await {
            if let Some(identifier) = message.identifier {
                log_name = identifier.log_name;
            }
            let Some(LogEntries::HttpLogs(logs)) = message.log_entries else { continue };
            for entry in logs.log_entry {
                self.take(&log_name, entry);
            }
            self.hub.access_log.end_batch();
        }
        Ok(Response::new(StreamAccessLogsResponse::default()))
    }
}

impl AccessLogReceiver {
    fn take(&self, log_name: &str, mut entry: HttpAccessLogEntry) {
        let Some(request_id) = entry.request.take().map(|request| request.request_id) else { return };
        let log = &self.hub.access_log;
        match log_name {
            DEPARTURES_LOG => log.client_left(request_id),
            BACKLOGS_LOG if unread_bytes(&entry) >= STREAM_BUFFER_BYTES / 4 => {
                log.record_client_backlog(request_id, self.hub.clock.now())
            }
            BACKLOGS_LOG => {}
            _ => {
                let failure = failure_of(&entry);
                let Some(engine) = engine_of(entry) else { return };
                self.hub.dispatch(|dispatcher, now| dispatcher.attempt_failed(engine, failure, now));
                log.attempt_failed(request_id, engine, failure);
            }
        }
    }
}

fn failure_of(entry: &HttpAccessLogEntry) -> FailedAttempt {
    let status = entry.response.as_ref().and_then(|response| response.response_code).map(|code| code.value);
    let flags = entry.common_properties.as_ref().and_then(|common| common.response_flags.as_ref());
    match status {
        Some(429 | 503) => FailedAttempt::TurnedAway,
        _ if flags.is_some_and(|flags| flags.upstream_connection_failure) => FailedAttempt::Unreachable,
        _ => FailedAttempt::ConnectionLost,
    }
}

/// The response bytes that the client has not read. Frame headers make this a slight underestimate.
fn unread_bytes(entry: &HttpAccessLogEntry) -> u64 {
    let written = entry.response.as_ref().map_or(0, |response| response.response_body_bytes);
    let sent = entry.common_properties.as_ref().map_or(0, |common| common.downstream_wire_bytes_sent);
    written.saturating_sub(sent)
}

fn engine_of(entry: HttpAccessLogEntry) -> Option<SocketAddr> {
    let Address::SocketAddress(socket) = entry.common_properties?.upstream_remote_address?.address? else {
        return None;
    };
    let PortSpecifier::PortValue(port) = socket.port_specifier? else { return None };
    Some(SocketAddr::new(socket.address.parse().ok()?, port.try_into().ok()?))
}
