//! Shares state between pickers. Each counts its peers' load as its own, indexes the prompts that they have placed, and
//! yields to their requests that come first by fair share.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    Dispatcher, ModelId,
    conversations::ConversationEvent,
    fair::Lane,
    peer_update::{PeerUpdate, Placement, QueueHead, QueueUpdate},
    waiting::FlowKey,
};
use crate::{Time, prefix::Prefix, replica::InFlightLoad};

const MAX_PEERS: usize = 256;
/// Placements beyond this many blocks are left out of an update.
const MAX_UNSENT_BLOCKS: usize = 16_384;
const MAX_UNSENT_EVENTS: usize = 1024;
/// A picker sends an update at least once in this many periods of `sharing.interval`.
const HEARTBEAT_INTERVALS: u32 = 10;
/// A peer is forgotten after this many intervals without an update.
const PEER_TIMEOUT_INTERVALS: u32 = 50;

/// The state of the exchange of updates with other pickers.
#[derive(Debug, Default)]
pub(super) struct Peers {
    /// Each peer's latest update, without the parts that have been applied, and when it arrived.
    latest_updates: BTreeMap<u64, (PeerUpdate, Time)>,
    last_sent: (Vec<(u64, InFlightLoad)>, Time),
    had_queues: bool,
    last_sync: Time,
}

/// The changes that have not yet been sent to peers.
#[derive(Debug, Default)]
pub(super) struct PendingUpdate {
    placements: Vec<Placement>,
    blocks: usize,
    conversations: Vec<(Arc<str>, ConversationEvent)>,
    long_prefills: Vec<(u64, u64)>,
}

impl PendingUpdate {
    pub(super) fn add_conversation(&mut self, model: &Arc<str>, event: ConversationEvent) {
        if self.conversations.len() < MAX_UNSENT_EVENTS {
            self.conversations.push((model.clone(), event));
        }
    }

    pub(super) fn add_long_prefill(&mut self, replica: u64, cost: u64) {
        if self.long_prefills.len() < MAX_UNSENT_EVENTS {
            self.long_prefills.push((replica, cost));
        }
    }

    pub(super) fn add(&mut self, replica: u64, prefix: &Prefix, kept: Option<usize>) {
        let blocks = prefix.hashes().len();
        if blocks > 0 && self.blocks + blocks <= MAX_UNSENT_BLOCKS {
            self.blocks += blocks;
            self.placements.push(Placement { replica, prefix: prefix.clone(), kept });
        }
    }
}

impl<W> Dispatcher<W> {
    /// Applies the updates that have arrived. Call this once in each `sharing.interval`, and then call
    /// [`Self::peer_update`].
    pub fn apply_peer_updates(&mut self, updates: impl IntoIterator<Item = (u64, PeerUpdate)>, now: Time) {
        for (sender, mut update) in updates {
            self.apply_update_events(&mut update, now);
            if self.peers.latest_updates.len() < MAX_PEERS || self.peers.latest_updates.contains_key(&sender) {
                self.peers.latest_updates.insert(sender, (update, now));
            }
        }
        self.peers.last_sync = now;
        let timeout = self.settings.sharing.interval * PEER_TIMEOUT_INTERVALS;
        self.peers.latest_updates.retain(|_, (_, at)| now < *at + timeout);
        self.apply_peer_state(now);
    }

    /// Forgets all peers. Call this when updates can no longer arrive.
    pub fn forget_peers(&mut self, now: Time) {
        self.peers.latest_updates.clear();
        self.apply_peer_state(now);
    }

    /// The number of peers from which an update has arrived recently.
    pub fn peers(&self) -> usize {
        self.peers.latest_updates.len()
    }

    /// Builds the next update for peers. Returns `None` if nothing has changed and the last update is recent.
    pub fn peer_update(&mut self, now: Time) -> Option<PeerUpdate> {
        let busy = self.fleet.replicas.values().filter(|replica| replica.load.requests > 0);
        let loads: Vec<_> = busy.map(|replica| (replica.name_hash, replica.load)).collect();
        let PendingUpdate { placements, conversations, long_prefills, .. } =
            self.fleet.unsent.as_mut().map(std::mem::take).unwrap_or_default();
        let mut queues = Vec::new();
        for id in self.fleet.models.keys().collect::<Vec<_>>() {
            for band in 0..self.settings.admission.bands.len() {
                let [head, long_head] = [Lane::Main, Lane::Long].map(|lane| self.head_of(id, band, lane, now));
                let model = &mut self.fleet.models[id];
                let (clock, charges) = model.queues[band].take_charges();
                if head.is_some() || long_head.is_some() || !charges.is_empty() {
                    let model = model.name.clone();
                    let band = self.settings.admission.bands[band].name.clone();
                    queues.push(QueueUpdate { model, band, clock, charges, head, long_head });
                }
            }
        }
        let had_queues = std::mem::replace(&mut self.peers.had_queues, !queues.is_empty());
        let (sent_loads, sent_at) = &self.peers.last_sent;
        let has_changes = had_queues
            || !queues.is_empty()
            || !placements.is_empty()
            || !conversations.is_empty()
            || loads != *sent_loads;
        if !has_changes && now < *sent_at + self.settings.sharing.interval * HEARTBEAT_INTERVALS {
            return None;
        }
        self.peers.last_sent = (loads.clone(), now);
        Some(PeerUpdate { epoch: None, loads, placements, queues, conversations, long_prefills })
    }

