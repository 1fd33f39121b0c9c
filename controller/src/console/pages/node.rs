//! A node's page, and cordoning, draining and uncordoning the node.

use axum::Extension;
use llmgw_controller_core::{
    AdminError, Cordon,
    views::{CordonState, GpuView, NodeState, NodeView, ReplicaView},
};
use llmgw_fleet::Port;
use serde::Deserialize;

use super::{
    ContextExtension, Named, Posted, change_fleet,
    fleet::{by_name, holders, warning},
    models::replica_table,
};
use crate::{
    console::{
        blocks::{Block, Button, Cell, Table, Tone},
        formatting::{rate, sentence, url},
        guard::RequestContext,
        page::{Page, PageResult, done},
    },
    handler::Params,
};

const PATH: &str = "/console/node";

#[derive(Deserialize)]
pub(in crate::console) struct NodeForm {
    name: String,
    act: NodeAction,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum NodeAction {
    Cordon,
    Drain,
    Uncordon,
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<Named>) -> PageResult {
    let node = find(&context, &query?.name)?;
    let mut replicas = context.hub.read(|fleet, _| fleet.replica_views());
    replicas.retain(|replica| node.replicas.contains(&replica.name));
    let labels = Vec::from_iter(node.labels.iter().map(|(name, value)| format!("{name}={value}")));
    let facts = vec![
        ("Agent", Cell::state(node.state.name())),
        ("For new replicas", node.cordon.map_or(Cell::text("Open"), |cordon| Cell::state(cordon.name()))),
        ("Address", Cell::maybe(node.address)),
        ("Version", Cell::maybe(node.version.as_ref())),
        ("Hardware from", Cell::text(&node.hardware_source)),
        ("Driver", Cell::maybe(node.driver_version.as_ref())),
        ("Fabrics", Cell::text(node.fabrics.join(", "))),
        ("Pools", Cell::text(node.pools.join(", "))),
        ("Labels", Cell::text(labels.join(", "))),
        ("Cached weights", Cell::text(node.cached_weights.join(", "))),
    ];
    let gpus = node.gpus.iter().zip(holders(&node, &by_name(&replicas))).map(gpu_row);
    let is_counted =
        replicas.iter().flat_map(|replica| &replica.shards).any(|shard| shard.gpus.len() < shard.gpu_count);
    let caveat = "The kubelet chooses the cards here, so a replica has this many, but perhaps not these.";
    let mut page = Page::live(&context, format!("Node {}", node.name));
    let (stale_notice, when_empty) = match (node.state, &node.address) {
        (NodeState::Ready, _) => (None, "None."),
        (_, Some(_)) => (Some("its agent does not report, so this is what it last said".to_owned()), "None."),
        (_, None) => (Some("its agent has not reported to this controller".to_owned()), "Unknown."),
    };
    page.lead = stale_notice.or_else(|| warning(&node)).map(|warning| sentence(&warning));
    Ok(page
        .with_all(controls(&node))
        .with(Block::Facts(facts))
        .with(replica_table(&context, &replicas))
        .with(Table::new(
            "GPUs",
            &["GPU", "Card", "Use", "Memory", "Temperature", "Nearest adapters"],
            gpus,
            when_empty,
        ))
        .with_all(is_counted.then(|| Block::Note(caveat.into())))
        .with(Table::new(
            "Network ports",
            &["Port", "State", "Fabric", "Gb/s"],
            node.ports.iter().map(port_row),
            when_empty,
        ))
        .send())
}

pub(in crate::console) async fn change(Extension(context): ContextExtension, form: Posted<NodeForm>) -> PageResult {
    let NodeForm { name, act } = form?.0;
    find(&context, &name)?;
    let (verb, cordon) = match act {
        NodeAction::Cordon => ("cordon", Some(Cordon::Closed)),
        NodeAction::Drain => ("drain", Some(Cordon::Draining)),
        NodeAction::Uncordon => ("uncordon", None),
    };
    let changed = change_fleet(&context, format!("node.{verb}"), &name, |fleet| match cordon {
        Some(cordon) => fleet.cordon(&name, cordon),
        None => fleet.uncordon(&name),
    });
    changed.await?;
    Ok(done(PATH, &[("name", &name)], verb))
}

fn find(context: &RequestContext, name: &str) -> Result<NodeView, AdminError> {
    context.hub.read(|fleet, _| fleet.node_view(name)).ok_or_else(|| AdminError::UnknownNode(name.into()))
}

/// The node's action controls. Cordon and Drain link to a preview page, while Uncordon acts at once.
fn controls(node: &NodeView) -> [Block; 2] {
    let link = |label: &str, act| (format!("{label}…"), url("/console/drain", &[("name", &node.name), ("act", act)]));
    let links = [
        node.cordon.is_none().then(|| link("Cordon", "cordon")),
        matches!(node.cordon, None | Some(CordonState::Cordoned)).then(|| link("Drain", "drain")),
    ];
    let is_quarantined = node.gpus.iter().any(|gpu| gpu.quarantined_until.is_some());
    let values = vec![("name", node.name.clone()), ("act", "uncordon".into())];
    let uncordon = Button { label: "Uncordon", action: PATH, values, question: None };
    let buttons = Vec::from_iter((node.cordon.is_some() || is_quarantined).then_some(uncordon));
    [Block::Links(links.into_iter().flatten().collect()), Block::Buttons(buttons)]
}

fn gpu_row((view, holder): (&GpuView, Option<&ReplicaView>)) -> Vec<Cell> {
    let gpu = &view.gpu;
    let purpose = match (holder, view.fault()) {
        (Some(replica), _) => Cell::link("/console/replica", &replica.name),
        (None, Some(why)) => Cell::Badge(why.into(), Tone::Bad),
        (None, None) if view.free => Cell::state("Free"),
        (None, None) => Cell::text(if gpu.busy { "Something else" } else { "Not on offer" }),
    };
    let gib = |mib: u64| rate(mib as f64 / 1024.0);
    let memory = gpu.memory_used_mib.map_or(Cell::text(format!("{} GiB", gib(gpu.memory_mib))), |used| {
        Cell::Meter(used as f64 / gpu.memory_mib.max(1) as f64, format!("{} of {} GiB", gib(used), gib(gpu.memory_mib)))
    });
    let heat = Cell::maybe(gpu.temperature_c.map(|degrees| format!("{degrees} °C")));
    vec![Cell::text(gpu.index), Cell::text(&gpu.name), purpose, memory, heat, Cell::text(gpu.nearest_hcas.join(", "))]
}

fn port_row(port: &Port) -> Vec<Cell> {
    let state = match &port.excluded {
        Some(why) => Cell::Badge(why.clone(), Tone::Plain),
        None if port.active => Cell::state("Active"),
        None => Cell::Badge("Down".into(), Tone::Bad),
    };
    let name = Cell::text(format!("{}:{}", port.hca, port.port));
    vec![name, state, Cell::maybe(port.fabric.as_ref()), Cell::number(port.rate_gbps.map(rate))]
}
