//! The fleet page: a diagram of the fabrics, their nodes, and the replica on each GPU.

use std::collections::{BTreeMap, BTreeSet};

use axum::{Extension, extract::Query};
use llmgw_controller_core::views::{GpuView, NodeState, NodeView, ReplicaState, ReplicaView};
use serde::Deserialize;

use super::ContextExtension;
use crate::{
    console::{
        blocks::{Block, Field, Form, Tone, paged},
        formatting::{UNKNOWN, count, part_of, url},
        page::{Page, PageResult},
    },
    handler::Params,
};

/// With more nodes than this, the node cards are paginated below a compact map of all matching nodes.
const PER_PAGE: usize = 60;
/// Must match the number of columns of `.gpus` in `console.css`.
const GPUS_PER_ROW: usize = 8;
const COLOURS: usize = 8;
const VIEWS: [(&str, &str); 3] = [("", "All"), ("trouble", "In trouble or closed"), ("free", "With free GPUs")];

pub(in crate::console) struct FleetDiagram {
    /// Every node, by fabric, if they do not fit on one page.
    pub(in crate::console) map: Vec<(String, Vec<NodeDot>)>,
    pub(in crate::console) fabrics: Vec<(String, Vec<NodeCard>)>,
}

pub(in crate::console) struct NodeDot {
    pub(in crate::console) href: String,
    pub(in crate::console) hint: String,
    pub(in crate::console) class: &'static str,
}

pub(in crate::console) struct NodeCard {
    pub(in crate::console) name: String,
    pub(in crate::console) href: String,
    pub(in crate::console) state: &'static str,
    pub(in crate::console) tone: Tone,
    pub(in crate::console) hardware: String,
    pub(in crate::console) warning: Option<String>,
    pub(in crate::console) runs: Vec<GpuGroup>,
}

/// Adjacent GPUs with the same use, drawn as one box. `gpus` is empty for a replica that runs on CPUs.
pub(in crate::console) struct GpuGroup {
    pub(in crate::console) label: String,
    pub(in crate::console) hint: String,
    pub(in crate::console) href: Option<String>,
    pub(in crate::console) class: String,
    pub(in crate::console) gpus: Vec<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct Search {
    find: String,
    view: String,
    page: Option<usize>,
}

type Replicas<'a> = BTreeMap<&'a str, &'a ReplicaView>;

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<Search>) -> PageResult {
    let Query(Search { find, view, page: number }) = query?;
    let (mut nodes, replicas) = context.hub.read(|fleet, _| (fleet.node_views(), fleet.replica_views()));
    nodes.sort_by_cached_key(|node| (node.fabrics.is_empty(), node.fabrics.clone()));

    let search_text = find.trim().to_lowercase();
    let found = Vec::from_iter(nodes.iter().filter(|node| is_in_view(node, &view) && mentions(node, &search_text)));
    let map = if found.len() > PER_PAGE { by_fabric(&found, dot) } else { Vec::new() };
    let link = |number: &str| url("/console/fleet", &[("find", &find), ("view", &view), ("page", number)]);
    let (shown, pager) = paged(found, PER_PAGE, number, link);

    let body = if nodes.is_empty() {
        Block::Note("No agent has connected yet.".into())
    } else if shown.is_empty() {
        Block::Note("No node matches.".into())
    } else {
        Block::Fleet(FleetDiagram { map, fabrics: cards_by_fabric(&shown, &replicas) })
    };
    let fields = vec![Field::text("find", "Node, pool or model", &find), Field::choice("view", "Nodes", &view, VIEWS)];
    Ok(Page::live(&context, "Fleet")
        .with(stats(&nodes, &replicas))
        .with(Form::filter(fields))
        .with(body)
        .with_all(pager)
        .send())
}

