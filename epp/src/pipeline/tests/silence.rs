//! Tests of keep-alives and timeouts: slow responses arrive whole, and hung ones time out.

use super::*;

const LONGEST_SILENCE: Duration = Duration::from_secs(16);

fn every_stream() -> impl Iterator<Item = (Api, bool)> {
    GENERATING.into_iter().flat_map(|api| [(api, false), (api, true)])
}

async fn begun(api: Api, is_relayed: bool) -> (Fixture, Client, Call) {
    let mut fixture = Fixture::new(is_relayed, json!({})).await;
    fixture.scrape(0, 0);
    let client = fixture.send(api, json!({"stream": true}));
    let mut call = fixture.call().await;
    call.begin();
    (fixture, client, call)
}

#[tokio::test(start_paused = true)]
async fn output_that_is_held_back_for_five_minutes_arrives_whole() {
    for (api, is_relayed) in every_stream() {
        let (fixture, client, call) = begun(api, is_relayed).await;
        for _ in 0..2 {
            fixture.work_for(300).await;
            call.generate(1);
        }
        call.close(100, 0, 2);
        drop(call);
        let seen = client.seen().await;
        assert!(seen.is_complete && seen.longest_silence <= LONGEST_SILENCE, "{api:?}: {seen:?}");
        assert_eq!((seen.body.matches(r#"" a""#).count(), seen.header("x-accel-buffering")), (2, "no"));
        assert_eq!(fixture.usage().await[0].status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hung_stream_times_out_after_one_minute_or_after_two_if_it_has_had_no_token() {
    for ((api, is_relayed), (tokens, seconds)) in
        every_stream().flat_map(|stream| [(stream, (1, 60)), (stream, (0, 120))])
    {
        let (fixture, client, call) = begun(api, is_relayed).await;
        call.generate(tokens);
        sleep(Duration::from_secs(seconds - 1)).await;
        assert!(!client.seen().await.is_complete);
        sleep(Duration::from_secs(2)).await;
        let seen = client.seen().await;
        assert!(seen.is_complete && seen.body.contains("_timeout"), "{api:?}: {seen:?}");
        assert_eq!(seen.last_event()["type"] == "response.failed", api == Api::Responses);
        assert_eq!(fixture.usage().await[0].status, 504);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_prompt_has_time_for_a_prefill_that_shows_no_progress() {
    let mut fixture = Fixture::new(false, json!({})).await;
    let client = fixture.send(Api::Chat, json!({"stream": true, "messages": "word".repeat(60_000)}));
    let mut call = fixture.call().await;
    call.begin();
    sleep(Duration::from_secs(320)).await;
    assert!(!client.seen().await.is_complete);
    sleep(Duration::from_secs(20)).await;
    assert_eq!(client.seen().await.last_event()["error"]["code"], "first_token_timeout");
}

#[tokio::test(start_paused = true)]
async fn a_silent_stream_on_a_draining_replica_lasts_until_the_drain_timeout() {
    let (fixture, client, call) = begun(Api::Chat, false).await;
    call.generate(1);
    fixture.work_for(10).await;
    fixture.scale_to(0);
    sleep(Duration::from_secs(300)).await;
    assert!(!client.seen().await.is_complete);
    sleep(Duration::from_secs(310)).await;
    assert_eq!(client.seen().await.last_event()["error"]["code"], "idle_timeout");
}

#[tokio::test(start_paused = true)]
async fn a_stream_on_a_replica_that_hung_before_it_was_withdrawn_gets_the_usual_idle_timeout() {
    let (fixture, client, call) = begun(Api::Chat, false).await;
    call.generate(1);
    sleep(Duration::from_secs(10)).await;
    fixture.scale_to(0);
    sleep(Duration::from_secs(51)).await;
    assert_eq!(client.seen().await.last_event()["error"]["code"], "idle_timeout");
}

#[tokio::test(start_paused = true)]
async fn a_plain_response_after_a_keep_alive_is_a_failure_and_costs_nothing() {
    let mut fixture = Fixture::new(false, json!({})).await;
    fixture.scale_to(0);
    let client = fixture.send(Api::Chat, json!({"stream": true}));
    sleep(Duration::from_secs(180)).await;
    fixture.scale_to(1);
    let mut call = fixture.call().await;
    call.body["stream"] = false.into();
    call.respond(100, 0, 70);
    let usage = fixture.usage().await;
    assert_eq!(client.seen().await.last_event()["error"]["code"], "stream_truncated");
    assert!(usage.iter().all(|record| record.cost == 0), "{usage:?}");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_its_client_does_not_read_times_out_although_its_replica_makes_progress() {
    let (fixture, client, call) = begun(Api::Chat, false).await;
    call.generate(1);
    fixture.work_for(50).await;
    fixture.hub.access_log.record_client_backlog(client.request_id.clone(), fixture.hub.clock.now());
    fixture.work_for(11).await;
    assert_eq!(client.seen().await.last_event()["error"]["code"], "idle_timeout");
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_kept_alive_while_its_model_starts_and_a_later_error_is_an_event() {
    for (api, overflows) in GENERATING.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        let mut fixture = Fixture::new(false, json!({})).await;
        fixture.scale_to(0);
        let client = fixture.send(api, json!({"stream": true}));
        sleep(Duration::from_secs(180)).await;
        fixture.scale_to(1);
        let call = fixture.call().await;
        if overflows {
            call.refuse(400, "maximum context length is 8")
        } else {
            call.respond(100, 0, 1)
        }
        let seen = client.seen().await;
        assert!(seen.is_complete && seen.longest_silence <= LONGEST_SILENCE, "{api:?}: {seen:?}");
        assert_eq!([seen.header(":status"), seen.header("x-llmgw-delivery")], ["200", "relay"]);
        assert_eq!(
            (seen.body.contains("context_length_exceeded"), seen.body.contains(r#"" a""#)),
            (overflows, !overflows)
        );
        assert!(!seen.body.contains("resp_engine"));
        assert_eq!(fixture.usage().await[0].status, if overflows { 400 } else { 200 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_times_out_in_the_queue_of_a_running_model_gets_status_504() {
    let fixture = Fixture::new(false, json!({})).await;
    let clients = Vec::from_iter((0..60).map(|_| fixture.send(Api::Messages, json!({"stream": true}))));
    sleep(Duration::from_secs(31)).await;
    let seen = clients[59].seen().await;
    assert_eq!((seen.header(":status"), &seen.last_event()["error"]["code"]), ("504", &json!("queue_timeout")));
}
