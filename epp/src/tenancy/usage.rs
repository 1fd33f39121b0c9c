//! Delivers usage to the controller. Records move from memory into the journal, and stay there until they are
//! acknowledged.

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use llmgw_config::ByteSize;
use llmgw_proto::{
    Reconnect, UNFINISHED_STATUS,
    v1::{UsageBatch, UsageRecord, UsageReport},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    NO_CONTROLLER, Tenancy, frames,
    journal::{Journal, Position, Segment},
};
use crate::StartError;

/// How long a record may stay in memory before it is written to the journal.
const INTERVAL: Duration = Duration::from_millis(200);
/// The limit on records that are not yet in the journal. It is reached only while the disk hangs.
const MAX_UNWRITTEN: usize = 100_000;
const RECORDS_PER_WRITE: usize = 2000;

/// The usage records that the controller has not yet stored.
pub(crate) struct Outbox {
    shared: Arc<Shared>,
    /// Held during a delivery, so that only one runs at a time.
    delivery_lock: tokio::sync::Mutex<()>,
}

struct Shared {
    run_id: i64,
    unwritten: Mutex<Vec<UsageRecord>>,
    /// The journal and the sequence number of its last batch. It is locked only on blocking threads.
    journal: Mutex<(Journal, i64)>,
    waiting_bytes: AtomicU64,
    dropped: AtomicU64,
    damaged_bytes: AtomicU64,
    is_journal_failing: AtomicBool,
    is_undeliverable: AtomicBool,
}

impl Outbox {
    pub(super) fn open(directory: Option<&Path>, max_bytes: ByteSize) -> Result<Self, StartError> {
        let journal = Journal::open(directory, max_bytes.0 as u64).map_err(|error| StartError::Journal {
            directory: directory.map_or_else(std::env::temp_dir, Into::into),
            error,
        })?;
        let shared = Shared {
            run_id: crate::random_id()?,
            unwritten: Mutex::default(),
            waiting_bytes: journal.waiting_bytes().into(),
            is_journal_failing: journal.is_failing.into(),
            journal: Mutex::new((journal, 0)),
            damaged_bytes: AtomicU64::new(0),
            is_undeliverable: AtomicBool::new(false),
            dropped: AtomicU64::new(0),
        };
        Ok(Self { shared: Arc::new(shared), delivery_lock: tokio::sync::Mutex::default() })
    }

    pub(crate) fn add(&self, record: UsageRecord) {
        let mut unwritten = self.shared.unwritten.lock();
        if unwritten.len() < MAX_UNWRITTEN { unwritten.push(record) } else { self.shared.count_dropped(1) }
    }

    #[cfg(test)]
    pub(crate) fn unwritten(&self) -> Vec<UsageRecord> {
        self.shared.unwritten.lock().clone()
    }

    pub(crate) fn waiting_bytes(&self) -> u64 {
        self.shared.waiting_bytes.load(Ordering::Relaxed)
    }

    /// Whether any record has not been stored by the controller yet, including records that are being journalled.
    pub(crate) fn is_pending(&self) -> bool {
        let has_unwritten = !self.shared.unwritten.lock().is_empty();
        has_unwritten || self.shared.journal.is_locked() || self.waiting_bytes() > 0
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.shared.dropped.load(Ordering::Relaxed)
    }

