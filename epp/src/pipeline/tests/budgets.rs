//! Tests that output caps keep requests within a budget, and that a `tpm` limit does not count cached tokens.

use super::*;

const CAP: &str = "x-llmgw-max-tokens";

fn cap_of(call: &Call) -> Option<u64> {
    call.body["max_tokens"].as_u64().or(call.body["max_output_tokens"].as_u64())
}

#[tokio::test(start_paused = true)]
async fn an_ample_budget_adds_no_cap() {
    let mut fixture = Fixture::new(false, json!({"dailyBudget": 4})).await;
    fixture.set_context_length(32_000);
    let clients = Vec::from_iter((0..20).map(|_| fixture.send(Api::Chat, json!({"stream": true}))));
    let mut calls = Vec::new();
    for _ in &clients {
        calls.push(fixture.call().await);
    }
    for call in calls {
        assert_eq!(cap_of(&call), None);
        call.respond(100, 0, 5000);
    }
    for client in clients {
        let seen = client.seen().await;
        assert_eq!([":status", CAP, "x-llmgw-delivery"].map(|name| seen.header(name)), ["200", "", ""]);
    }
}

#[tokio::test(start_paused = true)]
async fn open_requests_together_stay_within_a_budget_and_none_locks_the_others_out() {
    for (api, is_relayed) in GENERATING.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        let mut fixture = Fixture::new(is_relayed, json!({"dailyBudget": "0.1"})).await;
        fixture.set_context_length(32_000);
        let own_cap =
            if api == Api::Messages || api == Api::Completions { json!({"max_tokens": 30_000}) } else { json!({}) };
        let mut open = Vec::new();
        for _ in 0..8 {
            let client = fixture.send(api, own_cap.clone());
            open.push((client, fixture.call().await));
        }
        for (client, call) in open {
            let cap = cap_of(&call).unwrap();
            call.respond(100, 0, cap);
            assert_eq!(client.seen().await.header(CAP), cap.to_string());
        }
        let spent: i64 = fixture.usage().await.iter().map(|record| record.cost).sum();
        assert!((60_000..=100_000).contains(&spent), "{api:?} has spent {spent}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cap_stays_within_the_context_and_is_dropped_if_the_engine_finds_less_room() {
    let mut fixture = Fixture::new(false, json!({"dailyBudget": "0.006"})).await;
    fixture.set_context_length(1000);
    let client = fixture.send(Api::Chat, json!({}));
    let capped = fixture.call().await;
    assert!(cap_of(&capped).is_some_and(|cap| 100 + cap <= 1000));
    capped.refuse(400, "This model's maximum context length is 1000 tokens.");
    let uncapped = fixture.call().await;
    assert_eq!(cap_of(&uncapped), None);
    uncapped.respond(700, 0, 300);
    let seen = client.seen().await;
    assert_eq!([seen.header(":status"), seen.header(CAP)], ["200", ""]);
}

#[tokio::test(start_paused = true)]
async fn a_cap_does_not_lengthen_a_completion_without_max_tokens() {
    let mut fixture = Fixture::new(false, json!({"dailyBudget": "0.1"})).await;
    let _client = fixture.send(Api::Completions, json!({}));
    // The Completions API's default for `max_tokens` is 16.
    assert_eq!(cap_of(&fixture.call().await), Some(16));
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_does_not_make_coding_agents_retry() {
    let fixture = Fixture::new(false, json!({"monthlyBudget": 0})).await;
    fixture.set_context_length(1000);
    for (api, status) in [(Api::Chat, "402"), (Api::Messages, "402"), (Api::Responses, "400")] {
        let seen = fixture.send(api, json!({"max_tokens": 500})).seen().await;
        assert_eq!([":status", "retry-after", "x-should-retry"].map(|name| seen.header(name)), [status, "", "false"]);
        assert_eq!(seen.last_event()["error"]["code"], "budget_exceeded");
        assert!(
            seen.body.contains("-01T00:00:00Z")
                && !["rate_limit", "429", "500"].iter().any(|word| seen.body.contains(word))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_coding_agents_cached_turns_fit_an_ordinary_tpm() {
    for (prompt, cached) in [(20_000, 19_000), (150_000, 148_000)] {
        let mut fixture = Fixture::new(false, json!({"tpm": 100_000})).await;
        for turn in 0..12 {
            let messages = ["word".repeat(cached as usize), format!("{turn:04}").repeat((prompt - cached) as usize)];
            let client =
                fixture.send(Api::Messages, json!({"messages": messages, "max_tokens": 128_000, "stream": true}));
            fixture.call().await.respond(prompt, cached, 200);
            assert_eq!(client.seen().await.header(":status"), "200");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_uncached_prompt_larger_than_the_tpm_is_admitted_and_the_next_request_is_refused_for_a_minute() {
    let mut fixture = Fixture::new(false, json!({"tpm": 1000})).await;
    let large = fixture.send(Api::Chat, json!({"messages": "word".repeat(5000)}));
    fixture.call().await.respond(5000, 0, 1);
    assert_eq!(large.seen().await.header(":status"), "200");
    let refused = fixture.send(Api::Chat, json!({})).seen().await;
    assert_eq!([refused.header(":status"), refused.header("retry-after")], ["429", "60"]);
}
