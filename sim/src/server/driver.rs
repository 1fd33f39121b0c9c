//! Runs the engine's model on the real clock.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};

use super::{
    Faults,
    kv_events::{CacheSpace, KvEvent, Publisher},
};
use crate::engine::{CacheChange, Engine, EngineConfig, Job, Token};

/// Steps one engine, and sends each token to the request that waits for it.
pub(super) struct Driver {
    pub(super) state: Mutex<State>,
    wake: Notify,
}

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) faults: Faults,
    listeners: FxHashMap<u64, Listener>,
    next_job: u64,
    block_size: usize,
}

struct Listener {
    /// Holds at most its request's `max_tokens`.
    channel: mpsc::UnboundedSender<Token>,
    /// The token ids of the prompt and the output.
    tokens: Vec<u32>,
    space: CacheSpace,
}

impl State {
    fn take_kv_events(&mut self) -> Vec<KvEvent> {
        let events = self.engine.take_cache_changes().into_iter().filter_map(|change| match change {
            CacheChange::Stored { job, index, hash, parent } => {
                let Listener { tokens, space, .. } = self.listeners.get(&job)?;
                Some(KvEvent::stored(hash, parent, tokens.chunks(self.block_size).nth(index)?, space))
            }
            CacheChange::Removed { hash } => Some(KvEvent::removed(hash)),
        });
        events.collect()
    }
}

impl Driver {
    pub(super) fn new(config: EngineConfig, faults: Faults) -> Self {
        let block_size = config.block_size as usize;
        let state =
            State { engine: Engine::new(config), faults, listeners: FxHashMap::default(), next_job: 0, block_size };
        Self { state: Mutex::new(state), wake: Notify::new() }
    }

    pub(super) fn set_faults(&self, faults: Faults) {
        self.state.lock().faults = faults;
        self.wake.notify_one();
    }

    pub(super) fn start(self: &Arc<Self>, jobs: Vec<(Job, Vec<u32>)>, space: &CacheSpace) -> Generation {
        let (sender, tokens) = mpsc::unbounded_channel();
        let mut state = self.state.lock();
        let first_job = state.next_job;
        let count = jobs.len() as u64;
        state.next_job += count;
        for (id, (job, tokens)) in (first_job..).zip(jobs) {
            state.listeners.insert(id, Listener { channel: sender.clone(), tokens, space: space.clone() });
            state.engine.submit(Job { id, ..job });
        }
        self.wake.notify_one();
        Generation { driver: self.clone(), first_job, count, tokens }
    }

    pub(super) async fn run(&self, speed: u32, mut publisher: Option<Publisher>) {
        if publisher.is_some() {
            // The first call turns recording on.
            self.state.lock().engine.take_cache_changes();
        }
        let mut step_end = Instant::now();
        loop {
            let (step, kv_events) = {
                let mut state = self.state.lock();
                let step = if state.faults.hang { None } else { state.engine.begin_step() };
                (step, if publisher.is_some() { state.take_kv_events() } else { Vec::new() })
            };
            if let Some(publisher) = &mut publisher
                && !kv_events.is_empty()
            {
                publisher.publish(kv_events).await;
            }
            let Some(step) = step else {
                self.wake.notified().await;
                step_end = Instant::now();
                continue;
            };
            // Each deadline follows from the previous one, so that the timer's rounding errors do not accumulate.
            step_end += step / speed;
            if step.is_zero() {
                tokio::task::yield_now().await
            } else {
                tokio::time::sleep_until(step_end).await
            }
            let State { engine, listeners, .. } = &mut *self.state.lock();
            engine.end_step(|token| {
                if let Some(listener) = listeners.get(&token.job) {
                    let _ = listener.channel.send(token);
                }
                if token.is_last {
                    listeners.remove(&token.job);
                }
            });
        }
    }
}

/// One request's sequences. Dropping it cancels them.
pub(super) struct Generation {
    driver: Arc<Driver>,
    pub(super) first_job: u64,
    count: u64,
    tokens: mpsc::UnboundedReceiver<Token>,
}

impl Generation {
    /// The next token, and which of the request's sequences it belongs to.
    pub(super) async fn next(&mut self) -> Option<(usize, Token)> {
        self.tokens.recv().await.map(|token| ((token.job - self.first_job) as usize, token))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let mut state = self.driver.state.lock();
        for id in self.first_job..self.first_job + self.count {
            if state.listeners.remove(&id).is_some() {
                state.engine.cancel(id);
            }
        }
    }
}
