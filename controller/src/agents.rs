//! The gRPC service that agents dial.

use std::{pin::Pin, sync::Arc, time::Duration};

use llmgw_fleet::NodeReport;
use llmgw_proto::{
    tls::Role,
    v1::{
        self, AgentMessage, ControlMessage, agent_message::Kind as FromAgent, agents_server::Agents,
        control_message::Kind as ToAgent,
    },
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    auth::{Caller, refuse},
    hub::Hub,
};

const MISSED_HEARTBEATS: u32 = 3;
/// The most messages queued for one agent. If the queue fills, the stream is closed and the agent must reconnect.
const OUTBOX_MESSAGES: usize = 1024;
const FIRST_REPORT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Service {
    pub(crate) hub: Arc<Hub>,
    pub(crate) caller: Caller,
    pub(crate) stop: CancellationToken,
}

#[tonic::async_trait]
impl Agents for Service {
    type AttendStream = Pin<Box<dyn Stream<Item = Result<ControlMessage, Status>> + Send>>;

    async fn attend(&self, request: Request<Streaming<AgentMessage>>) -> Result<Response<Self::AttendStream>, Status> {
        let name = self.caller.authenticate(Role::Agent, request.metadata()).await?;
        let mut inbox = request.into_inner();
        let first = timeout(FIRST_REPORT_TIMEOUT, inbox.message()).await.unwrap_or(Ok(None))?;
        let Some(FromAgent::Report(report)) = first.and_then(|message| message.kind) else {
            return Err(Status::invalid_argument("a stream opens with a report"));
        };
        let report = NodeReport::try_from(report).map_err(|error| refuse(error.to_string()))?;
        let node = report.node.name.clone();
        if let Some(name) = name.filter(|name| *name != node) {
            let credential = self.caller.credential_kind();
            return Err(refuse(format!("the {credential} is for node `{name}`, and the agent claims to be `{node}`")));
        }

        let hub = self.hub.clone();
        let id = self.hub.new_id();
        let end = self.stop.child_token();
        let (outbox, outgoing) = mpsc::channel(OUTBOX_MESSAGES);
        let heartbeat_interval_ms = hub.settings.controller.heartbeat_interval.as_millis() as u64;
        let _ = outbox.try_send(ToAgent::Welcome(v1::Welcome { heartbeat_interval_ms }));
        hub.change(|fleet, now| {
            fleet.agent_connected(report, now).map_err(|refusal| refuse(refusal.to_string()))?;
            hub.agent_streams.lock().open(&node, id, outbox, end.clone());
            Ok::<_, Status>(())
        })?;
        let epoch = hub.epoch;
        let stop = self.stop.clone();
        tokio::spawn(async move {
            end.run_until_cancelled(listen(&hub, &node, id, inbox)).await;
            // When the controller itself is shutting down, its agents must not be marked as unreachable.
            if stop.is_cancelled() {
                return;
            }
            hub.change(|fleet, now| {
                if hub.agent_streams.lock().close(&node, id) {
                    fleet.agent_disconnected(&node, now);
                }
            });
        });
        Ok(Response::new(Box::pin(
            ReceiverStream::new(outgoing).map(move |kind| Ok(ControlMessage { epoch, kind: Some(kind) })),
        )))
    }
}

/// Returns when the agent disconnects, misses its heartbeats, or sends an invalid report.
async fn listen(hub: &Hub, node: &str, id: u64, mut inbox: Streaming<AgentMessage>) {
    let time_limit = hub.settings.controller.heartbeat_interval * MISSED_HEARTBEATS;
    while let Ok(Ok(Some(message))) = timeout(time_limit, inbox.message()).await {
        match message.kind {
            Some(FromAgent::Report(report)) => {
                let Some(report) = NodeReport::try_from(report).ok().filter(|report| report.node.name == node) else {
                    return;
                };
                hub.apply_report(|fleet, now| {
                    hub.agent_streams.lock().is_current(node, id) && fleet.agent_reported(report, now)
                });
            }
            Some(FromAgent::Logs(lines)) => hub.agent_streams.lock().deliver_logs(node, id, lines),
            Some(FromAgent::Heartbeat(_)) | None => {}
        }
    }
}