fn stats(nodes: &[NodeView], replicas: &[ReplicaView]) -> Block {
    let connected = nodes.iter().filter(|node| node.state == NodeState::Ready).count();
    let unhealthy = nodes.iter().filter(|node| tone(node) == Tone::Bad).count();
    let ready = replicas.iter().filter(|replica| replica.state == ReplicaState::Ready).count();
    let gpus = || nodes.iter().flat_map(|node| &node.gpus);
    let is_waiting_for_agents = nodes.iter().any(|node| node.state == NodeState::Unknown);
    let free_gpus = if is_waiting_for_agents {
        UNKNOWN.to_owned()
    } else {
        part_of(gpus().filter(|gpu| gpu.free).count(), gpus().count())
    };
    Block::Stats(vec![
        ("Nodes connected", part_of(connected, nodes.len())),
        ("GPUs free", free_gpus),
        ("Replicas ready", part_of(ready, replicas.len())),
        ("Nodes in trouble", count(unhealthy)),
    ])
}

/// `view` is one of [`VIEWS`].
fn is_in_view(node: &NodeView, view: &str) -> bool {
    match view {
        "trouble" => tone(node) != Tone::Good,
        "free" => node.gpus.iter().any(|gpu| gpu.free),
        _ => true,
    }
}

/// Whether the node's name, fabrics, pools, replicas or GPU class contain `text`, which must be in lower case.
fn mentions(node: &NodeView, text: &str) -> bool {
    let class = node.gpus.first().map(|gpu| &gpu.gpu.class);
    let mut words = [&node.name].into_iter().chain(&node.fabrics).chain(&node.pools).chain(&node.replicas).chain(class);
    words.any(|word| word.to_lowercase().contains(text))
}

/// Draws a card for each node. A model has the same colour on every card.
fn cards_by_fabric(nodes: &[&NodeView], replicas: &[ReplicaView]) -> Vec<(String, Vec<NodeCard>)> {
    let by_name = by_name(replicas);
    let models = BTreeSet::from_iter(replicas.iter().map(|replica| &*replica.model));
    let colour = |model: &str| format!("m{}", models.range(..model).count() % COLOURS);
    by_fabric(nodes, |node| card(node, &by_name, &colour))
}

pub(super) fn by_name(replicas: &[ReplicaView]) -> Replicas<'_> {
    replicas.iter().map(|replica| (&*replica.name, replica)).collect()
}

/// Returns the replica on each of the node's GPUs. If the kubelet chooses the GPUs, only each replica's GPU count is
/// known, so the replicas are assigned to the busy GPUs in order.
pub(super) fn holders<'a>(node: &NodeView, replicas: &Replicas<'a>) -> Vec<Option<&'a ReplicaView>> {
    let on_node = node.replicas.iter().filter_map(|name| replicas.get(&**name).copied());
    let mut counted = on_node.flat_map(|replica| {
        let shards = replica.shards.iter().filter(|shard| shard.node == node.name && shard.gpus.is_empty());
        std::iter::repeat_n(replica, shards.map(|shard| shard.gpu_count).sum())
    });
    let holder = |gpu: &GpuView| match &gpu.replica {
        Some(name) => replicas.get(&**name).copied(),
        None if gpu.free || gpu.fault().is_some() => None,
        None => counted.next(),
    };
    node.gpus.iter().map(holder).collect()
}

pub(super) fn warning(node: &NodeView) -> Option<String> {
    let mismatch = node.fabric_mismatches.iter().next().map(|(fabric, why)| format!("Not on {fabric}: {why}"));
    let faulty = || node.gpus.iter().find_map(|gpu| Some(format!("GPU {}: {}", gpu.gpu.index, gpu.fault()?)));
    node.probe_error.clone().or(mismatch).or_else(faulty)
}

fn state(node: &NodeView) -> &'static str {
    match node.cordon {
        Some(cordon) if node.state == NodeState::Ready => cordon.name(),
        _ => node.state.name(),
    }
}

fn tone(node: &NodeView) -> Tone {
    if warning(node).is_some() { Tone::Bad } else { Tone::of(state(node)) }
}

