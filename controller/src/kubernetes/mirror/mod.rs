//! Keeps the API server's objects in step with the fleet, by server-side apply. Only what differs is written.

mod wanted;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Client, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams},
};
use llmgw_controller_core::Declared;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::error;

use super::objects::{Kind, Objects, Observed, STATE_ANNOTATION, STATE_ENTRY};
use crate::hub::Hub;

const MANAGER: &str = "llmgw-controller";
/// The resync interval, which repairs objects that someone else has changed or deleted.
const TICK: Duration = Duration::from_secs(10);
const MIN_PAUSE: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Caps the writes of one pass, so that a new Replica does not wait behind a thousand GpuNode updates.
const MAX_WRITES_A_PASS: usize = 512;
const CONCURRENT_WRITES: usize = 16;
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long to wait for a write to appear in the watch. After that, the write is repeated if the object differs.
const WATCH_TIMEOUT: Duration = Duration::from_secs(60);

type Key = (Kind, String);

/// Writes the fleet's state to the API server, as Replicas, GpuNodes, ConfigMaps and statuses.
pub(super) struct Mirror {
    client: Client,
    objects: Objects,
    declared: Arc<Mutex<Declared>>,
    /// The writes that the watch has not shown yet, or has shown with different content.
    written: BTreeMap<Key, Written>,
    /// The uid of each Replica. Writes carry it, so that they do not recreate a Replica that someone has deleted.
    replicas: BTreeMap<String, String>,
}

struct Written {
    /// `None` for a deletion.
    digest: Option<u64>,
    /// The object's resource version after the write.
    version: Option<String>,
    uid: Option<String>,
    at: Instant,
}

impl Written {
    /// Whether the object has been deleted and recreated since this write, which is then lost.
    fn is_for_replaced_object(&self, seen: Option<&Observed>) -> bool {
        seen.zip(self.uid.as_ref()).is_some_and(|(seen, uid)| seen.object.uid != *uid)
    }
}

struct Write {
    key: Key,
    /// The body to apply, with its digest. `None` deletes the object.
    body: Option<(Value, u64)>,
}

impl Mirror {
    pub(super) fn new(client: Client, objects: Objects, declared: Arc<Mutex<Declared>>) -> Self {
        let uid = |(key, seen): (&String, &Observed)| (key.clone(), seen.object.uid.clone());
        let replicas = objects.kinds[&Kind::Replica].borrow().iter().map(uid).collect();
        Self { client, objects, declared, written: BTreeMap::new(), replicas }
    }

    pub(super) async fn run(mut self, hub: &Arc<Hub>, mut flushes: mpsc::Receiver<oneshot::Sender<io::Result<()>>>) {
        let mut passes = hub.passes.subscribe();
        let mut waiting = Vec::new();
        // Before the fleet has settled, every node would be written as unreachable.
        while !hub.read(|fleet, _| fleet.has_settled()) {
            sleep(MIN_PAUSE).await;
        }
        loop {
            passes.mark_unchanged();
            let began = Instant::now();
            // Planning runs on a blocking thread, since in a large fleet it is slow enough to delay the gRPC streams.
            let shared_hub = hub.clone();
            let (mut writes, mirror) = match spawn_blocking(move || (self.plan(&shared_hub), self)).await {
                Ok(planned) => planned,
                // The panic is propagated, since the leader would otherwise keep running without saving its state.
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                Err(_) => return,
            };
            self = mirror;
            let cost = began.elapsed();
            let is_whole = writes.len() <= MAX_WRITES_A_PASS;
            writes.truncate(MAX_WRITES_A_PASS);
            let failure = self.apply_writes(writes).await;
            let was_failing = hub.cannot_save.swap(failure.is_some(), Ordering::Relaxed);
            if !was_failing && let Some(error) = &failure {
                error!(error, "the controller's state cannot be saved");
            }
            for done in waiting.extract_if(.., |_| is_whole || failure.is_some()) {
                let result = match &failure {
                    Some(error) => Err(io::Error::other(error.clone())),
                    None => Ok(()),
                };
                let _ = oneshot::Sender::send(done, result);
            }
            let min_pause = if failure.is_some() { PAUSE_AFTER_FAILURE } else { MIN_PAUSE };
            sleep((cost * 10).max(min_pause)).await;
            if is_whole && failure.is_none() {
                tokio::select! {
                    _ = timeout(TICK, passes.changed()) => {}
                    Some(done) = flushes.recv() => waiting.push(done),
                }
            }
            waiting.extend(std::iter::from_fn(|| flushes.try_recv().ok()));
        }
    }

    fn plan(&mut self, hub: &Hub) -> Vec<Write> {
        self.forget_settled_writes();
        let mut writes = Vec::new();
        let mut wanted_keys = BTreeSet::new();
        let declared = self.declared.lock().clone();
        wanted::each(hub, &self.objects, &declared, |kind, name, body| {
            let key = (kind, name);
            if let Some(body) = body {
                writes.extend(self.plan_apply(&key, body));
            }
            wanted_keys.insert(key);
        });
        writes.extend(self.plan_deletions(&wanted_keys));
        self.replicas.retain(|key, _| wanted_keys.contains(&(Kind::Replica, key.clone())));
        writes.sort_by_key(|write| write.key.0);
        writes
    }

    /// Forgets the writes that the watch has shown as they were written, or has not shown in time.
    fn forget_settled_writes(&mut self) {
        let objects = &self.objects;
        self.written.retain(|(kind, key), write| {
            let all = objects.kinds[kind].borrow();
            let (version, digest) = all.get(key).map(|seen| (&seen.version, seen.digest)).unzip();
            let is_shown = version.is_some() && version == write.version.as_ref();
            // A write whose result differs is remembered, so that it is not repeated. The difference is a field that
            // someone else has set, which writing again would not remove.
            if is_shown { digest != write.digest } else { write.at.elapsed() < WATCH_TIMEOUT }
        });
    }

