//! Decides when and where each request goes. One [`Dispatcher`] holds all of a picker's queues and load counts.
//!
//! Each call takes the current time, and may leave [`Event`]s for the caller to act on. A request is queued in
//! `waiting` and taken from its queue in `dequeue`. `filter` finds the replicas that can take it, `placement` picks
//! one, and `in_flight` tracks the request until it ends.

mod assignment;
mod canary;
mod contention;
mod conversations;
mod dequeue;
mod fair;
mod fallback;
mod filter;
mod fleet;
mod forecast;
mod in_flight;
mod load;
mod open_requests;
mod outcome;
mod pairing;
mod peer_update;
mod peers;
mod placement;
mod precise;
mod prefill_admission;
mod probes;
mod quiet;
mod ranks;
mod recent_tenants;
mod shared_cache;
mod shedding;
mod silence;
mod status;
#[cfg(test)]
mod tests;
mod trace;
mod unread;
mod waiting;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use canary::{Canary, CanaryRequest};
use fastrand::Rng;
pub use fleet::{ModelRoute, RouteTable};
pub use forecast::Forecast;
use llmgw_config::Settings;
pub use llmgw_fleet::{LatencyLimits, Load, Role, parameters::Parameters};
pub use outcome::Outcome;
pub use peer_update::PeerUpdate;
pub use precise::TokenizeTarget;
pub use probes::{FailedAttempt, Probe};
pub use shared_cache::SharedCaches;
pub use silence::{HiddenOutput, HiddenOutputStart};
use slotmap::{SecondaryMap, SlotMap, new_key_type};
pub use status::{CacheStatus, PoolStatus, QueueStatus, ReplicaStatus};
pub use trace::{CacheDecision, ConsideredReplica, DispatchTrace, Eligibility, ReplicaVerdict, WaitReason};
pub use unread::LONG_RESPONSE_BYTES;

use self::{
    conversations::Turn, fleet::Fleet, in_flight::InFlightRequest, open_requests::OpenRequests, peers::Peers,
    ranks::Ranks, waiting::Waiting,
};
use crate::{
    Api, Error, Time,
    adapter::Adapter,
    kv::Tokens,
    prefix::Prefix,
    request::{AddedFields, Caller, Handoff, PromptCache},
    schedule::Profile,
};
pub use crate::{
    replica::{Access, DataParallelRank, HealthStatus, Provider, Proxy, ReplicaSpec},
    schedule::Scores,
};

new_key_type! {
    /// Identifies a request from [`Dispatcher::submit`] until [`Dispatcher::finish`].
    pub struct Ticket;
    /// Identifies a request from [`Dispatcher::open`] until [`Dispatcher::close`].
    pub struct OpenRequestId;
    pub struct ReplicaId;
    struct ModelId;
    struct TenantId;
}

/// What a request will ask of an engine.
#[derive(Debug, Clone, Default)]
pub struct Demand {
    pub caller: Caller,
    pub prompt_tokens: u64,
    pub sequences: u32,
    pub stream: bool,
    pub(crate) api: Option<Api>,
    pub(crate) prefix: Prefix,
    /// The prompt's exact tokens. If they are set, `prompt_tokens` is exact too.
    pub(crate) tokens: Option<Tokens>,
    /// The LoRA adapter, if the requested model name is an adapter's. The dispatcher fills this in.
    pub(crate) adapter: Option<Arc<Adapter>>,
    /// Whether one engine may prefill the prompt and another decode.
    pub(crate) can_be_split: bool,
    /// The most tokens that each sequence may produce.
    pub(crate) output_cap: Option<u64>,
    /// A hash of the headers by which a client, such as a coding agent, identifies its conversation.
    pub(crate) conversation_id: Option<u64>,
    /// The requested features for which a provider would charge beyond the tokens.
    pub(crate) unpriced: Vec<String>,
    /// The request's position in its conversation. The dispatcher fills this in.
    pub(crate) turn: Turn,
}

impl Demand {
    /// The exact tokens, if they are from `model`'s tokenizer. A fallback model has a different one.
    pub(crate) fn tokens_for(&self, model: &str) -> Option<&Tokens> {
        self.tokens.as_ref().filter(|tokens| &*tokens.model == model)
    }
}

