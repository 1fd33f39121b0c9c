//! Tracks a model's conversations between turns: where each is cached, how long it pauses and how long it has waited.
//!
//! A turn's prompt begins with the previous turn's prompt, so a conversation is identified by the hash of a block near
//! the end of its latest prompt. If the prompt has been rewritten, for example by a compaction, the conversation is
//! found by the client's conversation header instead.

use std::{fmt, time::Duration};

use rustc_hash::FxBuildHasher;
use schnellru::{ByLength, LruMap};
use serde::{Deserialize, Serialize};

use super::{Demand, ModelId, ReplicaId, fleet::Fleet};
use crate::{
    Time,
    rates::{Cached, Prefill},
    replica::{IdleContext, Replica},
};

/// A shorter prompt is so cheap to prefill again that its conversation is not tracked.
const MIN_TRACKED_TOKENS: u64 = 2048;
/// The most conversations that are tracked for each model. The least recently seen is evicted first.
const MAX_CONVERSATIONS: u32 = 32_768;
/// Clients change the end of a prompt between turns, so a conversation's key is taken this many blocks before the last.
const UNSTABLE_BLOCKS: usize = 1;
/// A prompt with a conversation's header is a side request, such as one for a title, and not a turn, if it is shorter
/// than the conversation's length divided by this number.
const SIDE_REQUEST_DIVISOR: u64 = 16;
/// A turn that was refused or cancelled keeps its accumulated waiting time if it is retried within this time.
const RETRY_WINDOW: Duration = Duration::from_secs(90);
/// The decay factor of the moving average of a conversation's pauses.
const PAUSE_DECAY: f64 = 0.75;
/// The decay factor of the moving share of prompt tokens that continue a conversation.
const REUSE_DECAY: f64 = 0.995;
/// Conversations dominate a model's load if they have more than this share of its prompt tokens.
const MIN_REUSE_SHARE: f64 = 0.4;
/// A conversation is expected back for this many of its usual pauses.
const PAUSES_EXPECTED: u32 = 4;
/// A conversation is expected back for at most this share of the time that its replica needs to refill its KV cache.
const LONGEST_PAUSE_IN_REFILLS: f64 = 0.8;
const USUAL_CONTEXT_TOKENS: u64 = 100_000;

/// What is known of a conversation that has no request open.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Conversation {
    session: Option<u64>,
    /// The name hash of the replica that served the conversation's last turn.
    pub(super) replica: Option<u64>,
    pub(super) tokens: u64,
    /// The part of the context that other requests had already cached on that replica, such as a common system prompt.
    shared_tokens: u64,
    band: usize,
    usual_pause: Option<Duration>,
    /// When its last request ended.
    left_at: Time,
    /// The conversation counts in its replica's working set until this time.
    expected_by: Time,
    /// Set if the last request got no replica. It holds the time at which that turn first arrived.
    waiting_since: Option<Time>,
}

/// A request's position in its conversation.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Turn {
    /// `None` for a prompt that is not tracked.
    key: Option<u64>,
    pub(super) earlier: Option<Conversation>,
    /// The conversation's entry in a working set. It stays until the request is dispatched or the context is found to
    /// be evicted.
    working_set_entry: Option<WorkingSetEntry>,
    /// When the turn first arrived. For a retry, that is before this request arrived.
    pub(super) since: Time,
}

/// An entry in a replica's working set.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct WorkingSetEntry {
    replica: u64,
    key: u64,
    until: Time,
}

/// A change to the conversation table, which is also sent to peers.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum ConversationEvent {
    Returned {
        key: u64,
        is_in_time: bool,
    },
    Left {
        key: u64,
        conversation: Conversation,
    },
    Vacated(WorkingSetEntry),
    /// A new conversation has begun, with a prompt of `tokens` tokens.
    Began {
        tokens: u64,
    },
}

