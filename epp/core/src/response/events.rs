//! What the events of a stream mean, in each of the three APIs.

use super::{
    engine_error,
    sse::{self, Event},
    usage::Reported,
};
use crate::{
    Error,
    json::{Cursor, Kind},
};

/// What a stream has shown so far.
#[derive(Debug, Default)]
pub(super) struct Tally {
    /// Events with data. Comments keep a connection alive, but they are not progress.
    pub(super) events: u64,
    /// Pieces of output. An engine sends about one token in each.
    pub(super) tokens: u64,
    pub(super) finished_choices: u32,
    /// The stream's closing event came.
    pub(super) closed: bool,
    /// The data of the first error event.
    pub(super) engine_error: Option<Vec<u8>>,
    /// The latest event could not be read, so it may have been the closing one.
    pub(super) lost_track: bool,
    pub(super) reported: Reported,
}

#[derive(Default)]
struct Meaning<'a> {
    kind: &'a str,
    choices: u32,
    tokens: u64,
    finished_choices: u32,
    usage: Option<&'a str>,
    is_error: bool,
}

impl Tally {
    /// Returns whether the event holds usage and nothing else.
    pub(super) fn count(&mut self, event: Event<'_>) -> bool {
        let data = match event {
            Event::Whole(bytes) => sse::data_of(bytes),
            Event::Oversized => {
                (self.events, self.tokens, self.lost_track) = (self.events + 1, self.tokens + 1, true);
                return false;
            }
        };
        let Some(data) = data else { return false };
        self.events += 1;
        self.lost_track = false;
        if data.trim_ascii() == b"[DONE]" {
            self.closed = true;
            return false;
        }
        let mut meaning = Meaning::default();
        let text = sse::text_of(&data);
        if meaning.read(&mut Cursor::new(&text)).is_err() {
            // Whatever it is, the client should not have to wait for it.
            self.tokens += 1;
            return false;
        }
        let is_delta = meaning.kind == "content_block_delta" || meaning.kind.ends_with(".delta");
        self.tokens += meaning.tokens + u64::from(is_delta);
        self.finished_choices = self.finished_choices.saturating_add(meaning.finished_choices);
        self.closed |= matches!(meaning.kind, "message_stop" | "response.completed" | "response.incomplete");
        if meaning.is_error || matches!(meaning.kind, "error" | "response.failed") {
            self.engine_error.get_or_insert_with(|| data[..data.len().min(engine_error::MAX_BODY_BYTES)].to_vec());
        }
        let has_usage = meaning.usage.is_some_and(|usage| self.reported.update(usage.as_bytes()));
        has_usage && meaning.choices == 0 && !meaning.is_error
    }
}

impl<'a> Meaning<'a> {
    fn read(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Error> {
        cursor.object(|cursor, key, _| {
            match (key.raw, cursor.peek()) {
                ("type", Kind::String) => self.kind = cursor.string()?.raw,
                ("choices", Kind::Array) => cursor.array(|cursor| self.read_choice(cursor))?,
                ("usage", Kind::Object) => self.usage = Some(cursor.raw_value()?),
                ("message" | "response", Kind::Object) => self.read_envelope(cursor)?,
                ("error", _) => self.is_error |= cursor.raw_value()? != "null",
                ("object", _) => self.is_error |= cursor.raw_value()? == "\"error\"",
                _ => cursor.skip()?,
            }
            Ok(())
        })
    }

    fn read_envelope(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Error> {
        cursor.object(|cursor, key, _| {
            let value = cursor.raw_value()?;
            if key.raw == "usage" && value != "null" {
                self.usage = Some(value);
            }
            Ok(())
        })
    }

    fn read_choice(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Error> {
        let mut has_output = false;
        cursor.object(|cursor, key, _| {
            match (key.raw, cursor.peek()) {
                ("delta", Kind::Object) => cursor.object(|cursor, key, _| {
                    has_output |= is_something(cursor.raw_value()?) && key.raw != "role";
                    Ok(())
                })?,
                ("text", _) => has_output |= is_something(cursor.raw_value()?),
                ("finish_reason", _) => self.finished_choices += u32::from(is_something(cursor.raw_value()?)),
                _ => cursor.skip()?,
            }
            Ok(())
        })?;
        self.choices += 1;
        self.tokens += u64::from(has_output);
        Ok(())
    }
}

pub(super) fn is_something(value: &str) -> bool {
    !matches!(value, "null" | "\"\"" | "[]" | "{}")
}
