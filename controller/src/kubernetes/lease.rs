//! Leader election with a Kubernetes Lease. The write that wins the Lease also increases its epoch annotation, which
//! agents and pickers use to reject the old leader.

use std::{net::IpAddr, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use llmgw_config::settings::Kubernetes;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::warn;

const EPOCH: &str = "llmgw.dev/epoch";
const ADDRESS: &str = "llmgw.dev/address";
/// A candidate may take the Lease after seeing it unchanged for this long. It times this on its own clock, so clock
/// skew does not matter.
const DURATION: Duration = Duration::from_secs(15);
/// A leader steps down this long after the start of its last successful renewal.
const TERM: Duration = Duration::from_secs(10);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// One controller's part in the election for the Lease.
pub(super) struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    address: IpAddr,
    /// The leader's address, while another controller leads.
    other_leader: watch::Sender<Option<IpAddr>>,
}

pub(super) struct Term {
    pub(super) epoch: u64,
    began: Instant,
}

impl Election {
    pub(super) fn new(client: Client, settings: &Kubernetes, identity: String, address: IpAddr) -> Self {
        let leases = Api::namespaced(client, &settings.namespace);
        let name = format!("{}-controller", settings.name);
        Self { leases, name, identity, address, other_leader: watch::Sender::new(None) }
    }

    pub(super) fn other_leader(&self) -> watch::Receiver<Option<IpAddr>> {
        self.other_leader.subscribe()
    }

    pub(super) async fn win(&self) -> Term {
        let mut last_change = (None, Instant::now());
        let mut logged = None;
        loop {
            match timeout(CALL_TIMEOUT, self.try_to_win(&mut last_change)).await {
                Ok(Ok(Some(term))) => return term,
                Ok(Ok(None)) => logged = None,
                failed => {
                    let error =
                        failed.map_or_else(|late| Some(late.to_string()), |result| Some(result.err()?.to_string()));
                    if logged != error {
                        warn!(error, "the Lease cannot be had; trying again");
                    }
                    logged = error;
                }
            }
            sleep(POLL).await;
        }
    }

    /// Takes the Lease if it is free. `last_change` holds the Lease's resource version, and when that was first seen.
    async fn try_to_win(&self, last_change: &mut (Option<String>, Instant)) -> kube::Result<Option<Term>> {
        let mut lease = self.leases.get_opt(&self.name).await?.unwrap_or_default();
        if last_change.0 != lease.resource_version() {
            *last_change = (lease.resource_version(), Instant::now());
        }
        // If the Lease was deleted, its last holder may still think that it leads. The higher epoch fences it off.
        let is_held_by_other =
            holder(&lease).is_some_and(|holder| holder != self.identity) && last_change.1.elapsed() < DURATION;
        let other_leader =
            lease.annotations().get(ADDRESS).and_then(|address| address.parse().ok()).filter(|_| is_held_by_other);
        self.other_leader.send_if_modified(|known| std::mem::replace(known, other_leader) != other_leader);
        if is_held_by_other {
            return Ok(None);
        }
        let now = Timestamp::now();
        let began = Instant::now();
        // Using the clock keeps the epoch growing even if the Lease is deleted.
        let epoch = epoch_of(&lease).saturating_add(1).max(now.as_millisecond() as u64);
        lease.metadata.name = Some(self.name.clone());
        lease.annotations_mut().extend([(EPOCH.into(), epoch.to_string()), (ADDRESS.into(), self.address.to_string())]);
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            lease_transitions: Some(lease.spec.and_then(|spec| spec.lease_transitions).map_or(0, |count| count + 1)),
            acquire_time: Some(MicroTime(now)),
            renew_time: Some(MicroTime(now)),
            ..LeaseSpec::default()
        });
        match lease.metadata.resource_version {
            Some(_) => self.leases.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.leases.create(&PostParams::default(), &lease).await?,
        };
        Ok(Some(Term { epoch, began }))
    }

    /// Renews the Lease, and returns when it has been lost or could not be renewed in time.
    pub(super) async fn hold(&self, term: &Term) {
        let mut deadline = term.began + TERM;
        loop {
            let renewal = async {
                sleep(RENEWAL_INTERVAL).await;
                let began = Instant::now();
                let now = Some(MicroTime(Timestamp::now()));
                let is_ours = |lease: &Lease| epoch_of(lease) == term.epoch;
                (began, timeout(CALL_TIMEOUT, self.amend(is_ours, |spec| spec.renew_time = now)).await)
            };
            let renewed = tokio::select! {
                biased;
                () = sleep_until(deadline) => return,
                renewed = renewal => renewed,
            };
            match renewed {
                (began, Ok(Ok(true))) => deadline = began + TERM,
                (_, Ok(Ok(false))) => return,
                (_, failed) => warn!(error = ?failed, "the Lease could not be renewed"),
            }
        }
    }

    /// Releases the Lease, so that the next leader need not wait for it to expire.
    pub(super) async fn resign(&self) {
        let _ = timeout(CALL_TIMEOUT, self.amend(|_| true, |spec| spec.holder_identity = None)).await;
    }

    /// Applies `change` to the Lease if this controller still holds it. Returns whether it does.
    async fn amend(&self, is_ours: impl Fn(&Lease) -> bool, change: impl FnOnce(&mut LeaseSpec)) -> kube::Result<bool> {
        let lease = self.leases.get_opt(&self.name).await?;
        let Some(mut lease) = lease.filter(|lease| holder(lease) == Some(&self.identity) && is_ours(lease)) else {
            return Ok(false);
        };
        change(lease.spec.get_or_insert_default());
        self.leases.replace(&self.name, &PostParams::default(), &lease).await.map(|_| true)
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

fn epoch_of(lease: &Lease) -> u64 {
    lease.annotations().get(EPOCH).and_then(|epoch| epoch.parse().ok()).unwrap_or(0)
}
