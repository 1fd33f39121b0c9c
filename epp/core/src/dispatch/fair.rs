//! One band's queue. The tenant that has been served the fewest tokens for its weight goes next.
//!
//! Long prompts that must wait for their prefill move to a separate lane, which is ordered in the same way.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use slotmap::SlotMap;

use super::{TenantId, Ticket, peer_update::QueueHead};
use crate::Time;

/// The most idle tenants that are remembered because their `served` count is ahead of the virtual clock.
const MAX_DEBTORS: usize = 1024;
/// A clock or charge from a peer above this value is ignored, because later charges would be lost in rounding.
const MAX_COUNT: f64 = 1e15;
/// Of one tenant's requests, one at a peer goes first only if its wait exceeds the local wait times this factor, plus
/// [`OLDER_BY`]. The margin is needed because a slot that is left for a peer stays idle until the peer uses it.
const OLDER_BY_FACTOR: f64 = 1.25;
const OLDER_BY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    #[default]
    Main,
    Long,
}

/// The sort key of a request within its tenant's queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueueRank {
    pub(super) lane: Lane,
    /// When the request's turn first arrived, plus a penalty for the uncached part of its prompt.
    pub(super) due: Time,
    pub(super) arrival: u64,
}

/// A weighted fair queue of the requests for one model in one band.
#[derive(Debug, Default)]
pub(super) struct BandQueue {
    tenants: SlotMap<TenantId, Tenant>,
    by_name: HashMap<Arc<str>, TenantId>,
    /// The tenants with a request in the queue.
    backlogged: Vec<TenantId>,
    /// The virtual time of fair queueing: the `served` count of the last tenant to be dispatched, before that dispatch.
    clock: f64,
    len: usize,
    long_len: usize,
    sweep_at: usize,
    /// The request at the head of this band's main lane at each peer.
    pub(super) peer_heads: Vec<QueueHead>,
    /// The request at the head of this band's long lane at each peer.
    pub(super) peer_long_heads: Vec<QueueHead>,
}

#[derive(Debug, Default)]
struct Tenant {
    name: Arc<str>,
    weight: f64,
    /// The tokens served by all pickers that share state, divided by the tenant's weight.
    served: f64,
    /// The value of `served` at this picker's last two peer updates, the older first.
    served_earlier: [f64; 2],
    /// The tokens charged at this picker since its last peer update.
    unsent: f64,
    /// The queued requests, each with the size of its body.
    queue: BTreeMap<QueueRank, (Ticket, usize)>,
    queued_bytes: usize,
    /// Requests that are queued or in flight.
    open: u32,
}

impl Tenant {
    fn in_lane(&self, lane: Lane) -> impl Iterator<Item = Ticket> {
        let from_first = self.queue.range(QueueRank { lane, ..QueueRank::default() }..);
        from_first.take_while(move |(rank, _)| rank.lane == lane).map(|(_, (ticket, _))| *ticket)
    }

    fn level_with(&mut self, clock: f64) {
        self.served = self.served.max(clock);
        self.served_earlier = self.served_earlier.map(|earlier| earlier.max(clock));
    }
}

impl BandQueue {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn tickets(&self) -> impl Iterator<Item = Ticket> {
        self.backlogged.iter().flat_map(|id| self.tenants[*id].queue.values().map(|(ticket, _)| *ticket))
    }

    /// Queues a request. The tenant's id stays valid until a matching [`Self::close`].
    pub(super) fn push(
        &mut self,
        name: &Arc<str>,
        weight: f64,
        rank: QueueRank,
        ticket: Ticket,
        bytes: usize,
    ) -> TenantId {
        let id = self.by_name.get(name).copied().unwrap_or_else(|| self.register_tenant(name, weight));
        if self.tenants[id].queue.is_empty() {
            // The tenant starts level with the others, so time spent idle earns no credit.
            self.tenants[id].level_with(self.clock);
            self.backlogged.push(id);
        }
        let tenant = &mut self.tenants[id];
        tenant.queue.insert(rank, (ticket, bytes));
        self.long_len += usize::from(rank.lane == Lane::Long);
        tenant.queued_bytes += bytes;
        tenant.open += 1;
        self.len += 1;
        id
    }

    pub(super) fn long_prompts(&self) -> impl Iterator<Item = Ticket> {
        self.backlogged.iter().flat_map(|id| self.tenants[*id].in_lane(Lane::Long))
    }

