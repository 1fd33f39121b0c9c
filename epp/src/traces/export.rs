//! Sends traces to the collector in batches, over OTLP/gRPC.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use http::{HeaderMap, HeaderName};
use llmgw_config::settings::Tracing;
use opentelemetry::KeyValue;
use opentelemetry_otlp::{ExporterBuildError, SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{Resource, trace::SpanExporter as _};
use tokio::{sync::mpsc, time::timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{
    metadata::MetadataMap,
    transport::{Certificate, ClientTlsConfig},
};
use tracing::{info, warn};

use super::{ExportStats, spans};
use crate::pipeline::RequestLog;

/// The most traces in one batch, which keeps a batch far below the 4 MiB that collectors accept by default.
const BATCH_TRACES: usize = 128;
/// How long a batch waits for more traces after its first.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum TracingSetupError {
    #[error("tracing.caFile: {} cannot be read: {error}", path.display())]
    Authority { path: PathBuf, error: io::Error },
    #[error("tracing.headers.{0} cannot be sent as a header")]
    Header(String),
    #[error("tracing cannot be set up: {0}")]
    Exporter(#[from] ExporterBuildError),
}

/// The handle of the task that exports traces. Dropping it loses the queued traces.
pub(crate) struct Export {
    closing: CancellationToken,
    task: AbortOnDropHandle<()>,
    time_limit: Duration,
}

impl Export {
    pub(super) async fn start(
        endpoint: &str,
        settings: &Tracing,
        records: mpsc::Receiver<RequestLog>,
        stats: Arc<ExportStats>,
    ) -> Result<Self, TracingSetupError> {
        let closing = CancellationToken::new();
        let sender = Sender {
            exporter: exporter(endpoint, settings).await?,
            records,
            stats,
            closing: closing.clone(),
            time_limit: settings.timeout,
        };
        Ok(Self {
            closing,
            task: AbortOnDropHandle::new(tokio::spawn(llmgw_proto::exit_on_panic::task(sender.run()))),
            time_limit: settings.timeout,
        })
    }

    /// Sends the queued traces, within `tracing.timeout`, and stops the task.
    pub(crate) async fn close(self) {
        self.closing.cancel();
        if timeout(self.time_limit, self.task).await.is_err() {
            warn!("the collector did not take the last traces in time");
        }
    }
}

async fn exporter(endpoint: &str, settings: &Tracing) -> Result<SpanExporter, TracingSetupError> {
    let mut headers = HeaderMap::new();
    for (name, value) in &settings.headers {
        let header = name.parse::<HeaderName>().ok().zip(value.parse().ok());
        let (name, value) = header.ok_or_else(|| TracingSetupError::Header(name.clone()))?;
        headers.insert(name, value);
    }
    let mut builder = SpanExporter::builder()
        .with_tonic()
        .with_endpoint(endpoint)
        .with_timeout(settings.timeout)
        .with_metadata(MetadataMap::from_headers(headers));
    if let Some(path) = &settings.ca_file {
        let pem = tokio::fs::read(path).await;
        let pem = pem.map_err(|error| TracingSetupError::Authority { path: path.clone(), error })?;
        builder = builder.with_tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)));
    } else if settings.uses_tls() {
        builder = builder.with_tls_config(ClientTlsConfig::new().with_enabled_roots());
    }
    let mut exporter = builder.build()?;
    exporter.set_resource(&resource(settings));
    Ok(exporter)
}

fn resource(settings: &Tracing) -> Resource {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let configured =
        settings.resource_attributes.iter().map(|(name, value)| KeyValue::new(name.clone(), value.clone()));
    Resource::builder()
        .with_service_name(settings.service_name.clone())
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("host.name", host))
        .with_attributes(configured)
        .build()
}

struct Sender {
    exporter: SpanExporter,
    records: mpsc::Receiver<RequestLog>,
    stats: Arc<ExportStats>,
    closing: CancellationToken,
    time_limit: Duration,
}

impl Sender {
    async fn run(mut self) {
        let mut was_failing = false;
        while let Some(batch) = self.next_batch().await {
            let export = self.exporter.export(batch.iter().flat_map(spans::of).collect());
            let error = match timeout(self.time_limit, export).await {
                Ok(result) => result.err().map(|error| error.to_string()),
                Err(_) => Some("it did not answer within tracing.timeout".into()),
            };
            let count = if error.is_none() { &self.stats.exported } else { &self.stats.failed };
            count.fetch_add(batch.len() as u64, Ordering::Relaxed);
            match &error {
                Some(error) if !was_failing => warn!(error, "the collector takes no traces; dropping them"),
                None if was_failing => info!("the collector takes traces again"),
                _ => {}
            }
            was_failing = error.is_some();
        }
    }

    async fn next_batch(&mut self) -> Option<Vec<RequestLog>> {
        let mut batch = vec![self.next_record().await?];
        let fill = async {
            while batch.len() < BATCH_TRACES
                && let Some(record) = self.next_record().await
            {
                batch.push(record);
            }
        };
        let _ = timeout(LINGER, fill).await;
        Some(batch)
    }

    /// Returns the next request log, or `None` once the exporter is closing and the queue is empty.
    async fn next_record(&mut self) -> Option<RequestLog> {
        tokio::select! {
            record = self.records.recv() => record,
            () = self.closing.cancelled() => self.records.try_recv().ok(),
        }
    }
}
