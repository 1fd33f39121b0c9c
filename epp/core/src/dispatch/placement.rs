//! Filters, scores and picks replicas, and counts the request in the same step, so that two requests in a burst
//! cannot be given the same free capacity.

use std::sync::Arc;

use llmgw_config::PriorityOrder;

use super::{
    CacheDecision, ConsideredReplica, DispatchTrace, Dispatcher, Eligibility, Event, Grant, HealthStatus, ModelId,
    ReplicaId, ReplicaSpec, ReplicaVerdict, Scores, State, Ticket, WaitReason,
    filter::{FilterOptions, FilterResult, FilteredReplica, PlacementScope},
    in_flight::InFlightRequest,
    trace::MAX_CONSIDERED,
    waiting::Waiting,
};
use crate::{
    Time,
    prefix::Prefix,
    replica::CapacityNeed,
    request::{Handoff, PromptCache},
    schedule::{Candidate, Profile, ScoringContext},
};

/// No replica can take the request now.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Blocked {
    pub(super) need: CapacityNeed,
    /// When to try again: the end of a quiet turn, of a replica's pending prefills, or of the wait for a peer sync.
    pub(super) until: Option<Time>,
    /// Other replicas have room, but the request is pinned elsewhere or has already tried them.
    pub(super) only_excluded_have_room: bool,
    /// A replica has room, but prefill admission does not let the request start there yet.
    pub(super) is_deferred: bool,
    pub(super) block_reason: BlockReason,
}

impl Blocked {
    /// Works out why the filters left no replica open, and when that may change.
    fn without_candidates(filtered: &FilterResult<'_>, now: Time) -> Self {
        let any_is = |state: Eligibility| filtered.in_state(state).next().is_some();
        let is_deferred = filtered.is_deferred();
        let only_excluded_have_room = !is_deferred && (any_is(Eligibility::NotPinned) || any_is(Eligibility::Tried));
        let turns = filtered.turns.as_ref().filter(|_| any_is(Eligibility::Quiet));
        let end_of_quiet = turns
            .map(|turns| turns.next_opening(filtered.in_state(Eligibility::Quiet).map(|entry| entry.replica), now));
        let until = end_of_quiet.into_iter().chain(filtered.next_prefill_opening(now)).min();
        Self { need: filtered.need, until, only_excluded_have_room, is_deferred, block_reason: filtered.block_reason() }
    }
}

/// What stands in the way of a blocked request, which decides whether later requests may pass it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum BlockReason {
    /// No replica has room, or can begin even a short prefill, so the requests behind it wait too.
    #[default]
    NoRoom,
    /// The request must wait because its prefill is long. Shorter prompts may pass it.
    LongPrefill,
    /// The request waits for the replica that has it cached, or for far more room than others need. Others may pass it.
    RequestSpecific,
}

/// The replicas that were picked for a request.
struct Selection<'a> {
    /// The filters' entry for the first replica.
    chosen: &'a FilteredReplica<'a>,
    /// The same replica, as the scorers saw it.
    choice: &'a Candidate<'a>,
    candidates: &'a [Candidate<'a>],
    /// The first replica, and then its backups.
    order: &'a [ReplicaId],
}

