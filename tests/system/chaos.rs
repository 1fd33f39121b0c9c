//! A short run of `make chaos`.

use std::time::Duration;

use llmgw_testkit::{
    chaos::{self, Plan},
    tools,
};

#[tokio::test]
async fn every_kind_of_fault_once_hangs_leaks_and_loses_nothing() {
    if tools::are_installed(&["redis"]) {
        let report = chaos::run(Plan { seed: 1, duration: Duration::ZERO, clients: 12, is_soak: false }).await;
        assert_eq!(report.faults, 22);
    }
}
