//! The gRPC port.

use std::sync::Arc;

use llmgw_proto::{
    MAX_SNAPSHOT_BYTES,
    tls::{ClientAuth, ClientCertificate, Credentials, TlsError},
    transport::Connection,
    v1::{
        agents_server::AgentsServer, insight_server::InsightServer, routes_server::RoutesServer,
        tenants_server::TenantsServer,
    },
};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::{
    agents,
    auth::Caller,
    hub::Hub,
    insight::{self, CertificateRegistration},
    routes, tenancy,
    tokens::Tokens,
};

/// Large enough for a node's report, which has the whole spec and a log tail for each shard.
const MAX_REPORT_BYTES: usize = 32 << 20;

pub(crate) async fn serve(connection: Connection, hub: Arc<Hub>, tokens: Option<Arc<Tokens>>, stop: CancellationToken) {
    let callers = if tokens.is_some() { ClientAuth::CertificateOrToken } else { ClientAuth::CertificateRequired };
    let mut certificate = None;
    let services = |shown: Option<ClientCertificate>| {
        certificate = shown.as_ref().map(|ClientCertificate { holder, expiry }| {
            CertificateRegistration::new(&hub, format!("{} {}", holder.role, holder.name), *expiry)
        });
        let without_certificate = tokens.filter(|_| hub.settings.tls.is_some()).map_or(Caller::Trusted, Caller::Token);
        let caller = shown.map_or(without_certificate, |shown| Caller::Certified(shown.holder));
        let agents = agents::Service { hub: hub.clone(), caller: caller.clone(), stop: stop.clone() };
        let tenants = tenancy::Service::new(hub.clone(), caller.clone(), stop.clone());
        let insight = insight::Service { hub: hub.clone(), caller: caller.clone(), stop: stop.clone() };
        let routes = routes::Service { hub: hub.clone(), caller, stop: stop.clone() };
        tonic::service::Routes::new(RoutesServer::new(routes))
            .add_service(InsightServer::new(insight).max_decoding_message_size(MAX_REPORT_BYTES))
            .add_service(TenantsServer::new(tenants).max_decoding_message_size(MAX_SNAPSHOT_BYTES))
            .add_service(AgentsServer::new(agents).max_decoding_message_size(MAX_REPORT_BYTES))
    };
    let served: Result<(), TlsError> = async {
        let acceptor = match &hub.settings.tls {
            Some(files) => Some(Credentials::read(files).await?.acceptor(callers, b"h2")?),
            None => None,
        };
        connection.serve_authenticated(acceptor.as_ref(), services, stop.cancelled()).await
    }
    .await;
    drop(certificate);
    if let Err(error) = served {
        warn!(%error, "caller refused");
    }
}
