//! Traffic over time, split by team, band or Model, and the queues as they are now.

use std::{cmp::Reverse, collections::BTreeMap};

use axum::{Extension, extract::Query};
use llmgw_controller_core::api::Activity;
use llmgw_controller_core::traffic::history::{MINUTE, OTHER, RESOLUTIONS, Sums};
use llmgw_tenancy::{Level, Millis};
use serde::Deserialize;

use super::{ContextExtension, authorize_path, non_empty, parse_time_field};
use crate::{
    console::{
        blocks::{Block, Cell, Field, Form, Table},
        chart::{Chart, Unit},
        formatting::{count, field_time, latency, percent, url},
        guard::RequestContext,
        page::{Page, PageResult},
    },
    error::ApiError,
    handler::Params,
    insight::current_activity,
    state::tenants::now,
    store::{Split, TrafficFilter},
};

const SPANS: [(&str, &str); 6] = [
    ("5", "5 minutes"),
    ("15", "15 minutes"),
    ("60", "An hour"),
    ("180", "3 hours"),
    ("1440", "A day"),
    ("10080", "A week"),
];
const DEFAULT_MINUTES: i64 = 60;
/// A time span of more minutes than this uses the coarse resolution.
const MAX_FINE_STEPS: i64 = 180;
const MAX_LISTED: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Selection {
    team: String,
    band: String,
    model: String,
    by: Split,
    minutes: Option<i64>,
    until: String,
}

impl Selection {
    fn minutes(&self) -> i64 {
        self.minutes.unwrap_or(DEFAULT_MINUTES).clamp(1, RESOLUTIONS[1].kept_for / MINUTE)
    }

    fn filter(&self) -> Result<TrafficFilter, ApiError> {
        let [fine, coarse] = RESOLUTIONS;
        let last = parse_time_field(&self.until)?.map_or_else(now, |until| until.min(now()));
        let span = self.minutes() * MINUTE;
        let is_fine = self.minutes() <= MAX_FINE_STEPS && last - span >= now() - fine.kept_for;
        let step = if is_fine { fine.step } else { coarse.step };
        let start_of = |at: Millis| at - at.rem_euclid(step);
        let team = non_empty(&self.team);
        let band = non_empty(&self.band);
        let model = non_empty(&self.model);
        Ok(TrafficFilter { step, from: start_of(last - span), to: start_of(last) + step, team, band, model })
    }

    /// The URL that drills down into one row of the table.
    fn narrowed_to(&self, name: &str) -> String {
        let (team, band, model, by) = match self.by {
            Split::Team => (name, &*self.band, &*self.model, Split::Model),
            Split::Band => (&*self.team, name, &*self.model, Split::Team),
            Split::Model => (&*self.team, &*self.band, name, Split::Team),
        };
        let minutes = self.minutes().to_string();
        let filters = [("team", team), ("band", band), ("model", model)];
        url(
            "/console/traffic",
            &[&filters[..], &[("by", by.name()), ("minutes", &minutes), ("until", &self.until)]].concat(),
        )
    }

    fn form(&self, activity: &Activity) -> Form {
        let all_or = |names: Vec<&String>, chosen: &String| {
            // A Model that has been deleted still has its history.
            let missing = (!chosen.is_empty() && !names.contains(&chosen)).then_some(chosen);
            let named = names.into_iter().chain(missing).map(|name| (name.clone(), name.clone()));
            Vec::from_iter([(String::new(), "All".into())].into_iter().chain(named))
        };
        Form::filter(vec![
            Field::text("team", "Team, as ORG/TEAM", &self.team),
            Field::choice("band", "Band", &self.band, all_or(activity.bands.iter().collect(), &self.band)),
            Field::choice("model", "Model", &self.model, all_or(activity.models.keys().collect(), &self.model)),
            Field::choice("by", "Split by", self.by.name(), [("model", "Model"), ("team", "Team"), ("band", "Band")]),
            Field::choice("minutes", "Over", &self.minutes().to_string(), SPANS),
            Field::text("until", "Until (UTC), or now", &self.until).of_kind("datetime-local"),
        ])
    }
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<Selection>) -> PageResult {
    let Query(selection) = query?;
    let activity = current_activity(&context.hub);
    // The page refreshes itself only for a short, current span. A long span is costly to query, and a past one is
    // fixed.
    let is_live = selection.until.is_empty() && selection.minutes() <= MAX_FINE_STEPS;
    let page = if is_live { Page::live(&context, "Traffic") } else { Page::new(&context, "Traffic") };
    let page = page.with(selection.form(&activity));
    let note = format!(
        "Gateways that report: {}. A request counts when it ends. A gap in a chart is a time of which nothing is known.",
        activity.pickers
    );
    let current = current_tables(&activity, non_empty(&selection.model));
    Ok(match history(&context, &selection).await {
        Ok(blocks) => page.with_all(blocks).with_all(current).with(Block::Note(note)).send(),
        Err(error) => page.with_all(current).refused(&error),
    })
}

