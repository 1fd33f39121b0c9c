//! A request's assignment to one replica: the load that it adds, and what it puts into the prefix index.

use llmgw_config::Settings;

use super::{Demand, ModelId, ReplicaId, fleet::Fleet, prefill_admission::WARM_SHARE, waiting::FlowKey};
use crate::{
    Time,
    rates::Prefill,
    replica::{InFlightLoad, SHORT_PREFILL},
};

/// What one request adds to one replica, kept so that it can be removed when the request ends.
#[derive(Debug, Default)]
pub(super) struct Assignment {
    pub(super) replica: ReplicaId,
    /// The model that owns the replica. For a remote prefill, this is not the request's model.
    pub(super) model: ModelId,
    pub(super) load: InFlightLoad,
    /// The number of the prompt's blocks that the replica had cached before this request.
    matched_blocks: usize,
    pub(super) uncached_tokens: u64,
    pub(super) offloaded_share: f64,
    pub(super) prefill_cost: u64,
    /// The prefill is long, and the prompt was mostly uncached.
    is_cold: bool,
    /// The request had a free slot and no prefill or adapter load ahead of it, so its time to first token measures its
    /// own prefill.
    pub(super) was_alone: bool,
    /// Running requests held less than half of the KV cache.
    pub(super) had_spare_cache: bool,
    /// The replica had other requests when this request was assigned.
    pub(super) found_busy: bool,
    /// The replica is loading the request's adapter.
    is_loading: bool,
}

/// The phases of a request that a replica runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Both,
    Prefill,
    Decode,
}

#[derive(Clone, Copy)]
pub(super) struct AssignmentInput<'a> {
    pub(super) demand: &'a Demand,
    pub(super) prompt_tokens: u64,
    pub(super) flow: FlowKey,
    pub(super) phase: Phase,
}

impl Assignment {
    pub(super) fn begin(
        input: AssignmentInput<'_>,
        id: ReplicaId,
        fleet: &mut Fleet,
        settings: &Settings,
        now: Time,
    ) -> Self {
        let AssignmentInput { demand, prompt_tokens, flow, phase } = input;
        let (Some(replica), Some(model)) = (fleet.replicas.get_mut(id), fleet.models.get(flow.model)) else {
            return Self::default();
        };
        let prefix = &demand.prefix;
        let tokens = demand.tokens_for(&model.name);
        let stream = demand.stream && phase != Phase::Prefill;
        let matched_blocks = replica.index.matched(prefix, 0).max(replica.offload_index.matched(prefix, 0));
        let mut guess = matched_blocks;
        let cached = replica.cached(prefix, tokens, &mut guess);
        let uncached_tokens = (prompt_tokens as f64 * (1.0 - cached.share)) as u64;
        let prefill_cost = model.rates.prefill_cost(Prefill::of(prompt_tokens, cached)) as u64;
        let own_prefill = if phase == Phase::Decode { 0 } else { prefill_cost };
        let is_short = own_prefill as f64 <= SHORT_PREFILL;
        let output_tokens = replica
            .output_to_reserve(model.rates.likely_output_tokens(demand.output_cap) * u64::from(demand.sequences));
        let ceiling = settings.admission.bands[flow.band].saturation_ceiling;
        let load = InFlightLoad {
            requests: 1,
            sequences: replica.sequences_to_count(demand.sequences, ceiling, &settings.admission),
            silent_streams: stream.into(),
            live_streams: 0,
            context_tokens: prompt_tokens,
            unstarted_tokens: prompt_tokens,
            uncached_tokens,
            future_tokens: if phase == Phase::Prefill { 0 } else { output_tokens },
            streamed_prefill: if stream { own_prefill } else { 0 },
            unstreamed_prefill: if stream { 0 } else { own_prefill },
            short_prefill: if is_short { own_prefill } else { 0 },
        };
        let missing = demand.adapter.as_ref().filter(|adapter| !replica.adapters.has(adapter));
        if let Some(adapter) = missing {
            replica.adapters.begin_loading(adapter);
        }
        let prefill_seconds = model.rates.prefill_seconds();
        let was_alone = phase == Phase::Both
            && missing.is_none()
            && replica.known_slots().is_none_or(|slots| replica.sequences() < slots)
            && replica.pending_prefill(prefill_seconds, now) == 0.0;
        replica.queue_prefill(own_prefill, prefill_seconds, now);
        let had_spare_cache = replica.kv_usage(0, 1).is_none_or(|usage| usage < 0.5);
        let found_busy = replica.sequences() > 0;
        replica.note_busy_time(now);
        replica.replace_load(InFlightLoad::default(), load);
        if let Some(index) = &mut replica.precise
            && let Some(tokens) = tokens
        {
            index.sent(tokens);
        }
        if let Some(unsent) = &mut fleet.unsent {
            unsent.add(replica.name_hash, prefix, None);
        }
        fleet.remember_prompt(id, prefix, settings);
        let is_cold = !is_short && cached.share < WARM_SHARE;
        if is_cold {
            if let Some(unsent) = &mut fleet.unsent {
                unsent.add_long_prefill(fleet.replicas[id].name_hash, own_prefill);
            }
            fleet.note_long_prefill(id, own_prefill, now);
        }
        let model = fleet.owners[id];
        let is_loading = missing.is_some();
        Self {
            replica: id,
            model,
            load,
            matched_blocks,
            uncached_tokens,
            offloaded_share: cached.offloaded_share,
            prefill_cost,
            is_cold,
            was_alone,
            had_spare_cache,
            found_busy,
            is_loading,
        }
    }

    pub(super) fn end_loading(&mut self, demand: &Demand, fleet: &mut Fleet, is_loaded: bool) {
        let Some(adapter) = &demand.adapter else { return };
        let was_loading = std::mem::take(&mut self.is_loading);
        if was_loading && let Some(replica) = fleet.replicas.get_mut(self.replica) {
            replica.adapters.end_loading(adapter, is_loaded);
        }
    }

    pub(super) fn end(&mut self, demand: &Demand, fleet: &mut Fleet, was_prefilled: bool, now: Time) {
        self.end_loading(demand, fleet, false);
        let Some(replica) = fleet.replicas.get_mut(self.replica) else { return };
        replica.note_busy_time(now);
        replica.replace_load(self.load, InFlightLoad::default());
        if let Some(index) = &mut replica.precise
            && let Some(tokens) = &demand.tokens
        {
            index.ended(tokens);
        }
        if !was_prefilled {
            let prefix = &demand.prefix;
            let kept = self.matched_blocks;
            replica.retract(prefix, kept);
            if let Some(unsent) = &mut fleet.unsent {
                unsent.add(replica.name_hash, prefix, Some(kept));
            }
            if self.is_cold {
                fleet.retract_long_prefill(self.replica, self.prefill_cost);
            }
        }
    }
}
