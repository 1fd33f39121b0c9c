//! Models with their rollouts and placement, and a replica with its log.

use axum::{Extension, extract::Query};
use llmgw_controller_core::{
    AdminError, Fleet, Health,
    api::LogQuery,
    views::{ModelView, PlacementView, ReplicaView, VerdictView},
};
use llmgw_tenancy::Millis;
use serde::Deserialize;

use super::{ContextExtension, Named, Posted, change_fleet};
use crate::{
    console::{
        blocks::{Block, Button, Cell, Table, Tone, paged},
        formatting::{NOTHING, ago, count, rate, sentence, time, url},
        guard::RequestContext,
        page::{Page, PageResult, done},
    },
    handler::{Params, read_log},
    insight::current_activity,
    state::tenants::now,
};

const PATH: &str = "/console/model";
const PER_PAGE: usize = 100;

#[derive(Deserialize)]
pub(in crate::console) struct DetailQuery {
    name: String,
    page: Option<usize>,
    #[serde(default)]
    rank: usize,
}

pub(in crate::console) async fn list(Extension(context): ContextExtension) -> PageResult {
    let row = |model: ModelView| {
        vec![
            Cell::link(PATH, &model.name),
            Cell::state(model.health.name()),
            status(&model),
            of_wanted(model.ready, &model),
            of_wanted(model.up_to_date, &model),
            Cell::count(model.endpoints),
            Cell::Number(rate(model.load)),
            Cell::Prose(model.message.as_deref().map_or(NOTHING.into(), sentence)),
        ]
    };
    let headings = ["Model", "Health", "Status", "Replicas ready", "Up to date", "Outside engines", "Load", "Why"];
    let mut models = context.hub.read(Fleet::model_views);
    models.sort_by_key(|model| model.health.min(Health::Idle));
    let rows = models.into_iter().map(row);
    Ok(Page::live(&context, "Models").with(Table::new("", &headings, rows, "There are no Model resources yet.")).send())
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<DetailQuery>) -> PageResult {
    let Query(DetailQuery { name, page: number, .. }) = query?;
    let (placement, mut replicas) =
        context.hub.read(|fleet, now| (fleet.explain_placement(&name, now), fleet.replica_views()));
    let PlacementView { model, pools } = placement?;
    replicas.retain(|replica| replica.model == name);
    let (replicas, pager) = paged(replicas, PER_PAGE, number, |page| url(PATH, &[("name", &name), ("page", page)]));
    let traffic = url("/console/traffic", &[("model", &model.served_name)]);
    let errors = url("/console/requests", &[("model", &model.served_name), ("status", "error")]);
    let facts = vec![
        ("Health", Cell::state(model.health.name())),
        ("Status", status(&model)),
        ("Traffic, served as", Cell::Link { text: model.served_name.clone(), href: traffic }),
        ("Requests", Cell::Link { text: "Those with errors".into(), href: errors }),
        ("Replicas ready", of_wanted(model.ready, &model)),
        ("Up to date", of_wanted(model.up_to_date, &model)),
        ("Generation", Cell::text(format!("{} ({} acted on)", model.generation, model.observed_generation))),
        ("Scaling", Cell::maybe(model.scaling.map(|scaling| format!("{} to {} replicas", scaling.min, scaling.max)))),
        ("Priority", Cell::text(model.priority)),
        ("Outside engines", Cell::text(model.endpoints)),
        ("Next try", Cell::maybe(model.retry_at.map(|at| time(seconds_to_millis(at))))),
    ];
    let retry = Button { label: "Try again now", action: PATH, values: vec![("name", name.clone())], question: None };
    let failure = model.last_failure.as_ref().map(|failure| {
        let replica = &failure.replica;
        let node = &failure.node;
        let when = ago(seconds_to_millis(failure.at), now());
        let lines = [&[failure.message.clone(), String::new()], &failure.log_tail[..]].concat();
        Block::Log { heading: format!("Last failure: {replica} on {node}, {when}"), text: lines.join("\n") }
    });
    // Nodes that have not reported yet would count as nodes without room.
    let (pools, no_verdict) = if context.hub.read(|fleet, _| fleet.has_settled()) {
        (pools, "It has no profiles.")
    } else {
        (Vec::new(), "Unknown, while the controller waits for agents.")
    };
    let headings = ["Profile", "Pool", "Verdict", "Why, or where"];
    let rows = pools.iter().map(verdict_row);
    let mut page = Page::live(&context, format!("Model {name}"));
    page.lead = model.message.as_deref().map(sentence);
    Ok(page
        .with_all(failure.is_some().then(|| Block::Buttons(vec![retry])))
        .with(Block::Facts(facts))
        .with(replica_table(&context, &replicas))
        .with_all(pager)
        .with(Table::new("Where one more replica would go", &headings, rows, no_verdict))
        .with_all(failure)
        .send())
}

