//! Sums up the current activity of all pickers.

use std::{collections::BTreeMap, time::Duration};

use llmgw_controller_core::api::{Activity, EndpointActivity, ModelActivity};
use llmgw_proto::v1::PickerStats;

use crate::hub::Hub;

/// Rates are averaged over this time.
const RATE_WINDOW: Duration = Duration::from_secs(30);

pub(crate) fn current_activity(hub: &Hub) -> Activity {
    let pickers = hub.insight.picker_stats();
    let routes = hub.publisher.routes();
    let now = hub.now();
    let traffic = hub.insight.traffic.lock();

    let mut models = BTreeMap::new();
    for route in routes {
        let rates = traffic.recent_rates(Some(&route.served_name), RATE_WINDOW, now);
        let providers = route.providers.into_iter().map(|provider| provider.name);
        let endpoints = route.endpoints.into_iter().map(|endpoint| endpoint.name).chain(providers).collect();
        models.insert(route.served_name, ModelActivity { rates, endpoints, ..ModelActivity::default() });
    }
    let mut endpoints = BTreeMap::<_, EndpointActivity>::new();
    for picker in &pickers {
        add_to_models(&mut models, picker);
        for reported in &picker.endpoints {
            let endpoint = endpoints.entry(reported.name.clone()).or_default();
            endpoint.inflight += u64::from(reported.inflight);
            endpoint.slots = endpoint.slots.max(reported.slots);
            endpoint.ejected |= reported.is_ejected;
        }
    }
    let bands = hub.settings.admission.bands.iter().map(|band| band.name.clone()).collect();
    Activity { pickers: pickers.len(), bands, total: traffic.recent_rates(None, RATE_WINDOW, now), models, endpoints }
}

fn add_to_models(models: &mut BTreeMap<String, ModelActivity>, picker: &PickerStats) {
    for queue in &picker.queues {
        let Some(model) = models.get_mut(&queue.model) else { continue };
        let depth = model.queued.entry(queue.band.clone()).or_default();
        *depth = depth.saturating_add(queue.depth);
    }
    for pool in &picker.pools {
        let Some(model) = models.get_mut(&pool.model) else { continue };
        let fullest = model.saturation.entry(pool.pool.clone()).or_default();
        *fullest = fullest.max(pool.saturation);
    }
    for cache in &picker.caches {
        let Some(model) = models.get_mut(&cache.model) else { continue };
        let share = cache.working_set_tokens as f64 / cache.capacity_tokens.max(1) as f64;
        model.working_set = Some(share.max(model.working_set.unwrap_or(0.0)));
        model.held_conversations = model.held_conversations.saturating_add(cache.held_conversations);
    }
    for (name, request) in &picker.longest_waits {
        let Some(model) = models.get_mut(name) else { continue };
        if model.oldest_wait_ms < Some(request.waited_ms) {
            model.oldest_request_id = Some(request.request_id.clone());
            model.oldest_wait_ms = Some(request.waited_ms);
        }
    }
    for name in &picker.unusable_models {
        let Some(model) = models.get_mut(name) else { continue };
        model.unusable = true;
    }
}
