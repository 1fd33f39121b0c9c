//! The audit log page.

use axum::{Extension, extract::Query};
use llmgw_controller_core::{api::AuditEntry, tenancy::Email};
use llmgw_tenancy::Millis;
use serde::Deserialize;
use serde_json::Value;

use super::{ContextExtension, parse_field};
use crate::{
    console::{
        blocks::{Block, Cell, Field, Form, Table},
        formatting::time,
        page::{Page, PageResult},
    },
    handler::Params,
    store::Filter,
};

const MAX_ENTRIES: u32 = 200;

#[derive(Deserialize)]
pub(in crate::console) struct Search {
    #[serde(default)]
    subject: String,
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<Search>) -> PageResult {
    let Query(Search { subject }) = query?;
    let subject = subject.parse::<Email>().map_or(subject, |email| email.to_string());
    let filter = Filter { from: 0, to: Millis::MAX, under: parse_field(&subject)?, model: None };
    let entries = context.hub.tenants.store.audit(&filter, MAX_ENTRIES).await?;
    let row = |entry: &AuditEntry| {
        vec![
            Cell::Time(time(entry.at.0)),
            Cell::text(&entry.actor),
            Cell::text(&entry.action),
            Cell::Code(entry.subject.clone()),
            Cell::text(format_detail(&entry.detail)),
        ]
    };
    let table =
        Table::new("", &["Time", "Who", "Did", "To", "Detail"], entries.iter().rev().map(row), "Nothing matches.");
    let more = format!("These are the latest {MAX_ENTRIES}. `llmgw ctl audit` has the rest.");
    Ok(Page::new(&context, "Audit log")
        .with(Form::filter(vec![Field::text("subject", "A path, account, node or Model", &subject)]))
        .with(table)
        .with_all((entries.len() == MAX_ENTRIES as usize).then_some(Block::Note(more)))
        .send())
}

fn format_detail(detail: &Value) -> String {
    match detail {
        Value::Null => "none".into(),
        Value::String(text) => text.clone(),
        Value::Object(members) => {
            let parts = Vec::from_iter(members.iter().map(|(name, value)| format!("{name} {}", format_detail(value))));
            parts.join(if members.contains_key("from") { " " } else { ", " })
        }
        other => other.to_string(),
    }
}
