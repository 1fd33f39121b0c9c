//! `llmgw up`: the controller, an agent and the picker in this process, and Envoy as its child.

use std::{
    fs::Permissions,
    net::{SocketAddr, TcpListener},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result};
use llmgw_agent::{Agent, Engines};
use llmgw_config::Settings;
use llmgw_controller::{Controller, Files, StateFile, Store};
use llmgw_envoy::{Envoy, Sockets};
use llmgw_epp::Picker;
use llmgw_proto::{exit_on_panic, transport::Address};
use prometheus_client::registry::Registry;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::{admin, cli::UpArgs, metrics_page::MetricsPage, roles::bind, signals::StopSignals, state};

/// The name of the agent's directory under `--state-dir`.
pub(crate) const AGENT_STATE: &str = "agent";

pub(crate) async fn run(args: UpArgs, settings: Arc<Settings>) -> Result<()> {
    args.exposure.check_gateway(args.listen, &settings)?;
    let mut signals = StopSignals::listen()?;
    let mut registry = Registry::default();
    let mut files = Files::open(&args.resources.files, settings.clone(), &mut registry)?;
    // Envoy would report this too, but later and less clearly.
    TcpListener::bind(args.listen).with_context(|| format!("cannot listen on --listen {}", args.listen))?;

    let sockets = socket_dir()?;
    let state_dir = args.state_dir.clone().unwrap_or_else(|| sockets.path().join("state"));
    state::create(&state_dir)?;
    // Keys and usage must be kept even if the state directory is temporary.
    let store_dir =
        if settings.auth.enabled { state::directory(args.state_dir.clone(), "up")? } else { state_dir.clone() };
    let store = Store::open(&settings.store, &store_dir).await?;
    let node_name = llmgw_agent::node_name(&settings).await?;
    let (state_file, checkpoint) = StateFile::open(&fleet_directory(&args, &state_dir))?;
    let mut checkpoint = checkpoint.unwrap_or_default().confined_to(&node_name);
    if args.state_dir.is_none() {
        checkpoint.forget_runs();
    }
    tokio::select! {
        complete = files.wait_until_complete(&checkpoint) => complete?,
        () = signals.next() => return Ok(()),
    }
    // Nothing could adopt engines whose records are in a temporary directory.
    let is_state_temporary = args.state_dir.is_none();
    let engines = Engines::Processes { state_dir: state_dir.join(AGENT_STATE), die_with_agent: is_state_temporary };
    let mut agent_settings = settings.clone();
    if is_state_temporary {
        // Downloaded weights must outlive the temporary directory.
        Arc::make_mut(&mut agent_settings)
            .agent
            .weights
            .directory
            .get_or_insert_with(|| state::home().join("up/weights"));
    }
    let options = llmgw_agent::Options { settings: agent_settings, node_name, engines };
    let mut agent = Agent::start(options, &mut registry).await?;

    let controller = Controller::new(files, state_file, Some(checkpoint), store, settings.clone(), &mut registry)?;
    let api = controller.api();
    let address = Address::Unix(sockets.path().join("controller"));
    let stop = CancellationToken::new();
    let console = if settings.console.enabled { Some(bind(&console_address(sockets.path())).await?) } else { None };
    let listener = bind(&address).await?;
    let controller = tokio::spawn(exit_on_panic::task(controller.run(listener, console, stop.clone())));
    let gateway = Gateway {
        args,
        settings,
        registry,
        api,
        controller: address,
        sockets: sockets.path(),
        state_dir: &state_dir,
        store_dir,
    };
    let served = gateway.serve(&mut agent, &mut signals).await;
    stop.cancel();
    let served = served.and(controller.await?.map_err(Into::into));
    // After a failure the engines keep running, so that the next `up` can adopt them.
    if served.is_ok() || is_state_temporary {
        agent.stop_engines().await;
    }
    served?;
    info!("stopped");
    Ok(())
}

