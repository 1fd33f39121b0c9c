//! A watch cache: a map of one kind's objects that is kept in sync with the API server.

use std::{collections::BTreeMap, fmt::Debug, pin::pin};

use futures_util::{Stream, StreamExt};
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Config, Event},
    },
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, task::JoinSet};
use tracing::warn;

/// The cached objects by `NAMESPACE/NAME`, or by name if they are cluster-scoped. Receivers are notified after a
/// relist, and when a cached value changes.
pub(super) type Watched<T> = watch::Receiver<BTreeMap<String, T>>;

/// Starts a watch, and returns once the initial list is complete. `keep` extracts the value to cache from an object, or
/// returns `None` to leave the object out.
pub(super) async fn start<K, T>(
    api: Api<K>,
    config: Config,
    keep: impl Fn(K) -> Option<T> + Send + 'static,
    tasks: &mut JoinSet<()>,
) -> Watched<T>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq + Send + Sync + 'static,
{
    let (sender, mut receiver) = watch::channel(BTreeMap::new());
    let path = api.resource_url().to_owned();
    let events = watcher::watcher(api, config).default_backoff().filter_map(move |event| {
        std::future::ready(event.inspect_err(|error| warn!(path, %error, "a watch failed; trying again")).ok())
    });
    tasks.spawn(llmgw_proto::exit_on_panic::task(follow(events, keep, sender)));
    let _ = receiver.changed().await;
    receiver
}

async fn follow<K: Resource, T: PartialEq>(
    events: impl Stream<Item = Event<K>>,
    keep: impl Fn(K) -> Option<T>,
    sender: watch::Sender<BTreeMap<String, T>>,
) {
    let key = |object: &K| object.namespace().map(|namespace| namespace + "/").unwrap_or_default() + &object.name_any();
    let mut events = pin!(events);
    let mut listed = BTreeMap::new();
    while let Some(event) = events.next().await {
        let (key, kept) = match event {
            Event::Init => {
                listed.clear();
                continue;
            }
            Event::InitApply(object) => {
                let key = key(&object);
                if let Some(kept) = keep(object) {
                    listed.insert(key, kept);
                }
                continue;
            }
            // The relist replaces the whole map, since no event reports the deletions that the watch has missed.
            Event::InitDone => {
                sender.send_replace(std::mem::take(&mut listed));
                continue;
            }
            Event::Apply(object) => (key(&object), keep(object)),
            Event::Delete(object) => (key(&object), None),
        };
        sender.send_if_modified(|all| match kept {
            Some(kept) if all.get(&key) == Some(&kept) => false,
            Some(kept) => {
                all.insert(key, kept);
                true
            }
            None => all.remove(&key).is_some(),
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};
    use k8s_openapi::api::core::v1::Node;

    use super::*;

    fn after(events: Vec<Event<Node>>) -> Vec<String> {
        let (sender, receiver) = watch::channel(BTreeMap::new());
        follow(stream::iter(events), |_| Some(()), sender).now_or_never().unwrap();
        receiver.borrow().keys().cloned().collect()
    }

    #[test]
    fn a_relist_counts_only_when_it_is_whole_and_then_drops_what_it_lacks() {
        let node = |name: &str| serde_json::from_value(serde_json::json!({"metadata": {"name": name}})).unwrap();
        let mut events =
            vec![Event::Apply(node("a")), Event::Apply(node("b")), Event::Init, Event::InitApply(node("c"))];
        assert_eq!(after(events.clone()), ["a", "b"]);
        events.extend([Event::Init, Event::InitApply(node("b")), Event::InitDone]);
        assert_eq!(after(events), ["b"]);
    }
}