/// One model's idle conversations.
pub(super) struct Conversations {
    by_key: LruMap<u64, Conversation, ByLength, FxBuildHasher>,
    keys_by_session: LruMap<u64, u64, ByLength, FxBuildHasher>,
    /// A decaying sum of recent prompts' tokens. `reused_tokens` is the part from conversations that returned in time.
    prompt_tokens: f64,
    reused_tokens: f64,
}

impl Default for Conversations {
    fn default() -> Self {
        Self {
            by_key: LruMap::with_hasher(ByLength::new(MAX_CONVERSATIONS), FxBuildHasher),
            keys_by_session: LruMap::with_hasher(ByLength::new(MAX_CONVERSATIONS), FxBuildHasher),
            prompt_tokens: 0.0,
            reused_tokens: 0.0,
        }
    }
}

impl fmt::Debug for Conversations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Conversations({})", self.len())
    }
}

impl Conversations {
    pub(super) fn len(&self) -> usize {
        self.by_key.len()
    }

    /// Whether conversations that return in time make up more than [`MIN_REUSE_SHARE`] of the model's prompt tokens. If
    /// not, holding prompts back to protect cached conversations would save little prefill.
    pub(super) fn dominate_load(&self) -> bool {
        self.reused_tokens > MIN_REUSE_SHARE * self.prompt_tokens
    }

    fn find(&self, demand: &Demand) -> Option<(u64, Conversation)> {
        let with_key = |key: &u64| Some((*key, *self.by_key.peek(key)?));
        // Short conversations behind one long system prompt have the same key.
        let has_other_session =
            |found: &Conversation| found.session.zip(demand.conversation_id).is_some_and(|(a, b)| a != b);
        let by_prefix =
            demand.prefix.hashes().iter().rev().filter_map(with_key).find(|(_, found)| !has_other_session(found));
        by_prefix.or_else(|| {
            let named = with_key(self.keys_by_session.peek(&demand.conversation_id?)?);
            named.filter(|(_, conversation)| demand.prompt_tokens >= conversation.tokens / SIDE_REQUEST_DIVISOR)
        })
    }

    fn count_prompt(&mut self, tokens: u64, is_reused: bool) {
        self.prompt_tokens = self.prompt_tokens * REUSE_DECAY + tokens as f64;
        self.reused_tokens = self.reused_tokens * REUSE_DECAY + if is_reused { tokens as f64 } else { 0.0 };
    }
}

impl Conversation {
    fn working_set_entry(&self, key: u64) -> Option<WorkingSetEntry> {
        Some(WorkingSetEntry {
            replica: self.replica.filter(|_| self.waiting_since.is_none())?,
            key,
            until: self.expected_by,
        })
    }
}

impl Turn {
    /// The part of a replica's working set that is this turn's own conversation.
    pub(super) fn own_idle_tokens(&self, replica: &Replica) -> u64 {
        let working_set_entry =
            self.working_set_entry.filter(|working_set_entry| working_set_entry.replica == replica.name_hash);
        working_set_entry.map_or(0, |working_set_entry| {
            replica.working_set.tokens_of(working_set_entry.key, working_set_entry.until)
        })
    }

    pub(super) fn is_tracked(&self) -> bool {
        self.key.is_some()
    }
}

impl Fleet {
    /// Finds the conversation that a request continues, and removes it from the table until the request ends.
    pub(super) fn begin_turn(&mut self, model: ModelId, demand: &Demand, now: Time) -> Turn {
        let key = demand.prefix.hashes().iter().rev().nth(UNSTABLE_BLOCKS).copied();
        let mut turn =
            Turn { key: key.filter(|_| demand.prompt_tokens >= MIN_TRACKED_TOKENS), since: now, ..Turn::default() };
        if !turn.is_tracked() {
            return turn;
        }
        let Some((key, mut earlier)) = self.models[model].conversations.find(demand) else { return turn };
        let pause = now.saturating_sub(earlier.left_at);
        let longest = self.longest_expected_pause(model, &earlier);
        self.publish(model, ConversationEvent::Returned { key, is_in_time: pause <= longest });
        match earlier.waiting_since {
            Some(since) if pause <= RETRY_WINDOW => turn.since = since.min(now),
            Some(_) => {}
            None => {
                // Capped, so that one very long pause does not distort the average.
                let pause = pause.min(longest);
                let usual = earlier.usual_pause.unwrap_or(longest / 2);
                earlier.usual_pause = Some(usual.min(longest).mul_f64(PAUSE_DECAY) + pause.mul_f64(1.0 - PAUSE_DECAY));
            }
        }
        turn.working_set_entry = earlier.working_set_entry(key);
        turn.earlier = Some(earlier);
        turn
    }

