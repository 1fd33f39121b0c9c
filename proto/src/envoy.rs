//! Names on which Envoy's configuration must agree with the picker and the console.

/// The dynamic metadata namespace that carries the picker's choice.
pub const METADATA_NAMESPACE: &str = "envoy.lb";
/// Attempt N goes to the address under key N.
pub const ENDPOINT_KEYS: [&str; 4] = ["ep0", "ep1", "ep2", "ep3"];
/// Stops Envoy at the end of the picker's list.
pub const MAX_RETRIES_HEADER: &str = "x-envoy-max-retries";
/// Marks a reply as the picker's, so that Envoy leaves its body alone.
pub const REPLY_DETAILS: &str = "llmgw";
/// Which attempt answered, counted from 1.
pub const ATTEMPT_ATTRIBUTE: &str = "upstream.request_attempt_count";
/// Tells an engine's answer from one that Envoy made up.
pub const DETAILS_ATTRIBUTE: &str = "response.code_details";
/// The value of [`DETAILS_ATTRIBUTE`] on an engine's answer.
pub const FROM_ENGINE: &str = "via_upstream";

/// Tells the console a browser's address.
pub const CLIENT_HEADER: &str = "x-llmgw-client";
/// Marks a request as the playground's, and proves that one of the console's pages made it.
pub const CSRF_HEADER: &str = "x-llmgw-csrf";
/// Of a form that is sent to the console.
pub const MAX_FORM_BYTES: usize = 16 << 10;

/// The path of ext_proc's one gRPC method.
pub const PROCESS: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";