/// Where cordons and benchmarks are kept. Without `--state-dir`, the next `up` with the same files and port finds them.
fn fleet_directory(args: &UpArgs, state_dir: &Path) -> PathBuf {
    if args.state_dir.is_some() {
        return state_dir.into();
    }
    let files = Vec::from_iter(args.resources.files.iter().filter_map(|path| std::path::absolute(path).ok()));
    state::directory_for("up/fleets", &format!("{files:?} {}", args.listen)).unwrap_or_else(|error| {
        warn!(error = format!("{error:#}"), "cordons and benchmarks will end with this process");
        state_dir.into()
    })
}

/// The part that clients see: the picker, Envoy and the admin port.
struct Gateway<'a> {
    args: UpArgs,
    settings: Arc<Settings>,
    registry: Registry,
    api: axum::Router,
    controller: Address,
    sockets: &'a Path,
    state_dir: &'a Path,
    store_dir: PathBuf,
}

impl Gateway<'_> {
    /// Serves until a stop signal, and then drains. No engine is started before the gateway is serving.
    async fn serve(self, agent: &mut Agent, signals: &mut StopSignals) -> Result<()> {
        let Self { args, settings, mut registry, api, controller, sockets, state_dir, store_dir } = self;
        let picker_address = Address::Unix(sockets.join("picker"));
        let listener = bind(&picker_address).await?;
        let options = llmgw_epp::Options {
            settings: settings.clone(),
            name: "up".into(),
            listener,
            controller: controller.clone(),
            // The picker's cached keys tell the next controller about a revocation that could not be written to the
            // store.
            cache_dir: settings.auth.enabled.then(|| store_dir.clone()),
            journal_dir: Some(store_dir),
            extension: None,
        };
        let mut picker = Picker::start(options, &mut registry).await?;

        let is_serving = Arc::new(AtomicBool::new(false));
        let serving = is_serving.clone();
        let readiness = picker.readiness();
        let metrics = MetricsPage::with_teams(registry, &picker, args.admin_listen, &settings)?;
        let admin = admin::start(args.admin_listen, metrics, api, move || {
            serving.load(Ordering::Relaxed) && *readiness.borrow()
        })
        .await?;
        let config_path = state_dir.join("envoy.json");
        let start = async {
            picker.readiness().wait_for(|ready| *ready).await?;
            let mut envoy = Envoy::spawn(
                &args.envoy,
                &settings,
                Sockets {
                    listen: args.listen,
                    tls: None,
                    picker: picker_address,
                    console: console_address(sockets),
                    admin: None,
                },
                &config_path,
                sockets.join("envoy"),
            )?;
            let port = envoy.ready().await?;
            anyhow::Ok((envoy, SocketAddr::new(args.listen.ip(), port)))
        };
        let (mut envoy, listen) = tokio::select! {
            started = start => started?,
            () = signals.next() => return Ok(()),
        };
        agent.connect(controller);
        is_serving.store(true, Ordering::Relaxed);
        info!(%listen, %admin, "listening");

        tokio::select! {
            error = envoy.exited() => return Err(error.into()),
            error = picker.broken() => return Err(error.into()),
            () = signals.next() => {}
        }
        tokio::join!(picker.drain(signals.next()), envoy.stop_accepting());
        envoy.stop().await;
        picker.stop().await;
        Ok(())
    }
}

fn console_address(sockets: &Path) -> Address {
    Address::Unix(sockets.join("console"))
}

/// Creates a private directory for Unix sockets, because whoever can open them controls the gateway. A socket's path
/// must be shorter than 108 bytes.
pub(crate) fn socket_dir() -> Result<TempDir> {
    const MAX_PARENT_BYTES: usize = 70;
    let temp_dir = std::env::temp_dir();
    let parent = if temp_dir.as_os_str().len() <= MAX_PARENT_BYTES { temp_dir } else { PathBuf::from("/tmp") };
    let created =
        tempfile::Builder::new().prefix("llmgw-").permissions(Permissions::from_mode(0o700)).tempdir_in(&parent);
    created.with_context(|| format!("cannot create a directory in {}", parent.display()))
}
