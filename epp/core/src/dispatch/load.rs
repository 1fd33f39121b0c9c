//! Measures the load on each model, by which the controller scales it.

use std::{sync::Arc, time::Duration};

use llmgw_fleet::Load;

use super::{Dispatcher, Event, ModelId};
use crate::Time;

/// A shorter stream's time per token reflects the network more than the engine.
const MIN_TIMED_TOKENS: u64 = 32;
/// One stream lowers `fastest_pace` by at most this factor, since buffering may have made the stream look fast.
const MAX_PACE_DROP: f64 = 0.97;
/// Each slower stream raises `fastest_pace` by up to this factor, since the engines may have been replaced.
const MAX_PACE_RISE: f64 = 1.000_01;
/// The share of a held conversation's tokens that counts as KV cache load. Once admitted, it would be in a working set
/// for about this share of the time.
const HELD_SHARE: f64 = 0.5;

/// Accumulates one model's load between reports to the controller.
#[derive(Debug, Default)]
pub(super) struct LoadMeter {
    /// Sequences that are queued or at an engine.
    open: u64,
    changed_at: Time,
    /// The integral of `open` over time since the last report, in sequence-seconds.
    sequence_seconds: f64,
    was_asked: bool,
    answers: u32,
    misses: u32,
    streamed_tokens: f64,
    streaming_seconds: f64,
    /// The lowest recent time per output token, in seconds.
    fastest_pace: Option<f64>,
}

impl LoadMeter {
    pub(super) fn open(&mut self, sequences: u32, now: Time) {
        self.advance(now);
        self.open += u64::from(sequences);
    }

    pub(super) fn close(&mut self, sequences: u32, now: Time) {
        self.advance(now);
        self.open = self.open.saturating_sub(sequences.into());
    }

    pub(super) fn count_response(&mut self, is_in_time: bool) {
        self.answers = self.answers.saturating_add(1);
        self.misses = self.misses.saturating_add((!is_in_time).into());
    }

    /// Records a stream that produced `tokens` after its first token, in `chunks` chunks.
    pub(super) fn streamed(&mut self, tokens: u64, chunks: u64, took: Duration) {
        if tokens.min(chunks) < MIN_TIMED_TOKENS || took.is_zero() {
            return;
        }
        self.streamed_tokens += tokens as f64;
        self.streaming_seconds += took.as_secs_f64();
        let pace = took.as_secs_f64() / tokens as f64;
        self.fastest_pace = Some(
            self.fastest_pace.map_or(pace, |fastest| pace.clamp(fastest * MAX_PACE_DROP, fastest * MAX_PACE_RISE)),
        );
    }

    fn advance(&mut self, now: Time) {
        self.sequence_seconds += self.open as f64 * now.saturating_sub(self.changed_at).as_secs_f64();
        self.changed_at = now;
    }
}

impl<W> Dispatcher<W> {
    /// Returns the load since the last call, for each model that has had a request in that time.
    pub fn take_loads(&mut self, now: Time) -> Vec<(Arc<str>, Load)> {
        let began = std::mem::replace(&mut self.loads_taken_at, now);
        let mut loads = Vec::new();
        for id in Vec::from_iter(self.fleet.models.keys()) {
            let kv_replicas = self.kv_replicas(id, now);
            let model = &mut self.fleet.models[id];
            let load_meter = &mut model.load_meter;
            load_meter.advance(now);
            let was_asked = std::mem::take(&mut load_meter.was_asked);
            if !was_asked && load_meter.open == 0 && load_meter.sequence_seconds == 0.0 {
                continue;
            }
            let sequence_seconds = std::mem::take(&mut load_meter.sequence_seconds);
            let span = now.saturating_sub(began).as_secs_f64();
            // Without replicas, the current count is reported. Requests that wait for a cold start have only just
            // arrived, so the mean would understate them.
            let sequences =
                if model.replicas.is_empty() || span == 0.0 { load_meter.open as f64 } else { sequence_seconds / span };
            let [answers, misses] = [&mut load_meter.answers, &mut load_meter.misses]
                .map(|count| f64::from(std::mem::take(count)) / span.max(1e-3));
            let [streamed_tokens, streaming_seconds] =
                [&mut load_meter.streamed_tokens, &mut load_meter.streaming_seconds]
                    .map(|sum| std::mem::take(sum) / span.max(1e-3));
            let unloaded_seconds = streamed_tokens * load_meter.fastest_pace.unwrap_or(0.0);
            let load =
                Load { sequences, answers, misses, kv_replicas, streamed_tokens, streaming_seconds, unloaded_seconds };
            loads.push((model.name.clone(), load));
        }
        loads
    }

    /// The number of replicas that this picker's share of the KV cache load would fill. The controller adds up all
    /// pickers' reports, so load that every picker sees is divided among them.
    fn kv_replicas(&self, model: ModelId, now: Time) -> f64 {
        let cache = self.cache_status(model, now);
        if cache.capacity_tokens == 0 {
            return 0.0;
        }
        let pickers = f64::from(self.fleet.pickers);
        let idle_tokens = cache.idle_tokens as f64 / if self.fleet.has_all_peers { pickers } else { 1.0 };
        let tokens = cache.running_tokens as f64 / pickers + idle_tokens + HELD_SHARE * cache.held_tokens as f64;
        cache.engines * tokens / (cache.capacity_tokens as f64 * self.settings.admission.kv_ceiling)
    }

    /// Records demand for a model. Even a request that is refused, or that a fallback answers, must trigger a cold
    /// start.
    pub(super) fn note_asked(&mut self, model: ModelId) {
        let model = &mut self.fleet.models[model];
        let is_first = !std::mem::replace(&mut model.load_meter.was_asked, true);
        if is_first && model.load_meter.open == 0 && model.cold_start_hold().is_some() {
            self.events.push(Event::ReportDue);
        }
    }
}
