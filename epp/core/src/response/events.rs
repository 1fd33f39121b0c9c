//! Parses one event of a stream, in any of the APIs.

use std::ops::Range;

use super::{
    counts::Counts,
    meter::Meter,
    output::{Output, tokens_in},
};
use crate::{
    Error,
    json::{Cursor, Kind},
};

/// What the gateway needs to know about one stream event.
#[derive(Debug, Default)]
pub(super) struct ParsedEvent<'a> {
    /// Its `type`, in the Messages and Responses APIs.
    pub(super) kind: &'a str,
    /// The index of its last choice. `None` if it has no choices.
    pub(super) choice: Option<usize>,
    pub(super) finishes_choice: bool,
    /// Every choice had finished before this event. Some proxies put the final usage beside an empty choice.
    pub(super) follows_last_finish: bool,
    pub(super) is_error: bool,
    /// The byte ranges of the `usage` and `timings` members, from the key to the end of the value.
    pub(super) usage_member: Option<Range<usize>>,
    pub(super) timings_member: Option<Range<usize>>,
    /// The `id` of a Responses event's `response`, as it stands in the JSON.
    pub(super) response_id: Option<&'a str>,
    counts: Counts,
    timings: Counts,
    /// Whether this is llama.cpp's `prompt_progress` event, whose timings may belong to an earlier request.
    is_progress: bool,
    /// The estimated tokens in a top-level `delta`.
    delta_tokens: u64,
}

impl<'a> ParsedEvent<'a> {
    /// Parses an event's data, and records its output and token counts in `meter`.
    pub(super) fn read(data: &'a str, meter: &mut Meter) -> Result<Self, Error> {
        let mut parsed = Self { follows_last_finish: meter.have_all_finished(), ..Self::default() };
        Cursor::new(data).object(|cursor, key, start| parsed.read_member(cursor, key.raw, start, meter))?;
        parsed.report_to(meter);
        Ok(parsed)
    }

    pub(super) fn ends_response(&self) -> bool {
        matches!(self.kind, "response.completed" | "response.incomplete")
    }

    /// Whether the event exists only to carry usage.
    pub(super) fn is_usage_alone(&self) -> bool {
        self.usage_member.is_some() && self.choice.is_none() && self.kind.is_empty() && !self.is_error
    }

    /// Whether this is an event that engines send only after the prefill.
    pub(super) fn follows_prefill(&self) -> bool {
        (self.choice.is_some() && !self.is_progress)
            || matches!(self.kind, "message_start" | "response.output_item.added")
    }

    fn read_member(
        &mut self,
        cursor: &mut Cursor<'a>,
        key: &str,
        start: usize,
        meter: &mut Meter,
    ) -> Result<(), Error> {
        match (key, cursor.peek()) {
            ("type", Kind::String) => {
                self.kind = cursor.string()?.raw;
                self.is_error |= matches!(self.kind, "error" | "response.failed");
            }
            ("choices", Kind::Array) => cursor.array(|cursor| self.read_choice(cursor, meter))?,
            ("delta", _) => self.delta_tokens = text_tokens(cursor)?,
            ("usage", Kind::Object) => {
                self.counts.update(Counts::read(cursor)?);
                self.usage_member = Some(start..cursor.position());
            }
            ("x_groq", Kind::Object) => self.counts.update(Counts::read(cursor)?),
            ("timings", Kind::Object) => {
                self.timings = Counts::read_timings(cursor)?;
                self.timings_member = Some(start..cursor.position());
            }
            ("prompt_progress", _) => self.is_progress = is_set(cursor.raw_value()?),
            ("message" | "response", Kind::Object) => self.read_envelope(cursor)?,
            ("error", _) => self.is_error |= is_set(cursor.raw_value()?),
            ("object", _) => self.is_error |= cursor.raw_value()? == "\"error\"",
            _ => cursor.skip()?,
        }
        Ok(())
    }

