//! The models and replicas that the routes name.

use std::{sync::Arc, time::Duration};

use llmgw_config::Settings;
use llmgw_fleet::{LatencyLimits, parameters::Parameters};
use llmgw_tenancy::{Amount, Price};
use rustc_hash::FxHashMap;
use slotmap::{SecondaryMap, SlotMap};

use super::{
    ModelId, ReplicaId, ReplicaSpec, Ticket, contention::PeerContention, conversations::Conversations, fair::BandQueue,
    load::LoadMeter, peers::PendingUpdate, quiet::BandActivity, recent_tenants::RecentTenants, silence::MISSED_SCRAPES,
};
use crate::{
    Error, Time,
    adapter::Adapter,
    model_names::ModelNames,
    prefix::{BYTES_PER_TOKEN, IndexCapacity, Prefix},
    rates::Rates,
    replica::Replica,
};

/// The controller's routes, with host names resolved to addresses.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RouteTable {
    pub models: Vec<ModelRoute>,
    /// The number of pickers that send to these replicas, including this one.
    pub pickers: u32,
}

/// One model's names, settings and replicas.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ModelRoute {
    pub served_name: String,
    pub aliases: Vec<String>,
    pub weighted_aliases: Vec<(String, u32)>,
    pub fallbacks: Vec<String>,
    pub routing_profile: Option<String>,
    pub price: Price,
    pub audio_minute_price: Option<Amount>,
    pub parameters: Arc<Parameters>,
    pub tokens_per_media_part: Option<u32>,
    pub is_relayed: bool,
    pub adapters: Vec<Adapter>,
    /// The model that prefills this model's prompts, and the fewest uncached tokens for which it is used.
    pub prefill: Option<(String, u64)>,
    /// The model only prefills for another, and clients cannot request it.
    pub only_prefills: bool,
    /// The model is served by providers, and is not meant to have other replicas.
    pub is_external: bool,
    pub replicas: Vec<ReplicaSpec>,
    /// How long a request may wait while the model has no replica. Set only if the model starts replicas on demand.
    pub hold: Option<Duration>,
    /// The latency limits against which responses are counted, if there are any.
    pub slo: Option<LatencyLimits>,
    /// The bands in which any picker has recently served the model, as indexes into `admission.bands`.
    pub active_bands: Vec<usize>,
}

/// A model's routing state: its replicas, its queues and its measured rates.
#[derive(Debug, Default)]
pub(super) struct Model {
    pub(super) name: Arc<str>,
    pub(super) profile: Option<String>,
    pub(super) is_relayed: bool,
    pub(super) parameters: Arc<Parameters>,
    pub(super) has_precise_index: bool,
    pub(super) adapters: FxHashMap<Arc<str>, Arc<Adapter>>,
    pub(super) prefill: Option<(ModelId, u64)>,
    pub(super) has_roles: bool,
    pub(super) replicas: Vec<ReplicaId>,
    /// External providers, which serve only callers whose requests may leave the organisation.
    pub(super) providers: Vec<ReplicaId>,
    pub(super) is_external: bool,
    /// One queue for each band, highest band first.
    pub(super) queues: Vec<BandQueue>,
    /// Requests that reached the head of their queue, and now wait outside it for the replica to which they are pinned.
    pub(super) parked: Vec<Ticket>,
    pub(super) activity: BandActivity,
    pub(super) recent_tenants: RecentTenants,
    pub(super) load_meter: LoadMeter,
    pub(super) contention: PeerContention,
    pub(super) conversations: Conversations,
    hold: Option<Duration>,
    pub(super) slo: Option<LatencyLimits>,
    pub(super) rates: Rates,
    /// The longest context length among the model's replicas. The value is kept while the model has no replica.
    pub(super) context_tokens: Option<u64>,
    /// A request has needed the context length, so the engines are asked for it.
    pub(super) wants_context: bool,
    /// The round-robin picker's position.
    pub(super) round_robin_position: f64,
    pub(super) fallbacks: Vec<ModelId>,
}

impl Model {
    /// Applies a route's settings. It takes the adapters and the profile out of `route`, and leaves the replicas.
    fn configure(&mut self, route: &mut ModelRoute, settings: &Settings) {
        // Envoy sends every backup the same request, so replicas that need different requests must use Relay.
        let engines = Vec::from_iter(route.replicas.iter().filter(|spec| spec.provider.is_none()));
        let needs_relay = engines.array_windows().any(|[one, next]| !one.takes_same_request_as(next));
        self.is_relayed = route.is_relayed || needs_relay;
        self.has_roles = route.replicas.iter().any(|spec| spec.role.is_some());
        self.has_precise_index = route.replicas.iter().any(|spec| spec.has_kv_events);
        self.adapters = route.adapters.drain(..).map(|adapter| (adapter.name.clone(), adapter.into())).collect();
        self.queues.resize_with(settings.admission.bands.len(), BandQueue::default);
        self.activity.set_reported(&route.active_bands);
        self.profile = route.routing_profile.take();
        self.is_external = route.is_external;
        self.hold = route.hold;
        self.slo = route.slo;
        self.parameters = route.parameters.clone();
    }

