//! Middleware that runs a form only once if it is submitted twice, and gives both requests the same response.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, to_bytes},
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode, header};
use llmgw_proto::envoy::MAX_FORM_BYTES;
use llmgw_tenancy::secret;
use tokio::time::timeout;

use crate::{error::ApiError, hub::Hub};

const FORM_TIMEOUT: Duration = Duration::from_secs(20);

/// Each rendered page puts a unique `once` field in its forms, so the same form from a later page is not a duplicate.
pub(super) async fn submit_once(State(hub): State<Arc<Hub>>, request: Request, next: Next) -> Response {
    if request.method() != Method::POST {
        return next.run(request).await;
    }
    let (head, body) = request.into_parts();
    let Ok(Ok(form)) = timeout(FORM_TIMEOUT, to_bytes(body, MAX_FORM_BYTES)).await else {
        return ApiError::FormTooLarge.into_response();
    };
    let has_id = form.split(|byte| *byte == b'&').any(|field| field.starts_with(b"once="));
    let cookies =
        Vec::from_iter(head.headers.get_all(header::COOKIE).iter().map(|value| hex::encode(value.as_bytes())));
    let id = secret::hash(&format!("{} {} {}", head.uri, cookies.join(","), hex::encode(&form)));
    let request = Request::from_parts(head, Body::from(form));
    if !has_id {
        return next.run(request).await;
    }
    // On a double click the browser cancels the first request. The work runs in its own task, so that the second
    // request still gets the response.
    let answered = tokio::spawn(async move {
        let submit = async {
            let response = next.run(request).await;
            if response.status().as_u16() >= 400 {
                return Err(response);
            }
            let (head, body) = response.into_parts();
            let page =
                to_bytes(body, usize::MAX).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())?;
            Ok(Response::from_parts(head, page))
        };
        match hub.console.forms.once(id, submit).await {
            Ok(response) => response.map(Body::from),
            Err(refusal) => refusal,
        }
    });
    answered.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
