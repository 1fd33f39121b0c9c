//! Scans a JSON response of any size without buffering it, to find its usage, the length of its text and any error.

use memchr::memchr2;

const MAX_KEY_BYTES: usize = 24;
const MAX_CAPTURED_BYTES: usize = 1 << 20;
/// llama.cpp answers a Responses request that has several sequences with a list of responses.
const MAX_LISTED_RESPONSES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Captured {
    Usage,
    Timings,
}

/// The kind of a member's value, as determined by its key.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Member {
    Counts(Captured),
    Results,
    Error,
    /// A top-level `object` or `type`, which marks an error if its value is `"error"`.
    Label,
    Text,
    Duration,
    #[default]
    Other,
}

/// An incremental JSON scanner that keeps only the members that metering needs.
#[derive(Debug, Default)]
pub(super) struct Scanner {
    depth: u32,
    /// The depth of a response's top-level members: 1, or 2 in a list of responses. 0 until the first bracket.
    top: u32,
    /// The body does not begin as a JSON object or array.
    is_not_json: bool,
    in_string: bool,
    after_backslash: bool,
    /// The start of the current or the latest string.
    string: Vec<u8>,
    /// The member whose value comes next, or is being read.
    member: Member,
    in_results: bool,
    capturing: bool,
    /// The captured usage and timings objects, each with the index of its response in the list.
    pub(super) captured: Vec<(usize, Captured, Vec<u8>)>,
    captured_bytes: usize,
    pub(super) responses: usize,
    /// About how many bytes the model wrote.
    pub(super) text_bytes: u64,
    /// The digits of the `duration` of a transcription's audio.
    pub(super) duration: String,
    /// The scanner has reached a member, such as `choices`, that only successful responses have.
    pub(super) has_results_member: bool,
    has_results: bool,
    pub(super) has_error: bool,
}

impl Scanner {
    pub(super) fn feed(&mut self, chunk: &[u8]) {
        let mut position = 0;
        let mut capture_start = 0;
        if self.top == 0 {
            self.is_not_json |= chunk.trim_ascii_start().first().is_some_and(|byte| !matches!(byte, b'{' | b'['));
        }
        while position < chunk.len() {
            if self.in_string {
                position = self.read_string(chunk, position);
                continue;
            }
            match chunk[position] {
                b'"' => {
                    self.in_string = true;
                    self.string.clear();
                }
                b':' => self.begin_value(),
                b',' => self.member = Member::Other,
                bracket @ (b'{' | b'[') => {
                    let begins_capture = self.open(bracket);
                    if begins_capture {
                        capture_start = position;
                    }
                }
                b'}' | b']' => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.depth == self.top && std::mem::take(&mut self.capturing) {
                        self.capture(&chunk[capture_start..=position]);
                    }
                }
                digit @ (b'0'..=b'9' | b'.')
                    if self.member == Member::Duration && self.duration.len() < MAX_KEY_BYTES =>
                {
                    self.duration.push(digit.into());
                }
                _ => {}
            }
            position += 1;
        }
        if self.capturing {
            self.capture(&chunk[capture_start..]);
        }
    }

    /// The body began as JSON, and has not reached its end.
    pub(super) fn is_unfinished(&self) -> bool {
        !self.is_not_json && self.depth > 0
    }

    /// The body reports an error, and has no result beside it.
    pub(super) fn is_failure(&self) -> bool {
        self.has_error && !self.has_results && self.top == 1
    }

    fn begin_value(&mut self) {
        let is_top = self.depth == self.top;
        self.member = match &self.string[..] {
            b"usage" | b"meta" if is_top => Member::Counts(Captured::Usage),
            b"timings" if is_top => Member::Counts(Captured::Timings),
            b"choices" | b"output" | b"content" | b"data" | b"results" if is_top => Member::Results,
            b"duration" if is_top => Member::Duration,
            b"error" if is_top => Member::Error,
            b"object" | b"type" if is_top => Member::Label,
            b"content" | b"text" | b"arguments" | b"reasoning_content" | b"thinking" | b"refusal" => Member::Text,
            _ => Member::Other,
        };
        if is_top {
            self.in_results = self.member == Member::Results;
            self.has_results_member |= self.in_results;
        }
    }

    /// Returns whether a capture begins here.
    fn open(&mut self, bracket: u8) -> bool {
        if self.top == 0 {
            self.top = if bracket == b'[' { 2 } else { 1 };
        }
        self.depth = self.depth.saturating_add(1);
        self.responses += usize::from(self.depth == self.top);
        self.has_results |= self.in_results && bracket == b'{';
        match std::mem::take(&mut self.member) {
            Member::Error => self.has_error = true,
            Member::Counts(kind) if self.captured.len() < 3 * MAX_LISTED_RESPONSES => {
                self.captured.push((self.responses.saturating_sub(1), kind, Vec::new()));
                self.capturing = true;
                return true;
            }
            _ => {}
        }
        false
    }

    /// Advances past the next quote or escape.
    fn read_string(&mut self, chunk: &[u8], position: usize) -> usize {
        if std::mem::take(&mut self.after_backslash) {
            // A `\u` escape is counted as three bytes: its four digits are added later, so one is subtracted here.
            if self.member == Member::Text {
                self.text_bytes =
                    if chunk[position] == b'u' { self.text_bytes.saturating_sub(1) } else { self.text_bytes + 1 };
            }
            return position + 1;
        }
        let rest = &chunk[position..];
        let length = memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
        let room = MAX_KEY_BYTES - self.string.len();
        self.string.extend_from_slice(&rest[..length.min(room)]);
        let is_end = rest.get(length) == Some(&b'"');
        match self.member {
            Member::Text => self.text_bytes += length as u64,
            Member::Error => self.has_error |= length > 0,
            Member::Label => self.has_error |= is_end && self.string == b"error",
            _ => {}
        }
        self.in_string = !is_end;
        self.after_backslash = rest.get(length) == Some(&b'\\');
        position + length + 1
    }

    fn capture(&mut self, bytes: &[u8]) {
        let room = MAX_CAPTURED_BYTES - self.captured_bytes;
        let kept = &bytes[..bytes.len().min(room)];
        self.captured_bytes += kept.len();
        if let Some((.., captured)) = self.captured.last_mut() {
            captured.extend_from_slice(kept);
        }
    }
}
