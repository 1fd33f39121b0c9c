//! The last step: the bill is settled, and the request is logged and counted.

use std::{net::SocketAddr, sync::Arc};

use llmgw_epp_core::{Error, dispatch::HiddenOutput, response::BillingOutcome};
use tokio::runtime::Handle;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{RequestLog, billing::Billing};
use crate::{exports::Capture, hub::Hub};

/// The state that is needed to settle and log a request after its ext_proc stream has closed.
pub(super) struct Settlement {
    pub(super) billing: Billing,
    pub(super) log: RequestLog,
    pub(super) capture: Option<Box<Capture>>,
    /// Set if the client left while the engine was generating output that it had not sent.
    pub(super) hidden_output: Option<HiddenOutput>,
    /// The request's id and its engine, if a proxied response stopped before its end. Envoy's access log tells whether
    /// the client or the engine cut it.
    pub(super) unfinished_response: Option<(String, SocketAddr)>,
    /// Whether the client has been sent a status.
    pub(super) has_begun: bool,
    /// Released last, so that a drain waits for the bill.
    pub(super) _open: Option<TaskTrackerToken>,
}

impl Settlement {
    /// Settles most requests at once. The others wait for Envoy's access log or a metrics scrape, at most a second
    /// each.
    pub(super) fn finish(mut self, hub: &Arc<Hub>) {
        // The output that was delivered is charged, whether the client or the engine cut the stream.
        if self.hidden_output.is_none() && self.billing.has_responded() {
            self.billing.settle(BillingOutcome::Abandoned { hidden_tokens: 0 });
        }
        let must_wait = self.hidden_output.is_some() || self.unfinished_response.is_some();
        let Some(runtime) = Handle::try_current().ok().filter(|_| must_wait) else {
            return self.publish(hub, BillingOutcome::Abandoned { hidden_tokens: 0 });
        };
        let hub = hub.clone();
        let unsettled = hub.unsettled.token();
        runtime.spawn(async move {
            let billing_outcome = self.determine_billing_outcome(&hub).await;
            self.publish(&hub, billing_outcome);
            drop(unsettled);
        });
    }

    async fn determine_billing_outcome(&mut self, hub: &Hub) -> BillingOutcome {
        if let Some((request_id, engine)) = &self.unfinished_response
            && hub.access_log.engine_has_failed(request_id, *engine).await
        {
            self.log.fail(if self.has_begun { &Error::Truncated } else { &Error::EngineUnreachable });
            return BillingOutcome::Failed;
        }
        let Some(hidden) = self.hidden_output else { return BillingOutcome::Abandoned { hidden_tokens: 0 } };
        hub.await_probes(|dispatcher, _| dispatcher.awaits_scrape(&hidden)).await;
        BillingOutcome::Abandoned { hidden_tokens: hub.dispatch(|dispatcher, _| dispatcher.hidden_tokens(&hidden)) }
    }

    /// Settles the bill and publishes the log. `billing_outcome` is ignored if the bill is already settled.
    fn publish(mut self, hub: &Hub, billing_outcome: BillingOutcome) {
        let bill = self.billing.settle(billing_outcome);
        self.log.publish(bill, self.capture, hub);
    }
}
