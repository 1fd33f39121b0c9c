//! Usage by team, and within a team by project and key.

use std::collections::BTreeMap;

use axum::{Extension, extract::Query};
use llmgw_controller_core::api::Interval;
use llmgw_controller_core::tenancy::{Spending, Tree};
use llmgw_tenancy::{Amount, Level, Millis, Path, Period};
use serde::Deserialize;

use super::{ContextExtension, MAX_ROWS, authorize_path, budgets, export, keys, visible_root};
use crate::{
    console::{
        blocks::{Block, Cell, Field, Form, Table},
        chart::{Chart, Unit},
        formatting::{count, money, percent, url},
        guard::RequestContext,
        page::{Page, PageResult},
    },
    handler::Params,
    state::tenants::now,
    store::{Filter, Grouping, LabelSplit, Store, StoreError, Sums, add_to},
};

const HOUR: Millis = 3_600_000;
const MICROS: f64 = 1e6;
const PERIODS: [(&str, &str); 3] = [("", "This month"), ("today", "Today"), ("last", "Last month")];
const FIGURES: [&str; 7] = ["Requests", "Failed", "Estimated", "Input tokens", "Cached", "Output tokens", "Cost"];

const MAX_LABEL_ROWS: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Selection {
    under: String,
    period: String,
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<Selection>) -> PageResult {
    let Query(Selection { under, period }) = query?;
    let tenants = &context.hub.tenants;
    let now = now();
    let visible_root = visible_root(&context)?;
    let under = authorize_path(&context, &under)?;
    let (from, to, interval) = time_range(&period, now);
    let filter = Filter { from, to, under: under.clone(), model: None };
    let level = level_below(under.as_ref());

    let owners = sums_by_owner(&tenants.store, &filter, level).await?;
    let Breakdown { total, by_model, by_time } = breakdown(&tenants.store, &filter, interval).await?;
    let keys = key_table(&context, under.as_ref()).await?;
    let link = |path: &str| url("/console/usage", &[("under", path), ("period", &period)]);
    let by_owner = tenants.read(|tree, spending| owner_table(tree, spending, under.as_ref(), owners, link));
    let up_link =
        under.as_ref().filter(|path| Some(*path) != visible_root.as_ref()).map(|path| link_to_parent(path, link));
    let (notices, by_label) = match &under {
        Some(path) if path.level() > Level::Org => {
            (budgets::notices(&context.hub, path), label_tables(&tenants.store, &filter).await?)
        }
        _ => (Vec::new(), Vec::new()),
    };

    let under = under.map(|path| path.to_string()).unwrap_or_default();
    let title = if under.is_empty() { "Usage".to_owned() } else { format!("Usage of {under}") };
    let fields = vec![Field::choice("period", "Period, in UTC", &period, PERIODS), Field::hidden("under", &under)];
    let end = to.min(now + 1);
    Ok(Page::new(&context, title)
        .with_all(up_link)
        .with_all(notices)
        .with(stats(total))
        .with(Form::filter(fields))
        .with_all(estimate_note(total))
        .with(by_owner)
        .with_all(keys)
        .with(Block::Charts(charts(&by_time, from, end, interval)))
        .with(model_table(by_model))
        .with_all(by_label)
        .with(export::form(&under, level, from, end))
        .send())
}

/// Returns the start and the end of one of [`PERIODS`], and the step of its charts.
fn time_range(period: &str, now: Millis) -> (Millis, Millis, Interval) {
    let month = Period::Month.start(now);
    match period {
        "today" => (Period::Day.start(now), Millis::MAX, Interval::Hour),
        "last" => (Period::Month.start(month - 1), month, Interval::Day),
        _ => (month, Millis::MAX, Interval::Day),
    }
}

/// Sums the usage by the path of each team, project or key.
async fn sums_by_owner(store: &Store, filter: &Filter, level: Level) -> Result<BTreeMap<String, Sums>, StoreError> {
    let grouping = Grouping { interval: None, level: Some(level), by_model: false };
    let groups = store.sums(filter, &grouping).await?;
    Ok(groups.into_iter().map(|((_, owner, _), sums)| (owner, sums)).collect())
}

