//! The page that previews the effects of cordoning or draining a node.

use axum::{Extension, extract::Query};
use llmgw_controller_core::{AdminError, Cordon, DrainPreview, ReplicaDrainPreview};
use serde::Deserialize;

use super::ContextExtension;
use crate::{
    console::{
        blocks::{Block, Button, Cell, Table, Tone},
        formatting::{sentence, url},
        page::{Page, PageResult},
    },
    handler::Params,
};

#[derive(Deserialize)]
pub(in crate::console) struct PreviewQuery {
    name: String,
    act: NodeAction,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum NodeAction {
    Cordon,
    Drain,
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<PreviewQuery>) -> PageResult {
    let Query(PreviewQuery { name, act }) = query?;
    let (label, cordon, lead) = match act {
        NodeAction::Cordon => {
            ("Cordon", Cordon::Closed, "The node will get no new replicas. Nothing moves and nothing stops.")
        }
        NodeAction::Drain => {
            ("Drain", Cordon::Draining, "The node will get no new replicas, and those that it has will leave it.")
        }
    };
    let (warning, table) = match context.hub.read(|fleet, now| fleet.preview_drain(&name, cordon, now)) {
        Ok(DrainPreview { replicas, models_stopped }) => {
            let headings = ["Replica", "Model", "Fate", "What happens"];
            let table = Table::new("", &headings, replicas.into_iter().map(row), "The node has no replicas.");
            let warning = format!(
                "These Models will have no replica left, and will stop answering: {}.",
                models_stopped.join(", ")
            );
            ((!models_stopped.is_empty()).then_some(warning), Some(table))
        }
        Err(AdminError::Settling) => {
            (Some("The controller is still waiting for agents, so it cannot tell what will move or stop.".into()), None)
        }
        Err(error) => return Err(error.into()),
    };
    let question = warning.as_ref().map(|warning| format!("{warning} Go on?"));
    let values = vec![("name", name.clone()), ("act", label.to_lowercase())];
    let mut page = Page::live(&context, format!("{label} {name}?"));
    page.lead = Some(lead.into());
    Ok(page
        .with_all(warning.map(|warning| Block::Message(warning, Tone::Bad)))
        .with_all(table)
        .with(Block::Buttons(vec![Button { label, action: "/console/node", values, question }]))
        .with(Block::Links(vec![("Leave it as it is".into(), url("/console/node", &[("name", &name)]))]))
        .send())
}

fn row(replica: ReplicaDrainPreview) -> Vec<Cell> {
    vec![
        Cell::link("/console/replica", &replica.name),
        Cell::link("/console/model", &replica.model),
        Cell::state(&format!("{:?}", replica.fate)),
        Cell::Prose(sentence(&replica.message)),
    ]
}