impl<W> Dispatcher<W> {
    /// Picks a replica and its backups for a queued request, and counts the request as in flight there.
    pub(super) fn place(&mut self, ticket: Ticket, scope: PlacementScope, now: Time) -> Result<(), Blocked> {
        let mut rng = self.rng.fork();
        let (waiting, (profile_name, profile), filtered) =
            self.run_filters(ticket, scope, now).ok_or_else(Blocked::default)?;
        let candidates = filtered.candidates(now);
        if candidates.is_empty() {
            return Err(Blocked::without_candidates(&filtered, now));
        }

        if let Some(until) = self.awaits_peer_sync(waiting.flow, now).filter(|_| !filtered.lower_bands_yield()) {
            return Err(Blocked { need: filtered.need, until: Some(until), ..Blocked::default() });
        }

        let model = &self.fleet.models[waiting.flow.model];
        let settings = &*self.settings;
        let demand = &waiting.demand;
        let prompt_tokens = filtered.need.tokens;
        let session = demand.caller.session;
        let pickers = self.fleet.uncoordinated_pickers();
        let scores = profile.score(&ScoringContext {
            candidates: &candidates,
            session,
            last_replica: demand.turn.earlier.and_then(|earlier| earlier.replica),
            lower_bands_yield: filtered.lower_bands_yield(),
            rates: &model.rates,
            settings,
            pickers,
        });
        let attempts = if demand.caller.pin.is_some() { 1 } else { settings.routing.retries + 1 };
        let attempts = attempts.min(demand.caller.max_attempts.unwrap_or(attempts));
        let picked = profile.pick(&candidates, &scores, attempts, &mut rng);
        let ids: Vec<ReplicaId> = filtered.in_state(Eligibility::Available).map(|entry| entry.id).collect();
        let mut order: Vec<ReplicaId> = picked.iter().map(|index| ids[*index]).collect();
        let choice = &candidates[picked[0]];
        let chosen = filtered.in_state(Eligibility::Available).nth(picked[0]).ok_or_else(Blocked::default)?;
        order.retain(|id| *id == chosen.id || filtered.can_back_up(chosen, &self.fleet.replicas[*id]));
        add_remaining_backups(&mut order, chosen, attempts, &filtered, now);
        let partner = chosen.partner;

        let team_salt = self.team_salt(waiting);
        let selection = Selection { chosen, choice, candidates: &candidates, order: &order };
        let grant = self.build_grant(waiting, &filtered, selection, rng.u64(..), now);
        let trace = DispatchTrace {
            considered: considerations(&filtered, &candidates, &scores, &picked),
            scored: candidates.len(),
            filtered: filtered.entries.len() - candidates.len(),
            ..self.base_trace(waiting, profile_name, now)
        };

        let is_round_robin = profile.is_round_robin();
        for (id, scores) in ids.into_iter().zip(scores) {
            self.fleet.replicas[id].scores = scores;
        }
        let mut waiting = self.dequeue(ticket).ok_or_else(Blocked::default)?;
        self.fleet.dispatch_turn(waiting.flow.model, &mut waiting.demand);
        if is_round_robin {
            self.advance_round_robin(waiting.flow.model, order[0]);
        }
        if team_salt.is_some_and(|salt| self.shared_caches.note(&self.fleet, &order, salt, now)) {
            self.events.push(Event::CacheUsed);
        }
        let mut in_flight = InFlightRequest::new(waiting.demand, prompt_tokens, waiting.flow, order, now);
        in_flight.begin(partner, &mut self.fleet, &self.settings, now);
        self.requests[ticket] = State::InFlight(in_flight);
        self.events.push(Event::Decided(waiting.waker, Ok(grant), trace));
        Ok(())
    }

    /// The salt that separates the caller's team in an engine's cache. With auth off there are no teams to keep apart.
    fn team_salt(&self, waiting: &Waiting<W>) -> Option<u64> {
        self.settings.auth.enabled.then(|| waiting.demand.caller.salt.unwrap_or(0))
    }

    /// Collects what the pipeline needs to send the request to the selected replicas.
    fn build_grant(
        &self,
        waiting: &Waiting<W>,
        filtered: &FilterResult<'_>,
        Selection { chosen, choice, candidates, order }: Selection<'_>,
        handoff_id: u64,
        now: Time,
    ) -> Grant {
        let model = &self.fleet.models[waiting.flow.model];
        let demand = &waiting.demand;
        let replicas: Vec<_> = order.iter().map(|id| self.fleet.replicas[*id].spec.clone()).collect();
        let adapter = demand.adapter.as_ref();
        let team_salt = self.team_salt(waiting);
        let access = |salt| self.shared_caches.access(&self.fleet, order, salt, now);
        let engine_model = choice.replica.spec.name_for(&model.name);
        let mut grant = Grant {
            prompt_cache: team_salt.map_or(PromptCache::Usable, access),
            served_model: adapter.map_or(&model.name, |adapter| &adapter.name).clone(),
            engine_model: adapter
                .map_or(engine_model.clone(), |adapter| adapter.name_at(choice.replica.spec.engine, engine_model)),
            salt: adapter.map(|adapter| adapter.salted(demand.caller.salt)).or(demand.caller.salt),
            media_salt: team_salt,
            has_broken_prefill: false,
            missing_adapter: adapter.filter(|adapter| !choice.replica.adapters.has(adapter)).cloned(),
            handoff: chosen.partner.map(|id| {
                let spec = &self.fleet.replicas[id].spec;
                let model = spec.name_for(&self.fleet.models[self.fleet.owners[id]].name).clone();
                Handoff::new(spec.clone(), model, handoff_id).into()
            }),
            engine_priority: self.engine_priority(waiting.flow.band, &replicas),
            replicas,
            cache: self.cache_decision(&demand.prefix, choice, candidates, filtered),
            match_ratio: choice.match_ratio,
            cached_tokens: choice
                .replica
                .cached_tokens(filtered.tokens)
                .filter(|_| chosen.cached.offloaded_share == 0.0),
            prompt_tokens: filtered.need.tokens,
            cached_share: choice.match_ratio * model.rates.cache_hit_rate(),
            context_tokens: choice.replica.context.and_then(|context| context.tokens).or(model.context_tokens),
            is_relayed: model.is_relayed,
            parameters: model.parameters.clone(),
            refused_additions: choice.replica.refused_additions,
        };
        if choice.replica.spec.provider.is_some() {
            grant.salt = None;
            grant.engine_priority = None;
            grant.context_tokens = None;
            grant.media_salt = None;
        }
        grant
    }

