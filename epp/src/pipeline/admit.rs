//! Admits a request, and gets it a replica that is ready for it. The dispatcher admits and picks in one step.

use std::{pin::pin, sync::Arc, time::Duration};

use llmgw_epp_core::{
    Error, Time,
    dispatch::{Grant, Outcome, Ticket},
    request::{Caller, Head, Request},
    response::{EngineWork, ExpectedResponse},
};
use tokio::sync::oneshot;
use tracing::warn;

use super::{Context, EarlyExit, Mode, prefill};
use crate::{adapter_load, hub::Lease};

/// How often to check again when a keep-alive is due but may not be sent yet.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Queues the request until it is granted a replica, and stores the lease in the context.
pub(super) async fn find_replica(
    cx: &mut Context,
    model: &Arc<str>,
    request: &Request,
    head: &Head,
) -> Result<Grant, EarlyExit> {
    let mut wait = Wait { cx, model, request, head, deadline: None };
    wait.for_replica().await
}

/// Like [`find_replica`], for a retry that must have begun by `deadline`.
pub(super) async fn find_another(
    cx: &mut Context,
    model: &Arc<str>,
    request: &Request,
    head: &Head,
    deadline: Time,
) -> Result<Grant, EarlyExit> {
    let mut wait = Wait { cx, model, request, head, deadline: Some(deadline) };
    wait.for_replica().await
}

/// A request that is waiting for a replica, an adapter or a remote prefill.
struct Wait<'a> {
    cx: &'a mut Context,
    model: &'a Arc<str>,
    request: &'a Request,
    head: &'a Head,
    /// The time by which a retry must have begun. `None` for the first attempt.
    deadline: Option<Time>,
}

