//! A response's headers as Envoy sends them to the picker, and Envoy's information on which upstream responded.

use std::{borrow::Cow, net::SocketAddr, sync::Arc};

use envoy_types::pb::envoy::service::ext_proc::v3::{
    HttpHeaders, ProcessingRequest, processing_request::Request as Message,
};
use llmgw_epp_core::{dispatch::ReplicaSpec, response::EngineHead};

use super::{extension, wire};

pub(in crate::pipeline) struct ResponseHead {
    headers: HttpHeaders,
    /// Which of our own Envoy's attempts got the response, counted from 1.
    attempt: usize,
    from_engine: bool,
    /// The engine that a third-party gateway says it has called.
    served: Option<SocketAddr>,
}

impl ResponseHead {
    /// Returns `None` unless `message` holds response headers.
    pub(super) fn of(message: ProcessingRequest) -> Option<Box<Self>> {
        let Some(Message::ResponseHeaders(headers)) = message.request else { return None };
        let (attempt, from_engine) = wire::origin(&message.attributes);
        let served = extension::served(message.metadata_context.as_ref());
        Some(Box::new(Self { headers, attempt, from_engine, served }))
    }

    pub(in crate::pipeline) fn status(&self) -> u16 {
        self.header(":status").parse().unwrap_or(502)
    }

    /// Whether the response ends with its headers and has no body.
    pub(in crate::pipeline) fn is_last(&self) -> bool {
        self.headers.end_of_stream
    }

    /// Returns the index in `replicas` of the replica that responded, or `None` if a third-party gateway called an
    /// engine that is not among them.
    pub(in crate::pipeline) fn served_by(&self, replicas: &[Arc<ReplicaSpec>]) -> Option<usize> {
        match self.served {
            Some(served) => replicas.iter().position(|replica| replica.address == served),
            None => Some(self.attempt - 1),
        }
    }

    pub(in crate::pipeline) fn read<T>(&self, reader: impl FnOnce(EngineHead<'_>) -> T) -> T {
        reader(EngineHead {
            status: self.status(),
            content_type: &self.header("content-type"),
            content_encoding: &self.header("content-encoding"),
            retry_after: &self.header("retry-after"),
            from_engine: self.from_engine,
        })
    }

    pub(super) fn header(&self, name: &str) -> Cow<'_, str> {
        let all = self.headers.headers.iter().flat_map(|map| &map.headers);
        join_values(all.filter(|header| header.key == name).map(|header| &header.raw_value[..]))
    }
}

/// Joins the values of a repeated header with commas. An absent header gives an empty string.
pub(in crate::pipeline) fn join_values<'a>(values: impl Iterator<Item = &'a [u8]>) -> Cow<'a, str> {
    values.map(String::from_utf8_lossy).reduce(|earlier, next| format!("{earlier}, {next}").into()).unwrap_or_default()
}
