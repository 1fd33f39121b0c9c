//! Feeds engines' metrics and KV events to a dispatcher, which then serves a request.

use std::sync::Arc;

use llmgw_config::{EngineKind, Settings};
use llmgw_epp_core::{
    Api, Time,
    dispatch::{Dispatcher, ModelRoute, Outcome, Probe, ReplicaId, ReplicaSpec, RouteTable},
    kv::{Batch, Tokens},
    request::{Caller, Request},
    response::Usage,
    scrape,
};

use crate::parts;

/// A dispatcher with one model of two replicas.
pub(crate) struct Picker {
    dispatcher: Dispatcher<()>,
    replica: ReplicaId,
    now: Time,
}

impl Picker {
    pub(crate) fn new() -> Self {
        let mut dispatcher = Dispatcher::new(Arc::new(Settings::default()), 1);
        let now = Time::from_secs(1000);
        let replica = |port| ReplicaSpec {
            address: ([127, 0, 0, 1], port).into(),
            name: format!("m/{port}").into(),
            weight: 100,
            has_kv_events: true,
            ..ReplicaSpec::default()
        };
        let model =
            ModelRoute { served_name: "m".into(), replicas: vec![replica(1), replica(2)], ..ModelRoute::default() };
        dispatcher.apply(RouteTable { models: vec![model], pickers: 1 }, now);
        Self { replica: dispatcher.replicas(now)[0].id, dispatcher, now }
    }

    /// Serves the request twice, because the second run uses what the dispatcher learned from the first.
    pub(crate) fn serve(&mut self, request: &Request, usage: Usage) {
        for _ in 0..2 {
            let ticket =
                self.dispatcher.submit("m".into(), request.demand(Caller::default()), 0, (), self.now).unwrap();
            self.now += Time::from_millis(10);
            self.dispatcher.progress(ticket, 1, self.now);
            self.dispatcher.finish(ticket, Outcome::Completed, usage, self.now);
        }
        assert!(self.dispatcher.replicas(self.now).iter().all(|replica| replica.inflight == 0));
    }
}

fn prompt() -> Request {
    Request::read(Api::Completions, br#"{"model":"m","prompt":"a"}"#.into(), &[]).unwrap()
}

/// Each part is one scrape.
pub(crate) fn metrics(input: &[u8]) {
    for engine in [EngineKind::Vllm, EngineKind::Sglang, EngineKind::Llamacpp] {
        let mut picker = Picker::new();
        for page in parts(input).take(8) {
            let Ok(stats) = scrape::parse(&String::from_utf8_lossy(page), &engine.default_metrics()) else { continue };
            assert!(stats.kv_usage.is_none_or(|usage| (0.0..=1.0).contains(&usage)));
            picker.dispatcher.probed(picker.replica, Probe::Scraped(stats), picker.now);
            picker.serve(&prompt(), Usage::default());
        }
    }
}

/// Each part is one batch.
pub(crate) fn kv_events(input: &[u8]) {
    let mut picker = Picker::new();
    picker.dispatcher.follow_kv_events(picker.replica, true);
    for (number, payload) in (0..).zip(parts(input).take(16)) {
        let Ok(batch) = Batch::decode(payload) else { continue };
        picker.dispatcher.kv_batch(picker.replica, number, batch);
        let mut request = prompt();
        let sizes = picker.dispatcher.tokenizer("m", None, picker.now).unwrap().block_sizes;
        request.set_tokens(Tokens::read(br#"{"tokens":[1,2,3,4,5,6,7,8,9]}"#, "m".into(), &sizes, None, None).unwrap());
        picker.serve(&request, Usage::default());
    }
}
