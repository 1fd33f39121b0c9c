//! The filters, which decide whether each of a model's replicas can take a request.

use std::{net::SocketAddr, sync::Arc};

use llmgw_config::Settings;

use super::{
    Demand, Eligibility, HealthStatus, ReplicaId, fleet::Fleet, prefill_admission::PrefillOptions, quiet::QuietTurns,
    waiting::FlowKey,
};
use crate::{
    Time,
    adapter::Adapter,
    kv::Tokens,
    rates::{Cached, Prefill, Rates},
    replica::{CapacityNeed, Replica},
    schedule::Candidate,
};

/// After this share of its wait limit, a request no longer requires KV cache room for the expected output of running
/// requests.
const OVERDUE_SHARE: f64 = 0.6;

/// The eligibility of each of a model's replicas for one request.
pub(super) struct FilterResult<'a> {
    pub(super) entries: Vec<FilteredReplica<'a>>,
    /// The capacity that the request needs. An estimated prompt length is scaled by [`Rates::token_scale`].
    pub(super) need: CapacityNeed,
    pub(super) turns: Option<QuietTurns>,
    pub(super) tokens: Option<&'a Tokens>,
    pub(super) demand: &'a Demand,
    pub(super) rates: &'a Rates,
    pub(super) settings: &'a Settings,
    pub(super) pickers: u32,
    is_only_picker: bool,
    /// The replicas to avoid because they have failed this request. At least one other usable replica remains.
    avoided: &'a [SocketAddr],
}

/// Which replicas one placement attempt may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PlacementScope {
    Anywhere,
    /// Only providers, because the request is not next for the model's own replicas.
    Providers,
}

/// The inputs to the filters, other than the request's own demand.
#[derive(Debug, Clone, Copy)]
pub(super) struct FilterOptions {
    /// The routing profile's `poolFirst` setting.
    pub(super) pool_first: bool,
    pub(super) scope: PlacementScope,
    /// A request at another picker comes first by band or fair share.
    pub(super) is_outranked: bool,
    /// Another long prompt is ahead of this request, here or at another picker.
    pub(super) follows_long_prompt: bool,
}

/// One replica, with the filters' result for the request.
pub(super) struct FilteredReplica<'a> {
    pub(super) id: ReplicaId,
    pub(super) replica: &'a Replica,
    pub(super) state: Eligibility,
    pub(super) cached: Cached,
    /// The replica that would prefill the prompt for this one.
    pub(super) partner: Option<ReplicaId>,
}

/// Sequences per unit of capacity, scaled so that a data-parallel rank is held to the same thresholds as an engine.
fn load_of(replica: &Replica) -> f64 {
    f64::from(replica.sequences()) * replica.spec.share_of_engine() / replica.capacity
}

impl<'a> FilterResult<'a> {
    /// Runs the filters. Returns `None` if the model is gone or has no replica.
    pub(super) fn new(
        fleet: &'a Fleet,
        flow: FlowKey,
        demand: &'a Demand,
        FilterOptions { pool_first, scope, is_outranked, follows_long_prompt }: FilterOptions,
        settings: &'a Settings,
        now: Time,
    ) -> Option<Self> {
        let model = fleet.models.get(flow.model)?;
        let (avoided, best) = fleet.best_avoiding(flow.model, demand, now)?;
        let tokens = demand.tokens_for(&model.name);
        let scale = if tokens.is_some() { 1.0 } else { model.rates.token_scale() };
        let waited = now.saturating_sub(demand.turn.since);
        // The band's longest wait sets the rate at which long prompts are forced into full caches. Fair share decides
        // which tenant's prompt goes next.
        let longest_wait =
            model.queues[flow.band].earliest_long_prompt().map_or(waited, |due| waited.max(now.saturating_sub(due)));
        let urgency = longest_wait.div_duration_f64(settings.admission.longest_hold());
        let protects_conversations = model.protects_conversations();
        // A conversation's turn keeps its waiting time when it is refused and retried, so it can wait longer for all
        // the KV cache that it needs.
        let is_held = protects_conversations && demand.turn.is_tracked();
        let wait_limit = if is_held { settings.admission.longest_hold() } else { settings.admission.queue_ttl };
        let is_overdue = waited >= wait_limit.mul_f64(OVERDUE_SHARE);
        let mut filtered = Self {
            tokens,
            entries: Vec::with_capacity(model.replicas.len()),
            need: CapacityNeed {
                tokens: (demand.prompt_tokens as f64 * scale) as u64,
                sequences: demand.sequences,
                output_tokens: model.rates.likely_output_tokens(demand.output_cap) * u64::from(demand.sequences),
                shared_tokens: 0,
                is_overdue,
                ceiling: settings.admission.bands[flow.band].saturation_ceiling,
                is_outranked,
                shares_model: model.recent_tenants.are_several(now),
            },
            turns: QuietTurns::of(fleet, flow.model, flow.band, &settings.admission, now),
            demand,
            rates: &model.rates,
            settings,
            pickers: fleet.uncoordinated_pickers(),
            is_only_picker: fleet.pickers == 1 && !fleet.has_all_peers,
            avoided,
        };
        let mut next_place = 0;
        let mut guess = 0;
        for (id, replica) in fleet.replicas_and_providers(flow.model, demand.caller.allows_external) {
            let place = filtered
                .turns
                .as_ref()
                .filter(|turns| turns.must_yield)
                .and_then(|turns| turns.place_of(id, &mut next_place));
            let is_usable = fleet.is_usable(flow.model, replica, demand, now);
            let cached = replica.cached(&demand.prefix, tokens, &mut guess);
            let mut entry = FilteredReplica { id, replica, state: Eligibility::Incompatible, cached, partner: None };
            if is_usable {
                entry.state = filtered.eligibility(&entry, best, place, now);
            }
            filtered.entries.push(entry);
        }
        filtered.exclude(Eligibility::Full, |replica| {
            scope == PlacementScope::Providers && replica.spec.provider.is_none()
        });
        if model.has_roles {
            filtered.pair_up(fleet, model, now);
        }
        let options = PrefillOptions { band: flow.band, follows_long_prompt, protects_conversations, urgency };
        filtered.protect_caches(options, now);
        loop {
            filtered.keep_to_preferred(pool_first);
            if filtered.pace_prefills(options, now)
                || waited < settings.admission.overflow_after()
                || !filtered.reopen_others()
            {
                return Some(filtered);
            }
        }
    }

