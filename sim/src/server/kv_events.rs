//! Publishes changes to the prefix cache over ZeroMQ, in vLLM's format.

use std::{collections::VecDeque, io, net::SocketAddr, sync::Arc, time::SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use zeromq::{Endpoint, PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

/// These are vLLM's defaults.
const REPLAY_BUFFER_BATCHES: usize = 10_000;
const TOPIC: &str = "";
const MEDIUM: &str = "GPU";

/// Requests share blocks only if they agree on these.
#[derive(Debug, Clone, Default)]
pub(super) struct CacheSpace {
    pub(super) adapter: Option<String>,
    pub(super) salt: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
pub(super) enum KvEvent {
    BlockStored {
        block_hashes: [u64; 1],
        parent_block_hash: Option<u64>,
        token_ids: Vec<u32>,
        block_size: usize,
        lora_id: Option<u32>,
        medium: &'static str,
        lora_name: Option<String>,
        extra_keys: [Vec<String>; 1],
        group_idx: u32,
        kv_cache_spec_kind: &'static str,
    },
    BlockRemoved {
        block_hashes: [u64; 1],
        medium: &'static str,
        group_idx: u32,
    },
}

impl KvEvent {
    pub(super) fn stored(hash: u64, parent: Option<u64>, tokens: &[u32], space: &CacheSpace) -> Self {
        let salt = space.salt.iter().filter(|_| parent.is_none());
        Self::BlockStored {
            block_hashes: [hash],
            parent_block_hash: parent,
            token_ids: tokens.to_vec(),
            block_size: tokens.len(),
            lora_id: None,
            medium: MEDIUM,
            lora_name: space.adapter.clone(),
            extra_keys: [space.adapter.iter().chain(salt).cloned().collect()],
            group_idx: 0,
            kv_cache_spec_kind: "full_attention",
        }
    }

    pub(super) fn removed(hash: u64) -> Self {
        Self::BlockRemoved { block_hashes: [hash], medium: MEDIUM, group_idx: 0 }
    }
}

pub(super) struct Publisher {
    socket: PubSocket,
    pub(super) endpoint: Endpoint,
    pub(super) replay_endpoint: Endpoint,
    sequence: u64,
    replay_buffer: ReplayBuffer,
}

/// Sends past batches to subscribers that missed them.
pub(super) struct Replayer {
    socket: RouterSocket,
    replay_buffer: ReplayBuffer,
}

/// The latest batches, with their numbers.
type ReplayBuffer = Arc<Mutex<VecDeque<(u64, Bytes)>>>;

impl Publisher {
    /// The replay socket takes the next port. With port 0, the system chooses both ports.
    pub(super) async fn bind(address: SocketAddr) -> io::Result<(Self, Replayer)> {
        let mut socket = PubSocket::new();
        let mut replay = RouterSocket::new();
        let replay_buffer = ReplayBuffer::default();
        let endpoint = socket.bind(&format!("tcp://{address}")).await.map_err(io::Error::other)?;
        let replay_port = if address.port() == 0 { 0 } else { address.port().saturating_add(1) };
        let next = SocketAddr::new(address.ip(), replay_port);
        let replay_endpoint = replay.bind(&format!("tcp://{next}")).await.map_err(io::Error::other)?;
        let publisher = Self { socket, endpoint, replay_endpoint, sequence: 0, replay_buffer: replay_buffer.clone() };
        Ok((publisher, Replayer { socket: replay, replay_buffer }))
    }

    /// A subscriber that falls behind misses batches, and can tell by their numbers.
    pub(super) async fn publish(&mut self, events: Vec<KvEvent>) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let Ok(payload) = rmp_serde::to_vec_named(&(time, events, 0)) else { return };
        let batch = (self.sequence, Bytes::from(payload));
        self.sequence += 1;
        {
            let mut replay_buffer = self.replay_buffer.lock();
            replay_buffer.push_back(batch.clone());
            let excess = replay_buffer.len().saturating_sub(REPLAY_BUFFER_BATCHES);
            replay_buffer.drain(..excess);
        }
        let _ = self.socket.send(message_of(batch)).await;
    }
}

impl Replayer {
    pub(super) async fn run(mut self) {
        while let Ok(request) = self.socket.recv().await {
            let first = request.get(2).and_then(|bytes| bytes[..].try_into().ok()).map(u64::from_be_bytes);
            let (Some(caller), Some(first)) = (request.get(0), first) else { continue };
            let wanted: Vec<_> =
                self.replay_buffer.lock().iter().filter(|(number, _)| *number >= first).cloned().collect();
            for batch in wanted.into_iter().chain([(u64::MAX, Bytes::new())]) {
                let mut message = message_of(batch);
                message.push_front(Bytes::new());
                message.push_front(caller.clone());
                let _ = self.socket.send(message).await;
            }
        }
    }
}

fn message_of((number, payload): (u64, Bytes)) -> ZmqMessage {
    let mut message = ZmqMessage::from(TOPIC);
    message.push_back(number.to_be_bytes().to_vec().into());
    message.push_back(payload);
    message
}
