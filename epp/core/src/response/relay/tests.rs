//! Tests of retrying and resuming a stream across engines.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{
    Api, Time,
    request::Withheld,
    response::{Deadlines, EngineHead, ExpectedResponse},
};

const PROMPT_TOKENS: usize = 10;
const WORDS: [&str; 6] = ["a", " \"b\"", "\n", " é\\", "😀", " data: "];

/// An engine's complete stream, which continues the text in `request`. Each of `WORDS` is one token.
fn stream_for(request: &Value, engine: usize) -> Vec<u8> {
    let so_far = request["messages"][1]["content"].as_str().or(request["prompt"].as_str()).unwrap_or_default();
    let word = |index: usize| WORDS[index % WORDS.len()];
    let known = (0..).find(|count| String::from_iter((0..*count).map(word)) == so_far).unwrap();
    let cap = request["max_tokens"].as_u64().unwrap() as usize;
    let piece = |text: &str, reason: Value| match request["prompt"].is_null() {
        true => json!({"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": reason}]}),
        false => json!({"choices": [{"index": 0, "text": text, "finish_reason": reason}]}),
    };
    let role =
        request["prompt"].is_null().then(|| json!({"choices": [{"delta": {"role": "assistant", "content": null}}]}));
    let usage = json!({"choices": [], "usage": {"prompt_tokens": PROMPT_TOKENS + known, "completion_tokens": cap}});
    let words = (known..known + cap).map(|index| {
        let mut event = piece(word(index), Value::Null);
        event["usage"] = json!({"prompt_tokens": PROMPT_TOKENS + known, "completion_tokens": index + 1 - known});
        event
    });
    let events = role.into_iter().chain(words).chain([piece("", "length".into()), usage]).map(|mut event| {
        event["id"] = format!("engine-{engine}").into();
        event["created"] = engine.into();
        format!("data: {event}\n\n")
    });
    (String::from_iter(events) + "data: [DONE]\n\n").into()
}

struct Received {
    events: Vec<Value>,
    text: String,
    ending: Ending,
    usage: Usage,
    attempts: usize,
}

/// Relays a request. `engine` returns each attempt's bytes, which arrive in chunks of `piece` bytes. The connection
/// breaks after the last chunk.
fn relay(api: Api, body: &Value, piece: usize, engine: impl FnMut(&Value, usize) -> Vec<u8>) -> Received {
    relay_with("relay: {maxResumes: 8}", api, body, piece, engine)
}