    /// Records that a turn has been dispatched. A new prompt is counted only now, because a flood of queued prompts
    /// would otherwise make conversations seem a small part of the load.
    pub(super) fn dispatch_turn(&mut self, model: ModelId, demand: &mut Demand) {
        self.release_working_set_entry(model, &mut demand.turn);
        if demand.turn.is_tracked() && demand.turn.earlier.is_none_or(|earlier| earlier.replica.is_none()) {
            self.publish(model, ConversationEvent::Began { tokens: demand.prompt_tokens });
        }
    }

    /// Removes the turn's conversation from its replica's working set.
    pub(super) fn release_working_set_entry(&mut self, model: ModelId, turn: &mut Turn) {
        if let Some(working_set_entry) = turn.working_set_entry.take() {
            self.publish(model, ConversationEvent::Vacated(working_set_entry));
        }
    }

    /// Records a turn that no replica has processed, so that a retry inherits its waiting time.
    pub(super) fn postpone_turn(&mut self, model: ModelId, demand: &Demand, now: Time) {
        let Some(key) = demand.turn.key else { return };
        let conversation = Conversation {
            session: demand.conversation_id,
            left_at: now,
            expected_by: Time::ZERO,
            waiting_since: Some(demand.turn.since),
            ..demand.turn.earlier.unwrap_or_default()
        };
        self.publish(model, ConversationEvent::Left { key, conversation });
    }

    /// Records that a turn has ended. The replica now caches `tokens` of the conversation, of which `cached_tokens`
    /// were cached before the turn.
    pub(super) fn end_turn(&mut self, id: ReplicaId, demand: &Demand, tokens: u64, cached_tokens: u64, now: Time) {
        let (Some(key), Some(&model)) = (demand.turn.key, self.owners.get(id)) else { return };
        let replica = Some(self.replicas[id].name_hash);
        let here_before = demand.turn.earlier.filter(|earlier| earlier.replica == replica);
        let mut conversation = Conversation {
            session: demand.conversation_id,
            replica,
            tokens,
            shared_tokens: here_before.map_or(cached_tokens, |earlier| earlier.shared_tokens.min(cached_tokens)),
            band: demand.caller.band,
            usual_pause: demand.turn.earlier.and_then(|earlier| earlier.usual_pause),
            left_at: now,
            expected_by: now,
            waiting_since: None,
        };
        let longest = self.longest_expected_pause(model, &conversation);
        let expected = conversation.usual_pause.map_or(longest, |usual| usual.saturating_mul(PAUSES_EXPECTED));
        conversation.expected_by = now + expected.clamp(longest / 4, longest);
        self.publish(model, ConversationEvent::Left { key, conversation });
    }

    /// The longest pause for which a conversation is kept cached. Keeping it for much longer than it takes to refill
    /// the whole cache would cost more than it saves.
    fn longest_expected_pause(&self, model: ModelId, conversation: &Conversation) -> Duration {
        let replica = conversation.replica.and_then(|hash| self.by_name_hash.get(&hash));
        let refill = replica.and_then(|id| self.time_to_refill(model, &self.replicas[*id], conversation.tokens));
        refill.unwrap_or_default().mul_f64(LONGEST_PAUSE_IN_REFILLS)
    }

