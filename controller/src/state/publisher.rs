//! Publishes route snapshots to pickers.

use std::collections::{BTreeMap, BTreeSet};

use llmgw_controller_core::Route;
use llmgw_proto::v1::{ActiveBand, ModelRoute, RouteSnapshot};
use llmgw_tenancy::Price;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::model_route::route_of;

/// The served name and the price behind each name that clients may send.
pub(crate) type Models = BTreeMap<String, (String, Price)>;

/// The pairs of a model and a band that one picker reports as active.
pub(crate) type Active = BTreeSet<(String, String)>;

/// Holds the latest route snapshot, which every picker watches.
pub(crate) struct Publisher {
    /// Not sent until its generation is above 0.
    pub(crate) snapshot: watch::Sender<RouteSnapshot>,
    /// How many pickers report each model and band as active.
    reports: Mutex<BTreeMap<(String, String), u32>>,
}

impl Publisher {
    pub(crate) fn new(epoch: u64) -> Self {
        Self {
            snapshot: watch::Sender::new(RouteSnapshot { epoch, ..RouteSnapshot::default() }),
            reports: Mutex::default(),
        }
    }

    pub(crate) fn publish(&self, generation: u64, routes: &[Route]) {
        if self.snapshot.borrow().generation != generation {
            self.snapshot.send_modify(|snapshot| {
                snapshot.generation = generation;
                snapshot.models = routes.iter().map(route_of).collect();
            });
        }
    }

    /// Replaces one picker's active models and bands.
    pub(crate) fn replace_active(&self, old: &Active, new: &Active) {
        let mut reports = self.reports.lock();
        for pair in old {
            reports.entry(pair.clone()).and_modify(|count| *count -= 1);
        }
        for pair in new {
            *reports.entry(pair.clone()).or_default() += 1;
        }
        reports.retain(|_, count| *count > 0);
        let union: Vec<_> = reports.keys().cloned().map(|(model, band)| ActiveBand { model, band }).collect();
        if self.snapshot.borrow().active_bands != union {
            self.snapshot.send_modify(|snapshot| snapshot.active_bands = union);
        }
    }

    pub(crate) fn live_pickers(&self) -> u32 {
        self.snapshot.borrow().live_pickers
    }

    pub(crate) fn routes(&self) -> Vec<ModelRoute> {
        self.snapshot.borrow().models.clone()
    }

    pub(crate) fn models(&self) -> Models {
        let snapshot = self.snapshot.borrow();
        let named = snapshot.models.iter().filter(|model| !model.only_prefills).flat_map(|model| {
            let price = model.price.map(Price::from).unwrap_or_default();
            let weighted = model.weighted_aliases.iter().map(|alias| &alias.name);
            let names =
                model.aliases.iter().chain(weighted).chain([&model.served_name]).map(|name| (name, &model.served_name));
            let adapters = model.adapters.iter().map(|adapter| (&adapter.name, &adapter.name));
            names.chain(adapters).map(move |(name, served_name)| (name.clone(), (served_name.clone(), price)))
        });
        named.collect()
    }
}
