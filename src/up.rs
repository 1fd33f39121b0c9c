//! `llmgw up`: the controller and the picker in this process, and Envoy as its child.

use std::{
    fs::Permissions,
    net::{SocketAddr, TcpListener},
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result};
use llmgw_config::Settings;
use llmgw_controller::Controller;
use llmgw_envoy::Envoy;
use llmgw_epp::Picker;
use llmgw_proto::transport::Address;
use prometheus_client::registry::Registry;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::{
    admin,
    cli::UpArgs,
    roles::{bind, create_state_dir},
    signals::StopSignals,
};

pub(crate) async fn run(args: UpArgs, settings: Arc<Settings>) -> Result<()> {
    args.exposure.check("--listen", &args.listen.into())?;
    let mut signals = StopSignals::listen()?;
    let mut registry = Registry::default();
    let controller = Controller::new(&args.resources.files, settings.clone(), &mut registry)?;
    // Envoy would report this too, but later and less clearly.
    TcpListener::bind(args.listen).with_context(|| format!("cannot listen on --listen {}", args.listen))?;
    args.state_dir.as_deref().map(create_state_dir).transpose()?;

    let sockets = socket_dir()?;
    let [controller_address, picker_address] =
        ["controller", "picker"].map(|name| Address::Unix(sockets.path().join(name)));
    tokio::spawn(controller.run(bind(&controller_address).await?, CancellationToken::new()));
    let listener = bind(&picker_address).await?;
    let options =
        llmgw_epp::Options { settings: settings.clone(), listener, controller: controller_address, state_dir: None };
    let picker = Picker::start(options, &mut registry)?;

    let is_serving = Arc::new(AtomicBool::new(false));
    let (serving, readiness) = (is_serving.clone(), picker.readiness());
    let admin = admin::start(args.admin_listen, registry, admin::picker_api(&picker), move || {
        serving.load(Ordering::Relaxed) && *readiness.borrow()
    })
    .await?;
    let config_path = args.state_dir.as_deref().unwrap_or(sockets.path()).join("envoy.json");
    let start = async {
        picker.readiness().wait_for(|ready| *ready).await?;
        let mut envoy = Envoy::spawn(
            &args.envoy,
            &settings,
            (args.listen, picker_address),
            &config_path,
            sockets.path().join("envoy"),
        )?;
        let port = envoy.ready().await?;
        anyhow::Ok((envoy, SocketAddr::new(args.listen.ip(), port)))
    };
    let (mut envoy, listen) = tokio::select! {
        started = start => started?,
        () = signals.next() => return Ok(()),
    };
    is_serving.store(true, Ordering::Relaxed);
    info!(%listen, %admin, "listening");

    tokio::select! {
        error = envoy.exited() => return Err(error.into()),
        () = signals.next() => {}
    }
    tokio::join!(picker.drain(signals.next()), envoy.stop_accepting());
    envoy.stop().await;
    picker.stop().await;
    info!("stopped");
    Ok(())
}

/// Whoever can open these sockets can steer the gateway. Their paths must also stay under 108 bytes.
fn socket_dir() -> Result<TempDir> {
    const LONGEST_PARENT: usize = 70;
    let parent =
        Some(std::env::temp_dir()).filter(|dir| dir.as_os_str().len() <= LONGEST_PARENT).unwrap_or("/tmp".into());
    let made = tempfile::Builder::new().prefix("llmgw-").permissions(Permissions::from_mode(0o700)).tempdir_in(&parent);
    made.with_context(|| format!("cannot create a directory in {}", parent.display()))
}
