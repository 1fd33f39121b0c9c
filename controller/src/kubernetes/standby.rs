//! Proxies callers to the leader, so that one Service can select every controller.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{
    Json, Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
    routing::any,
};
use http::{HeaderValue, StatusCode};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use llmgw_proto::transport::Connection;
use serde_json::json;
use tokio::{
    io::copy_bidirectional,
    net::TcpStream,
    sync::{Semaphore, watch},
    time::timeout,
};
use tower::ServiceExt;

use crate::{api, hub::Hub};

/// Enough for all agents and pickers of the largest fleet.
const MAX_CONNECTIONS: usize = 12_000;
/// Long enough for a restore. A proxied request also ends when its client disconnects.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(3600);
/// Marks a proxied request to prevent a loop, since two standbys may each briefly believe that the other leads.
const PROXIED_HEADER: &str = "x-llmgw-passed-on";

/// Proxies connections and admin requests to the leader.
pub(super) struct Standby {
    leader: watch::Receiver<Option<IpAddr>>,
    admin_port: u16,
    permits: Arc<Semaphore>,
}

impl Standby {
    pub(super) fn new(leader: watch::Receiver<Option<IpAddr>>, admin_port: u16) -> Self {
        Self { leader, admin_port, permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)) }
    }

    /// Forwards a TCP connection to the leader without terminating TLS. The connection is closed when the leader
    /// changes.
    pub(super) fn proxy_connection(&self, connection: Connection, port: u16) {
        let mut leader = self.leader.clone();
        let Some(address) = *leader.borrow_and_update() else { return };
        let Some(caller) = connection.into_tcp() else { return };
        let Ok(permit) = self.permits.clone().try_acquire_owned() else { return };
        tokio::spawn(async move {
            let splice = async {
                let mut onward = TcpStream::connect((address, port)).await?;
                onward.set_nodelay(true)?;
                copy_bidirectional(&mut TcpStream::from_std(caller)?, &mut onward).await
            };
            tokio::select! {
                _ = splice => {}
                _ = leader.changed() => {}
            }
            drop(permit);
        });
    }

    pub(super) fn api(&self, hub: Arc<OnceLock<Arc<Hub>>>) -> Router {
        let leader = self.leader.clone();
        let port = self.admin_port;
        let answer = async move |request: Request| {
            if let Some(hub) = hub.get() {
                let (mut head, body) = request.into_parts();
                // Clear the outer route's `{*rest}` match, which the inner router would see as an extra path parameter.
                head.extensions.clear();
                return api::for_admin_token(hub.clone())
                    .oneshot(Request::from_parts(head, body))
                    .await
                    .into_response();
            }
            let address = leader.borrow().map(|address| SocketAddr::new(address, port));
            proxy_request(address, request).await.unwrap_or_else(|| {
                let error =
                    json!({"error": {"code": "no_leader", "message": "no controller leads; try again shortly"}});
                (StatusCode::SERVICE_UNAVAILABLE, Json(error)).into_response()
            })
        };
        Router::new().route("/admin/{*rest}", any(answer))
    }
}

async fn proxy_request(leader: Option<SocketAddr>, mut request: Request) -> Option<Response> {
    if request.headers_mut().insert(PROXIED_HEADER, HeaderValue::from_static("1")).is_some() {
        return None;
    }
    *request.uri_mut() = format!("http://{}{}", leader?, request.uri().path_and_query()?).parse().ok()?;
    let answer = timeout(ADMIN_TIMEOUT, Client::builder(TokioExecutor::new()).build_http().request(request));
    Some(answer.await.ok()?.ok()?.map(Body::new))
}
