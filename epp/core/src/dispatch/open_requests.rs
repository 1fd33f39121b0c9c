//! Counts each tenant's open requests at this picker, and the bytes of their bodies.

use std::{collections::HashMap, sync::Arc, time::Duration};

use slotmap::SlotMap;

use super::OpenRequestId;
use crate::Time;

/// An upload that has sent nothing for this long may be displaced even by a request of its own tenant.
const PAUSED_AFTER: Duration = Duration::from_secs(2);
/// A tenant is hoarding a resource if its uploads hold more than the limit divided by this number.
pub(super) const UPLOAD_SHARE_DIVISOR: usize = 4;
/// The bytes that Envoy may buffer for a client that does not read its response.
const UNREAD_RESPONSE_BYTES: usize = 2 << 20;

/// A request that needs more of a resource than is left.
#[derive(Clone, Copy)]
pub(super) struct Requester<'a> {
    pub(super) tenant: &'a str,
    pub(super) band: usize,
    pub(super) open_request: Option<OpenRequestId>,
    pub(super) more: usize,
}

/// What a picker can run out of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Resource {
    Requests,
    Bytes,
}

/// All the requests that are open at this picker, with totals for each tenant.
#[derive(Debug)]
pub(super) struct OpenRequests<W> {
    requests: SlotMap<OpenRequestId, OpenRequest<W>>,
    /// The totals of each tenant that has an open request.
    tenants: HashMap<Arc<str>, Totals>,
}

#[derive(Debug)]
struct OpenRequest<W> {
    tenant: Arc<str>,
    band: usize,
    body_bytes: usize,
    /// Whether this entry counts the body against `limits.maxQueuedBytes`. It does until the queue takes the bytes
    /// over.
    holds_bytes: bool,
    /// Set until the whole body has arrived.
    upload: Option<Upload<W>>,
    /// The engine has finished, and the response is waiting for the client to read it.
    is_unread: bool,
}

#[derive(Debug)]
struct Upload<W> {
    waker: W,
    last_activity_at: Time,
}

/// What one tenant's open requests hold.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) requests: usize,
    body_bytes: usize,
    uploads: usize,
    upload_bytes: usize,
    unread_responses: usize,
}

impl Totals {
    /// The estimated bytes that Envoy holds for the tenant. Envoy keeps a request body until its response ends, and a
    /// response until the client has read it.
    pub(super) fn bytes_in_envoy(self) -> usize {
        self.body_bytes + self.unread_responses * UNREAD_RESPONSE_BYTES
    }

    fn in_all(self, resource: Resource) -> usize {
        match resource {
            Resource::Requests => self.requests,
            Resource::Bytes => self.body_bytes,
        }
    }

    pub(super) fn in_uploads(self, resource: Resource) -> usize {
        match resource {
            Resource::Requests => self.uploads,
            Resource::Bytes => self.upload_bytes,
        }
    }
}

/// What is left of a request that has been closed.
pub(super) struct Closed<W> {
    pub(super) held_bytes: usize,
    /// Set if the request was still uploading.
    pub(super) waker: Option<W>,
}