    /// The model name in the response, which is an adapter's own name if one was requested.
    pub(super) fn served_name_for(&self, asked_for: &str) -> Arc<str> {
        self.adapters.get(asked_for).map_or(&self.name, |adapter| &adapter.name).clone()
    }

    /// How long requests are held, if the model has no replica and starts one on demand.
    pub(super) fn cold_start_hold(&self) -> Option<Duration> {
        self.hold.filter(|_| self.replicas.is_empty())
    }

    /// Whether a long prompt must wait for room beside the conversations that are between their turns.
    pub(super) fn protects_conversations(&self) -> bool {
        self.conversations.dominate_load() && self.rates.engines_cache_prompts()
    }

    pub(super) fn queued(&self) -> impl Iterator<Item = Ticket> {
        self.queues.iter().flat_map(BandQueue::tickets).chain(self.parked.iter().copied())
    }
}

/// A replica that has been removed from the routes.
#[derive(Debug)]
pub(super) struct RemovedReplica {
    pub(super) name: Arc<str>,
    /// The replica is no longer probed. If it was making progress when it left the routes, its silent streams count as
    /// alive until the drain timeout.
    pub(super) alive_until: Time,
}

/// All the models and replicas that this picker routes to.
#[derive(Debug, Default)]
pub(super) struct Fleet {
    pub(super) models: SlotMap<ModelId, Model>,
    pub(super) replicas: SlotMap<ReplicaId, Replica>,
    pub(super) owners: SecondaryMap<ReplicaId, ModelId>,
    /// 0 until the first routes arrive.
    pub(super) pickers: u32,
    /// Whether recent updates have arrived from all the other pickers.
    pub(super) has_all_peers: bool,
    /// The changes for the next peer update. `None` unless pickers share state.
    pub(super) unsent: Option<PendingUpdate>,
    pub(super) by_name_hash: FxHashMap<u64, ReplicaId>,
    /// Replicas that have left the routes, for as long as a request may be using them.
    pub(super) removed_replicas: FxHashMap<ReplicaId, RemovedReplica>,
    pub(super) names: ModelNames<ModelId>,
}

impl Fleet {
    pub(super) fn new(is_shared: bool) -> Self {
        Self { unsent: is_shared.then(PendingUpdate::default), ..Self::default() }
    }

    /// The number of pickers that divide a replica's headroom without knowing each other's load.
    pub(super) fn uncoordinated_pickers(&self) -> u32 {
        if self.has_all_peers { 1 } else { self.pickers }
    }

    pub(super) fn remember_prompt(&mut self, id: ReplicaId, prefix: &Prefix, settings: &Settings) {
        if let Some(tokens) = self.replicas[id].offload_tokens() {
            let room = self.index_room(id, Some(tokens), settings);
            self.replicas[id].offload_index.insert(prefix, room);
        }
        let room = self.index_room(id, self.replicas[id].cache_tokens(), settings);
        self.replicas[id].index.insert(prefix, room);
    }

    /// Trims a replica's prefix index after a prefill has ended.
    pub(super) fn trim_index(&mut self, id: ReplicaId, settings: &Settings) {
        let room = self.index_room(id, self.replicas[id].cache_tokens(), settings);
        self.replicas[id].index.trim(room);
    }

    fn index_room(&self, id: ReplicaId, cache_tokens: Option<u64>, settings: &Settings) -> IndexCapacity {
        let tree = &settings.routing.prefix.approx_tree;
        let token_scale = self.models[self.owners[id]].rates.token_scale();
        let bytes_of = |tokens: u64| (tokens as f64 * BYTES_PER_TOKEN as f64 / token_scale) as usize;
        IndexCapacity {
            bytes: bytes_of(cache_tokens.unwrap_or(tree.default_cache_tokens)),
            pending_bytes: bytes_of(self.replicas[id].known_load().uncached_tokens),
            blocks: tree.max_tree_size / self.replicas.len(),
        }
    }

    /// Maps the old served name of each renamed model to its new one. A model counts as renamed if its new name was one
    /// of its aliases and its old name is no longer a served name.
    pub(super) fn renames_in(&self, table: &RouteTable) -> FxHashMap<Arc<str>, Arc<str>> {
        let is_kept = |name: &str| table.models.iter().any(|route| route.served_name == name);
        let rename = |route: &ModelRoute| {
            let old = &self.find(&route.served_name).ok()?.1.name;
            (**old != route.served_name && !is_kept(old)).then(|| (old.clone(), route.served_name.as_str().into()))
        };
        table.models.iter().filter_map(rename).collect()
    }

