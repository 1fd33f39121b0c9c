//! `ctl backup` and `ctl restore`.

use std::{
    io::{self, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::body::Body;
use futures_util::StreamExt;
use http::Method;
use tempfile::NamedTempFile;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::client::{Client, TIMEOUT};
use crate::{
    cli::Output,
    table::{list, show},
};

const RESTORE_TIMEOUT: Duration = Duration::from_secs(3600);

/// An older file of that name is replaced only by a whole backup.
pub(super) async fn save(client: &Client, path: &Path) -> Result<()> {
    if path == "-" {
        return download(client, &mut io::stdout()).await;
    }
    let unwritable = || format!("cannot write {}", path.display());
    let directory = std::path::absolute(path).with_context(unwritable)?.with_file_name("");
    let mut draft =
        NamedTempFile::new_in(directory).map_err(|error| io::Error::from(error.kind())).with_context(unwritable)?;
    download(client, &mut draft).await?;
    draft.as_file().sync_all().and_then(|()| Ok(draft.persist(path)?)).with_context(unwritable)?;
    eprintln!("saved {}", path.display());
    Ok(())
}

async fn download(client: &Client, target: &mut impl Write) -> Result<()> {
    let mut pieces = client.get("backup").await?.body.into_data_stream();
    while let Some(piece) = timeout(TIMEOUT, pieces.next()).await.context("the controller stopped sending")? {
        target.write_all(&piece.context("the backup broke off")?)?;
    }
    Ok(target.flush()?)
}

pub(super) async fn restore(client: &Client, path: &Path, replace: bool, output: Output) -> Result<()> {
    let body = if path == "-" {
        Body::from_stream(ReaderStream::new(tokio::io::stdin()))
    } else {
        let file = tokio::fs::File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
        Body::from_stream(ReaderStream::new(file))
    };
    let route = format!("backup?replace={replace}");
    let answer = client.send(Method::PUT, &route, body, RESTORE_TIMEOUT).await?;
    let answer = answer.json().await?;
    for key in list(&answer["revivedKeys"]) {
        eprintln!("warning: the key {} was revoked after the backup, and works again", show(key));
    }
    output.print(&answer, |answer| format!("restored {} rows\n", answer["rows"]))
}