    /// The earliest due time of any long prompt that is queued here or at another picker.
    pub(super) fn earliest_long_prompt(&self) -> Option<Time> {
        let first_of = |id: &TenantId| {
            Some(self.tenants[*id].queue.range(QueueRank { lane: Lane::Long, ..QueueRank::default() }..).next()?.0.due)
        };
        let local_heads = self.backlogged.iter().take_while(|_| self.long_len > 0).filter_map(first_of);
        local_heads.chain(self.peer_long_heads.iter().map(|peer_head| peer_head.due)).min()
    }

    pub(super) fn long_len(&self) -> usize {
        self.long_len
    }

    /// The next request in `lane` that is not in `skipped`. The least served tenant goes first, and a tie goes to the
    /// tenant that has been backlogged longest.
    pub(super) fn head(&self, lane: Lane, skipped: &[Ticket]) -> Option<Ticket> {
        if lane == Lane::Long && self.long_len == 0 {
            return None;
        }
        let first_of = |tenant: &Tenant| tenant.in_lane(lane).find(|ticket| !skipped.contains(ticket));
        let mut head: Option<(f64, Ticket)> = None;
        for tenant in self.backlogged.iter().map(|id| &self.tenants[*id]) {
            if head.is_none_or(|(least, _)| tenant.served < least) {
                head = first_of(tenant).map(|ticket| (tenant.served, ticket)).or(head);
            }
        }
        head.map(|(_, ticket)| ticket)
    }

    pub(super) fn change_lane(&mut self, id: TenantId, rank: &mut QueueRank, lane: Lane) {
        let Some(tenant) = self.tenants.get_mut(id) else { return };
        let Some(request) = tenant.queue.remove(rank) else { return };
        self.long_len = self.long_len + usize::from(lane == Lane::Long) - usize::from(rank.lane == Lane::Long);
        rank.lane = lane;
        tenant.queue.insert(*rank, request);
    }

    /// Whether a long prompt at a peer goes before the long prompt of tenant `id` whose due time is `due`.
    pub(super) fn peer_has_earlier_long_prompt(&self, id: TenantId, due: Time) -> bool {
        let Some(tenant) = self.tenants.get(id) else { return false };
        self.peer_long_heads.iter().any(|peer_head| {
            if peer_head.tenant == tenant.name {
                peer_head.due < due
            } else {
                peer_head.served < tenant.served.min(tenant.served_earlier[0])
            }
        })
    }

    /// The first request in fair-share order for which `eligible` returns true.
    pub(super) fn next_where(&self, eligible: impl Fn(Ticket) -> bool) -> Option<Ticket> {
        let mut tenants = Vec::from_iter(self.backlogged.iter().map(|id| &self.tenants[*id]));
        tenants.sort_by(|a, b| a.served.total_cmp(&b.served));
        tenants
            .into_iter()
            .flat_map(|tenant| tenant.queue.values())
            .map(|(ticket, _)| *ticket)
            .find(|ticket| eligible(*ticket))
    }

    pub(super) fn remove(&mut self, id: TenantId, rank: QueueRank) {
        let Some(tenant) = self.tenants.get_mut(id) else { return };
        let Some((_, bytes)) = tenant.queue.remove(&rank) else { return };
        self.long_len -= usize::from(rank.lane == Lane::Long);
        tenant.queued_bytes -= bytes;
        self.len -= 1;
        if tenant.queue.is_empty() {
            self.backlogged.retain(|other| *other != id);
        }
    }

    pub(super) fn dispatched(&mut self, id: TenantId, tokens: u64) {
        let least = |tenant: &Tenant| {
            self.peer_heads.iter().fold(tenant.served, |least, peer_head| least.min(peer_head.served))
        };
        if let Some(tenant) = self.tenants.get(id) {
            self.clock = least(tenant).max(self.clock);
        }
        self.charge(id, tokens as f64);
    }

    /// Negative `tokens` correct an estimate that was too high.
    pub(super) fn charge(&mut self, id: TenantId, tokens: f64) {
        if let Some(tenant) = self.tenants.get_mut(id) {
            tenant.served += tokens / tenant.weight;
            tenant.unsent += tokens;
        }
    }

    /// Returns the virtual clock, and the tokens charged to each tenant at this picker since the last call.
    pub(super) fn take_charges(&mut self) -> (f64, Vec<(Arc<str>, f64)>) {
        let charges = self.tenants.values_mut().filter_map(|tenant| {
            tenant.served_earlier = [tenant.served_earlier[1], tenant.served];
            if tenant.unsent == 0.0 {
                return None;
            }
            let tokens = std::mem::take(&mut tenant.unsent);
            Some((tenant.name.clone(), tokens))
        });
        (self.clock, charges.collect())
    }