/// The same usage, summed in three ways.
#[derive(Default)]
struct Breakdown {
    total: Sums,
    by_model: BTreeMap<String, Sums>,
    by_time: BTreeMap<Millis, Sums>,
}

async fn breakdown(store: &Store, filter: &Filter, interval: Interval) -> Result<Breakdown, StoreError> {
    let grouping = Grouping { interval: Some(interval), level: None, by_model: true };
    let mut breakdown = Breakdown::default();
    for ((at, _, model), sums) in store.sums(filter, &grouping).await? {
        add_to(&mut breakdown.total, sums);
        add_to(breakdown.by_model.entry(model).or_default(), sums);
        add_to(breakdown.by_time.entry(at).or_default(), sums);
    }
    Ok(breakdown)
}

/// Lists the keys of `under`, if that is a project.
async fn key_table(context: &RequestContext, under: Option<&Path>) -> Result<Option<Table>, StoreError> {
    let tenants = &context.hub.tenants;
    let Some(path) = under.filter(|path| path.level() == Level::Project) else { return Ok(None) };
    let Some(project) = tenants.read(|tree, _| tree.find(path).map(|entry| entry.scope.clone())) else {
        return Ok(None);
    };
    let may_revoke = context.is_operator() || !context.sees_everything();
    let last_uses = tenants.store.last_uses(Some(project.id)).await?;
    Ok(Some(tenants.read(|tree, spending| keys::table(tree, spending, &project.path, &last_uses, may_revoke))))
}

/// Links to the level above `path`. The level above a team is the list of all teams.
fn link_to_parent(path: &Path, link: impl Fn(&str) -> String) -> Block {
    let parent = path.parent().filter(|parent| parent.level() > Level::Org).map(|parent| parent.to_string());
    let text = format!("Up to {}", parent.as_deref().unwrap_or("all teams"));
    let href = link(parent.as_deref().unwrap_or_default());
    Block::Links(vec![(text, href)])
}

fn stats([requests, _, _, input, _, output, cost]: Sums) -> Block {
    Block::Stats(vec![
        ("Requests", count(requests)),
        ("Input tokens", count(input)),
        ("Output tokens", count(output)),
        ("Cost", money(Amount(cost))),
    ])
}

fn estimate_note([_, _, estimated, ..]: Sums) -> Option<Block> {
    let note = format!(
        "The tokens and the cost of {} of these requests are estimated, since their engines gave no final count.",
        count(estimated)
    );
    (estimated > 0).then_some(Block::Note(note))
}

fn model_table(by_model: BTreeMap<String, Sums>) -> Table {
    let headings = [&["Model"][..], &FIGURES].concat();
    Table::new("By model", &headings, by_cost_descending(by_model).map(named_row), "No requests in this period.")
}

fn named_row((name, sums): (String, Sums)) -> Vec<Cell> {
    [Cell::text(name)].into_iter().chain(figures(sums)).collect()
}

/// Tables of the end users and tags with the highest cost, if requests carry any.
async fn label_tables(store: &Store, filter: &Filter) -> Result<Vec<Block>, StoreError> {
    let together = Grouping { interval: None, level: None, by_model: false };
    let mut tables = Vec::new();
    for (title, heading, by_user) in [("By end user", "End user", true), ("By tag", "Tag", false)] {
        let sums = match store.sums_by_label(filter, &together, LabelSplit { by_user, by_tag: !by_user }).await {
            Err(error @ StoreError::TooManyRows(_)) => {
                tables.push(Block::Note(format!("{title}: {error}.")));
                continue;
            }
            sums => BTreeMap::from_iter(sums?.into_iter().map(|((_, user, tag), sums)| (user + &tag, sums))),
        };
        if sums.keys().any(|label| !label.is_empty()) {
            let headings = [&[heading][..], &FIGURES].concat();
            let rows = by_cost_descending(sums).take(MAX_LABEL_ROWS).map(named_row);
            tables.push(Table::new(title, &headings, rows, "").into());
        }
    }
    Ok(tables)
}

