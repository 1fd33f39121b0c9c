//! The commands that play one role each.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result};
use llmgw_config::Settings;
use llmgw_controller::Controller;
use llmgw_epp::Picker;
use llmgw_proto::transport::{Address, Listener};
use llmgw_sim::server::{Options as SimOptions, Server as SimServer};
use prometheus_client::registry::Registry;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::{
    admin,
    cli::{ControllerArgs, EppArgs},
    signals::StopSignals,
};

pub(crate) async fn controller(args: ControllerArgs, settings: Arc<Settings>) -> Result<()> {
    args.exposure.check("--listen", &args.listen)?;
    let mut signals = StopSignals::listen()?;
    let mut registry = Registry::default();
    let controller = Controller::new(&args.resources.files, settings, &mut registry)?;
    let listener = bind(&args.listen).await?;
    let admin = admin::start(args.admin_listen, registry, axum::Router::new(), || true).await?;
    info!(listen = %listener.address(), %admin, "listening");
    let stop = CancellationToken::new();
    tokio::join!(controller.run(listener, stop.clone()), async {
        signals.next().await;
        stop.cancel();
    });
    Ok(())
}

pub(crate) async fn epp(args: EppArgs, settings: Arc<Settings>) -> Result<()> {
    args.exposure.check("--listen", &args.listen)?;
    let mut signals = StopSignals::listen()?;
    args.state_dir.as_deref().map(create_state_dir).transpose()?;
    let listener = bind(&args.listen).await?;
    let listen = listener.address().clone();
    let mut registry = Registry::default();
    let options = llmgw_epp::Options { settings, listener, controller: args.controller, state_dir: args.state_dir };
    let picker = Picker::start(options, &mut registry)?;
    let readiness = picker.readiness();
    let admin =
        admin::start(args.admin_listen, registry, admin::picker_api(&picker), move || *readiness.borrow()).await?;
    info!(%listen, %admin, "listening");
    signals.next().await;
    picker.drain(signals.next()).await;
    picker.stop().await;
    Ok(())
}

pub(crate) async fn sim_engine(options: SimOptions) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let context = format!("cannot listen on {}", options.listen);
    let server = SimServer::bind(options).context(context.clone())?;
    let listen = server.address()?;
    tokio::select! {
        result = server.run(|| info!(%listen, "listening")) => result.context(context),
        () = signals.next() => Ok(()),
    }
}

pub(crate) async fn bind(address: &Address) -> Result<Listener> {
    Listener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

pub(crate) fn create_state_dir(path: &Path) -> Result<()> {
    std::fs::create_dir_all(path).with_context(|| format!("cannot create --state-dir {}", path.display()))
}
