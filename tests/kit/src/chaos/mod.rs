//! Injects process, network, disk and clock faults into a site under traffic, and then checks its invariants.

mod audit;
mod clients;
mod clock;
mod link;
mod revocations;
mod rig;
mod schedule;
mod watch;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use self::rig::Rig;

/// The options of a chaos run.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    /// Fixes the faults, their order and their lengths, and what each client asks.
    pub seed: u64,
    /// Each kind of fault happens at least once, however short this is.
    pub duration: Duration,
    pub clients: u64,
    /// A soak never kills the controller, one picker and one agent, so that their memory can be tracked.
    pub is_soak: bool,
}

/// The statistics of a run in which every check passed.
#[derive(Debug)]
pub struct Report {
    pub faults: usize,
    /// How many requests ended in each way.
    pub endings: BTreeMap<String, usize>,
    pub slowest: Duration,
    /// Complete responses whose usage records were lost to a killed picker or a flipped bit.
    pub lost_records: usize,
    /// The number of confirmed revocations. No gateway accepted any of these keys afterwards.
    pub revocations: usize,
    /// The anonymous resident MiB of each process that a soak spares, at even intervals.
    pub memory: BTreeMap<&'static str, Vec<f64>>,
}

/// Runs the plan, and panics if an invariant is violated.
pub async fn run(plan: Plan) -> Report {
    let mut rig = Rig::start().await;
    let steps = schedule::generate(&plan);
    audit::serves_every_model(&rig).await;
    let stop = CancellationToken::new();
    let traffic = tokio::spawn(clients::run(rig.targets(), plan, stop.clone()));
    let revoking = tokio::spawn(revocations::run(rig.admin_address.subscribe(), rig.targets().gateways, stop.clone()));
    let gpus = tokio::spawn(watch::gpus(rig.instances(), stop.clone()));
    let memory = tokio::spawn(watch::memory(if plan.is_soak { rig.spared() } else { Vec::new() }, stop.clone()));

    let began = Instant::now();
    for step in &steps {
        tokio::time::sleep_until((began + step.at).into()).await;
        assert!(!gpus.is_finished() && !revoking.is_finished() && !memory.is_finished(), "a check has failed, above");
        eprintln!(
            "{:7.1} s: {} {:?}",
            began.elapsed().as_secs_f64(),
            if step.is_end { "end" } else { "begin" },
            step.fault
        );
        if step.is_end { rig.heal(step.fault).await } else { rig.inject(step.fault).await }
    }
    audit::fleet_recovers(&rig).await;
    audit::orphaned_leases_expire(&rig).await;
    stop.cancel();
    let sent = traffic.await.unwrap();
    let memory = memory.await.unwrap();
    assert!(gpus.await.unwrap() > 0, "no engine was ever seen on a GPU");

    let revocations = revoking.await.unwrap();
    assert!(revocations > 0, "no revocation was ever confirmed");
    audit::every_request_ended_properly(&sent);
    audit::serves_every_model(&rig).await;
    audit::nothing_is_held(&rig).await;
    let lost_records = audit::usage_adds_up(&rig, &sent).await;
    audit::no_process_is_left(&rig).await;

    let mut endings = BTreeMap::new();
    for sent in &sent {
        *endings.entry(sent.ending.name()).or_default() += 1;
    }
    let slowest = sent.iter().map(|sent| sent.ended - sent.began).max().unwrap_or_default();
    Report { faults: steps.len() / 2, endings, slowest, lost_records, revocations, memory }
}
