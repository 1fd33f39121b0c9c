//! The least that an ext_proc server can do: name one fixed engine, and hand every message back.
//!
//! It has llmgw's transport, allocator and single thread, so that what remains between them is llmgw's own work.

use std::pin::Pin;

use envoy_types::pb::{
    envoy::service::ext_proc::v3::{
        BodyMutation, BodyResponse, CommonResponse, HeadersResponse, HttpBody, ProcessingRequest, ProcessingResponse,
        StreamedBodyResponse,
        body_mutation::Mutation,
        external_processor_server::{ExternalProcessor, ExternalProcessorServer},
        processing_request::Request as Message,
        processing_response::Response as Reply,
    },
    google::protobuf::{Struct, Value, value::Kind},
};
use futures_util::Stream;
use llmgw_proto::{
    envoy::{ENDPOINT_KEYS, METADATA_NAMESPACE},
    transport::Listener,
};
use tonic::{Request, Response, Status, Streaming, service::Routes};

pub(crate) const COMMAND: &str = "serve-do-nothing";

pub(crate) async fn serve(listen: &str, engine: &str) {
    let single = |key: &str, kind| Struct { fields: [(key.to_owned(), Value { kind: Some(kind) })].into() };
    let choice =
        single(METADATA_NAMESPACE, Kind::StructValue(single(ENDPOINT_KEYS[0], Kind::StringValue(engine.into()))));
    let services = Routes::new(ExternalProcessorServer::new(DoNothing(choice))).prepare();
    let listener = Listener::bind(&listen.parse().unwrap()).await.unwrap();
    eprintln!("listening");
    loop {
        tokio::spawn(listener.accept().await.serve(services.clone(), std::future::pending()));
    }
}

struct DoNothing(Struct);

#[tonic::async_trait]
impl ExternalProcessor for DoNothing {
    type ProcessStream = Pin<Box<dyn Stream<Item = Result<ProcessingResponse, Status>> + Send>>;

    async fn process(
        &self,
        request: Request<Streaming<ProcessingRequest>>,
    ) -> Result<Response<Self::ProcessStream>, Status> {
        let (mut messages, mut choice) = (request.into_inner(), Some(self.0.clone()));
        Ok(Response::new(Box::pin(async_stream::stream! {
            while let Ok(Some(ProcessingRequest { request: Some(message), .. })) = messages.message().await {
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
        })))
    }
}

fn echo(chunk: HttpBody) -> BodyResponse {
    let piece = StreamedBodyResponse { body: chunk.body, end_of_stream: chunk.end_of_stream, ..Default::default() };
    let body_mutation = Some(BodyMutation { mutation: Some(Mutation::StreamedResponse(piece)) });
    BodyResponse { response: Some(CommonResponse { body_mutation, ..Default::default() }) }
}