    pub(crate) fn damaged_bytes(&self) -> u64 {
        self.shared.damaged_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn is_journal_failing(&self) -> bool {
        self.shared.is_journal_failing.load(Ordering::Relaxed)
    }

    /// Whether usage waits because the latest attempt to deliver it has failed.
    pub(crate) fn is_delivery_failing(&self) -> bool {
        self.waiting_bytes() > 0 && self.shared.is_undeliverable.load(Ordering::Relaxed)
    }

    /// The id that distinguishes this run of the picker from every other.
    pub(crate) fn run_id(&self) -> i64 {
        self.shared.run_id
    }

    /// Returns a report of the undelivered batches from `start` on, and the range of positions that it covers.
    pub(crate) async fn copy_from(&self, start: Position) -> io::Result<(UsageReport, std::ops::Range<Position>)> {
        let read = move |_: &Shared, (journal, _): &mut (Journal, i64)| {
            let segment = journal.read(start)?;
            Ok((report_of(&segment), start.max(journal.head())..segment.end))
        };
        self.with_journal(read).await.flatten()
    }

    pub(super) async fn write(&self) {
        let write = |shared: &Shared, (journal, sequence): &mut (Journal, i64)| {
            journal.write_out();
            let mut unwritten = std::mem::take(&mut *shared.unwritten.lock());
            // The remaining space is kept for final records.
            if journal.is_filling() {
                unwritten.retain(|record| record.status != UNFINISHED_STATUS);
            }
            while !unwritten.is_empty() {
                let count = unwritten.len().min(RECORDS_PER_WRITE);
                let mut frames = Vec::new();
                for record in unwritten.drain(..count) {
                    *sequence += 1;
                    frames::append(&mut frames, &batch_of(record, shared.run_id, *sequence).encode_to_vec());
                }
                if !journal.append(frames) {
                    shared.count_dropped(count as u64);
                }
            }
        };
        let _ = self.with_journal(write).await;
    }

    async fn with_journal<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared, &mut (Journal, i64)) -> T + Send + 'static,
    ) -> io::Result<T> {
        let shared = self.shared.clone();
        let work = move || {
            let mut journal = shared.journal.lock();
            let result = work(&shared, &mut journal);
            shared.waiting_bytes.store(journal.0.waiting_bytes(), Ordering::Relaxed);
            shared.damaged_bytes.store(journal.0.damaged_bytes, Ordering::Relaxed);
            shared.is_journal_failing.store(journal.0.is_failing, Ordering::Relaxed);
            result
        };
        Ok(spawn_blocking(work).await?)
    }
}

impl Shared {
    fn count_dropped(&self, records: u64) {
        if self.dropped.fetch_add(records, Ordering::Relaxed) == 0 {
            warn!("the usage journal is full, so usage is being lost");
        }
    }
}

/// Wraps one record in a batch of its own, so that a corrupt journal frame loses only that record.
fn batch_of(record: UsageRecord, run_id: i64, sequence: i64) -> UsageBatch {
    let mut batch = UsageBatch { writer: run_id, sequence, ..UsageBatch::default() };
    let list = if record.status == UNFINISHED_STATUS { &mut batch.progress } else { &mut batch.records };
    *list = vec![record];
    batch
}

fn report_of(segment: &Segment) -> UsageReport {
    UsageReport { batches: segment.batches.iter().filter_map(|bytes| UsageBatch::decode(&bytes[..]).ok()).collect() }
}

pub(super) async fn keep_delivering(tenancy: &Tenancy) {
    let write = async {
        loop {
            sleep(INTERVAL).await;
            let has_records = !tenancy.usage.shared.unwritten.lock().is_empty();
            tenancy.is_cache_dirty.fetch_or(has_records, Ordering::Relaxed);
            if has_records || tenancy.usage.is_journal_failing() {
                tenancy.usage.write().await;
            }
        }
    };
    let deliver = async {
        let mut reconnect = Reconnect::default();
        loop {
            let result = deliver(tenancy).await;
            let is_failing = result.is_err();
            match (tenancy.usage.shared.is_undeliverable.swap(is_failing, Ordering::Relaxed), result) {
                (false, Err(error)) => warn!(error, "usage cannot be delivered; keeping it in the journal"),
                (true, Ok(())) => info!("usage is being delivered again"),
                _ => {}
            }
            if is_failing {
                reconnect.back_off().await;
            } else {
                sleep(INTERVAL / 2).await;
            }
        }
    };
    tokio::join!(write, deliver);
}

pub(super) async fn deliver_last(tenancy: &Tenancy, time_limit: Duration) {
    let attempts = async {
        while deliver(tenancy).await.is_err() {
            sleep(INTERVAL).await;
        }
    };
    if timeout(time_limit, attempts).await.is_err() {
        warn!(bytes = tenancy.usage.waiting_bytes(), "usage is left in the journal");
    }
}

/// Delivers batches until the journal is empty.
async fn deliver(tenancy: &Tenancy) -> Result<(), String> {
    let outbox = &tenancy.usage;
    let _guard = outbox.delivery_lock.lock().await;
    while outbox.waiting_bytes() > 0 {
        if !tenancy.is_connected() {
            return Err(NO_CONTROLLER.into());
        }
        let segment = outbox.with_journal(|_, (journal, _)| journal.read(0)).await.flatten();
        let segment = segment.map_err(|error| format!("the journal cannot be read: {error}"))?;
        tenancy.report(report_of(&segment)).await?;
        outbox
            .with_journal(move |_, (journal, _)| journal.acknowledge(&segment))
            .await
            .map_err(|error| error.to_string())?;
    }
    Ok(())
}