    fn read_envelope(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Error> {
        cursor.object(|cursor, key, _| {
            match (key.raw, cursor.peek()) {
                ("usage", Kind::Object) => self.counts.update(Counts::read(cursor)?),
                ("id", Kind::String) => self.response_id = Some(cursor.string()?.raw),
                _ => cursor.skip()?,
            }
            Ok(())
        })
    }

    fn read_choice(&mut self, cursor: &mut Cursor<'a>, meter: &mut Meter) -> Result<(), Error> {
        let mut index = 0;
        let mut output = None;
        let mut is_finished = false;
        cursor.object(|cursor, key, _| {
            match (key.raw, cursor.peek()) {
                ("index", Kind::Number) => index = cursor.raw_value()?.parse().unwrap_or(0),
                ("delta", Kind::Object) => output = output.max(read_delta(cursor)?),
                ("text", Kind::String) => output = output.max(Some(text_tokens(cursor)?).filter(|tokens| *tokens > 0)),
                ("finish_reason", _) => is_finished = is_set(cursor.raw_value()?),
                // Moonshot puts the usage inside the choice.
                ("usage", Kind::Object) => self.counts.update(Counts::read(cursor)?),
                _ => cursor.skip()?,
            }
            Ok(())
        })?;
        if let Some(tokens) = output {
            meter.saw_output(index, Output::piece(tokens));
        }
        if is_finished {
            meter.saw_finish(index);
        }
        self.choice = Some(index);
        self.finishes_choice |= is_finished;
        Ok(())
    }

    fn report_to(&self, meter: &mut Meter) {
        if self.kind == "content_block_delta" || self.kind.ends_with(".delta") {
            meter.saw_output(0, Output::piece(self.delta_tokens));
        }
        if self.ends_response() {
            meter.saw_finish(meter.finished() as usize);
        }
        let mut counts = Counts::default();
        if !self.timings.is_empty() && !self.is_progress {
            meter.expect_count_for_each_sequence();
            counts = self.timings;
        }
        counts.update(self.counts);
        if !counts.is_empty() {
            meter.report(self.choice.filter(|_| !self.follows_last_finish), counts);
        }
    }
}

/// Estimates the tokens in a chat chunk's `delta`. `None` if it holds no output.
fn read_delta(cursor: &mut Cursor<'_>) -> Result<Option<u64>, Error> {
    let mut reasoning = 0;
    let mut other = 0;
    cursor.object(|cursor, key, _| {
        match key.raw {
            "role" => cursor.skip()?,
            // Some upstreams send the same reasoning text under several field names.
            name if name.starts_with("reasoning") => reasoning = reasoning.max(text_tokens(cursor)?),
            _ => other += text_tokens(cursor)?,
        }
        Ok(())
    })?;
    Ok(Some(reasoning + other).filter(|tokens| *tokens > 0))
}

/// Consumes any value, and estimates the tokens of what a model wrote in it. Any text counts for at least one.
fn text_tokens(cursor: &mut Cursor<'_>) -> Result<u64, Error> {
    let mut tokens = 0;
    match cursor.peek() {
        Kind::String => {
            let text = cursor.string()?;
            tokens = if text.raw.is_empty() { 0 } else { tokens_in(&text.decoded()).max(1) };
        }
        Kind::Object => cursor.object(|cursor, key, _| {
            if matches!(key.raw, "type" | "id" | "signature" | "data" | "format") {
                return cursor.skip();
            }
            tokens += text_tokens(cursor)?;
            Ok(())
        })?,
        Kind::Array => cursor.array(|cursor| {
            tokens += text_tokens(cursor)?.max(1);
            Ok(())
        })?,
        Kind::Number | Kind::Other => cursor.skip()?,
    }
    Ok(tokens)
}

/// Whether a JSON value is neither null, false nor empty.
pub(super) fn is_set(value: &str) -> bool {
    !matches!(value, "null" | "false" | "\"\"" | "[]" | "{}")
}
