//! Names on which Envoy's configuration must agree with the picker and the console.

/// The dynamic metadata namespace that carries the picker's choice.
pub const METADATA_NAMESPACE: &str = "envoy.lb";
/// Attempt N goes to the address under key N.
pub const ENDPOINT_KEYS: [&str; 4] = ["ep0", "ep1", "ep2", "ep3"];
/// The header that stops Envoy from retrying past the end of the picker's list.
pub const MAX_RETRIES_HEADER: &str = "x-envoy-max-retries";
/// Marks a reply as the picker's, so that Envoy leaves its body alone.
pub const REPLY_DETAILS: &str = "llmgw";
/// The attribute that says which attempt got the response, counted from 1.
pub const ATTEMPT_ATTRIBUTE: &str = "upstream.request_attempt_count";
/// The attribute that distinguishes an engine's response from one of Envoy's local replies.
pub const DETAILS_ATTRIBUTE: &str = "response.code_details";
/// The value of [`DETAILS_ATTRIBUTE`] on an engine's answer.
pub const FROM_ENGINE: &str = "via_upstream";

/// The access log of attempts whose connection to an engine failed, or that an engine turned away.
pub const FAILURES_LOG: &str = "failures";
/// The access log of requests whose clients left.
pub const DEPARTURES_LOG: &str = "departures";
/// The access log of long HTTP/2 answers that are still open, which shows how much of each has not been read.
pub const BACKLOGS_LOG: &str = "backlogs";
/// How often Envoy writes [`BACKLOGS_LOG`].
pub const BACKLOG_INTERVAL: std::time::Duration = std::time::Duration::from_secs(20);
/// Envoy stops reading from an engine when this much of an HTTP/2 stream waits for its client.
pub const STREAM_BUFFER_BYTES: u64 = 256 << 10;

/// The gRPC metadata by which an ext_proc filter tells the picker which one it is.
pub const FILTER_METADATA: &str = "x-llmgw-filter";
/// The filter that asks the picker before a third or a fourth attempt.
pub const RETRY_GUARD: &str = "retry-guard";

/// How the picker writes a response's body before the engine has sent a byte of it, which ext_proc alone does not allow.
///
/// The picker marks the response, and Envoy then adds two more ext_proc filters for it. The primer replaces the body with
/// one byte. That lets the writer, which follows it, take a body from the picker.
pub mod takeover {
    /// The response header that marks it, with the value `1`.
    pub const MARK_HEADER: &str = "x-llmgw-takeover";
    /// The response header that tells the writer whose body it is to write.
    pub const ID_HEADER: &str = "x-llmgw-takeover-id";
    /// The name of the main ext_proc filter, in an Envoy that also has the primer and the writer.
    pub const MAIN: &str = "main";
    pub const PRIMER: &str = "primer";
    pub const WRITER: &str = "writer";
}

/// TCP keepalive, on the connections of clients and to engines. It finds a peer that has vanished in 45 s.
pub mod tcp_keepalive {
    use std::time::Duration;

    pub const IDLE: Duration = Duration::from_secs(15);
    pub const INTERVAL: Duration = Duration::from_secs(10);
    pub const PROBES: u32 = 3;
}

/// The header that gives the console a browser's address.
pub const CLIENT_HEADER: &str = "x-llmgw-client";
/// Marks a request as the playground's, and proves that one of the console's pages made it.
pub const CSRF_HEADER: &str = "x-llmgw-csrf";
/// The largest form that may be sent to the console.
pub const MAX_FORM_BYTES: usize = 16 << 10;

/// The path of ext_proc's one gRPC method.
pub const PROCESS: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";
