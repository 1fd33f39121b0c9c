//! Tests of metering and forwarding responses, and the helpers that the submodules share.

mod bodies;
mod dialects;
mod estimates;
mod silence;
mod usage_filter;

use std::time::Duration;

use llmgw_config::settings::Timeouts;
use proptest::{prelude::*, sample::Index};
use serde_json::{Value, json};

use super::{sse::MAX_EVENT_BYTES, *};
use crate::{
    Api, Error, Time,
    request::{Request, Withheld},
};

const EVENTS: &str = "text/event-stream; charset=utf-8";
const JSON: &str = "application/json";

/// File, API, and the prompt and completion tokens that the engine reported in it.
type Recording = (&'static str, Api, Option<(u64, u64)>);

const RECORDINGS: &[Recording] = &[
    ("vllm/chat-stream.sse", Api::Chat, None),
    ("vllm/chat-stream-usage.sse", Api::Chat, Some((33, 8))),
    ("vllm/chat-stream-continuous-usage.sse", Api::Chat, Some((33, 8))),
    ("vllm/tool-stream-required.sse", Api::Chat, Some((34, 60))),
    ("vllm/completions-stream.sse", Api::Completions, None),
    ("vllm/completions-stream-usage.sse", Api::Completions, Some((5, 5))),
    ("vllm/messages-stream.sse", Api::Messages, Some((33, 8))),
    ("vllm/responses-stream.sse", Api::Responses, Some((33, 16))),
    ("vllm/chat.json", Api::Chat, Some((33, 8))),
    ("vllm/completions.json", Api::Completions, Some((5, 5))),
    ("vllm/messages.json", Api::Messages, Some((33, 8))),
    ("vllm/responses.json", Api::Responses, Some((33, 16))),
    ("llamacpp/chat-stream.sse", Api::Chat, Some((33, 8))),
    ("llamacpp/chat-stream-usage.sse", Api::Chat, Some((33, 8))),
    ("llamacpp/chat-stream-continuous-usage.sse", Api::Chat, Some((33, 8))),
    ("llamacpp/tool-stream-required.sse", Api::Chat, Some((178, 31))),
    ("llamacpp/completions-stream.sse", Api::Completions, Some((5, 5))),
    ("llamacpp/completions-stream-usage.sse", Api::Completions, Some((5, 5))),
    ("llamacpp/messages-stream.sse", Api::Messages, Some((33, 8))),
    ("llamacpp/responses-stream.sse", Api::Responses, Some((33, 16))),
    ("llamacpp/chat.json", Api::Chat, Some((33, 8))),
    ("llamacpp/completions.json", Api::Completions, Some((5, 5))),
    ("llamacpp/messages.json", Api::Messages, Some((33, 8))),
    ("llamacpp/responses.json", Api::Responses, Some((33, 16))),
];

fn recording(name: &str) -> String {
    std::fs::read_to_string(format!("{}/recordings/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn expecting(api: Api) -> ExpectedResponse {
    let request = Request::read(api, br#"{"model":"m","stream":true}"#.into(), &[]).unwrap();
    ExpectedResponse { prompt_tokens: 99, ..ExpectedResponse::of(&request) }
}

fn withholding_usage(api: Api) -> ExpectedResponse {
    ExpectedResponse { withheld: Withheld { final_usage: true, ..Withheld::default() }, ..expecting(api) }
}

fn awaiting(expected: ExpectedResponse, timeouts: &Timeouts) -> ResponseReader {
    ResponseReader::new(expected, Deadlines::new(timeouts, expected.stream, Time::ZERO))
}

fn begin(expected: ExpectedResponse, status: u16, content_type: &str) -> (ResponseReader, Step) {
    let mut reader = awaiting(expected, &Timeouts::default());
    let step = reader.on_head(EngineHead::new(status, content_type), false, Time::ZERO);
    (reader, step)
}

fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

/// The usage of an unfinished stream after `events`, as when its client disconnects.
fn usage_after(expected: ExpectedResponse, events: &str) -> Usage {
    let (mut reader, _) = begin(expected, 200, EVENTS);
    reader.on_body(events.into(), false, Time::ZERO);
    reader.usage()
}

#[derive(Debug, PartialEq)]
struct Delivered {
    body: String,
    ending: Ending,
    usage: Usage,
}

/// Feeds a 200 response to a reader, with `body` split at the byte offsets `cuts`.
fn deliver(expected: ExpectedResponse, content_type: &str, body: &str, cuts: &[usize]) -> Delivered {
    let (mut reader, _) = begin(expected, 200, content_type);
    let mut out = Vec::new();
    let mut start = 0;
    for &cut in cuts {
        out.extend(reader.on_body(body.as_bytes()[start..cut].to_vec(), false, Time::ZERO).body);
        start = cut;
    }
    let last = reader.on_body(body.as_bytes()[start..].to_vec(), true, Time::ZERO);
    out.extend(last.body);
    Delivered { body: String::from_utf8(out).unwrap(), ending: last.ending.unwrap(), usage: reader.usage() }
}

fn type_of(name: &str) -> &'static str {
    if name.ends_with(".sse") { EVENTS } else { JSON }
}

fn token(index: u32, finish: Option<&str>) -> String {
    format!(
        "data: {}\n\n",
        json!({"choices": [{"index": index, "delta": {"content": "é"}, "finish_reason": finish}], "usage": null})
    )
}

fn last_event(body: &str) -> Value {
    serde_json::from_str(body.rsplit_once("data: ").unwrap().1).unwrap()
}

const USAGE_ONLY: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\"completion_tokens\":2}}\n\n";
const DONE: &str = "data: [DONE]\n\n";

#[test]
fn recorded_responses_pass_unchanged_and_give_their_usage() {
    for &(name, api, reported) in RECORDINGS {
        let body = recording(name);
        let Delivered { body: out, ending, usage } = deliver(expecting(api), type_of(name), &body, &[]);
        assert_eq!((out, ending), (body, Ending::Complete), "{name}");
        let seen = if api == Api::Chat { 8 } else { 5 };
        assert_eq!((usage.prompt, usage.completion), reported.unwrap_or((99, seen)), "{name}");
        assert_eq!(usage.estimated, reported.is_none(), "{name}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn any_chunking_of_a_recording_gives_the_same_bytes_and_usage(
        cuts in prop::collection::vec(any::<Index>(), 0..200),
        withhold_usage: bool,
        line_ending in prop::sample::select(&["\n", "\r\n", "\r"][..]),
    ) {
        for &(name, api, _) in RECORDINGS {
            let body = recording(name).replace('\n', line_ending);
            let expected = ExpectedResponse { withheld: Withheld { final_usage: withhold_usage, running_usage: withhold_usage, ..Withheld::default() }, ..expecting(api) };
            let mut cuts: Vec<usize> = cuts.iter().map(|cut| cut.index(body.len() + 1)).collect();
            cuts.sort_unstable();
            prop_assert_eq!(deliver(expected, type_of(name), &body, &cuts), deliver(expected, type_of(name), &body, &[]), "{}", name);
        }
    }
}

#[test]
fn every_split_of_every_framing_withholds_exactly_the_usage_event() {
    let expected = withholding_usage(Api::Chat);
    let before = format!(": ping\n\n{}{}", token(0, None), token(0, Some("stop")));
    let after = DONE;
    for (ending, field) in [("\n", "data: "), ("\r\n", "data: "), ("\r", "data:"), ("\r\n", "data:")] {
        let framed = |text: &str| text.replace('\n', ending).replace("data: ", field);
        let body = framed(&format!("{before}{USAGE_ONLY}{after}"));
        let every_byte: Vec<usize> = (0..body.len()).collect();
        for cuts in every_byte.chunks(1).chain([every_byte.as_slice()]) {
            let delivered = deliver(expected, EVENTS, &body, cuts);
            assert_eq!(delivered.body, framed(&format!("{before}{after}")));
            assert_eq!(delivered.usage, Usage { prompt: 7, cached: None, completion: 2, ..Usage::default() });
        }
    }
}

#[test]
fn usage_beside_choices_is_never_dropped_or_summed() {
    let expected = withholding_usage(Api::Completions);
    let body = recording("llamacpp/completions-stream-usage.sse");
    assert_eq!(deliver(expected, EVENTS, &body, &[]).body, body);
    let running = deliver(expected, EVENTS, &recording("vllm/chat-stream-continuous-usage.sse"), &[]);
    assert_eq!((running.body.matches("\"usage\"").count(), running.usage.completion), (9, 8));
}

#[test]
fn usage_is_read_only_from_the_top_level_of_a_json_body() {
    let body = r#"{"a":"usage","b":{"usage":{"prompt_tokens":1}},"usage" : {"total_tokens":5,"x":"}\""},"c":"\"usage\":{}","d":{}}"#;
    for cut in 0..body.len() {
        assert_eq!(deliver(expecting(Api::Rerank), JSON, body, &[cut]).usage.prompt, 5);
    }
}

#[test]
fn a_stream_with_several_choices_runs_past_the_first_finish() {
    let expected = ExpectedResponse { sequences: 2, ..expecting(Api::Chat) };
    let early = token(0, Some("stop")) + &token(1, None);
    assert_eq!(deliver(expected, EVENTS, &early, &[]).ending, Ending::Failed(Error::Truncated));
    let whole = early + &token(1, Some("stop"));
    let delivered = deliver(expected, EVENTS, &whole, &[]);
    assert_eq!((delivered.body, delivered.ending, delivered.usage.completion), (whole, Ending::Complete, 3));
}

#[test]
fn an_abandoned_stream_is_charged_for_what_it_used() {
    let (mut reader, _) = begin(expecting(Api::Chat), 200, EVENTS);
    reader.on_body(token(0, None).repeat(200).into(), false, Time::ZERO);
    assert_eq!(reader.ending_so_far(), None);
    assert_eq!(
        reader.usage(),
        Usage { prompt: 99, cached: None, completion: 200, estimated: true, ..Usage::default() }
    );
}

#[test]
fn a_stream_that_stops_early_ends_in_an_error_not_in_done() {
    let delivered = deliver(expecting(Api::Chat), EVENTS, &(token(0, None) + "data: {\"choi"), &[]);
    assert!(delivered.body.starts_with(&(token(0, None) + "data: {\"error\"")), "{}", delivered.body);
    assert_eq!(last_event(&delivered.body)["error"]["code"], "stream_truncated");
    assert_eq!((delivered.usage.completion, delivered.usage.estimated), (1, true));
}

#[test]
fn a_closing_event_needs_no_blank_line() {
    let body = token(0, None) + "data: [DONE]";
    let delivered = deliver(expecting(Api::Chat), EVENTS, &body, &[]);
    assert_eq!((delivered.body, delivered.ending), (body, Ending::Complete));
}

#[test]
fn an_error_event_makes_the_stream_a_failure() {
    let body = token(0, None) + "data: {\"error\":{\"message\":\"boom\"}}\n\n" + DONE;
    let delivered = deliver(expecting(Api::Chat), EVENTS, &body, &[]);
    assert_eq!(delivered.body, body);
    assert_eq!(delivered.ending, Ending::EngineError { status: 502, code: "engine_stream_error" });
    assert_eq!((delivered.usage.completion, delivered.usage.estimated), (1, true));
}

#[test]
fn an_error_event_before_the_first_token_becomes_the_status() {
    let (mut reader, _) = begin(expecting(Api::Chat), 200, EVENTS);
    let step = reader.on_body("data: {\"error\":{\"message\":\"bad\",\"code\":400}}\n\n".into(), false, Time::ZERO);
    assert!(matches!(step.opening, Some(Opening::Error(error)) if error.status == 400));
    assert_eq!(step.ending, Some(Ending::EngineError { status: 400, code: "engine_rejected" }));
}

#[test]
fn an_endless_event_is_passed_on_instead_of_held() {
    let (mut reader, _) = begin(expecting(Api::Chat), 200, EVENTS);
    let passed: usize =
        (0..6).map(|_| reader.on_body(vec![b'x'; MAX_EVENT_BYTES / 4], false, Time::ZERO).body.len()).sum();
    assert_eq!(passed, MAX_EVENT_BYTES / 4 * 6);
    assert!(reader.interrupt(Error::ShuttingDown).body.starts_with(b"\n\ndata: "));
}

#[test]
fn headers_wait_for_the_first_token() {
    let (mut reader, step) = begin(expecting(Api::Chat), 200, EVENTS);
    let preamble = ": ping\n\ndata: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
    assert_eq!((step, reader.on_body(preamble.into(), false, Time::from_secs(5))), (Step::default(), Step::default()));
    assert_eq!(reader.next_wakeup(), Time::from_secs(120));
    let step = reader.on_body(token(0, None).into(), false, Time::from_secs(6));
    assert_eq!((step.opening, step.body), (Some(Opening::Events), (preamble.to_owned() + &token(0, None)).into()));
}

#[test]
fn sse_comments_do_not_reset_the_idle_timeout() {
    let (mut reader, _) = begin(expecting(Api::Messages), 200, EVENTS);
    reader.on_body("data: {\"type\":\"content_block_delta\"}\n\n".into(), false, Time::from_secs(1));
    reader.on_body(": ping\n\n".into(), false, Time::from_secs(50));
    assert_eq!(reader.next_wakeup(), Time::from_secs(61));
    let event = String::from_utf8(reader.on_time(Time::from_secs(61), || Time::ZERO).body).unwrap();
    assert!(event.starts_with("event: error\n"));
    assert_eq!(last_event(&event)["error"]["code"], "idle_timeout");
}

#[test]
fn only_the_total_timeout_applies_without_a_stream() {
    let mut reader = awaiting(ExpectedResponse { stream: false, ..expecting(Api::Chat) }, &Timeouts::default());
    let hour = Duration::from_secs(3600);
    assert_eq!(reader.next_wakeup(), hour);
    assert_eq!(reader.on_time(hour, || Time::MAX), Step::refusal(Error::TotalTimeout(hour)));
}

#[test]
fn engine_errors_take_the_shape_of_the_api_that_was_called() {
    let restated = |api, status, body: &str| {
        let (mut reader, _) = begin(expecting(api), status, "text/plain");
        let Some(Opening::Error(error)) = reader.on_body(body.into(), true, Time::ZERO).opening else {
            panic!("not restated")
        };
        assert_eq!((error.status, reader.usage()), (status, Usage::default()));
        serde_json::from_slice::<Value>(&error.body(Api::dialect(api))).unwrap()
    };
    for engine in ["vllm", "llamacpp"] {
        let chat = restated(Api::Chat, 400, &recording(&format!("{engine}/error-context-too-long.json")));
        assert_eq!(chat["error"]["code"], "context_length_exceeded");
        assert!(chat["error"]["message"].as_str().unwrap().contains("2048"));
        let messages =
            restated(Api::Messages, 400, &recording(&format!("{engine}/error-messages-context-too-long.json")));
        assert_eq!((&messages["type"], &messages["error"]["type"]), (&json!("error"), &json!("invalid_request_error")));
        let missing = restated(Api::Chat, 404, &recording(&format!("{engine}/error-no-route.json")));
        assert!(missing["error"]["message"].as_str().unwrap().ends_with("Not Found"));
    }
    assert_eq!(restated(Api::Chat, 400, r#"{"object":"error","message":"flat"}"#)["error"]["message"], "flat");
    let plain = restated(Api::Chat, 503, "upstream is \"busy\"\n");
    assert_eq!(
        (&plain["error"]["message"], &plain["error"]["code"]),
        (&json!("upstream is \"busy\""), &json!("engine_busy"))
    );
}

#[test]
fn an_engine_that_lacks_the_model_is_at_fault_and_not_the_client() {
    let (mut reader, _) = begin(expecting(Api::Chat), 404, "application/json");
    let refusal = json!({"error": {"message": "The model `m` does not exist.", "param": "model", "code": 404}});
    let ending = reader.on_body(refusal.to_string().into(), true, Time::ZERO).ending.unwrap();
    assert_eq!(ending, Ending::EngineError { status: 502, code: "engine_lacks_model" });
    assert_eq!(crate::dispatch::Outcome::of(&ending), crate::dispatch::Outcome::TurnedAway);
}
