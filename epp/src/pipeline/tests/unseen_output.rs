//! Tests that a client that disconnects is charged for output that the engine had generated but not yet sent.

use super::*;

async fn output_charged(fixture: &Fixture, client: &Client) -> u64 {
    client.leave();
    run_until_idle().await;
    fixture.scrape(0, fixture.generated());
    let record = fixture.usage().await.pop().unwrap();
    assert!(record.estimated && record.status == 499);
    record.completion_tokens
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_plain_response_is_charged_by_the_engines_counter() {
    for (api, is_relayed) in GENERATING.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        for seconds in [0, 8, 200] {
            let mut fixture = Fixture::new(is_relayed, json!({})).await;
            fixture.scrape(0, 0);
            let client = fixture.send(api, json!({}));
            let _call = fixture.call().await;
            fixture.work_for(seconds).await;
            sleep(Duration::from_millis(500)).await;
            assert_eq!(output_charged(&fixture, &client).await, seconds * 50 + 25, "{api:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_share_the_tokens_that_the_counter_shows() {
    let mut fixture = Fixture::new(false, json!({})).await;
    fixture.scrape(0, 0);
    let clients = [(); 2].map(|()| fixture.send(Api::Chat, json!({})));
    let _calls = [fixture.call().await, fixture.call().await];
    fixture.work_for(8).await;
    clients[0].leave();
    assert_eq!(output_charged(&fixture, &clients[1]).await, 200);
}

#[tokio::test(start_paused = true)]
async fn without_a_counter_the_rate_of_earlier_responses_is_used() {
    let mut fixture = Fixture::new(false, json!({})).await;
    let _earlier = fixture.send(Api::Chat, json!({}));
    let call = fixture.call().await;
    sleep(Duration::from_secs(2)).await;
    call.respond(100, 0, 100);
    run_until_idle().await;
    let client = fixture.send(Api::Chat, json!({}));
    let _call = fixture.call().await;
    sleep(Duration::from_secs(8)).await;
    client.leave();
    assert_eq!(fixture.usage().await[1].completion_tokens, 400);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_stream_pays_for_output_that_was_held_back_but_not_on_a_hung_engine() {
    for (is_hung, expected) in [(false, 10 + 20 * 50), (true, 10)] {
        let mut fixture = Fixture::new(false, json!({})).await;
        fixture.scrape(0, 0);
        let client = fixture.send(Api::Chat, json!({"stream": true}));
        let mut call = fixture.call().await;
        call.begin();
        call.generate(10);
        for second in 1..=20 {
            sleep(Duration::from_secs(1)).await;
            fixture.scrape(1, if is_hung { 0 } else { second * 50 });
        }
        client.leave();
        assert_eq!(fixture.usage().await[0].completion_tokens, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_stream_is_billed_as_cached_for_a_prompt_that_its_replica_has_served_before() {
    let mut fixture = Fixture::new(false, json!({})).await;
    let long = json!({"stream": true, "messages": "word".repeat(10_000)});
    let _earlier = fixture.send(Api::Chat, long.clone());
    fixture.call().await.respond(10_000, 0, 1);
    run_until_idle().await;
    let client = fixture.send(Api::Chat, long);
    let mut call = fixture.call().await;
    call.begin();
    call.generate(1);
    run_until_idle().await;
    client.leave();
    let record = &fixture.usage().await[1];
    assert!(record.prompt_tokens == 10_000 && record.cached_tokens >= 9900, "{record:?}");
}
