//! Builds and parses ext_proc messages.

use std::{collections::HashMap, net::SocketAddr};

use envoy_types::pb::{
    envoy::{
        config::core::v3::{HeaderMap, HeaderValue, HeaderValueOption, header_value_option::HeaderAppendAction},
        service::ext_proc::v3::{
            BodyMutation, BodyResponse, CommonResponse, HeaderMutation, HeadersResponse, HttpHeaders,
            ImmediateResponse, ProcessingResponse, StreamedBodyResponse, StreamedImmediateResponse, TrailersResponse,
            body_mutation::Mutation, common_response::ResponseStatus, processing_response::Response,
            streamed_immediate_response::Response as Relayed,
        },
        r#type::v3::HttpStatus,
    },
    google::protobuf::{Struct, Value, value::Kind},
};
use llmgw_proto::envoy::{
    ATTEMPT_ATTRIBUTE, DETAILS_ATTRIBUTE, ENDPOINT_KEYS, FROM_ENGINE, METADATA_NAMESPACE, REPLY_DETAILS,
};

/// The size of body pieces that the Gateway API's picker protocol prescribes.
const PIECE_BYTES: usize = 62_000;

#[derive(Default)]
pub(in crate::pipeline) struct HeaderEdits(pub(super) HeaderMutation);

impl HeaderEdits {
    pub(in crate::pipeline) fn removing(names: Vec<String>) -> Self {
        Self(HeaderMutation { remove_headers: names, set_headers: Vec::new() })
    }

    pub(in crate::pipeline) fn remove(&mut self, name: &str) {
        self.unset(name);
        self.0.remove_headers.push(name.to_owned());
    }

    pub(in crate::pipeline) fn set(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        self.0.set_headers.push(HeaderValueOption {
            header: Some(HeaderValue { key: name.to_owned(), raw_value: value.into(), ..HeaderValue::default() }),
            append_action: HeaderAppendAction::OverwriteIfExistsOrAdd.into(),
            ..HeaderValueOption::default()
        });
    }

    /// Like [`Self::set`], for a header that may have been set here already.
    pub(in crate::pipeline) fn replace(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        self.unset(name);
        self.set(name, value);
    }

    fn unset(&mut self, name: &str) {
        self.0.set_headers.retain(|option| option.header.as_ref().is_none_or(|header| header.key != name));
    }

    fn into_response(self) -> HeadersResponse {
        HeadersResponse {
            response: Some(CommonResponse { header_mutation: Some(self.0), ..CommonResponse::default() }),
        }
    }
}

pub(super) fn message(response: Response) -> ProcessingResponse {
    ProcessingResponse { response: Some(response), ..ProcessingResponse::default() }
}

pub(super) fn request_headers(edits: HeaderEdits, endpoints: impl Iterator<Item = SocketAddr>) -> ProcessingResponse {
    request_headers_with(edits, ENDPOINT_KEYS.into_iter().zip(endpoints.map(|address| address.to_string())))
}

