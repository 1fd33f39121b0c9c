//! Decides which placeholder pods should exist. A placeholder is removed when an engine pod needs its node, even if
//! that pod cannot preempt it.

use std::collections::{BTreeMap, BTreeSet};

use llmgw_config::settings::Kubernetes;
use llmgw_controller_core::Unplaced;
use llmgw_fleet::pod::{KUEUE_QUEUE_LABEL, PLACEHOLDER_LABEL, Requests};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::kubernetes::engine_pods::EnginePod;

/// The most bytes of a Model's name in a placeholder's name, leaving room for a hash and two numbers in a label value.
const MAX_STEM: usize = 32;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Observed {
    /// The placeholders that stand for one replica share a group.
    pub(super) group: String,
    pub(super) node: Option<String>,
    pub(super) has_ended: bool,
}

#[derive(Default)]
pub(super) struct Planner {
    /// Maps each group that has given up a node to the engine pod that needs the node. The group is not recreated until
    /// that pod is bound or gone.
    yielding: BTreeMap<String, String>,
}

impl Planner {
    /// Returns the manifests of the placeholders that should exist, by pod name.
    pub(super) fn wanted(
        &mut self,
        unplaced: &[Unplaced],
        seen: &BTreeMap<String, Observed>,
        unbound_engines: &[EnginePod],
        settings: &Kubernetes,
    ) -> BTreeMap<String, Value> {
        self.yielding.retain(|_, name| unbound_engines.iter().any(|engine| engine.name == *name));
        for engine in unbound_engines.iter().filter(|engine| engine.queue.is_none()) {
            for placeholder in seen.values().filter(|placeholder| placeholder.node.as_ref() == Some(&engine.node)) {
                self.yielding.insert(placeholder.group.clone(), engine.name.clone());
            }
        }
        let mut wanted = BTreeMap::new();
        for shortfall in unplaced {
            let queue = shortfall.pool.pod_options.pod_labels.get(KUEUE_QUEUE_LABEL);
            if queue.is_some() && unbound_engines.iter().any(|engine| engine.queue.as_ref() == queue) {
                continue;
            }
            // Pods are immutable, so the name holds a hash of the manifest, and a change replaces them.
            let hash =
                xxh3_64(json!([shortfall.model, manifest(shortfall, "", settings)]).to_string().as_bytes()) as u32;
            let stem = shortfall.model[..shortfall.model.len().min(MAX_STEM)].trim_end_matches(['-', '.']);
            let groups = groups(&format!("{stem}-placeholder-{hash:08x}"), shortfall, seen);
            for group in groups.iter().filter(|group| !self.yielding.contains_key(*group)) {
                let manifest = manifest(shortfall, group, settings);
                wanted.extend((0..shortfall.workload.nodes).map(|rank| (format!("{group}-{rank}"), manifest.clone())));
            }
        }
        wanted
    }
}

/// Names a group for each unplaced replica. Existing groups are kept, and those on a node that a replica has taken
/// are dropped first.
fn groups(prefix: &str, shortfall: &Unplaced, seen: &BTreeMap<String, Observed>) -> Vec<String> {
    let pods = || seen.values().filter(|pod| pod.group.starts_with(prefix));
    let is_in_the_way = |pod: &Observed| pod.node.as_ref().is_some_and(|node| shortfall.nodes_taken.contains(node));
    let existing = BTreeSet::from_iter(pods().map(|pod| pod.group.clone()));
    let mut groups = Vec::from_iter(existing.iter().cloned());
    groups.sort_by_cached_key(|group| pods().any(|pod| pod.group == *group && is_in_the_way(pod)));
    let new = (0..u32::MAX).map(|number| format!("{prefix}-{number}")).filter(|group| !existing.contains(group));
    groups.into_iter().chain(new).take(shortfall.replicas as usize).collect()
}

