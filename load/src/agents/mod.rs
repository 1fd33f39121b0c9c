//! A closed-loop replay of coding agents: each waits for its response, pauses, and sends a longer prompt.
//!
//! [`Trace`] has the conversations, an [`Agent`] plays them one after another, and a [`Tally`] scores the turns.
//! None of them reads a clock, so they also work on a virtual one. [`Replay`] runs them against an endpoint.

mod replay;
mod tally;
mod trace;

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
pub use replay::{Replay, ReplayError};
pub use tally::{Score, Served, Slo, Tally};
pub use trace::{BLOCK_TOKENS, Trace, TraceError};

/// How long an agent waits before it repeats a turn that was refused.
pub const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// One request of an agent.
#[derive(Debug, Clone)]
pub struct Turn {
    /// The delay from the end of the previous response.
    pub pause: Duration,
    /// The id of the conversation. A subagent has its own.
    pub session: String,
    /// An id for each [`BLOCK_TOKENS`] of the prompt. Equal ids mean equal prefixes.
    pub blocks: Vec<u64>,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
}

/// A client that never runs out of conversations. The same seed gives the same turns, however they are served.
#[derive(Debug)]
pub struct Agent {
    trace: Arc<Trace>,
    rng: Rng,
    conversation: usize,
    next_turn: usize,
    /// Keeps this replay of the conversation from sharing a prefix with any other.
    salt: u64,
    first_pause: Option<Duration>,
}

impl Agent {
    /// The agent starts at a random turn of the trace, as if it had been running for a long time.
    /// It sends its first prompt at a random time in the first fifth of `warm_up`.
    pub fn new(trace: Arc<Trace>, seed: u64, warm_up: Duration) -> Self {
        let mut rng = Rng::with_seed(seed).fork();
        let (conversation, next_turn) = trace.locate(rng.usize(..trace.turn_count()));
        let first_pause = Some((warm_up / 5).mul_f64(rng.f64()));
        Self { trace, conversation, next_turn, salt: rng.u64(..), first_pause, rng }
    }

    pub fn next_turn(&mut self) -> Turn {
        if self.next_turn == self.trace.conversations[self.conversation].len() {
            self.conversation = self.rng.usize(..self.trace.conversations.len());
            self.next_turn = 0;
            self.salt = self.rng.u64(..);
        }
        let recorded = &self.trace.conversations[self.conversation][self.next_turn];
        self.next_turn += 1;
        Turn {
            pause: self.first_pause.take().unwrap_or(recorded.pause),
            session: format!("{:016x}-{}", self.salt, recorded.subagent),
            blocks: recorded.blocks().map(|block| block.wrapping_add(self.salt)).collect(),
            prompt_tokens: recorded.prompt_tokens,
            output_tokens: recorded.output_tokens,
        }
    }
}