    /// Whether a write is needed to give the object this digest. `None` means that it should not exist.
    fn needs_write(&self, key: &Key, seen: Option<&Observed>, digest: Option<u64>) -> bool {
        match self.written.get(key) {
            Some(write) => write.digest != digest || write.is_for_replaced_object(seen),
            None => seen.map(|seen| seen.digest) != digest,
        }
    }

    /// Returns the write that gives an object this body, unless it has it already.
    fn plan_apply(&self, key: &Key, mut body: Value) -> Option<Write> {
        let (kind, name) = key;
        let all = self.objects.kinds[kind].borrow();
        let seen = all.get(name);
        drop_nulls(&mut body);
        let state = body["data"][STATE_ENTRY].as_str().or(body["metadata"]["annotations"][STATE_ANNOTATION].as_str());
        let digest = kind.digest(&body, state);
        if !self.needs_write(key, seen, Some(digest)) {
            return None;
        }
        set_transition_times(&mut body, seen);
        // With a uid, the write cannot create again an object that has been deleted.
        let uid = if kind.is_user_owned() {
            seen.map(|seen| &seen.object.uid)
        } else if *kind == Kind::Replica {
            self.replicas.get(name)
        } else {
            None
        };
        if let Some(uid) = uid {
            body["metadata"]["uid"] = uid.as_str().into();
        }
        Some(Write { key: key.clone(), body: Some((body, digest)) })
    }

    /// Returns a deletion for each of the controller's own objects that is no longer wanted.
    fn plan_deletions(&self, wanted_keys: &BTreeSet<Key>) -> Vec<Write> {
        let mut deletions = Vec::new();
        for (kind, all) in self.objects.kinds.iter().filter(|(kind, _)| !kind.is_user_owned()) {
            for (name, seen) in all.borrow().iter() {
                let key = (*kind, name.clone());
                if !wanted_keys.contains(&key) && self.needs_write(&key, Some(seen), None) {
                    deletions.push(Write { key, body: None });
                }
            }
        }
        deletions
    }

    /// Sends the writes concurrently, and returns the first error message, if any.
    async fn apply_writes(&mut self, writes: Vec<Write>) -> Option<String> {
        let client = &self.client;
        let send = async |Write { key, body }| {
            let digest = body.as_ref().map(|(_, digest)| *digest);
            let sent = timeout(WRITE_TIMEOUT, send(client, &key, body.map(|(body, _)| body))).await;
            let result = match sent {
                Ok(sent) => sent.map_err(|error| error.to_string()),
                Err(elapsed) => Err(elapsed.to_string()),
            };
            (key, digest, result)
        };
        let mut results = stream::iter(writes).map(send).buffer_unordered(CONCURRENT_WRITES);
        let mut failure = None;
        while let Some((key, digest, result)) = results.next().await {
            match result {
                Ok(object) => {
                    let (uid, version) =
                        object.map(|object| (object.uid(), object.resource_version())).unwrap_or_default();
                    if key.0 == Kind::Replica
                        && let Some(uid) = &uid
                    {
                        self.replicas.insert(key.1.clone(), uid.clone());
                    }
                    self.written.insert(key, Written { digest, version, uid, at: Instant::now() });
                }
                Err(error) => drop(failure.get_or_insert(format!("{:?} {}: {error}", key.0, key.1))),
            }
        }
        failure
    }
}

/// Applies `body`, or deletes the object if `body` is `None`. Returns the object, or `None` if it no longer exists.
async fn send(client: &Client, (kind, key): &Key, body: Option<Value>) -> kube::Result<Option<DynamicObject>> {
    let (namespace, name) = key.split_once('/').map_or((None, &**key), |(namespace, name)| (Some(namespace), name));
    let api = kind.api(client, namespace);
    let resource = kind.resource();
    let params = PatchParams::apply(MANAGER).force();
    let must_exist = body.as_ref().is_none_or(|body| body["metadata"]["uid"].is_string());
    let sent = match body {
        None => api.delete(name, &DeleteParams::background()).await.map(|_| None),
        Some(mut body) => {
            body["apiVersion"] = resource.api_version.into();
            body["kind"] = resource.kind.into();
            body["metadata"]["name"] = name.into();
            let patch = Patch::Apply(body);
            if kind.is_user_owned() {
                api.patch_status(name, &params, &patch).await
            } else {
                api.patch(name, &params, &patch).await
            }
            .map(Some)
        }
    };
    match sent {
        Err(kube::Error::Api(status)) if must_exist && matches!(status.code, 404 | 409) => Ok(None),
        sent => sent,
    }
}

fn set_transition_times(body: &mut Value, seen: Option<&Observed>) {
    let before = seen.and_then(|seen| seen.conditions.as_array()).map_or(&[][..], Vec::as_slice);
    for condition in body.pointer_mut("/status/conditions").and_then(Value::as_array_mut).into_iter().flatten() {
        let same = before.iter().find(|old| old["type"] == condition["type"] && old["status"] == condition["status"]);
        let since = same.and_then(|old| old["lastTransitionTime"].as_str()).map(String::from);
        condition["lastTransitionTime"] =
            since.unwrap_or_else(|| Timestamp::now().strftime("%FT%TZ").to_string()).into();
    }
}

/// Removes null fields. The API server drops them, so a body that had them would never match its object.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            drop_nulls(field);
            !field.is_null()
        }),
        Value::Array(items) => {
            for item in items {
                drop_nulls(item);
            }
        }
        _ => {}
    }
}
