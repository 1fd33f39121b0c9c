//! What a pod's status says about its shard.

use k8s_openapi::api::core::v1::{ContainerStatus, Event, Pod, PodCondition};
use llmgw_agent_core::{
    pod::{ENGINE_CONTAINER, NO_TOOL_PARSER, PREPARE_CONTAINER},
    supervisor::Observation,
};
use llmgw_fleet::pod::UNSCHEDULABLE;

/// The kubelet retries these for ever, although the shard might start on another node.
const FATAL_WAIT_REASONS: [&str; 3] = ["ErrImageNeverPull", "InvalidImageName", "CreateContainerError"];
/// These may be transient, so they count as failures only in a pod that is overdue.
const TRANSIENT_WAIT_REASONS: [&str; 3] = ["ErrImagePull", "ImagePullBackOff", "CreateContainerConfigError"];
const FATAL_MOUNT_ERRORS: [&str; 2] = ["not found", "type check failed"];
/// The exit status of a process that has aborted, as opposed to one that was killed from outside.
const ABORT_STATUS: i32 = 134;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheduling {
    /// The pod waits for Kueue, for a volume, or for the pods that it has preempted to end. That may take any time.
    Waiting,
    Unschedulable,
    Bound,
}

impl Scheduling {
    pub(super) fn of(pod: &Pod) -> Self {
        let nominated = pod.status.as_ref().and_then(|status| status.nominated_node_name.as_deref());
        let is_nominated = nominated.is_some_and(|node| !node.is_empty());
        match condition(pod, "PodScheduled") {
            Some(found) if found.status == "True" => Self::Bound,
            Some(found) if found.reason.as_deref() != Some("SchedulingGated") && !is_nominated => Self::Unschedulable,
            _ => Self::Waiting,
        }
    }
}

pub(super) fn observe(pod: &Pod, is_overdue: bool) -> Observation {
    if pod.metadata.deletion_timestamp.is_some() {
        return Observation::Gone;
    }
    let Some(status) = &pod.status else { return Observation::Unscheduled };
    let prepare = container(pod, PREPARE_CONTAINER);
    let engine = container(pod, ENGINE_CONTAINER);
    let state =
        |container: Option<&ContainerStatus>| container.and_then(|found| found.state.clone()).unwrap_or_default();
    let [prepare_state, engine_state] = [prepare, engine].map(state);
    if status.reason.as_deref() != Some("Evicted")
        && status.conditions.iter().flatten().any(|found| found.type_ == "DisruptionTarget" && found.status == "True")
    {
        return Observation::Gone;
    }
    if let Some(reason) = status.reason.as_ref().filter(|_| status.phase.as_deref() == Some("Failed")) {
        return Observation::Refused(explained(&format!("the kubelet has ended its pod ({reason})"), &status.message));
    }
    if let Some(ended) = prepare_state.terminated.filter(|ended| ended.exit_code != 0) {
        let said = ended.message.as_deref().map(|message| message.trim().trim_start_matches("error: ").into());
        return Observation::Refused(
            said.unwrap_or_else(|| format!("its preparation ended with status {}", ended.exit_code)),
        );
    }
    for waiting in [prepare_state.waiting, engine_state.waiting].into_iter().flatten() {
        if let Some(reason) = waiting.reason.filter(|reason| {
            FATAL_WAIT_REASONS.contains(&&**reason) || (is_overdue && TRANSIENT_WAIT_REASONS.contains(&&**reason))
        }) {
            return Observation::Refused(explained(&reason, &waiting.message));
        }
    }
    match engine_state.terminated {
        Some(ended) if ended.reason.as_deref() == Some("StartError") => {
            Observation::Refused(explained("the engine cannot be run", &ended.message))
        }
        Some(ended) if ended.reason.as_deref() == Some("OOMKilled") => {
            Observation::Exited { how: "the engine was killed for lack of memory".into(), has_said_why: false }
        }
        Some(ended) => Observation::Exited {
            how: format!("the engine exited with status {}", ended.exit_code),
            has_said_why: ended.exit_code < 128 || ended.exit_code == ABORT_STATUS,
        },
        None if engine.is_some_and(|engine| engine.ready) => Observation::Running,
        None => match Scheduling::of(pod) {
            Scheduling::Bound => Observation::Starting,
            Scheduling::Unschedulable if is_overdue => {
                let why = condition(pod, "PodScheduled").and_then(|found| found.message.clone());
                Observation::Refused(explained(UNSCHEDULABLE, &why))
            }
            Scheduling::Unschedulable | Scheduling::Waiting => Observation::Unscheduled,
        },
    }
}

