//! Shares state between pickers through Redis, so that gateways can start and stop while the controller is down.
//!
//! Pickers keep the latest routes and keys in Redis, and a copy of any usage that they cannot deliver. No request waits
//! for this exchange.

mod disconnected;
mod snapshots;
mod usage;

use std::{convert::Infallible, sync::Arc, time::Duration};

use llmgw_proto::{Reconnect, transport::Address};
use llmgw_tenancy::millis;
use redis::{Cmd, FromRedisValue};
use tokio::{sync::Mutex, time::timeout};
use tracing::warn;

use self::usage::UsageCopy;
use crate::{
    hub::Hub,
    redis_connection::{RedisConnection, RedisConnectionError},
};

const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum HandoverError {
    #[error(transparent)]
    RedisConnection(#[from] RedisConnectionError),
    #[error("the journal cannot be read: {0}")]
    Journal(#[from] std::io::Error),
}

/// A Redis connection and the prefix of this installation's keys.
struct Store {
    connection: RedisConnection,
    prefix: String,
    /// Separates the installations that share a Redis. This is the id of the controller's store, or the controller's
    /// address when auth is off.
    installation: String,
}

impl Store {
    async fn open(hub: &Hub, attempt: usize) -> Result<Self, HandoverError> {
        let settings = &hub.settings.redis;
        let connection = RedisConnection::open(settings, attempt).await?;
        Ok(Self { connection, prefix: settings.key_prefix.clone(), installation: String::new() })
    }

    fn key(&self, name: &str) -> String {
        format!("{}:{}:{name}", self.prefix, self.installation)
    }

    /// Sets the installation id, and returns whether it is known. A picker that has no keys yet reads the id from
    /// Redis, where other pickers with the same `controller` address have written it.
    async fn find_installation(&mut self, hub: &Hub, controller: &Address) -> Result<bool, HandoverError> {
        let key = format!("{}:store-at:{controller}", self.prefix);
        let found = match hub.tenancy.as_ref().map(|tenancy| tenancy.version().filter(|version| !version.is_blank())) {
            None => Some(controller.to_string()),
            Some(None) => self.query(redis::cmd("GET").arg(key)).await?,
            Some(Some(version)) => {
                let lifetime_ms = millis(hub.settings.routing.endpoint_cache_max_age);
                self.query::<()>(redis::cmd("SET").arg(key).arg(version.store_id).arg("PX").arg(lifetime_ms)).await?;
                Some(version.store_id.to_string())
            }
        };
        self.installation = found.unwrap_or_default();
        Ok(!self.installation.is_empty())
    }

    async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T, HandoverError> {
        Ok(self.connection.query_with_timeout(TIMEOUT, command).await?)
    }
}

/// The background task that exchanges routes, keys and undelivered usage through Redis.
pub(crate) struct Handover {
    hub: Arc<Hub>,
    controller: Address,
    copy: Mutex<UsageCopy>,
}

impl Handover {
    pub(crate) fn new(hub: Arc<Hub>, controller: Address) -> Arc<Self> {
        Arc::new(Self { hub, controller, copy: Mutex::default() })
    }

    pub(crate) async fn run(self: Arc<Self>) {
        let mut reconnect = Reconnect::default();
        for attempt in 0.. {
            let Err(error) = self.exchange(attempt).await;
            if reconnect.should_log(&error, false) {
                warn!(%error, "routes, keys and usage cannot be handed over through Redis");
            }
            reconnect.back_off().await;
        }
    }

    /// Copies all undelivered usage to Redis, for other pickers to deliver.
    pub(crate) async fn leave_usage(&self) {
        let Some(tenancy) = self.hub.tenancy.as_deref() else { return };
        let mut reconnect = Reconnect::default();
        for attempt in 0.. {
            if tenancy.usage.waiting_bytes() == 0 {
                return;
            }
            if let Ok(mut store) = Store::open(&self.hub, attempt).await
                && let Ok(true) = store.find_installation(&self.hub, &self.controller).await
                && self.copy.lock().await.extend(&mut store, tenancy, u64::MAX).await.is_ok()
            {
                return;
            }
            reconnect.back_off().await;
        }
    }

    async fn exchange(&self, attempt: usize) -> Result<Infallible, HandoverError> {
        let hub = &self.hub;
        let mut store = Store::open(hub, attempt).await?;
        let mut has_missed_controller = hub.has_missed_controller.subscribe();
        loop {
            let may_adopt = *has_missed_controller.borrow_and_update();
            if store.find_installation(hub, &self.controller).await? {
                self.exchange_once(&mut store, may_adopt).await?;
            }
            let _ = timeout(INTERVAL, has_missed_controller.changed()).await;
        }
    }

    async fn exchange_once(&self, store: &mut Store, may_adopt: bool) -> Result<(), HandoverError> {
        snapshots::exchange_routes(store, &self.hub, may_adopt).await?;
        let Some(tenancy) = &self.hub.tenancy else { return Ok(()) };
        snapshots::exchange_keys(store, &self.hub, tenancy, may_adopt).await?;
        disconnected::exchange(store, tenancy).await?;
        self.copy.lock().await.sync(store, tenancy).await?;
        usage::deliver_others(store, tenancy).await
    }
}
