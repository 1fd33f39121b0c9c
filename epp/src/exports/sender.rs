//! Sends one destination's events in batches over OTLP/HTTP. A batch that fails is dropped.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use http::header;
use llmgw_config::settings::ContentExport;
use llmgw_proto::transport::root_cause;
use tokio::{sync::mpsc, task::spawn_blocking};
use tracing::{info, warn};

use super::{FinishedRequest, events};
use crate::{
    credential::{self, CredentialError},
    traces::ExportStats,
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A batch is closed once it has this many bytes of prompts and responses. Collectors accept requests of 4 MiB or more.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_EVENTS: usize = 128;

pub(super) struct Sender {
    name: String,
    settings: ContentExport,
    client: reqwest::Client,
    stats: Arc<ExportStats>,
}

impl Sender {
    pub(super) async fn new(
        name: &str,
        settings: &ContentExport,
        stats: Arc<ExportStats>,
    ) -> Result<Self, CredentialError> {
        let builder =
            credential::client_builder(settings.url.starts_with("https:"), settings.ca_file.as_deref()).await?;
        credential::authorization(settings.authorization_file.as_deref()).await?;
        Ok(Self { name: name.into(), settings: settings.clone(), client: builder.timeout(TIMEOUT).build()?, stats })
    }

    pub(super) async fn run(self, mut queue: mpsc::Receiver<FinishedRequest>) {
        let mut was_failing = false;
        while let Some(first) = queue.recv().await {
            let batch = fill_batch(first, &mut queue);
            let count = batch.len() as u64;
            let sent = self.send(batch).await;
            let counter = if sent.is_ok() { &self.stats.exported } else { &self.stats.failed };
            counter.fetch_add(count, Ordering::Relaxed);
            match &sent {
                Err(error) if !was_failing => {
                    warn!(destination = self.name, error, "content cannot be exported; dropping it")
                }
                Ok(()) if was_failing => info!(destination = self.name, "content is being exported again"),
                _ => {}
            }
            was_failing = sent.is_err();
        }
    }

    async fn send(&self, batch: Vec<FinishedRequest>) -> Result<(), String> {
        let settings = self.settings.clone();
        let encoded = spawn_blocking(move || (events::encode(&batch, &settings), batch)).await;
        // The batch keeps its memory reservation until it has been sent.
        let (body, _batch) = encoded.map_err(|error| error.to_string())?;
        let mut request = self.client.post(&self.settings.url).header(header::CONTENT_TYPE, "application/x-protobuf");
        let authorization = credential::authorization(self.settings.authorization_file.as_deref()).await;
        if let Some(value) = authorization.map_err(|error| error.to_string())? {
            request = request.header(header::AUTHORIZATION, value);
        }
        let status = request.body(body).send().await.map_err(|error| root_cause(&error))?.status();
        if status.is_success() { Ok(()) } else { Err(format!("it answers {status}")) }
    }
}

fn fill_batch(first: FinishedRequest, queue: &mut mpsc::Receiver<FinishedRequest>) -> Vec<FinishedRequest> {
    let bytes_of = |finished: &FinishedRequest| finished.capture.request.len() + finished.capture.response.len();
    let mut bytes = bytes_of(&first);
    let mut batch = vec![first];
    while bytes < BATCH_BYTES
        && batch.len() < BATCH_EVENTS
        && let Ok(next) = queue.try_recv()
    {
        bytes += bytes_of(&next);
        batch.push(next);
    }
    batch
}
