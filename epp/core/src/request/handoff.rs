//! Disaggregated serving, in which one engine runs the prefill and another one decodes.
//!
//! vLLM's protocol is sequential: the prefill's response says where the decode engine finds the KV cache.
//! SGLang's is concurrent: both engines get the request at once, with a room number that pairs them.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use xxhash_rust::xxh3::xxh3_64;

use super::{Request, Rewrite, UsageReports, body::FieldRole};
use crate::dispatch::ReplicaSpec;

const FOR_PREFILL: &str =
    r#","stream":false,"max_tokens":1,"kv_transfer_params":{"do_remote_decode":true,"do_remote_prefill":false}"#;
const NOT_FOR_PREFILL: [&str; 5] = ["stream", "stream_options", "max_tokens", "max_completion_tokens", "min_tokens"];

/// The replica that runs a request's prefill, and what it passes on to the decode replica.
#[derive(Debug, Clone, PartialEq)]
pub struct Handoff {
    pub replica: Arc<ReplicaSpec>,
    /// The prefill engine's name for the model.
    pub model: Arc<str>,
    /// The JSON members to add to the decode engine's body, each preceded by a comma. With vLLM's sequential protocol,
    /// this is empty until the prefill engine has answered.
    pub fields: String,
    /// The cached tokens that the prefill engine reported. The decode engine's count is of no use, because vLLM reports
    /// every transferred token as cached.
    pub cached_tokens: Option<u64>,
}

impl Handoff {
    pub(crate) fn new(replica: Arc<ReplicaSpec>, model: Arc<str>, random: u64) -> Self {
        let mut handoff = Self { replica, model, fields: String::new(), cached_tokens: None };
        if handoff.is_concurrent() {
            let ip = handoff.replica.address.ip();
            let port = handoff.replica.bootstrap_port;
            let room = random >> 1;
            let host = if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() };
            handoff.fields = format!(r#","bootstrap_host":"{host}","bootstrap_port":{port},"bootstrap_room":{room}"#);
        }
        handoff
    }

    pub fn is_concurrent(&self) -> bool {
        self.replica.needs_concurrent_partner()
    }

    /// Builds the body for the prefill engine. `rewrite` holds the changes for the decode engine.
    pub fn prefill_body(&self, mut request: Request, rewrite: Rewrite<'_>) -> Vec<u8> {
        let mut rewrite = Rewrite { model: &self.model, ..rewrite };
        if !self.is_concurrent() {
            let dropped = NOT_FOR_PREFILL.map(|name| xxh3_64(name.as_bytes()));
            for field in &mut request.fields {
                if dropped.contains(&field.name_hash) {
                    field.role = FieldRole::Steering;
                }
            }
            rewrite = Rewrite { usage: UsageReports::Unasked, output_cap: None, more: FOR_PREFILL, ..rewrite };
        }
        request.into_engine_body(rewrite).0
    }

    /// Parses a sequential prefill's response. Returns whether it holds KV transfer parameters.
    pub fn accept(&mut self, response: &[u8]) -> bool {
        #[derive(Deserialize)]
        struct PrefillResponse<'a> {
            #[serde(borrow)]
            kv_transfer_params: &'a RawValue,
            #[serde(default)]
            usage: Value,
        }
        let response = serde_json::from_slice::<PrefillResponse<'_>>(response).ok();
        let Some(response) = response.filter(|response| response.kv_transfer_params.get().starts_with('{')) else {
            return false;
        };
        self.fields = format!(r#","kv_transfer_params":{}"#, response.kv_transfer_params);
        self.cached_tokens = Some(response.usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0));
        true
    }
}
