//! Finds the events in a server-sent stream, however it is cut into chunks.

use std::borrow::Cow;

use memchr::memchr2;

/// A longer event is passed on unread.
pub(super) const MAX_EVENT_BYTES: usize = 4 << 20;

pub(super) enum Event<'a> {
    Whole(&'a [u8]),
    Oversized,
}

/// Only whole events leave, so that one can be dropped, or an error appended, at any moment.
#[derive(Debug, Default)]
pub(super) struct Splitter {
    carry: Vec<u8>,
    mid_line: bool,
    /// The last chunk ended in CR, so an LF that opens the next one is part of that line ending.
    open_cr: Option<OpenCr>,
    /// The start of the current event has been passed on already.
    overflowed: bool,
}

#[derive(Debug, Clone, Copy)]
enum OpenCr {
    InsideEvent,
    EndedEvent { kept: bool },
}

impl Splitter {
    /// Returns the bytes of the events that `keep` approves.
    pub(super) fn feed(&mut self, chunk: Vec<u8>, mut keep: impl FnMut(Event<'_>) -> bool) -> Vec<u8> {
        if chunk.is_empty() {
            return chunk;
        }
        let mut position = self.carry.len();
        let mut buffer = if position == 0 {
            chunk
        } else {
            self.carry.extend_from_slice(&chunk);
            std::mem::take(&mut self.carry)
        };
        // Kept events are moved down to `written`, which is free while none has been dropped.
        let (mut event_start, mut written) = (0, 0);
        if let (Some(open), b'\n') = (self.open_cr.take(), buffer[position]) {
            position += 1;
            if let OpenCr::EndedEvent { kept } = open {
                (event_start, written) = (1, usize::from(kept));
            }
        }
        while let Some(length) = memchr2(b'\n', b'\r', &buffer[position..]) {
            let ends_event = length == 0 && !self.mid_line;
            let ending = &buffer[position + length..];
            let is_open_cr = ending == b"\r";
            position += length + if ending.starts_with(b"\r\n") { 2 } else { 1 };
            self.mid_line = false;
            let mut open = OpenCr::InsideEvent;
            if ends_event {
                let bytes = &buffer[event_start..position];
                let is_oversized = std::mem::take(&mut self.overflowed) || bytes.len() > MAX_EVENT_BYTES;
                let kept = keep(if is_oversized { Event::Oversized } else { Event::Whole(bytes) });
                if kept {
                    if written != event_start {
                        buffer.copy_within(event_start..position, written);
                    }
                    written += position - event_start;
                }
                event_start = position;
                open = OpenCr::EndedEvent { kept };
            }
            self.open_cr = is_open_cr.then_some(open);
        }
        self.mid_line |= position < buffer.len();

        self.overflowed |= buffer.len() - event_start > MAX_EVENT_BYTES;
        if self.overflowed {
            buffer.drain(written..event_start);
        } else if event_start == 0 {
            self.carry = std::mem::take(&mut buffer);
        } else {
            self.carry = buffer.split_off(event_start);
            buffer.truncate(written);
        }
        buffer
    }

    /// The start of an event that never ended.
    pub(super) fn take_rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.carry)
    }

    pub(super) fn is_inside_sent_event(&self) -> bool {
        self.overflowed
    }
}

/// As `String::from_utf8_lossy`, which is slow to find that nothing is wrong.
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
