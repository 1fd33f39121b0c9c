//! `ctl cert`: creates a certificate authority, and issues certificates for the roles.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use llmgw_config::{OBJECT_NAME_RULE, is_object_name};
use llmgw_proto::{
    authority::{Authority, Issued},
    tls::{Peer, Role},
};
use serde_json::json;

use crate::{
    atomic_file,
    cli::{CertCommand, CertFiles, Output},
};

const AUTHORITY: &str = "ca";

pub(super) fn run(command: CertCommand, output: Output) -> Result<()> {
    let (files, stem, issued) = match command {
        CertCommand::InitCa(files) => {
            let issued = Authority::create(files.lifetime(3650))?;
            (files, AUTHORITY.into(), issued)
        }
        CertCommand::IssueServer { hosts, files } => {
            let hosts: Vec<String> = hosts.iter().map(|host| host.trim().to_ascii_lowercase()).collect();
            for host in &hosts {
                let is_host = host.parse::<IpAddr>().is_ok() || is_object_name(host.trim_start_matches("*."));
                ensure!(is_host, "`{}` must be a host name or an IP address, without a port", host.escape_debug());
            }
            let issued = files.authority()?.issue_server(hosts, files.lifetime(730))?;
            (files, "server".into(), issued)
        }
        CertCommand::IssueClient { node, picker, files } => {
            let role = if node.is_some() { Role::Agent } else { Role::Picker };
            let name = node.or(picker).unwrap_or_default();
            ensure!(is_object_name(&name), "the name `{}` {OBJECT_NAME_RULE}", name.escape_debug());
            let stem = format!("{role}-{name}");
            let issued = files.authority()?.issue_client(&Peer { role, name }, files.lifetime(730))?;
            (files, stem, issued)
        }
    };
    let [cert, key] = files.paths(&stem);
    for path in [&cert, &key] {
        ensure!(files.force || !path.exists(), "{} exists; pass --force to replace it", path.display());
    }
    write(&key, &issued.key, 0o600, &files.dir)?;
    write(&cert, &issued.certificate, 0o644, &files.dir)?;
    let [cert, key] = [cert, key].map(|path| path.display().to_string());
    output.print(&json!({"cert": cert, "key": key}), |_| format!("wrote {cert} and {key}\n"))
}

impl CertFiles {
    fn lifetime(&self, default_days: u64) -> Duration {
        Duration::from_secs(self.days.unwrap_or(default_days) * 86_400)
    }

    fn paths(&self, stem: &str) -> [PathBuf; 2] {
        [format!("{stem}.pem"), format!("{stem}-key.pem")].map(|name| self.dir.join(name))
    }

    fn authority(&self) -> Result<Authority> {
        let read = |path: PathBuf| {
            fs::read_to_string(&path)
                .with_context(|| format!("cannot read {}; `llmgw ctl cert init-ca` creates it", path.display()))
        };
        let [certificate, key] = self.paths(AUTHORITY).map(read);
        Authority::open(&Issued { certificate: certificate?, key: key? })
            .with_context(|| format!("the authority in {} is damaged", self.dir.display()))
    }
}

/// A running role reads these files at any moment, so each is replaced whole.
fn write(path: &Path, text: &str, mode: u32, directory: &Path) -> Result<()> {
    let write = || -> Result<()> {
        fs::create_dir_all(directory)?;
        atomic_file::prepare(directory, text.as_bytes(), mode)?.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
