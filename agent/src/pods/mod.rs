//! The pod runtime. Each shard is a pod on the agent's own node, and its record is an annotation there.

mod logs;
mod prepare;
mod status;

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::{AsyncReadExt, StreamExt};
use k8s_openapi::api::core::v1::{Event, Pod, ServiceAccount};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams},
    runtime::{WatchStreamExt, reflector, watcher},
};
use llmgw_agent_core::{
    engines::{Host, Launch},
    pod,
    supervisor::{Observation, PrepareError, Record},
};
use llmgw_fleet::pod::{GROUP, NODE_LABEL, REPLICA_LABEL, VERSION, label_value};
use parking_lot::Mutex;
pub use prepare::{ParserRequest, prepare_pod};
use serde_json::{Value, json};
use tokio::{runtime::Handle, task::JoinSet, time::timeout};
use tracing::warn;

use self::status::Scheduling;
use crate::{
    AgentError, Options, Weights,
    runtime::{FORMAT, LogPage, LogStart, Runtime, Versioned},
};

const RECORD: &str = "llmgw.dev/record";
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(250);
/// How long API calls are retried. The controller may not have written the Replica yet, or the API server may be busy.
const RETRY_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(2);
/// The longest pause between two checks that a deleted pod is gone.
const MAX_DELETION_POLL: Duration = Duration::from_secs(5);
/// How long a registry or a storage driver has to recover from a fault, and the scheduler has to find room.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How often the events of a pod that is not starting are read.
const EVENTS_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct PodRuntime {
    pods: Api<Pod>,
    events: Api<Event>,
    replicas: Api<DynamicObject>,
    accounts: Api<ServiceAccount>,
    /// Caches of the node's bound and unbound pods. They may lag, so a pod that is missing from them may still exist.
    store: Vec<reflector::Store<Pod>>,
    shards: Mutex<BTreeMap<String, Shard>>,
    node: String,
    host: Host,
    handle: Handle,
}

struct Shard {
    pod: String,
    record: Record,
    has_pod: bool,
    scheduling: Scheduling,
    /// When `scheduling` last changed, or the engine was started.
    progressed: Instant,
    events_read: Instant,
}

#[derive(Debug, thiserror::Error)]
enum CallError {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("the API server cannot be reached: {0}")]
    Unreachable(String),
}

impl CallError {
    fn is(&self, code: u16) -> bool {
        matches!(self, Self::Refused(status) if status.code == code)
    }

    fn has_reason(&self, reason: &str) -> bool {
        matches!(self, Self::Refused(status) if status.reason == reason)
    }

    /// Pods that are created at the same time conflict over a ResourceQuota, and one that is ending still uses it.
    fn is_about_quota(&self) -> bool {
        self.has_reason("Conflict")
            || matches!(self, Self::Refused(status) if status.message.contains("exceeded quota"))
    }

    fn is_transient(&self) -> bool {
        !matches!(self, Self::Refused(status) if status.code < 429)
    }
}

