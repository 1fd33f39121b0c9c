//! Writes CSV that is safe to open in a spreadsheet: no cell can be taken for a formula.

use serde::Serialize;
use serde_json::{Value, json};

/// Without this mark, Excel reads UTF-8 as the local code page. The mark can break scripts, so ASCII output omits it.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Renders a header row and one row for each item. `columns` holds the JSON names of the fields to include.
pub fn render(columns: &[&str], items: &[impl Serialize]) -> String {
    let mut text = columns.join(",") + "\r\n";
    for item in items {
        let fields = json!(item);
        text += &Vec::from_iter(columns.iter().map(|column| cell(&fields[column]))).join(",");
        text += "\r\n";
    }
    if text.is_ascii() { text } else { BYTE_ORDER_MARK.to_owned() + &text }
}

fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => return String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    // In many locales a spreadsheet splits cells at `;` even inside quotes, so a formula could also begin after one.
    let guarded = text.split_inclusive([';', '\t', '\r', '\n']).map(|part| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        if is_formula { format!("'{part}") } else { part.to_owned() }
    });
    let text = String::from_iter(guarded);
    if text.contains([',', ';', '"', '\t', '\r', '\n']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}
