//! The least that an ext_proc server can do: name one fixed engine and hand every message back, or relay its response.
//!
//! It has llmgw's transport, allocator and single thread, so that what remains between them is llmgw's own work.

use envoy_types::pb::{
    envoy::{
        config::core::v3::{HeaderMap, HeaderValue},
        service::ext_proc::v3::{
            BodyMutation, BodyResponse, CommonResponse, HeadersResponse, HttpBody, HttpHeaders, ProcessingRequest,
            ProcessingResponse, StreamedBodyResponse, StreamedImmediateResponse, body_mutation::Mutation,
            processing_request::Request as Message, processing_response::Response as Reply,
            streamed_immediate_response::Response as Relayed,
        },
    },
    google::protobuf::{Struct, Value, value::Kind},
};
use futures_util::{FutureExt, StreamExt};
use http::Method;
use llmgw_proto::{
    duplex::{self, Inbound},
    envoy::{ENDPOINT_KEYS, METADATA_NAMESPACE, PROCESS},
    transport::Listener,
};
use llmgw_testkit::Client;

use crate::loads::CHAT;

pub(crate) const COMMAND: &str = "serve-do-nothing";

type Replies = duplex::Replies<ProcessingResponse>;

#[derive(Clone)]
enum Mode {
    /// With the metadata that names the engine.
    Direct(Struct),
    Relay(Box<Client>),
}

pub(crate) async fn serve(mode: &str, listen: &str, engine: &str) {
    let single = |key: &str, kind| Struct { fields: [(key.to_owned(), Value { kind: Some(kind) })].into() };
    let choice = single(ENDPOINT_KEYS[0], Kind::StringValue(engine.into()));
    let mode = match mode {
        "Direct" => Mode::Direct(single(METADATA_NAMESPACE, Kind::StructValue(choice))),
        _ => Mode::Relay(Client::new(engine.parse().unwrap()).into()),
    };
    let process = move |_: &http::HeaderMap, messages| match &mode {
        Mode::Direct(choice) => pass_through(messages, Some(choice.clone())),
        Mode::Relay(engine) => relay(messages, engine.clone()),
    };
    let services = duplex::routes(PROCESS, 4 << 20, process).prepare();
    let listener = Listener::bind(&listen.parse().unwrap()).await.unwrap();
    eprintln!("listening");
    loop {
        tokio::spawn(listener.accept().await.serve(services.clone(), std::future::pending()));
    }
}

/// Like llmgw, it joins the chunks of a response that are already waiting.
fn pass_through(messages: Inbound<ProcessingRequest>, mut choice: Option<Struct>) -> Replies {
    let mut messages = Box::pin(messages.peekable());
    let is_chunk = |next: &ProcessingRequest| matches!(next.request, Some(Message::ResponseBody(_)));
    Box::pin(async_stream::stream! {
        while let Some(ProcessingRequest { request: Some(mut message), .. }) = messages.next().await {
            while let Message::ResponseBody(chunk) = &mut message
                && let Some(Some(next)) = messages.as_mut().next_if(is_chunk).now_or_never()
                && let Some(Message::ResponseBody(next)) = next.request
            {
                chunk.body.extend(next.body);
                chunk.end_of_stream = next.end_of_stream;
            }
            let is_last = matches!(&message, Message::ResponseBody(chunk) if chunk.end_of_stream);
            let reply = match message {
                Message::RequestHeaders(_) => Reply::RequestHeaders(HeadersResponse::default()),
                Message::RequestBody(chunk) => Reply::RequestBody(echo(chunk)),
                Message::ResponseHeaders(_) => Reply::ResponseHeaders(HeadersResponse::default()),
                Message::ResponseBody(chunk) => Reply::ResponseBody(echo(chunk)),
                _ => break,
            };
            yield Ok(ProcessingResponse { response: Some(reply), dynamic_metadata: choice.take(), ..Default::default() });
            if is_last {
                break;
            }
        }
    })
}

fn relay(mut messages: Inbound<ProcessingRequest>, engine: Box<Client>) -> Replies {
    let relayed = |part| {
        let reply = Reply::StreamedImmediateResponse(StreamedImmediateResponse { response: Some(part) });
        Ok(ProcessingResponse { response: Some(reply), ..Default::default() })
    };
    Box::pin(async_stream::stream! {
        let mut body = Vec::new();
        while let Some(message) = messages.next().await {
            if let Some(Message::RequestBody(chunk)) = message.request {
                if body.is_empty() { body = chunk.body } else { body.extend(chunk.body) }
                if chunk.end_of_stream {
                    break;
                }
            }
        }
        let mut response = engine.open(Method::POST, CHAT, &[], body).await.unwrap();
        let header = |key: &str, value: &str| HeaderValue { key: key.into(), raw_value: value.into(), ..Default::default() };
        let headers = vec![header(":status", "200"), header("content-type", response.header("content-type"))];
        let head = HttpHeaders { headers: Some(HeaderMap { headers }), ..Default::default() };
        let length = response.header("content-length").parse().ok();
        let mut head = Some(head);
        let mut is_last = false;
        while !is_last {
            is_last = !response.read_more().await.unwrap() || length == Some(response.body.len());
            // With the first chunk, so that both leave in one write.
            if let Some(head) = head.take() {
                yield relayed(Relayed::HeadersResponse(head));
            }
            yield relayed(Relayed::BodyResponse(streamed_body(std::mem::take(&mut response.body), is_last)));
        }
    })
}

fn streamed_body(body: Vec<u8>, end_of_stream: bool) -> StreamedBodyResponse {
    StreamedBodyResponse { body, end_of_stream, ..Default::default() }
}

fn echo(chunk: HttpBody) -> BodyResponse {
    let mutation = Mutation::StreamedResponse(streamed_body(chunk.body, chunk.end_of_stream));
    let body_mutation = Some(BodyMutation { mutation: Some(mutation) });
    BodyResponse { response: Some(CommonResponse { body_mutation, ..Default::default() }) }
}
