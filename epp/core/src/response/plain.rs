//! Reads a response that is not a stream.

use super::{
    ExpectedResponse,
    counts::Counts,
    engine_error::MAX_BODY_BYTES,
    meter::Meter,
    output::Output,
    scanner::{Captured, Scanner},
    sse,
};
use crate::{json::Cursor, prefix::BYTES_PER_TOKEN};

#[derive(Debug, Default)]
pub(super) struct PlainResponse {
    scanner: Scanner,
    /// The start of the body is buffered here until it is known not to be an error.
    held: Vec<u8>,
    is_passing: bool,
}

impl PlainResponse {
    /// Returns the bytes to send to the client, or `None` while the body may still turn out to be an error.
    pub(super) fn feed(&mut self, chunk: Vec<u8>, is_last: bool) -> Option<Vec<u8>> {
        self.scanner.feed(&chunk);
        if self.is_passing {
            return Some(chunk);
        }
        if self.held.is_empty() {
            self.held = chunk;
        } else {
            self.held.extend(chunk);
        }
        let is_success =
            if is_last { !self.is_failure() } else { self.scanner.has_results_member && !self.scanner.has_error };
        self.is_passing = is_success || (self.held.len() > MAX_BODY_BYTES && !is_last);
        self.is_passing.then(|| std::mem::take(&mut self.held))
    }

    /// Whether the body is an error, regardless of the HTTP status.
    pub(super) fn is_failure(&self) -> bool {
        self.scanner.is_failure()
    }

    pub(super) fn is_unfinished(&self) -> bool {
        self.scanner.is_unfinished()
    }

    pub(super) fn take_held(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    /// Records the output and token counts of the complete body in `meter`.
    pub(super) fn report_to(&self, meter: &mut Meter, expected: &ExpectedResponse) {
        if self.scanner.text_bytes > 0 && expected.api.generates() {
            meter.saw_text(Output::piece(self.scanner.text_bytes.div_ceil(BYTES_PER_TOKEN)));
        }
        if let Some(seconds) = self.scanner.duration.parse().ok().filter(|_| expected.api.takes_audio()) {
            meter.report(None, Counts::of_audio(seconds));
        }
        let is_list = self.scanner.responses > 1;
        // Usage is reported last, so that it overrides llama.cpp's timings.
        for wanted in [Captured::Timings, Captured::Usage] {
            for (response_index, _, json) in self.scanner.captured.iter().filter(|(_, kind, _)| *kind == wanted) {
                let text = sse::text_of(json);
                let read = if wanted == Captured::Timings { Counts::read_timings } else { Counts::read };
                let Some(counts) = read(&mut Cursor::new(&text)).ok().filter(|counts| !counts.is_empty()) else {
                    continue;
                };
                if wanted == Captured::Timings || is_list {
                    meter.expect_count_for_each_sequence();
                }
                // llama.cpp reports the counts of only the first sequence.
                let sequence = meter.counts_each_sequence().then_some(*response_index);
                meter.report(sequence, counts);
            }
        }
    }
}
