//! W3C Trace Context: parses a client's trace headers, and places the request's spans in the client's trace.

use llmgw_config::settings::Tracing;

pub const PARENT_HEADER: &str = "traceparent";
pub const STATE_HEADER: &str = "tracestate";
const SAMPLED: u128 = 1;
/// The standard asks that at least this much of `tracestate` is kept.
const MAX_STATE_BYTES: usize = 512;

/// The values of `traceparent` and `tracestate`. Repeated headers are joined with commas.
#[derive(Debug, Default)]
pub struct TraceHeaders {
    parent: String,
    state: String,
}

impl TraceHeaders {
    pub(crate) fn add(&mut self, name: &str, value: &str) {
        let joined = if name == PARENT_HEADER { &mut self.parent } else { &mut self.state };
        if !joined.is_empty() {
            joined.push(',');
        }
        joined.push_str(value);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Parent {
    trace_id: u128,
    span_id: u64,
    is_sampled: bool,
}

impl Parent {
    fn parse(header: &str) -> Option<Self> {
        let mut fields = header.trim_matches([' ', '\t']).split('-');
        let mut hex = |digits: usize| {
            let is_hex = |field: &&str| field.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(fields.next().filter(|field| field.len() == digits).filter(is_hex)?, 16).ok()
        };
        let version = hex(2)?;
        let trace_id = hex(32)?;
        let span_id = hex(16)? as u64;
        let flags = hex(2)?;
        // A later version may add fields.
        let is_valid = version != 0xff && (version > 0 || fields.next().is_none()) && trace_id != 0 && span_id != 0;
        is_valid.then_some(Self { trace_id, span_id, is_sampled: flags & SAMPLED != 0 })
    }
}

/// The random ids for one request. None of them is 0.
#[derive(Debug, Clone, Copy)]
pub struct RandomIds {
    pub trace_id: u128,
    pub server_span: u64,
    pub engine_span: u64,
}

/// A request's place in a trace.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TraceContext {
    pub trace_id: u128,
    pub client_span: Option<u64>,
    pub server_span: u64,
    pub engine_span: u64,
    pub is_sampled: bool,
    /// The client's `tracestate`.
    pub state: String,
}

impl TraceContext {
    /// Joins the client's trace, or begins one if its `traceparent` is absent or malformed.
    pub fn new(headers: &TraceHeaders, settings: &Tracing, ids: RandomIds) -> Self {
        let parent = Parent::parse(&headers.parent);
        // Sampling uses the gateway's own random id, because a client could choose one that is always sampled.
        let is_sampled_by_ratio = f64::from(ids.trace_id as u32) < settings.sample_ratio * 2f64.powi(32);
        let keeps_state = parent.is_some() && headers.state.len() <= MAX_STATE_BYTES;
        Self {
            trace_id: parent.map_or(ids.trace_id, |parent| parent.trace_id),
            client_span: parent.map(|parent| parent.span_id),
            server_span: ids.server_span,
            engine_span: ids.engine_span,
            is_sampled: parent
                .filter(|_| settings.follow_client)
                .map_or(is_sampled_by_ratio, |parent| parent.is_sampled),
            state: if keeps_state { headers.state.clone() } else { String::new() },
        }
    }

    /// The `traceparent` for the engine.
    pub fn engine_header(&self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.trace_id, self.engine_span, u8::from(self.is_sampled))
    }

    /// Returns the trace id to log, or `None` if the trace is neither sampled nor started by the client.
    pub fn id_for_log(&self) -> Option<String> {
        (self.is_sampled || self.client_span.is_some()).then(|| format!("{:032x}", self.trace_id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "0123456789abcdef0123456789abcdef";
    const IDS: RandomIds = RandomIds { trace_id: 7, server_span: 8, engine_span: 9 };

    fn context(parents: &[&str], settings: &Tracing, ids: RandomIds) -> TraceContext {
        let mut headers = TraceHeaders::default();
        for parent in parents {
            headers.add(PARENT_HEADER, parent);
        }
        for state in ["a=1", "b=2"] {
            headers.add(STATE_HEADER, state);
        }
        TraceContext::new(&headers, settings, ids)
    }

    #[test]
    fn a_valid_parent_is_joined() {
        for parent in [format!("00-{TRACE}-00000000000000ff-01"), format!(" 01-{TRACE}-00000000000000ff-03-more")] {
            let joined = context(&[&parent], &Tracing::default(), IDS);
            assert_eq!(joined.engine_header(), format!("00-{TRACE}-0000000000000009-01"));
            assert_eq!((joined.client_span, &*joined.state), (Some(255), "a=1,b=2"));
        }
    }

    #[test]
    fn a_malformed_or_repeated_parent_is_ignored_with_its_state() {
        let valid = format!("00-{TRACE}-00000000000000ff-01");
        let fresh = context(&[], &Tracing::default(), IDS);
        assert_eq!((fresh.trace_id, fresh.client_span, &*fresh.state), (7, None, ""));
        assert_eq!(context(&[&valid, &valid], &Tracing::default(), IDS), fresh);
        for parent in [
            valid.to_uppercase(),
            valid.replace("00-", "ff-"),
            valid.replace("ff-", "00-"),
            valid.replace("-000", "-+00"),
            valid.replace("ff", "é"),
            valid.replace(TRACE, &"0".repeat(32)),
            valid[..54].to_owned(),
            valid.clone() + "-more",
        ] {
            assert_eq!(context(&[&parent], &Tracing::default(), IDS), fresh, "{parent}");
        }
    }

    #[test]
    fn the_ratio_decides_unless_the_client_is_followed() {
        let sampled = |flags: Option<&str>, sample_ratio, follow_client| {
            let parent = flags.map(|flags| format!("00-{TRACE}-00000000000000ff-{flags}"));
            let settings = Tracing { sample_ratio, follow_client, ..Tracing::default() };
            let draws = (0..=255).map(|step| RandomIds { trace_id: (step << 24) | 0xff_ffff, ..IDS });
            draws.filter(|ids| context(parent.as_deref().as_slice(), &settings, *ids).is_sampled).count()
        };
        assert_eq!([0.0, 0.25, 1.0].map(|ratio| sampled(None, ratio, true)), [0, 64, 256]);
        assert_eq!([sampled(Some("01"), 0.25, true), sampled(Some("00"), 0.25, true)], [256, 0]);
        assert_eq!([sampled(Some("01"), 0.25, false), sampled(Some("00"), 0.25, false)], [64, 64]);
    }
}
