//! Handing a prompt's KV cache from one engine to another. Anything but the real engines' handshakes is refused.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{sync::oneshot, time::timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::request::{InferenceRequest, Rejection};
use llmgw_load::client::Client;

pub(super) const PULL_ROUTE: &str = "/sim/pull";
/// For how long a prefill holds a prompt, and either half waits for the other.
const LEASE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, clap::Args)]
pub(super) struct Pairing {
    /// Run only prefill or only decode
    #[arg(long)]
    role: Option<Role>,
    /// KV transfer protocol: sequential is vLLM's, and concurrent is SGLang's with the HTTP port as the bootstrap port
    #[arg(long, default_value = "sequential")]
    handshake: Handshake,
    /// Name of the fabric. KV cache is transferred only between engines on the same fabric
    #[arg(long, default_value = "", hide_default_value = true)]
    fabric: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Role {
    Prefill,
    Decode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Handshake {
    Sequential,
    Concurrent,
}

/// This engine's part in one request.
pub(super) enum TransferRole {
    Standalone,
    /// Prefill, with a response that says where to fetch the KV cache.
    SequentialPrefill(Claim),
    /// Prefill, with a response that waits until the KV cache has been fetched.
    ConcurrentPrefill(Claim),
    /// Decode, after fetching the KV cache from the prefill engine at this address.
    Decode(SocketAddr, Claim),
}

/// Identifies a KV transfer. The prefill and the decode engine must agree on every field.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    key: u64,
    prompt: u64,
    fabric: String,
}

/// The prefilled prompts that wait for a decode engine to fetch them.
#[derive(Default)]
pub(super) struct Leases(Mutex<HashMap<u64, Lease>>);

struct Lease {
    claim: Claim,
    since: Instant,
    fetched: oneshot::Sender<()>,
}

impl Pairing {
    pub(super) fn transfer_role(
        &self,
        request: &InferenceRequest,
        request_id: &str,
    ) -> Result<TransferRole, Rejection> {
        let fields = &request.handshake;
        let invalid = |why| Rejection::bad("handshake", why);
        let prompt = xxh3_64(format!("{:?} {:?}", request.prompts, request.space).as_bytes());
        let claim = |key| Claim { key, prompt, fabric: self.fabric.clone() };
        let peer = |host: &Value, port: &Value| format!("{}:{}", host.as_str()?, port.as_u64()?).parse().ok();
        let params = &fields["kv_transfer_params"];
        let room = &fields["bootstrap_room"];
        let key = xxh3_64(request_id.as_bytes());
        match (self.role, self.handshake) {
            (Some(role), Handshake::Concurrent) => {
                let prefill = peer(&fields["bootstrap_host"], &fields["bootstrap_port"]).filter(|_| params.is_null());
                let (prefill, room) =
                    prefill.zip(room.as_i64()).ok_or(invalid("A bootstrap host, port and room are required."))?;
                Ok(if role == Role::Prefill {
                    TransferRole::ConcurrentPrefill(claim(room as u64))
                } else {
                    TransferRole::Decode(prefill, claim(room as u64))
                })
            }
            _ if params.is_null() && room.is_null() => Ok(TransferRole::Standalone),
            (Some(Role::Prefill), _) if params["do_remote_decode"] == true && params["do_remote_prefill"] == false => {
                let is_valid = !request.stream && request.is_capped && request.output_tokens == 1;
                if !is_valid {
                    return Err(invalid("A prefill is one token, and is not streamed."));
                }
                Ok(TransferRole::SequentialPrefill(claim(key)))
            }
            (Some(Role::Decode), _)
                if params["do_remote_prefill"] == true && params["remote_block_ids"] == json!([key]) =>
            {
                let prefill = peer(&params["remote_host"], &params["remote_port"])
                    .ok_or(invalid("The prefill has no address."))?;
                Ok(TransferRole::Decode(prefill, claim(key)))
            }
            _ => Err(invalid("This engine has no part in such a transfer, or the request's id has changed.")),
        }
    }
}

impl Leases {
    /// Holds the prefilled prompt, and returns the response's `kv_transfer_params`.
    pub(super) fn offer(&self, claim: Claim, own: SocketAddr) -> Value {
        let key = claim.key;
        let host = if own.is_ipv6() { format!("[{}]", own.ip()) } else { own.ip().to_string() };
        self.hold(claim);
        json!({"do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [key], "remote_host": host, "remote_port": own.port()})
    }

    pub(super) async fn wait_for_decode(&self, claim: Claim) -> Result<(), Rejection> {
        match timeout(LEASE, self.hold(claim)).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(Rejection::bad("handshake", "No decode came.")),
        }
    }

    fn hold(&self, claim: Claim) -> oneshot::Receiver<()> {
        let mut held = self.0.lock();
        let (fetched, is_fetched) = oneshot::channel();
        held.retain(|_, lease| lease.since.elapsed() < LEASE);
        held.insert(claim.key, Lease { claim, since: Instant::now(), fetched });
        is_fetched
    }

    /// A concurrent decode may come before its prompt has been prefilled.
    pub(super) async fn take_for_decode(&self, claim: Claim, pairing: &Pairing) -> bool {
        let deadline = Instant::now() + if pairing.handshake == Handshake::Concurrent { LEASE } else { Duration::ZERO };
        loop {
            if let Some(Lease { claim: held, fetched, .. }) = self.0.lock().remove(&claim.key) {
                if held == claim {
                    let _ = fetched.send(());
                }
                return held == claim;
            } else if Instant::now() >= deadline {
                return false;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

pub(super) async fn fetch(prefill: SocketAddr, claim: &Claim) -> Result<(), Rejection> {
    let headers = [("content-type", "application/json")];
    match Client::new(prefill).post(PULL_ROUTE, &headers, json!(claim).to_string()).await {
        Ok(response) if response.status == 200 => Ok(()),
        Ok(_) => Err(Rejection::bad("handshake", "The prefill holds no such prompt for this fabric.")),
        // As a real one does, it goes on waiting for a prefill that has died.
        Err(_) => {
            tokio::time::sleep(LEASE).await;
            Err(Rejection {
                status: http::StatusCode::INTERNAL_SERVER_ERROR,
                param: None,
                message: "The transfer failed.".into(),
            })
        }
    }
}
