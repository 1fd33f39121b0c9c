//! A limiter that keeps its counts in Redis, so that all pickers share them.

mod script;
mod worker;

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::future::BoxFuture;
use llmgw_config::Settings;
use llmgw_epp_core::{Error, tenancy::QuotaRequest};
use llmgw_proto::exit_on_panic;
use tokio::sync::{mpsc, oneshot};

use self::worker::{Job, Worker};
use super::{Clock, Decision, Limiter, SharedLedger};
use crate::redis_connection::Connector;

#[derive(Debug, thiserror::Error)]
pub enum RedisSetupError {
    #[error("redis.{setting}: {} cannot be read: {error}", path.display())]
    File { setting: &'static str, path: PathBuf, error: io::Error },
    #[error("the `redis` settings cannot be used: {0}")]
    Unusable(#[from] redis::RedisError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct RedisLimiter {
    jobs: mpsc::Sender<Job>,
    is_down: Arc<AtomicBool>,
}

impl RedisLimiter {
    /// Starts the limiter, and returns after a first attempt to connect, whether or not that attempt succeeded.
    ///
    /// Redis calls run on a dedicated thread, so that other work cannot delay them and make Redis look slow.
    pub async fn start(settings: &Settings, ledger: SharedLedger, clock: Clock) -> Result<Self, RedisSetupError> {
        Connector::read(&settings.redis).await?;
        // Each open request holds one channel slot for its settlement, and uses a second one to reserve.
        let (jobs, inbox) = mpsc::channel(2 * settings.limits.max_concurrent_requests as usize + 64);
        let is_down = Arc::new(AtomicBool::new(true));
        let (tried, has_tried) = oneshot::channel();
        let settings = settings.redis.clone();
        let flag = is_down.clone();
        let run_id = crate::random_id()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("redis".into()).spawn(move || {
            let _exit_on_panic = exit_on_panic::Guard;
            runtime.block_on(Worker::new(settings, ledger, clock, run_id, flag).run(inbox, tried));
        })?;
        let _ = has_tried.await;
        Ok(Self { jobs, is_down })
    }
}

impl Limiter for RedisLimiter {
    fn reserve(&self, quota: Arc<QuotaRequest>) -> BoxFuture<'_, Result<Decision, Error>> {
        Box::pin(async move {
            let settlement = self.jobs.clone().try_reserve_owned().map_err(|_| Error::Overloaded)?;
            let (decision_sender, decision) = oneshot::channel();
            self.jobs
                .try_send(Job::Reserve(quota, worker::Requester { decision_sender, settlement }))
                .map_err(|_| Error::Overloaded)?;
            decision.await.map_err(|_| Error::ShuttingDown)?
        })
    }

    fn is_degraded(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    fn flush(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let (done, is_done) = oneshot::channel();
            let _ = self.jobs.send(Job::Flush(done)).await;
            let _ = is_done.await;
        })
    }
}