async fn history(context: &RequestContext, selection: &Selection) -> Result<[Block; 2], ApiError> {
    let store = &context.hub.tenants.store;
    let filter = selection.filter()?;
    if authorize_path(context, &selection.team)?.is_some_and(|path| path.level() != Level::Team) {
        return Err(ApiError::Invalid("a team is written as ORG/TEAM"));
    }
    let groups = store.traffic_by(&filter, selection.by).await?;
    let everything = TrafficFilter { team: None, band: None, model: None, ..filter.clone() };
    let mut steps = store.traffic_over_time(&everything).await?;
    if filter.team.is_some() || filter.band.is_some() || filter.model.is_some() {
        // Traffic was recorded in these steps, so a step without a matching row counts as zero and not as a gap.
        steps = steps.into_keys().map(|at| (at, Sums::default())).collect();
        steps.extend(store.traffic_over_time(&filter).await?);
    }
    let title = format!("By {}, worst first", selection.by.name());
    let table = table(title, selection.by, groups, MAX_LISTED, &filter, |name| selection.narrowed_to(name));
    Ok([table.into(), Block::Charts(charts(&steps, &filter))])
}

/// Builds a table of the worst `max_rows` groups, ranked by unserved requests and then by requests that missed the SLO.
pub(super) fn table(
    mut title: String,
    split: Split,
    mut groups: Vec<(String, Sums)>,
    max_rows: usize,
    filter: &TrafficFilter,
    link: impl Fn(&str) -> String,
) -> Table {
    groups.sort_by_key(|(_, sums)| {
        Reverse((sums.unserved(), sums.requests - sums.invalid - sums.goodput, sums.requests))
    });
    if groups.len() > max_rows {
        title += &format!(" ({max_rows} of {})", count(groups.len()));
    }
    let from = field_time(filter.from);
    let to = field_time(filter.to);
    let row = |(name, sums): (String, Sums)| {
        let is_named = !name.is_empty() && name != OTHER;
        let row_or_filter = |dimension: Split, filter: &Option<String>| {
            if split == dimension { name.clone() } else { filter.clone().unwrap_or_default() }
        };
        let team = row_or_filter(Split::Team, &filter.team);
        let model = row_or_filter(Split::Model, &filter.model);
        // Single requests cannot be searched by band.
        let errors = |number: i64, status| {
            if number > 0 && is_named && split != Split::Band {
                let search = [("under", &*team), ("model", &model), ("status", status), ("from", &from), ("to", &to)];
                Cell::Count { text: count(number), href: url("/console/requests", &search) }
            } else {
                Cell::count(number)
            }
        };
        let name_cell = if is_named {
            Cell::Link { text: name.clone(), href: link(&name) }
        } else if name == OTHER {
            Cell::text("All others")
        } else if split == Split::Team {
            Cell::text("Without a valid key")
        } else {
            Cell::text("Not known")
        };
        vec![
            name_cell,
            Cell::count(sums.requests),
            errors(sums.failed, "failed"),
            errors(sums.shed, "no-room"),
            errors(sums.limited, "limit"),
            errors(sums.invalid, "invalid"),
            Cell::Number(percent(sums.goodput as f64 / sums.requests as f64)),
            Cell::number(sums.queue.quantile(0.95).map(latency)),
            Cell::number(sums.ttft.quantile(0.95).map(latency)),
            Cell::number(sums.cache_hits().map(percent)),
        ]
    };
    let first = ["Team", "Band", "Model"][split as usize];
    let headings = [
        first,
        "Requests",
        "Failed",
        "No room",
        "Over a limit",
        "Invalid",
        "Goodput",
        "Queued, p95",
        "First token, p95",
        "Cache hits",
    ];
    Table::new(title, &headings, groups.into_iter().take(max_rows).map(row), "No requests in this time.")
}

