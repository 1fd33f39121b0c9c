//! The admin API's routes for usage, the audit log and backups.

use std::{io, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{Query, State},
};
use futures_util::TryStreamExt;
use llmgw_controller_core::{
    api::{
        AuditEntry, Empty, Interval, List, ReportQuery, RequestRecord, RestoreQuery, RestoreReport, Timestamp,
        UsageReport, UsageRow,
    },
    tenancy::TenancyError,
};
use llmgw_tenancy::{Amount, Level, Millis, Path, Period};
use tokio_stream::StreamExt;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::views::change_report;
use crate::{
    actor::{Acting, Actor},
    api_router::ApiCall,
    error::ApiError,
    handler::{Params, Shared},
    state::tenants::{
        EditOutcome, RegistryError, TenantRegistry, now,
        recovery::{self, RestoreOutcome},
    },
    store::{Filter, Grouping, LabelSplit, RequestSearch},
};

const DEFAULT_LIMIT: u32 = 100;
const MAX_LINE_BYTES: usize = 1 << 20;
/// The longest wait for a line of a backup. A stalled upload must fail, since a restore blocks every other write.
const LINE_TIMEOUT: Duration = Duration::from_secs(20);

/// Narrows a query to what the caller may see.
async fn authorise(query: &mut ReportQuery, tenants: &TenantRegistry, actor: &Actor) -> Result<(), ApiError> {
    tenants.loaded().await?;
    query.under = actor.authorize_path(tenants, query.under.take())?;
    Ok(check_path(query, tenants)?)
}

/// Fails if the query's path has never existed, since a mistyped path would otherwise look as if it had spent nothing.
fn check_path(query: &ReportQuery, tenants: &TenantRegistry) -> Result<(), RegistryError> {
    match &query.under {
        Some(path) if !tenants.read(|tree, _| tree.has_had(path)) => Err(TenancyError::NotFound(path.clone()).into()),
        _ => Ok(()),
    }
}

fn filter_of(query: &ReportQuery, default_from: Millis) -> Result<Filter, ApiError> {
    let from = query.from.unwrap_or(default_from);
    let to = query.to.unwrap_or(Millis::MAX);
    if from >= to {
        return Err(ApiError::Invalid("`from` must be before `to`"));
    }
    Ok(Filter { from, to, under: query.under.clone(), model: query.model.clone() })
}

pub(super) async fn usage(call: ApiCall<ReportQuery>) -> Result<UsageReport, ApiError> {
    let ApiCall { hub, actor, input: mut query, .. } = call;
    authorise(&mut query, &hub.tenants, &actor).await?;
    let last_moment = query.to.map_or_else(now, |to| to.max(1) - 1);
    let filter = filter_of(&query, Period::Month.start(last_moment))?;
    if !filter.is_in_whole_hours() {
        return Err(ApiError::Invalid("usage is summed by the hour, so `from` and `to` must be whole hours of UTC"));
    }
    let items = usage_rows(&hub.tenants, &filter, &query).await?;
    Ok(UsageReport { from: Timestamp(filter.from), to: query.to.map(Timestamp), items })
}

/// Sums what `filter` selects, in the groups that `query` asks for.
pub(crate) async fn usage_rows(
    tenants: &TenantRegistry,
    filter: &Filter,
    query: &ReportQuery,
) -> Result<Vec<UsageRow>, ApiError> {
    let by = Grouping { interval: query.period, level: query.level, by_model: query.by_model };
    let split = LabelSplit { by_user: query.by_user, by_tag: query.by_tag };
    if split != LabelSplit::default() && (query.period == Some(Interval::Hour) || !filter.is_in_whole_days()) {
        return Err(ApiError::Invalid("usage by end user or by tag is summed by the day of UTC, and not by the hour"));
    }
    let mut rows = Vec::new();
    for (((start, owner, model), user, tag), sums) in tenants.store.sums_by_label(filter, &by, split).await? {
        let [requests, failed, estimated, prompt_tokens, cached_tokens, completion_tokens, cost] = sums;
        let owner_at = |level| (query.level == Some(level)).then(|| owner.clone());
        rows.push(UsageRow {
            period: query.period.map(|_| Timestamp(start)),
            org: owner_at(Level::Org),
            team: owner_at(Level::Team),
            project: owner_at(Level::Project),
            key: owner_at(Level::Key),
            model: query.by_model.then_some(model),
            user: query.by_user.then_some(user),
            tag: query.by_tag.then_some(tag),
            requests,
            failed,
            estimated,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            cost: Amount(cost).to_string(),
        });
    }
    Ok(rows)
}