impl PodRuntime {
    /// Also returns the records of the shards that an earlier agent left.
    pub(crate) async fn open(
        options: &Options,
        client: Client,
        tasks: &mut JoinSet<()>,
    ) -> Result<(Self, Vec<Record>), AgentError> {
        let settings = options.settings.clone();
        let node = options.node_name.clone();
        let namespace = &settings.kubernetes.models_namespace;
        let replica = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, "Replica"));
        let mut runtime = Self {
            pods: Api::namespaced(client.clone(), namespace),
            events: Api::namespaced(client.clone(), namespace),
            accounts: Api::namespaced(client.clone(), namespace),
            replicas: Api::namespaced_with(client, namespace, &replica),
            store: Vec::new(),
            shards: Mutex::default(),
            host: Host { interface: settings.agent.interface.clone(), settings, llmgw: "llmgw".into() },
            node,
            handle: Handle::current(),
        };
        let unbound = (format!("{REPLICA_LABEL},{NODE_LABEL}={}", label_value(&runtime.node)), "spec.nodeName=".into());
        let bound = (REPLICA_LABEL.into(), format!("spec.nodeName={}", runtime.node));
        let mut records = Vec::new();
        // In this order, a pod that is bound meanwhile is listed twice and not missed.
        for (labels, fields) in [unbound, bound] {
            for pod in runtime.pods.list(&ListParams::default().labels(&labels).fields(&fields)).await? {
                records.extend(runtime.adopt(&pod).await?);
            }
            let which = watcher::Config::default().labels(&labels).fields(&fields);
            runtime.store.insert(0, watch(runtime.pods.clone(), which, tasks));
        }
        Ok((runtime, records))
    }

    /// What cannot be adopted is deleted, since nothing else would ever free its GPUs.
    async fn adopt(&self, pod: &Pod) -> Result<Option<Record>, AgentError> {
        let name = pod.name_any();
        let text = pod.annotations().get(RECORD).map_or("", String::as_str);
        if serde_json::from_str::<Versioned<BTreeMap<String, Value>>>(text).is_ok_and(|stored| stored.format > FORMAT) {
            return Err(AgentError::NewerState(format!("the record of pod {name}").into()));
        }
        let record = serde_json::from_str::<Versioned<Record>>(text).ok().map(|stored| stored.content);
        let Some(record) = record.filter(|record| self.pod_name(record).as_ref() == Some(&name)) else {
            warn!(pod = name, "its record cannot be read, so it is deleted instead of adopted");
            let _ = self.pods.delete(&name, &DeleteParams::default()).await;
            return Ok(None);
        };
        let shard = Shard { has_pod: true, ..Shard::new(name, record.clone()) };
        self.shards.lock().insert(record.status.replica.id.clone(), shard);
        Ok(Some(record))
    }

    fn pod_name(&self, record: &Record) -> Option<String> {
        let replica = &record.status.replica;
        Some(pod::name(&replica.id, replica.rank_of(&self.node)?))
    }

    fn with_shard<T>(&self, replica: &str, look: impl FnOnce(&mut Shard) -> T) -> Option<T> {
        self.shards.lock().get_mut(replica).map(look)
    }

    fn pod_of(&self, replica: &str) -> Option<String> {
        self.with_shard(replica, |shard| shard.has_pod.then(|| shard.pod.clone())).flatten()
    }

    fn call<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
        match self.handle.block_on(async { timeout(CALL_TIMEOUT, call).await }) {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(CallError::Refused(status)),
            Ok(Err(error)) => Err(CallError::Unreachable(error.to_string())),
            Err(elapsed) => Err(CallError::Unreachable(elapsed.to_string())),
        }
    }

    fn call_with_retry<T, F: Future<Output = kube::Result<T>>>(
        &self,
        should_retry: impl Fn(&CallError) -> bool,
        call: impl Fn() -> F,
    ) -> Result<T, CallError> {
        let deadline = Instant::now() + RETRY_TIMEOUT;
        let mut pauses = ExponentialBuilder::new()
            .with_min_delay(POLL / 4)
            .with_max_delay(MAX_RETRY_PAUSE)
            .without_max_times()
            .build();
        loop {
            let pause = pauses.next().unwrap_or(MAX_RETRY_PAUSE);
            match self.call(call()) {
                Err(error) if should_retry(&error) && Instant::now() + pause < deadline => thread::sleep(pause),
                result => return result,
            }
        }
    }

    /// Kubernetes collects a pod only when all its owners are gone. The service account keeps it while the controller
    /// drains a Replica that has been deleted, and unlike a finalizer it holds up no deletion.
    fn pod_owners(&self, replica: &str) -> Result<Value, PrepareError> {
        let is_retryable = |error: &CallError| error.is_transient() || error.is(404);
        let unreadable = |what: &str, error: CallError| {
            let variant = if is_retryable(&error) { PrepareError::Transient } else { PrepareError::Other };
            variant(format!("its {what} cannot be read: {error}"))
        };
        let own = self.call_with_retry(is_retryable, || self.replicas.get_metadata(replica));
        let own = own.map_err(|error| unreadable("Replica", error))?;
        let name = self.host.settings.kubernetes.engine_account();
        let account = self.call_with_retry(is_retryable, || self.accounts.get_metadata(&name));
        let account = account.map_err(|error| unreadable("service account", error))?;
        Ok(json!([
            {"apiVersion": format!("{GROUP}/{VERSION}"), "kind": "Replica", "name": replica, "uid": own.uid(), "controller": true},
            {"apiVersion": "v1", "kind": "ServiceAccount", "name": name, "uid": account.uid()},
        ]))
    }

    fn warnings(&self, pod: &str) -> Vec<Event> {
        let about = ListParams::default().fields(&format!("involvedObject.name={pod},type=Warning")).limit(50);
        self.call(self.events.list(&about)).map(|list| list.items).unwrap_or_default()
    }

    fn mount_failure(&self, replica: &str, pod: &Pod) -> Option<String> {
        let is_due = self.with_shard(replica, |shard| {
            let is_due = shard.events_read.elapsed() > EVENTS_INTERVAL && !status::has_sandbox(pod);
            if is_due {
                shard.events_read = Instant::now();
            }
            is_due
        })?;
        if !is_due {
            return None;
        }
        status::fatal_mount_error(&self.warnings(&pod.name_any()))
    }
}