    /// How long the replica takes to fill its KV cache with prompts of this size.
    fn time_to_refill(&self, model: ModelId, replica: &Replica, prompt_tokens: u64) -> Option<Duration> {
        let rates = &self.models[model].rates;
        let prompts = replica.retained_tokens()? as f64 / prompt_tokens.max(1) as f64;
        let cost = prompts * rates.prefill_cost(Prefill::of(prompt_tokens, Cached::default()));
        let time = replica.time_to_prefill(cost, Some(rates.likely_prefill_seconds()))?;
        Some(time.min(Duration::from_secs(3600)))
    }

    pub(super) fn note_long_prefill(&mut self, id: ReplicaId, cost: u64, now: Time) {
        let model = self.owners[id];
        let replica = &self.replicas[id];
        let takes = replica.time_to_prefill(cost as f64, Some(self.models[model].rates.likely_prefill_seconds()));
        if let Some((takes, horizon)) = takes.zip(self.time_to_refill(model, replica, USUAL_CONTEXT_TOKENS)) {
            self.replicas[id].working_set.note_long_prefill(takes, horizon, now);
        }
    }

    /// Undoes [`Self::note_long_prefill`] for a prefill that the engine did not run.
    pub(super) fn retract_long_prefill(&mut self, id: ReplicaId, cost: u64) {
        let Some(&model) = self.owners.get(id) else { return };
        let replica = &mut self.replicas[id];
        if let Some(takes) =
            replica.time_to_prefill(cost as f64, Some(self.models[model].rates.likely_prefill_seconds()))
        {
            replica.working_set.retract_long_prefill(takes);
        }
    }

    fn publish(&mut self, model: ModelId, event: ConversationEvent) {
        if let Some((unsent, model)) = self.unsent.as_mut().zip(self.models.get(model)) {
            unsent.add_conversation(&model.name, event);
        }
        self.apply_conversation_event(model, event);
    }

    pub(super) fn apply_conversation_event(&mut self, model: ModelId, event: ConversationEvent) {
        let Some(conversations) = self.models.get_mut(model).map(|model| &mut model.conversations) else { return };
        match event {
            ConversationEvent::Began { tokens } => conversations.count_prompt(tokens, false),
            ConversationEvent::Returned { key, is_in_time } => {
                if let Some(returned) =
                    conversations.by_key.remove(&key).filter(|conversation| conversation.waiting_since.is_none())
                {
                    conversations.count_prompt(returned.tokens, is_in_time);
                }
            }
            ConversationEvent::Vacated(working_set_entry) => self.leave_working_set(working_set_entry),
            ConversationEvent::Left { key, conversation } => {
                let replaced = conversations.by_key.remove(&key);
                conversations.by_key.insert(key, conversation);
                if let Some(session) = conversation.session {
                    conversations.keys_by_session.insert(session, key);
                }
                if let Some(working_set_entry) = replaced.and_then(|replaced| replaced.working_set_entry(key)) {
                    self.leave_working_set(working_set_entry);
                }
                if let Some(working_set_entry) = conversation.working_set_entry(key) {
                    self.join_working_set(working_set_entry, &conversation);
                }
            }
        }
    }

    fn join_working_set(&mut self, working_set_entry: WorkingSetEntry, conversation: &Conversation) {
        let Some(&id) = self.by_name_hash.get(&working_set_entry.replica) else { return };
        let lowest_band = self.models[self.owners[id]].queues.len() - 1;
        let replica = &mut self.replicas[id];
        let capacity = replica.retained_tokens().unwrap_or(0);
        // Every entry has a minimum size, which bounds the number of entries.
        let tokens =
            conversation.tokens.saturating_sub(conversation.shared_tokens).min(capacity).max(MIN_TRACKED_TOKENS / 8);
        replica.working_set.add(
            working_set_entry.key,
            working_set_entry.until,
            IdleContext { tokens, band: conversation.band.min(lowest_band) },
            capacity,
        );
    }

    fn leave_working_set(&mut self, working_set_entry: WorkingSetEntry) {
        if let Some(&id) = self.by_name_hash.get(&working_set_entry.replica) {
            self.replicas[id].working_set.remove(working_set_entry.key, working_set_entry.until);
        }
    }
}
