//! Background tasks that keep access up to date: they fetch issuers' keys, refresh people's groups, apply Team
//! resources and send budget warnings.

mod budgets;
mod issuers;
pub(crate) mod people;
pub(crate) mod teams;

use crate::hub::Hub;

/// Runs the tasks for issuers, groups and budgets, and never returns. `cluster` is set on Kubernetes.
pub(crate) async fn run(hub: &Hub, cluster: Option<kube::Client>) {
    if hub.settings.auth.enabled {
        tokio::join!(
            issuers::keep_fetching(hub, cluster.as_ref()),
            people::keep_checking(hub),
            budgets::keep_warning(hub)
        );
    }
    std::future::pending().await
}
