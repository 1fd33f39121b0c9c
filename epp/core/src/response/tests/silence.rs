//! Tests of the timeouts and keep-alives of a silent stream.

use super::*;

/// The second at which a stream times out after `events`, and the error code, if its replica counts as alive until
/// the second `alive_until`.
fn end_of(timeouts: &Timeouts, events: &str, alive_until: u64) -> (u64, &'static str) {
    let mut reader = awaiting(expecting(Api::Chat), timeouts);
    reader.on_head(EngineHead::new(200, EVENTS), false, Time::ZERO);
    reader.on_body(events.into(), false, Time::ZERO);
    loop {
        let now = reader.next_wakeup();
        if let Some(Ending::Failed(error)) = reader.on_time(now, || Time::from_secs(alive_until)).ending {
            return (now.as_secs(), error.code());
        }
    }
}

#[test]
fn by_default_a_silent_stream_lasts_as_long_as_its_replica_works() {
    let ends = |events: &str| [0, 500, 9999].map(|alive_until| end_of(&Timeouts::default(), events, alive_until));
    assert_eq!(ends(""), [(120, "first_token_timeout"), (500, "first_token_timeout"), (3600, "total_timeout")]);
    assert_eq!(ends(&token(0, None)), [(60, "idle_timeout"), (500, "idle_timeout"), (3600, "total_timeout")]);
}

#[test]
fn a_configured_timeout_applies_regardless_of_replica_progress() {
    let timeouts = Timeouts { idle: Some(Duration::from_secs(60)), ..Timeouts::default() };
    assert_eq!(end_of(&timeouts, &token(0, None), 500), (60, "idle_timeout"));
    assert_eq!(end_of(&timeouts, "", 500), (500, "first_token_timeout"));
    let timeouts = Timeouts { first_token: Some(Duration::from_secs(5)), ..Timeouts::default() };
    assert_eq!(end_of(&timeouts, "", 500), (5, "first_token_timeout"));
}

#[test]
fn a_responses_stream_keeps_the_id_that_a_keep_alive_has_announced() {
    let mut keep_alive = KeepAlive::new(Api::Responses, Time::ZERO);
    let mut sent = [(); 2].map(|()| keep_alive.next("resp_ours", "m", Time::ZERO)).concat();
    sent.extend(keep_alive.pass(recording("vllm/responses-stream.sse").into(), true, Time::ZERO));
    let text = String::from_utf8(sent).unwrap();
    let events =
        Vec::from_iter(text.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data:")?).ok()));
    let kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    assert_eq!(kinds[..3], ["response.created", "keepalive", "response.in_progress"]);
    let ids = Vec::from_iter(events.iter().filter_map(|event| event["response"]["id"].as_str()));
    assert_eq!(ids, ["resp_ours"; 3]);
}

#[test]
fn no_keep_alive_is_put_inside_an_event() {
    let mut keep_alive = KeepAlive::new(Api::Chat, Time::ZERO);
    keep_alive.pass("data: the start of a long event".into(), false, Time::ZERO);
    assert!(keep_alive.next("", "", keep_alive.due()).is_empty());
}

#[test]
fn a_response_that_began_after_a_comment_is_not_announced_again() {
    let mut keep_alive = KeepAlive::new(Api::Responses, Time::ZERO);
    keep_alive.pass(format!(": working\n\n{}", event(json!({"type": "response.created"}))).into(), false, Time::ZERO);
    assert!(keep_alive.next("resp_1", "m", Time::ZERO).starts_with(b"event: keepalive"));
}
