//! Revokes keys throughout a run, and checks that no gateway accepts one whose revocation was confirmed.

use std::{net::SocketAddr, process::Output, time::Duration};

use http::Method;
use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{Client, tools};

/// Keys are created in advance, since revocation can work at times when creation does not.
const SPARE_KEYS: usize = 5;
/// The latest of the revoked keys are tried all the time, and all of them at the end.
const TRIED_OFTEN: usize = 8;

/// Returns how many revocations were confirmed.
pub(super) async fn run(
    controller: watch::Receiver<SocketAddr>,
    gateways: Vec<Client>,
    stop: CancellationToken,
) -> usize {
    let confirmed = Mutex::new(Vec::new());
    let try_often = async |gateway: &Client| {
        loop {
            let latest = Vec::from_iter(confirmed.lock().iter().rev().take(TRIED_OFTEN).cloned());
            assert_refused(gateway, &latest).await;
            sleep(Duration::from_millis(200)).await;
        }
    };
    let work = async {
        tokio::join!(
            keep_revoking(&controller, &confirmed),
            futures_util::future::join_all(gateways.iter().map(try_often))
        )
    };
    stop.run_until_cancelled(work).await;
    let all = confirmed.lock().clone();
    for gateway in &gateways {
        assert_refused(gateway, &all).await;
    }
    all.len()
}

async fn keep_revoking(controller: &watch::Receiver<SocketAddr>, confirmed: &Mutex<Vec<String>>) {
    let mut spare = Vec::new();
    for number in 0_u32.. {
        let path = format!("acme/leavers/p/{number}");
        if spare.len() <= SPARE_KEYS {
            let made = ctl(controller, format!("keys create -p {path}")).await;
            if made.status.success() {
                spare.push((path, String::from_utf8(made.stdout).unwrap().trim().to_owned()));
            }
            if made.status.success() && spare.len() <= SPARE_KEYS {
                continue;
            }
        }
        if !spare.is_empty() {
            let (path, key) = spare.remove(0);
            if ctl(controller, format!("keys revoke {path}")).await.status.success() {
                confirmed.lock().push(key);
            }
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn ctl(controller: &watch::Receiver<SocketAddr>, line: String) -> Output {
    let mut command = tokio::process::Command::from(tools::llmgw_command());
    command.args(["ctl", "--server", &controller.borrow().to_string()]).args(line.split(' '));
    command.kill_on_drop(true).output().await.unwrap()
}

async fn assert_refused(gateway: &Client, keys: &[String]) {
    for key in keys {
        if let Ok(response) = gateway.open(Method::GET, "/me", &[("x-api-key", key)], "").await {
            assert_ne!(response.status, 200, "a key was accepted after its revocation had been confirmed");
        }
    }
}
