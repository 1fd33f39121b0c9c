//! The gRPC service from which pickers get keys, and to which they bring usage.

use std::{pin::Pin, sync::Arc};

use llmgw_controller_core::tenancy::TenancyError;
use llmgw_proto::{
    tls::Role,
    v1::{ClaimRequest, ClaimedKey, TenantUpdate, UsageReceipt, UsageReport, WatchTenants, tenants_server::Tenants},
};
use tokio::sync::OnceCell;
use tokio_stream::Stream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, metadata::MetadataMap};

use super::{BooksError, feed::News};
use crate::{hub::Hub, server::Caller};

/// For one connection.
pub(crate) struct Service {
    hub: Arc<Hub>,
    caller: Caller,
    stop: CancellationToken,
    /// Reviewing a token for each report would load the API server.
    is_proved: OnceCell<()>,
}

impl Service {
    pub(crate) fn new(hub: Arc<Hub>, caller: Caller, stop: CancellationToken) -> Self {
        Self { hub, caller, stop, is_proved: OnceCell::new() }
    }

    async fn admit(&self, call: &MetadataMap) -> Result<(), Status> {
        self.is_proved.get_or_try_init(async || self.caller.prove(Role::Picker, call).await.map(drop)).await.copied()
    }
}

impl From<BooksError> for Status {
    fn from(error: BooksError) -> Self {
        match error {
            BooksError::Tenancy(TenancyError::UnknownLink) => Self::not_found(error.to_string()),
            _ => Self::unavailable(error.to_string()),
        }
    }
}

#[tonic::async_trait]
impl Tenants for Service {
    type WatchStream = Pin<Box<dyn Stream<Item = Result<TenantUpdate, Status>> + Send>>;

    async fn watch(&self, request: Request<WatchTenants>) -> Result<Response<Self::WatchStream>, Status> {
        self.admit(request.metadata()).await?;
        self.hub.books.loaded().await?;
        let (hub, stop, epoch) = (self.hub.clone(), self.stop.clone(), self.hub.epoch);
        Ok(Response::new(Box::pin(async_stream::stream! {
            while !stop.is_cancelled() {
                let (tree, mut news) = hub.books.subscribe();
                for piece in tree {
                    yield Ok(TenantUpdate { epoch, ..piece });
                }
                while let Some(Ok(News::Update(update))) = stop.run_until_cancelled(news.recv()).await {
                    yield Ok(TenantUpdate { epoch, ..Arc::unwrap_or_clone(update) });
                }
            }
        })))
    }

    async fn report(&self, request: Request<UsageReport>) -> Result<Response<UsageReceipt>, Status> {
        self.admit(request.metadata()).await?;
        self.hub.books.add_usage(&request.get_ref().batches).await?;
        Ok(Response::new(UsageReceipt {}))
    }

    async fn claim(&self, request: Request<ClaimRequest>) -> Result<Response<ClaimedKey>, Status> {
        self.admit(request.metadata()).await?;
        let (key, _) = self.hub.books.edit("link", |editor| editor.claim(&request.get_ref().token)).await?;
        Ok(Response::new(ClaimedKey { key }))
    }
}
