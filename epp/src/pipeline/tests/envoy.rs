//! A mock of Envoy and one client. It speaks ext_proc to the picker, calls the engine when the picker forwards a
//! request, and records what the client would receive.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use envoy_types::pb::{
    envoy::{
        config::core::v3::{HeaderMap, HeaderValue},
        service::ext_proc::v3::{
            BodyResponse, HeaderMutation, HttpBody, HttpHeaders, ProcessingRequest, StreamedBodyResponse,
            body_mutation::Mutation, processing_request::Request, processing_response::Response,
            streamed_immediate_response::Response as Relayed,
        },
    },
    google::protobuf::{Struct, value::Kind},
};
use futures_util::{StreamExt, stream};
use llmgw_epp_core::Api;
use llmgw_epp_core::dispatch::FailedAttempt;
use llmgw_proto::envoy::DETAILS_ATTRIBUTE;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::KEY;
use crate::{
    engine_call::{EngineCall, EngineEvent},
    hub::Hub,
    pipeline,
};

/// What a client has received so far.
#[derive(Debug, Clone, Default)]
pub(super) struct ClientResponse {
    /// Includes the pseudo-header `:status`.
    pub(super) headers: HashMap<String, String>,
    pub(super) body: String,
    pub(super) is_complete: bool,
    pub(super) longest_silence: Duration,
}

impl ClientResponse {
    pub(super) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub(super) fn last_event(&self) -> Value {
        serde_json::from_str(self.body.rsplit_once("data:").map_or(&*self.body, |(_, data)| data)).unwrap_or_default()
    }
}

pub(super) struct Client {
    pub(super) request_id: String,
    hub: Arc<Hub>,
    to_picker: mpsc::UnboundedSender<ProcessingRequest>,
    seen: Arc<Mutex<ClientResponse>>,
    task: AbortOnDropHandle<()>,
}

impl Client {
    /// Sends a request's headers.
    pub(super) fn connect(hub: &Arc<Hub>, api: Api) -> Self {
        static REQUESTS: AtomicU32 = AtomicU32::new(0);
        let request_id = REQUESTS.fetch_add(1, Ordering::Relaxed).to_string();
        let (to_picker, mut messages) = mpsc::unbounded_channel();
        let mut replies =
            pipeline::process(hub, &Default::default(), stream::poll_fn(move |task| messages.poll_recv(task)).boxed());
        let seen = Arc::<Mutex<ClientResponse>>::default();
        let mut envoy = Envoy {
            hub: hub.clone(),
            api,
            request_id: request_id.clone(),
            to_picker: to_picker.clone(),
            seen: seen.clone(),
            last_write: Instant::now(),
            request_body: Vec::new(),
            engine: None,
        };
        let head = [(":method", "POST"), (":path", api.path()), ("x-api-key", KEY), ("x-request-id", &request_id)];
        envoy.send_to_picker(Request::RequestHeaders(headers(&head)));
        let task = tokio::spawn(async move {
            loop {
                let goes_on = tokio::select! {
                    biased;
                    reply = replies.next() => reply.and_then(|reply| reply.ok()?.response).map(|reply| envoy.handle_reply(reply)).is_some(),
                    event = envoy.next_from_engine() => envoy.pass_on(event),
                };
                if !goes_on {
                    return;
                }
            }
        });
        Self { request_id, hub: hub.clone(), to_picker, seen, task: AbortOnDropHandle::new(task) }
    }

    pub(super) fn upload(&self, body: &Value) {
        let body = HttpBody { body: body.to_string().into(), end_of_stream: true, ..HttpBody::default() };
        let _ =
            self.to_picker.send(ProcessingRequest { request: Some(Request::RequestBody(body)), ..Default::default() });
    }

    pub(super) fn leave(&self) {
        self.task.abort();
        self.hub.access_log.client_left(self.request_id.clone());
        self.hub.access_log.end_batch();
    }

    pub(super) async fn seen(&self) -> ClientResponse {
        super::run_until_idle().await;
        self.seen.lock().clone()
    }
}

struct Envoy {
    hub: Arc<Hub>,
    api: Api,
    request_id: String,
    to_picker: mpsc::UnboundedSender<ProcessingRequest>,
    seen: Arc<Mutex<ClientResponse>>,
    last_write: Instant,
    request_body: Vec<u8>,
    engine: Option<Upstream>,
}

struct Upstream {
    call: EngineCall,
    status: Option<u16>,
    is_over: bool,
}

