//! Monitors GPU assignments and memory throughout a chaos run.

use std::{collections::BTreeMap, time::Duration};

use tokio_util::sync::CancellationToken;

use crate::{cluster::variable_of, marked_processes, mebibytes};

async fn every(interval: Duration, stop: CancellationToken, mut look: impl FnMut()) {
    while stop.run_until_cancelled(tokio::time::sleep(interval)).await.is_some() {
        look();
    }
}

/// Panics if two living engines have one GPU, whatever the controller believes. Returns how many claims it saw.
pub(super) async fn gpus(instances: Vec<String>, stop: CancellationToken) -> usize {
    let mut claims = 0;
    let gpus_of = |id| variable_of(id, "CUDA_VISIBLE_DEVICES").unwrap_or_default();
    every(Duration::from_millis(200), stop, || {
        for processes in instances.iter().map(|instance| marked_processes(instance)) {
            let mut owners = BTreeMap::new();
            for &id in processes.keys() {
                for gpu in gpus_of(id).split_terminator(',') {
                    claims += 1;
                    // The earlier one may have ended since it was read.
                    let other_owner =
                        owners.insert(gpu.to_owned(), id).filter(|other_owner| !gpus_of(*other_owner).is_empty());
                    assert!(other_owner.is_none(), "GPU {gpu} was given to {id} and {other_owner:?}: {processes:#?}");
                }
            }
        }
    })
    .await;
    claims
}

/// Samples anonymous memory only. The kernel reclaims file-backed pages at will, which would hide a leak.
pub(super) async fn memory(
    processes: Vec<(&'static str, u32)>,
    stop: CancellationToken,
) -> BTreeMap<&'static str, Vec<f64>> {
    let mut series = BTreeMap::<_, Vec<f64>>::new();
    every(Duration::from_secs(5), stop, || {
        for (name, id) in &processes {
            series.entry(*name).or_default().push(mebibytes(*id, "RssAnon"));
        }
    })
    .await;
    series
}