fn by_fabric<T>(nodes: &[&NodeView], draw: impl Fn(&NodeView) -> T) -> Vec<(String, Vec<T>)> {
    let title = |fabrics: &[String]| match fabrics {
        [] => "No known fabric".into(),
        all => format!("Fabric {}", all.join(" and ")),
    };
    let groups = nodes.chunk_by(|a, b| a.fabrics == b.fabrics);
    groups.map(|group| (title(&group[0].fabrics), group.iter().map(|node| draw(node)).collect())).collect()
}

fn dot(node: &NodeView) -> NodeDot {
    let free = node.gpus.iter().filter(|gpu| gpu.free).count();
    let class = match tone(node) {
        Tone::Bad => "bad",
        Tone::Busy => "busy",
        Tone::Plain => "plain",
        _ if node.replicas.is_empty() => "idle",
        _ if free > 0 => "part",
        _ => "full",
    };
    let hint = format!("{}: {}, {free} of {} GPUs free", node.name, state(node), node.gpus.len());
    NodeDot { href: url("/console/node", &[("name", &node.name)]), hint, class }
}

fn card(node: &NodeView, replicas: &Replicas<'_>, colour: &impl Fn(&str) -> String) -> NodeCard {
    let of_replica = |replica: &ReplicaView| {
        let model = &replica.model;
        let nodes = replica.shards.len();
        GpuGroup {
            label: match replica.state {
                ReplicaState::Ready if nodes > 1 => format!("{model}, on {nodes} nodes"),
                ReplicaState::Ready => model.clone(),
                state => format!("{model} ({})", state.name()),
            },
            hint: format!("{}: {}", replica.name, replica.state.name()),
            href: Some(url("/console/replica", &[("name", &replica.name)])),
            class: colour(model) + if replica.state == ReplicaState::Ready { "" } else { " unready" },
            gpus: Vec::new(),
        }
    };
    let unused = |gpu: &GpuView| {
        let (label, class, hint) = match gpu.fault() {
            Some(why) => ("fault", "faulty", why),
            None if gpu.free => ("free", "free", "Free"),
            None if gpu.gpu.busy => ("other", "closed", "In use by something else"),
            None => ("closed", "closed", "Not on offer: the node is closed or away, or the GPU is in no pool"),
        };
        GpuGroup { label: label.into(), hint: hint.into(), href: None, class: class.into(), gpus: Vec::new() }
    };
    let holders = holders(node, replicas);
    let mut runs = Vec::<GpuGroup>::new();
    for (place, (gpu, holder)) in node.gpus.iter().zip(&holders).enumerate() {
        let run = holder.map_or_else(|| unused(gpu), of_replica);
        match runs.last_mut().filter(|last| last.hint == run.hint && place % GPUS_PER_ROW > 0) {
            Some(last) => last.gpus.push(gpu.gpu.index),
            None => runs.push(GpuGroup { gpus: vec![gpu.gpu.index], ..run }),
        }
    }
    let is_drawn = |name: &&String| holders.iter().flatten().any(|holder| holder.name == **name);
    let on_cpus = node.replicas.iter().filter(|name| !is_drawn(name)).filter_map(|name| replicas.get(&**name));
    runs.extend(on_cpus.copied().map(of_replica));
    NodeCard {
        name: node.name.clone(),
        href: url("/console/node", &[("name", &node.name)]),
        state: state(node),
        tone: Tone::of(state(node)),
        hardware: hardware(node),
        warning: warning(node),
        runs,
    }
}

/// Describes the node's GPUs, as in `8 × h100-80g`.
fn hardware(node: &NodeView) -> String {
    if node.address.is_none() {
        return "Its hardware is unknown until its agent reports".to_owned();
    }
    if node.gpus.is_empty() {
        return "No GPUs".to_owned();
    }
    let classes = node.gpus.chunk_by(|a, b| a.gpu.class == b.gpu.class);
    let classes = Vec::from_iter(classes.map(|alike| format!("{} × {}", alike.len(), alike[0].gpu.class)));
    let simulated = if node.hardware_source == "simulated" { ", simulated" } else { "" };
    classes.join(", ") + simulated
}
