//! Where `scripts/tools.py` puts the real programs.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

pub fn repository() -> PathBuf {
    std::env::var_os("CARGO_MANIFEST_DIR").expect("run this through cargo").into()
}

pub fn llmgw() -> PathBuf {
    std::env::var_os("CARGO_BIN_EXE_llmgw").expect("run this through cargo").into()
}

pub fn path(relative: impl AsRef<Path>) -> PathBuf {
    std::env::var_os("LLMGW_TOOLS").map_or_else(|| repository().join(".tools"), PathBuf::from).join(relative)
}

pub fn envoy() -> PathBuf {
    let envoy = std::env::var_os("LLMGW_ENVOY").map_or_else(|| path("envoy/envoy/_bin/envoy"), PathBuf::from);
    assert!(envoy.exists(), "there is no Envoy at {}; `make test` fetches it", envoy.display());
    envoy
}

/// Says so loudly if a tool is missing, and fails if `LLMGW_NO_SKIPS` is set.
pub fn are_installed(tools: &[&str]) -> bool {
    let Some(missing) = tools.iter().find(|tool| !path(format!("{tool}.installed")).exists()) else { return true };
    assert!(std::env::var_os("LLMGW_NO_SKIPS").is_none(), "`{missing}` is not installed, and no test may be skipped");
    // Written directly, since the test harness hides what a passing test prints.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let _ =
        writeln!(std::io::stderr(), "\n*** SKIPPED {test}: `{missing}` is not installed; `make test` fetches it ***\n");
    false
}
