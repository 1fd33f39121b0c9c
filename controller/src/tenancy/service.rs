//! The gRPC service from which pickers get keys, and to which they report usage.

use std::{pin::Pin, sync::Arc};

use futures_util::future::OptionFuture;
use llmgw_controller_core::tenancy::TenancyError;
use llmgw_proto::{
    tls::Role,
    v1::{
        CacheUses, ClaimRequest, ClaimedKey, Confirmation, Notices, Receipt, TenantUpdate, UsageReport, WatchTenants,
        tenants_server::Tenants,
    },
};
use llmgw_tenancy::{StoreVersion, secret};
use tokio::sync::OnceCell;
use tokio_stream::Stream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, metadata::MetadataMap};

use crate::{
    auth::Caller,
    hub::Hub,
    state::tenants::{
        RegistryError,
        feed::TenantEvent,
        now,
        recovery::{self, Offer, WatchDecision},
    },
};

/// The prefix of a gateway's name if the gateway is a Kubernetes pod.
pub(crate) const POD_PREFIX: &str = "pod/";

/// The service for one connection.
pub(crate) struct Service {
    hub: Arc<Hub>,
    caller: Caller,
    stop: CancellationToken,
    /// The caller is authenticated once per connection, since a TokenReview for each call would load the API server.
    authenticated_name: OnceCell<Option<String>>,
}

impl Service {
    pub(crate) fn new(hub: Arc<Hub>, caller: Caller, stop: CancellationToken) -> Self {
        Self { hub, caller, stop, authenticated_name: OnceCell::new() }
    }

    async fn admit(&self, call: &MetadataMap) -> Result<(), Status> {
        self.authenticated_name.get_or_try_init(|| self.caller.authenticate(Role::Picker, call)).await.map(drop)
    }

    /// Returns the gateway's name. A pod is named after the pod name in its token, so that it can be forgotten when the
    /// pod is deleted.
    fn gateway_name(&self, claimed: &str) -> String {
        match (&self.caller, self.authenticated_name.get()) {
            (Caller::Token(_), Some(Some(pod))) => format!("{POD_PREFIX}{pod}"),
            _ => claimed.into(),
        }
    }
}

/// Fails unless the store's keys may replace those of a gateway that has this version.
async fn check_may_watch(hub: &Hub, known: Option<StoreVersion>) -> Result<(), Status> {
    match recovery::check_gateway(&hub.tenants, known).await? {
        WatchDecision::Watch => Ok(()),
        WatchDecision::Offer(reason) => Err(Status::failed_precondition(reason.to_string())),
    }
}

impl From<RegistryError> for Status {
    fn from(error: RegistryError) -> Self {
        match error {
            RegistryError::Tenancy(TenancyError::UnknownLink) => Self::not_found(error.to_string()),
            _ => Self::unavailable(error.to_string()),
        }
    }
}

#[tonic::async_trait]
impl Tenants for Service {
    type WatchStream = Pin<Box<dyn Stream<Item = Result<TenantUpdate, Status>> + Send>>;

    async fn watch(&self, request: Request<WatchTenants>) -> Result<Response<Self::WatchStream>, Status> {
        self.admit(request.metadata()).await?;
        let WatchTenants { gateway, has_keys, version } = request.into_inner();
        let connection = (!gateway.is_empty()).then(|| self.hub.tenants.gateways.connect(self.gateway_name(&gateway)));
        let connection = OptionFuture::from(connection).await;
        let mut known = has_keys.then(|| version.unwrap_or_default().into());
        check_may_watch(&self.hub, known).await?;
        let hub = self.hub.clone();
        let stop = self.stop.clone();
        let epoch = hub.epoch;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let _connection = connection;
            while !stop.is_cancelled() {
                let (tree, mut events) = hub.tenants.subscribe()?;
                let mut has_keys = tree.iter().any(|chunk| !chunk.scopes.is_empty());
                for chunk in tree {
                    known = chunk.version.map(Into::into).or(known);
                    yield TenantUpdate { epoch, ..chunk };
                }
                while let Some(Ok(TenantEvent::Update(update))) = stop.run_until_cancelled(events.recv()).await {
                    known = update.version.map(Into::into).or(known);
                    has_keys |= !update.scopes.is_empty();
                    yield TenantUpdate { epoch, ..Arc::unwrap_or_clone(update) };
                }
                // The store may have been replaced under the controller.
                check_may_watch(&hub, known.filter(|_| has_keys && !stop.is_cancelled())).await?;
            }
        })))
    }

    async fn offer(&self, request: Request<TenantUpdate>) -> Result<Response<Receipt>, Status> {
        self.admit(request.metadata()).await?;
        let TenantUpdate { scopes, version, .. } = request.into_inner();
        let scopes = scopes.into_iter().map(TryInto::try_into).collect::<Result<_, llmgw_proto::Malformed>>();
        let scopes = scopes.map_err(|error| Status::invalid_argument(error.to_string()))?;
        recovery::take_offer(&self.hub.tenants, Offer { version: version.unwrap_or_default().into(), scopes }).await?;
        Ok(Response::new(Receipt {}))
    }

    async fn confirm(&self, request: Request<Confirmation>) -> Result<Response<Receipt>, Status> {
        self.admit(request.metadata()).await?;
        let Confirmation { gateway, revision, stale_for_ms } = request.into_inner();
        let name = self.gateway_name(&gateway);
        self.hub.tenants.gateways.change(|gateways| match stale_for_ms {
            Some(stale_for) => gateways.stop(&name, now().saturating_add(stale_for)),
            None => gateways.confirm(&name, revision),
        });
        Ok(Response::new(Receipt {}))
    }

    async fn announce_cache_uses(&self, request: Request<CacheUses>) -> Result<Response<Receipt>, Status> {
        self.admit(request.metadata()).await?;
        self.hub.tenants.push_cache_uses(request.into_inner().uses);
        Ok(Response::new(Receipt {}))
    }

    async fn notify(&self, request: Request<Notices>) -> Result<Response<Receipt>, Status> {
        self.admit(request.metadata()).await?;
        let Notices { exhausted_budgets, issuers_to_refresh } = request.into_inner();
        for (budget, spent) in exhausted_budgets.into_iter().map(Into::into) {
            self.hub.budgets.add_exhausted(budget, spent);
        }
        for wanted in issuers_to_refresh.iter().filter_map(|name| self.hub.issuer_refresh.get(name)) {
            wanted.notify_one();
        }
        Ok(Response::new(Receipt {}))
    }

    async fn report(&self, request: Request<UsageReport>) -> Result<Response<Receipt>, Status> {
        self.admit(request.metadata()).await?;
        self.hub.tenants.add_usage(&request.get_ref().batches).await?;
        Ok(Response::new(Receipt {}))
    }

    async fn claim(&self, request: Request<ClaimRequest>) -> Result<Response<ClaimedKey>, Status> {
        self.admit(request.metadata()).await?;
        let ClaimRequest { token, form_id } = request.into_inner();
        let hub = self.hub.clone();
        // A double click cancels its first request, whose key the second must still get.
        let claimed = tokio::spawn(async move {
            let claim = async { hub.tenants.edit("link", |editor| editor.claim(&token)).await.map(|(key, _)| key) };
            if form_id.is_empty() {
                return claim.await;
            }
            hub.console.claims.once(secret::hash(&format!("{token} {form_id}")), claim).await
        });
        let key = claimed.await.map_err(|error| Status::internal(error.to_string()))??;
        Ok(Response::new(ClaimedKey { key }))
    }
}
