//! Picks the top-level `usage` object out of a JSON body of any size, without holding the body.

use memchr::memchr2;

const KEY: &[u8] = b"usage";
const MAX_USAGE_BYTES: usize = 16 << 10;

#[derive(Debug, Default)]
pub(super) struct UsageFinder {
    depth: u32,
    in_string: bool,
    after_backslash: bool,
    /// The start of the latest top-level string. Before an object opens, that is its key.
    last_string: Vec<u8>,
    capturing: bool,
    found: Vec<u8>,
}

impl UsageFinder {
    pub(super) fn feed(&mut self, chunk: &[u8]) {
        let mut position = 0;
        let mut capture_start = 0;
        while position < chunk.len() {
            if self.in_string {
                position = self.skip_string(chunk, position);
                continue;
            }
            match chunk[position] {
                b'"' => {
                    self.in_string = true;
                    if self.depth == 1 {
                        self.last_string.clear();
                    }
                }
                b'{' | b'[' => {
                    if self.depth == 1 && self.last_string == KEY {
                        (self.capturing, capture_start) = (true, position);
                        self.found.clear();
                    }
                    self.depth = self.depth.saturating_add(1);
                }
                b'}' | b']' => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.depth == 1 && std::mem::take(&mut self.capturing) {
                        self.capture(&chunk[capture_start..=position]);
                    }
                }
                _ => {}
            }
            position += 1;
        }
        if self.capturing {
            self.capture(&chunk[capture_start..]);
        }
    }

    pub(super) fn usage(&self) -> &[u8] {
        &self.found
    }

    /// Advances past the next quote or escape.
    fn skip_string(&mut self, chunk: &[u8], position: usize) -> usize {
        if std::mem::take(&mut self.after_backslash) {
            return position + 1;
        }
        let rest = &chunk[position..];
        let length = memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
        if self.depth == 1 {
            let room = (KEY.len() + 1).saturating_sub(self.last_string.len());
            self.last_string.extend_from_slice(&rest[..length.min(room)]);
        }
        match rest.get(length) {
            Some(b'"') => self.in_string = false,
            Some(_) => self.after_backslash = true,
            None => {}
        }
        position + length + 1
    }

    fn capture(&mut self, bytes: &[u8]) {
        let room = MAX_USAGE_BYTES - self.found.len();
        self.found.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
}
