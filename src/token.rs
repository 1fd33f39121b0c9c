//! The admin token. If the environment has none, a user's servers and `llmgw ctl` share one through a file.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use axum::http::{HeaderMap, header::AUTHORIZATION};
use subtle::ConstantTimeEq;

use crate::{atomic_file, state};

pub(crate) const VARIABLE: &str = "LLMGW_ADMIN_TOKEN";
const METRICS_FILE_VARIABLE: &str = "LLMGW_METRICS_TOKEN_FILE";

pub(crate) fn path() -> PathBuf {
    state::home().join("admin-token")
}

pub(crate) fn from_environment() -> Option<String> {
    std::env::var(VARIABLE).ok().and_then(trim_nonempty)
}

pub(crate) fn from_file() -> Option<String> {
    fs::read_to_string(path()).ok().and_then(trim_nonempty)
}

pub(crate) fn for_server() -> Result<String> {
    if let Some(token) = from_environment().or_else(from_file) {
        return Ok(token);
    }
    create().with_context(|| format!("{VARIABLE} is not set, and no token can be kept in {}", path().display()))
}

/// The metrics token, which lets a scraper read the teams' metrics and allows nothing else.
pub(crate) fn for_metrics() -> Result<Option<String>> {
    let Some(path) = std::env::var_os(METRICS_FILE_VARIABLE) else { return Ok(None) };
    let context = || format!("cannot use {METRICS_FILE_VARIABLE} {}", path.display());
    let text = fs::read_to_string(&path).with_context(context)?;
    let token = trim_nonempty(text).context("it is empty").with_context(context)?;
    Ok(Some(token))
}

/// Whether a request has `token` as its bearer token.
pub(crate) fn matches_bearer(token: &str, headers: &HeaderMap) -> bool {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    given.is_some_and(|given| token.as_bytes().ct_eq(given).into())
}

pub(crate) fn random() -> Result<String> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(|error| anyhow!("{error}"))?;
    Ok(hex::encode(secret))
}

fn create() -> Result<String> {
    fs::create_dir_all(state::home())?;
    let temporary = atomic_file::prepare(&state::home(), random()?.as_bytes(), 0o600)?;
    // Another server may be starting at the same moment. Whichever token is saved first is used by both.
    let _ = temporary.persist_noclobber(path());
    from_file().context("the file is empty or cannot be read")
}

fn trim_nonempty(text: String) -> Option<String> {
    Some(llmgw_config::trim_secret(&text).to_owned()).filter(|token| !token.is_empty())
}
