//! Stand-ins for the agents of a fleet that is too large to run as processes.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use llmgw_fleet::NodeReport;
use llmgw_proto::{
    transport::Address,
    v1::{AgentMessage, ControlMessage, Heartbeat, agent_message::Kind, agents_client::AgentsClient},
};
use tonic::Streaming;

use crate::Site;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// Agents that each report their node once, and then only send heartbeats. They start no engines, and disconnect when
/// this is dropped.
pub struct IdleAgents {
    _streams: Vec<Streaming<ControlMessage>>,
}

impl IdleAgents {
    pub async fn connect(site: &Site, reports: impl IntoIterator<Item = NodeReport>) -> Self {
        let controller: Address = site.files.socket("controller").parse().unwrap();
        let mut client = AgentsClient::new(controller.connect(None).await.unwrap());
        let mut streams = Vec::new();
        for report in reports {
            let heartbeats = stream::repeat(()).then(async |()| {
                tokio::time::sleep(HEARTBEAT_INTERVAL).await;
                Kind::Heartbeat(Heartbeat {})
            });
            let messages = stream::iter([Kind::Report(report.into())]).chain(heartbeats);
            let response = client.attend(messages.map(|kind| AgentMessage { kind: Some(kind) })).await;
            streams.push(response.unwrap().into_inner());
        }
        Self { _streams: streams }
    }
}
