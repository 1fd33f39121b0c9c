//! Connection pools. Reports and backups have their own pool, so that they cannot delay a revocation.

use std::time::Duration;

use parking_lot::Mutex;
use sqlx::{AnyPool, any::AnyPoolOptions};

use super::{Dialect, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// With many keys, a usage batch touches a thousand pages, which by default would force a WAL checkpoint each time.
const SQLITE_SETUP: &str = "PRAGMA cache_size = -16384; PRAGMA wal_autocheckpoint = 20000";
/// Without these timeouts, the locks of a controller whose node has died would be held for hours. They are set for each
/// transaction, since a pooler such as PgBouncer would pass a session's settings on to other clients.
pub(super) const POSTGRES_TIMEOUTS: &str =
    "SET LOCAL lock_timeout = '20s'; SET LOCAL idle_in_transaction_session_timeout = '60s'";

pub(super) struct Pools {
    writers: Mutex<AnyPool>,
    readers: Mutex<AnyPool>,
}

impl Pools {
    pub(super) fn new(url: &str, dialect: Dialect) -> Result<Self, StoreError> {
        sqlx::any::install_default_drivers();
        let options = || AnyPoolOptions::new().max_connections(4).acquire_timeout(CONNECT_TIMEOUT);
        let writers = match dialect {
            Dialect::Sqlite => options().after_connect(|connection, _| {
                Box::pin(async move { sqlx::Executor::execute(connection, SQLITE_SETUP).await.map(drop) })
            }),
            Dialect::Postgres => options(),
        };
        Ok(Self { writers: Mutex::new(writers.connect_lazy(url)?), readers: Mutex::new(options().connect_lazy(url)?) })
    }

    pub(super) fn writers(&self) -> AnyPool {
        self.writers.lock().clone()
    }

    pub(super) fn readers(&self) -> AnyPool {
        self.readers.lock().clone()
    }

    /// Replaces both pools, since a connection to a vanished server would keep its slot until TCP times out.
    pub(super) fn abandon(&self) {
        for slot in [&self.writers, &self.readers] {
            let mut pool = slot.lock();
            *pool = pool.options().clone().connect_lazy_with((*pool.connect_options()).clone());
        }
    }

    pub(super) async fn close(&self) {
        self.readers().close().await;
        self.writers().close().await;
    }
}
