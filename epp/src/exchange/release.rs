//! Lets a request go towards its engine.

use std::sync::Arc;

use llmgw_config::Settings;
use llmgw_epp_core::{
    dispatch::Grant,
    request::{Head, Request, Rewrite},
    response::{Expectation, Reply},
    trace_context::{PARENT_HEADER, STATE_HEADER},
};
use llmgw_proto::envoy::MAX_RETRIES_HEADER;

use super::{
    Exchange, Phase,
    answer::Answer,
    extension,
    wire::{self, HeaderEdits},
};
use crate::hub::Lease;

pub(super) fn rewrite_for<'a>(grant: &'a Grant, settings: &Settings) -> Rewrite<'a> {
    Rewrite {
        model: &grant.engine_model,
        inject_usage: settings.routing.inject_usage,
        priority: grant.engine_priority,
        salt: grant.salt,
        more: grant.handoff.as_ref().map_or("", |handoff| &handoff.fields),
    }
}

impl Exchange {
    pub(super) fn release(
        &mut self,
        request: Request,
        model: Arc<str>,
        head: Head,
        trailer_names: Option<Vec<String>>,
        lease: Lease,
        grant: Grant,
    ) -> Phase {
        let settings = self.hub.settings.clone();
        (self.record.released, self.record.is_stream) = (Some(self.hub.clock.now()), request.stream);
        if self.can_relay(&grant, &request) {
            return self.begin_relay(request, model, head, lease, grant);
        }
        let (body, expected) = self.for_engine(request, &grant);

        let mut edits = HeaderEdits::removing(head.withheld);
        edits.set("content-type", "application/json");
        edits.set("content-length", body.len().to_string());
        grant.engine_headers(expected.api, expected.stream).for_each(|(name, value)| edits.set(name, value));
        if head.has_query {
            edits.set(":path", expected.api.path());
        }
        if let Some(context) = &self.record.context {
            edits.set(PARENT_HEADER, context.engine_header());
            // Without a valid parent, it describes no trace.
            if context.client_span.is_none() {
                edits.remove(STATE_HEADER);
            }
        }
        let addresses = grant.replicas.iter().map(|replica| replica.address);
        if self.hub.destinations.is_some() {
            self.send(extension::request_headers(edits, addresses));
        } else {
            edits.set(MAX_RETRIES_HEADER, (grant.replicas.len() - 1).to_string());
            self.send(wire::request_headers(edits, addresses));
        }
        self.send_body(wire::request_body(body, trailer_names.is_none()));
        if let Some(names) = trailer_names {
            self.send(wire::request_trailers(names));
        }

        self.record.grant = Some(grant);
        let reply = Reply::new(expected, &settings.timeouts, self.hub.clock.now());
        Phase::Answering(Box::new(Answer::new(reply, lease, expected.sequences)))
    }

    pub(super) fn for_engine(&self, request: Request, grant: &Grant) -> (Vec<u8>, Expectation) {
        let Request { api, stream, sequences, prompt_tokens, .. } = request;
        let (body, withhold_usage) = request.into_engine_body(rewrite_for(grant, &self.hub.settings));
        let cached_tokens = grant.handoff.as_ref().and_then(|handoff| handoff.cached_tokens);
        (body, Expectation { api, stream, sequences, prompt_tokens, withhold_usage, cached_tokens })
    }
}
