//! The manual's reference is generated from the code or checked against it. `make docs` regenerates it.

use std::{fmt::Write, fs};

use llmgw_config::{Settings, yaml};
use llmgw_controller_core::api::openapi;
use llmgw_testkit::tools;
use serde_json::{Value, json};

use crate::commands::llmgw;

const NOTICE: &str = "`make docs` writes this page from the code.";

fn read(path: &str) -> String {
    fs::read_to_string(tools::repository().join(path)).unwrap_or_default()
}

fn assert_is_current(path: &str, page: &str) {
    if std::env::var_os("LLMGW_WRITE_DOCS").is_some() {
        fs::write(tools::repository().join(path), page).unwrap();
    }
    assert!(read(path) == page, "{path} is out of date; run `make docs`");
}

#[test]
fn the_page_of_commands_is_current() {
    fn describe(command: &str, page: &mut String) {
        let help = llmgw(format!("{command} -h").trim(), &[]).unwrap();
        // The help shows the values of environment variables, which differ between machines.
        let without_value = |part: &str| {
            part.split_once('=').and_then(|(name, rest)| Some(format!("{name}{}", &rest[rest.find(']')?..])))
        };
        let mut parts = help.split("[env: ");
        let mut text = parts.next().unwrap().to_owned();
        for part in parts {
            text.push_str("[env: ");
            text.push_str(&without_value(part).unwrap());
        }
        let text = Vec::from_iter(text.lines().map(str::trim_end)).join("\n");
        write!(page, "\n## {}\n\n```text\n{text}\n```\n", format!("llmgw {command}").trim()).unwrap();
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        for name in listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
            describe(format!("{command} {name}").trim(), page);
        }
    }
    let mut page = format!("# Commands\n\n{NOTICE}\n");
    describe("", &mut page);
    assert!(page.contains("## llmgw ctl keys create"));
    assert_is_current("docs/reference/commands.md", &page);
}

#[test]
fn the_page_of_resources_is_current() {
    fn describe(path: &str, schema: &Value, page: &mut String) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&name.as_str().into()));
            let kind = match field["enum"].as_array() {
                Some(values) => Vec::from_iter(values.iter().filter_map(Value::as_str)).join(", "),
                None => field["type"].as_str().unwrap_or("number or string").to_owned(),
            };
            let meaning = field["description"].as_str().unwrap_or_default().replace('\n', " ").replace('|', "\\|");
            writeln!(page, "| `{path}.{name}` | {kind}{} | {meaning} |", if is_required { "; required" } else { "" })
                .unwrap();
            describe(&format!("{path}.{name}"), field, page);
            describe(&format!("{path}.{name}[]"), &field["items"], page);
        }
    }
    let mut page = format!(
        "# Resources\n\n{NOTICE} [Models](../models.md), [Fleet](../fleet.md#pools) and [Teams](../teams.md) have examples.\n"
    );
    for definition in yaml::documents("crds", llmgw("crds", &[]).unwrap().as_bytes()).unwrap() {
        let spec = definition.parse::<Value>().unwrap()["spec"].take();
        if let Some(kind @ ("Model" | "Pool" | "Team")) = spec["names"]["kind"].as_str() {
            write!(page, "\n## {kind}\n\n| Field | Type | Meaning |\n|---|---|---|\n").unwrap();
            describe("spec", &spec["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"], &mut page);
        }
    }
    assert!(page.contains("`spec.profiles[].tp`") && page.contains("`spec.relativeCost`"));
    assert_is_current("docs/reference/resources.md", &page);
}

#[test]
fn the_openapi_document_is_current() {
    let document = openapi();
    let schemas = &document["components"]["schemas"];
    assert_eq!(schemas["NodeView"]["properties"]["state"]["$ref"], "#/components/schemas/NodeState");
    assert_eq!(document["paths"]["/admin/v1/scopes"]["delete"]["parameters"][0]["required"], true);
    assert_is_current("docs/reference/admin-api.json", &format!("{document:#}\n"));
}

#[test]
fn every_error_code_is_in_the_manual_with_its_status() {
    let sources = read("epp/core/src/error/mod.rs") + &read("envoy/src/local_reply.rs");
    let manual = read("docs/api.md");
    // Both tables have a status, and then the code.
    let pairs = sources.match_indices(", \"").filter_map(|(at, _)| {
        let status = sources.get(at - 3..at).filter(|status| status.parse::<u16>().is_ok())?;
        Some((status, sources[at + 3..].split('"').next()?))
    });
    let pairs = Vec::from_iter(pairs);
    assert!(pairs.len() > 40, "the tables have moved");
    for (status, code) in pairs {
        let is_its_row = |row: &str| {
            row.split('|').nth(1).is_some_and(|cell| cell.contains(status)) && row.contains(&format!("`{code}`"))
        };
        assert!(manual.lines().any(is_its_row), "docs/api.md lacks {status} `{code}`");
    }
}

