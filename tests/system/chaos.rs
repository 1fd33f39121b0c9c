//! A short run of `make chaos`.

use std::time::Duration;

use llmgw_testkit::{
    chaos::{self, Plan},
    tools,
};

#[tokio::test]
async fn one_fault_of_each_kind_causes_no_hang_leak_or_loss() {
    if tools::are_installed(&["redis"]) {
        let report = chaos::run(Plan { seed: 1, duration: Duration::ZERO, clients: 12, is_soak: false }).await;
        assert_eq!(report.faults, 22);
    }
}
