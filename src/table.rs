//! Printing JSON for people.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::Value;

use crate::cli::Output;

/// A title, and how to get its cell from an item.
pub(crate) type Column = (&'static str, fn(&Value) -> String);

impl Output {
    pub(crate) fn print(self, value: &Value, describe: impl FnOnce(&Value) -> String) -> Result<()> {
        let text = if self == Self::Json { format!("{value:#}\n") } else { describe(value) };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

/// A value as text, without the control characters that a client or an engine may have put in it.
pub(crate) fn show(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.chars().map(|c| if c.is_control() && c != '\t' { '?' } else { c }).collect(),
        Value::Array(items) => joined(items.iter().map(show), ","),
        other => other.to_string(),
    }
}

pub(crate) fn joined(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    Some(Vec::from_iter(parts).join(separator)).filter(|text| !text.is_empty()).unwrap_or_else(|| "-".into())
}

/// An object on one line. A member that has `from` and `to` is a change.
pub(crate) fn pairs(object: &Value) -> String {
    let plain = |value: &Value| if value.as_array().is_some_and(Vec::is_empty) { "none".into() } else { show(value) };
    let pair = |(name, value): (&String, &Value)| match value.get("from").zip(value.get("to")) {
        Some((from, to)) => format!("{name}={} (was {})", plain(to), plain(from)),
        None => format!("{name}={}", plain(value)),
    };
    joined(object.as_object().into_iter().flatten().map(pair), " ")
}

/// `PROMPT-TOKENS` for `promptTokens`.
pub(crate) fn title(field: &str) -> String {
    field.chars().flat_map(|c| c.is_uppercase().then_some('-').into_iter().chain([c.to_ascii_uppercase()])).collect()
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn of(items: &Value, columns: &[Column]) -> String {
    let header = columns.iter().map(|(title, _)| (*title).to_owned()).collect();
    let rows = list(items).iter().map(|item| columns.iter().map(|(_, cell)| cell(item)).collect());
    render(&Vec::from_iter([header].into_iter().chain(rows)))
}

pub(crate) fn render(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<String> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:0$}", (*width).min(u16::MAX.into()))).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
