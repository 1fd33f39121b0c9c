//! Fuzzes the metering of an engine's response, and the Relay that joins the responses of several engines.

use std::sync::Arc;

use fastrand::Rng;
use llmgw_config::Settings;
use llmgw_epp_core::{
    Api, Time,
    request::{Request, Withheld},
    response::{Deadlines, Ending, EngineHead, ExpectedResponse, Relay, ResponseReader, Step, Usage},
};
use serde::de::IgnoredAny;

use crate::{parts, picker::Picker};

const EVENTS: &str = "text/event-stream";
const CHAT: &[u8] = br#"{"model":"m","stream":true,"max_tokens":9,"messages":[{"role":"user","content":"a"}]}"#;

/// A reply that has received the engine's response headers.
fn reply_after_headers(content_type: &str, status: u16, withhold_usage: bool) -> ResponseReader {
    let withheld = Withheld { final_usage: withhold_usage, running_usage: withhold_usage, ..Withheld::default() };
    let expected =
        ExpectedResponse { withheld, ..ExpectedResponse::of(&Request::read(Api::Chat, CHAT.into(), &[]).unwrap()) };
    let mut reply = ResponseReader::new(expected, Deadlines::new(&Settings::default().timeouts, true, Time::ZERO));
    reply.on_head(EngineHead::new(status, content_type), false, Time::ZERO);
    reply
}

/// Splits `bytes` into chunks of up to `longest` bytes, each with a flag that marks the last.
fn split_into_chunks(mut bytes: &[u8], longest: usize) -> Vec<(Vec<u8>, bool)> {
    let mut rng = Rng::with_seed(bytes.len() as u64);
    let mut pieces = Vec::new();
    while bytes.len() > longest {
        pieces.push((bytes.split_off(..rng.usize(1..=longest)).unwrap().to_vec(), false));
    }
    pieces.push((bytes.to_vec(), true));
    pieces
}

/// Feeds the response to `reply` in chunks. Returns what the client gets, how it ended and the usage.
fn metered(mut reply: ResponseReader, response: &[u8], longest: usize) -> (Vec<u8>, Ending, Usage) {
    let mut sent = Vec::new();
    for (piece, is_last) in split_into_chunks(response, longest) {
        let Step { body, ending, .. } = reply.on_body(piece, is_last, Time::ZERO);
        sent.extend(body);
        if let Some(ending) = ending {
            return (sent, ending, reply.usage());
        }
    }
    panic!("the answer has no ending");
}

/// The client's bytes and the billed usage must not depend on how the response is split into chunks.
pub(crate) fn stream(response: &[u8]) {
    for (content_type, status, withhold_usage) in
        [(EVENTS, 200, false), (EVENTS, 200, true), ("application/json", 200, false), ("application/json", 400, false)]
    {
        let [whole, small] = [usize::MAX, 7]
            .map(|longest| metered(reply_after_headers(content_type, status, withhold_usage), response, longest));
        // An error in a 200 becomes the status if nothing has been sent yet, which does depend on the chunks.
        if status == 200 && matches!(small.1, Ending::EngineError { .. }) {
            continue;
        }
        assert_eq!(whole, small);
        let unmarked = response.strip_prefix("\u{feff}".as_bytes()).unwrap_or(response);
        // Only a last event that was cut short may be missing.
        let is_unchanged =
            unmarked.strip_prefix(&whole.0[..]).is_some_and(|rest| !rest.windows(2).any(|pair| pair == b"\n\n"));
        assert!(withhold_usage || whole.1 != Ending::Complete || is_unchanged, "it was changed");
        Picker::new().serve(&Request::read(Api::Chat, CHAT.into(), &[]).unwrap(), whole.2);
    }
}

/// The first part is the request, and each further one one engine's response.
pub(crate) fn relay(input: &[u8]) {
    let mut parts = parts(input);
    let Ok(request) = Request::read(Api::Chat, parts.next().unwrap_or_default().into(), &[]) else { return };
    let mut relay = Relay::new(request, Arc::new(Settings::default()));
    let mut reply = reply_after_headers(EVENTS, 200, false);
    'attempts: for response in parts {
        relay.begin_attempt(None);
        reply = reply_after_headers(EVENTS, 200, false);
        for (piece, is_last) in split_into_chunks(response, 60) {
            let (sent, retry) = relay.filter(reply.on_body(piece, is_last, Time::ZERO), &reply);
            relay.work(reply.work());
            if sent.ending.is_some() {
                return assert!(retry.is_none());
            }
            if let Some(retry) = retry {
                serde_json::from_slice::<IgnoredAny>(retry.request.bytes()).unwrap();
                continue 'attempts;
            }
        }
        panic!("an engine's answer ended, and the client would wait for ever");
    }
    assert!(relay.give_up(&reply).ending.is_some());
}
