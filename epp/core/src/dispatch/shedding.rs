//! Load shedding for the limits that all queues share: bytes and open requests.

use super::{
    DispatchTrace, Dispatcher, Event, OpenRequestId, Ticket,
    open_requests::{Requester, Resource, UPLOAD_SHARE_DIVISOR},
};
use crate::{Error, Time, request::Caller};

/// When no request can be displaced, a tenant with at most half the open requests of the largest tenant may exceed
/// `limits.maxConcurrentRequests`, by the limit divided by this number.
const OVERFLOW_DIVISOR: usize = 4;

impl<W> Dispatcher<W> {
    /// Counts a request as open and uploading, until [`Self::close`]. `waker` is woken if its upload is displaced.
    pub fn open(&mut self, caller: &Caller, waker: W, now: Time) -> Result<OpenRequestId, Error> {
        let limit = self.settings.limits.max_concurrent_requests as usize;
        if self.open_requests.len() >= limit {
            let requester = Requester { tenant: &caller.tenant, band: caller.band, open_request: None, more: 1 };
            let is_small =
                (self.open_requests.totals(&caller.tenant).requests + 1) * 2 <= self.open_requests.most_requests();
            let may_overflow = is_small && self.open_requests.len() < limit + limit.div_ceil(OVERFLOW_DIVISOR);
            if !self.displace(Resource::Requests, limit, requester, 0, now) && !may_overflow {
                return Err(Error::Overloaded);
            }
        }
        Ok(self.open_requests.open(&caller.tenant, caller.band, waker, now))
    }

    /// Counts `bytes` more of the request's body, and displaces other requests if the limit requires it.
    pub fn hold_bytes(&mut self, id: OpenRequestId, bytes: usize, is_last: bool, now: Time) -> Result<(), Error> {
        let (tenant, band, so_far) = self.open_requests.describe(id).ok_or(Error::Displaced)?;
        let limits = &self.settings.limits;
        // One tenant's bytes in Envoy are limited, because Envoy refuses all requests when its heap is full.
        let tenants_part = (limits.max_envoy_bytes.0 / 2).max(limits.max_request_bytes.0);
        if self.settings.auth.enabled && self.open_requests.totals(&tenant).bytes_in_envoy() + bytes > tenants_part {
            return Err(Error::Overloaded);
        }
        let limit = limits.max_queued_bytes.0;
        let requester = Requester { tenant: &tenant, band, open_request: Some(id), more: bytes };
        while self.held_bytes + bytes > limit {
            if !self.displace(Resource::Bytes, limit, requester, so_far, now) {
                return Err(Error::Overloaded);
            }
        }
        self.held_bytes += bytes;
        self.open_requests.receive(id, bytes, is_last, now);
        Ok(())
    }

    /// Takes the request's held bytes, to pass to [`Self::submit`]. If that call fails, the caller must release them.
    pub fn take_bytes(&mut self, id: OpenRequestId) -> usize {
        self.open_requests.take_bytes(id)
    }

    pub fn release_bytes(&mut self, bytes: usize) {
        self.held_bytes -= bytes;
    }

    pub fn close(&mut self, id: OpenRequestId) {
        self.held_bytes -= self.open_requests.close(id).held_bytes;
    }

    /// Displaces one request that ranks below the requester. Returns whether there was one.
    fn displace(
        &mut self,
        resource: Resource,
        limit: usize,
        requester: Requester<'_>,
        so_far: usize,
        now: Time,
    ) -> bool {
        let Requester { tenant, band, .. } = requester;
        // Uploads are displaced first, because they count against no key's limits and their band gives them no
        // priority.
        if let Some(id) = self.open_requests.upload_to_displace(resource, limit, requester, now) {
            let closed = self.open_requests.close(id);
            self.held_bytes -= closed.held_bytes;
            if let Some(waker) = closed.waker {
                self.events.push(Event::Decided(waker, Err(Error::Displaced), DispatchTrace::default()));
            }
            return true;
        }
        let in_other_uploads = self.open_requests.totals(tenant).in_uploads(resource).saturating_sub(so_far);
        if in_other_uploads > limit / UPLOAD_SHARE_DIVISOR {
            return false;
        }
        let queued = self.lowest_below(band).or_else(|| self.greediest_in_band(resource, requester, so_far));
        let Some(ticket) = queued else { return false };
        self.refuse(ticket, Error::Displaced, now);
        true
    }

    /// Picks a request to displace from the lowest non-empty band below `band`. A tenant's newest request is chosen,
    /// because it has waited least.
    fn lowest_below(&self, band: usize) -> Option<Ticket> {
        (band + 1..self.settings.admission.bands.len()).rev().find_map(|lower| {
            let longest =
                self.fleet.models.values().map(|model| &model.queues[lower]).max_by_key(|queue| queue.len())?;
            longest.greediest_by_bytes(None)
        })
    }

    /// Picks a request to displace from the requester's own band, of a tenant that holds more than the requester.
    fn greediest_in_band(&self, resource: Resource, requester: Requester<'_>, so_far: usize) -> Option<Ticket> {
        let Requester { tenant, band, more, .. } = requester;
        let mut queues = self.fleet.models.values().filter_map(|model| model.queues.get(band));
        if resource == Resource::Bytes {
            let claim = (tenant, self.settings.admission.weight_of(tenant), so_far + more);
            return queues.find_map(|queue| queue.greediest_by_bytes(Some(claim)));
        }
        let tenant_requests = self.open_requests.totals(tenant).requests + more;
        let holds_more = |ticket: &Ticket| {
            let other = self.waiting(*ticket).map(|waiting| &waiting.demand.caller.tenant);
            other.is_some_and(|other| self.open_requests.totals(other).requests > tenant_requests)
        };
        queues.filter_map(|queue| queue.greediest_by_count()).find(holds_more)
    }
}