    /// Replaces the routes. Models and replicas that remain in them keep their queues, counts and measurements.
    pub(super) fn apply(&mut self, table: RouteTable, settings: &Settings, now: Time) {
        self.pickers = table.pickers.max(1);
        let mut old_models: FxHashMap<_, _> = self.models.iter().map(|(id, model)| (model.name.clone(), id)).collect();
        let identity =
            |spec: &ReplicaSpec| (spec.name.clone(), spec.address, spec.access.clone(), spec.engine, spec.rank_index());
        let mut old_replicas: FxHashMap<_, _> =
            self.replicas.iter().map(|(id, replica)| (identity(&replica.spec), id)).collect();
        self.names = ModelNames::default();

        let mut fallbacks = Vec::new();
        let mut prefills = ModelNames::default();
        for mut route in table.models {
            let name: Arc<str> = route.served_name.as_str().into();
            let id = old_models
                .remove(&name)
                .unwrap_or_else(|| self.models.insert(Model { name: name.clone(), ..Model::default() }));
            let names = if route.only_prefills { &mut prefills } else { &mut self.names };
            names.add(&route, &id);
            for adapter in &route.adapters {
                names.add_exact(adapter.name.clone(), id);
            }
            self.models[id].configure(&mut route, settings);
            let mut replicas = Vec::new();
            for spec in route.replicas {
                let replica = match old_replicas.remove(&identity(&spec)) {
                    Some(kept) => {
                        self.replicas[kept].update_spec(spec);
                        kept
                    }
                    None => self.replicas.insert(Replica::new(spec, now)),
                };
                self.owners.insert(replica, id);
                replicas.push(replica);
            }
            self.assign_replicas(id, replicas);
            fallbacks.push((id, route.fallbacks, route.prefill));
        }
        // Fallbacks and prefill models are named, so they can be resolved only once every model has its id.
        for (id, names, prefill) in fallbacks {
            self.models[id].prefill = prefill.and_then(|(name, least)| Some((*prefills.exactly(&name)?, least)));
            self.models[id].fallbacks = names.iter().filter_map(|name| self.names.exactly(name).copied()).collect();
        }
        for id in old_models.into_values() {
            self.models.remove(id);
        }
        for id in old_replicas.into_values() {
            self.withdraw_replica(id, settings, now);
        }
        self.by_name_hash = self.replicas.iter().map(|(id, replica)| (replica.name_hash, id)).collect();
    }

    /// Divides a model's replicas into its own engines and its external providers.
    fn assign_replicas(&mut self, model: ModelId, replicas: Vec<ReplicaId>) {
        let (engines, providers): (Vec<ReplicaId>, Vec<ReplicaId>) =
            replicas.into_iter().partition(|id| self.replicas[*id].spec.provider.is_none());
        self.models[model].replicas = engines;
        self.models[model].providers = providers;
    }

    /// Removes a replica that has left the routes, and keeps what its in-flight requests still need to know.
    fn withdraw_replica(&mut self, id: ReplicaId, settings: &Settings, now: Time) {
        if let Some(replica) = self.replicas.remove(id) {
            let lately = now.saturating_sub(settings.routing.scrape_interval * MISSED_SCRAPES);
            let is_at_work = replica.has_progressed_since(lately) || replica.spec.provider.is_some();
            let alive_until = if is_at_work { now + settings.controller.drain_timeout } else { Time::ZERO };
            self.removed_replicas.insert(id, RemovedReplica { name: replica.spec.name.clone(), alive_until });
        }
        self.owners.remove(id);
    }

    pub(super) fn find(&self, name: &str) -> Result<(ModelId, &Model), Error> {
        let target = self.ready()?.names.targets(name).first().ok_or_else(|| Error::UnknownModel(name.to_owned()))?;
        Ok((target.model, &self.models[target.model]))
    }

    pub(super) fn listed_names(&self) -> Result<Vec<Arc<str>>, Error> {
        Ok(self.ready()?.names.listed().into_iter().cloned().collect())
    }

    pub(super) fn replicas_of(&self, model: ModelId) -> impl Iterator<Item = (ReplicaId, &Replica)> {
        let ids = self.models.get(model).map_or(&[][..], |model| &model.replicas);
        ids.iter().map(|id| (*id, &self.replicas[*id]))
    }

    /// The model's own replicas, and then its providers if the request `allows_external`.
    pub(super) fn replicas_and_providers(
        &self,
        model: ModelId,
        allows_external: bool,
    ) -> impl Iterator<Item = (ReplicaId, &Replica)> {
        let providers = self.models.get(model).filter(|_| allows_external).map_or(&[][..], |model| &model.providers);
        self.replicas_of(model).chain(providers.iter().map(|id| (*id, &self.replicas[*id])))
    }

    fn ready(&self) -> Result<&Self, Error> {
        if self.pickers == 0 { Err(Error::NotReady) } else { Ok(self) }
    }
}