pub(in crate::console) async fn retry(Extension(context): ContextExtension, form: Posted<Named>) -> PageResult {
    let Named { name } = form?.0;
    if !context.hub.read(Fleet::model_views).iter().any(|model| model.name == name) {
        return Err(AdminError::UnknownModel(name).into());
    }
    change_fleet(&context, "model.retry".into(), &name, |fleet| fleet.retry(&name)).await?;
    Ok(done(PATH, &[("name", &name)], "retry"))
}

pub(in crate::console) async fn replica(
    Extension(context): ContextExtension,
    query: Params<DetailQuery>,
) -> PageResult {
    let Query(DetailQuery { name, rank, .. }) = query?;
    let replica = context.hub.read(|fleet, _| fleet.replica_views()).into_iter().find(|replica| replica.name == name);
    let replica = replica.ok_or_else(|| AdminError::UnknownReplica(name.clone()))?;
    let facts = vec![
        ("State", Cell::state(replica.state.name())),
        ("Model", Cell::link(PATH, &replica.model)),
        ("Profile", Cell::text(&replica.profile)),
        ("Engine", Cell::text(format!("{} {}", replica.engine, replica.engine_version.as_deref().unwrap_or_default()))),
        ("Pool", Cell::text(&replica.pool)),
        ("Fabric", Cell::maybe(replica.fabric.as_ref())),
        ("Endpoint", Cell::maybe(replica.endpoint)),
        ("Started", Cell::text(time(seconds_to_millis(replica.created)))),
    ];
    let shards = replica.shards.iter().enumerate().map(|(rank, shard)| {
        let cards = Vec::from_iter(shard.gpu_indices.iter().map(u32::to_string)).join(", ");
        let href = url("/console/replica", &[("name", &name), ("rank", &rank.to_string())]);
        vec![
            Cell::Link { text: format!("Rank {rank}"), href },
            Cell::link("/console/node", &shard.node),
            Cell::state(&shard.state.map_or("Unknown".into(), |state| format!("{state:?}"))),
            Cell::text(shard.gpu_count),
            Cell::text(cards),
            Cell::text(shard.hcas.join(", ")),
        ]
    });
    let shards = Table::new("Shards", &["Log", "Node", "State", "GPUs", "Cards", "Adapters"], shards, "");
    let log = match read_log(&context.hub, name.clone(), LogQuery { rank, tail: None, cursor: None }).await {
        Ok(log) => Block::Log { heading: format!("The last lines of rank {rank}"), text: log.lines.join("\n") },
        Err(error) => Block::Note(format!("There is no log: {error}.")),
    };
    Ok(Page::live(&context, format!("Replica {name}")).with(Block::Facts(facts)).with(shards).with(log).send())
}

pub(super) fn replica_table(context: &RequestContext, replicas: &[ReplicaView]) -> Table {
    let activity = current_activity(&context.hub);
    let row = |replica: &ReplicaView| {
        vec![
            Cell::link("/console/replica", &replica.name),
            Cell::state(replica.state.name()),
            if replica.up_to_date { Cell::text("Current") } else { Cell::Badge("Outdated".into(), Tone::Busy) },
            Cell::text(&replica.pool),
            Cell::text(Vec::from_iter(replica.shards.iter().map(|shard| &*shard.node)).join(", ")),
            Cell::text(ago(seconds_to_millis(replica.created), now())),
            Cell::number(
                (activity.pickers > 0)
                    .then(|| count(activity.endpoints.get(&replica.name).map_or(0, |endpoint| endpoint.inflight))),
            ),
        ]
    };
    let headings = ["Replica", "State", "Revision", "Pool", "Nodes", "Started", "In flight"];
    Table::new("Replicas", &headings, replicas.iter().map(row), "None.")
}

fn status(model: &ModelView) -> Cell {
    Cell::text(format!("{:?}", model.status))
}

fn of_wanted(number: u32, model: &ModelView) -> Cell {
    Cell::text(format!("{number} of {}", model.replicas))
}

fn verdict_row(verdict: &VerdictView) -> Vec<Cell> {
    let nodes = Vec::from_iter(verdict.shards.iter().map(|shard| &*shard.node)).join(", ");
    let parts = [Some(nodes).filter(|nodes| !nodes.is_empty()), verdict.message.clone()];
    let why = Cell::Prose(Vec::from_iter(parts.into_iter().flatten()).join(": "));
    vec![Cell::text(&verdict.profile), Cell::maybe(verdict.pool.as_ref()), Cell::state(verdict.verdict.name()), why]
}

fn seconds_to_millis(since_epoch: u64) -> Millis {
    llmgw_tenancy::millis(std::time::Duration::from_secs(since_epoch))
}
