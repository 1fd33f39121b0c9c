//! Usage on its way to the controller: from memory into the journal, and from there until it is acknowledged.

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use llmgw_config::ByteSize;
use llmgw_proto::{
    tls,
    transport::root_cause,
    v1::{UsageBatch, UsageRecord, UsageReport},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{Gate, journal::Journal};
use crate::StartError;

/// For how long a record is only in memory.
const INTERVAL: Duration = Duration::from_millis(200);
/// Reached only while the disk hangs.
const MAX_UNWRITTEN: usize = 100_000;
const BATCH_RECORDS: usize = 500;
const REPORT_BYTES: usize = 256 << 10;
const RETRY_DELAY: Duration = Duration::from_millis(500);
const REPORT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Outbox {
    shared: Arc<Shared>,
    /// Held by whoever is reporting.
    turn: tokio::sync::Mutex<()>,
}

struct Shared {
    writer: i64,
    unwritten: Mutex<Vec<UsageRecord>>,
    /// With the number of its last batch. Locked only on blocking threads.
    journal: Mutex<(Journal, i64)>,
    waiting_bytes: AtomicU64,
    dropped: AtomicU64,
}

impl Outbox {
    pub(super) fn open(directory: Option<&Path>, max_bytes: ByteSize) -> Result<Self, StartError> {
        let journal = Journal::open(directory, max_bytes.0 as u64).map_err(|error| StartError::Journal {
            directory: directory.map_or_else(std::env::temp_dir, Into::into),
            error,
        })?;
        let shared = Shared {
            writer: crate::random_id()?,
            unwritten: Mutex::default(),
            waiting_bytes: journal.waiting_bytes().into(),
            journal: Mutex::new((journal, 0)),
            dropped: AtomicU64::new(0),
        };
        Ok(Self { shared: Arc::new(shared), turn: tokio::sync::Mutex::default() })
    }

    pub(crate) fn add(&self, record: UsageRecord) {
        let mut unwritten = self.shared.unwritten.lock();
        if unwritten.len() < MAX_UNWRITTEN { unwritten.push(record) } else { self.shared.give_up(1) }
    }

    #[cfg(test)]
    pub(crate) fn unwritten(&self) -> Vec<UsageRecord> {
        self.shared.unwritten.lock().clone()
    }

    pub(crate) fn waiting_bytes(&self) -> u64 {
        self.shared.waiting_bytes.load(Ordering::Relaxed)
    }

    /// Whether any record is in memory, on its way to the journal, or in it.
    pub(crate) fn is_pending(&self) -> bool {
        let has_unwritten = !self.shared.unwritten.lock().is_empty();
        has_unwritten || self.shared.journal.is_locked() || self.waiting_bytes() > 0
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.shared.dropped.load(Ordering::Relaxed)
    }

    async fn write(&self) {
        let _ = self
            .on_disk(|shared, (journal, sequence)| {
                let mut unwritten = std::mem::take(&mut *shared.unwritten.lock()).into_iter();
                while unwritten.len() > 0 {
                    let records = unwritten.by_ref().take(BATCH_RECORDS).collect();
                    *sequence += 1;
                    let batch = UsageBatch { writer: shared.writer, sequence: *sequence, records };
                    if !journal.append(batch.encode_to_vec()) {
                        shared.give_up(batch.records.len() as u64);
                    }
                }
            })
            .await;
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared, &mut (Journal, i64)) -> T + Send + 'static,
    ) -> io::Result<T> {
        let shared = self.shared.clone();
        let work = move || {
            let mut journal = shared.journal.lock();
            let result = work(&shared, &mut journal);
            shared.waiting_bytes.store(journal.0.waiting_bytes(), Ordering::Relaxed);
            result
        };
        Ok(spawn_blocking(work).await?)
    }
}

impl Shared {
    fn give_up(&self, records: u64) {
        if self.dropped.fetch_add(records, Ordering::Relaxed) == 0 {
            warn!("the usage journal is full, so usage is being lost");
        }
    }
}

pub(super) async fn keep_delivering(gate: &Gate) {
    let write = async {
        loop {
            sleep(INTERVAL).await;
            if !gate.usage.shared.unwritten.lock().is_empty() {
                gate.has_news.store(true, Ordering::Relaxed);
                gate.usage.write().await;
            }
        }
    };
    let deliver = async {
        let mut is_failing = false;
        loop {
            let result = deliver(gate).await;
            match (std::mem::replace(&mut is_failing, result.is_err()), result) {
                (false, Err(error)) => warn!(error, "usage cannot be delivered; keeping it in the journal"),
                (true, Ok(())) => info!("usage is being delivered again"),
                _ => {}
            }
            sleep(if is_failing { RETRY_DELAY } else { INTERVAL / 2 }).await;
        }
    };
    tokio::join!(write, deliver);
}

pub(super) async fn deliver_last(gate: &Gate, patience: Duration) {
    let attempts = async {
        gate.usage.write().await;
        while deliver(gate).await.is_err() {
            sleep(INTERVAL).await;
        }
    };
    if timeout(patience, attempts).await.is_err() {
        warn!(bytes = gate.usage.waiting_bytes(), "usage is left in the journal");
    }
}

/// Until nothing waits.
async fn deliver(gate: &Gate) -> Result<(), String> {
    let (outbox, _turn) = (&gate.usage, gate.usage.turn.lock().await);
    while outbox.waiting_bytes() > 0 {
        let mut controller = gate.controller.borrow().clone().ok_or("there is no controller")?;
        let batches = outbox.on_disk(|_, (journal, _)| journal.peek(REPORT_BYTES)).await.flatten();
        let batches = batches.map_err(|error| format!("the journal cannot be read: {error}"))?;
        let report =
            UsageReport { batches: batches.iter().filter_map(|bytes| UsageBatch::decode(&bytes[..]).ok()).collect() };
        let call = tls::call(report, gate.settings.tls.as_ref()).await.map_err(|error| error.to_string())?;
        let receipt =
            timeout(REPORT_TIMEOUT, controller.report(call)).await.map_err(|_| "the controller does not answer")?;
        receipt.map_err(|status| root_cause(&status))?;
        let lengths = Vec::from_iter(batches.iter().map(Vec::len));
        outbox
            .on_disk(move |_, (journal, _)| journal.acknowledge(&lengths))
            .await
            .map_err(|error| error.to_string())?;
    }
    Ok(())
}
