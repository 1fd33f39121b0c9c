//! Sends canaries: test requests with which the dispatcher checks whether a suspect replica still works.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use http::{HeaderMap, HeaderValue, header};
use llmgw_epp_core::dispatch::{Canary, CanaryRequest, Outcome, ReplicaSpec};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use crate::hub::Hub;

/// A canary that times out counts against its replica only if the replica made no other progress meanwhile.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The canaries that are waiting to be sent, at most one for each replica.
#[derive(Default)]
pub(crate) struct Canaries {
    unsent: Mutex<Vec<Canary>>,
    added: Notify,
}

impl Canaries {
    pub(crate) fn add(&self, canary: Canary) {
        self.unsent.lock().push(canary);
        self.added.notify_one();
    }
}

pub(crate) async fn keep_sending(hub: Arc<Hub>) {
    let mut in_flight = FuturesUnordered::new();
    loop {
        tokio::select! {
            () = hub.canaries.added.notified() => {
                let unsent = std::mem::take(&mut *hub.canaries.unsent.lock());
                in_flight.extend(unsent.into_iter().map(|canary| send(&hub, canary)));
            }
            Some(()) = in_flight.next() => {}
        }
    }
}

async fn send(hub: &Hub, mut canary: Canary) {
    while let Some(request) = canary.next_request(crate::random_id().unwrap_or_default().cast_unsigned()) {
        canary.ended(timeout(TIMEOUT, send_request(hub, request)).await.unwrap_or(Err(Outcome::TimedOut)));
    }
    hub.dispatch(|dispatcher, now| dispatcher.canary_ended(&canary, now));
}

async fn send_request(hub: &Hub, request: CanaryRequest) -> Result<Vec<u8>, Outcome> {
    let call = |(replica, body): (Arc<ReplicaSpec>, Vec<u8>)| {
        let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(request.content_type))]);
        hub.upstreams.call(&replica, request.api, headers, body).read_whole()
    };
    tokio::select! {
        biased;
        response = call(request.to_suspect) => response,
        Some(Err(_)) = OptionFuture::from(request.to_partner.map(call)) => Err(Outcome::NoVerdict),
    }
}
