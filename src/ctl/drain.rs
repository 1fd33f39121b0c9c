//! `ctl drain`, and what it and `ctl cordon` say beforehand.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use llmgw_controller_core::{
    Cordon, DrainPreview,
    api::{DrainQuery, PreviewQuery, endpoints},
    views::{CordonState, NodeView, ReplicaState, ReplicaView},
};

use super::client::{Client, ClientError};
use crate::{
    cli::{DrainArgs, Output},
    table::{joined, show},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) async fn run(client: &Client, args: &DrainArgs, output: Output) -> Result<()> {
    let name = args.node.trim();
    let cordon = if args.force { Cordon::Forced } else { Cordon::Draining };
    if args.dry_run {
        return print_preview(client, name, cordon, output).await;
    }
    let stops_a_model = announce(client, name, cordon).await?;
    if stops_a_model && !args.yes && io::stdin().is_terminal() && io::stderr().is_terminal() {
        eprint!("Drain {name} all the same? [y/N] ");
        let reply = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(matches!(&*reply.trim().to_lowercase(), "y" | "yes"), "the node was not drained");
    }
    client.call_on(endpoints::DRAIN_NODE, name, &DrainQuery { force: args.force }).await?;
    let started = Instant::now();
    let mut last_reported = String::new();
    loop {
        let nodes = client.list(endpoints::LIST_NODES).await?;
        let node = nodes.iter().find(|node| node.name == name).context("the node was deleted")?;
        if node.cordon == Some(CordonState::Drained) || args.timeout.is_zero() {
            return output.print(node, |node| format!("node {name} {}\n", show(&node.cordon).to_lowercase()));
        }
        ensure!(node.cordon == Some(CordonState::Draining), "the node was uncordoned meanwhile");
        let waiting = waiting_for(client, node).await?;
        ensure!(started.elapsed() < args.timeout, "the node is still draining, and will go on: waiting for {waiting}");
        if waiting != last_reported {
            eprintln!("waiting for {waiting}");
            last_reported = waiting;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub(super) async fn print_preview(client: &Client, node: &str, cordon: Cordon, output: Output) -> Result<()> {
    output.print(&preview(client, node, cordon).await?, describe)
}

/// Says what will happen. Returns whether some Model may stop answering.
pub(super) async fn announce(client: &Client, node: &str, cordon: Cordon) -> Result<bool> {
    match preview(client, node, cordon).await {
        Ok(preview) => {
            eprint!("{}", describe(&preview));
            Ok(!preview.models_stopped.is_empty())
        }
        Err(ClientError::Refused { code, message }) if code != "starting" => Err(anyhow!(message)),
        // The command itself may still work, and otherwise says why not.
        Err(_) => {
            eprintln!("warning: the controller cannot tell now what will move or stop");
            Ok(true)
        }
    }
}

async fn preview(client: &Client, node: &str, cordon: Cordon) -> Result<DrainPreview, ClientError> {
    client.call_on(endpoints::PREVIEW_DRAIN, node, &PreviewQuery { cordon }).await
}

fn describe(preview: &DrainPreview) -> String {
    let mut text = String::new();
    for replica in &preview.replicas {
        text += &format!("{}: {}\n", show(&replica.name), show(&replica.message));
    }
    for model in &preview.models_stopped {
        text += &format!("warning: the model {} will have no replica left, and will stop answering\n", show(model));
    }
    if text.is_empty() { "the node has no replicas\n".into() } else { text }
}

/// Names the replicas that are still on the node, each with the reason.
async fn waiting_for(client: &Client, node: &NodeView) -> Result<String> {
    let replicas = client.list(endpoints::LIST_REPLICAS).await?;
    let models = client.list(endpoints::LIST_MODELS).await?;
    let describe = |replica: &ReplicaView| {
        let model = models.iter().find(|model| model.name == replica.model);
        let why = match model.and_then(|model| model.message.as_ref()) {
            _ if replica.state != ReplicaState::Ready => replica.state.name().to_lowercase(),
            Some(message) => show(message),
            None => "its replacement is starting".into(),
        };
        format!("{} ({why})", show(&replica.name))
    };
    Ok(joined(replicas.iter().filter(|replica| node.replicas.contains(&replica.name)).map(describe), ", "))
}
