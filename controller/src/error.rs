//! The errors of the admin API and the console, each with its HTTP status and error code.

use std::io;

use axum::{
    Json,
    extract::rejection::{FormRejection, JsonRejection, QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use llmgw_controller_core::{
    AdminError,
    api::ErrorResponse,
    tenancy::{AccountError, TenancyError},
};

use crate::{oidc::OidcError, passwords::PasswordError, state::tenants::RegistryError, store::StoreError};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error(transparent)]
    TenantRegistry(#[from] RegistryError),
    #[error("{}", .0.body_text())]
    Body(#[from] JsonRejection),
    #[error("{0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Fleet(#[from] AdminError),
    #[error("{}", .0.body_text())]
    Query(#[from] QueryRejection),
    #[error("the change is in force, but would not survive a restart: the state cannot be saved: {0}")]
    NotSaved(#[from] io::Error),
    #[error("the agent of node `{0}` does not answer")]
    NoAgent(String),
    #[error("{0}")]
    NoLog(String),
    #[error("{0}")]
    Bench(String),
    #[error("no gateway of the name `{0}` is away; `llmgw ctl gateways list` shows them")]
    UnknownGateway(String),
    #[error(
        "the change is made, but {0} of the gateways have not confirmed it and may still accept the old keys; tell an operator"
    )]
    Unconfirmed(usize),
    #[error("no recent request has this id")]
    UnknownRequest,
    #[error(transparent)]
    Password(#[from] PasswordError),
    #[error("{}", .0.body_text())]
    Form(#[from] FormRejection),
    #[error("the form is too large, or came too slowly")]
    FormTooLarge,
    /// A value that the user entered is invalid.
    #[error("{0}")]
    InvalidInput(String),
    #[error("your session has ended; log in again")]
    NoSession,
    #[error("{0}")]
    Forbidden(&'static str),
    #[error("passwords are turned off here; people sign in at the provider")]
    PasswordsOff,
    #[error("nobody has typed this login's code into the console yet")]
    LoginPending,
    #[error(transparent)]
    Oidc(#[from] OidcError),
    #[error("too many attempts; try again in {0} s")]
    Throttled(u64),
    #[error("there is no such page")]
    UnknownPage,
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        Self::TenantRegistry(error.into())
    }
}

impl From<AccountError> for ApiError {
    fn from(error: AccountError) -> Self {
        Self::TenantRegistry(TenancyError::from(error).into())
    }
}

impl ApiError {
    pub(crate) fn kind(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Fleet(AdminError::UnknownNode(_)) => (StatusCode::NOT_FOUND, "node_not_found"),
            Self::Fleet(AdminError::UnknownModel(_)) => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::Fleet(AdminError::UnknownReplica(_)) => (StatusCode::NOT_FOUND, "replica_not_found"),
            Self::Fleet(AdminError::UnknownRank(..)) => (StatusCode::NOT_FOUND, "rank_not_found"),
            Self::Fleet(AdminError::NodeConnected(_)) => (StatusCode::CONFLICT, "node_connected"),
            Self::Fleet(AdminError::NothingToRestart(_)) => (StatusCode::CONFLICT, "model_not_managed"),
            Self::Fleet(AdminError::UnknownProfile(_)) => (StatusCode::NOT_FOUND, "profile_not_found"),
            Self::Fleet(AdminError::NotMeasured(_)) => (StatusCode::NOT_FOUND, "benchmark_not_found"),
            Self::Fleet(AdminError::Unusable(_)) => (StatusCode::CONFLICT, "benchmark_unusable"),
            Self::Fleet(AdminError::BenchRunning(_)) => (StatusCode::CONFLICT, "benchmark_running"),
            Self::Fleet(AdminError::NoBenchTarget(_)) | Self::Bench(_) => (StatusCode::CONFLICT, "benchmark_failed"),
            Self::Fleet(AdminError::Settling) => (StatusCode::SERVICE_UNAVAILABLE, "starting"),
            Self::TenantRegistry(RegistryError::Tenancy(error)) => match error {
                TenancyError::NotFound(_)
                | TenancyError::NoParent(_)
                | TenancyError::NotInBackup(_)
                | TenancyError::UnknownLink => (StatusCode::NOT_FOUND, "scope_not_found"),
                TenancyError::Exists(_) => (StatusCode::CONFLICT, "scope_exists"),
                TenancyError::NotEmpty(_) => (StatusCode::CONFLICT, "scope_not_empty"),
                TenancyError::Owned { .. } | TenancyError::NotAdopted { .. } => (StatusCode::CONFLICT, "scope_owned"),
                TenancyError::Full => (StatusCode::CONFLICT, "too_many_scopes"),
                TenancyError::Invalid { .. } => (StatusCode::BAD_REQUEST, "invalid_limits"),
                TenancyError::Account(error) => account_kind(error),
            },
            Self::TenantRegistry(RegistryError::Store(StoreError::BadBackup(_))) => {
                (StatusCode::BAD_REQUEST, "invalid_backup")
            }
            Self::TenantRegistry(RegistryError::Store(StoreError::NotEmpty)) => {
                (StatusCode::CONFLICT, "store_not_empty")
            }
            Self::TenantRegistry(RegistryError::Store(StoreError::TooManyRows(_))) => {
                (StatusCode::BAD_REQUEST, "too_many_rows")
            }
            Self::TenantRegistry(RegistryError::Lost) => (StatusCode::SERVICE_UNAVAILABLE, "store_lost"),
            Self::TenantRegistry(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
            Self::Body(_) | Self::Form(_) | Self::InvalidInput(_) => (StatusCode::BAD_REQUEST, "invalid_body"),
            Self::Query(_) | Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_query"),
            Self::NotSaved(_) => (StatusCode::INTERNAL_SERVER_ERROR, "not_saved"),
            Self::NoAgent(_) => (StatusCode::SERVICE_UNAVAILABLE, "agent_unavailable"),
            Self::NoLog(_) => (StatusCode::NOT_FOUND, "log_not_found"),
            Self::UnknownGateway(_) => (StatusCode::NOT_FOUND, "gateway_not_found"),
            Self::Unconfirmed(_) => (StatusCode::GATEWAY_TIMEOUT, "unconfirmed"),
            Self::UnknownRequest => (StatusCode::NOT_FOUND, "request_not_found"),
            Self::Password(PasswordError::Length) => (StatusCode::BAD_REQUEST, "invalid_password"),
            Self::Password(_) => (StatusCode::SERVICE_UNAVAILABLE, "passwords_unavailable"),
            Self::FormTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::NoSession => (StatusCode::UNAUTHORIZED, "session_ended"),
            Self::Forbidden(_) | Self::PasswordsOff => (StatusCode::FORBIDDEN, "forbidden"),
            Self::LoginPending => (StatusCode::NOT_FOUND, "login_pending"),
            Self::Oidc(OidcError::Refused(_)) => (StatusCode::FORBIDDEN, "sign_in_refused"),
            Self::Oidc(_) => (StatusCode::BAD_GATEWAY, "provider_unavailable"),
            Self::Throttled(_) => (StatusCode::TOO_MANY_REQUESTS, "too_many_attempts"),
            Self::UnknownPage => (StatusCode::NOT_FOUND, "unknown_path"),
        }
    }
}

fn account_kind(error: &AccountError) -> (StatusCode, &'static str) {
    match error {
        AccountError::NotFound(_) => (StatusCode::NOT_FOUND, "account_not_found"),
        AccountError::Exists(_) | AccountError::NeedsLink(_) => (StatusCode::CONFLICT, "account_exists"),
        AccountError::Full => (StatusCode::CONFLICT, "too_many_accounts"),
        AccountError::NotSetUp => (StatusCode::CONFLICT, "not_set_up"),
        AccountError::WrongPassword => (StatusCode::UNAUTHORIZED, "wrong_password"),
        AccountError::Pending => (StatusCode::FORBIDDEN, "account_pending"),
        AccountError::Suspended => (StatusCode::FORBIDDEN, "account_suspended"),
        AccountError::Forbidden(_) | AccountError::NoAccess => (StatusCode::FORBIDDEN, "forbidden"),
        AccountError::InvalidChange(_) => (StatusCode::BAD_REQUEST, "invalid_change"),
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, code) = self.kind();
        (status, Json(ErrorResponse::new(code, self.to_string()))).into_response()
    }
}
