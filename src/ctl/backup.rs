//! `ctl backup` and `ctl restore`.

use std::{
    io::{self, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use llmgw_controller_core::api::{RestoreQuery, RestoreReport, endpoints};
use reqwest::Body;
use tempfile::NamedTempFile;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::{
    Unconfirmed,
    client::{Client, Request, TIMEOUT},
};
use crate::{cli::Output, table::show};

const RESTORE_TIMEOUT: Duration = Duration::from_secs(3600);

/// An older file of that name is replaced only by a whole backup.
pub(super) async fn save(client: &Client, path: &Path) -> Result<()> {
    if path == "-" {
        return download(client, &mut io::stdout()).await;
    }
    let unwritable = || format!("cannot write {}", path.display());
    let directory = std::path::absolute(path).with_context(unwritable)?.with_file_name("");
    let mut temporary =
        NamedTempFile::new_in(directory).map_err(|error| io::Error::from(error.kind())).with_context(unwritable)?;
    download(client, &mut temporary).await?;
    temporary.as_file().sync_all().and_then(|()| Ok(temporary.persist(path)?)).with_context(unwritable)?;
    eprintln!("saved {}", path.display());
    Ok(())
}

async fn download(client: &Client, target: &mut impl Write) -> Result<()> {
    let mut chunks = client.get(endpoints::BACK_UP.path).await?.body.into_data_stream();
    while let Some(chunk) = timeout(TIMEOUT, chunks.next()).await.context("the controller stopped sending")? {
        target.write_all(&chunk.context("the backup broke off")?)?;
    }
    Ok(target.flush()?)
}

pub(super) async fn restore(
    client: &Client,
    path: &Path,
    replace: bool,
    revive: &[llmgw_tenancy::Path],
    output: Output,
) -> Result<()> {
    let body = if path == "-" {
        Body::wrap_stream(ReaderStream::new(tokio::io::stdin()))
    } else {
        let file = tokio::fs::File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
        Body::wrap_stream(ReaderStream::new(file))
    };
    let revive = Vec::from_iter(revive.iter().map(ToString::to_string)).join("\n");
    let mut request = Request::new(&endpoints::RESTORE, "", &RestoreQuery { replace, revive })?;
    request.body = body;
    let restored: RestoreReport = client.send(request, RESTORE_TIMEOUT).await?.json().await?;
    for warning in &restored.report.warnings {
        eprintln!("warning: {}", show(warning));
    }
    for (keys, what) in [
        (&restored.revoked_keys, "was revoked after the backup, and stays revoked"),
        (&restored.rotated_keys, "was rotated after the backup, and keeps its newer secret"),
        (&restored.revived_keys, "was revoked after the backup, and works again"),
    ] {
        for key in keys {
            eprintln!("the key {key} {what}");
        }
    }
    if let Some(date) = restored.keys_as_of.as_ref().map(show) {
        eprintln!(
            "warning: neither this store nor a gateway knew of later changes, so keys and accounts are as of the backup, \
             whose last change is of {date}. Revoke again what was revoked since"
        );
    }
    if let Some(date) = restored.accounts_as_of.as_ref().map(show) {
        eprintln!(
            "warning: gateways know nothing of passwords and roles, so those are as of the backup, whose last change is of \
             {date}. All sessions have ended. Repeat the changes to accounts that were made since"
        );
    }
    output.print(&restored, |restored| format!("restored {} rows\n", restored.rows))?;
    Unconfirmed::check(&restored.report)
}
