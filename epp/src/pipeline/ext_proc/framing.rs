//! Adapts the pipeline's `FULL_DUPLEX_STREAMED` messages to a gateway that uses the `BUFFERED` body mode.
//!
//! Such a gateway waits for a reply to the headers, and then sends the whole body in one message. The headers therefore
//! get an empty reply at once, and the pipeline's header edits and body are combined into the reply to the body.

use envoy_types::pb::envoy::{
    extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode,
    service::ext_proc::v3::{
        BodyMutation, BodyResponse, CommonResponse, HeadersResponse, ProcessingRequest, ProcessingResponse,
        body_mutation::Mutation, processing_request::Request, processing_response::Response,
    },
};
use tonic::Status;
use tracing::warn;

use super::wire::{self, HeaderEdits};

/// How to handle a message from the gateway.
pub(super) struct Inbound {
    /// A reply that must be sent at once, without waiting for the pipeline.
    pub(super) immediate_reply: Option<Result<ProcessingResponse, Status>>,
    pub(super) is_for_pipeline: bool,
}

#[derive(Default)]
pub(super) struct Framing {
    request: Direction,
    response: Direction,
}

#[derive(Default)]
struct Direction {
    is_buffered: bool,
    /// Set from the empty reply to the headers until the reply to the body.
    pending: Option<Pending>,
    has_body: bool,
}

#[derive(Default)]
struct Pending {
    headers: ProcessingResponse,
    body: Vec<u8>,
}

impl Framing {
    /// Whether the gateway buffers responses, so that the picker sees a stream only at its end.
    pub(super) fn buffers_response(&self) -> bool {
        self.response.is_buffered
    }

    pub(super) fn inbound(&mut self, message: &mut ProcessingRequest) -> Inbound {
        let mut immediate_reply = None;
        if let Some(config) = &message.protocol_config {
            let modes = [config.request_body_mode(), config.response_body_mode()];
            self.request.is_buffered = config.request_body_mode() == BodySendMode::Buffered;
            self.response.is_buffered = config.response_body_mode() == BodySendMode::Buffered;
            if !modes.iter().all(|mode| matches!(mode, BodySendMode::Buffered | BodySendMode::FullDuplexStreamed)) {
                let why = "llmgw needs request and response bodies in the mode FULL_DUPLEX_STREAMED or BUFFERED";
                warn!(?modes, "{why}");
                return Inbound {
                    immediate_reply: Some(Err(Status::failed_precondition(why))),
                    is_for_pipeline: false,
                };
            }
        }
        let mut is_for_pipeline = true;
        match &mut message.request {
            Some(Request::RequestHeaders(headers)) if self.request.begin(headers.end_of_stream) => {
                immediate_reply = Some(wire::message(Response::RequestHeaders(HeadersResponse::default())));
            }
            Some(Request::ResponseHeaders(headers)) if self.response.begin(headers.end_of_stream) => {
                immediate_reply = Some(wire::response_headers(HeaderEdits::default()));
            }
            // Treat a buffered body as the end of the stream, because trailers would arrive only after the reply to it.
            Some(Request::RequestBody(body)) if self.request.is_buffered => {
                body.end_of_stream = true;
                self.request.has_body = true;
            }
            Some(Request::ResponseBody(body)) if self.response.is_buffered => body.end_of_stream = true,
            Some(Request::RequestTrailers(trailers)) if self.request.has_body => {
                let names = trailers.trailers.take().into_iter().flat_map(|map| map.headers).map(|header| header.key);
                immediate_reply = Some(wire::request_trailers(names.collect()));
                is_for_pipeline = false;
            }
            _ => {}
        }
        Inbound { immediate_reply: immediate_reply.map(Ok), is_for_pipeline }
    }

    /// Returns the message to send now, or `None` if `message` is held back for the combined reply to a buffered body.
    pub(super) fn outbound(&mut self, message: ProcessingResponse) -> Option<ProcessingResponse> {
        match message.response {
            Some(Response::RequestHeaders(_) | Response::RequestBody(_)) => {
                self.request.gather(message, Response::RequestBody)
            }
            Some(Response::ResponseHeaders(_) | Response::ResponseBody(_)) => {
                self.response.gather(message, Response::ResponseBody)
            }
            _ => Some(message),
        }
    }
}

impl Direction {
    fn begin(&mut self, is_bodiless: bool) -> bool {
        self.pending = (self.is_buffered && !is_bodiless).then(Pending::default);
        self.pending.is_some()
    }

    fn gather(
        &mut self,
        message: ProcessingResponse,
        wrap: fn(BodyResponse) -> Response,
    ) -> Option<ProcessingResponse> {
        let Some(pending) = &mut self.pending else { return Some(message) };
        let Some(Response::RequestBody(body) | Response::ResponseBody(body)) = message.response else {
            pending.headers = message;
            return None;
        };
        let Mutation::StreamedResponse(piece) = body.response?.body_mutation?.mutation? else { return None };
        pending.body.extend(piece.body);
        let Pending { mut headers, body } = self.pending.take_if(|_| piece.end_of_stream)?;
        let common = match headers.response.take() {
            Some(Response::RequestHeaders(headers) | Response::ResponseHeaders(headers)) => {
                headers.response.unwrap_or_default()
            }
            _ => CommonResponse::default(),
        };
        let mut edits = HeaderEdits(common.header_mutation.clone().unwrap_or_default());
        edits.replace("content-length", body.len().to_string());
        let body_mutation = Some(BodyMutation { mutation: Some(Mutation::Body(body)) });
        let response = Some(CommonResponse { header_mutation: Some(edits.0), body_mutation, ..common });
        Some(ProcessingResponse { response: Some(wrap(BodyResponse { response })), ..headers })
    }
}
