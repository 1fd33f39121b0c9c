//! Finds the programs and data that tests need, and reports a skip if one is missing.

use std::{
    cell::RefCell,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

pub fn repository() -> PathBuf {
    std::env::var_os("CARGO_MANIFEST_DIR").expect("run this through cargo").into()
}

thread_local! {
    static OTHER_LLMGW: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
}

pub fn llmgw() -> PathBuf {
    let own = || std::env::var_os("CARGO_BIN_EXE_llmgw").expect("run this through cargo").into();
    OTHER_LLMGW.with_borrow(Clone::clone).unwrap_or_else(own)
}

/// Makes this thread start another build of llmgw from now on. `None` selects the current build again.
pub fn use_llmgw(binary: Option<PathBuf>) {
    OTHER_LLMGW.set(binary);
}

/// `llmgw`, kept away from the files of the user who runs the tests.
pub fn llmgw_command() -> Command {
    let mut command = Command::new(llmgw());
    command.env("LLMGW_ADMIN_TOKEN", crate::ADMIN_TOKEN).env_remove("LLMGW_SERVER");
    command
}

pub fn path(relative: impl AsRef<Path>) -> PathBuf {
    std::env::var_os("LLMGW_TOOLS").map_or_else(|| repository().join(".tools"), PathBuf::from).join(relative)
}

pub fn envoy() -> PathBuf {
    let envoy = std::env::var_os("LLMGW_ENVOY").map_or_else(|| path("envoy/envoy/_bin/envoy"), PathBuf::from);
    assert!(envoy.exists(), "there is no Envoy at {}; `make test` fetches it", envoy.display());
    envoy
}

/// Whether all the tools are installed. Reports a skip if one is missing, and fails if `LLMGW_NO_SKIPS` is set.
pub fn are_installed(tools: &[&str]) -> bool {
    let Some(missing) = tools.iter().find(|tool| !path(format!("{tool}.installed")).exists()) else { return true };
    assert!(std::env::var_os("LLMGW_NO_SKIPS").is_none(), "`{missing}` is not installed, and no test may be skipped");
    announce_skip(&format!("`{missing}` is not installed; `make test` fetches it"));
    false
}

/// Whether this user may mount a file system in a namespace. Reports a skip if not, and fails if `LLMGW_NO_SKIPS` is set.
pub fn can_mount() -> bool {
    let mount = ["--map-root-user", "--mount", "mount", "-t", "tmpfs", "trial", "/tmp"];
    if Command::new("unshare").args(mount).status().is_ok_and(|status| status.success()) {
        return true;
    }
    assert!(std::env::var_os("LLMGW_NO_SKIPS").is_none(), "`unshare` cannot mount, and no test may be skipped");
    announce_skip("`unshare` cannot mount a file system in a user namespace");
    false
}

/// A folder of other people's data, under `LLMGW_TEST_DATA`. Reports a skip if that is not set.
///
/// It then fails if `LLMGW_NO_SKIPS` is set, unless `LLMGW_WITHOUT_TEST_DATA` is too.
pub fn data(folder: &str) -> Option<PathBuf> {
    let root = std::env::var_os("LLMGW_TEST_DATA").map(PathBuf::from);
    let found = root.as_ref().map(|root| root.join(folder)).filter(|path| path.is_dir());
    if found.is_none() {
        assert!(root.is_none(), "LLMGW_TEST_DATA has no folder `{folder}`");
        let may_skip =
            std::env::var_os("LLMGW_NO_SKIPS").is_none() || std::env::var_os("LLMGW_WITHOUT_TEST_DATA").is_some();
        assert!(may_skip, "LLMGW_TEST_DATA is not set, and no test may be skipped; see docs/development.md");
        announce_skip("LLMGW_TEST_DATA does not name the folder of recorded data");
    }
    found
}

/// An environment variable. Reports a skip if it is not set, and fails if `LLMGW_NO_SKIPS` is.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok();
    if value.is_none() {
        assert!(std::env::var_os("LLMGW_NO_SKIPS").is_none(), "{name} is not set, and no test may be skipped");
        announce_skip(&format!("{name} is not set; see docs/development.md"));
    }
    value
}

/// The number in an environment variable, or `default`.
pub fn number(name: &str, default: u64) -> u64 {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty());
    text.map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

fn announce_skip(why: &str) {
    // Written directly, since the test harness hides what a passing test prints.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let _ = writeln!(std::io::stderr(), "\n*** SKIPPED {test}: {why} ***\n");
}
