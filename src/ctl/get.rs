//! `ctl get` and `ctl explain-placement`.

use std::{collections::BTreeMap, slice, time::SystemTime};

use anyhow::{Context, Result};
use llmgw_controller_core::{
    api::{List, endpoints},
    views::{
        BenchmarkView, GpuView, ModelView, NodeState, NodeView, PlacementView, PoolView, ReplicaView, ShardView,
        VerdictView,
    },
};
use serde::Serialize;

use super::{bench, client::Client};
use crate::{
    cli::{Kind, Output},
    discover::hardware_tables,
    table::{self, Column, joined, show},
};

const NODES: &[Column<NodeView>] = &[
    ("NAME", |node| show(&node.name)),
    ("STATE", |node| match node.cordon {
        Some(cordon) => format!("{},{}", node.state.name(), cordon.name()),
        None => show(&node.state),
    }),
    ("ADDRESS", |node| show(&node.address)),
    ("GPUS", gpu_classes),
    ("FREE", |node| node.gpus.iter().filter(|gpu| gpu.free).count().to_string()),
    ("FABRICS", |node| show(&node.fabrics)),
    ("REPLICAS", |node| node.replicas.len().to_string()),
    ("NOTES", node_notes),
];

const POOLS: &[Column<PoolView>] = &[
    ("NAME", |pool| show(&pool.name)),
    ("CLASS", |pool| show(&pool.gpu_class)),
    ("FABRIC", |pool| show(&pool.fabric)),
    ("NODES", |pool| pool.nodes.len().to_string()),
    ("GPUS", |pool| show(&pool.gpus)),
    ("FREE", |pool| show(&pool.free_gpus)),
    ("REPLICAS", |pool| show(&pool.replicas)),
    ("COST", |pool| show(&pool.relative_cost)),
    ("ORIGIN", |pool| if pool.implicit { "implicit" } else { "declared" }.into()),
];

const MODELS: &[Column<ModelView>] = &[
    ("NAME", |model| show(&model.name)),
    ("READY", |model| format!("{}/{}", model.ready, model.replicas)),
    ("SCALING", |model| show(&model.scaling.map(|range| format!("{}-{}", range.min, range.max)))),
    ("UP-TO-DATE", |model| show(&model.up_to_date)),
    ("EXTERNAL", |model| show(&model.endpoints)),
    ("HEALTH", |model| show(&model.health)),
    ("STATUS", |model| show(&model.status)),
    ("MESSAGE", |model| show(&model.message)),
];

const REPLICAS: &[Column<ReplicaView>] = &[
    ("NAME", |replica| show(&replica.name)),
    ("MODEL", |replica| show(&replica.model)),
    ("PROFILE", |replica| show(&replica.profile)),
    ("REVISION", |replica| show(&replica.revision) + if replica.up_to_date { "" } else { " (old)" }),
    ("STATE", |replica| show(&replica.state) + if replica.for_bench { " (bench)" } else { "" }),
    ("POOL", |replica| show(&replica.pool)),
    ("SHARDS", |replica| joined(replica.shards.iter().map(describe_shard), " ")),
    ("ENDPOINT", |replica| show(&replica.endpoint)),
    ("AGE", |replica| age(replica.created)),
];

const SHARDS: &[Column<ShardView>] = &[
    ("NODE", |shard| show(&shard.node)),
    ("STATE", |shard| show(&shard.state)),
    ("GPUS", |shard| show(&shard.gpu_indices)),
    ("HCAS", |shard| show(&shard.hcas)),
];

const VERDICTS: &[Column<VerdictView>] = &[
    ("PROFILE", |pool| show(&pool.profile)),
    ("POOL", |pool| show(&pool.pool)),
    ("VERDICT", |pool| show(&pool.verdict)),
    ("SHARDS", |pool| joined(pool.shards.iter().map(describe_shard), " ")),
    ("WHY", |pool| show(&pool.message)),
];

/// How `ctl get` shows one kind of thing.
struct Layout<T: 'static> {
    noun: &'static str,
    name_of: fn(&T) -> &str,
    columns: &'static [Column<T>],
    /// What follows the table when a single item is asked for.
    details: fn(&T) -> String,
}

impl<T: Serialize> Layout<T> {
    fn print(&self, items: Vec<T>, name: Option<&str>, output: Output) -> Result<()> {
        let Some(name) = name else {
            return output.print(&List { items }, |all| table::of(&all.items, self.columns));
        };
        let item = items.iter().find(|item| (self.name_of)(item) == name);
        let item = item.with_context(|| format!("no {} is named `{}`", self.noun, name.escape_debug()))?;
        output
            .print(item, |item| format!("{}\n{}", table::of(slice::from_ref(item), self.columns), (self.details)(item)))
    }
}

