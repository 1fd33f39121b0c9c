//! `ctl usage`, `ctl requests` and `ctl audit`.

use std::io::{self, Write};

use anyhow::Result;
use llmgw_controller_core::{
    api::{Endpoint, Interval, List, ReportQuery, endpoints},
    csv,
};
use llmgw_tenancy::Level;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::client::Client;
use crate::{
    cli::{
        Format,
        usage::{Group, RequestsArgs, Selection, UsageArgs},
    },
    table::{self, pairs, show},
};

#[rustfmt::skip]
const USAGE_RECORD_COLUMNS: &[&str] = &[
    "at", "requestId", "key", "model", "servedModel", "pool", "status", "estimated",
    "promptTokens", "cachedTokens", "completionTokens", "cost", "queueMs", "ttftMs", "durationMs",
];
const REQUEST_COLUMNS: &[&str] =
    &["at", "requestId", "key", "servedModel", "status", "code", "queueMs", "ttftMs", "durationMs", "reason"];
const AUDIT_COLUMNS: &[&str] = &["at", "actor", "action", "subject", "detail"];

/// In each of these two lists the finest group comes first, since it wins over the others.
const LEVELS: [(Group, Level); 4] =
    [(Group::Key, Level::Key), (Group::Project, Level::Project), (Group::Team, Level::Team), (Group::Org, Level::Org)];
const PERIODS: [(Group, Interval); 3] =
    [(Group::Hour, Interval::Hour), (Group::Day, Interval::Day), (Group::Month, Interval::Month)];

pub(super) async fn usage(client: &Client, args: &UsageArgs, format: Format) -> Result<()> {
    let query = ReportQuery { model: trimmed(&args.model), ..query_of(&args.selection) };
    if args.requests {
        return print_latest(client, endpoints::LIST_USAGE_RECORDS, &query, USAGE_RECORD_COLUMNS, format).await;
    }
    let query = ReportQuery {
        level: LEVELS.into_iter().find(|(group, _)| args.by.contains(group)).map(|(_, level)| level),
        period: PERIODS.into_iter().find(|(group, _)| args.by.contains(group)).map(|(_, period)| period),
        by_model: args.by.contains(&Group::Model),
        by_user: args.by.contains(&Group::User),
        by_tag: args.by.contains(&Group::Tag),
        ..query
    };
    let report = client.call(endpoints::SUM_USAGE, &query).await?;
    print(&report, &report.items, &query.usage_columns(), format)
}

pub(super) async fn requests(client: &Client, args: &RequestsArgs, format: Format) -> Result<()> {
    let query = ReportQuery { model: trimmed(&args.model), status: trimmed(&args.status), ..query_of(&args.selection) };
    print_latest(client, endpoints::LIST_REQUESTS, &query, REQUEST_COLUMNS, format).await
}

pub(super) async fn audit(client: &Client, selection: &Selection, format: Format) -> Result<()> {
    print_latest(client, endpoints::READ_AUDIT_LOG, &query_of(selection), AUDIT_COLUMNS, format).await
}

fn query_of(Selection { under, from, to, limit }: &Selection) -> ReportQuery {
    ReportQuery { under: under.clone(), from: *from, to: *to, limit: Some(*limit), ..ReportQuery::default() }
}

fn trimmed(text: &Option<String>) -> Option<String> {
    text.as_ref().map(|text| text.trim().into())
}

async fn print_latest<T: Serialize + DeserializeOwned>(
    client: &Client,
    endpoint: Endpoint<ReportQuery, List<T>>,
    query: &ReportQuery,
    columns: &[&str],
    format: Format,
) -> Result<()> {
    let rows = client.call(endpoint, query).await?;
    print(&rows, &rows.items, columns, format)?;
    if let Some(limit) = query.limit.filter(|limit| *limit as usize == rows.items.len()) {
        eprintln!("warning: only the latest {limit} are shown; raise --limit for more");
    }
    Ok(())
}

/// JSON shows the whole `response`. Tables and CSV show its `rows`, and `columns` names their fields as JSON does.
fn print(response: &impl Serialize, rows: &[impl Serialize], columns: &[&str], format: Format) -> Result<()> {
    let text = match format {
        Format::Json => format!("{:#}\n", json!(response)),
        Format::Csv => csv::render(columns, rows),
        Format::Text => {
            let cell = |value: &Value| if value.is_object() { pairs(value) } else { show(value) };
            let mut lines = vec![columns.iter().map(|column| table::title(column)).collect()];
            for row in rows {
                let fields = json!(row);
                lines.push(columns.iter().map(|column| cell(&fields[column])).collect());
            }
            table::render(&lines)
        }
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

#[cfg(test)]
mod tests {
    use llmgw_controller_core::api::{AuditEntry, RequestRecord, UsageRow};
    use schemars::{JsonSchema, schema_for};

    use super::*;

    fn assert_are_fields_of<T: JsonSchema>(columns: &[&str]) {
        let schema = json!(schema_for!(T));
        for column in columns {
            assert!(schema["properties"].get(column).is_some(), "{} has no field {column}", T::schema_name());
        }
    }

    #[test]
    fn every_column_names_a_field_of_its_row() {
        assert_are_fields_of::<RequestRecord>(USAGE_RECORD_COLUMNS);
        assert_are_fields_of::<RequestRecord>(REQUEST_COLUMNS);
        assert_are_fields_of::<AuditEntry>(AUDIT_COLUMNS);
        for (_, level) in LEVELS {
            let query = ReportQuery {
                level: Some(level),
                period: Some(Interval::Day),
                by_model: true,
                by_user: true,
                by_tag: true,
                ..ReportQuery::default()
            };
            assert_are_fields_of::<UsageRow>(&query.usage_columns());
        }
    }
}
