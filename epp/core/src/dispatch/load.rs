//! How much each model is asked for, which is what the controller scales it by.

use std::sync::Arc;

use llmgw_fleet::Load;

use super::{Dispatcher, Event, ModelId};
use crate::Time;

#[derive(Debug, Default)]
pub(super) struct Gauge {
    /// Sequences that are queued or at an engine.
    open: u64,
    changed_at: Time,
    /// Sequences times seconds, since the last reading.
    area: f64,
    was_asked: bool,
    answers: u32,
    misses: u32,
}

impl Gauge {
    pub(super) fn open(&mut self, sequences: u32, now: Time) {
        self.advance(now);
        self.open += u64::from(sequences);
    }

    pub(super) fn close(&mut self, sequences: u32, now: Time) {
        self.advance(now);
        self.open = self.open.saturating_sub(sequences.into());
    }

    pub(super) fn answered(&mut self, is_in_time: bool) {
        (self.answers, self.misses) =
            (self.answers.saturating_add(1), self.misses.saturating_add((!is_in_time).into()));
    }

    fn advance(&mut self, now: Time) {
        self.area += self.open as f64 * now.saturating_sub(self.changed_at).as_secs_f64();
        self.changed_at = now;
    }
}

impl<W> Dispatcher<W> {
    /// Since the last call, for each model that has had a request or has one.
    pub fn take_loads(&mut self, now: Time) -> Vec<(Arc<str>, Load)> {
        let began = std::mem::replace(&mut self.loads_taken_at, now);
        let mut loads = Vec::new();
        for model in self.fleet.models.values_mut() {
            let gauge = &mut model.gauge;
            gauge.advance(now);
            if !std::mem::take(&mut gauge.was_asked) && gauge.open == 0 && gauge.area == 0.0 {
                continue;
            }
            let (area, span) = (std::mem::take(&mut gauge.area), now.saturating_sub(began).as_secs_f64());
            // Requests that are held have only just begun to count.
            let sequences = if model.replicas.is_empty() || span == 0.0 { gauge.open as f64 } else { area / span };
            let [answers, misses] =
                [&mut gauge.answers, &mut gauge.misses].map(|count| f64::from(std::mem::take(count)) / span.max(1e-3));
            loads.push((model.name.clone(), Load { sequences, answers, misses }));
        }
        loads
    }

    /// A request that is refused, or that a fallback answers, must still wake its model.
    pub(super) fn note_asked(&mut self, model: ModelId) {
        let model = &mut self.fleet.models[model];
        let is_first = !std::mem::replace(&mut model.gauge.was_asked, true);
        if is_first && model.gauge.open == 0 && model.holds().is_some() {
            self.events.push(Event::ReportDue);
        }
    }
}
