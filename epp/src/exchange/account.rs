//! A request's dealings with its key's limits.

use std::sync::Arc;

use llmgw_epp_core::{
    Error,
    request::{Caller, Request},
    response::Usage,
    tenancy::{Claim, Identity, Menu, Used},
};
use llmgw_tenancy::{Amount, Level};

use super::{Exchange, record::Bill, tokenize::tokenize};
use crate::{gate::Gate, limiter::Reservation, wall_clock};

#[derive(Default)]
pub(super) struct Account {
    /// `x-ratelimit-*`, for the answer or the refusal.
    pub(super) headers: Vec<(&'static str, String)>,
    pub(super) reservation: Option<Reservation>,
    /// With the prices of the moment at which it was admitted.
    menu: Option<Arc<Menu>>,
}

impl Exchange {
    /// Returns the model for which to queue, and narrows the caller's fallbacks to those that its key may use.
    pub(super) async fn reserve(
        &mut self,
        gate: &Gate,
        identity: &Identity,
        request: &mut Request,
        caller: &mut Caller,
    ) -> Result<Arc<str>, Error> {
        // The queue would refuse it, and this picker might be gone before it had settled.
        if self.hub.open_requests.is_closed() && self.hub.destinations.is_none() {
            return Err(Error::ShuttingDown);
        }
        let menu = gate.menu()?;
        let mut order = menu.order(identity, &request.model)?;
        self.record.model = Some(order.asked.model.clone());
        if !order.asked.fallbacks.is_empty() {
            caller.fallbacks = Some(order.asked.fallbacks.clone());
            let stand_in = self.hub.dispatch(|dispatcher, now| dispatcher.stand_in(&order.asked.model, caller, now));
            stand_in.into_iter().for_each(|model| order.allow_for(menu.price(&model)));
        }
        let (hub, key_id) = (self.hub.clone(), identity.scope(Level::Key).id);
        if !hub.tokenizing.is_paused(key_id, hub.clock.now()) {
            tokenize(&hub, request, caller).await;
        }
        let pause = |_: &Error| hub.tokenizing.pause(key_id, hub.clock.now());
        order.tokens_per_media_part.into_iter().for_each(|tokens| request.weigh_media(tokens));
        let default_output = self.hub.settings.limits.default_output_tokens;
        let claim = Arc::new(Claim::of(request, &order, identity, default_output, wall_clock()).inspect_err(pause)?);
        let mut waived = false;
        if !claim.scopes.is_empty() {
            let (verdict, reservation) = gate.limiter.reserve(claim.clone()).await?;
            (self.account.headers, self.account.reservation, waived) =
                (verdict.headers(&claim), reservation, verdict.waived);
            verdict.error(&claim).map_or(Ok(()), Err).inspect_err(pause)?;
        }
        self.account.headers.extend(waived.then(|| ("x-llmgw-budget-fallback", "true".into())));
        self.account.menu = Some(menu);
        self.record.bill = Some(Bill { key_id, at: claim.at, cost: Amount(0) });
        let choice = order.free.filter(|_| waived).unwrap_or(order.asked);
        caller.fallbacks = Some(choice.fallbacks);
        Ok(choice.model)
    }

    /// Only the first call reaches the limiter.
    pub(super) fn settle(&mut self, usage: Usage) {
        let Some(menu) = &self.account.menu else { return };
        let cost =
            menu.price(self.record.served_model()).cost(usage.prompt, usage.cached.unwrap_or(0), usage.completion);
        self.record.bill.iter_mut().for_each(|bill| bill.cost = cost);
        if let Some(reservation) = self.account.reservation.take() {
            reservation.settle(Used { tokens: usage.prompt + usage.completion, cost });
        }
    }
}