fn relay_with(
    settings: &str,
    api: Api,
    body: &Value,
    piece: usize,
    mut engine: impl FnMut(&Value, usize) -> Vec<u8>,
) -> Received {
    let settings = Arc::new(Settings::parse("settings", settings.as_bytes(), crate::SCORER_NAMES).unwrap());
    let mut request = Request::read(api, body.to_string().into(), &[]).unwrap();
    let mut relay = Relay::new(request.clone(), settings.clone());
    let mut sent = Vec::new();
    let mut openings = 0;
    for attempt in 0.. {
        relay.begin_attempt(None);
        let withheld = Withheld { running_usage: true, ..Withheld::default() };
        let expected = ExpectedResponse { prompt_tokens: 1, withheld, ..ExpectedResponse::of(&request) };
        let mut reader = ResponseReader::new(expected, Deadlines::new(&settings.timeouts, true, Time::ZERO));
        reader.on_head(EngineHead::new(200, "text/event-stream"), false, Time::ZERO);
        let bytes = engine(&serde_json::from_slice(request.bytes()).unwrap(), attempt);
        for chunk in bytes.chunks(piece).map(Some).chain([None]) {
            let step = match chunk {
                Some(chunk) => reader.on_body(chunk.into(), false, Time::ZERO),
                None => reader.interrupt(Error::Truncated),
            };
            let (step, retry) = relay.filter(step, &reader);
            openings += usize::from(step.opening.is_some());
            sent.extend(step.body);
            if let Some(ending) = step.ending {
                assert_eq!(openings, 1);
                let text = String::from_utf8(sent).unwrap();
                let data = text.split_terminator("\n\n").map(|event| event.strip_prefix("data: ").unwrap());
                let events =
                    data.filter(|data| *data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect();
                return Received { events, text, ending, usage: relay.usage(reader.usage()), attempts: attempt + 1 };
            }
            if let Some(retry) = retry {
                let replica = ([10, 0, 0, attempt as u8], 80).into();
                relay.policy.after_failure(replica, retry.made_progress, &mut Default::default());
                request = retry.request;
                break;
            }
        }
    }
    unreachable!()
}

fn chat(extra: Value) -> Value {
    let mut body =
        json!({"model": "m", "stream": true, "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]});
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    body
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn wherever_engines_break_off_the_client_gets_one_whole_response(
        cuts in prop::collection::vec(0.0..1.0f64, 0..3), piece in 1..400usize, is_chat: bool,
    ) {
        let completion = json!({"model": "m", "stream": true, "max_tokens": 9, "prompt": ""});
        let (api, mut body) = if is_chat { (Api::Chat, chat(json!({}))) } else { (Api::Completions, completion) };
        body["stream_options"] = json!({"include_usage": true});
        let received = relay(api, &body, piece, |request, attempt| {
            let whole = stream_for(request, attempt);
            whole[..(whole.len() as f64 * cuts.get(attempt).unwrap_or(&1.0)) as usize].into()
        });
        let each = |pointer: &str| Vec::from_iter(received.events.iter().filter_map(|event| event.pointer(pointer)).filter(|value| !value.is_null()));
        let pieces = each(if is_chat { "/choices/0/delta/content" } else { "/choices/0/text" });
        prop_assert_eq!(String::from_iter(pieces.iter().map(|text| text.as_str().unwrap())), String::from_iter(WORDS.into_iter().cycle().take(9)));
        prop_assert!(received.events.iter().all(|event| (&event["id"], &event["created"]) == (&received.events[0]["id"], &received.events[0]["created"])));
        prop_assert_eq!((each("/choices/0/delta/role").len(), each("/choices/0/finish_reason").len()), (usize::from(is_chat), 1));
        prop_assert_eq!(each("/usage/completion_tokens"), [9]);
        prop_assert_eq!((received.ending, received.usage.completion), (Ending::Complete, 9));
        prop_assert_eq!(each("/usage/prompt_tokens"), [received.usage.prompt]);
        prop_assert!(received.usage.prompt == PROMPT_TOKENS as u64);
        prop_assert!(received.text.ends_with("data: [DONE]\n\n") && received.text.matches("[DONE]").count() == 1);
    }
}

#[test]
fn a_stream_that_cannot_be_resumed_safely_ends_with_an_error_event() {
    let event = |delta: Value| format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": delta}]})).into_bytes();
    let attempts = |extra: Value, delta: Value| {
        let received =
            relay(
                Api::Chat,
                &chat(extra),
                1000,
                |_, attempt| if attempt == 0 { event(delta.clone()) } else { Vec::new() },
            );
        assert_eq!(received.events.last().unwrap()["error"]["code"], "stream_truncated");
        assert_eq!((received.events.len(), received.usage.completion), (2, 1));
        received.attempts
    };
    let text = json!({"content": "a"});
    for extra in [
        json!({"n": 2}),
        json!({"prompt_logprobs": 1}),
        json!({"response_format": {"type": "json_object"}}),
        json!({"guided_regex": "a+"}),
        json!({"tool_choice": "required"}),
        json!({"messages": [{"role": "assistant", "content": "a"}]}),
    ] {
        assert_eq!(attempts(extra.clone(), text.clone()), 1, "{extra}");
    }
    for delta in [json!({"tool_calls": [{"index": 0}]}), json!({"reasoning_content": "hm"})] {
        assert_eq!(attempts(json!({}), delta.clone()), 1, "{delta}");
    }
    let harmless = json!({"response_format": {"type": "text"}, "tool_choice": "auto", "echo": false});
    assert_eq!(attempts(harmless, text), 2 + Settings::default().routing.retries);
}

#[test]
fn an_engines_error_event_is_hidden_only_if_another_engine_resumes() {
    for (code, is_continued) in [(500, true), (400, false)] {
        let received = relay(Api::Chat, &chat(json!({})), 50, |request, attempt| {
            let whole = String::from_utf8(stream_for(request, attempt)).unwrap();
            let error = format!("data: {}\n\ndata: [DONE]\n\n", json!({"error": {"code": code}}));
            if attempt > 0 { whole } else { String::from_iter(whole.split_inclusive("\n\n").take(3)) + &error }.into()
        });
        assert_eq!(
            (received.text.contains("error"), received.ending == Ending::Complete),
            (!is_continued, is_continued)
        );
    }
}

#[test]
fn a_stream_is_resumed_although_its_output_has_passed_a_cap_that_the_engine_ignored() {
    let received = relay(Api::Chat, &chat(json!({"n_predict": 2})), 1000, |request, attempt| {
        let whole = String::from_utf8(stream_for(request, attempt)).unwrap();
        if attempt > 0 { whole } else { String::from_iter(whole.split_inclusive("\n\n").take(5)) }.into()
    });
    assert_eq!((received.attempts, received.usage.completion), (2, 9));
}

#[test]
fn the_number_of_resumes_is_limited() {
    let received = relay(Api::Chat, &chat(json!({"max_tokens": 50})), 1000, |request, attempt| {
        String::from_iter(String::from_utf8(stream_for(request, attempt)).unwrap().split_inclusive("\n\n").take(2))
            .into()
    });
    assert_eq!(
        (received.attempts, received.ending, received.usage.completion),
        (9, Ending::Failed(Error::Truncated), 9)
    );
}

#[test]
fn by_default_a_request_on_which_engines_disconnect_is_sent_to_two_engines() {
    for events_before_break in [[0, 2], [2, 0], [2, 2]] {
        let received = relay_with("", Api::Chat, &chat(json!({})), 1000, |request, attempt| {
            let whole = String::from_utf8(stream_for(request, attempt)).unwrap();
            String::from_iter(whole.split_inclusive("\n\n").take(events_before_break[attempt])).into()
        });
        assert_eq!(received.attempts, 2, "{events_before_break:?}");
    }
}