    /// Whether a request at another picker should be dispatched before this one.
    pub(super) fn is_outranked(&self, flow: FlowKey, now: Time) -> bool {
        let Some(model) = self.fleet.models.get(flow.model).filter(|_| self.fleet.has_all_peers) else { return false };
        model.queues[..flow.band].iter().any(|higher| !higher.peer_heads.is_empty())
            || model.queues[flow.band].is_outranked(flow.tenant, now.saturating_sub(flow.since))
    }

    /// If a new request should wait for the next peer sync, returns the deadline of that wait.
    pub(super) fn awaits_peer_sync(&self, flow: FlowKey, now: Time) -> Option<Time> {
        let model = self.fleet.models.get(flow.model).filter(|_| self.fleet.has_all_peers)?;
        let interval = self.settings.sharing.interval;
        let is_new = flow.since > self.peers.last_sync && now < flow.since + interval;
        (is_new && model.contention.is_worth_a_wait(model.rates.prefill_seconds(), interval))
            .then(|| flow.since + interval)
    }

    fn head_of(&self, model: ModelId, band: usize, lane: Lane, now: Time) -> Option<QueueHead> {
        let queue = &self.fleet.models[model].queues[band];
        let head = self.waiting(queue.head(lane, &[])?)?;
        queue.describe(head.flow.tenant, now.saturating_sub(head.flow.since), head.rank.due)
    }

    /// Applies and removes the parts of an update that must count only once.
    fn apply_update_events(&mut self, update: &mut PeerUpdate, now: Time) {
        for Placement { replica, prefix, kept } in std::mem::take(&mut update.placements) {
            let Some(&id) = self.fleet.by_name_hash.get(&replica) else { continue };
            match kept {
                None => self.fleet.remember_prompt(id, &prefix, &self.settings),
                Some(kept) => self.fleet.replicas[id].retract(&prefix, kept),
            }
        }
        for (model, event) in std::mem::take(&mut update.conversations) {
            if let Ok((model, _)) = self.fleet.find(&model) {
                self.fleet.apply_conversation_event(model, event);
            }
        }
        for (replica, cost) in std::mem::take(&mut update.long_prefills) {
            if let Some(&id) = self.fleet.by_name_hash.get(&replica) {
                self.fleet.note_long_prefill(id, cost, now);
            }
        }
        for queue_update in &mut update.queues {
            let Some((model, band)) = self.queue_in(queue_update) else { continue };
            let queue = &mut self.fleet.models[model].queues[band];
            queue.catch_up(queue_update.clock);
            for (tenant, tokens) in std::mem::take(&mut queue_update.charges) {
                queue.charge_for_peer(&tenant, self.settings.admission.weight_of(&tenant), tokens);
            }
        }
    }

    fn queue_in(&self, queue_update: &QueueUpdate) -> Option<(ModelId, usize)> {
        let (model, _) = self.fleet.find(&queue_update.model).ok()?;
        let band = self.settings.admission.band_named(&queue_update.band)?;
        Some((model, band))
    }

    /// Applies the peers' loads and queue heads. While any picker that the controller counts is missing, all pickers
    /// rely on the engines' metrics, as they do without Redis.
    fn apply_peer_state(&mut self, now: Time) {
        let picker_count = self.peers.latest_updates.len() as u32 + 1;
        let has_all_peers = picker_count > 1 && picker_count >= self.fleet.pickers;
        let had_all_peers = std::mem::replace(&mut self.fleet.has_all_peers, has_all_peers);
        if !had_all_peers && !has_all_peers {
            return;
        }
        let mut loads = FxHashMap::<u64, InFlightLoad>::default();
        let mut peer_heads = Vec::new();
        for (update, _) in self.peers.latest_updates.values().filter(|_| has_all_peers) {
            for (replica, load) in &update.loads {
                let sum = loads.entry(*replica).or_default();
                *sum = sum.plus(*load);
            }
            peer_heads.extend(update.queues.iter().filter_map(|queue_update| {
                Some((self.queue_in(queue_update)?, queue_update.head.clone(), queue_update.long_head.clone()))
            }));
        }
        for model in self.fleet.models.values_mut() {
            for queue in &mut model.queues {
                queue.peer_heads.clear();
                queue.peer_long_heads.clear();
            }
            let mut added: u64 = 0;
            for id in model.replicas.iter().chain(&model.providers) {
                let replica = &mut self.fleet.replicas[*id];
                let load = loads.get(&replica.name_hash).copied().unwrap_or_default();
                let reported = has_all_peers.then_some((picker_count, load));
                added = added.saturating_add(replica.set_peer_load(reported, model.rates.prefill_seconds(), now));
            }
            model.contention.record_peer_prefill(added);
        }
        for ((model, band), head, long_head) in peer_heads {
            let queue = &mut self.fleet.models[model].queues[band];
            queue.peer_heads.extend(head);
            queue.peer_long_heads.extend(long_head);
        }
        let waiting = self.fleet.models.iter().filter(|(_, model)| model.queued().next().is_some());
        for model in waiting.map(|(id, _)| id).collect::<Vec<_>>() {
            self.dispatch_queued(model, now);
        }
    }
}