/// Permission to send a request, with the chosen replicas and what the request to them must contain.
#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    /// The served name of the model that will answer: the requested model or one of its fallbacks.
    pub served_model: Arc<str>,
    /// The model's name at the engines.
    pub engine_model: Arc<str>,
    pub salt: Option<u64>,
    /// The salt for client-supplied media ids. It is always set with auth on, even for teams that share their caches,
    /// which could otherwise forge another team's salted ids.
    pub media_salt: Option<u64>,
    pub prompt_cache: PromptCache,
    /// An adapter that the chosen replica must load first.
    pub missing_adapter: Option<Arc<Adapter>>,
    pub handoff: Option<Box<Handoff>>,
    /// The prefill replica failed partway through this request.
    pub has_broken_prefill: bool,
    /// The chosen replica, followed by its backups. Never empty.
    pub replicas: Vec<Arc<ReplicaSpec>>,
    /// The band's priority as the engines express it. `None` if there is none to send, or if the replicas' engines
    /// order priorities differently.
    pub engine_priority: Option<i32>,
    pub cache: CacheDecision,
    /// The share of the prompt that the chosen replica is thought to have cached.
    pub match_ratio: f64,
    /// The number of cached tokens, if a precise index knows it.
    pub cached_tokens: Option<u64>,
    /// The prompt's length in tokens. An estimate is scaled by how earlier estimates compared with the engines' counts.
    pub prompt_tokens: u64,
    /// `match_ratio`, scaled by the share of predicted cache hits that the engines have confirmed.
    pub cached_share: f64,
    /// The chosen replica's context length, if it is known.
    pub context_tokens: Option<u64>,
    pub is_relayed: bool,
    pub parameters: Arc<Parameters>,
    /// The gateway-added request fields that the chosen replica is known to refuse, if it is a provider.
    pub refused_additions: AddedFields,
}

impl Grant {
    /// Records a broken prefill. The request may be what crashes engines, so it is not sent to any backup.
    pub fn note_broken_prefill(&mut self) {
        self.has_broken_prefill = true;
        self.replicas.truncate(1);
    }

    /// The headers to send to the engines with the request.
    pub fn engine_headers(&self, api: Api, is_stream: bool) -> impl Iterator<Item = (&'static str, String)> {
        // Some engines close the connection after a stream. `connection: close` keeps the next request from being sent
        // on a connection that is closing.
        let hangs_up = is_stream && self.replicas.iter().any(|replica| replica.engine.traits().closes_after_stream);
        let connection = hangs_up.then(|| ("connection", "close".into()));
        // Without this header, HTTP lets a server choose any encoding.
        let encoding = ("accept-encoding", "identity".into());
        let rank = self.replicas.first().and_then(|replica| replica.rank);
        let rank = rank.map(|rank| ("x-data-parallel-rank", rank.index.to_string()));
        [Some(encoding), self.priority_header(api), connection, rank].into_iter().flatten()
    }

    /// Engines ignore `priority` in the body of a Messages request, so it is sent in a header.
    fn priority_header(&self, api: Api) -> Option<(&'static str, String)> {
        let priority = self.engine_priority.filter(|_| api == Api::Messages)?;
        Some((self.replicas.first()?.engine.traits().priority_header, priority.to_string()))
    }
}

/// Something that the dispatcher's caller must act on.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "nearly every event is the large one, and a box would cost each request")]
pub enum Event<W> {
    /// A request's wait is over.
    Decided(W, Result<Grant, Error>, DispatchTrace),
    /// A report to the controller is due: [`Dispatcher::active_bands`] has grown, or a request has arrived for a model
    /// that has no replicas.
    ReportDue,
    /// The replica should be probed now, before its next scheduled probe.
    ProbeWanted(ReplicaId),
    /// The caller should send this canary and then pass it to [`Dispatcher::canary_ended`]. A replica has at most one
    /// canary at a time.
    CanaryWanted(Canary),
    /// [`SharedCaches::uses`] has changed, and should be reported to the other pickers.
    CacheUsed,
    /// A replica was ejected for the given reason, or was restored if the reason is `None`.
    HealthChanged(Arc<ReplicaSpec>, Option<&'static str>),
}

/// Queues requests and assigns them to replicas. `W` is whatever the caller needs in order to wake a request.
#[derive(Debug)]
pub struct Dispatcher<W> {
    pub shared_caches: SharedCaches,
    settings: Arc<Settings>,
    profiles: BTreeMap<Arc<str>, Profile>,
    fleet: Fleet,
    ranks: Ranks,
    peers: Peers,
    requests: SlotMap<Ticket, State<W>>,
    /// Every queued request, oldest first.
    arrivals: BTreeMap<u64, Ticket>,
    next_arrival: u64,
    /// Every queued request, by its deadline.
    deadlines: BTreeSet<(Time, Ticket)>,
    loads_taken_at: Time,
    /// When a blocked queue should be tried again even if nothing happens.
    retries: BTreeMap<ModelId, Time>,
    /// Bytes of the bodies that are uploading or queued.
    held_bytes: usize,
    open_requests: OpenRequests<W>,
    /// For each replica, the requests whose responses have reached [`LONG_RESPONSE_BYTES`].
    long_responses: SecondaryMap<ReplicaId, Vec<(Ticket, OpenRequestId)>>,
    draining: bool,
    rng: Rng,
    events: Vec<Event<W>>,
}

#[derive(Debug)]
enum State<W> {
    Waiting(Waiting<W>),
    InFlight(InFlightRequest),
    /// The request was refused, and [`Dispatcher::finish`] has not yet been called for it.
    Refused,
}

impl<W> Dispatcher<W> {
    pub fn new(settings: Arc<Settings>, seed: u64) -> Self {
        Self {
            profiles: settings
                .routing
                .profiles()
                .iter()
                .map(|(name, profile)| (name.as_str().into(), Profile::new(profile)))
                .collect(),
            fleet: Fleet::new(settings.pickers_share()),
            ranks: Ranks::default(),
            peers: Peers::default(),
            settings,
            requests: SlotMap::with_key(),
            arrivals: BTreeMap::new(),
            next_arrival: 0,
            deadlines: BTreeSet::new(),
            loads_taken_at: Time::ZERO,
            retries: BTreeMap::new(),
            held_bytes: 0,
            open_requests: OpenRequests::new(),
            long_responses: SecondaryMap::new(),
            shared_caches: SharedCaches::default(),
            draining: false,
            rng: Rng::with_seed(seed),
            events: Vec::new(),
        }
    }

