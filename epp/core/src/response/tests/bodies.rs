//! Tests of compressed, mislabelled and truncated responses, and of engine errors, including those with status 200.

use std::io::Write;

use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};

use super::*;
use crate::{Dialect, ErrorReply};

/// Feeds `body` to a reader in chunks of `piece` bytes. Returns all the steps merged into one, and the reader.
fn read(head: EngineHead<'_>, body: &[u8], piece: usize) -> (Step, ResponseReader) {
    let mut reader = awaiting(expecting(Api::Chat), &Timeouts::default());
    let mut all = reader.on_head(head, false, Time::ZERO);
    for chunk in body.chunks(piece).map(Some).chain([None]) {
        let step = reader.on_body(chunk.unwrap_or_default().into(), chunk.is_none(), Time::ZERO);
        all = Step { opening: all.opening.or(step.opening), body: [all.body, step.body].concat(), ending: step.ending };
        if all.ending.is_some() {
            break;
        }
    }
    (all, reader)
}

fn error_of(step: Step) -> ErrorReply {
    let Some(Opening::Error(error)) = step.opening else { panic!("no error in {step:?}") };
    *error
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_200_that_holds_only_an_error_is_a_failure() {
    for (body, status) in [
        (r#"{"error": {"message": "upstream failed", "code": 502}}"#, 502),
        (
            r#"  {"id":"a","error":{"message":"upstream failed","code":"429"},"choices":[],"usage":{"prompt_tokens":9}}"#,
            429,
        ),
        (r#"{"error":"upstream failed"}"#, 502),
        (r#"{"object":"error","message":"upstream failed","code":400}"#, 400),
        (r#"{"type":"error","error":{"type":"overloaded_error","message":"upstream failed"}}"#, 503),
        (r#"{"error":{"message":"upstream failed","code":401}}"#, 502),
    ] {
        for (content_type, piece) in [(JSON, 1), (JSON, 999), (EVENTS, 5)] {
            let (step, reader) = read(EngineHead::new(200, content_type), body.as_bytes(), piece);
            let error = error_of(step);
            assert_eq!((error.status, &*error.message, reader.usage()), (status, "upstream failed", Usage::default()));
        }
    }
    for body in [
        r#"{"error":null,"output":[],"object":"response"}"#,
        r#"{"error":"","choices":[]}"#,
        r#"{"choices":[{"message":{"content":"{\"error\":{}}","error":{"a":1}}}],"model":"error"}"#,
    ] {
        assert_eq!(deliver(expecting(Api::Chat), JSON, body, &[9]).ending, Ending::Complete, "{body}");
    }
}

#[test]
fn a_compressed_response_is_parsed_and_forwarded_decompressed() {
    let stream = token(0, Some("stop")) + USAGE_ONLY + DONE;
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
    zlib.write_all(stream.as_bytes()).unwrap();
    let members = [gzip(&stream[..30]), gzip(&stream[30..])].concat();
    for (encoding, bytes) in
        [("gzip", gzip(&stream)), ("identity, X-GZIP", members), ("deflate", zlib.finish().unwrap())]
    {
        for piece in [1, 999] {
            let (step, reader) =
                read(EngineHead { content_encoding: encoding, ..EngineHead::new(200, EVENTS) }, &bytes, piece);
            assert_eq!(
                (step.body, reader.usage().prompt, reader.replaces_content_headers()),
                (stream.clone().into(), 7, true)
            );
        }
    }
    let refusal = EngineHead { content_encoding: "gzip", ..EngineHead::new(400, JSON) };
    assert_eq!(error_of(read(refusal, &gzip(r#"{"error":{"message":"no"}}"#), 7).0).message, "no");
    assert_eq!(error_of(read(refusal, b"not gzip at all", 7).0).message, "The engine answered 400.");
    let unknown = EngineHead { content_encoding: "compress", ..EngineHead::new(200, JSON) };
    assert_eq!(read(unknown, b"?", 1).0, Step::refusal(Error::UnreadableAnswer));
}

#[test]
fn a_stream_is_detected_from_its_body_regardless_of_content_type() {
    let stream = token(0, Some("stop")) + USAGE_ONLY + DONE;
    for (content_type, mark) in [("", ""), (JSON, ""), (" Text/Event-Stream ;a=b", ""), (EVENTS, "\u{feff}")] {
        let (step, reader) = read(EngineHead::new(200, content_type), format!("{mark}{stream}").as_bytes(), 1);
        assert_eq!((step.opening, step.body, reader.usage().prompt), (Some(Opening::Events), stream.clone().into(), 7));
    }
}

#[test]
fn retry_after_is_read_as_seconds_or_a_date_and_capped_at_a_minute() {
    for (given, sent) in [("7", "7"), ("3600", "60"), ("Thu, 01 Jan 1970 00:00:30 GMT", "30"), ("soon", "1")] {
        let error = error_of(read(EngineHead { retry_after: given, ..EngineHead::new(429, JSON) }, b"", 1).0);
        assert!(error.headers().any(|header| header == ("retry-after", sent.into())), "{given}");
    }
}

#[test]
fn a_responses_stream_that_fails_ends_with_response_failed() {
    let begun = event(json!({"type": "response.created", "response": {"id": "resp_1"}}))
        + &event(json!({"type": "response.output_text.delta", "delta": "a"}));
    for (rest, message) in [
        (String::new(), "The engine ended its answer early."),
        (event(json!({"type": "error", "message": "boom", "code": "x"})), "boom"),
        (event(json!({"error": {"message": "boom"}})) + DONE, "boom"),
        (event(json!({"type": "response.failed", "response": {"id": "resp_1", "error": {"message": "boom"}}})), "boom"),
    ] {
        let delivered = deliver(expecting(Api::Responses), EVENTS, &(begun.clone() + &rest), &[]);
        let last = last_event(&delivered.body);
        let told = [&last["type"], &last["response"]["id"], &last["response"]["error"]["message"]];
        assert_eq!(told, ["response.failed", "resp_1", message]);
        assert_ne!(delivered.ending, Ending::Complete);
    }
}

#[test]
fn a_context_overflow_uses_the_wording_that_each_coding_agent_recognises() {
    let overflow = error_of(read(EngineHead::new(400, JSON), br#"{"message":"maximum context length is 8"}"#, 99).0);
    let told = |api| last_event(str::from_utf8(&overflow.event(api, Default::default())).unwrap());
    assert_eq!(told(Api::Responses)["response"]["error"]["code"], "context_length_exceeded");
    assert!(told(Api::Messages)["error"]["message"].as_str().unwrap().starts_with("prompt is too long"));
    let inner: Value = serde_json::from_str(told(Api::Chat)["error"]["message"].as_str().unwrap()).unwrap();
    assert_eq!(inner["error"]["code"], "context_length_exceeded");
    let plain: Value = serde_json::from_slice(&overflow.body(Dialect::OpenAi)).unwrap();
    assert_eq!(plain["error"]["message"], "maximum context length is 8");
}

#[test]
fn a_plain_response_that_ends_inside_its_json_is_a_failure() {
    let delivered = deliver(expecting(Api::Chat), JSON, r#"{"choices":[{"text":"cut sh"#, &[]);
    assert_eq!(delivered.ending, Ending::Failed(Error::Truncated));
}