pub(super) async fn usage_records(call: ApiCall<ReportQuery>) -> Result<List<RequestRecord>, ApiError> {
    let ApiCall { hub, actor, input: mut query, .. } = call;
    authorise(&mut query, &hub.tenants, &actor).await?;
    let filter = filter_of(&query, 0)?;
    Ok(hub.tenants.store.requests(&filter, query.limit.unwrap_or(DEFAULT_LIMIT)).await?.into())
}

pub(super) async fn requests(call: ApiCall<ReportQuery>) -> Result<List<RequestRecord>, ApiError> {
    let ApiCall { hub, actor, input: mut query, .. } = call;
    authorise(&mut query, &hub.tenants, &actor).await?;
    let status = query.status.as_deref().map(str::parse).transpose().map_err(ApiError::InvalidInput)?;
    let search = RequestSearch { filter: filter_of(&query, 0)?, id: None, key: None, status };
    Ok(hub.tenants.store.search_requests(&search, query.limit.unwrap_or(DEFAULT_LIMIT)).await?.into())
}

pub(super) async fn audit(call: ApiCall<ReportQuery>) -> Result<List<AuditEntry>, ApiError> {
    let ApiCall { hub, input: query, .. } = call;
    hub.tenants.loaded().await?;
    let filter = filter_of(&query, 0)?;
    let entries = hub.tenants.store.audit(&filter, query.limit.unwrap_or(DEFAULT_LIMIT)).await?;
    // The subject may also be a node, a Model or an account, so the path is checked only if nothing was found.
    if entries.is_empty() {
        check_path(&query, &hub.tenants)?;
    }
    Ok(entries.into())
}

pub(super) async fn backup(State(hub): Shared) -> Result<Body, ApiError> {
    hub.tenants.loaded().await?;
    Ok(Body::from_stream(hub.tenants.store.clone().backup()))
}

pub(super) async fn restore(
    State(hub): Shared,
    actor: Acting,
    query: Params<RestoreQuery>,
    body: Body,
) -> Result<Json<RestoreReport>, ApiError> {
    let Query(RestoreQuery { replace, revive }) = query?;
    let revive = revive.lines().map(str::parse).collect::<Result<Vec<Path>, _>>().map_err(ApiError::InvalidInput)?;
    let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let mut lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    let timely = (&mut lines).timeout(LINE_TIMEOUT).map(|line| line?.map_err(io::Error::other));
    let restored = recovery::restore(&hub.tenants, timely, replace, &revive, actor.name()).await;
    // Drain the body, or a client that is still sending would see a broken pipe instead of the response.
    let _ = tokio::time::timeout(LINE_TIMEOUT, tokio::io::copy(lines.get_mut(), &mut tokio::io::sink())).await;

    let RestoreOutcome { rows, carried, keys_as_of, accounts_as_of, revision } = restored?;
    let unconfirmed = hub.tenants.gateways.unconfirmed(revision).await;
    Ok(Json(RestoreReport {
        report: change_report(EditOutcome { unconfirmed, ..EditOutcome::default() }, Vec::new()),
        rows,
        keys_as_of: keys_as_of.map(Timestamp),
        accounts_as_of: accounts_as_of.map(Timestamp),
        revoked_keys: carried.revoked_keys,
        rotated_keys: carried.rotated_keys,
        revived_keys: carried.revived_keys,
    }))
}

pub(super) async fn init(ApiCall { hub, actor, .. }: ApiCall) -> Result<Empty, ApiError> {
    recovery::init(&hub.tenants, actor.name()).await?;
    Ok(Empty {})
}