fn charts(steps: &BTreeMap<Millis, Sums>, filter: &TrafficFilter) -> Vec<Chart> {
    let times = Vec::from_iter((filter.from..filter.to).step_by(filter.step as usize));
    // The current step is incomplete, so its rate is taken over the time that has passed.
    let seconds = |at: Millis| ((now() - at).clamp(5000, filter.step) / 1000) as f64;
    let rate = |sum: fn(&Sums) -> i64| move |at| Some(sum(steps.get(&at)?) as f64 / seconds(at));
    let figure = |figure: fn(&Sums) -> Option<f64>| move |at| figure(steps.get(&at)?);
    vec![
        Chart::new("Requests a second", Unit::Count, &times)
            .line("All", rate(|sums| sums.requests))
            .line("Failed", rate(|sums| sums.failed))
            .line("No room", rate(|sums| sums.shed))
            .line("Over a limit", rate(|sums| sums.limited)),
        Chart::new("Goodput: requests answered within the SLO", Unit::Share, &times)
            .line("Share", figure(|sums| (sums.requests > 0).then(|| sums.goodput as f64 / sums.requests as f64))),
        Chart::new("Time in the queue", Unit::Millis, &times)
            .line("p50", figure(|sums| sums.queue.quantile(0.5)))
            .line("p95", figure(|sums| sums.queue.quantile(0.95))),
        Chart::new("Time to first token", Unit::Millis, &times)
            .line("p50", figure(|sums| sums.ttft.quantile(0.5)))
            .line("p95", figure(|sums| sums.ttft.quantile(0.95))),
        Chart::new("Output tokens a second", Unit::Count, &times).line("Tokens", rate(|sums| sums.completion_tokens)),
        Chart::new("Prompt tokens from a cache", Unit::Share, &times).line("Share", figure(Sums::cache_hits)),
    ]
}

/// The current queue depths and pool saturation, of the chosen model or of all.
fn current_tables(activity: &Activity, chosen: Option<String>) -> [Table; 2] {
    let is_shown = |name: &String| activity.pickers > 0 && chosen.as_ref().is_none_or(|only| only == name);
    let models = || activity.models.iter().filter(|(name, _)| is_shown(name));
    let link = |name: &String| Cell::Link {
        text: name.clone(),
        href: url("/console/traffic", &[("model", name), ("by", "team")]),
    };
    let queues = models().filter(|(_, model)| !model.queued.is_empty()).map(|(name, model)| {
        let depths = activity.bands.iter().map(|band| Cell::count(model.queued.get(band).unwrap_or(&0)));
        [link(name)].into_iter().chain(depths).collect()
    });
    let headings = Vec::from_iter(["Model"].into_iter().chain(activity.bands.iter().map(String::as_str)));
    let pools = models().flat_map(|(name, model)| {
        model
            .saturation
            .iter()
            .map(|(pool, share)| vec![link(name), Cell::text(pool), Cell::Meter(*share, percent(*share))])
    });
    let or_unknown = |text| if activity.pickers > 0 { text } else { "Unknown, since no gateway reports." };
    [
        Table::new("Queued now, by band", &headings, queues, or_unknown("No request is queued.")),
        Table::new("Pools now", &["Model", "Pool", "Saturation"], pools, or_unknown("No pool has a replica.")),
    ]
}
