//! One module for each page, with the changes that can be made from it.

pub(super) mod accounts;
pub(super) mod assets;
pub(super) mod audit;
mod budgets;
pub(super) mod chat;
pub(super) mod ctl_login;
pub(super) mod drain;
pub(super) mod export;
pub(super) mod fleet;
pub(super) mod gateways;
pub(super) mod keys;
pub(super) mod landing;
mod limits;
pub(super) mod login;
pub(super) mod models;
pub(super) mod node;
pub(super) mod overview;
pub(super) mod requests;
pub(super) mod sign_on;
pub(super) mod traffic;
pub(super) mod usage;

use axum::{Extension, Form, extract::rejection::FormRejection};
use jiff::{civil::DateTime, tz::Offset};
use llmgw_controller_core::{
    AdminError, Fleet,
    tenancy::{AuditEvent, TenancyError},
};
use llmgw_tenancy::{Millis, Path};
use serde::Deserialize;
use serde_json::json;

use super::guard::RequestContext;
use crate::{actor, error::ApiError, handler, state::tenants::RegistryError};

/// The most rows in a table that is not paginated.
const MAX_ROWS: usize = 1000;

type ContextExtension = Extension<RequestContext>;
type Posted<T> = Result<Form<T>, FormRejection>;

#[derive(Deserialize)]
pub(super) struct Named {
    name: String,
}

/// Parses a form field. Returns `None` if it was left empty.
fn parse_field<T: std::str::FromStr<Err = String>>(text: &str) -> Result<Option<T>, ApiError> {
    let text = text.trim();
    if text.is_empty() {
        return Ok(None);
    }
    text.parse::<T>().map(Some).map_err(ApiError::InvalidInput)
}

/// Trims a form field. Returns `None` if it was left empty.
fn non_empty(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Parses a form field that holds a date, or a date and a time, in UTC.
fn parse_time_field(text: &str) -> Result<Option<Millis>, ApiError> {
    let Some(text) = non_empty(text) else { return Ok(None) };
    let timestamp = text
        .parse::<DateTime>()
        .and_then(|time| Offset::UTC.to_timestamp(time))
        .map_err(|_| ApiError::Invalid("a time is written as 2026-03-31 or 2026-03-31T14:05"))?;
    Ok(Some(timestamp.as_millisecond()))
}

/// Returns the highest path that the user may see: a team admin's team or a member's project. `None` means everything.
fn visible_root(context: &RequestContext) -> Result<Option<Path>, ApiError> {
    actor::authorize_path(&context.hub.tenants, context.me()?, None)
}

/// Parses `under` and checks that the user may see it. If it is empty, returns the same as [`visible_root`].
fn authorize_path(context: &RequestContext, under: &str) -> Result<Option<Path>, ApiError> {
    let Some(under) = actor::authorize_path(&context.hub.tenants, context.me()?, parse_field(under)?)? else {
        return Ok(None);
    };
    // A mistyped path must give an error, or it would look like a path without requests.
    if !context.hub.tenants.read(|tree, _| tree.has_had(&under)) {
        return Err(RegistryError::from(TenancyError::NotFound(under)).into());
    }
    Ok(Some(under))
}

async fn change_fleet(
    context: &RequestContext,
    action: String,
    subject: &str,
    act: impl FnOnce(&mut Fleet) -> Result<(), AdminError>,
) -> Result<(), ApiError> {
    handler::change(&context.hub, context.me()?.email.text(), AuditEvent::new(action, subject, json!({})), act)
        .await
        .map(drop)
}
