//! The gRPC port, and who may use it.

use std::sync::Arc;

use llmgw_proto::{
    MAX_SNAPSHOT_BYTES,
    tls::{Callers, Credentials, Peer, Role, Shown, TlsError},
    transport::Connection,
    v1::{
        agents_server::AgentsServer, insight_server::InsightServer, routes_server::RoutesServer,
        tenants_server::TenantsServer,
    },
};
use tokio_util::sync::CancellationToken;
use tonic::{Status, metadata::MetadataMap};
use tracing::warn;

use crate::{
    agents,
    hub::Hub,
    insight::{self, ShownCertificate},
    kubernetes::Tokens,
    routes, tenancy,
};

/// A node's report, with the whole spec and a log's tail for each shard.
const MAX_REPORT_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub(crate) enum Caller {
    /// Without TLS, it is what it says it is.
    Trusted,
    Certified(Peer),
    /// Each of its calls must carry a token.
    Unknown(Arc<Tokens>),
}

pub(crate) async fn serve(connection: Connection, hub: Arc<Hub>, tokens: Option<Arc<Tokens>>, stop: CancellationToken) {
    let callers = if tokens.is_some() { Callers::CertifiedOrChecked } else { Callers::Certified };
    let mut certificate = None;
    let services = |shown: Option<Shown>| {
        certificate = shown.as_ref().map(|Shown { holder, expiry }| {
            ShownCertificate::new(&hub, format!("{} {}", holder.role, holder.name), *expiry)
        });
        let unknown = tokens.filter(|_| hub.settings.tls.is_some()).map_or(Caller::Trusted, Caller::Unknown);
        let caller = shown.map_or(unknown, |shown| Caller::Certified(shown.holder));
        let agents = agents::Service { hub: hub.clone(), caller: caller.clone(), stop: stop.clone() };
        let tenants = tenancy::Service::new(hub.clone(), caller.clone(), stop.clone());
        let insight = insight::Service { hub: hub.clone(), caller: caller.clone(), stop: stop.clone() };
        let routes = routes::Service { hub: hub.clone(), caller, stop: stop.clone() };
        tonic::service::Routes::new(RoutesServer::new(routes))
            .add_service(InsightServer::new(insight))
            .add_service(TenantsServer::new(tenants).max_decoding_message_size(MAX_SNAPSHOT_BYTES))
            .add_service(AgentsServer::new(agents).max_decoding_message_size(MAX_REPORT_BYTES))
    };
    let served: Result<(), TlsError> = async {
        let acceptor = match &hub.settings.tls {
            Some(files) => Some(Credentials::read(files).await?.acceptor(callers, b"h2")?),
            None => None,
        };
        connection.serve_known(acceptor.as_ref(), services, stop.cancelled()).await
    }
    .await;
    drop(certificate);
    if let Err(error) = served {
        warn!(%error, "caller refused");
    }
}

impl Caller {
    /// Returns the name that it has proved, if it had to.
    pub(crate) async fn prove(&self, role: Role, call: &MetadataMap) -> Result<Option<String>, Status> {
        let peer = match self {
            Self::Trusted => return Ok(None),
            Self::Certified(peer) => peer.clone(),
            Self::Unknown(tokens) => tokens.review(call).await.map_err(|error| refuse(error.to_string()))?,
        };
        if peer.role != role {
            let (proof, Peer { role: own, name }) = (self.proof(), peer);
            return Err(refuse(format!("the {proof} is for the {own} `{name}`, and no {role} can use it")));
        }
        Ok(Some(peer.name))
    }

    pub(crate) fn proof(&self) -> &'static str {
        if matches!(self, Self::Unknown(_)) { "token" } else { "certificate" }
    }
}

pub(crate) fn refuse(error: String) -> Status {
    warn!(error, "caller refused");
    Status::permission_denied(error)
}
