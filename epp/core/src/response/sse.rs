//! Finds the events in a server-sent stream, however it is cut into chunks.

use std::borrow::Cow;

use memchr::memchr2;

/// An event that is longer than this is forwarded without being parsed.
pub(super) const MAX_EVENT_BYTES: usize = 4 << 20;

pub(super) enum Piece<'a> {
    /// A whole event, including its blank line.
    Event(&'a [u8]),
    /// Part of an event that is too long to be read.
    Oversized { bytes: &'a [u8], is_end: bool },
    /// The rest of the previous event's blank line, which a chunk had cut between CR and LF.
    LineFeed,
}

/// Splits chunks into whole events, so that an event can be dropped, or an error appended, at any moment.
#[derive(Debug, Default)]
pub(super) struct Splitter {
    carry: Vec<u8>,
    mid_line: bool,
    /// The last chunk ended in CR, so an LF that opens the next one is part of that line ending.
    open_cr: Option<OpenCr>,
    /// The start of the current event has been passed on already.
    overflowed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum OpenCr {
    InsideEvent,
    EndedEvent,
}

impl Splitter {
    pub(super) fn feed(&mut self, chunk: Vec<u8>, mut take: impl FnMut(Piece<'_>)) {
        if chunk.is_empty() {
            return;
        }
        let mut position = self.carry.len();
        let mut buffer = if position == 0 {
            chunk
        } else {
            self.carry.extend_from_slice(&chunk);
            std::mem::take(&mut self.carry)
        };
        let mut event_start = 0;
        if let (Some(open), b'\n') = (self.open_cr.take(), buffer[position]) {
            position += 1;
            if open == OpenCr::EndedEvent {
                take(Piece::LineFeed);
                event_start = 1;
            }
        }
        while let Some(length) = memchr2(b'\n', b'\r', &buffer[position..]) {
            let ends_event = length == 0 && !self.mid_line;
            let ending = &buffer[position + length..];
            let open = if ends_event { OpenCr::EndedEvent } else { OpenCr::InsideEvent };
            self.open_cr = (ending == b"\r").then_some(open);
            position += length + if ending.starts_with(b"\r\n") { 2 } else { 1 };
            self.mid_line = false;
            if ends_event {
                let bytes = &buffer[event_start..position];
                let is_oversized = std::mem::take(&mut self.overflowed) || bytes.len() > MAX_EVENT_BYTES;
                take(if is_oversized { Piece::Oversized { bytes, is_end: true } } else { Piece::Event(bytes) });
                event_start = position;
            }
        }
        self.mid_line |= position < buffer.len();

        self.overflowed |= buffer.len() - event_start > MAX_EVENT_BYTES;
        if self.overflowed {
            take(Piece::Oversized { bytes: &buffer[event_start..], is_end: false });
        } else {
            self.carry = if event_start == 0 { buffer } else { buffer.split_off(event_start) };
        }
    }

    /// Takes the buffered bytes of the last event, which has no closing blank line.
    pub(super) fn take_rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.carry)
    }

    pub(super) fn is_inside_sent_event(&self) -> bool {
        self.overflowed
    }
}

/// Returns the data of each complete event in a fully buffered stream.
pub(crate) fn data_of_events(stream: Vec<u8>) -> Vec<String> {
    let mut found = Vec::new();
    Splitter::default().feed(stream, |piece| {
        if let Piece::Event(event) = piece {
            found.extend(data_of(event).map(|data| text_of(&data).into_owned()));
        }
    });
    found
}

/// Equivalent to `String::from_utf8_lossy`, but faster for valid UTF-8.
pub(super) fn text_of(data: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(data).map_or_else(|_| String::from_utf8_lossy(data), Cow::Borrowed)
}

/// The event's data, or `None` for a comment.
pub(super) fn data_of(mut event: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut data: Option<Cow<'_, [u8]>> = None;
    while !event.is_empty() {
        let end = memchr2(b'\n', b'\r', event).unwrap_or(event.len());
        if let Some(value) = event[..end].strip_prefix(b"data:") {
            match &mut data {
                None => data = Some(value.into()),
                Some(earlier) => earlier.to_mut().extend([b"\n", value].concat()),
            }
        }
        event = event.get(end + 1..).unwrap_or_default();
    }
    data
}

/// Writes `event` with `parts` in place of its data. Its other lines stay if the data was one line.
pub(super) fn write_with_data(out: &mut Vec<u8>, event: &[u8], parts: &[&str]) {
    let start = match data_of(event) {
        Some(Cow::Borrowed(data)) => Some((data.as_ptr().addr() - event.as_ptr().addr(), data.len())),
        _ => None,
    };
    let Some((start, length)) = start else {
        let line = parts.concat().replace('\n', " ");
        return out.extend_from_slice(format!("data:{line}\n\n").as_bytes());
    };
    out.extend_from_slice(&event[..start]);
    for part in parts {
        out.extend_from_slice(part.as_bytes());
    }
    out.extend_from_slice(&event[start + length..]);
}

/// Whether an event that lacks its blank line has all of its data.
pub(super) fn is_whole_data(data: &[u8]) -> bool {
    data.trim_ascii() == b"[DONE]" || serde_json::from_slice::<serde::de::IgnoredAny>(data).is_ok()
}