fn level_below(under: Option<&Path>) -> Level {
    match under.map(Path::level) {
        None | Some(Level::Org) => Level::Team,
        Some(Level::Team) => Level::Project,
        Some(_) => Level::Key,
    }
}

/// Usage by team, project or key. Those without usage are listed too, since their rows link to their keys.
fn owner_table(
    tree: &Tree,
    spending: &Spending,
    under: Option<&Path>,
    mut owners: BTreeMap<String, Sums>,
    link: impl Fn(&str) -> String,
) -> Table {
    let level = level_below(under);
    let live: Vec<_> = under.map_or_else(|| tree.teams().collect(), |path| tree.within(path).collect());
    for entry in live.into_iter().filter(|entry| entry.scope.path.level() == level) {
        owners.entry(entry.scope.path.to_string()).or_default();
    }
    let rows = by_cost_descending(owners).map(|(owner, sums)| {
        let path = owner.parse::<Path>().ok().filter(|path| path.level() == level);
        let scope = path.as_ref().and_then(|path| tree.find(path)).map(|entry| &entry.scope);
        let spent = scope.map(|scope| spending.during(scope.id, Period::Month, now())).unwrap_or_default();
        let name = match &path {
            Some(_) if level == Level::Team => Cell::Link { href: link(&owner), text: owner },
            Some(path) if level == Level::Project => Cell::Link { href: link(&owner), text: path.name().into() },
            _ => Cell::text(path.as_ref().map_or(&*owner, Path::name)),
        };
        let budget = keys::budget_cell(spent, scope.and_then(|scope| scope.budget(Period::Month, now())));
        [name].into_iter().chain(figures(sums)).chain([budget]).collect()
    });
    let first = ["", "Team", "Project or person", "Key"][level as usize];
    let headings = [&[first][..], &FIGURES, &["This month's budget"]].concat();
    Table::new(format!("By {level}"), &headings, rows, "There is none yet.")
}

fn by_cost_descending(sums: BTreeMap<String, Sums>) -> impl Iterator<Item = (String, Sums)> {
    let mut rows = Vec::from_iter(sums);
    rows.sort_by_key(|(_, [requests, .., cost])| std::cmp::Reverse((*cost, *requests)));
    rows.into_iter().take(MAX_ROWS)
}

fn figures([requests, failed, estimated, input, cached, output, cost]: Sums) -> [Cell; 7] {
    let cached = Cell::number((input > 0).then(|| percent(cached as f64 / input as f64)));
    let [requests, failed, estimated, input, output] = [requests, failed, estimated, input, output].map(Cell::count);
    [requests, failed, estimated, input, cached, output, Cell::Number(money(Amount(cost)))]
}

fn charts(times: &BTreeMap<Millis, Sums>, from: Millis, to: Millis, interval: Interval) -> Vec<Chart> {
    let (step, titles) = match interval {
        Interval::Hour => (HOUR, ["Cost by hour", "Requests by hour"]),
        _ => (24 * HOUR, ["Cost by day", "Requests by day"]),
    };
    let steps = Vec::from_iter((from..to).step_by(step as usize));
    let column = |sum: fn(&Sums) -> i64| move |at| times.get(&at).map_or(0, sum) as f64;
    let all = column(|[all, ..]| *all);
    let failed = column(|[_, failed, ..]| *failed);
    let cost = column(|[.., cost]| *cost);
    vec![
        Chart::new(titles[0], Unit::Money, &steps).line("Cost", |at| Some(cost(at) / MICROS)),
        Chart::new(titles[1], Unit::Count, &steps)
            .line("All", |at| Some(all(at)))
            .line("Failed", |at| Some(failed(at))),
    ]
}
