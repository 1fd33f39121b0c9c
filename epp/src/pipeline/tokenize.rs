//! Asks an engine to tokenize a prompt, for the precise prefix index. If that fails, the request is routed by the
//! estimated index.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use llmgw_epp_core::{
    Time,
    dispatch::TokenizeTarget,
    kv::Tokens,
    request::{Caller, Request, salt_text},
};

use llmgw_tenancy::ScopeId;
use tokio::sync::Semaphore;

use crate::hub::Hub;

/// A larger response is parsed on a blocking thread, so that it does not delay the streams on this thread.
const INLINE_BYTES: usize = 64 << 10;

/// After a limit refuses a key, its prompts are not sent to be tokenized for this long.
const PAUSE: Duration = Duration::from_secs(1);

/// Limits the calls to engines' `/tokenize`, in total and for keys that a limit has just refused.
pub(crate) struct TokenizeLimiter {
    permits: Semaphore,
    /// The end of each key's pause, in milliseconds. Keys that share a slot are paused together, which costs only
    /// routing precision.
    paused: [AtomicU64; 1024],
}

impl TokenizeLimiter {
    pub(crate) fn new(max_concurrent: usize) -> Self {
        Self { permits: Semaphore::new(max_concurrent), paused: std::array::from_fn(|_| AtomicU64::new(0)) }
    }

    pub(super) fn pause(&self, key: ScopeId, now: Time) {
        self.slot_of(key).store((now + PAUSE).as_millis() as u64, Ordering::Relaxed);
    }

    pub(super) fn is_paused(&self, key: ScopeId, now: Time) -> bool {
        (now.as_millis() as u64) < self.slot_of(key).load(Ordering::Relaxed)
    }

    fn slot_of(&self, key: ScopeId) -> &AtomicU64 {
        &self.paused[key as usize % self.paused.len()]
    }
}

pub(super) async fn tokenize(hub: &Hub, model: &str, request: &mut Request, caller: &Caller) {
    let Some(tokenizer) = hub.dispatch(|dispatcher, now| dispatcher.tokenizer(model, caller.salt, now)) else {
        return;
    };
    let model = tokenizer.model.clone();
    // Boxed, so that the futures of requests that need no tokenizing stay small.
    let tokens = Box::pin(fetch_tokens(hub, tokenizer, request)).await;
    hub.metrics.count_tokenizing(&model, tokens.as_ref().err().copied().unwrap_or("ok"));
    if let Ok(tokens) = tokens {
        request.set_tokens(tokens);
    }
}

async fn fetch_tokens(hub: &Hub, tokenizer: TokenizeTarget, request: &Request) -> Result<Tokens, &'static str> {
    let _permit = hub.tokenizing.permits.try_acquire().map_err(|_| "busy")?;
    let TokenizeTarget { engine, model, block_sizes, adapter, salt } = tokenizer;
    let body = request.for_tokenizer(engine.name_for(&model)).ok_or("unsupported")?;
    let time_limit = hub.settings.routing.prefix.precise.tokenize_timeout;
    let (_, response) = hub.engines.fetch(&engine, "/tokenize", Some(body), time_limit).await.map_err(|_| "late")?;
    let is_small = response.len() <= INLINE_BYTES;
    let salt = salt.map(salt_text);
    let read = move || Tokens::read(&response, model, &block_sizes, adapter.as_deref(), salt.as_deref());
    let tokens = if is_small { read() } else { tokio::task::spawn_blocking(read).await.ok().flatten() };
    tokens.ok_or("refused")
}