impl Shard {
    fn new(pod: String, record: Record) -> Self {
        let now = Instant::now();
        Self { pod, record, has_pod: false, scheduling: Scheduling::Waiting, progressed: now, events_read: now }
    }

    fn is_overdue(&mut self, scheduling: Scheduling) -> bool {
        if std::mem::replace(&mut self.scheduling, scheduling) != scheduling {
            self.progressed = Instant::now();
        }
        self.progressed.elapsed() > START_TIMEOUT
    }
}

impl Runtime for PodRuntime {
    /// A node's next agent pod takes over from the last.
    fn instance(&self) -> &str {
        "pods"
    }

    /// A shard that has no pod yet is lost with its agent, and the controller places another.
    /// The same write lets the engine start, so that no agent finds a shard that is starting and a pod that waits.
    fn save(&self, record: &Record) -> Result<(), String> {
        let id = &record.status.replica.id;
        let name = self.pod_name(record).ok_or("the shard is not on this node")?;
        let mut shards = self.shards.lock();
        shards.entry(id.clone()).or_insert_with(|| Shard::new(name, record.clone())).record = record.clone();
        drop(shards);
        let Some(name) = self.pod_of(id) else { return Ok(()) };
        let mut annotations = pod::start_annotations(record);
        annotations.insert(RECORD, annotation(record));
        let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
        let params = PatchParams::default();
        let saved = self.call_with_retry(CallError::is_transient, || self.pods.patch_metadata(&name, &params, &patch));
        saved.map(drop).map_err(|error| format!("its record cannot be saved: {error}"))
    }

