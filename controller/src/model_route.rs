//! Converts a model's route to the protobuf message that pickers receive.

use llmgw_controller_core::Route;
use llmgw_fleet::Role;
use llmgw_proto::v1::{Adapter, Endpoint, ModelRoute, Prefill, Provider, WeightedAlias};

pub(crate) fn route_of(model: &Route) -> ModelRoute {
    let endpoints = model.endpoints.iter().map(|endpoint| Endpoint {
        name: endpoint.name.clone(),
        has_tls: endpoint.url.has_tls,
        host: endpoint.url.host.clone(),
        port: endpoint.url.port.into(),
        path_prefix: endpoint.url.prefix.clone(),
        credential: endpoint.credential.clone().unwrap_or_default(),
        model: endpoint.model.clone().unwrap_or_default(),
        engine: endpoint.engine.name().to_owned(),
        pool: endpoint.pool.clone(),
        max_concurrency: endpoint.max_concurrency.unwrap_or(0),
        target_waiting: endpoint.target_waiting,
        priority: endpoint.priority,
        weight: endpoint.weight,
        takes_adapters: endpoint.takes_adapters,
        role: endpoint.role.map(Role::name).unwrap_or_default().into(),
        fabric: endpoint.fabric.clone().unwrap_or_default(),
        bootstrap_port: endpoint.bootstrap_port.into(),
        is_managed: endpoint.is_managed,
    });
    let adapters =
        model.adapters.iter().map(|adapter| Adapter { name: adapter.name.clone(), source: adapter.source.clone() });
    let providers = model.providers.iter().map(|provider| Provider {
        name: format!("{}/{}", model.name, provider.name),
        provider: provider.name.clone(),
        model: provider.model.clone(),
        max_concurrency: provider.max_concurrency,
        priority: provider.priority,
    });
    let weighted =
        model.weighted_aliases.iter().map(|alias| WeightedAlias { name: alias.name.clone(), weight: alias.weight });
    let parameters = Some(&model.parameters).filter(|parameters| !parameters.is_empty());
    ModelRoute {
        weighted_aliases: weighted.collect(),
        parameters: parameters.and_then(|parameters| serde_json::to_string(parameters).ok()).unwrap_or_default(),
        audio_minute_price: model.audio_minute_price.map(|price| price.0),
        providers: providers.collect(),
        is_external: model.is_external,
        adapters: adapters.collect(),
        prefill: model
            .prefill
            .as_ref()
            .map(|prefill| Prefill { model: prefill.model.clone(), min_tokens: prefill.min_tokens.into() }),
        only_prefills: model.only_prefills,
        served_name: model.served_name.clone(),
        aliases: model.aliases.clone(),
        fallbacks: model.fallbacks.clone(),
        routing_profile: model.routing_profile.clone().unwrap_or_default(),
        endpoints: endpoints.collect(),
        price: Some(model.price.into()),
        tokens_per_media_part: model.tokens_per_media_part,
        is_relayed: model.is_relayed,
        has_precise_index: model.has_precise_index,
        ttft_limit_us: model.slo.ttft.map(|limit| limit.as_micros() as u64),
        tpot_limit_us: model.slo.tpot.map(|limit| limit.as_micros() as u64),
        hold_ms: model.hold.map_or(0, |hold| hold.as_millis().try_into().unwrap_or(u64::MAX)),
    }
}
