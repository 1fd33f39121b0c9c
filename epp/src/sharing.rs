//! Exchanges peer updates between pickers through one Redis stream. No request waits for it.

use std::{convert::Infallible, sync::Arc, time::Duration};

use llmgw_config::settings::Redis;
use llmgw_epp_core::dispatch::PeerUpdate;
use redis::Cmd;
use tracing::{info, warn};

use crate::{
    hub::{Dispatcher, Hub},
    redis_connection::{RedisConnection, RedisConnectionError},
};

/// The length limit of the Redis stream, which is enough for a reader that is several intervals late.
const MAX_STREAM_ENTRIES: usize = 256;
/// A picker without peers checks for new peers only once in this many intervals.
const INTERVALS_WHILE_ALONE: u32 = 10;

/// A stream entry's id and fields. A picker writes one field, which maps its own id to a peer update.
type Entry = (String, redis::Value);

struct PeerStream {
    connection: RedisConnection,
    key: String,
    time_limit: Duration,
    last_read: String,
}

pub(crate) async fn run(hub: Arc<Hub>, own_id: u64) {
    let mut logged = None;
    let mut reconnect = llmgw_proto::Reconnect::default();
    for attempt in 0.. {
        let Err(error) = exchange(&hub, attempt, own_id, &mut logged).await;
        hub.dispatch(Dispatcher::forget_peers);
        let error = error.to_string();
        let previous_error = logged.replace(error.clone());
        if previous_error.as_ref() != Some(&error) {
            warn!(error, "peer updates cannot be exchanged; continuing without them");
        }
        reconnect.back_off().await;
    }
}

/// Each round reads before it writes, so that capacity taken in response to peers' updates is announced at once.
async fn exchange(
    hub: &Hub,
    attempt: usize,
    own_id: u64,
    logged: &mut Option<String>,
) -> Result<Infallible, RedisConnectionError> {
    let mut stream = PeerStream::open(&hub.settings.redis, attempt).await?;
    // This update is discarded, so that peers do not charge tenants for what they were served during the outage.
    hub.dispatch(Dispatcher::peer_update);
    let mut jitter = fastrand::Rng::with_seed(own_id);
    loop {
        let is_alone = hub.metrics.live_pickers.get() == 1 && hub.dispatch(|dispatcher, _| dispatcher.peers()) == 0;
        let interval = hub.settings.sharing.interval * if is_alone { INTERVALS_WHILE_ALONE } else { 1 };
        // Without jitter, two pickers in lockstep would never see each other's update before they chose.
        tokio::time::sleep(interval.mul_f64(0.8 + 0.2 * jitter.f64())).await;
        let (epoch, _) = *hub.applied.lock();
        let fields = stream.read().await?.into_iter().filter_map(|(_, fields)| redis::from_redis_value(fields).ok());
        let others = fields.filter(|(sender, _): &(u64, Vec<u8>)| *sender != own_id);
        let mut updates: Vec<(u64, PeerUpdate)> =
            others.filter_map(|(sender, bytes)| Some((sender, rmp_serde::from_slice(&bytes).ok()?))).collect();
        updates.retain(|(_, peer_update)| peer_update.epoch.is_none_or(|theirs| theirs == epoch));
        let local_update = hub.dispatch(|dispatcher, now| {
            dispatcher.apply_peer_updates(updates, now);
            dispatcher.peer_update(now)
        });
        let Some(mut local_update) = local_update else { continue };
        local_update.epoch = Some(epoch);
        if let Ok(bytes) = rmp_serde::to_vec_named(&local_update) {
            stream.post(own_id, &bytes).await?;
            if logged.take().is_some() {
                info!("pickers share again");
            }
        }
    }
}

impl PeerStream {
    async fn open(settings: &Redis, attempt: usize) -> Result<Self, RedisConnectionError> {
        let connection = RedisConnection::open(settings, attempt).await?;
        // Pickers of different releases share this key during an upgrade, so its name cannot change.
        let key = format!("{}:bulletins", settings.key_prefix);
        let find_newest = redis::cmd("XREVRANGE").arg(&key).arg(&["+", "-", "COUNT", "1"]).take();
        let mut stream = Self { connection, key, time_limit: settings.timeout, last_read: "0-0".into() };
        let newest: Vec<Entry> = stream.query(&find_newest).await?;
        if let Some((id, _)) = newest.into_iter().next() {
            stream.last_read = id;
        }
        Ok(stream)
    }

    /// Returns the entries that were added since the last call.
    async fn read(&mut self) -> Result<Vec<Entry>, RedisConnectionError> {
        let mut range = redis::cmd("XRANGE");
        range.arg(&self.key).arg(format!("({}", self.last_read)).arg("+").arg("COUNT").arg(MAX_STREAM_ENTRIES);
        let entries: Vec<Entry> = self.query(&range).await?;
        if let Some((id, _)) = entries.last() {
            self.last_read.clone_from(id);
        }
        Ok(entries)
    }

    async fn post(&mut self, sender: u64, peer_update: &[u8]) -> Result<(), RedisConnectionError> {
        let mut add = redis::cmd("XADD");
        add.arg(&self.key).arg("MAXLEN").arg(MAX_STREAM_ENTRIES).arg("*").arg(sender).arg(peer_update);
        self.query(&add).await
    }

    async fn query<T: redis::FromRedisValue>(&mut self, command: &Cmd) -> Result<T, RedisConnectionError> {
        self.connection.query_with_timeout(self.time_limit, command).await
    }
}
