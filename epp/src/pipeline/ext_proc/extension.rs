//! The headers and metadata of the Gateway API Inference Extension, which third-party gateways use.

use std::net::{IpAddr, SocketAddr};

use envoy_types::pb::{
    envoy::config::core::v3::Metadata,
    envoy::service::ext_proc::v3::{ProcessingRequest, ProcessingResponse},
    google::protobuf::value::Kind,
};
use llmgw_epp_core::Error;
use llmgw_proto::envoy::METADATA_NAMESPACE;

use super::wire::{self, HeaderEdits};

const DESTINATION: &str = "x-gateway-destination-endpoint";
const SERVED: &str = "x-gateway-destination-endpoint-served";
const SUBSET: &str = "x-gateway-destination-endpoint-subset";
/// The prefix of Envoy AI Gateway's own headers, which it reads again after the picker has run.
const GATEWAYS_OWN: &str = "x-ai-eg-";
const SUBSET_NAMESPACE: &str = "envoy.lb.subset_hint";

/// Builds the reply that names the chosen endpoints, both in a header and in metadata, because gateways differ in which
/// they read. The route cache is not cleared, because the headers that matched the route may have been removed.
pub(super) fn request_headers(
    mut edits: HeaderEdits,
    endpoints: impl Iterator<Item = SocketAddr>,
) -> ProcessingResponse {
    let list = Vec::from_iter(endpoints.map(|address| address.to_string())).join(",");
    edits.0.remove_headers.retain(|name| !name.starts_with(GATEWAYS_OWN));
    edits.set(DESTINATION, list.clone());
    wire::request_headers_with(edits, [(DESTINATION, list)].into_iter())
}

/// Parses the subset hint, a list or a comma-separated string. Invalid entries are skipped, which can only narrow the
/// subset.
pub(super) fn subset(message: &ProcessingRequest) -> Option<Vec<(IpAddr, Option<u16>)>> {
    let texts = match metadata(message.metadata_context.as_ref(), SUBSET_NAMESPACE, SUBSET)? {
        Kind::ListValue(list) => list.values.iter().filter_map(|item| text(item.kind.as_ref()?)).collect(),
        other => Vec::from_iter(text(other)),
    };
    let read = |item: &str| {
        let socket = item.parse::<SocketAddr>().map(|socket| (socket.ip(), Some(socket.port())));
        socket.or_else(|_| item.parse().map(|address| (address, None))).ok()
    };
    Some(texts.into_iter().flat_map(|text| text.split(',')).map(str::trim).filter_map(read).collect())
}

pub(super) fn served(context: Option<&Metadata>) -> Option<SocketAddr> {
    text(metadata(context, METADATA_NAMESPACE, SERVED)?)?.parse().ok()
}

/// Whether the error is load shedding. The protocol uses 429 for that, and 503 only for a pool without endpoints.
pub(super) fn is_shed(error: &Error) -> bool {
    matches!(error, Error::QueueFull | Error::Displaced | Error::Overloaded | Error::QueueTimeout(_))
}

fn metadata<'a>(context: Option<&'a Metadata>, namespace: &str, key: &str) -> Option<&'a Kind> {
    context?.filter_metadata.get(namespace)?.fields.get(key)?.kind.as_ref()
}

fn text(kind: &Kind) -> Option<&str> {
    if let Kind::StringValue(text) = kind { Some(text) } else { None }
}
