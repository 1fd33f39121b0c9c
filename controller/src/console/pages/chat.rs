//! The chat playground. The browser calls the ordinary chat route with its session cookie, and Envoy calls `exchange`
//! to swap the cookie for an API key.

use std::time::Duration;

use axum::{
    Extension,
    response::{IntoResponse, Response},
};
use http::header;
use llmgw_controller_core::tenancy::{AccountId, PLAYGROUND_KEY, Tree};
use llmgw_tenancy::{Path, secret};
use tokio::time::{Instant, sleep_until};

use super::{ContextExtension, budgets, landing::routes_for};
use crate::{
    console::{
        blocks::Block,
        page::{Page, PageResult},
    },
    error::ApiError,
};

/// How long a new secret is given to reach the pickers. The page retries if that was not enough.
const PROPAGATION_DELAY: Duration = Duration::from_millis(200);

pub(in crate::console) async fn show(Extension(context): ContextExtension) -> PageResult {
    let me = context.me()?;
    let models = Vec::from_iter(routes_for(&context).into_iter().map(|route| route.served_name));
    let project = context.hub.tenants.read(|tree, _| tree.project_of(me).map(|project| project.scope.path.clone()));
    let notices = project.iter().flat_map(|project| budgets::notices(&context.hub, project));
    let block = if project.is_none() {
        Block::Note("You are in no team, so there is nobody to charge. An operator can put you in one.".into())
    } else if models.is_empty() {
        Block::Note("There is no model that you may use.".into())
    } else {
        Block::Chat(models)
    };
    Ok(Page::new(&context, "Chat").with_all(notices).with(block).send())
}

pub(in crate::console) async fn exchange(Extension(context): ContextExtension) -> Result<Response, ApiError> {
    let me = context.me()?.id;
    let tenants = &context.hub.tenants;
    let keys = &context.hub.console.playground;
    let held = || {
        tenants.read(|tree, _| {
            keys.held.lock().get(&me).filter(|(secret, _)| is_current_secret(tree, me, secret)).cloned()
        })
    };
    let renewal_guard = if held().is_none() { Some(keys.renewal.lock().await) } else { None };
    let (secret, known_at) = match held() {
        Some(held) => held,
        None => {
            let fresh =
                (context.edit(|editor| editor.renew_playground_key(me)).await?, Instant::now() + PROPAGATION_DELAY);
            tenants.read(|tree, _| keys.held.lock().retain(|id, _| tree.accounts.get(*id).is_some()));
            keys.held.lock().insert(me, fresh.clone());
            fresh
        }
    };
    drop(renewal_guard);
    sleep_until(known_at).await;
    Ok([(header::AUTHORIZATION, format!("Bearer {secret}"))].into_response())
}

fn is_current_secret(tree: &Tree, account: AccountId, held: &str) -> bool {
    let project = tree.accounts.get(account).and_then(|account| tree.project_of(account));
    let key = project.and_then(|project| tree.find(&Path::below(Some(&project.scope.path), PLAYGROUND_KEY).ok()?));
    key.and_then(|key| key.scope.secrets.last()).is_some_and(|newest| newest.hash == secret::hash(held))
}
