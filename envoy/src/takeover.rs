//! The two filters through which the picker keeps a stream alive whose engine has sent only headers.

use llmgw_proto::envoy::takeover::{MARK_HEADER, PRIMER, WRITER};
use serde_json::{Value, json};

use crate::bootstrap::{extension, service_for};

/// They stand before the main ext_proc filter, so a response passes through them after it.
pub(crate) fn filters() -> [Value; 2] {
    let writes = json!({
        "request_header_mode": "SKIP",
        "response_header_mode": "SEND",
        "response_body_mode": "FULL_DUPLEX_STREAMED",
        "response_trailer_mode": "SEND",
    });
    let primes = json!({"request_header_mode": "SKIP", "response_header_mode": "SEND"});
    [for_marked_responses(WRITER, writes), for_marked_responses(PRIMER, primes)]
}

/// The composite filter creates the ext_proc filter only for a response that has the mark.
fn for_marked_responses(name: &str, processing_mode: Value) -> Value {
    let ext_proc = json!({"name": name, "typed_config": {
        "@type": extension("filters.http.ext_proc.v3.ExternalProcessor"),
        "grpc_service": service_for(name),
        "message_timeout": "10s",
        "processing_mode": processing_mode,
    }});
    let create = json!({"action": {"name": name, "typed_config": {
        "@type": extension("filters.http.composite.v3.ExecuteFilterAction"),
        "typed_config": ext_proc,
    }}});
    let mark = json!({"name": MARK_HEADER, "typed_config": {
        "@type": "type.googleapis.com/envoy.type.matcher.v3.HttpResponseHeaderMatchInput",
        "header_name": MARK_HEADER,
    }});
    json!({"name": name, "typed_config": {
        "@type": extension("common.matching.v3.ExtensionWithMatcher"),
        "extension_config": {"name": "composite", "typed_config": {"@type": extension("filters.http.composite.v3.Composite")}},
        "xds_matcher": {"matcher_tree": {"input": mark, "exact_match_map": {"map": {"1": create}}}},
    }})
}
