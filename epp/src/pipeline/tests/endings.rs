//! Tests that a request's reservation, usage record and metrics agree, however and at whatever stage it ends.

use llmgw_epp_core::{request::Credentials, tenancy::QuotaRequest};
use llmgw_tenancy::Period;
use prometheus_client::{encoding::text, registry::Registry};

use super::*;
use crate::metrics::{Exporter, TeamExporter};

/// How far a request gets before it is ended.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Reached {
    Upload,
    Queue,
    Engine,
    Head,
    Output,
    ClosingEvent,
    End,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Cause {
    ClientLeaves,
    EngineDies,
    Timeout,
    Shutdown,
}

#[derive(Debug, Clone, Copy)]
struct Case {
    api: Api,
    is_relayed: bool,
    is_stream: bool,
    reached: Reached,
    cause: Cause,
    /// The engine reports `prompt`, `cached` and `output` as its token counts.
    prompt: u64,
    cached: u64,
    output: u64,
}

impl Case {
    /// The prompt, cached and output tokens that must be charged.
    fn bill(self) -> [u64; 3] {
        let generates = GENERATING.contains(&self.api);
        let is_complete = self.reached == Reached::End || (self.reached == Reached::ClosingEvent && self.is_stream);
        let has_output = self.reached >= Reached::Output && self.is_stream;
        match () {
            () if is_complete => [self.prompt, self.cached, if generates { self.output } else { 0 }],
            () if has_output => [100, 0, self.output],
            () if self.cause == Cause::ClientLeaves && self.reached >= Reached::Engine => [100, 0, 0],
            () => [0; 3],
        }
    }

    /// Advances the request to the stage `self.reached`. Returns the engine's call, if that is still open.
    async fn reach(self, fixture: &mut Fixture, client: &Client) -> Option<Call> {
        if self.reached == Reached::Queue {
            fixture.scale_to(0);
        }
        if self.reached >= Reached::Queue {
            client.upload(&body(
                self.api,
                json!({"stream": self.is_stream, "max_tokens": 500, "max_output_tokens": 500}),
            ));
        }
        if self.reached < Reached::Engine {
            return None;
        }
        let mut call = fixture.call().await;
        if self.reached >= Reached::Head {
            call.begin();
        }
        if self.reached >= Reached::Output {
            call.generate(self.output);
        }
        if self.reached >= Reached::ClosingEvent {
            call.close(self.prompt, self.cached, self.output * u64::from(GENERATING.contains(&self.api)));
        }
        (self.reached < Reached::End).then_some(call)
    }

    async fn run(self) {
        let mut fixture =
            Fixture::new(self.is_relayed, json!({"tpm": 100_000, "dailyBudget": 1, "concurrency": 1})).await;
        fixture.set_context_length(8000);
        let client = Client::connect(&fixture.hub, self.api);
        let mut call = self.reach(&mut fixture, &client).await;
        run_until_idle().await;
        // No further attempt reaches an engine.
        fixture.calls.close();
        match self.cause {
            Cause::ClientLeaves => client.leave(),
            Cause::EngineDies => match call.take() {
                Some(call) => call.die(),
                None => client.leave(),
            },
            Cause::Timeout => sleep(Duration::from_secs(7200)).await,
            Cause::Shutdown => fixture.hub.interrupt.lock().cancel(),
        }
        let records = fixture.usage().await;
        assert!(call.is_none_or(|call| call.is_cancelled()), "the engine works on in {self:?}");
        assert_eq!(records.len(), usize::from(self.reached >= Reached::Queue), "{self:?}");
        self.check_accounting(&fixture, records.first().cloned().unwrap_or_default());

        let seen = client.seen().await;
        let is_told = matches!(self.cause, Cause::Timeout | Cause::Shutdown) && (self.is_stream || self.is_relayed);
        assert!(seen.is_complete || !is_told, "the client is left waiting in {self:?}");
    }

