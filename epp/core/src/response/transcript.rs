//! Records what a relayed stream has sent to its client, so that another engine's events can continue it.

use std::ops::Range;

use serde_json::{Value, json};

use super::{
    Usage,
    events::is_set,
    sse::{self, Piece, Splitter},
};
use crate::{
    Api, Error,
    json::{Cursor, Kind},
};

const PIECE_BYTES: usize = 16 << 10;

/// Passes a relayed stream's events to the client, and records them for a resume.
#[derive(Debug, Default)]
pub(super) struct Transcript {
    splitter: Splitter,
    pub(super) history: StreamHistory,
}

/// What the client has been sent so far, across all attempts.
#[derive(Debug, Default)]
pub(super) struct StreamHistory {
    /// The output text, still JSON-escaped. It is stored in pieces, because one growing string would take several times
    /// its size.
    pub(super) text: Vec<String>,
    /// The tokens that earlier engines generated, which are part of the current engine's prompt.
    pub(super) carried_tokens: u64,
    /// Whether the stream has carried anything but text, such as a tool call, reasoning or an unparsable event. Such a
    /// stream cannot be resumed.
    pub(super) has_non_text: bool,
    pub(super) finished_choices: u32,
    /// The attempt's error event, which is held back in case a retry succeeds. The events after it are dropped.
    pub(super) error: Option<Vec<u8>>,
    has_usage: bool,
    /// The prompt's tokens, if a usage event has given them.
    pub(super) prompt: Option<u64>,
    is_closed: bool,
    /// The first event's `id`, `created` and `model`, as JSON.
    identity: [Option<String>; 3],
}

/// A parsed stream chunk. The ranges are byte offsets in the event's data.
#[derive(Default)]
struct Chunk<'a> {
    identity: [Option<Range<usize>>; 3],
    usage: Option<Range<usize>>,
    text: &'a str,
    has_role: bool,
    has_non_text: bool,
    is_error: bool,
    finished_choices: u32,
}

impl Transcript {
    /// Records `events`, and returns the bytes to send to the client. Only an oversized event or the stream's last
    /// event may be incomplete.
    pub(super) fn pass(&mut self, events: Vec<u8>, is_last: bool) -> Vec<u8> {
        let mut out = Vec::with_capacity(events.len());
        self.splitter.feed(events, |piece| self.history.forward(piece, &mut out));
        let rest = if is_last { self.splitter.take_rest() } else { Vec::new() };
        if sse::data_of(&rest).is_some_and(|data| sse::is_whole_data(&data)) {
            self.history.forward(Piece::Event(&[&rest[..], b"\n\n"].concat()), &mut out);
        }
        out
    }

