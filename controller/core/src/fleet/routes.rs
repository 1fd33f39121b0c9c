//! Where pickers are to send each model's requests.

use std::{collections::BTreeMap, time::Duration};

use llmgw_config::EndpointUrl;
use llmgw_fleet::{Adapter, LatencyLimits, Role, Time, parameters::Parameters};
use llmgw_tenancy::{Amount, Price};

use super::{model::ModelState, models::Models, replica::Replica, snapshot::Snapshot};
use crate::{Endpoint, Model, Prefill, Profile, Provider, resources::WeightedAlias};

/// Everything that a picker needs to route the requests for one Model.
#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    /// The Model's `metadata.name`.
    pub name: String,
    pub served_name: String,
    pub aliases: Vec<String>,
    pub weighted_aliases: Vec<WeightedAlias>,
    pub fallbacks: Vec<String>,
    pub routing_profile: Option<String>,
    pub price: Price,
    pub audio_minute_price: Option<Amount>,
    pub parameters: Parameters,
    pub tokens_per_media_part: Option<u32>,
    pub is_relayed: bool,
    pub has_precise_index: bool,
    pub adapters: Vec<Adapter>,
    /// Here, `Prefill::model` holds the prefill Model's served name, and not its resource name.
    pub prefill: Option<Prefill>,
    pub only_prefills: bool,
    pub endpoints: Vec<Endpoint>,
    pub providers: Vec<Provider>,
    /// The Model is served only by providers: it has neither profiles nor `endpoints`.
    pub is_external: bool,
    /// For how long a request waits while there is no endpoint. Pickers have a limit of their own.
    pub hold: Option<Duration>,
    /// The latency limits against which pickers count goodput.
    pub slo: LatencyLimits,
}

#[derive(Debug, Default)]
pub(super) struct Routes {
    pub(super) list: Vec<Route>,
    /// Counts the changes to `list`.
    pub(super) generation: u64,
}

impl Routes {
    pub(super) fn replace(&mut self, list: Vec<Route>) {
        if self.generation == 0 || list != self.list {
            self.list = list;
            self.generation += 1;
        }
    }
}

pub(super) fn of(fleet: Snapshot<'_>, is_in_outage: bool, now: Time) -> Vec<Route> {
    fleet.models.iter().map(|state| route_of(fleet, state, is_in_outage, now)).collect()
}

fn route_of(fleet: Snapshot<'_>, state: &ModelState, is_in_outage: bool, now: Time) -> Route {
    let is_crash_looping = state.history.is_crash_looping(now);
    let model = &state.model;
    let ready = fleet.replicas.of_model(&model.name).filter(|replica| replica.is_ready());
    let served_name = name_in_use(fleet.models, model, ready.clone());
    let is_renaming = served_name != model.served_name;
    let answering = ready.filter(|replica| replica.spec.workload.served_name == served_name);
    let own = answering.filter_map(|replica| endpoint_of(fleet, replica, state, is_in_outage));
    Route {
        name: model.name.clone(),
        served_name: served_name.into(),
        providers: model.providers.clone(),
        is_external: !model.providers.is_empty() && model.endpoints.is_empty() && model.profiles.is_empty(),
        aliases: model.aliases.iter().chain(is_renaming.then_some(&model.served_name)).cloned().collect(),
        fallbacks: model.fallbacks.clone(),
        routing_profile: model.routing_profile.clone(),
        price: model.price,
        audio_minute_price: model.audio_minute_price,
        parameters: model.parameters.clone(),
        weighted_aliases: model.weighted_aliases.clone(),
        tokens_per_media_part: model.tokens_per_media_part,
        is_relayed: model.is_relayed,
        has_precise_index: model.has_precise_index,
        adapters: model.adapters.clone(),
        prefill: model
            .prefill
            .as_ref()
            .zip(fleet.models.prefill_of(model))
            .map(|(prefill, other)| Prefill { model: other.served_name.clone(), min_tokens: prefill.min_tokens }),
        only_prefills: model.only_prefills(),
        endpoints: model.endpoints.iter().filter(|_| !is_renaming).cloned().chain(own).collect(),
        slo: model.slo.map(|slo| LatencyLimits { ttft: slo.ttft_p99, tpot: slo.tpot_p99 }).unwrap_or_default(),
        hold: model
            .scaling
            .filter(|scaling| scaling.min == 0 && !is_crash_looping)
            .map(|scaling| scaling.hold_timeout.unwrap_or(Duration::MAX)),
    }
}

/// The served name to route under. An engine responds only to the name that it was started with, so after a rename this
/// is the name that the most ready replicas have.
///
/// A replica whose name and weights both differ from the spec runs a different model, and is not counted.
fn name_in_use<'a>(models: &Models, model: &'a Model, ready: impl Iterator<Item = &'a Replica>) -> &'a str {
    let mut counts = BTreeMap::from([(model.served_name.as_str(), model.endpoints.len())]);
    for workload in ready.map(|replica| &replica.spec.workload) {
        let has_same_weights = model.profiles.iter().any(|profile| profile.workload.source == workload.source);
        if has_same_weights || workload.served_name == model.served_name {
            *counts.entry(&workload.served_name).or_default() += 1;
        }
    }
    let is_anothers = |name: &str| {
        let mut others = models.iter().map(|state| &state.model).filter(|other| other.name != model.name);
        others.any(|other| other.served_name == name || other.aliases.iter().any(|alias| alias == name))
    };
    let usable = counts.into_iter().filter(|(name, _)| *name == model.served_name || !is_anothers(name));
    usable.max_by_key(|(name, count)| (*count, *name == model.served_name)).map_or(&model.served_name, |(name, _)| name)
}

fn endpoint_of(fleet: Snapshot<'_>, replica: &Replica, state: &ModelState, is_in_outage: bool) -> Option<Endpoint> {
    let spec = &replica.spec;
    let address = replica.address()?;
    let profile = state.model.profile(&spec.workload.profile);
    let measured = state
        .measured_capacity
        .get(&spec.workload.profile)
        .filter(|_| profile.is_some_and(|own| own.workload == spec.workload));
    let routing = |profile: &Profile| (profile.priority, state.weight_of(profile));
    let (priority, weight) = profile.map_or_else(|| routing(&Profile::of(spec)), routing);
    let is_suspect = replica.has_silent_worker(&fleet.nodes.by_name) && !is_in_outage && !fleet.is_settling;
    Some(Endpoint {
        name: spec.id.clone(),
        url: EndpointUrl::plain(address.ip().to_string(), address.port()),
        credential: None,
        model: None,
        engine: spec.workload.engine,
        pool: spec.pool.clone(),
        max_concurrency: measured.map(|capacity| capacity.batch).or(spec.workload.slots()),
        target_waiting: measured.map(|capacity| capacity.waiting),
        priority: if is_suspect { 0 } else { priority },
        weight,
        role: spec.workload.role,
        fabric: spec.fabric.clone(),
        bootstrap_port: address.port().saturating_add(Role::BOOTSTRAP_OFFSET),
        takes_adapters: spec.workload.adapters.is_some(),
        is_managed: true,
    })
}
