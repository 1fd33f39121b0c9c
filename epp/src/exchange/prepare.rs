//! Gets a request a replica that is ready for it.

use std::sync::Arc;

use llmgw_epp_core::{
    Error,
    dispatch::{Demand, Grant},
    request::{Caller, Request},
    response::Usage,
};
use llmgw_tenancy::secret::Hash;
use tokio::sync::oneshot;
use tracing::warn;

use super::{Exchange, Phase, Received, intake::Halt, prefill};
use crate::{adapter_load, hub::Lease};

impl Exchange {
    pub(super) async fn find_replica(
        &mut self,
        model: &Arc<str>,
        request: &Request,
        caller: &Caller,
        keys: &[Option<Hash>],
    ) -> Result<(Lease, Grant), Halt> {
        let (mut lease, mut grant) = self.queue_and_load(model, request, caller).await?;
        // The key may have been revoked or narrowed meanwhile.
        if let Some(gate) = &self.hub.gate
            && !gate.identify(keys)?.may_leave()
            && grant.replicas[0].provider.is_some()
        {
            return Err(Error::ExternalForbidden(grant.served_model.to_string()).into());
        }
        if grant.handoff.as_ref().is_some_and(|handoff| !handoff.is_concurrent())
            && let Some(call) = prefill::call(&self.hub, request, &lease, &grant, self.engine_headers(Vec::new()))
        {
            // A client that leaves now has still had its prompt read. One whose answer has begun is charged for that.
            let is_first = matches!(self.phase, Phase::Intake);
            if is_first {
                lease.usage = Usage { prompt: request.prompt_tokens, estimated: true, ..Usage::default() };
                (self.record.usage, self.record.grant) = (lease.usage, Some(grant.clone()));
            }
            let answer = self.attend(call).await?;
            if is_first {
                (lease.usage, self.record.usage, self.record.grant) = Default::default();
            }
            // Without a handoff, the decode reads the prompt itself.
            grant.handoff.take_if(|handoff| !answer.is_ok_and(|answer| handoff.accept(&answer)));
        }
        Ok((lease, grant))
    }

    /// Queues again for another replica if one cannot load the adapter.
    async fn queue_and_load(
        &mut self,
        model: &Arc<str>,
        request: &Request,
        caller: &Caller,
    ) -> Result<(Lease, Grant), Halt> {
        let (hub, mut caller, mut failures) = (self.hub.clone(), caller.clone(), 0);
        loop {
            let (lease, grant) = self.queue(model.clone(), request.demand(caller.clone())).await?;
            let (Some(adapter), replica) = (&grant.missing_adapter, &grant.replicas[0]) else {
                return Ok((lease, grant));
            };
            let is_untried = !caller.avoided[caller.avoided.len() - failures..].contains(&replica.address);
            if is_untried {
                let Err(error) = self.attend(adapter_load::ensure(&hub, replica, adapter)).await? else {
                    hub.dispatch(|dispatcher, _| dispatcher.adapter_loaded(lease.ticket));
                    return Ok((lease, grant));
                };
                warn!(replica = &*replica.name, adapter = &*adapter.name, %error, "an adapter cannot be loaded");
            }
            if !is_untried || failures == hub.settings.routing.retries || caller.pin.is_some() {
                return Err(Error::AdapterUnavailable(adapter.name.to_string()).into());
            }
            caller.avoided.push(replica.address);
            failures += 1;
        }
    }

    async fn queue(&mut self, model: Arc<str>, demand: Demand) -> Result<(Lease, Grant), Halt> {
        let (waker, decision) = oneshot::channel();
        let ticket = self.hub.dispatch(|dispatcher, now| {
            self.record.queued = Some(now);
            dispatcher.submit(model, demand, self.held.count, waker, now)
        })?;
        self.held.count = 0;
        self.queued = Some(Lease::new(self.hub.clone(), ticket));
        tokio::select! {
            biased;
            decision = decision => {
                let (grant, trace) = decision.map_err(|_| Error::ShuttingDown)?;
                self.record.trace = Some(trace);
                Ok((self.queued.take().ok_or(Error::ShuttingDown)?, grant?))
            }
            message = self.inbox.messages.next() => {
                self.leave_queue();
                Err(Halt::Overtaken(message.and_then(|message| message.request).map(Box::new)))
            }
        }
    }

    /// Notes where the request stood when its client left.
    pub(super) fn leave_queue(&mut self) {
        if let Some(lease) = self.queued.take() {
            self.record.trace = self.hub.dispatch(|dispatcher, now| dispatcher.trace(lease.ticket, now));
        }
    }

    /// Waits for `work`, which has a deadline of its own, unless the client leaves or the picker must stop.
    async fn attend<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Halt> {
        let (deadline, work) = (self.hub.clock.now() + self.hub.settings.timeouts.total, Box::pin(work));
        tokio::select! {
            biased;
            done = work => Ok(done),
            received = self.inbox.receive(&self.hub, deadline) => Err(match received {
                Received::Message(message) => Halt::Overtaken(message.request.map(Box::new)),
                Received::Closed => Halt::Overtaken(None),
                Received::Late => Error::TotalTimeout(self.hub.settings.timeouts.total).into(),
                Received::Interrupted => Error::ShuttingDown.into(),
            }),
        }
    }
}
