//! `llmgw ctl`: a client of the admin API.

use std::{fmt::Write, time::Duration};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::{
    admin::TOKEN_VARIABLE,
    cli::{CtlArgs, CtlCommand, Output},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// Returns what to print.
pub(crate) async fn run(args: CtlArgs) -> Result<String> {
    let CtlCommand::Explain { request_id } = &args.command;
    let path = format!("/admin/v1/requests/{}", utf8_percent_encode(request_id.trim(), NON_ALPHANUMERIC));
    let mut failure = None;
    for server in &args.server {
        match get(server, &path).await.with_context(|| format!("cannot ask {server}")) {
            Ok(Some(found)) if args.output == Output::Json => return Ok(format!("{found:#}\n")),
            Ok(Some(found)) => return Ok(describe(&found)),
            Ok(None) => {}
            Err(error) => failure = Some(error),
        }
    }
    failure.map_or(Ok(()), Err)?;
    bail!(
        "no record of request `{}`: only the picker that handled it has one, and only while it is recent",
        request_id.escape_debug()
    )
}

async fn get(server: &str, path: &str) -> Result<Option<Value>> {
    let base = if server.contains("://") { server.to_owned() } else { format!("http://{server}") };
    let mut request = Request::get(format!("{}{path}", base.trim_end_matches('/')));
    if let Ok(token) = std::env::var(TOKEN_VARIABLE) {
        request = request.header("authorization", format!("Bearer {}", token.trim()));
    }
    let exchange = async {
        let client = Client::builder(TokioExecutor::new()).build_http();
        let response = client.request(request.body(Empty::<Bytes>::new())?).await?;
        let status = response.status();
        let body =
            Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
        let json: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
        match status {
            StatusCode::OK if json["requestId"].is_string() => Ok(Some(json)),
            StatusCode::NOT_FOUND if json["error"]["code"] == "request_not_found" => Ok(None),
            StatusCode::UNAUTHORIZED => bail!("it wants its admin token in {TOKEN_VARIABLE}"),
            _ => bail!("it answered {status}, so it is not the admin port of `llmgw up` or `llmgw epp`"),
        }
    };
    tokio::time::timeout(TIMEOUT, exchange).await.context("it did not answer")?
}

/// A value as text, without the control characters that a client may have put in it.
fn show(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.chars().map(|c| if c.is_control() { '?' } else { c }).collect(),
        other => other.to_string(),
    }
}

fn describe(request: &Value) -> String {
    let field = |name: &str| show(&request[name]);
    let queue = |name: &str| show(&request["queue"][name]);
    let outcome = match (request["finished"] == true, request["code"].is_null()) {
        (false, _) => "still running".to_owned(),
        (true, true) => format!("{} after {} ms", field("status"), field("durationMs")),
        (true, false) => format!("{} {} after {} ms", field("status"), field("code"), field("durationMs")),
    };
    let waited = format!(
        "{} ms in the {} queue of {}, which held {} at or above its band",
        queue("waitedMs"),
        field("band"),
        queue("model"),
        queue("foundWaiting")
    );
    let lines = [
        ("Request", "requestId", format!("{} {}", field("requestId"), field("route"))),
        ("Model", "model", field("model")),
        ("Caller", "band", format!("tenant {}, band {}", field("tenant"), field("band"))),
        ("Outcome", "finished", outcome),
        ("Reason", "reason", field("reason")),
        ("Waited", "queue", waited),
        ("Replica", "replica", format!("{}, on attempt {}", field("replica"), field("attempts"))),
        ("Profile", "profile", field("profile")),
        ("Cache", "cacheDecision", field("cacheDecision")),
        ("TTFT", "ttftMs", format!("{} ms", field("ttftMs"))),
    ];
    let mut text = String::new();
    for (label, _, line) in lines.iter().filter(|(_, needs, _)| !request[needs].is_null()) {
        let _ = writeln!(text, "{label:8} {line}");
    }
    text += &candidates_table(request["candidates"].as_array().map_or(&[], Vec::as_slice));
    if request["candidatesOmitted"].as_u64() > Some(0) {
        let _ = writeln!(text, "and {} more", field("candidatesOmitted"));
    }
    text
}

fn candidates_table(candidates: &[Value]) -> String {
    let Some(first) = candidates.first() else { return String::new() };
    let scorers: Vec<&String> = first["scorers"].as_object().into_iter().flat_map(|scorers| scorers.keys()).collect();
    let columns = [
        ("TRY", "attempt"),
        ("REPLICA", "replica"),
        ("POOL", "pool"),
        ("STATE", "state"),
        ("SEQUENCES", "sequences"),
        ("CACHED", "matchRatio"),
        ("WAIT", "waitTokens"),
        ("SCORE", "score"),
    ];
    let header =
        columns.iter().map(|(title, _)| (*title).to_owned()).chain(scorers.iter().map(|name| name.to_uppercase()));
    let mut rows: Vec<Vec<String>> = vec![header.collect()];
    for candidate in candidates {
        let values = columns
            .iter()
            .map(|(_, key)| &candidate[key])
            .chain(scorers.iter().map(|name| &candidate["scorers"][name]));
        rows.push(values.map(show).collect());
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cells: Vec<String> =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    format!("\n{}", rows.iter().map(line).collect::<String>())
}
