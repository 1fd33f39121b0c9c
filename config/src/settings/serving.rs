//! The `limits`, `timeouts`, `runtime` and `log` settings.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Check;
use crate::{
    ByteSize,
    units::{duration, optional_duration},
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    pub max_request_bytes: ByteSize,
    /// The total size of the request bodies that the picker may hold while they upload or wait.
    pub max_queued_bytes: ByteSize,
    /// The limit on Envoy's heap, which holds the bodies of in-flight requests and the output that slow clients have yet to read.
    pub max_envoy_bytes: ByteSize,
    pub max_header_bytes: ByteSize,
    pub max_concurrent_requests: u32,
    /// The most sequences that one request may generate: its number of prompts times its `n`.
    pub max_sequences: u32,
    /// The most inputs in an embeddings request, or documents in a rerank request.
    pub max_inputs: u32,
    /// The most log probabilities that a request may ask for at each token.
    pub max_logprobs: u32,
    /// Hosts from which an engine may fetch images, audio and files. `*.example.com` covers subdomains.
    pub allowed_media_hosts: Vec<String>,
    /// The output tokens that each sequence of a request is expected to use of a `tpm` limit, unless the request's own
    /// cap is lower.
    pub default_output_tokens: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_request_bytes: ByteSize::mib(32),
            max_queued_bytes: ByteSize::mib(1024),
            max_envoy_bytes: ByteSize::mib(4096),
            max_header_bytes: ByteSize::kib(60),
            max_concurrent_requests: 50_000,
            max_sequences: 32,
            max_inputs: 2048,
            max_logprobs: 20,
            allowed_media_hosts: Vec::new(),
            default_output_tokens: 1024,
        }
    }
}

impl Limits {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        check.within("limits.maxRequestBytes", self.max_request_bytes, ByteSize::kib(1)..=ByteSize::mib(1024));
        check.within("limits.maxEnvoyBytes", self.max_envoy_bytes, ByteSize::mib(128)..=ByteSize::mib(1 << 20));
        check.within("limits.maxHeaderBytes", self.max_header_bytes, ByteSize::kib(4)..=ByteSize::mib(1));
        check.within("limits.maxConcurrentRequests", self.max_concurrent_requests, 1..=1_000_000);
        check.within("limits.maxSequences", self.max_sequences, 1..=4096);
        check.within("limits.maxInputs", self.max_inputs, 1..=1_000_000);
        check.within("limits.maxLogprobs", self.max_logprobs, 0..=1_000_000);
        check.within("limits.defaultOutputTokens", self.default_output_tokens, 1..=1_000_000);
        if self.max_queued_bytes < self.max_request_bytes {
            let least = self.max_request_bytes;
            check.fail("limits.maxQueuedBytes", format!("must be at least limits.maxRequestBytes ({least})"));
        }
        for (index, host) in self.allowed_media_hosts.iter().enumerate() {
            let name = host.strip_prefix("*.").unwrap_or(host);
            if name.is_empty() || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b)) {
                let field = format!("limits.allowedMediaHosts[{index}]");
                check.fail(
                    &field,
                    "must be a host name without scheme or port, such as cdn.example.com or *.example.com",
                );
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Timeouts {
    /// The timeout for opening a connection to an engine.
    #[serde(deserialize_with = "duration")]
    pub connect: Duration,
    /// How long a client has to send its whole request.
    #[serde(deserialize_with = "duration")]
    pub upload: Duration,
    /// The longest time from leaving the queue to a stream's first token. If unset, a stream waits while its replica makes progress.
    #[serde(deserialize_with = "optional_duration")]
    pub first_token: Option<Duration>,
    /// The longest time between two events of a stream. If unset, a stream waits while its replica makes progress.
    #[serde(deserialize_with = "optional_duration")]
    pub idle: Option<Duration>,
    /// The longest time from leaving the queue to the end of the response, streamed or not.
    #[serde(deserialize_with = "duration")]
    pub total: Duration,
    /// How long open requests have to finish at shutdown.
    #[serde(deserialize_with = "duration")]
    pub drain: Duration,
    /// The time after which the engines close an idle connection.
    #[serde(deserialize_with = "duration")]
    pub engine_keep_alive: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Duration::from_secs(2),
            upload: Duration::from_secs(60),
            first_token: None,
            idle: None,
            total: Duration::from_secs(3600),
            drain: Duration::from_secs(120),
            engine_keep_alive: Duration::from_secs(5),
        }
    }
}

impl Timeouts {
    /// How long a stream waits for its first token. If `firstToken` is set, the stream then fails. Otherwise its
    /// replica's progress is checked.
    pub fn first_token_wait(&self) -> Duration {
        self.first_token.unwrap_or(Duration::from_secs(120))
    }

    /// Like [`Self::first_token_wait`], but between two events. It is also how long a client may leave a response
    /// unread.
    pub fn idle_wait(&self) -> Duration {
        self.idle.unwrap_or(Duration::from_secs(60))
    }

    /// How long we keep an idle connection to an engine: short enough that we always close it first.
    pub fn engine_idle(&self) -> Duration {
        self.engine_keep_alive.mul_f64(0.7)
    }

    pub(super) fn check(&self, check: &mut Check<'_>) {
        check.duration("timeouts.connect", self.connect);
        check.duration("timeouts.upload", self.upload);
        check.duration("timeouts.firstToken", self.first_token_wait());
        check.duration("timeouts.idle", self.idle_wait());
        check.duration("timeouts.total", self.total);
        check.duration("timeouts.drain", self.drain);
        check.duration("timeouts.engineKeepAlive", self.engine_keep_alive);
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Runtime {
    workers: Option<usize>,
}

impl Runtime {
    /// Threads that serve requests, in Envoy and in the picker: by default one for every two cores, up to 8.
    pub fn workers(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.workers.unwrap_or((cores / 2).clamp(1, 8))
    }

    pub(super) fn check(&self, check: &mut Check<'_>) {
        if let Some(workers) = self.workers {
            check.within("runtime.workers", workers, 1..=256);
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Log {
    pub level: LogLevel,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}