impl<W> OpenRequests<W> {
    pub(super) fn new() -> Self {
        Self { requests: SlotMap::with_key(), tenants: HashMap::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    pub(super) fn totals(&self, tenant: &str) -> Totals {
        self.tenants.get(tenant).copied().unwrap_or_default()
    }

    pub(super) fn most_requests(&self) -> usize {
        self.tenants.values().map(|totals| totals.requests).max().unwrap_or(0)
    }

    /// Returns the request's tenant, its band and the bytes received so far.
    pub(super) fn describe(&self, id: OpenRequestId) -> Option<(Arc<str>, usize, usize)> {
        self.requests.get(id).map(|request| (request.tenant.clone(), request.band, request.body_bytes))
    }

    pub(super) fn open(&mut self, tenant: &Arc<str>, band: usize, waker: W, now: Time) -> OpenRequestId {
        let totals = self.tenants.entry(tenant.clone()).or_default();
        totals.requests += 1;
        totals.uploads += 1;
        let upload = Some(Upload { waker, last_activity_at: now });
        self.requests.insert(OpenRequest {
            tenant: tenant.clone(),
            band,
            body_bytes: 0,
            holds_bytes: true,
            upload,
            is_unread: false,
        })
    }

    pub(super) fn receive(&mut self, id: OpenRequestId, bytes: usize, is_last: bool, now: Time) {
        let Some(request) = self.requests.get_mut(id) else { return };
        let (Some(totals), Some(upload)) = (self.tenants.get_mut(&request.tenant), &mut request.upload) else { return };
        upload.last_activity_at = now;
        request.body_bytes += bytes;
        totals.body_bytes += bytes;
        totals.upload_bytes += bytes;
        if is_last {
            request.upload = None;
            totals.uploads -= 1;
            totals.upload_bytes -= request.body_bytes;
        }
    }

    pub(super) fn mark_unread(&mut self, id: OpenRequestId) {
        if let Some(request) = self.requests.get_mut(id).filter(|request| !request.is_unread)
            && let Some(totals) = self.tenants.get_mut(&request.tenant)
        {
            request.is_unread = true;
            totals.unread_responses += 1;
        }
    }

    /// Returns the bytes that the request held, which the caller must now release.
    pub(super) fn take_bytes(&mut self, id: OpenRequestId) -> usize {
        let Some(request) = self.requests.get_mut(id) else { return 0 };
        if std::mem::take(&mut request.holds_bytes) { request.body_bytes } else { 0 }
    }

    pub(super) fn close(&mut self, id: OpenRequestId) -> Closed<W> {
        let held_bytes = self.take_bytes(id);
        let Some(request) = self.requests.remove(id) else { return Closed { held_bytes, waker: None } };
        if let Some(totals) = self.tenants.get_mut(&request.tenant) {
            totals.requests -= 1;
            totals.body_bytes -= request.body_bytes;
            totals.unread_responses -= usize::from(request.is_unread);
            if request.upload.is_some() {
                totals.uploads -= 1;
                totals.upload_bytes -= request.body_bytes;
            }
            if totals.requests == 0 {
                self.tenants.remove(&request.tenant);
            }
        }
        Closed { held_bytes, waker: request.upload.map(|upload| upload.waker) }
    }

    /// Chooses the upload to displace for `requester`, which needs more of a resource whose total is `limit`.
    ///
    /// The first choice is the longest idle upload of the tenant whose uploads hold the most, if they hold more than
    /// the requester's would. The second is an upload that has been idle for [`PAUSED_AFTER`]. A tenant is exempt if it
    /// holds less than the requester's tenant and is not hoarding (see [`UPLOAD_SHARE_DIVISOR`]).
    pub(super) fn upload_to_displace(
        &self,
        resource: Resource,
        limit: usize,
        requester: Requester<'_>,
        now: Time,
    ) -> Option<OpenRequestId> {
        let requester_totals = self.totals(requester.tenant);
        let gives_way = |other: Totals| {
            other.in_all(resource) >= requester_totals.in_all(resource)
                || other.in_uploads(resource) > limit / UPLOAD_SHARE_DIVISOR
        };
        let larger = self
            .tenants
            .iter()
            .filter(|(_, other)| {
                gives_way(**other)
                    && other.in_uploads(resource) > requester_totals.in_uploads(resource) + requester.more
            })
            .max_by_key(|(name, other)| (other.in_uploads(resource), *name));
        if let Some((larger, _)) = larger {
            return self.longest_idle_upload(resource, |tenant| tenant == &**larger, None).map(|(id, _)| id);
        }
        let (id, last_activity_at) =
            self.longest_idle_upload(resource, |tenant| gives_way(self.totals(tenant)), requester.open_request)?;
        (now >= last_activity_at + PAUSED_AFTER).then_some(id)
    }

    fn longest_idle_upload(
        &self,
        resource: Resource,
        is_tenant: impl Fn(&str) -> bool,
        spared: Option<OpenRequestId>,
    ) -> Option<(OpenRequestId, Time)> {
        let is_candidate = |(id, request): &(OpenRequestId, &OpenRequest<W>)| {
            let frees_some = resource == Resource::Requests || request.body_bytes > 0;
            request.upload.is_some() && frees_some && Some(*id) != spared && is_tenant(&request.tenant)
        };
        let candidates = self.requests.iter().filter(is_candidate);
        let uploads = candidates.filter_map(|(id, request)| Some((id, request.upload.as_ref()?.last_activity_at)));
        uploads.min_by_key(|(_, last_activity_at)| *last_activity_at)
    }
}
