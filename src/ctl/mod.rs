//! `llmgw ctl`: a client of the admin API, and the tools that need no server.

mod accounts;
mod backup;
mod bench;
mod cert;
mod client;
mod doctor;
mod drain;
mod engine_check;
mod explain;
mod get;
mod login;
mod logs;
mod plan;
mod tenancy;
mod top;
mod usage;

use anyhow::{Result, ensure};
use llmgw_controller_core::{
    Cordon,
    api::{Empty, Endpoint, endpoints},
};

pub(crate) use self::{client::Client, tenancy::Unconfirmed};
use crate::cli::{CtlArgs, CtlCommand, Format, Output, usage::StoreCommand};

pub(crate) async fn run(CtlArgs { server, output: format, command }: CtlArgs) -> Result<()> {
    let has_rows = matches!(
        command,
        CtlCommand::Store(StoreCommand::Usage(_) | StoreCommand::Requests(_) | StoreCommand::Audit(_))
    );
    ensure!(format != Format::Csv || has_rows, "only `requests`, `usage` and `audit` print CSV");
    let output = if format == Format::Json { Output::Json } else { Output::Text };
    let client = Client::new(server);
    let change = async |endpoint: Endpoint<(), Empty>, name: &str, done: String| {
        output.print(&client.call_on(endpoint, name, &()).await?, |_| done + "\n")
    };
    match command {
        CtlCommand::Login { url } => login::log_in(url, output).await,
        CtlCommand::Logout => login::log_out(output).await,
        CtlCommand::Whoami => login::whoami(&client, output).await,
        CtlCommand::Get { kind, name } => get::run(&client, kind, name.as_deref(), output).await,
        CtlCommand::ExplainPlacement { model } => get::placement(&client, &model, output).await,
        CtlCommand::Top { interval } => top::run(&client, interval, output).await,
        CtlCommand::Doctor { gateway } => doctor::run(&client, gateway.as_deref(), output).await,
        CtlCommand::Accounts(command) => accounts::run(&client, command, output).await,
        CtlCommand::Bench(args) => bench::run(&client, &args, output).await,
        CtlCommand::Plan { model, target_rps } => plan::run(&client, &model, target_rps, output).await,
        CtlCommand::Logs(args) => logs::run(&client, &args, output).await,
        CtlCommand::Drain(args) => drain::run(&client, &args, output).await,
        CtlCommand::Explain { request_id } => explain::run(&client, &request_id, output).await,
        CtlCommand::Cordon { node, dry_run: true } => {
            drain::print_preview(&client, &node, Cordon::Closed, output).await
        }
        CtlCommand::Cordon { node, dry_run: false } => {
            drain::announce(&client, &node, Cordon::Closed).await?;
            change(endpoints::CORDON_NODE, &node, format!("node {node} cordoned")).await
        }
        CtlCommand::Uncordon { node } => {
            change(endpoints::UNCORDON_NODE, &node, format!("node {node} uncordoned")).await
        }
        CtlCommand::DeleteNode { node } => change(endpoints::DELETE_NODE, &node, format!("node {node} deleted")).await,
        CtlCommand::Retry { model } => {
            change(endpoints::RETRY_MODEL, &model, format!("model {model} will be tried again")).await
        }
        CtlCommand::Restart { model } => {
            change(endpoints::RESTART_MODEL, &model, format!("model {model} is restarting")).await
        }
        CtlCommand::Tenancy(command) => tenancy::run(&client, *command, output).await,
        CtlCommand::Store(StoreCommand::Usage(args)) => usage::usage(&client, &args, format).await,
        CtlCommand::Store(StoreCommand::Requests(args)) => usage::requests(&client, &args, format).await,
        CtlCommand::Store(StoreCommand::Audit(selection)) => usage::audit(&client, &selection, format).await,
        CtlCommand::Store(StoreCommand::Backup { file }) => backup::save(&client, &file).await,
        CtlCommand::Store(StoreCommand::Restore { file, replace, revive }) => {
            backup::restore(&client, &file, replace, &revive, output).await
        }
        CtlCommand::Store(StoreCommand::InitStore) => {
            change(endpoints::INIT_STORE, "", "the store is in use as it is".into()).await
        }
        CtlCommand::Cert(command) => cert::run(command, output),
        CtlCommand::EngineCheck(args) => engine_check::run(args, output).await,
    }
}

/// Puts `default_scheme` in front of a URL that has no scheme.
fn with_scheme(url: &str, default_scheme: &str) -> String {
    if url.contains("://") { url.to_owned() } else { format!("{default_scheme}://{url}") }
}