pub(super) fn request_headers_with(
    edits: HeaderEdits,
    metadata: impl Iterator<Item = (&'static str, String)>,
) -> ProcessingResponse {
    let value = |kind| Value { kind: Some(kind) };
    let fields = metadata.map(|(key, text)| (key.to_owned(), value(Kind::StringValue(text)))).collect();
    let namespace = (METADATA_NAMESPACE.to_owned(), value(Kind::StructValue(Struct { fields })));
    ProcessingResponse {
        dynamic_metadata: Some(Struct { fields: [namespace].into() }),
        ..message(Response::RequestHeaders(edits.into_response()))
    }
}

pub(super) fn pass_request_headers() -> ProcessingResponse {
    message(Response::RequestHeaders(HeaderEdits::default().into_response()))
}

pub(super) fn response_headers(edits: HeaderEdits) -> ProcessingResponse {
    message(Response::ResponseHeaders(edits.into_response()))
}

/// Answers a response's headers, and has Envoy drop its body in favour of this one.
pub(super) fn replace_body(body: Vec<u8>) -> ProcessingResponse {
    let common = CommonResponse {
        status: ResponseStatus::ContinueAndReplace.into(),
        body_mutation: Some(BodyMutation { mutation: Some(Mutation::Body(body)) }),
        ..CommonResponse::default()
    };
    message(Response::ResponseHeaders(HeadersResponse { response: Some(common) }))
}

pub(super) fn request_body(bytes: Vec<u8>, is_last: bool) -> BodyChunks {
    BodyChunks::new(bytes, is_last, |piece| Response::RequestBody(mutation(piece)))
}

pub(super) fn response_body(bytes: Vec<u8>, is_last: bool) -> BodyChunks {
    BodyChunks::new(bytes, is_last, |piece| Response::ResponseBody(mutation(piece)))
}

/// Begins a response that the picker writes, in place of calling an engine.
pub(super) fn relayed_headers(status: u16, mut edits: HeaderEdits) -> ProcessingResponse {
    edits.set(":status", status.to_string());
    let headers = HeaderMap { headers: edits.0.set_headers.into_iter().filter_map(|option| option.header).collect() };
    message(relayed(Relayed::HeadersResponse(HttpHeaders { headers: Some(headers), ..HttpHeaders::default() })))
}

pub(super) fn relayed_body(bytes: Vec<u8>, is_last: bool) -> BodyChunks {
    BodyChunks::new(bytes, is_last, |piece| relayed(Relayed::BodyResponse(piece)))
}

fn relayed(part: Relayed) -> Response {
    Response::StreamedImmediateResponse(StreamedImmediateResponse { response: Some(part) })
}

fn mutation(piece: StreamedBodyResponse) -> BodyResponse {
    let mutation = BodyMutation { mutation: Some(Mutation::StreamedResponse(piece)) };
    BodyResponse { response: Some(CommonResponse { body_mutation: Some(mutation), ..Default::default() }) }
}

/// An iterator that splits a body into ext_proc messages. An empty body yields one message.
pub(super) struct BodyChunks {
    /// `None` once the last piece has been returned.
    bytes: Option<Vec<u8>>,
    start: usize,
    is_last: bool,
    wrap: fn(StreamedBodyResponse) -> Response,
}

impl BodyChunks {
    fn new(bytes: Vec<u8>, is_last: bool, wrap: fn(StreamedBodyResponse) -> Response) -> Self {
        Self { bytes: Some(bytes), start: 0, is_last, wrap }
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.bytes.is_none()
    }
}

impl Iterator for BodyChunks {
    type Item = ProcessingResponse;

    fn next(&mut self) -> Option<ProcessingResponse> {
        let bytes = self.bytes.take()?;
        let body = if bytes.len() <= PIECE_BYTES {
            bytes
        } else {
            let end = bytes.len().min(self.start + PIECE_BYTES);
            let piece = bytes[self.start..end].to_vec();
            self.start = end;
            if end < bytes.len() {
                self.bytes = Some(bytes);
            }
            piece
        };
        let end_of_stream = self.is_last && self.bytes.is_none();
        Some(message((self.wrap)(StreamedBodyResponse { body, end_of_stream, ..Default::default() })))
    }
}

/// Removes all the request's trailers, because they could influence an engine in the same way as headers.
pub(super) fn request_trailers(names: Vec<String>) -> ProcessingResponse {
    message(Response::RequestTrailers(TrailersResponse { header_mutation: Some(HeaderEdits::removing(names).0) }))
}

pub(super) fn response_trailers() -> ProcessingResponse {
    message(Response::ResponseTrailers(TrailersResponse::default()))
}

pub(super) fn immediate(status: u16, headers: HeaderEdits, body: Vec<u8>) -> ProcessingResponse {
    message(Response::ImmediateResponse(ImmediateResponse {
        status: Some(HttpStatus { code: status.into() }),
        headers: Some(headers.0),
        body,
        details: REPLY_DETAILS.to_owned(),
        ..ImmediateResponse::default()
    }))
}

pub(super) fn into_pairs(headers: HttpHeaders) -> impl Iterator<Item = (String, Vec<u8>)> {
    headers.headers.into_iter().flat_map(|map| map.headers).map(|header| (header.key, header.raw_value))
}

/// Returns the number of Envoy's attempt, counted from 1, and whether the response came from an engine and is not a
/// local reply.
pub(super) fn origin(attributes: &HashMap<String, Struct>) -> (usize, bool) {
    let attribute = |name: &str| attributes.values().find_map(|group| group.fields.get(name)?.kind.as_ref());
    let attempt = match attribute(ATTEMPT_ATTRIBUTE) {
        Some(Kind::NumberValue(count)) => *count as usize,
        _ => 1,
    };
    let is_local = matches!(attribute(DETAILS_ATTRIBUTE), Some(Kind::StringValue(details)) if details != FROM_ENGINE);
    (attempt.max(1), !is_local)
}
