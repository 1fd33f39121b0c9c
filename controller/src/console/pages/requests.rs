//! The pages for searching requests, including refused ones, and for one request's details. Users find only the
//! requests of keys that they may see.

use axum::{Extension, extract::Query};
use llmgw_controller_core::{api::RequestRecord, tenancy::Role};
use llmgw_fleet::explanation::{Candidate, Explanation};
use llmgw_proto::UNFINISHED_STATUS;
use llmgw_tenancy::{Millis, Path};
use serde::Deserialize;

use super::{ContextExtension, authorize_path, non_empty, parse_field, parse_time_field, visible_root};
use crate::{
    console::{
        blocks::{Block, Cell, Field, Form, Table, Tone},
        formatting::{NOTHING, count, field_time, latency, money, percent, time, url},
        guard::RequestContext,
        page::{Page, PageResult},
    },
    error::ApiError,
    handler::Params,
    insight::explain,
    state::tenants::now,
    store::{Filter, RequestSearch},
};

const PER_PAGE: usize = 50;
/// How far back a search without a start looks. The store indexes only time, since more would slow every write.
const DEFAULT_SEARCH_WINDOW: Millis = 24 * 3_600_000;
const STATUSES: [(&str, &str); 16] = [
    ("", "Any"),
    ("2xx", "Answered"),
    ("error", "Any error"),
    ("failed", "Failed"),
    ("no-room", "No room"),
    ("limit", "Over a limit"),
    ("invalid", "Invalid"),
    ("4xx", "4xx"),
    ("5xx", "5xx"),
    ("400", "400"),
    ("401", "401"),
    ("403", "403"),
    ("499", "499, the client left"),
    ("502", "502"),
    ("503", "503"),
    ("504", "504"),
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Search {
    id: String,
    under: String,
    key: String,
    model: String,
    status: String,
    from: String,
    to: String,
    /// The pagination cursor: only older requests are listed.
    before: Option<Millis>,
}

impl Search {
    fn form(&self, context: &RequestContext) -> Form {
        let sees_others = context.me().is_ok_and(|me| me.role > Role::Member);
        let under = sees_others.then(|| Field::text("under", "Team or project", &self.under));
        let others = [
            Field::text("key", "Key", &self.key),
            Field::text("model", "Model", &self.model),
            Field::choice("status", "Status", &self.status, STATUSES),
            Field::text("from", "From (UTC)", &self.from).of_kind("datetime-local"),
            Field::text("to", "To (UTC)", &self.to).of_kind("datetime-local"),
            Field::text("id", "Request id", &self.id),
        ];
        Form::filter(under.into_iter().chain(others).collect())
    }

    fn for_store(&self, context: &RequestContext) -> Result<RequestSearch, ApiError> {
        let to = parse_time_field(&self.to)?;
        let from = parse_time_field(&self.from)?.unwrap_or(to.unwrap_or_else(now) - DEFAULT_SEARCH_WINDOW);
        if to.is_some_and(|to| to <= from) {
            return Err(ApiError::Invalid("the start must be before the end"));
        }
        let to = self.before.or(to).unwrap_or(Millis::MAX);
        let filter = Filter { from, to, under: authorize_path(context, &self.under)?, model: non_empty(&self.model) };
        Ok(RequestSearch {
            filter,
            id: non_empty(&self.id),
            key: non_empty(&self.key),
            status: parse_field(&self.status)?,
        })
    }

    fn page_before(&self, at: Millis) -> String {
        let Self { under, key, model, status, from, to, .. } = self;
        let before = at.to_string();
        let filters = [
            ("under", under),
            ("key", key),
            ("model", model),
            ("status", status),
            ("from", from),
            ("to", to),
            ("before", &before),
        ];
        url("/console/requests", &filters.map(|(name, value)| (name, value.as_str())))
    }
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<Search>) -> PageResult {
    let Query(search) = query?;
    let page = Page::new(&context, "Requests").with(search.form(&context));
    let found = match non_empty(&search.id) {
        Some(id) => find(&context, &search, &id).await,
        None => list(&context, &search).await,
    };
    Ok(match found {
        Ok(blocks) => page.with_all(blocks).send(),
        Err(error) => page.refused(&error),
    })
}

async fn list(context: &RequestContext, search: &Search) -> Result<Vec<Block>, ApiError> {
    let mut requests =
        context.hub.tenants.store.search_requests(&search.for_store(context)?, PER_PAGE as u32 + 1).await?;
    requests.reverse();
    let time_of = |request: &RequestRecord| request.at.0;
    let mut older = None;
    if let Some(next) = requests.get(PER_PAGE).map(time_of) {
        // Requests of the same millisecond stay on one page, unless they fill the whole page.
        let before = if time_of(&requests[0]) > next { next + 1 } else { next };
        requests.retain(|request| time_of(request) >= before);
        older = Some(Block::Links(vec![("Older requests".into(), search.page_before(before))]));
    }
    let headings =
        ["Request", "Time (UTC)", "Key", "Model", "Status", "Why", "Input", "Output", "Queued", "First token", "Took"];
    let nothing =
        if search.from.is_empty() && search.to.is_empty() { "None in the last day." } else { "None in this time." };
    let visible_root = visible_root(context)?;
    let table = Table::new("", &headings, requests.iter().map(|request| row(request, visible_root.as_ref())), nothing);
    let has_estimate = requests.iter().any(|request| request.estimated);
    let note = has_estimate
        .then(|| Block::Note("≈ marks an estimate, for a request whose engine gave no final count.".into()));
    let mut blocks = vec![Block::Table(table)];
    blocks.extend(older);
    blocks.extend(note);
    Ok(blocks)
}

async fn find(context: &RequestContext, search: &Search, id: &str) -> Result<Vec<Block>, ApiError> {
    let visible_root = visible_root(context)?;
    let is_visible = |request: &Explanation| {
        let key = request.key.as_ref().and_then(|key| key.parse::<Path>().ok());
        visible_root.as_ref().is_none_or(|top| key.is_some_and(|key| key.is_within(top)))
    };
    let recent = explain(&context.hub, id).await.filter(is_visible);
    // If the picker says that the request is unfinished or never queued, the store is skipped: searching for a usage
    // record that does not exist would scan a whole day.
    let may_be_stored = recent.as_ref().is_none_or(|request| request.finished && request.queue.is_some());
    let mut stored = None;
    if may_be_stored {
        stored = context.hub.tenants.store.search_requests(&search.for_store(context)?, 1).await?.pop();
    }
    if recent.is_none() && stored.is_none() {
        return Err(ApiError::UnknownRequest);
    }
    let mut blocks = vec![facts(recent.as_ref(), stored.as_ref())];
    // The scores reveal other teams' load.
    if context.sees_everything() {
        blocks.push(scores(recent.as_ref()));
    }
    Ok(blocks)
}

fn row(request: &RequestRecord, visible_root: Option<&Path>) -> Vec<Cell> {
    let at = request.at.0;
    let link = url(
        "/console/requests",
        &[("id", &request.request_id), ("from", &field_time(at)), ("to", &field_time(at + 60_000))],
    );
    let key = visible_root.and_then(|top| request.key.strip_prefix(&format!("{top}/"))).unwrap_or(&request.key);
    let why = [&request.reason, &request.code].into_iter().flatten().find(|why| !why.is_empty());
    let took = |millis: Option<i64>| Cell::number(millis.map(|millis| latency(millis as f64)));
    vec![
        Cell::Link { text: request.request_id.chars().take(8).collect(), href: link },
        Cell::Time(time(at).replace(" UTC", "")),
        if key.is_empty() { Cell::text(NOTHING) } else { Cell::Code(key.into()) },
        Cell::text(&request.served_model),
        status(Some(request.status)),
        Cell::Prose(why.map_or(NOTHING, String::as_str).into()),
        Cell::number(tokens(request, request.prompt_tokens)),
        Cell::number(tokens(request, request.completion_tokens)),
        took(request.queue_ms),
        took(request.ttft_ms),
        took(request.duration_ms),
    ]
}

fn tokens(request: &RequestRecord, tokens: Option<i64>) -> Option<String> {
    let mark = if request.estimated { "≈ " } else { "" };
    Some(format!("{mark}{}", count(u64::try_from(tokens?).ok()?)))
}

/// Lists a request's details. `recent` comes from its picker, and `stored` from the store. If both have a value, the
/// picker's is shown.
fn facts(recent: Option<&Explanation>, stored: Option<&RequestRecord>) -> Block {
    let no_explanation = Explanation::default();
    let no_record = RequestRecord::default();
    let explanation = recent.unwrap_or(&no_explanation);
    let record = stored.unwrap_or(&no_record);

    let text = |text: Option<&String>| text.filter(|text| !text.is_empty()).map(|text| Cell::Prose(text.clone()));
    let took = |explained: Option<u64>, recorded: Option<i64>| {
        let millis = explained.map(|millis| millis as f64).or(recorded.map(|millis| millis as f64))?;
        Some(Cell::Text(latency(millis)))
    };
    let facts = [
        ("Request", text(Some(&explanation.request_id)).or(text(Some(&record.request_id)))),
        ("Outcome", Some(status(explanation.status.map(i64::from).or(stored.map(|record| record.status))))),
        ("Error", text(explanation.code.as_ref().or(record.code.as_ref()))),
        ("Reason", text(explanation.reason.as_ref().or(record.reason.as_ref()))),
        ("Time", stored.map(|record| Cell::Text(time(record.at.0)))),
        ("Route", text(explanation.route.as_ref())),
        ("Key", text(explanation.key.as_ref().or(Some(&record.key)))),
        ("Band", text(Some(&explanation.band))),
        ("Model", text(explanation.model.as_ref().or(Some(&record.model)))),
        ("Served by", text(explanation.replica.as_ref().or(Some(&record.served_model)))),
        ("Attempts", recent.map(|explanation| Cell::Text(count(explanation.attempts as u64)))),
        ("Routing profile", text(explanation.profile.as_ref())),
        ("Cache decision", text(explanation.cache_decision.as_ref())),
        ("Queued for", took(explanation.queue.as_ref().map(|queue| queue.waited_ms), record.queue_ms)),
        ("Waited because", text(explanation.wait_reason.as_ref())),
        ("First token", took(explanation.ttft_ms, record.ttft_ms)),
        ("Took", took(explanation.duration_ms, record.duration_ms)),
        ("Input tokens", tokens(record, record.prompt_tokens).map(Cell::Text)),
        ("Cached", tokens(record, record.cached_tokens).map(Cell::Text)),
        ("Output tokens", tokens(record, record.completion_tokens).map(Cell::Text)),
        ("Cost", record.cost.map(money).map(Cell::Text)),
    ];
    Block::Facts(facts.into_iter().filter_map(|(label, cell)| Some((label, cell?))).collect())
}

fn scores(recent: Option<&Explanation>) -> Block {
    let Some(explanation) = recent else {
        return Block::Note("Its picker no longer remembers how the replicas scored.".into());
    };
    let row = |candidate: &Candidate| {
        vec![
            Cell::text(&candidate.replica),
            Cell::text(&candidate.pool),
            Cell::text(&candidate.state),
            Cell::number(candidate.attempt.map(|attempt| count(attempt as u64))),
            Cell::number(Some(count(u64::from(candidate.sequences)))),
            Cell::number(candidate.match_ratio.map(percent)),
            Cell::number(candidate.score.map(|score| format!("{score:.3}"))),
        ]
    };
    let headings = ["Replica", "Pool", "State", "Choice", "In flight", "Cached", "Score"];
    Table::new("How the replicas scored", &headings, explanation.candidates.iter().map(row), "None was asked.").into()
}

fn status(status: Option<i64>) -> Cell {
    match status.filter(|status| *status != i64::from(UNFINISHED_STATUS)) {
        Some(status) => Cell::Badge(status.to_string(), if status < 400 { Tone::Good } else { Tone::Bad }),
        None => Cell::Badge("Running".into(), Tone::Busy),
    }
}
