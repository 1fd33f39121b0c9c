//! A typed router for the admin API. A handler whose input or output type differs from its endpoint's does not compile.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::{FromRequest, Path, Query, Request, State},
    handler::Handler,
    routing::{MethodFilter, on},
};
use llmgw_controller_core::api::{Endpoint, Input, Method, PREFIX};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    actor::{Acting, Actor},
    error::ApiError,
    handler::Shared,
    hub::Hub,
};

/// A request to an admin API endpoint, with its input parsed as `I`.
pub(crate) struct ApiCall<I = ()> {
    pub(crate) hub: Arc<Hub>,
    pub(crate) actor: Actor,
    /// The path's parameter. It is empty if the path has none.
    pub(crate) name: String,
    pub(crate) input: I,
}

#[derive(Default)]
pub(crate) struct ApiRouter(Router<Arc<Hub>>);

impl ApiRouter {
    pub(crate) fn serve<I, R, F>(self, endpoint: Endpoint<I, R>, handler: fn(ApiCall<I>) -> F) -> Self
    where
        I: DeserializeOwned + Send + 'static,
        R: Serialize + 'static,
        F: Future<Output = Result<R, ApiError>> + Send + 'static,
    {
        let location = endpoint.input;
        let respond = move |State(hub): Shared,
                            Extension(actor): Acting,
                            name: Option<Path<String>>,
                            request: Request| async move {
            let name = name.map(|Path(name)| name).unwrap_or_default();
            let input = read_input(location, request).await?;
            handler(ApiCall { hub, actor, name, input }).await.map(Json)
        };
        self.serve_raw(endpoint, respond)
    }

    /// For an endpoint that streams a body or reads headers, or whose caller is not known yet.
    pub(crate) fn serve_raw<I, R, T: 'static>(
        self,
        endpoint: Endpoint<I, R>,
        handler: impl Handler<T, Arc<Hub>>,
    ) -> Self {
        let method = match endpoint.method {
            Method::Get => MethodFilter::GET,
            Method::Post => MethodFilter::POST,
            Method::Put => MethodFilter::PUT,
            Method::Patch => MethodFilter::PATCH,
            Method::Delete => MethodFilter::DELETE,
        };
        Self(self.0.route(&format!("{PREFIX}{}", endpoint.path), on(method, handler)))
    }

    pub(crate) fn finish(self) -> Router<Arc<Hub>> {
        self.0
    }
}

async fn read_input<I: DeserializeOwned>(location: Input, request: Request) -> Result<I, ApiError> {
    match location {
        Input::Nothing => I::deserialize(Value::Null).map_err(|error| ApiError::InvalidInput(error.to_string())),
        Input::Query | Input::QueryAndLines => Ok(Query::try_from_uri(request.uri())?.0),
        Input::Body => Ok(Json::from_request(request, &()).await?.0),
    }
}