impl Wait<'_> {
    async fn for_replica(&mut self) -> Result<Grant, EarlyExit> {
        let (ticket, mut grant) = self.queue_and_load_adapter().await?;
        // The key may have been revoked, or have lost its access to providers, while the request waited.
        if let Some(tenancy) = &self.cx.hub.tenancy
            && !tenancy.identify(&self.head.credentials)?.allows_external()
            && grant.replicas[0].provider.is_some()
        {
            return Err(Error::ExternalForbidden(grant.served_model.to_string()).into());
        }
        if grant.handoff.as_ref().is_some_and(|handoff| !handoff.is_concurrent()) {
            Box::pin(self.prefill(ticket, &mut grant)).await?;
        }
        Ok(grant)
    }

    /// Queues for a replica, and loads the request's LoRA adapter there if it is missing. If the load fails, the
    /// request queues again for another replica.
    async fn queue_and_load_adapter(&mut self) -> Result<(Ticket, Grant), EarlyExit> {
        let hub = self.cx.hub.clone();
        let mut caller = self.head.caller.clone();
        let mut failures = 0;
        loop {
            let (ticket, grant) = self.queue(caller.clone()).await?;
            let Some(adapter) = &grant.missing_adapter else { return Ok((ticket, grant)) };
            let replica = &grant.replicas[0];
            let is_untried = !caller.avoided[caller.avoided.len() - failures..].contains(&replica.address);
            if is_untried {
                let Err(error) =
                    self.wait_with_keep_alives(Box::pin(adapter_load::ensure(&hub, replica, adapter)), None).await?
                else {
                    hub.dispatch(|dispatcher, _| dispatcher.adapter_loaded(ticket));
                    return Ok((ticket, grant));
                };
                warn!(replica = &*replica.name, adapter = &*adapter.name, %error, "an adapter cannot be loaded");
            }
            if !is_untried || failures == hub.settings.routing.retries || caller.pin.is_some() {
                return Err(Error::AdapterUnavailable(adapter.name.to_string()).into());
            }
            self.cx.end_lease();
            caller.avoided.push(replica.address);
            failures += 1;
        }
    }

    async fn queue(&mut self, caller: Caller) -> Result<(Ticket, Grant), EarlyExit> {
        let hub = self.cx.hub.clone();
        let demand = self.request.demand(caller);
        let (waker, decision) = oneshot::channel();
        self.cx.log.entered_queue(hub.clock.now());
        let open_request_id = self.cx.open_request_id();
        let ticket = hub.dispatch(|dispatcher, now| {
            let bytes = dispatcher.take_bytes(open_request_id);
            dispatcher
                .submit(self.model.clone(), demand, bytes, waker, now)
                .inspect_err(|_| dispatcher.release_bytes(bytes))
        })?;
        self.cx.lease = Some(Lease::new(hub.clone(), ticket));
        // `ctl explain` can find the request for as long as this guard lives.
        let _queued =
            if decision.is_empty() { Some(hub.history.note_queued(ticket, self.cx.log.clone())) } else { None };

        let (grant, trace) =
            self.wait_with_keep_alives(decision, Some(ticket)).await?.map_err(|_| Error::ShuttingDown)?;
        self.cx.writer.note_queue_time(trace.waited);
        self.cx.log.left_queue(trace);
        if let Some(lease) = &mut self.cx.lease {
            lease.is_queued = false;
        }
        Ok((ticket, grant?))
    }

    /// Runs the prefill on another replica. If that fails, the granted replica does its own prefill.
    async fn prefill(&mut self, ticket: Ticket, grant: &mut Grant) -> Result<(), EarlyExit> {
        let Some(call) = prefill::call(self.cx, self.request, ticket, grant, None) else { return Ok(()) };
        // A client that disconnects now is still charged for the prefill. On a retry, an earlier attempt has paid for
        // it.
        let is_first = self.deadline.is_none();
        if is_first {
            self.cx.billing.begin_work(self.request.api, &grant.served_model);
            self.cx.observe(ExpectedResponse::granted(self.request, grant, None).prefill());
            self.cx.log.grant = Some(grant.clone());
        }
        let response = self.wait_with_keep_alives(call, None).await?;
        if is_first {
            self.cx.observe(EngineWork::default());
        }
        if matches!(response, Err(Outcome::Fault | Outcome::TimedOut)) {
            grant.note_broken_prefill();
        }
        if let Some(handoff) = &mut grant.handoff
            && !response.is_ok_and(|response| handoff.accept(&response))
        {
            grant.handoff = None;
        }
        Ok(())
    }

    /// Waits for `work` and sends keep-alives meanwhile. Fails if the client leaves, the deadline passes or the picker
    /// must stop. `queued` is the request's ticket if `work` is a wait in the queue.
    async fn wait_with_keep_alives<T>(
        &mut self,
        work: impl Future<Output = T>,
        queued: Option<Ticket>,
    ) -> Result<T, EarlyExit> {
        let hub = self.cx.hub.clone();
        let timeouts = &hub.settings.timeouts;
        // The dispatcher times out the first wait in its queue, so this deadline allows for the longest such wait.
        let queue_time = queued.map(|_| hub.settings.admission.longest_wait()).unwrap_or_default();
        let deadline = self.deadline.unwrap_or(hub.clock.now() + queue_time + timeouts.total);
        let mut work = pin!(work);
        let mut recheck_at = Time::ZERO;
        loop {
            let keep_alive = self.cx.writer.keep_alive_due().map(|due| due.max(recheck_at));
            let wakeup = keep_alive.map_or(deadline, |at| at.min(deadline));
            if let Some(done) = self.cx.ext.wait_for(work.as_mut(), wakeup).await? {
                return Ok(done);
            }
            let now = hub.clock.now();
            if now >= deadline {
                return Err(Error::TotalTimeout(timeouts.total).into());
            }
            if self.cx.writer.has_begun() || self.may_respond_early(queued) {
                let cap = self.cx.billing.likely_cap(self.request, self.model);
                self.cx.writer.set_cap(cap.map(|cap| cap.tokens));
                self.cx.writer.keep_alive(&mut self.cx.ext, &self.cx.request_id, self.model, None, now);
            } else {
                recheck_at = now + RECHECK_INTERVAL;
            }
        }
    }

    /// Whether a keep-alive may be sent before any engine responds. A keep-alive commits to the status 200 and to Relay
    /// delivery, so none is sent during an ordinary queue wait, whose refusal should keep its own status.
    fn may_respond_early(&self, queued: Option<Ticket>) -> bool {
        let hub = &self.cx.hub;
        let can_relay = self.cx.ext.mode() == Mode::OwnEnvoy
            && hub.relay_memory.can_admit(&self.head.caller.tenant, self.request.bytes().len());
        can_relay && queued.is_none_or(|ticket| hub.dispatch(|dispatcher, now| dispatcher.is_waiting_long(ticket, now)))
    }
}
