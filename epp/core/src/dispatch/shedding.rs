//! What all queues share: bytes, and open requests. When those run out, the requests with the least claim go.

use super::{
    Dispatcher, Event, Holding, Ticket, Trace,
    holdings::{Claimant, Resource, UPLOAD_SHARE_DIVISOR},
};
use crate::{Error, Time, request::Caller};

/// This part of `limits.maxConcurrentRequests` is added for small tenants, when nothing of the others' can be displaced.
const OVERFLOW_DIVISOR: usize = 4;

impl<W> Dispatcher<W> {
    /// Counts a request as open and uploading, until [`Self::close`]. `waker` is woken if its upload is displaced.
    pub fn open(&mut self, caller: &Caller, waker: W, now: Time) -> Result<Holding, Error> {
        let limit = self.settings.limits.max_concurrent_requests as usize;
        if self.holdings.len() >= limit {
            let claimant = Claimant { tenant: &caller.tenant, band: caller.band, holding: None, more: 1 };
            let is_small = (self.holdings.totals(&caller.tenant).requests + 1) * 2 <= self.holdings.most_requests();
            let may_overflow = is_small && self.holdings.len() < limit + limit.div_ceil(OVERFLOW_DIVISOR);
            if !self.displace(Resource::Requests, limit, claimant, 0, now) && !may_overflow {
                return Err(Error::Overloaded);
            }
        }
        Ok(self.holdings.open(&caller.tenant, caller.band, waker, now))
    }

    /// Counts `bytes` more of its body.
    pub fn hold_bytes(&mut self, id: Holding, bytes: usize, is_last: bool, now: Time) -> Result<(), Error> {
        let (tenant, band, so_far) = self.holdings.describe(id).ok_or(Error::Displaced)?;
        let limits = &self.settings.limits;
        // Envoy refuses everyone when its heap is full.
        let tenants_part = (limits.max_envoy_bytes.0 / 2).max(limits.max_request_bytes.0);
        if self.settings.auth.enabled && self.holdings.totals(&tenant).bytes_in_envoy() + bytes > tenants_part {
            return Err(Error::Overloaded);
        }
        let limit = limits.max_queued_bytes.0;
        let claimant = Claimant { tenant: &tenant, band, holding: Some(id), more: bytes };
        while self.held_bytes + bytes > limit {
            if !self.displace(Resource::Bytes, limit, claimant, so_far, now) {
                return Err(Error::Overloaded);
            }
        }
        self.held_bytes += bytes;
        self.holdings.receive(id, bytes, is_last, now);
        Ok(())
    }

    /// Returns the bytes that it holds, for [`Self::submit`]. If that fails, they must be released.
    pub fn take_bytes(&mut self, id: Holding) -> usize {
        self.holdings.take_bytes(id)
    }

    pub fn release_bytes(&mut self, bytes: usize) {
        self.held_bytes -= bytes;
    }

    pub fn close(&mut self, id: Holding) {
        self.held_bytes -= self.holdings.close(id).held_bytes;
    }

    /// Puts out one request that has less claim. Returns whether there was one.
    fn displace(&mut self, resource: Resource, limit: usize, claimant: Claimant<'_>, so_far: usize, now: Time) -> bool {
        let Claimant { tenant, band, .. } = claimant;
        // No limit of a key counts an upload, and no band earns room for one, so uploads go first.
        if let Some(id) = self.holdings.upload_to_displace(resource, limit, claimant, now) {
            let closed = self.holdings.close(id);
            self.held_bytes -= closed.held_bytes;
            let refusal = |waker| Event::Decided(waker, Err(Error::Displaced), Trace::default());
            self.events.extend(closed.waker.map(refusal));
            return true;
        }
        let in_other_uploads = self.holdings.totals(tenant).in_uploads(resource).saturating_sub(so_far);
        if in_other_uploads > limit / UPLOAD_SHARE_DIVISOR {
            return false;
        }
        let queued = self.lowest_below(band).or_else(|| self.greediest_beside(resource, claimant, so_far));
        queued.inspect(|ticket| self.refuse(*ticket, Error::Displaced, now)).is_some()
    }

    /// A newest request in the lowest band, since it has invested the least waiting.
    fn lowest_below(&self, band: usize) -> Option<Ticket> {
        (band + 1..self.settings.admission.bands.len()).rev().find_map(|lower| {
            let longest =
                self.fleet.models.values().map(|model| &model.queues[lower]).max_by_key(|queue| queue.len())?;
            longest.greediest_by_bytes(None)
        })
    }

    /// A request in the claimant's own band, of a tenant that holds more.
    fn greediest_beside(&self, resource: Resource, claimant: Claimant<'_>, so_far: usize) -> Option<Ticket> {
        let Claimant { tenant, band, more, .. } = claimant;
        let mut queues = self.fleet.models.values().filter_map(|model| model.queues.get(band));
        if resource == Resource::Bytes {
            let rival = (tenant, self.settings.admission.weight_of(tenant), so_far + more);
            return queues.find_map(|queue| queue.greediest_by_bytes(Some(rival)));
        }
        let own = self.holdings.totals(tenant).requests + more;
        let holds_more = |ticket: &Ticket| {
            let other = self.waiting(*ticket).map(|waiting| &waiting.demand.caller.tenant);
            other.is_some_and(|other| self.holdings.totals(other).requests > own)
        };
        queues.filter_map(|queue| queue.greediest_by_count()).find(holds_more)
    }
}