pub(super) fn lacks_tool_parser(pod: &Pod) -> bool {
    let ended = container(pod, PREPARE_CONTAINER).and_then(|found| found.state.as_ref()?.terminated.as_ref());
    ended.is_some_and(|ended| ended.message.as_deref() == Some(NO_TOOL_PARSER))
}

/// Only events tell of a volume that cannot be mounted.
pub(super) fn fatal_mount_error(events: &[Event]) -> Option<String> {
    let mounts = events.iter().filter(|event| event.reason.as_deref() == Some("FailedMount"));
    let mut messages = mounts.filter_map(|event| event.message.clone());
    messages.find(|message| FATAL_MOUNT_ERRORS.iter().any(|words| message.contains(words)))
}

pub(super) fn has_sandbox(pod: &Pod) -> bool {
    condition(pod, "PodReadyToStartContainers").is_some_and(|found| found.status == "True")
}

fn condition<'a>(pod: &'a Pod, name: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.iter().flatten().find(|found| found.type_ == name)
}

fn container<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    let status = pod.status.as_ref()?;
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten().find(|found| found.name == name)
}

fn explained(what: &str, message: &Option<String>) -> String {
    message.as_ref().map_or_else(|| what.into(), |message| format!("{what}: {}", message.trim()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn seen(status: Value) -> String {
        format!("{:?}", observe(&serde_json::from_value(json!({"metadata": {}, "status": status})).unwrap(), true))
    }

    #[test]
    fn kubelet_failures_are_distinguished_from_engine_failures() {
        let bound = json!([{"type": "PodScheduled", "status": "True"}]);
        let engine = |ready, state| json!({"conditions": bound, "containerStatuses": [{"name": "engine", "ready": ready, "state": state}]});
        let unbound = |reason| json!([{"type": "PodScheduled", "status": "False", "reason": reason, "message": "why"}]);
        for (status, expected) in [
            (json!({"phase": "Pending"}), "Unscheduled"),
            (json!({"conditions": unbound("SchedulingGated")}), "Unscheduled"),
            (json!({"conditions": unbound("Unschedulable"), "nominatedNodeName": "n"}), "Unscheduled"),
            (json!({"conditions": unbound("Unschedulable")}), "cannot place its pod: why"),
            (engine(false, json!({"running": {}})), "Starting"),
            (engine(true, json!({"running": {}})), "Running"),
            (engine(false, json!({"waiting": {"reason": "ContainerCreating"}})), "Starting"),
            (
                engine(false, json!({"waiting": {"reason": "ErrImagePull", "message": "x"}})),
                "Refused(\"ErrImagePull: x",
            ),
            (engine(false, json!({"terminated": {"exitCode": 2}})), "status 2\", has_said_why: true"),
            (engine(false, json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}})), "lack of memory"),
            (json!({"phase": "Failed", "reason": "OutOfcpu", "message": "no room"}), "(OutOfcpu): no room"),
            (
                json!({"phase": "Failed", "reason": "Terminated", "conditions": [{"type": "DisruptionTarget", "status": "True"}]}),
                "Gone",
            ),
        ] {
            assert!(seen(status.clone()).contains(expected), "{}", seen(status));
        }
    }
}
