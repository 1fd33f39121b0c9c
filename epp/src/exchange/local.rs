//! The routes that the picker answers itself.

use std::sync::Arc;

use llmgw_epp_core::{Error, model_card, model_list, request::Call, tenancy::Identity};

use crate::{gate::Gate, hub::Hub, wall_clock};

const JSON: &str = "application/json";

/// The content type and the body.
pub(super) async fn answer(
    call: Call,
    hub: &Hub,
    holder: Option<(&Gate, &Identity)>,
) -> Result<(&'static str, Vec<u8>), Error> {
    let created = hub.clock.started.as_secs();
    let gate = hub.gate.as_deref().ok_or(Error::AuthOff);
    let names = || match holder {
        Some((gate, identity)) => Ok(gate.menu()?.names(identity).map(Arc::from).collect()),
        None => hub.dispatch(|dispatcher, _| dispatcher.model_names()),
    };
    Ok(match call {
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
        Call::Claim(token) => ("text/plain; charset=utf-8", format!("{}\n", gate?.claim(token).await?).into()),
        Call::Infer(api) => return Err(Error::UnknownPath(api.path().into())),
    })
}
