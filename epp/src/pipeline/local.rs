//! The routes that the picker answers itself.

use std::sync::Arc;

use llmgw_epp_core::{Error, model_card, model_list, request::Call, tenancy::Identity};

use super::{Context, Halt};
use crate::{hub::Hub, wall_clock};

const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";

pub(super) async fn answer(cx: &mut Context, call: Call, identity: Option<&Identity>) -> Result<(), Halt> {
    cx.log.is_health_check = call == Call::Health;
    let (content_type, body) = content(call, &cx.hub, identity).await?;
    cx.log.succeed(200);
    cx.writer.answer(&mut cx.ext, content_type, body);
    Ok(())
}

/// The content type and the body.
async fn content(call: Call, hub: &Hub, identity: Option<&Identity>) -> Result<(&'static str, Vec<u8>), Error> {
    let holder = hub.gate.as_deref().zip(identity);
    let created = hub.clock.started.as_secs();
    let gate = hub.gate.as_deref().ok_or(Error::AuthOff);
    let names = || match holder {
        Some((gate, identity)) => Ok(gate.menu()?.names(identity).map(Arc::from).collect()),
        None => hub.dispatch(|dispatcher, _| dispatcher.model_names()),
    };
    Ok(match call {
        Call::Health if hub.open_requests.is_closed() => return Err(Error::ShuttingDown),
        Call::Health if !*hub.ready.borrow() => return Err(Error::NotReady),
        Call::Health => (TEXT, "ok\n".into()),
        Call::ListModels => (JSON, model_list(names()?.iter().map(Arc::as_ref), created)),
        Call::GetModel(name) if names()?.iter().any(|known| **known == name) => (JSON, model_card(&name, created)),
        Call::GetModel(name) => return Err(Error::UnknownModel(name)),
        Call::Me => {
            let (gate, identity) = holder.ok_or(Error::AuthOff)?;
            let menu = gate.menu()?;
            let spend = identity.spend(&gate.ledger.lock());
            (JSON, identity.describe(&menu, spend, &hub.settings, wall_clock()))
        }
        Call::ShowClaim => gate.map(|_| ("text/html; charset=utf-8", include_bytes!("claim.html").into()))?,
        Call::Claim(token) => (TEXT, format!("{}\n", gate?.claim(token).await?).into()),
        Call::Infer(api) => return Err(Error::UnknownPath(api.path().into())),
    })
}
