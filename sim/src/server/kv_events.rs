//! Publishes changes to the prefix cache over ZeroMQ, in vLLM's format.

use std::{io, net::SocketAddr, time::SystemTime};

use serde::Serialize;
use zeromq::{Endpoint, PubSocket, Socket, SocketSend, ZmqMessage};

/// vLLM's default.
const TOPIC: &str = "";
const MEDIUM: &str = "GPU";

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
        lora_name: Option<&'static str>,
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
    pub(super) fn stored(hash: u64, parent: Option<u64>, tokens: &[u32]) -> Self {
        Self::BlockStored {
            block_hashes: [hash],
            parent_block_hash: parent,
            token_ids: tokens.to_vec(),
            block_size: tokens.len(),
            lora_id: None,
            medium: MEDIUM,
            lora_name: None,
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
    sequence: u64,
}

impl Publisher {
    pub(super) async fn bind(address: SocketAddr) -> io::Result<Self> {
        let mut socket = PubSocket::new();
        let endpoint = socket.bind(&format!("tcp://{address}")).await.map_err(io::Error::other)?;
        Ok(Self { socket, endpoint, sequence: 0 })
    }

    /// A subscriber that falls behind misses batches, and can tell by their numbers.
    pub(super) async fn publish(&mut self, events: Vec<KvEvent>) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let Ok(payload) = rmp_serde::to_vec_named(&(time, events, 0)) else { return };
        let mut message = ZmqMessage::from(TOPIC);
        message.push_back(self.sequence.to_be_bytes().to_vec().into());
        message.push_back(payload.into());
        self.sequence += 1;
        let _ = self.socket.send(message).await;
    }
}