fn manifest(shortfall: &Unplaced, group: &str, settings: &Kubernetes) -> Value {
    let pod_options = &shortfall.pool.pod_options;
    let requests = Requests::of(&shortfall.workload, pod_options);
    let mut labels = json!(pod_options.pod_labels);
    labels["app.kubernetes.io/name"] = "llmgw".into();
    labels["app.kubernetes.io/component"] = "placeholder".into();
    labels["sidecar.istio.io/inject"] = "false".into();
    labels[PLACEHOLDER_LABEL] = group.into();
    let anti_affinity =
        json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {PLACEHOLDER_LABEL: group}}});
    let anti_affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [anti_affinity]}});
    json!({
        "metadata": {"labels": labels, "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}},
        "spec": {
            "nodeSelector": shortfall.pool.node_selector,
            "tolerations": pod_options.tolerations,
            "affinity": (shortfall.workload.nodes > 1).then_some(anti_affinity),
            "priorityClassName": format!("{}-placeholder", settings.name),
            "resourceClaims": requests.claims,
            "terminationGracePeriodSeconds": 0,
            "serviceAccountName": settings.engine_account(),
            "automountServiceAccountToken": false,
            "imagePullSecrets": Vec::from_iter(settings.image_pull_secrets.iter().map(|name| json!({"name": name}))),
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "placeholder",
                "image": settings.image,
                "imagePullPolicy": settings.image_pull_policy,
                "command": ["llmgw", "pod", "wait"],
                "resources": requests.resources,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}

#[cfg(test)]
mod tests {
    use llmgw_controller_core::Pool;
    use llmgw_fleet::{Workload, pod::PodOptions};

    use super::*;

    fn shortfall(replicas: u32) -> Unplaced {
        let pod_options =
            PodOptions { pod_labels: [(KUEUE_QUEUE_LABEL.into(), "q".into())].into(), ..PodOptions::default() };
        let pool = Pool {
            name: "p".into(),
            gpu_class: None,
            fabric: None,
            node_selector: BTreeMap::new(),
            relative_cost: 1.0,
            pod_options: pod_options.into(),
        };
        let workload = Workload { nodes: 1, ..Workload::default() };
        Unplaced { model: "m".into(), workload, pool, replicas, nodes_taken: ["a".into()].into() }
    }

    fn engine(queue: Option<&str>) -> EnginePod {
        EnginePod {
            name: "e-0".into(),
            replica: "e".into(),
            node: "a".into(),
            is_bound: false,
            queue: queue.map(Into::into),
        }
    }

    #[test]
    fn a_placeholder_gives_way_to_an_engine_until_that_is_bound() {
        let mut planner = Planner::default();
        let mut names = |replicas, seen: &BTreeMap<String, Observed>, engines: &[EnginePod]| {
            Vec::from_iter(planner.wanted(&[shortfall(replicas)], seen, engines, &Kubernetes::default()).into_keys())
        };
        let both = names(2, &BTreeMap::new(), &[]);
        let pod = |name: &String, node: Option<&str>| {
            let group = name.strip_suffix("-0").unwrap().into();
            (name.clone(), Observed { group, node: node.map(Into::into), has_ended: false })
        };
        let first_is_bound = [pod(&both[0], Some("a")), pod(&both[1], None)].into();
        let first_is_gone = [pod(&both[1], None)].into();
        assert_eq!(names(2, &first_is_bound, &[]), both);
        assert_eq!(names(1, &first_is_bound, &[]), both[1..]);
        assert_eq!(names(2, &first_is_bound, &[engine(None)]), both[1..]);
        assert_eq!(names(2, &first_is_gone, &[engine(None)]), both[1..]);
        assert_eq!(names(2, &first_is_gone, &[]), both);
        assert_eq!(names(2, &first_is_bound, &[engine(Some("other"))]), both);
        assert_eq!(names(2, &first_is_bound, &[engine(Some("q"))]), [""; 0]);
    }
}
