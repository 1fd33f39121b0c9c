//! Tests of the pipeline on a virtual clock, between a mock Envoy and mock engines, and the fixture that they share.

mod budgets;
mod caps;
mod endings;
mod engine;
mod envoy;
mod silence;
mod unseen_output;

use std::{sync::Arc, time::Duration};

use llmgw_config::Settings;
use llmgw_epp_core::{
    Api, SCORER_NAMES,
    adapter::ModelList,
    dispatch::{ModelRoute, Probe, ReplicaSpec, RouteTable},
    scrape::{Decoded, EngineStats},
    tenancy::Directory,
};
use llmgw_proto::{UNFINISHED_STATUS, v1::UsageRecord};
use llmgw_tenancy::{Amount, Price, Scope, Secret, secret};
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use self::{
    engine::{Call, Engines},
    envoy::Client,
};
use super::Mode;
use crate::{engine_client::EngineClient, hub::Hub, tenancy::Tenancy};

const KEY: &str = "secret";
const KEY_ID: i64 = 4;
/// Two micro-units for a token of input, one if it is cached, and five for a token of output.
const PRICE: Price = Price { input: Amount(2_000_000), cached_input: Amount(1_000_000), output: Amount(5_000_000) };
const GENERATING: [Api; 4] = [Api::Chat, Api::Completions, Api::Messages, Api::Responses];

/// A picker with auth on, one key and one model.
struct Fixture {
    hub: Arc<Hub>,
    tenancy: Arc<Tenancy>,
    is_relayed: bool,
    calls: mpsc::UnboundedReceiver<Call>,
    _timer: AbortOnDropHandle<()>,
}

impl Fixture {
    async fn new(is_relayed: bool, limits: Value) -> Self {
        let settings = Arc::new(Settings::parse("test", b"auth: {enabled: true}", SCORER_NAMES).unwrap());
        let tenancy = Arc::new(Tenancy::open(settings.clone(), String::new(), None, None).await.unwrap());
        tenancy.set_keys(one_key(limits));
        let (engines, calls) = mpsc::unbounded_channel();
        let client = EngineClient::new(settings.clone());
        let hub = Arc::new(Hub::new(
            settings,
            Mode::OwnEnvoy,
            Some(tenancy.clone()),
            None,
            Default::default(),
            client,
            Box::new(Engines(engines)),
        ));
        let timer = AbortOnDropHandle::new(tokio::spawn(hub.clone().run_timer()));
        let fixture = Self { hub, tenancy, is_relayed, calls, _timer: timer };
        fixture.scale_to(1);
        fixture
    }

    /// Sets the number of replicas. With zero, requests are held for up to ten minutes.
    fn scale_to(&self, replicas: u8) {
        let replica = |number| ReplicaSpec {
            name: format!("m/{number}").into(),
            address: ([10, 0, 0, number], 80).into(),
            max_concurrency: Some(32),
            ..ReplicaSpec::default()
        };
        let model = ModelRoute {
            served_name: "m".into(),
            price: PRICE,
            is_relayed: self.is_relayed,
            replicas: (0..replicas).map(replica).collect(),
            hold: Some(Duration::from_secs(600)),
            ..ModelRoute::default()
        };
        let table = RouteTable { models: vec![model], pickers: 1 };
        self.tenancy.apply(&table);
        self.hub.dispatch(|dispatcher, now| dispatcher.apply(table, now));
    }

    fn set_context_length(&self, tokens: u64) {
        let listing = ModelList::read(json!({"data": [{"id": "m", "max_model_len": tokens}]}).to_string().as_bytes());
        self.hub.dispatch(|dispatcher, now| {
            dispatcher.context_listed(dispatcher.replicas(now)[0].id, listing.as_ref(), now)
        });
    }

    /// Reports a scrape of the first replica, with `running` requests and `generated` output tokens in total.
    fn scrape(&self, running: u32, generated: u64) {
        let decoded = Some(Decoded::Tokens(generated));
        let stats =
            EngineStats { running, work_done: Some(generated), counts_live: true, decoded, ..EngineStats::default() };
        self.hub
            .dispatch(|dispatcher, now| dispatcher.probed(dispatcher.replicas(now)[0].id, Probe::Scraped(stats), now));
        self.hub.probe_ended.notify_waiters();
    }

    /// Lets time pass, in which the first replica generates 50 tokens a second for its one request.
    async fn work_for(&self, seconds: u64) {
        for _ in 0..seconds {
            sleep(Duration::from_secs(1)).await;
            self.scrape(1, self.generated());
        }
    }

    fn generated(&self) -> u64 {
        (self.hub.clock.now() - self.hub.clock.started).as_millis() as u64 / 20
    }

    /// Sends a request with the fields of `extra`. Unless they include a prompt, it gets one estimated at 100 tokens.
    fn send(&self, api: Api, extra: Value) -> Client {
        let client = Client::connect(&self.hub, api);
        client.upload(&body(api, extra));
        client
    }

    /// The next request that reaches an engine.
    async fn call(&mut self) -> Call {
        tokio::time::timeout(Duration::from_secs(5), self.calls.recv()).await.expect("no engine was called").unwrap()
    }

    /// Waits ten seconds, asserts that no request or reservation is still open, and returns the final usage records.
    async fn usage(&self) -> Vec<UsageRecord> {
        sleep(Duration::from_secs(10)).await;
        assert_eq!((self.hub.open_requests.len(), self.tenancy.ledger.lock().open()), (0, 0));
        self.tenancy.usage.unwritten().into_iter().filter(|record| record.status != UNFINISHED_STATUS).collect()
    }
}

fn body(api: Api, mut extra: Value) -> Value {
    let field = match api {
        Api::Chat | Api::Messages | Api::CountTokens => "messages",
        Api::Completions | Api::Tokenize => "prompt",
        Api::Detokenize => "tokens",
        Api::Responses | Api::Embeddings => "input",
        Api::Rerank => "documents",
        Api::Transcription | Api::Translation => "file",
    };
    extra["model"] = "m".into();
    extra.as_object_mut().unwrap().entry(field).or_insert("word".repeat(100).into());
    extra
}

fn one_key(limits: Value) -> Directory {
    let mut directory = Directory::default();
    for (id, path) in (1..).zip(["o", "o/t", "o/t/p", "o/t/p/k"]) {
        let is_key = id == KEY_ID;
        let mut scope = Scope::new(id, (id > 1).then_some(id - 1), path.parse().unwrap(), Default::default());
        if is_key {
            scope.limits = serde_json::from_value(limits.clone()).unwrap();
            scope.secrets.push(Secret { hash: secret::hash(KEY), prefix: String::new(), expires_at: None });
        }
        directory.insert(scope);
    }
    directory
}

/// Runs all tasks that are ready.
async fn run_until_idle() {
    sleep(Duration::from_millis(1)).await;
}
