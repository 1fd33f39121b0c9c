//! Tests that usage which the gateway requested for itself is stripped from the response.

use super::*;

/// Reduces each event to its field names and its `choices`, which are the same in two recordings of one response.
fn shape_of(stream: &str) -> Vec<Value> {
    let events = stream.split("data: ").filter_map(|data| serde_json::from_str::<Value>(data).ok());
    let shape = |event: Value| {
        let mut names = Vec::from_iter(event.as_object().unwrap().keys());
        names.sort();
        json!([names, event["choices"]])
    };
    events.map(shape).collect()
}

#[test]
fn stripping_injected_usage_gives_the_stream_that_the_engine_sends_by_default() {
    let withheld = Withheld { final_usage: true, running_usage: true, ..Withheld::default() };
    for (asked, unasked) in [
        ("vllm/chat-stream-continuous-usage.sse", "vllm/chat-stream.sse"),
        ("llamacpp/chat-stream-usage.sse", "llamacpp/chat-stream.sse"),
    ] {
        let delivered = deliver(ExpectedResponse { withheld, ..expecting(Api::Chat) }, EVENTS, &recording(asked), &[]);
        assert_eq!(shape_of(&delivered.body), shape_of(&recording(unasked)), "{asked}");
    }
}

#[test]
fn a_client_that_asked_for_usage_gets_it_once() {
    let expected =
        ExpectedResponse { withheld: Withheld { running_usage: true, ..Withheld::default() }, ..expecting(Api::Chat) };
    let delivered = deliver(expected, EVENTS, &recording("vllm/chat-stream-continuous-usage.sse"), &[]);
    assert_eq!(delivered.body.matches("\"usage\"").count(), 1);
    let only_count =
        token(0, None) + &event(json!({"usage": {"prompt_tokens": 1}, "choices": [{"finish_reason": "stop"}]}));
    assert_eq!(deliver(expected, EVENTS, &only_count, &[]).body, only_count);
}

#[test]
fn running_timings_are_removed_and_final_timings_are_kept() {
    let expected =
        ExpectedResponse { withheld: Withheld { timings: true, ..Withheld::default() }, ..expecting(Api::Completions) };
    let last = event(json!({"choices": [{"finish_reason": "stop"}], "timings": {"predicted_n": 2}}));
    let running = "id: 1\ndata: {\"timings\": {\"predicted_n\":1} , \"choices\":[{\"text\":\"a\"}]}\n\n";
    let delivered = deliver(expected, EVENTS, &format!("{running}{last}"), &[]);
    assert_eq!(delivered.body, format!("id: 1\ndata: {{ \"choices\":[{{\"text\":\"a\"}}]}}\n\n{last}"));
}

#[test]
fn a_finish_event_waits_at_most_200_ms_for_the_usage_event() {
    let (mut reader, _) = begin(withholding_usage(Api::Chat), 200, EVENTS);
    assert!(reader.on_body(token(0, Some("stop")).into(), false, Time::ZERO).body.is_empty());
    assert_eq!(reader.next_wakeup(), Duration::from_millis(200));
    assert_eq!(reader.on_time(reader.next_wakeup(), || Time::ZERO).body, token(0, Some("stop")).as_bytes());
    let late = event(json!({"choices": [], "usage": {"prompt_tokens": 1}, "citations": ["a"]}));
    assert_eq!(
        reader.on_body(late.into(), false, Time::from_secs(1)).body,
        event(json!({"choices": [], "citations": ["a"]})).as_bytes()
    );
}

#[test]
fn final_usage_beside_an_empty_choice_is_kept_and_counts_for_all_choices() {
    let withheld = Withheld { running_usage: true, ..Withheld::default() };
    let expected = ExpectedResponse { withheld, sequences: 2, ..expecting(Api::Chat) };
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 40});
    let last = event(json!({"choices": [{"index": 0, "delta": {}}], "usage": usage}));
    let stream = [token(0, Some("stop")), token(1, Some("stop")), last].concat();
    let delivered = deliver(expected, EVENTS, &stream, &[]);
    assert_eq!((delivered.body, delivered.usage.completion, delivered.usage.estimated), (stream, 40, false));
}