    fn reserve(&self, launch: &Launch) -> Result<(), PrepareError> {
        let id = &launch.replica.id;
        let mut manifest = pod::manifest(launch, &self.host).map_err(|error| PrepareError::Other(error.to_string()))?;
        manifest["metadata"]["ownerReferences"] = self.pod_owners(id)?;
        self.with_shard(id, |shard| {
            manifest["metadata"]["annotations"][RECORD] = annotation(&shard.record).into();
            // Set first, since a call that times out may still have made it.
            shard.has_pod = true;
        });
        let pod = serde_json::from_value(manifest).map_err(|error| PrepareError::Other(error.to_string()))?;
        let params = PostParams::default();
        match self
            .call_with_retry(|error| error.is_transient() || error.is_about_quota(), || self.pods.create(&params, &pod))
        {
            // Otherwise it will be seen whether the pod is there.
            Err(error) if !error.has_reason("AlreadyExists") && !error.is_transient() => {
                Err(PrepareError::Other(format!("its pod cannot be created: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// Weights on a volume are checked by the pod itself.
    fn check(&self, launch: &Launch) -> Result<(), PrepareError> {
        pod::manifest(launch, &self.host).map_err(|error| PrepareError::Other(error.to_string()))?;
        if launch.entry.is_some() { Weights::check_for(launch, &self.host.settings) } else { Ok(()) }
    }

    fn lacks_tool_parser(&self, replica: &str) -> bool {
        let name = self.pod_of(replica);
        let pod = self.store.iter().find_map(|store| store.find(|pod| pod.metadata.name == name));
        pod.is_some_and(|pod| status::lacks_tool_parser(&pod))
    }

    /// Saving its record has started it.
    fn start(&self, launch: &Launch) -> Result<(), String> {
        self.with_shard(&launch.replica.id, |shard| shard.progressed = Instant::now());
        Ok(())
    }

    fn observe(&self, replica: &str) -> (Observation, Option<IpAddr>) {
        let Some(name) = self.pod_of(replica) else { return (Observation::Gone, None) };
        let pod = match self.store.iter().find_map(|store| store.find(|pod| pod.metadata.name.as_ref() == Some(&name)))
        {
            Some(pod) => pod,
            None => match self.call(self.pods.get(&name)) {
                Ok(pod) => Arc::new(pod),
                Err(error) if error.is(404) => return (Observation::Gone, None),
                // Losing the API server is no reason to stop an engine.
                Err(_) => return (Observation::Unscheduled, None),
            },
        };
        let is_overdue = self.with_shard(replica, |shard| shard.is_overdue(Scheduling::of(&pod))) == Some(true);
        let observation = match status::observe(&pod, is_overdue) {
            Observation::Starting if is_overdue => {
                self.mount_failure(replica, &pod).map_or(Observation::Starting, Observation::Refused)
            }
            other => other,
        };
        (observation, pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse().ok()))
    }

    fn stop(&self, replica: &str) {
        let Some(name) = self.pod_of(replica) else { return };
        while self.call(self.pods.delete(&name, &DeleteParams::default())).is_err_and(|error| !error.is(404)) {
            thread::sleep(MAX_RETRY_PAUSE);
        }
        let mut pauses = ExponentialBuilder::new()
            .with_min_delay(POLL)
            .with_factor(1.2)
            .with_max_delay(MAX_DELETION_POLL)
            .without_max_times()
            .build();
        while !self.call(self.pods.get_metadata(&name)).is_err_and(|error| error.is(404)) {
            thread::sleep(pauses.next().unwrap_or(MAX_DELETION_POLL));
        }
        self.with_shard(replica, |shard| shard.has_pod = false);
    }

    fn remove(&self, replica: &str) {
        self.shards.lock().remove(replica);
    }

    fn logs(&self, replica: &str, start: LogStart) -> Result<LogPage, String> {
        let name = self.pod_of(replica).ok_or("it has no pod")?;
        let read = async {
            let mut output = Vec::new();
            let stream = self.pods.log_stream(&name, &logs::request(start)).await?;
            let _ = std::pin::pin!(stream).read_to_end(&mut output).await;
            Ok(output)
        };
        match (self.call(read), start) {
            (Ok(output), _) => Ok(logs::page(&output, start)),
            // The engine has not started, and the kubelet's warnings are all there is.
            (Err(error), LogStart::LastLines(_)) if error.is(400) => Ok(LogPage {
                lines: self.warnings(&name).into_iter().filter_map(|event| event.message).collect(),
                cursor: 0,
            }),
            (Err(error), _) => Err(format!("its log cannot be read: {error}")),
        }
    }

    /// An unprivileged pod cannot see other pods' processes.
    fn owners(&self, _: &[u32]) -> Option<BTreeMap<u32, String>> {
        None
    }
}

fn watch(pods: Api<Pod>, which: watcher::Config, tasks: &mut JoinSet<()>) -> reflector::Store<Pod> {
    let (store, writer) = reflector::store();
    let changes = watcher(pods, which).default_backoff().modify(|pod| {
        pod.spec = None;
        pod.metadata.managed_fields = None;
    });
    let mut changes = changes.reflect(writer).boxed();
    tasks.spawn(llmgw_proto::exit_on_panic::task(async move {
        while let Some(change) = changes.next().await {
            if let Err(error) = change {
                warn!(%error, "the watch of engine pods failed; trying again");
            }
        }
    }));
    store
}

fn annotation(record: &Record) -> String {
    json!(Versioned { format: FORMAT, content: record }).to_string()
}