#[test]
fn every_setting_is_in_the_manual() {
    let pages = ["settings", "monitoring", "weights", "hardware", "admission", "single-sign-on", "several-gateways"]
        .map(|page| read(&format!("docs/{page}.md")));
    let manual = pages.concat().to_lowercase();
    // The settings under `kubernetes` are skipped, because the chart writes them.
    let settings = format!("{:#?}", Settings::default());
    let (before, after) = settings.split_once("    kubernetes: ").unwrap();
    let lines = before.lines().chain(after.split_once("\n    },").unwrap().1.lines());
    let names = Vec::from_iter(lines.filter_map(|line| Some(line.trim().split_once(": ")?.0.replace('_', ""))));
    let missing = Vec::from_iter(names.iter().filter(|name| !manual.contains(*name)));
    assert!(names.len() > 100 && missing.is_empty(), "the manual lacks {missing:?}");
}

const DURATION: &str = "^0$|^( *[0-9.]+ *(n(s|sec|anos)|us(ec)?|µs|m(s|sec|illis)|s(ecs?|econds?)?|m(ins?|inutes?)?|\
                            h(rs?|ours?)?|d(ays?)?|w(ks?|eeks?)?|M|months?|y(rs?|ears?)?))+ *$";

/// Converts the settings' schema for the Helm chart. The result accepts all that the settings parser does, including
/// null for an omitted value and a scalar that `--set` has quoted.
fn as_chart_schema(schema: &Value) -> Value {
    if let Some(optional) = schema["anyOf"].get(0) {
        return as_chart_schema(optional);
    }
    let choices = schema["oneOf"].as_array().map_or(std::slice::from_ref(schema), Vec::as_slice);
    let words =
        choices.iter().flat_map(|choice| choice["enum"].as_array().into_iter().flatten().chain(choice.get("const")));
    let words = Vec::from_iter(words.filter(|word| !word.is_null()).cloned());
    if !words.is_empty() {
        return json!({"enum": ([words, vec![Value::Null]].concat())});
    }
    match schema["type"].as_str().or(schema["type"][0].as_str()).unwrap() {
        "object" if schema["properties"]["nanos"].is_object() => json!({"$ref": "#/definitions/duration"}),
        "object" => {
            let others = Some(&schema["additionalProperties"]).filter(|others| others.is_object());
            let mut object = json!({"type": ["object", "null"], "additionalProperties": others.map_or(false.into(), as_chart_schema)});
            for (name, field) in schema["properties"].as_object().into_iter().flatten() {
                object["properties"][name] = as_chart_schema(field);
            }
            object
        }
        "array" => {
            json!({"type": ["array", "null"], "items": as_chart_schema(schema["items"].get(0).unwrap_or(&schema["items"]))})
        }
        "string" if schema["pattern"].is_string() => json!({"type": ["string", "null"], "pattern": schema["pattern"]}),
        "string" => json!({"type": ["string", "number", "boolean", "null"]}),
        "boolean" => json!({"enum": [true, false, "true", "false", null]}),
        number => json!({"type": [number, "string", "null"], "pattern": "^[-+0-9.e]+$"}),
    }
}

/// Formats the schema as JSON with one line for each chart value.
fn format_schema(schema: &Value, depth: usize) -> String {
    let is_nested = schema.to_string().contains(r#""properties":"#);
    let is_list_of_fields = schema.as_object().is_some_and(|fields| fields.values().all(Value::is_object));
    let Some(fields) = schema.as_object().filter(|_| is_nested || is_list_of_fields) else { return schema.to_string() };
    let indent = "  ".repeat(depth);
    let lines = fields.iter().map(|(name, value)| format!("{indent}  {name:?}: {}", format_schema(value, depth + 1)));
    format!("{{\n{}\n{indent}}}", Vec::from_iter(lines).join(",\n"))
}

#[test]
fn the_charts_schema_has_every_setting() {
    let path = "charts/llmgw/values.schema.json";
    let mut config = as_chart_schema(Settings::schema().as_value());
    // The chart writes these itself.
    config["properties"].as_object_mut().unwrap().retain(|name, _| !["tls", "store", "kubernetes"].contains(&&**name));
    assert_eq!(config["properties"]["agent"]["properties"]["weights"]["additionalProperties"], false);
    let mut schema: Value = serde_json::from_str(&read(path)).unwrap();
    schema["properties"]["config"] = config;
    schema["definitions"]["duration"] =
        json!({"type": ["string", "integer", "null"], "pattern": DURATION, "maximum": 0});
    assert_is_current(path, &(format_schema(&schema, 0) + "\n"));
}