impl Envoy {
    fn handle_reply(&mut self, reply: Response) {
        match reply {
            Response::RequestBody(body) => self.forward(piece_of(body)),
            Response::ResponseHeaders(head) => {
                let status = self.engine.as_ref().and_then(|engine| engine.status).unwrap();
                self.begin(status.into(), set_by(head.response.and_then(|common| common.header_mutation)));
            }
            Response::ResponseBody(body) => self.write(piece_of(body)),
            Response::ImmediateResponse(whole) => {
                self.begin(whole.status.unwrap().code, set_by(whole.headers));
                self.write(StreamedBodyResponse { body: whole.body, end_of_stream: true, ..Default::default() });
            }
            Response::StreamedImmediateResponse(part) => match part.response.unwrap() {
                Relayed::HeadersResponse(head) => self.begin(0, head.headers.unwrap().headers),
                Relayed::BodyResponse(piece) => self.write(piece),
                Relayed::TrailersResponse(_) => panic!("the picker sends no trailers"),
            },
            _ => {}
        }
    }

    fn forward(&mut self, piece: StreamedBodyResponse) {
        self.request_body.extend(piece.body);
        if piece.end_of_stream {
            let replica = self.hub.dispatch(|dispatcher, now| dispatcher.replicas(now)).remove(0).spec;
            let call =
                self.hub.upstreams.call(&replica, self.api, Default::default(), std::mem::take(&mut self.request_body));
            self.engine = Some(Upstream { call, status: None, is_over: false });
        }
    }

    fn begin(&mut self, status: i32, headers: Vec<HeaderValue>) {
        let seen = &mut self.seen.lock().headers;
        assert!(seen.is_empty(), "the response has begun twice");
        seen.insert(":status".into(), status.to_string());
        seen.extend(headers.into_iter().map(|header| (header.key, String::from_utf8(header.raw_value).unwrap())));
    }

    fn write(&mut self, piece: StreamedBodyResponse) {
        let mut seen = self.seen.lock();
        assert!(!seen.headers.is_empty() && !seen.is_complete, "a body must lie between the headers and the end");
        seen.body += str::from_utf8(&piece.body).unwrap();
        seen.is_complete = piece.end_of_stream;
        seen.longest_silence = seen.longest_silence.max(self.last_write.elapsed());
        self.last_write = Instant::now();
    }

    async fn next_from_engine(&mut self) -> EngineEvent {
        match self.engine.as_mut().filter(|engine| !engine.is_over) {
            Some(engine) => engine.call.next().await,
            None => std::future::pending().await,
        }
    }

    /// Returns whether the stream to the picker stays open.
    fn pass_on(&mut self, event: EngineEvent) -> bool {
        let engine = self.engine.as_mut().unwrap();
        match event {
            EngineEvent::Head(head) => {
                engine.status = Some(head.status.as_u16());
                let content_type = head.headers["content-type"].to_str().unwrap();
                self.send_to_picker(Request::ResponseHeaders(headers(&[
                    (":status", head.status.as_str()),
                    ("content-type", content_type),
                ])));
            }
            EngineEvent::Chunk { bytes, is_last } => {
                engine.is_over = is_last;
                self.send_to_picker(Request::ResponseBody(HttpBody {
                    body: bytes,
                    end_of_stream: is_last,
                    ..HttpBody::default()
                }));
            }
            EngineEvent::NoResponse(_) => {
                engine.status = Some(503);
                engine.is_over = true;
                self.reply_locally();
            }
            EngineEvent::BodyError => {
                self.hub.access_log.attempt_failed(
                    self.request_id.clone(),
                    ([10, 0, 0, 0], 80).into(),
                    FailedAttempt::ConnectionLost,
                );
                self.hub.access_log.end_batch();
                return false;
            }
        }
        true
    }

    fn reply_locally(&self) {
        let details =
            envoy_types::pb::google::protobuf::Value { kind: Some(Kind::StringValue("upstream_reset".into())) };
        let attributes = [("ext_proc".into(), Struct { fields: [(DETAILS_ATTRIBUTE.into(), details)].into() })].into();
        let head = HttpHeaders { end_of_stream: true, ..headers(&[(":status", "503")]) };
        let _ = self.to_picker.send(ProcessingRequest {
            request: Some(Request::ResponseHeaders(head)),
            attributes,
            ..Default::default()
        });
    }

    fn send_to_picker(&self, request: Request) {
        let _ = self.to_picker.send(ProcessingRequest { request: Some(request), ..Default::default() });
    }
}

fn headers(pairs: &[(&str, &str)]) -> HttpHeaders {
    let header = |(name, value): &(&str, &str)| HeaderValue {
        key: (*name).into(),
        raw_value: (*value).into(),
        ..Default::default()
    };
    HttpHeaders { headers: Some(HeaderMap { headers: pairs.iter().map(header).collect() }), ..HttpHeaders::default() }
}

fn set_by(mutation: Option<HeaderMutation>) -> Vec<HeaderValue> {
    mutation.unwrap().set_headers.into_iter().filter_map(|option| option.header).collect()
}

fn piece_of(body: BodyResponse) -> StreamedBodyResponse {
    let Some(Mutation::StreamedResponse(piece)) = body.response.and_then(|common| common.body_mutation?.mutation)
    else {
        panic!("a body is not streamed")
    };
    piece
}
