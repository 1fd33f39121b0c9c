//! `ctl logs`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use llmgw_controller_core::{
    api::{LogPage, LogQuery, endpoints},
    views::ModelView,
};
use serde_json::json;

use super::client::{Client, ClientError};
use crate::{
    cli::{LogsArgs, Output},
    table::show,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) async fn run(client: &Client, args: &LogsArgs, output: Output) -> Result<()> {
    let name = args.name.trim();
    let replicas = client.list(endpoints::LIST_REPLICAS).await?;
    let named = replicas.iter().find(|replica| replica.name == name);
    let oldest_of_model = replicas.iter().filter(|replica| replica.model == name).min_by_key(|replica| replica.created);
    let Some(replica) = named.or(oldest_of_model).filter(|_| !args.previous) else {
        return last_failure(client, name, args, output).await;
    };
    if replica.name != name {
        eprintln!("replica {}", show(&replica.name));
    }
    let query = LogQuery { rank: args.rank, tail: Some(args.tail), cursor: None };
    let page = client.call_on(endpoints::READ_LOG, &replica.name, &query).await?;
    print(&page.lines, output)?;
    if args.follow { follow(client, &replica.name, args.rank, page, output).await } else { Ok(()) }
}

async fn follow(client: &Client, replica: &str, rank: usize, mut page: LogPage, output: Output) -> Result<()> {
    loop {
        if page.lines.is_empty() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let query = LogQuery { rank, tail: None, cursor: Some(page.cursor) };
        match client.call_on(endpoints::READ_LOG, replica, &query).await {
            Ok(next) => page = next,
            Err(ClientError::Refused { code, .. }) if code.ends_with("_not_found") => return Ok(()),
            // The engine carries on while its agent or the controller restarts.
            Err(ClientError::Refused { .. } | ClientError::Unreachable(..)) => page.lines.clear(),
            Err(error) => return Err(error.into()),
        }
        print(&page.lines, output)?;
    }
}

async fn last_failure(client: &Client, name: &str, args: &LogsArgs, output: Output) -> Result<()> {
    let matches_name = |model: &ModelView| {
        model.name == name || model.last_failure.as_ref().is_some_and(|failure| failure.replica == name)
    };
    let model = client.list(endpoints::LIST_MODELS).await?.into_iter().find(matches_name);
    let model = model.with_context(|| format!("no replica or model is named `{}`", name.escape_debug()))?;
    let Some(failure) = model.last_failure else {
        bail!("model `{name}` has {}", if args.previous { "had no failure" } else { "no replica" });
    };
    eprintln!("replica {} failed: {}", show(&failure.replica), show(&failure.message));
    let first = failure.log_tail.len().saturating_sub(args.tail as usize);
    print(&failure.log_tail[first..], output)
}

fn print(lines: &[String], output: Output) -> Result<()> {
    let mut stdout = io::stdout().lock();
    for line in lines {
        let text = if output == Output::Json { json!({"line": line}).to_string() } else { show(line) };
        writeln!(stdout, "{text}")?;
    }
    Ok(())
}