    pub(super) fn charge_for_peer(&mut self, name: &Arc<str>, weight: f64, tokens: f64) {
        let id = self.by_name.get(name).copied().unwrap_or_else(|| self.register_tenant(name, weight));
        self.tenants[id].served += if tokens.abs() < MAX_COUNT { tokens / weight } else { 0.0 };
    }

    /// Advances the virtual clock to a peer's. A peer's clock gets ahead only while the peer does not know what is
    /// queued here, and the queued tenants earn no credit for that time.
    pub(super) fn catch_up(&mut self, clock: f64) {
        if clock > self.clock && clock < MAX_COUNT {
            self.clock = clock;
            for id in &self.backlogged {
                self.tenants[*id].level_with(clock);
            }
        }
    }

    pub(super) fn describe(&self, id: TenantId, waited: Duration, due: Time) -> Option<QueueHead> {
        self.tenants.get(id).map(|tenant| QueueHead { tenant: tenant.name.clone(), served: tenant.served, waited, due })
    }

    /// Whether a request at a peer goes before this tenant's request. The comparison uses a local `served` count that
    /// is older than the peer's reported count, so that two pickers never yield to each other.
    pub(super) fn is_outranked(&self, id: TenantId, waited: Duration) -> bool {
        let Some(tenant) = self.tenants.get(id) else { return false };
        self.peer_heads.iter().any(|peer_head| {
            if peer_head.tenant == tenant.name {
                peer_head.waited > waited.mul_f64(OLDER_BY_FACTOR) + OLDER_BY
            } else {
                peer_head.served < tenant.served.min(tenant.served_earlier[0])
            }
        })
    }

    pub(super) fn close(&mut self, id: TenantId) {
        if let Some(tenant) = self.tenants.get_mut(id) {
            tenant.open -= 1;
        }
    }

    /// The newest request of the tenant that has the most queued requests for its weight. Among equal tenants, the
    /// latest arrival is chosen.
    pub(super) fn greediest_by_count(&self) -> Option<Ticket> {
        self.greediest(|tenant| tenant.queue.len()).map(|(_, ticket)| ticket)
    }

    /// Like [`Self::greediest_by_count`], but by bytes. `requester` is a tenant's name, its weight and the bytes that it
    /// wants to add. Returns `None` if the requester would then hold at least as large a share.
    pub(super) fn greediest_by_bytes(&self, requester: Option<(&str, f64, usize)>) -> Option<Ticket> {
        let (share, ticket) = self.greediest(|tenant| tenant.queued_bytes)?;
        let requester_share = requester.map_or(f64::MIN, |(name, weight, more)| {
            let queued_bytes = self.by_name.get(name).map_or(0, |id| self.tenants[*id].queued_bytes);
            (queued_bytes + more) as f64 / weight
        });
        (share > requester_share).then_some(ticket)
    }

    fn greediest(&self, amount: impl Fn(&Tenant) -> usize) -> Option<(f64, Ticket)> {
        let tenants = || self.backlogged.iter().map(|id| &self.tenants[*id]);
        let share_of = |tenant: &Tenant| amount(tenant) as f64 / tenant.weight;
        let most = tenants().map(share_of).reduce(f64::max)?;
        let requests = tenants().filter(|tenant| share_of(tenant) == most).flat_map(|tenant| &tenant.queue);
        requests.max_by_key(|(rank, _)| rank.arrival).map(|(_, (ticket, _))| (most, *ticket))
    }

    /// Adds a tenant. Tenant names come from clients, so idle tenants are swept out whenever the table has doubled.
    fn register_tenant(&mut self, name: &Arc<str>, weight: f64) -> TenantId {
        if self.tenants.len() >= self.sweep_at {
            let clock = self.clock;
            let mut debtors = 0..MAX_DEBTORS;
            self.tenants.retain(|_, tenant| tenant.open > 0 || (tenant.served > clock && debtors.next().is_some()));
            self.by_name.retain(|_, id| self.tenants.contains_key(*id));
            self.sweep_at = (self.tenants.len() * 2).max(64);
        }
        let id = self.tenants.insert(Tenant { name: name.clone(), weight, served: self.clock, ..Tenant::default() });
        self.by_name.insert(name.clone(), id);
        id
    }

    #[cfg(test)]
    pub(super) fn tenants_known_and_open(&self) -> (usize, u32) {
        (self.by_name.len(), self.tenants.values().map(|tenant| tenant.open).sum())
    }
}
