//! Subscribes to a replica's KV cache events, and requests a replay of any that it missed.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::StreamExt;
use llmgw_epp_core::{
    dispatch::{ReplicaId, ReplicaSpec},
    kv::{Batch, EventSource, EventSourceError, Malformed},
};
use tokio::time::{error::Elapsed, timeout};
use tracing::{info, warn};
use zeromq::{DealerSocket, Socket, SocketEvent, SocketRecv, SocketSend, SubSocket, ZmqError, ZmqMessage};

use crate::{engine_call::EngineCallError, hub::Hub};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLAYS: usize = 32;
const END_OF_REPLAY: u64 = u64::MAX;

#[derive(Debug, thiserror::Error)]
enum FeedError {
    #[error(transparent)]
    Call(#[from] EngineCallError),
    #[error(transparent)]
    EventSource(#[from] EventSourceError),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Socket(#[from] ZmqError),
    #[error("its socket does not answer")]
    Timeout(#[from] Elapsed),
    #[error("a message has no sequence number")]
    Unnumbered,
    #[error("a replay has skipped some")]
    Gap,
    #[error("the publisher has gone or restarted")]
    Gone,
}

/// The subscription to one replica's KV events.
struct Feed {
    hub: Arc<Hub>,
    id: ReplicaId,
    spec: Arc<ReplicaSpec>,
    /// The error that was logged last, unless events have come since.
    last_error: Option<String>,
}

pub(crate) async fn follow(hub: Arc<Hub>, id: ReplicaId, spec: Arc<ReplicaSpec>) {
    let Some(route) = EventSource::route(spec.engine) else { return };
    let mut feed = Feed { hub, id, spec, last_error: None };
    loop {
        let Err(error) = feed.listen(route).await;
        feed.hub.dispatch(|dispatcher, _| dispatcher.follow_kv_events(id, false));
        let error = error.to_string();
        let previous_error = feed.last_error.replace(error.clone());
        if previous_error.as_ref() != Some(&error) {
            warn!(replica = &*feed.spec.name, error, "no KV events; estimating what is cached");
        }
        tokio::time::sleep(feed.hub.settings.routing.scrape_interval).await;
    }
}

impl Feed {
    async fn listen(&mut self, route: &str) -> Result<Infallible, FeedError> {
        let (_, response) = self.hub.engines.fetch(&self.spec, route, None, TIMEOUT).await?;
        let source = EventSource::read(self.spec.engine, &response)?;
        let mut socket = SubSocket::new();
        let mut connections = socket.monitor();
        socket.subscribe("").await?;
        timeout(TIMEOUT, socket.connect(&self.endpoint(source.port))).await??;
        self.hub.dispatch(|dispatcher, _| dispatcher.follow_kv_events(self.id, true));
        self.replay(source, 0).await;
        let mut last_number = None;
        loop {
            // Treat a disconnect as an error. The socket would otherwise reconnect silently, possibly to a restarted
            // engine whose cache is empty.
            let message = tokio::select! {
                biased;
                event = connections.next() => match event {
                    None | Some(SocketEvent::Disconnected(_)) => return Err(FeedError::Gone),
                    Some(_) => continue,
                },
                message = timeout(self.hub.settings.routing.scrape_interval, socket.recv()) => message.ok(),
            };
            let next = self.hub.dispatch(|dispatcher, _| dispatcher.next_kv_batch(self.id)).ok_or(FeedError::Gone)?;
            let Some(message) = message.transpose()? else { continue };
            let (number, payload) = parse_message(&message)?;
            if last_number >= Some(number) {
                return Err(FeedError::Gone);
            }
            last_number = Some(number);
            if number > next {
                self.replay(source, next).await;
            }
            self.apply(number, payload)?;
        }
    }

    /// Replays the batches from `next` on. An engine drops part of a long replay that is read too slowly, so the
    /// request is repeated for as long as it makes progress.
    async fn replay(&mut self, source: EventSource, mut next: u64) {
        let Some(port) = source.replay_port else { return };
        for _ in 0..MAX_REPLAYS {
            let first = next;
            match self.request_replay(port, &mut next).await {
                Ok(()) => return,
                Err(FeedError::Gap | FeedError::Timeout(_)) if next > first => {}
                Err(error) => return warn!(replica = &*self.spec.name, %error, "KV events cannot be replayed"),
            }
        }
    }

    async fn request_replay(&mut self, port: u16, next: &mut u64) -> Result<(), FeedError> {
        let mut socket = DealerSocket::new();
        let mut request = ZmqMessage::from(Vec::new());
        let first = *next;
        request.push_back(first.to_be_bytes().to_vec().into());
        timeout(TIMEOUT, socket.connect(&self.endpoint(port))).await??;
        timeout(TIMEOUT, socket.send(request)).await??;
        loop {
            match parse_message(&timeout(TIMEOUT, socket.recv()).await??)? {
                (END_OF_REPLAY, _) => return Ok(()),
                // A gap before the first replayed batch only means that the engine has discarded older ones.
                (number, _) if number > *next && *next > first => return Err(FeedError::Gap),
                (number, payload) => {
                    self.apply(number, payload)?;
                    *next = number + 1;
                }
            }
            // Let other tasks run, because a replay may have thousands of batches.
            tokio::task::yield_now().await;
        }
    }

    fn apply(&mut self, number: u64, payload: &[u8]) -> Result<(), Malformed> {
        let batch = Batch::decode(payload)?;
        let replica = &*self.spec.name;
        if self.hub.dispatch(|dispatcher, _| dispatcher.kv_batch(self.id, number, batch)) {
            warn!(
                replica,
                "KV events were lost or are too many; estimating what is cached until the cache has turned over"
            );
        }
        if self.last_error.take().is_some() {
            info!(replica, "following KV events");
        }
        Ok(())
    }

    fn endpoint(&self, port: u16) -> String {
        format!("tcp://{}", SocketAddr::new(self.spec.address.ip(), port))
    }
}

/// Returns a message's sequence number and payload. Engine releases differ in the frames before these two.
fn parse_message(message: &ZmqMessage) -> Result<(u64, &[u8]), FeedError> {
    let frame = |from_end: usize| message.get(message.len().checked_sub(from_end)?);
    let number = frame(2).and_then(|bytes| bytes[..].try_into().ok()).map(u64::from_be_bytes);
    number.zip(frame(1).map(|payload| &payload[..])).ok_or(FeedError::Unnumbered)
}