    /// Moves a replica back in the round-robin order. A replica with more capacity gets its next turn sooner.
    fn advance_round_robin(&mut self, model: ModelId, replica: ReplicaId) {
        let position = &mut self.fleet.models[model].round_robin_position;
        let replica = &mut self.fleet.replicas[replica];
        *position = position.max(replica.round_robin_position);
        replica.round_robin_position = *position + 1.0 / replica.capacity;
    }

    /// Explains why a request is still queued.
    pub fn trace(&self, ticket: Ticket, now: Time) -> Option<DispatchTrace> {
        let Some((waiting, (profile_name, _), filtered)) = self.run_filters(ticket, PlacementScope::Anywhere, now)
        else {
            let waiting = self.waiting(ticket).filter(|waiting| self.fleet.models.contains_key(waiting.flow.model))?;
            return Some(DispatchTrace {
                wait_reason: Some(WaitReason::NoReplica),
                ..self.base_trace(waiting, &Arc::default(), now)
            });
        };
        let reasons = [
            (Eligibility::Available, WaitReason::OthersFirst),
            (Eligibility::LacksPrefix, WaitReason::OwnReplica),
            (Eligibility::CacheFull, WaitReason::CacheFull),
            (Eligibility::Prefilling, WaitReason::Prefilling),
            (Eligibility::Quiet, WaitReason::Quiet),
        ];
        let reason = reasons.into_iter().find(|(state, _)| filtered.in_state(*state).next().is_some());
        Some(DispatchTrace {
            considered: filtered.entries.iter().take(MAX_CONSIDERED).map(unscored).collect(),
            filtered: filtered.entries.len(),
            wait_reason: Some(reason.map_or(WaitReason::Full, |(_, reason)| reason)),
            ..self.base_trace(waiting, profile_name, now)
        })
    }

    fn base_trace(&self, waiting: &Waiting<W>, profile: &Arc<str>, now: Time) -> DispatchTrace {
        DispatchTrace {
            queue: self.fleet.models[waiting.flow.model].name.clone(),
            found_waiting: waiting.found_waiting,
            waited: now.saturating_sub(waiting.flow.since),
            waited_before: waiting.flow.since.saturating_sub(waiting.demand.turn.since),
            slo: self.fleet.models[waiting.flow.model].slo,
            profile: profile.clone(),
            ..DispatchTrace::default()
        }
    }

    /// Chooses the routing profile and runs the filters. The request's profile takes precedence, then the key's, then
    /// the model's, then the default.
    fn run_filters(
        &self,
        ticket: Ticket,
        scope: PlacementScope,
        now: Time,
    ) -> Option<(&Waiting<W>, NamedProfile<'_>, FilterResult<'_>)> {
        let waiting = self.waiting(ticket)?;
        let caller = &waiting.demand.caller;
        let names = [&caller.profile, &caller.key_profile, &self.fleet.models.get(waiting.flow.model)?.profile];
        let mut names = names.into_iter().flatten().chain([&self.settings.routing.default_profile]);
        let profile = names.find_map(|name| self.profiles.get_key_value(name.as_str()))?;
        let options = FilterOptions {
            pool_first: profile.1.pool_first,
            scope,
            is_outranked: self.is_outranked(waiting.flow, now),
            follows_long_prompt: self.follows_long_prompt(waiting),
        };
        let filtered = FilterResult::new(&self.fleet, waiting.flow, &waiting.demand, options, &self.settings, now)?;
        Some((waiting, profile, filtered))
    }

