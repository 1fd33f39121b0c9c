//! The statistics that pickers report, and the channels for querying them.

use std::{collections::BTreeMap, sync::Arc};

use llmgw_controller_core::{OBSERVATION_LIFETIME, traffic::Traffic};
use llmgw_fleet::Time;
use llmgw_proto::v1::{PickerQuery, PickerQueryResponse, PickerStats};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::Instant};

/// Sends queries to one picker, each with a channel for the response.
pub(crate) type QuerySender = mpsc::Sender<(PickerQuery, mpsc::Sender<PickerQueryResponse>)>;

pub(crate) struct Picker {
    pub(crate) stats: Arc<PickerStats>,
    pub(crate) last_report_at: Instant,
    pub(crate) queries: QuerySender,
}

impl Picker {
    /// Whether the picker has reported recently. A frozen or partitioned picker keeps its stream for a while.
    pub(crate) fn is_live(&self) -> bool {
        self.last_report_at.elapsed() < OBSERVATION_LIFETIME
    }
}

pub(crate) struct Insight {
    pub(crate) traffic: Mutex<Traffic>,
    /// The pickers that have reported, by stream id.
    pub(crate) pickers: Mutex<BTreeMap<u64, Picker>>,
    /// The holder and the expiry time of each client certificate in use, by connection id.
    pub(crate) certificates: Mutex<BTreeMap<u64, (String, i64)>>,
}

impl Insight {
    pub(crate) fn new(now: Time) -> Self {
        Self { traffic: Mutex::new(Traffic::new(now)), pickers: Mutex::default(), certificates: Mutex::default() }
    }

    pub(crate) fn picker_stats(&self) -> Vec<Arc<PickerStats>> {
        self.pickers.lock().values().filter(|picker| picker.is_live()).map(|picker| picker.stats.clone()).collect()
    }
}