    /// Excludes lower-priority pools if a higher one has room, and replicas that lack the request's adapter if a
    /// replica that has it is open and not overloaded.
    fn keep_to_preferred(&mut self, pool_first: bool) {
        let top_priority = self.in_state(Eligibility::Available).map(|entry| entry.replica.priority).max().unwrap_or(0);
        // A provider's lower priority applies even without `poolFirst`, because a provider costs money and takes data
        // outside the organisation.
        let is_ranked = |replica: &Replica| pool_first || replica.spec.provider.is_some();
        self.exclude(Eligibility::LowerPool, |replica| is_ranked(replica) && replica.priority < top_priority);
        if let Some(adapter) = &self.demand.adapter {
            let overload = self.overload();
            let has_it = |replica: &Replica| replica.adapters.will_have(adapter);
            if self
                .in_state(Eligibility::Available)
                .any(|entry| has_it(entry.replica) && load_of(entry.replica) <= overload)
            {
                self.exclude(Eligibility::LacksAdapter, |replica| !has_it(replica));
            }
        }
    }

    /// Undoes [`Self::keep_to_preferred`]. Returns whether any replica was reopened.
    fn reopen_others(&mut self) -> bool {
        let mut has_reopened = false;
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| matches!(entry.state, Eligibility::LowerPool | Eligibility::LacksAdapter))
        {
            entry.state = Eligibility::Available;
            has_reopened = true;
        }
        has_reopened
    }

    pub(super) fn uncached_tokens(&self, replica: &Replica) -> f64 {
        self.need.tokens as f64 * (1.0 - self.cached(replica).share)
    }

    pub(super) fn prefill_cost(&self, cached: Cached) -> f64 {
        self.rates.prefill_cost(Prefill::of(self.need.tokens, cached))
    }

    pub(super) fn exclude(&mut self, state: Eligibility, applies: impl Fn(&Replica) -> bool) {
        let open = self.entries.iter_mut().filter(|entry| entry.state == Eligibility::Available);
        for entry in open.filter(|entry| applies(entry.replica)) {
            entry.state = state;
        }
    }

    /// The load above which a replica is so much busier than the least loaded one that its cached prefixes and adapters
    /// are ignored.
    fn overload(&self) -> f64 {
        let tree = &self.settings.routing.prefix.approx_tree;
        let least = self.in_state(Eligibility::Available).map(|entry| load_of(entry.replica)).fold(f64::MAX, f64::min);
        (least + f64::from(tree.balance_abs_threshold)).max(least * tree.balance_rel_threshold)
    }

    pub(super) fn in_state(&self, state: Eligibility) -> impl Iterator<Item = &FilteredReplica<'a>> {
        self.entries.iter().filter(move |entry| entry.state == state)
    }

    pub(super) fn lower_bands_yield(&self) -> bool {
        self.turns.as_ref().is_some_and(|turns| !turns.must_yield)
    }

    /// Whether `backup` can take the request if `choice` fails. Envoy sends a backup the body that was built for
    /// `choice`, and loads no adapter for it.
    pub(super) fn can_back_up(&self, choice: &FilteredReplica<'_>, backup: &Replica) -> bool {
        let is_split = choice.partner.is_some();
        let choice = choice.replica;
        // A backup also receives the rank header that was set for the chosen replica.
        let is_same_engine = backup.spec.name == choice.spec.name;
        if is_same_engine
            || backup.spec.rank_index() != choice.spec.rank_index()
            || backup.spec.needs_relay()
            || !backup.spec.takes_same_request_as(&choice.spec)
            || choice.spec.provider.is_some()
            || (is_split && !backup.spec.pairs_with(&choice.spec))
        {
            return false;
        }
        let is_alike =
            |adapter: &Arc<Adapter>| backup.adapters.has(adapter) && backup.spec.engine == choice.spec.engine;
        self.demand.caller.can_reach(backup.spec.address) && self.demand.adapter.as_ref().is_none_or(is_alike)
    }

    pub(super) fn has_room(&self, replica: &Replica) -> bool {
        replica.has_room(self.need, &self.settings.admission, self.pickers)
    }

    pub(super) fn cached(&self, replica: &Replica) -> Cached {
        replica.cached(&self.demand.prefix, self.tokens, &mut 0)
    }

    /// The open replicas, in the order of [`Self::in_state`].
    pub(super) fn candidates(&self, now: Time) -> Vec<Candidate<'a>> {
        let overload = self.overload();
        let prefill_seconds = self.rates.prefill_seconds();
        // A peer may have begun a lower band's prefill, not yet reported, on any replica but the quiet one.
        let quiet = self
            .turns
            .as_ref()
            .filter(|_| self.lower_bands_yield() && !self.is_only_picker)
            .and_then(QuietTurns::quiet_replica);
        let unseen =
            quiet.map_or(0.0, |_| self.rates.usual_uncached_tokens().unwrap_or(0.0).max(self.need.tokens as f64));

        let mut candidates = Vec::with_capacity(self.entries.len());
        for &FilteredReplica { id, replica, cached, .. } in self.in_state(Eligibility::Available) {
            let sequences = replica.sequences();
            let slot_wait = prefill_seconds
                .map_or(0.0, |seconds| replica.slot_wait_seconds(sequences) * replica.capacity / seconds);
            let credited = if load_of(replica) > overload { Cached::default() } else { cached };
            candidates.push(Candidate {
                replica,
                match_ratio: cached.share,
                credited_match: credited.share,
                prefill_cost: self.prefill_cost(credited),
                sequences,
                wait: replica.pending_prefill(prefill_seconds, now)
                    + slot_wait
                    + if quiet == Some(id) { 0.0 } else { unseen },
            });
        }
        candidates
    }

    /// `place` is the replica's position in the rotation of quiet turns, if the request must yield.
    fn eligibility(
        &self,
        entry: &FilteredReplica<'_>,
        best: HealthStatus,
        place: Option<usize>,
        now: Time,
    ) -> Eligibility {
        let replica = entry.replica;
        // A cached prefix is assumed to be shared with running requests, unless it is this conversation's own context.
        // That context is idle, so the KV cache usage does not include it yet.
        let shared_share = if self.demand.turn.earlier.is_none() { entry.cached.share } else { 0.0 };
        let need = CapacityNeed { shared_tokens: (shared_share * self.need.tokens as f64) as u64, ..self.need };
        let is_pinned = self.demand.caller.pin.as_deref().map(|pin| pin == &*replica.spec.name);
        let is_closed =
            |(turns, place): (&QuietTurns, usize)| !turns.allows(place, replica, self.prefill_cost(entry.cached), now);
        match replica.health.status(now) {
            HealthStatus::Busy if best < HealthStatus::Busy && is_pinned != Some(true) => Eligibility::Busy,
            HealthStatus::Ejected if best < HealthStatus::Ejected && is_pinned != Some(true) => Eligibility::Ejected,
            _ if !replica.has_room(need, &self.settings.admission, self.pickers) => Eligibility::Full,
            _ if self.turns.as_ref().zip(place).is_some_and(is_closed) => Eligibility::Quiet,
            _ if is_pinned == Some(false) || !self.demand.caller.can_reach(replica.spec.address) => {
                Eligibility::NotPinned
            }
            _ if self.avoided.contains(&replica.spec.address) => Eligibility::Tried,
            _ => Eligibility::Available,
        }
    }
}
