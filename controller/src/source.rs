//! Files or Kubernetes, as the origin of resources.

use llmgw_controller_core::Catalog;
use prometheus_client::metrics::gauge::Gauge;

use crate::hub::Hub;

/// Where Models and Pools come from.
pub trait Source: Send {
    /// The last good ones.
    fn catalog(&self) -> Catalog;
    /// Completes when [`Self::catalog`] has changed.
    fn changed(&mut self) -> impl Future<Output = ()> + Send;
    /// 0 while it has a mistake. `None` if each resource shows its own.
    fn validity(&self) -> Option<Gauge> {
        None
    }
}

pub(crate) async fn follow(mut source: impl Source, hub: &Hub) {
    source.validity().into_iter().for_each(|valid| _ = hub.resources_valid.set(valid));
    loop {
        source.changed().await;
        hub.change(|fleet, _| fleet.set_catalog(source.catalog()));
    }
}