    /// The `priority` to send for a band. Every attempt has the same body, so it is set only if all the replicas
    /// interpret it in the same way.
    fn engine_priority(&self, band: usize, replicas: &[Arc<ReplicaSpec>]) -> Option<i32> {
        let mut orders = replicas.iter().map(|replica| self.settings.priority_order_of(replica.engine));
        let order = orders.next().filter(|first| orders.all(|order| order == *first))?;
        let admission = &self.settings.admission;
        let priority = admission.bands[band].priority;
        match order {
            // The default band gets 0, which is also what the engine gives to requests from elsewhere.
            PriorityOrder::LowerFirst => {
                Some(admission.bands[admission.default_band()].priority - priority).filter(|value| *value != 0)
            }
            PriorityOrder::HigherFirst => Some(priority),
            PriorityOrder::Unsupported => None,
        }
    }

    fn cache_decision(
        &self,
        prefix: &Prefix,
        choice: &Candidate<'_>,
        candidates: &[Candidate<'_>],
        filtered: &FilterResult<'_>,
    ) -> CacheDecision {
        let is_hit = |share: f64| share > 0.0 && share >= self.settings.routing.prefix.approx_tree.cache_threshold;
        let full = filtered
            .entries
            .iter()
            .filter(|entry| matches!(entry.state, Eligibility::Full | Eligibility::Quiet | Eligibility::CacheFull));
        let mut elsewhere =
            candidates.iter().map(|other| other.match_ratio).chain(full.map(|entry| entry.cached.share));
        if prefix.hashes().is_empty() && filtered.tokens.is_none() {
            CacheDecision::NotIndexed
        } else if is_hit(choice.match_ratio) {
            CacheDecision::Hit
        } else if elsewhere.any(is_hit) {
            CacheDecision::BalanceOverride
        } else if choice.replica.stale {
            CacheDecision::Stale
        } else {
            CacheDecision::MissMinLoad
        }
    }
}

type NamedProfile<'a> = (&'a Arc<str>, &'a Profile);

/// Fills `order` up to `attempts` with replicas that were not picked, the most suitable first.
fn add_remaining_backups(
    order: &mut Vec<ReplicaId>,
    choice: &FilteredReplica<'_>,
    attempts: usize,
    filtered: &FilterResult<'_>,
    now: Time,
) {
    if order.len() == attempts {
        return;
    }
    let suitable = |state| filtered.in_state(state).filter(|entry| filtered.can_back_up(choice, entry.replica));
    // An open replica may have been passed over for a better one that cannot be a backup for the chosen replica.
    let passed_over =
        Vec::from_iter(suitable(Eligibility::Available).filter(|entry| !order.contains(&entry.id)).take(attempts));
    let with_room = [Eligibility::WrongRole, Eligibility::LowerPool, Eligibility::Quiet, Eligibility::CacheFull]
        .into_iter()
        .flat_map(suitable);
    // A replica that fails requests at once always has room, so it attracts the queue. Overfilling a healthy replica is
    // better than failing those requests.
    let full = suitable(Eligibility::Full).filter(|entry| entry.replica.health.status(now) == HealthStatus::Healthy);
    let least_full = full.min_by_key(|entry| entry.replica.sequences());
    let busy = suitable(Eligibility::Busy).filter(|entry| filtered.has_room(entry.replica));
    let missing = attempts - order.len();
    let backups = passed_over.into_iter().chain(with_room).chain(least_full).chain(busy);
    order.extend(backups.map(|entry| entry.id).take(missing));
}

/// Lists the replicas for a trace: those that were picked, then the other candidates, then those that were filtered
/// out.
fn considerations(
    filtered: &FilterResult<'_>,
    candidates: &[Candidate<'_>],
    scores: &[Scores],
    picked: &[usize],
) -> Vec<ConsideredReplica> {
    let others = (0..candidates.len()).filter(|index| !picked.contains(index));
    let scored = picked.iter().copied().chain(others).map(|index| scored(&candidates[index], scores[index]));
    let unscored = filtered.entries.iter().filter(|entry| entry.state != Eligibility::Available).map(unscored);
    scored.chain(unscored).take(MAX_CONSIDERED).collect()
}

fn scored(candidate: &Candidate<'_>, scores: Scores) -> ConsideredReplica {
    let match_ratio = candidate.match_ratio as f32;
    let verdict = ReplicaVerdict::Scored { scores, match_ratio, wait_tokens: candidate.wait as u32 };
    ConsideredReplica { replica: candidate.replica.spec.clone(), sequences: candidate.sequences, verdict }
}

fn unscored(entry: &FilteredReplica<'_>) -> ConsideredReplica {
    ConsideredReplica {
        replica: entry.replica.spec.clone(),
        sequences: entry.replica.sequences(),
        verdict: ReplicaVerdict::Unscored(entry.state),
    }
}