    fn check_accounting(self, fixture: &Fixture, record: UsageRecord) {
        let [prompt, cached, output] = self.bill();
        let cost = 2 * (prompt - cached) + cached + 5 * output;
        let recorded = [record.prompt_tokens, record.cached_tokens, record.completion_tokens, record.cost as u64];
        assert_eq!(recorded, [prompt, cached, output, cost], "the record in {self:?}");

        let credentials = Credentials { hashes: [Some(secret::hash(KEY)), None], ..Credentials::default() };
        let key = fixture.tenancy.identify(&credentials).unwrap().scope(llmgw_tenancy::Level::Key).clone();
        let mut ledger = fixture.tenancy.ledger.lock();
        assert_eq!(ledger.spend(KEY_ID).during(Period::Day, record.at).0 as u64, cost, "the spend in {self:?}");
        // Exactly what is left of the budget can be reserved again.
        let left = Amount(1_000_000 - record.cost);
        let probe = QuotaRequest {
            org: 1,
            scopes: vec![key.into()],
            at: record.at,
            tokens: 0,
            cost: left,
            extra_cost: Amount(0),
            may_waive: false,
        };
        let verdict = ledger.reserve(&probe);
        drop(ledger);
        assert_eq!(
            (verdict.refusal, verdict.readings[0].tokens),
            (None, prompt - cached + output),
            "the limits in {self:?}"
        );

        let page = metrics_of(fixture);
        let counted = [
            sum(&page, "llmgw_tokens_total", "prompt"),
            sum(&page, "llmgw_cached_tokens_total", ""),
            sum(&page, "llmgw_tokens_total", "completion"),
            (sum(&page, "llmgw_team_cost_total", "") * 1e6).round(),
        ];
        assert_eq!(counted, recorded.map(|count| count as f64), "the metrics in {self:?}");
        let status = if record.status == 0 { String::new() } else { format!("status=\"{}\"", record.status) };
        let requests = [sum(&page, "llmgw_requests_total", ""), sum(&page, "llmgw_requests_total", &status)];
        assert_eq!(requests, [1.0; 2], "the requests in {self:?}");
        for held in [
            "llmgw_endpoint_inflight",
            "llmgw_admission_queue_depth",
            "llmgw_admission_queued_bytes",
            "llmgw_relay_bytes",
        ] {
            assert_eq!(sum(&page, held, ""), 0.0, "{held} in {self:?}");
        }
    }
}

fn metrics_of(fixture: &Fixture) -> String {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Exporter(fixture.hub.clone())));
    registry.register_collector(Box::new(TeamExporter(fixture.hub.clone())));
    let mut page = String::new();
    text::encode(&mut page, &registry).unwrap();
    page
}

fn sum(page: &str, name: &str, label: &str) -> f64 {
    let is_series =
        |line: &&str| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' ']) && rest.contains(label));
    page.lines().filter(is_series).map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[tokio::test(start_paused = true)]
async fn the_reservation_the_record_and_the_metrics_agree_wherever_a_request_ends() {
    use Reached::{ClosingEvent, End, Engine, Head, Output, Queue, Upload};

    let mut rng = fastrand::Rng::with_seed(18);
    let plain = GENERATING.into_iter().chain([Api::Embeddings, Api::Rerank]).map(|api| (api, false));
    for (api, is_stream) in plain.chain(GENERATING.map(|api| (api, true))) {
        for reached in [Upload, Queue, Engine, Head, Output, ClosingEvent, End] {
            for cause in [Cause::ClientLeaves, Cause::EngineDies, Cause::Timeout, Cause::Shutdown] {
                for is_relayed in [false, true] {
                    let prompt = rng.u64(1..5000);
                    let cached = rng.u64(..=prompt);
                    let output = rng.u64(1..40);
                    Case { api, is_relayed, is_stream, reached, cause, prompt, cached, output }.run().await;
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_resumed_stream_pays_once_for_its_prompt_and_stays_within_its_cap() {
    let mut fixture = Fixture::new(true, json!({"dailyBudget": "0.01"})).await;
    fixture.scale_to(2);
    fixture.set_context_length(100_000);
    let client = fixture.send(Api::Chat, json!({"stream": true, "messages": [{"role": "user", "content": "hi"}]}));
    let mut first = fixture.call().await;
    let cap = first.body["max_tokens"].as_u64().unwrap();
    let failed = first.replica.clone();
    first.begin();
    first.generate(30);
    first.die();
    let second = fixture.call().await;
    assert!(second.replica != failed && second.body["max_tokens"] == cap - 30, "{}", second.body);
    second.respond(50 + 30, 0, 1);
    assert!(client.seen().await.body.ends_with("data: [DONE]\n\n"));
    let record = &fixture.usage().await[0];
    assert_eq!((record.prompt_tokens, record.completion_tokens, record.estimated), (50, 31, false));
}
