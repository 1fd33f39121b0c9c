//! The routes that the picker answers itself.

use std::sync::Arc;

use llmgw_epp_core::{
    Error, ModelCard, model_card, model_list,
    request::{Call, Caller},
    tenancy::Identity,
};

use super::{Context, EarlyExit, claim_page};
use crate::{hub::Hub, wall_clock};

const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";

pub(super) async fn respond(
    cx: &mut Context,
    call: Call,
    caller: &Caller,
    identity: Option<&Identity>,
) -> Result<(), EarlyExit> {
    cx.log.is_health_check = call == Call::Health;
    match (&call, cx.hub.tenancy.clone()) {
        (Call::ShowClaim, Some(_)) => return claim_page::offer(cx),
        (Call::Claim { token, form_id: Some(form_id) }, Some(tenancy)) => {
            claim_page::reveal(cx, tenancy.claim(token.clone(), form_id.clone()).await);
            return Ok(());
        }
        _ => {}
    }
    let (content_type, body) = content(call, &cx.hub, caller, identity).await?;
    cx.log.succeed(200);
    cx.writer.respond(&mut cx.ext, 200, content_type, body);
    Ok(())
}

/// Returns the content type and the body of the response to `call`.
async fn content(
    call: Call,
    hub: &Hub,
    caller: &Caller,
    identity: Option<&Identity>,
) -> Result<(&'static str, Vec<u8>), Error> {
    let holder = hub.tenancy.as_deref().zip(identity);
    let created = hub.clock.started.as_secs();
    let tenancy = hub.tenancy.as_deref().ok_or(Error::AuthOff);
    let names = || match holder {
        Some((tenancy, identity)) => Ok(tenancy.catalog()?.names(identity).map(Arc::from).collect()),
        None => hub.dispatch(|dispatcher, _| dispatcher.model_names()),
    };
    Ok(match call {
        Call::Health if hub.open_requests.is_closed() => return Err(Error::ShuttingDown),
        Call::Health if !*hub.ready.borrow() => return Err(Error::NotReady),
        Call::Health => (TEXT, "ok\n".into()),
        Call::ListModels => (JSON, model_list(&cards(hub, caller, names()?).await, created)),
        Call::GetModel(name) => {
            let known = names()?.into_iter().filter(|known| **known == name).collect();
            let card = cards(hub, caller, known).await.pop().ok_or(Error::UnknownModel(name))?;
            (JSON, model_card(&card, created))
        }
        Call::Me => {
            let (tenancy, identity) = holder.ok_or(Error::AuthOff)?;
            let catalog = tenancy.catalog()?;
            let spend = identity.spend(&tenancy.ledger.lock());
            (JSON, identity.describe(&catalog, spend, &hub.settings, wall_clock()))
        }
        Call::ShowClaim => return Err(Error::AuthOff),
        Call::Claim { token, .. } => (TEXT, format!("{}\n", tenancy?.claim(token, String::new()).await?).into()),
        Call::Infer(api) => return Err(Error::UnknownPath(api.path().into())),
    })
}

/// Builds the model cards for `names`. If a model's context length is not known yet, this waits briefly for a probe to
/// fetch it.
async fn cards(hub: &Hub, caller: &Caller, names: Vec<Arc<str>>) -> Vec<ModelCard> {
    hub.await_probes(|dispatcher, now| {
        let awaited = names.iter().filter(|name| dispatcher.awaits_context(name, caller, now));
        // Unlike `any`, `count` visits every model, so all the probes start at once.
        awaited.count() > 0
    })
    .await;
    let card = |name: Arc<str>| ModelCard {
        context_tokens: hub.dispatch(|dispatcher, _| dispatcher.context_tokens(&name)),
        name,
    };
    names.into_iter().map(card).collect()
}
