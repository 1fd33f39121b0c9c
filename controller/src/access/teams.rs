//! Keeps the tenancy tree in step with Team resources, from files or from Kubernetes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use llmgw_controller_core::{
    Team,
    checkup::TaskFailureKind,
    tenancy::{Editor, TenancyError, teams},
};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{hub::Hub, source::ACTOR, state::tenants::RegistryError};

/// The longest wait between passes. The tree can change while the resources do not, for example through a restore.
pub(crate) const TICK: Duration = Duration::from_secs(2);

/// Team resources by name. An invalid resource maps to its error message, and its team is left unchanged.
pub(crate) type Resources = BTreeMap<String, Result<Team, String>>;

/// Applies Team resources to the tenant tree, and remembers the outcome of its last pass.
#[derive(Default)]
pub(crate) struct Reconciler {
    /// The names of the resources that this controller has seen. If one of these disappears, its team is deleted. A
    /// team whose resource was never seen is only suspended.
    seen: BTreeSet<String>,
    /// The tree's revision and the resources at the last complete pass. A pass is skipped while both are unchanged.
    settled: Option<(i64, Resources)>,
    pub(crate) refusals: BTreeMap<String, String>,
}

impl Reconciler {
    /// Applies `resources` to the tree. Unless `may_withdraw` is set, changes that remove access wait for a later pass.
    pub(crate) async fn pass(
        &mut self,
        hub: &Hub,
        resources: &Resources,
        may_withdraw: bool,
    ) -> Result<(), RegistryError> {
        let tenants = &hub.tenants;
        self.seen.extend(resources.keys().cloned());
        tenants.loaded().await?;
        let revision = tenants.state.lock().version.revision;
        if self.settled.as_ref().is_some_and(|(at, settled)| *at == revision && settled == resources) {
            return Ok(());
        }
        let mut is_complete = true;
        let mut make = async |change: &(dyn Fn(&mut Editor<'_>) -> Result<(), TenancyError> + Sync)| {
            let ((), planned) = tenants.dry_run_edit(change)?;
            if planned.withdraws() && !may_withdraw {
                is_complete = false;
            } else if !planned.audit_events.is_empty() {
                tenants.edit_without_waiting(ACTOR, change).await?;
            }
            Ok::<_, RegistryError>(())
        };

        // Removals come first, since a new resource may reuse the path or token rule of a removed one.
        for (gone, path) in owners(hub).into_iter().filter(|(name, _)| !resources.contains_key(name)) {
            let is_renamed = resources.values().flatten().any(|team| team.path.to_string() == path);
            let end = if self.seen.contains(&gone) && !is_renamed { teams::delete } else { teams::suspend };
            make(&|editor| {
                end(editor, &gone);
                Ok(())
            })
            .await?;
        }
        let mut refusals = BTreeMap::new();
        for (name, resource) in resources {
            let refusal = match resource {
                Ok(team) => match make(&|editor| teams::apply(editor, team)).await {
                    Err(RegistryError::Tenancy(refusal)) => {
                        make(&|editor| teams::apply_withdrawals(editor, team)).await?;
                        Some(refusal.to_string())
                    }
                    made => made.map(|()| None)?,
                },
                Err(reason) => Some(reason.clone()),
            };
            if let Some(reason) = refusal {
                refusals.insert(name.clone(), reason);
            }
            tokio::task::yield_now().await;
        }

        let mut missing = owners(hub);
        missing.retain(|name, _| !resources.contains_key(name));
        self.seen.retain(|name| resources.contains_key(name) || missing.contains_key(name));
        hub.task_failures.set_all(TaskFailureKind::TeamMissing, missing);
        hub.task_failures.set_all(TaskFailureKind::TeamRefused, refusals.clone());
        self.refusals = refusals;
        self.settled = is_complete.then(|| (revision, resources.clone()));
        Ok(())
    }
}

/// Maps the name of each Team resource that owns a team in the tree to that team's path.
fn owners(hub: &Hub) -> BTreeMap<String, String> {
    hub.tenants.read(|tree, _| {
        tree.teams().filter_map(|team| Some((team.resource()?.into(), team.scope.path.to_string()))).collect()
    })
}

/// Reconciles the Teams in the resource files. Never returns.
pub(crate) async fn follow_files(hub: &Hub, mut teams: watch::Receiver<Vec<Team>>) {
    let started = Instant::now();
    let mut reconciler = Reconciler::default();
    loop {
        let resources = teams.borrow_and_update().iter().map(as_in_files).collect();
        // The files read at startup may be half written, so removals wait. `Files` already delays later removals.
        let may_withdraw = started.elapsed() >= hub.settings.controller.removal_delay;
        // The tenant registry logs store errors itself.
        let _ = reconciler.pass(hub, &resources, may_withdraw).await;
        let _ = timeout(TICK, teams.changed()).await;
    }
}

/// Outside Kubernetes there are no Secrets to deliver keys to, so deliveries are dropped.
fn as_in_files(team: &Team) -> (String, Result<Team, String>) {
    (team.name.clone(), Ok(team.clone().without_deliveries()))
}
