//! The open stream of each node's agent.

use std::collections::HashMap;

use llmgw_fleet::Command;
use llmgw_proto::v1::{LogLines, ReadLogs, control_message::Kind as ToAgent};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

const MAX_LOG_READS: usize = 16;

/// The agents' open streams, by node name.
#[derive(Default)]
pub(crate) struct AgentStreams(HashMap<String, AgentStream>);

struct AgentStream {
    id: u64,
    outbox: mpsc::Sender<ToAgent>,
    log_reads: HashMap<u64, oneshot::Sender<LogLines>>,
    end: CancellationToken,
}

impl AgentStreams {
    /// Registers a node's stream, and ends its earlier stream if there is one.
    pub(crate) fn open(&mut self, node: &str, id: u64, outbox: mpsc::Sender<ToAgent>, end: CancellationToken) {
        if let Some(replaced) = self.0.insert(node.into(), AgentStream { id, outbox, log_reads: HashMap::new(), end }) {
            replaced.end.cancel();
        }
    }

    pub(crate) fn is_current(&self, node: &str, id: u64) -> bool {
        self.0.get(node).is_some_and(|stream| stream.id == id)
    }

    /// Removes a node's stream. Returns false if a newer stream has replaced it.
    pub(crate) fn close(&mut self, node: &str, id: u64) -> bool {
        self.is_current(node, id) && self.0.remove(node).is_some()
    }

    pub(crate) fn command(&mut self, node: &str, command: Command) {
        let Some(stream) = self.0.get(node).filter(|stream| !stream.end.is_cancelled()) else { return };
        if stream.outbox.try_send(ToAgent::Command(command.into())).is_err() {
            stream.end.cancel();
        }
    }

    /// `None` if the agent is not connected, or has too many reads under way.
    pub(crate) fn read_logs(&mut self, node: &str, read: ReadLogs) -> Option<oneshot::Receiver<LogLines>> {
        let stream = self.0.get_mut(node)?;
        stream.log_reads.retain(|_, reader| !reader.is_closed());
        let permit = stream.outbox.try_reserve().ok().filter(|_| stream.log_reads.len() < MAX_LOG_READS)?;
        let (reply, answer) = oneshot::channel();
        stream.log_reads.insert(read.request, reply);
        permit.send(ToAgent::ReadLogs(read));
        Some(answer)
    }

    pub(crate) fn deliver_logs(&mut self, node: &str, id: u64, lines: LogLines) {
        let stream = self.0.get_mut(node).filter(|stream| stream.id == id);
        if let Some(reader) = stream.and_then(|stream| stream.log_reads.remove(&lines.request)) {
            let _ = reader.send(lines);
        }
    }
}
