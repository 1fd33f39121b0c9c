//! The gRPC service to which pickers send their statistics.

use std::{collections::BTreeMap, pin::Pin, sync::Arc};

use llmgw_proto::{
    tls::Role,
    v1::{PickerMessage, PickerQuery, PickerStats, insight_server::Insight, picker_message::Kind},
};
use tokio::{sync::mpsc, time::Instant};
use tokio_stream::Stream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    auth::Caller,
    hub::Hub,
    state::insight::{Picker, QuerySender},
};

/// The most queries that one picker may leave unanswered.
const MAX_PENDING_QUERIES: usize = 64;

pub(crate) struct Service {
    pub(crate) hub: Arc<Hub>,
    pub(crate) caller: Caller,
    pub(crate) stop: CancellationToken,
}

/// Keeps a picker in `Insight::pickers` for as long as its stream is open.
struct PickerConnection {
    hub: Arc<Hub>,
    id: u64,
    queries: QuerySender,
}

impl PickerConnection {
    fn apply_report(&self, mut stats: PickerStats) {
        super::stats::apply_report(&self.hub, self.id, &mut stats);
        let picker = Picker { stats: stats.into(), last_report_at: Instant::now(), queries: self.queries.clone() };
        self.hub.insight.pickers.lock().insert(self.id, picker);
    }
}

impl Drop for PickerConnection {
    fn drop(&mut self) {
        self.hub.insight.pickers.lock().remove(&self.id);
        self.hub.change(|fleet, _| fleet.observations_ended(self.id));
    }
}

#[tonic::async_trait]
impl Insight for Service {
    type AttendStream = Pin<Box<dyn Stream<Item = Result<PickerQuery, Status>> + Send>>;

    async fn attend(&self, request: Request<Streaming<PickerMessage>>) -> Result<Response<Self::AttendStream>, Status> {
        self.caller.authenticate(Role::Picker, request.metadata()).await?;
        let mut messages = request.into_inner();
        let stop = self.stop.clone();
        let (queries, mut outgoing) = mpsc::channel(MAX_PENDING_QUERIES);
        let connection = PickerConnection { hub: self.hub.clone(), id: self.hub.new_id(), queries };
        Ok(Response::new(Box::pin(async_stream::stream! {
            let mut pending = BTreeMap::new();
            loop {
                tokio::select! {
                    () = stop.cancelled() => break,
                    Some((query, reply_to)) = outgoing.recv() => {
                        pending.insert(query.id, reply_to);
                        if pending.len() > MAX_PENDING_QUERIES {
                            pending.pop_first();
                        }
                        yield Ok(query);
                    }
                    message = messages.message() => match message {
                        Ok(Some(PickerMessage { kind: Some(Kind::PickerStats(stats)) })) => connection.apply_report(stats),
                        Ok(Some(PickerMessage { kind: Some(Kind::Answer(answer)) })) => {
                            if let Some(reply_to) = pending.remove(&answer.id) {
                                let _ = reply_to.try_send(answer);
                            }
                        }
                        Ok(Some(PickerMessage { kind: None })) => {}
                        _ => break,
                    },
                }
            }
        })))
    }
}