    /// Replaces the routes. Replicas that stay keep their counts and health, and requests in flight carry on.
    pub fn apply(&mut self, table: RouteTable, now: Time) {
        if !self.has_routes() {
            self.loads_taken_at = now;
        }
        let renames = self.fleet.renames_in(&table);
        for state in self.requests.values_mut().take_while(|_| !renames.is_empty()) {
            if let State::Waiting(waiting) = state
                && let Some(name) = renames.get(&waiting.asked_for)
            {
                waiting.asked_for = name.clone();
            }
        }
        self.fleet.apply(self.ranks.expand(table), &self.settings, now);
        // Called for its side effect: it forgets the removed replicas that no request uses.
        self.lingering();
        for ticket in self.arrivals.values().copied().collect::<Vec<_>>() {
            self.retarget(ticket, now);
        }
        for model in self.fleet.models.keys().collect::<Vec<_>>() {
            self.dispatch_queued(model, now);
        }
    }

    pub fn has_routes(&self) -> bool {
        self.fleet.pickers > 0
    }

    /// Resolves a name or an alias to a served name. If several models share the alias, the hash `conversation` chooses
    /// among them.
    pub fn resolve(&self, name: &str, caller: &Caller, conversation: u64) -> Result<Arc<str>, Error> {
        let (first, _) = self.fleet.find(name)?;
        let is_permitted = |id: &ModelId| caller.allows_external || !self.fleet.models[*id].is_external;
        let chosen = self.fleet.names.choose(name, is_permitted, || conversation).unwrap_or(&first);
        Ok(self.fleet.models[*chosen].served_name_for(name))
    }

    /// Whether several models share this name.
    pub fn is_split(&self, name: &str) -> bool {
        self.fleet.names.targets(name).len() > 1
    }

    /// The served name of the model that would answer for `name` now.
    pub fn serving_model(&self, name: &str, caller: &Caller, now: Time) -> Option<Arc<str>> {
        let demand = Demand { caller: caller.clone(), can_be_split: true, ..Demand::default() };
        self.fleet.best_target_model(name, &demand, now).ok().map(|id| self.fleet.models[id].served_name_for(name))
    }

    /// Records that the provider refused the request with these gateway-added fields, and accepted it without them.
    pub fn additions_refused(&mut self, ticket: Ticket, refused: AddedFields) {
        if let Some(State::InFlight(in_flight)) = self.requests.get(ticket)
            && let Some(replica) = self.fleet.replicas.get_mut(in_flight.assignment.replica)
        {
            replica.refused_additions = replica.refused_additions.union(refused);
        }
    }

    /// Every name that clients may send, sorted.
    pub fn model_names(&self) -> Result<Vec<Arc<str>>, Error> {
        self.fleet.listed_names()
    }

    /// Refuses all queued requests, and all that arrive later.
    pub fn drain(&mut self, now: Time) {
        self.draining = true;
        for ticket in self.arrivals.values().copied().collect::<Vec<_>>() {
            self.refuse(ticket, Error::ShuttingDown, now);
        }
    }

    /// The latest time at which [`Self::tick`] must next be called.
    pub fn next_wakeup(&self) -> Option<Time> {
        self.deadlines.first().map(|(at, _)| *at).into_iter().chain(self.retries.values().copied()).min()
    }

    pub fn tick(&mut self, now: Time) {
        while let Some(&(_, ticket)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            self.expire(ticket, now);
        }
        for (model, _) in self.retries.extract_if(.., |_, at| *at <= now).collect::<Vec<_>>() {
            self.retarget_and_dispatch(model, now);
        }
    }

    pub fn take_events(&mut self) -> Vec<Event<W>> {
        std::mem::take(&mut self.events)
    }
}
