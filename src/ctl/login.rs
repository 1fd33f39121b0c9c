//! `ctl login`, `logout` and `whoami`. The person logs in with a browser, which may be on another machine.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use llmgw_controller_core::api::{Empty, endpoints};
use llmgw_tenancy::secret;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    client::{Client, ClientError},
    with_scheme,
};
use crate::{atomic_file, cli::Output, state, table::show, token};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(600);

/// A session at a gateway's console.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Login {
    /// The gateway's URL, without a trailing `/`.
    pub(super) gateway: String,
    pub(super) token: String,
}

impl Login {
    pub(super) fn saved() -> Option<Self> {
        serde_json::from_slice(&fs::read(path()).ok()?).ok()
    }

    fn save(&self) -> Result<()> {
        state::create(&state::home())?;
        let contents = serde_json::to_vec(self)?;
        atomic_file::prepare(&state::home(), &contents, 0o600)?.persist(path())?;
        Ok(())
    }
}

fn path() -> PathBuf {
    state::home().join("login.json")
}

pub(super) async fn log_in(url: Option<String>, output: Output) -> Result<()> {
    let url = url
        .or(Login::saved().map(|last| last.gateway))
        .context("name the gateway, as in `llmgw ctl login https://llm.example.com`")?;
    let url = url.trim().trim_end_matches('/').trim_end_matches("/console").trim_end_matches("/v1");
    let gateway = with_scheme(url, "https");
    if !llmgw_config::is_secure_url(&gateway) {
        eprintln!("warning: {gateway} has no TLS, so others on the network can read this session");
    }
    let token = await_approval(Login { gateway: gateway.clone(), token: token::random()? }).await?;
    let login = Login { gateway, token };
    login.save().with_context(|| format!("cannot write {}", path().display()))?;
    if token::from_environment().is_some() {
        eprintln!("warning: while {} is set, ctl uses that and not this login", token::VARIABLE);
    }
    whoami(&Client::of_login(login), output).await
}

/// `request` has a secret in place of a token. Returns the session's token.
async fn await_approval(request: Login) -> Result<String> {
    let mut instructions = Some(format!(
        "Open {}/console/ctl in a browser, and type this code there:\n\n    {}\n",
        request.gateway,
        secret::login_code(&request.token)
    ));
    let client = Client::of_login(request);
    let deadline = Instant::now() + APPROVAL_TIMEOUT;
    while Instant::now() < deadline {
        match client.call(endpoints::LOG_IN, &()).await {
            Err(ClientError::Refused { code, .. }) if code == "login_pending" => {}
            response => return Ok(response?.token),
        }
        // The instructions wait until a response has shown that the server is a console.
        if let Some(instructions) = instructions.take() {
            eprintln!("{instructions}");
        }
        sleep(POLL_INTERVAL).await;
    }
    bail!("nobody has typed the code within ten minutes")
}

pub(super) async fn log_out(output: Output) -> Result<()> {
    let login = Login::saved().context("nobody is logged in")?;
    fs::remove_file(path()).with_context(|| format!("cannot remove {}", path().display()))?;
    match Client::of_login(login).call(endpoints::END_SESSION, &()).await {
        Ok(_) | Err(ClientError::LoggedOut(_)) => {}
        Err(error) => eprintln!("warning: the session is forgotten here, but lasts until its time is up: {error}"),
    }
    output.print(&Empty {}, |_| "logged out\n".into())
}

pub(super) async fn whoami(client: &Client, output: Output) -> Result<()> {
    output.print(&client.call(endpoints::SHOW_SESSION, &()).await?, |me| {
        let team = me.team.as_ref().map(|team| format!(" in {team}")).unwrap_or_default();
        let until = me.expires_at.map(|end| format!(", until {}", show(&end))).unwrap_or_default();
        format!("{}, {}{team}{until}\n", show(&me.email), show(&me.role))
    })
}
