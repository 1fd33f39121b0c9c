//! Counts finished requests by model, team and band, and buffers the counts until they are sent to the controller.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use llmgw_proto::v1::{ErrorCount, TrafficCounts, TrafficSeries};
use llmgw_tenancy::Millis;
use parking_lot::Mutex;

use crate::pipeline::RequestLog;

const KEPT_BITS: u32 = 4;
const MINUTE: Millis = 60_000;
/// The limit on buffered series. Beyond it, the oldest series are dropped.
const MAX_SERIES: usize = 20_000;
const MAX_LATE_PER_REPORT: usize = 2000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Series {
    minute: Millis,
    model: Option<Arc<str>>,
    team: Option<Arc<str>>,
    band: Arc<str>,
}

#[derive(Default)]
pub(crate) struct TrafficStats {
    recent: Mutex<BTreeMap<Series, TrafficCounts>>,
    /// The counts from while the controller was disconnected.
    late: Mutex<Vec<TrafficSeries>>,
}

impl TrafficStats {
    pub(crate) fn count(&self, record: &RequestLog, now: Millis) {
        if record.api.is_none() {
            return;
        }
        let model = record.grant.as_ref().map(|grant| &grant.served_model).or(record.model.as_ref()).cloned();
        let series = Series { minute: now - now % MINUTE, model, team: team_of(record), band: record.band.clone() };
        let mut recent = self.recent.lock();
        add(recent.entry(series).or_default(), record);
        if recent.len() > MAX_SERIES {
            recent.pop_first();
        }
    }

    /// Timestamps the backlog when a new stream to the controller opens, so that it does not look like a burst of
    /// traffic.
    pub(super) fn mark_late(&self) {
        let backlog = std::mem::take(&mut *self.recent.lock());
        let mut late = self.late.lock();
        late.extend(backlog.into_iter().map(|(series, counts)| describe(&series, counts, Some(series.minute))));
        let excess = late.len().saturating_sub(MAX_SERIES);
        late.drain(..excess);
    }

    pub(super) fn take(&self) -> Vec<TrafficSeries> {
        let recent = std::mem::take(&mut *self.recent.lock());
        let mut late = self.late.lock();
        let due = late.len().min(MAX_LATE_PER_REPORT);
        late.drain(..due).chain(recent.into_iter().map(|(series, counts)| describe(&series, counts, None))).collect()
    }
}

/// Returns the request's team. For a key that was refused, such as an expired or suspended key, the team is taken from
/// the key's path.
fn team_of(record: &RequestLog) -> Option<Arc<str>> {
    record.team().cloned().or_else(|| record.key.as_deref()?.rsplitn(3, '/').nth(2).map(Arc::from))
}

fn add(counts: &mut TrafficCounts, record: &RequestLog) {
    counts.requests += 1;
    counts.answered += u64::from(record.code.is_none());
    counts.goodput += u64::from(record.is_goodput());
    counts.prompt_tokens = counts.prompt_tokens.saturating_add(record.usage.prompt);
    counts.cached_tokens = counts.cached_tokens.saturating_add(record.usage.cached.unwrap_or(0));
    counts.completion_tokens = counts.completion_tokens.saturating_add(record.usage.completion);
    if let Some(ttft) = record.ttft {
        *counts.ttft_ms.entry(rounded(ttft)).or_default() += 1;
    }
    if let Some(trace) = &record.dispatch_trace {
        *counts.queue_ms.entry(rounded(trace.waited)).or_default() += 1;
    }
    counts.failed += u64::from(record.has_failed());
    if record.has_failed() || record.was_abandoned_in_queue() {
        let status = record.status.into();
        let code = record.code.unwrap_or_default();
        match counts.errors.iter_mut().find(|error| error.status == status && error.code == code) {
            Some(error) => error.count += 1,
            None => counts.errors.push(ErrorCount { status, code: code.into(), count: 1 }),
        }
    }
}

fn describe(series: &Series, counts: TrafficCounts, late_at: Option<Millis>) -> TrafficSeries {
    TrafficSeries {
        model: series.model.as_deref().unwrap_or_default().into(),
        team: series.team.as_deref().unwrap_or_default().into(),
        band: series.band.to_string(),
        counts: Some(counts),
        late_at,
    }
}

/// Rounds to within 7%, which leaves a few hundred distinct histogram buckets.
fn rounded(time: Duration) -> u32 {
    let millis = u32::try_from(time.as_millis()).unwrap_or(u32::MAX);
    let dropped = (u32::BITS - millis.leading_zeros()).saturating_sub(KEPT_BITS);
    (millis >> dropped << dropped) + (1 << dropped >> 1)
}
