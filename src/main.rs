//! The `llmgw` binary, which runs every role and `llmgw ctl`. It holds only arguments and wiring.
//!
//! Begin with `cli` for the commands, then `roles` for how each role starts, and `up` for all of them in one process.

mod admin;
mod atomic_file;
mod cli;
mod ctl;
mod discover;
mod litellm;
mod logging;
mod metrics_page;
mod pod;
mod roles;
mod signals;
mod state;
mod table;
mod token;
mod up;

use std::{
    env,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{self, ExitCode},
    sync::Arc,
};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use llmgw_config::Settings;
use llmgw_controller::{Catalog, Model};

use crate::cli::{AgentCommand, Cli, Command, ConfigArg, ImportCommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            for line in format!("{error:#}").lines() {
                eprintln!("error: {line}");
            }
            if error.is::<ctl::Unconfirmed>() { ctl::Unconfirmed::EXIT_STATUS.into() } else { ExitCode::FAILURE }
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Up(args) => serve(args.config.load()?, |settings| up::run(args, settings)),
        Command::Controller(args) => serve(args.config.load()?, |settings| roles::controller(args, settings)),
        Command::Epp(args) => serve(args.config.load()?, |settings| roles::epp(args, settings)),
        Command::Agent(mut args) => match args.command.take() {
            None => {
                restart_without_huge_pages();
                let mut settings = args.node.config.load()?;
                settings.agent.node_name = args.node_name.take().or(settings.agent.node_name);
                settings.agent.address = args.node_address.or(settings.agent.address);
                serve(settings, |settings| roles::agent(args, settings))
            }
            Some(AgentCommand::StopEngines(node)) => {
                serve(node.config.load()?, |settings| roles::stop_engines(node, settings))
            }
            Some(AgentCommand::Discover { config, output, sysfs_root }) => {
                block_on(discover::run(config.load()?, sysfs_root, output))
            }
        },
        Command::Shim { directory } => block_on(async { Ok(llmgw_agent::run_shim(&directory).await?) }),
        Command::SimEngine(options) => serve(Settings::default(), |_| roles::sim_engine(*options)),
        Command::Check(args) => {
            let catalog = llmgw_controller::check(&args.files, &args.config.load()?)?;
            Ok(writeln!(io::stdout(), "ok: {}", summary(&catalog))?)
        }
        Command::Import(ImportCommand::Litellm(args)) => litellm::import_config(&args),
        Command::Ctl(args) => block_on(ctl::run(args)),
        Command::EnvoyConfig(args) => {
            let settings = args.front.config.load()?;
            let sockets = args.front.sockets(args.envoy_admin);
            Ok(writeln!(io::stdout(), "{:#}", llmgw_envoy::bootstrap(&settings, &sockets))?)
        }
        Command::Envoy(args) => serve(args.front.config.load()?, |settings| roles::envoy(args, settings)),
        Command::Crds => Ok(io::stdout().write_all(llmgw_controller::kubernetes::definitions().as_bytes())?),
        Command::Pod(command) => block_on(pod::run(command)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "llmgw", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

impl ConfigArg {
    fn load(&self) -> Result<Settings> {
        Ok(Settings::load(self.config.as_deref(), llmgw_epp::SCORER_NAMES)?)
    }
}

/// Runs a role on the main thread. The picker brings its own threads for requests.
fn serve<F: Future<Output = Result<()>>>(settings: Settings, role: impl FnOnce(Arc<Settings>) -> F) -> Result<()> {
    let _log = logging::start(settings.log.level);
    raise_open_file_limit();
    block_on(role(Arc::new(settings)))
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A DNS lookup cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn summary(catalog: &Catalog) -> String {
    let total = |of: fn(&Model) -> usize| catalog.models.iter().map(of).sum();
    let counts = [
        (catalog.models.len(), "model"),
        (total(|model| model.replicas as usize), "replica"),
        (total(|model| model.endpoints.len()), "endpoint"),
        (catalog.pools.len(), "pool"),
        (catalog.teams.len(), "team"),
    ];
    let mut parts = Vec::new();
    for (count, noun) in counts {
        if count > 0 || noun == "model" {
            let plural = if count == 1 { "" } else { "s" };
            parts.push(format!("{count} {noun}{plural}"));
        }
    }
    parts.join(", ")
}

/// Huge pages speed up a picker, but double an agent's memory use. The allocator reads its setting before `main`, so
/// the process executes itself again with huge pages turned off.
fn restart_without_huge_pages() {
    if let (None, Ok(program)) = (env::var_os(llmgw_agent::HUGE_PAGES_VARIABLE), env::current_exe()) {
        let _ = process::Command::new(program)
            .args(env::args_os().skip(1))
            .env(llmgw_agent::HUGE_PAGES_VARIABLE, "0")
            .exec();
    }
}

/// A stream takes two of Envoy's descriptors, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