    /// Returns the blank line that ends a partly sent event, if there is one, so that the gateway can add its own
    /// event.
    pub(super) fn end_of_event(&self) -> &'static [u8] {
        if self.splitter.is_inside_sent_event() { b"\n\n" } else { b"" }
    }

    pub(super) fn begin_attempt(&mut self, carried_tokens: u64) {
        self.splitter = Splitter::default();
        self.history.carried_tokens = carried_tokens;
        self.history.error = None;
    }

    /// Returns the closing events that the stream still lacks. `usage` is set if the client asked for it.
    pub(super) fn closing(&self, api: Api, usage: Option<Usage>) -> Vec<u8> {
        let history = &self.history;
        let (object, mut choice) = match api {
            Api::Chat if !history.is_closed => ("chat.completion.chunk", json!({"index": 0, "delta": {}})),
            Api::Completions if !history.is_closed => ("text_completion", json!({"index": 0, "text": ""})),
            _ => return Vec::new(),
        };
        choice["finish_reason"] = "length".into();
        let [id, created, model] = history.identity.each_ref().map(|json| json.as_deref().unwrap_or("null"));
        let chunk = |rest| {
            format!("data: {{\"id\":{id},\"object\":\"{object}\",\"created\":{created},\"model\":{model},{rest}}}\n\n")
        };
        let finish = (history.finished_choices == 0).then(|| chunk(format!(r#""choices":[{choice}]"#)));
        let usage = usage.filter(|_| !history.has_usage).map(|Usage { prompt, completion, .. }| {
            let counts =
                json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion});
            chunk(format!(r#""choices":[],"usage":{counts}"#))
        });
        finish.into_iter().chain(usage).chain(["data: [DONE]\n\n".into()]).collect::<String>().into()
    }
}

impl StreamHistory {
    /// Records `piece`, and writes the bytes for the client to `out`.
    fn forward(&mut self, piece: Piece<'_>, out: &mut Vec<u8>) {
        let event = match piece {
            _ if self.error.is_some() => return self.record_after_error(&piece),
            Piece::Event(event) => event,
            Piece::LineFeed => return out.push(b'\n'),
            Piece::Oversized { bytes, .. } => {
                self.has_non_text = true;
                return out.extend_from_slice(bytes);
            }
        };
        let data = sse::data_of(event);
        let data = data.as_deref().map(sse::text_of).unwrap_or_default();
        let data = data.trim();
        self.is_closed |= data == "[DONE]";
        if matches!(data, "" | "[DONE]") {
            return out.extend_from_slice(event);
        }
        let mut chunk = Chunk::default();
        let is_read = chunk.read(&mut Cursor::new(data)).is_ok();
        if chunk.is_error {
            self.error = Some(event.into());
            return;
        }
        if !is_read {
            self.has_non_text = true;
            return out.extend_from_slice(event);
        }
        self.note(&chunk, data);
        let is_opening = chunk.has_role && chunk.text.is_empty() && chunk.finished_choices == 0 && !chunk.has_non_text;
        if self.carried_tokens == 0 {
            out.extend_from_slice(event);
        } else if !is_opening {
            out.extend_from_slice(self.rewrite_resumed_event(&chunk, data).as_bytes());
        }
    }

    /// Appends a `response.failed` event to the held error, because a Responses stream reports a failure in two events.
    fn record_after_error(&mut self, piece: &Piece<'_>) {
        if let (Some(error), Piece::Event(event)) = (&mut self.error, piece)
            && event.starts_with(b"event: response.failed")
        {
            error.extend_from_slice(event);
        }
    }

    fn note(&mut self, chunk: &Chunk<'_>, data: &str) {
        match self.text.last_mut().filter(|piece| piece.len() + chunk.text.len() <= PIECE_BYTES) {
            Some(piece) => *piece += chunk.text,
            None => self.text.push(chunk.text.into()),
        }
        self.has_non_text |= chunk.has_non_text;
        self.finished_choices = self.finished_choices.saturating_add(chunk.finished_choices);
        if let Some(usage) = chunk.usage.clone().filter(|_| self.finished_choices > 0) {
            let read =
                serde_json::from_str::<Value>(&data[usage]).ok().and_then(|usage| usage["prompt_tokens"].as_u64());
            self.has_usage = true;
            self.prompt = read.map(|read| read.saturating_sub(self.carried_tokens));
        }
        for (known, place) in self.identity.iter_mut().zip(&chunk.identity).filter(|(known, _)| known.is_none()) {
            *known = place.clone().map(|place| data[place].into());
        }
    }

    /// Rewrites a resumed attempt's event so that it appears to come from the first engine.
    fn rewrite_resumed_event(&self, chunk: &Chunk<'_>, data: &str) -> String {
        let identity =
            chunk.identity.iter().cloned().zip(self.identity.clone()).filter_map(|(at, known)| at.zip(known));
        let usage = chunk.usage.clone().map(|at| (at.clone(), self.corrected_usage(&data[at])));
        let mut edits = Vec::from_iter(identity.chain(usage));
        edits.sort_by_key(|(at, _)| at.start);
        let mut event = String::from("data: ");
        let mut copied = 0;
        for (at, value) in edits {
            event.extend([&data[copied..at.start], &value]);
            copied = at.end;
        }
        event += &data[copied..];
        // Multi-line data is joined into one line, because only the first line would have the `data:` prefix.
        event.replace('\n', " ") + "\n\n"
    }

    /// Corrects a resumed attempt's usage: the carried tokens at the end of its prompt count as output.
    fn corrected_usage(&self, usage: &str) -> String {
        let mut usage: Value = serde_json::from_str(usage).unwrap_or_default();
        let Some((prompt, output)) = usage["prompt_tokens"].as_u64().zip(usage["completion_tokens"].as_u64()) else {
            return usage.to_string();
        };
        let own_prompt = prompt.saturating_sub(self.carried_tokens);
        usage["prompt_tokens"] = own_prompt.into();
        usage["completion_tokens"] = output.saturating_add(self.carried_tokens).into();
        if let Some(cached) = usage.pointer_mut("/prompt_tokens_details/cached_tokens") {
            *cached = cached.as_u64().map(|cached| cached.min(own_prompt)).into();
        }
        usage.to_string()
    }
}

impl<'a> Chunk<'a> {
    fn read(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Error> {
        cursor.object(|cursor, key, _| {
            let kind = cursor.peek();
            if (key.raw, kind) == ("choices", Kind::Array) {
                return cursor.array(|cursor| self.read_choice(cursor));
            }
            let start = cursor.position();
            let value = cursor.raw_value()?;
            let place = Some(start..cursor.position());
            match key.raw {
                "id" => self.identity[0] = place,
                "created" => self.identity[1] = place,
                "model" => self.identity[2] = place,
                "usage" if kind == Kind::Object => self.usage = place,
                "error" => self.is_error |= is_set(value),
                "object" | "type" => self.is_error |= matches!(value, "\"error\"" | "\"response.failed\""),
                _ => {}
            }
            Ok(())
        })
    }

    fn read_choice(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Error> {
        cursor.object(|cursor, key, _| {
            match (key.raw, cursor.peek()) {
                ("delta", Kind::Object) => cursor.object(|cursor, key, _| {
                    match (key.raw, cursor.peek()) {
                        ("content", Kind::String) => self.text = cursor.string()?.raw,
                        ("role", _) => self.has_role = is_set(cursor.raw_value()?),
                        _ => self.has_non_text |= is_set(cursor.raw_value()?),
                    }
                    Ok(())
                })?,
                ("text", Kind::String) => self.text = cursor.string()?.raw,
                ("finish_reason", _) => self.finished_choices += u32::from(is_set(cursor.raw_value()?)),
                _ => cursor.skip()?,
            }
            Ok(())
        })
    }
}
