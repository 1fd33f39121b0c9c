//! The status and headers of an engine's response.

use std::time::SystemTime;

use crate::Time;

#[derive(Debug, Clone, Copy)]
pub struct EngineHead<'a> {
    pub status: u16,
    /// A header that is absent is empty, and one that is repeated is joined with commas.
    pub content_type: &'a str,
    pub content_encoding: &'a str,
    pub retry_after: &'a str,
    /// False when Envoy answers because no engine did.
    pub from_engine: bool,
}

impl<'a> EngineHead<'a> {
    /// Stands for the response of an engine that could not be reached.
    pub const UNREACHABLE: Self = Self { from_engine: false, ..Self::new(503, "") };

    pub const fn new(status: u16, content_type: &'a str) -> Self {
        Self { status, content_type, content_encoding: "", retry_after: "", from_engine: true }
    }

    pub(super) fn is_event_stream(&self) -> bool {
        let media_type = self.content_type.split([';', ',']).next().unwrap_or_default();
        media_type.trim().eq_ignore_ascii_case("text/event-stream")
    }

    /// Parses `Retry-After`, which is either a number of seconds or a date.
    pub(super) fn retry_after_seconds(&self, now: Time) -> Option<u64> {
        let value = Some(self.retry_after.trim()).filter(|value| !value.is_empty())?;
        let seconds = match httpdate::parse_http_date(value) {
            Ok(date) => date.duration_since(SystemTime::UNIX_EPOCH + now).unwrap_or_default().as_secs_f64(),
            Err(_) => value.split(',').next()?.parse().ok()?,
        };
        (seconds >= 0.0).then(|| seconds.ceil() as u64)
    }
}