pub(super) async fn run(client: &Client, kind: Kind, name: Option<&str>, output: Output) -> Result<()> {
    match kind {
        Kind::Nodes => {
            let details = |node: &NodeView| hardware_tables(&node.gpus, &node.ports);
            let layout = Layout::<NodeView> { noun: "node", name_of: |node| &node.name, columns: NODES, details };
            layout.print(client.list(endpoints::LIST_NODES).await?, name, output)
        }
        Kind::Pools => {
            let details = |pool: &PoolView| format!("Nodes: {}\n", show(&pool.nodes));
            let layout = Layout::<PoolView> { noun: "pool", name_of: |pool| &pool.name, columns: POOLS, details };
            layout.print(client.list(endpoints::LIST_POOLS).await?, name, output)
        }
        Kind::Models => {
            let details = |model: &ModelView| revisions(model) + &last_failure(model);
            let layout = Layout::<ModelView> { noun: "model", name_of: |model| &model.name, columns: MODELS, details };
            layout.print(client.list(endpoints::LIST_MODELS).await?, name, output)
        }
        Kind::Replicas => {
            let details = |replica: &ReplicaView| table::of(&replica.shards, SHARDS);
            let layout =
                Layout::<ReplicaView> { noun: "replica", name_of: |replica| &replica.name, columns: REPLICAS, details };
            layout.print(client.list(endpoints::LIST_REPLICAS).await?, name, output)
        }
        Kind::Benchmarks => {
            let layout = Layout::<BenchmarkView> {
                noun: "benchmark",
                name_of: |benchmark| &benchmark.name,
                columns: bench::COLUMNS,
                details: bench::describe,
            };
            layout.print(client.list(endpoints::LIST_BENCHMARKS).await?, name, output)
        }
    }
}

pub(super) async fn placement(client: &Client, model: &str, output: Output) -> Result<()> {
    output.print(&client.call_on(endpoints::EXPLAIN_PLACEMENT, model, &()).await?, describe_placement)
}

fn describe_placement(PlacementView { model, pools }: &PlacementView) -> String {
    let name = show(&model.name);
    if pools.is_empty() {
        return format!("{name} has no profiles, so nothing is placed for it.\n");
    }
    let state =
        format!("{name} is {}, with {} of {} replicas ready.", show(&model.status), model.ready, model.replicas);
    format!("{state} For one more:\n\n{}", table::of(pools, VERDICTS))
}

fn gpu_classes(node: &NodeView) -> String {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for view in &node.gpus {
        *counts.entry(show(&view.gpu.class)).or_default() += 1;
    }
    joined(counts.iter().map(|(class, count)| format!("{count} x {class}")), ", ")
}

fn node_notes(node: &NodeView) -> String {
    let count = |what: &str, holds: fn(&GpuView) -> bool| {
        let count = node.gpus.iter().filter(|view| holds(view)).count();
        (count > 0).then(|| format!("{count} {what}"))
    };
    let notes = [
        (node.hardware_source == "simulated").then(|| "simulated".into()),
        (node.state == NodeState::Ready && node.pools.is_empty()).then(|| "in no pool".into()),
        count("unschedulable", |view| !view.gpu.schedulable),
        count("quarantined", |view| view.quarantined_until.is_some()),
        count("used by others", |view| view.gpu.busy && view.replica.is_none()),
        node.probe_error.as_ref().map(|error| format!("probe failed: {}", show(error))),
    ];
    let mismatches = node.fabric_mismatches.iter().map(|(fabric, why)| format!("not on {fabric}: {}", show(why)));
    joined(notes.into_iter().flatten().chain(mismatches), "; ")
}

/// Such as `node-a:0-3`, or `node-a:x4` where the kubelet chooses the GPUs.
fn describe_shard(shard: &ShardView) -> String {
    let node = show(&shard.node);
    match shard.gpu_indices[..] {
        [] if shard.gpu_count > 0 => format!("{node}:x{}", shard.gpu_count),
        [] => node,
        [first, _, .., last] if last as usize + 1 == first as usize + shard.gpu_indices.len() => {
            format!("{node}:{first}-{last}")
        }
        _ => format!("{node}:{}", show(&shard.gpu_indices)),
    }
}

fn revisions(model: &ModelView) -> String {
    let line = |(source, revision)| format!("Weights: {} is revision {}\n", show(source), show(revision));
    model.revisions.iter().map(line).collect()
}

fn last_failure(model: &ModelView) -> String {
    let Some(failure) = &model.last_failure else { return "No replica has failed.\n".into() };
    let [replica, node, message] = [&failure.replica, &failure.node, &failure.message].map(show);
    let tail: String = failure.log_tail.iter().map(|line| format!("  {}\n", show(line))).collect();
    format!("Last failure: {replica} on {node}, {} ago: {message}\n{tail}", age(failure.at))
}

/// `since` is in seconds since the Unix epoch.
pub(super) fn age(since: u64) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    match now.saturating_sub(since) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
