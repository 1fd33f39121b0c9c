//! The errors that the gateway returns to clients, and the table that gives each its HTTP status and error code.

mod reply;

use std::time::Duration;

use llmgw_config::ByteSize;
pub(crate) use reply::CONTEXT_OVERFLOW;
pub use reply::{ErrorReply, StreamPosition};

use crate::{
    jwt::TokenError,
    tenancy::{LimitExceeded, LimitKind},
};

/// An error that the gateway itself returns to a client.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("The request body is not valid JSON: {reason} at byte {offset}.")]
    InvalidJson { reason: &'static str, offset: usize },
    #[error("{0}")]
    InvalidRequest(&'static str),
    #[error("The request needs a `model`, as a string.")]
    MissingModel,
    #[error("The field `{0}` appears twice.")]
    DuplicateField(String),
    #[error("`{0}` is not supported: responses are not stored. Send the whole conversation in `input`.")]
    Stateful(&'static str),
    #[error("The request asks for more than {limit} {what}, which is this gateway's `limits.{setting}`.")]
    TooMany { what: &'static str, limit: u32, setting: &'static str, param: &'static str },
    #[error("`{0}` must be a whole number.")]
    NotACount(&'static str),
    #[error("The engines of the adapter `{0}` do not apply it on this route. Use /v1/chat/completions.")]
    AdapterRoute(String),
    #[error("Engines may not fetch media from this URL. Send it as a data: URL, or use an allowed host.")]
    MediaUrl,
    #[error("The request body is larger than the limit of {0}.")]
    TooLarge(ByteSize),
    #[error("Content-Type `{0}` is not supported. Send application/json in UTF-8.")]
    ContentType(String),
    #[error("This route takes multipart/form-data, with the audio in `file`.")]
    NotAForm,
    #[error("The form cannot be read: {0}.")]
    InvalidForm(String),
    #[error("The provider of the model `{model}` does not serve {path}.")]
    ProviderLacksApi { model: String, path: &'static str },
    #[error(
        "`{0}` costs more at this model's provider than the model's price. Leave it out, or ask an operator to add it to the provider's `allowUnpriced`."
    )]
    Unpriced(String),
    #[error("Content-Encoding `{0}` is not supported. Send the body uncompressed.")]
    ContentEncoding(String),
    #[error("There is no route for `{0}`.")]
    UnknownPath(String),
    #[error("There is no route for `{0}`. This client adds `/v1` itself, so remove that from the end of its base URL.")]
    DoubledVersion(String),
    #[error("WebSockets are not served. Use HTTP, with `stream: true`.")]
    WebSocket,
    #[error(
        "Pages from `{0}` may not call a gateway that has no keys. Add that origin to `auth.allowedOrigins`, or turn auth on."
    )]
    ForeignOrigin(String),
    #[error("This route takes {0} requests only.")]
    Method(&'static str),
    #[error("The model `{0}` does not exist.")]
    UnknownModel(String),
    #[error("The header `{header}` names `{value}`, which does not exist.")]
    UnknownChoice { header: &'static str, value: String },
    #[error("The request has no API key. Send one as `Authorization: Bearer KEY`, or in `x-api-key`.")]
    MissingKey,
    #[error("The API key is not known. It may have been revoked or rotated.")]
    InvalidKey,
    #[error("The API key has expired.")]
    ExpiredKey,
    #[error("The token is refused: {0}.")]
    Token(#[from] TokenError),
    #[error("The header `x-llmgw-tags` is not valid: {}.", llmgw_tenancy::labels::TAG_RULE)]
    InvalidTags,
    #[error("The account or the team that holds this API key is suspended.")]
    SuspendedKey,
    #[error("This gateway does not use API keys.")]
    AuthOff,
    #[error("This link has been used, has expired or was never valid. Ask for a new one.")]
    UnknownClaim,
    #[error("Keys cannot be claimed at the moment. Try again shortly.")]
    ClaimsUnavailable,
    #[error("This key may not use the model `{0}`.")]
    ModelForbidden(String),
    #[error("The model `{0}` runs outside the organisation, and this caller does not have `allowExternal`.")]
    ExternalForbidden(String),
    #[error("This key may not choose a replica.")]
    PinForbidden,
    #[error("{0}")]
    Limited(Box<LimitExceeded>),
    #[error("The request can never be admitted: {0}. Shorten the prompt, or lower the cap on its output.")]
    NeverFits(String),
    #[error("Limits cannot be checked at the moment.")]
    LimiterDown,
    #[error("The request did not arrive in full within {0:?}.")]
    UploadTimeout(Duration),
    #[error("The queue is full.")]
    QueueFull,
    #[error("The request was put out of a full queue, to make room for one with a better claim.")]
    Displaced,
    #[error("The gateway is holding as many requests as it may.")]
    Overloaded,
    #[error("The model `{0}` has no replica.")]
    NoReplica(String),
    #[error("The model `{0}` had scaled to zero, and no replica became ready within {1:?}.")]
    StillStarting(String, Duration),
    #[error("The gateway has not loaded its routes yet.")]
    NotReady,
    #[error("The gateway is shutting down.")]
    ShuttingDown,
    #[error("No engine could be reached.")]
    EngineUnreachable,
    #[error("No engine could load the adapter `{0}`. The gateway's log has the reason.")]
    AdapterUnavailable(String),
    #[error("The engine ended its answer early.")]
    Truncated,
    #[error("The engine's answer is compressed in a way that cannot be read.")]
    UnreadableAnswer,
    #[error("The answer is larger than the limit of {0}.")]
    ResponseTooLarge(ByteSize),
    #[error("No engine had room within {0:?}.")]
    QueueTimeout(Duration),
    #[error("The engine produced no token within {0:?}.")]
    FirstTokenTimeout(Duration),
    #[error("The stream made no progress for {0:?}.")]
    IdleTimeout(Duration),
    #[error("The answer was not complete within {0:?}.")]
    TotalTimeout(Duration),
}

impl Error {
    /// Returns the HTTP status, the error code and the request parameter at fault.
    fn class(&self) -> (u16, &'static str, Option<&'static str>) {
        match self {
            Self::InvalidJson { .. } => (400, "invalid_json", None),
            Self::InvalidRequest(_) => (400, "invalid_request", None),
            Self::MissingModel => (400, "missing_model", Some("model")),
            Self::DuplicateField(_) => (400, "duplicate_field", None),
            Self::Stateful(param) => (400, "unsupported_parameter", Some(param)),
            Self::TooMany { param, .. } => (400, "request_exceeds_limit", Some(param)),
            Self::NotACount(param) => (400, "invalid_request", Some(param)),
            Self::AdapterRoute(_) => (400, "unsupported_parameter", Some("model")),
            Self::InvalidForm(_) => (400, "invalid_request", None),
            Self::ProviderLacksApi { .. } => (400, "unsupported_api", Some("model")),
            Self::Unpriced(_) => (400, "unsupported_parameter", None),
            Self::MediaUrl => (400, "media_url_not_allowed", None),
            Self::UnknownChoice { header, .. } => (400, "invalid_header", Some(header)),
            Self::InvalidTags => (400, "invalid_header", Some("x-llmgw-tags")),
            Self::NeverFits(_) => (400, "request_exceeds_limit", None),
            Self::MissingKey => (401, "missing_api_key", None),
            Self::ExpiredKey | Self::Token(TokenError::Expired) => (401, "expired_api_key", None),
            Self::InvalidKey | Self::Token(_) => (401, "invalid_api_key", None),
            Self::SuspendedKey => (403, "account_suspended", None),
            Self::ModelForbidden(_) => (403, "model_not_allowed", Some("model")),
            Self::ExternalForbidden(_) => (403, "external_not_allowed", Some("model")),
            Self::PinForbidden => (403, "pinning_not_allowed", None),
            Self::ForeignOrigin(_) => (403, "origin_not_allowed", None),
            Self::AuthOff => (404, "auth_disabled", None),
            Self::UnknownClaim => (404, "claim_not_found", None),
            Self::UnknownPath(_) | Self::DoubledVersion(_) => (404, "unknown_path", None),
            Self::UnknownModel(_) => (404, "model_not_found", Some("model")),
            Self::Method(_) => (405, "method_not_allowed", None),
            Self::UploadTimeout(_) => (408, "upload_timeout", None),
            Self::TooLarge(_) => (413, "request_too_large", None),
            Self::ContentType(_) | Self::NotAForm => (415, "unsupported_content_type", None),
            Self::ContentEncoding(_) => (415, "unsupported_content_encoding", None),
            Self::WebSocket => (426, "websocket_not_supported", None),
            Self::Limited(excess) if matches!(excess.bound, LimitKind::Spent(_)) => (402, "budget_exceeded", None),
            Self::Limited(excess) => (429, excess.bound.code(), None),
            Self::Truncated => (502, "stream_truncated", None),
            Self::UnreadableAnswer => (502, "engine_error", None),
            Self::ResponseTooLarge(_) => (502, "response_too_large", None),
            Self::LimiterDown => (503, "limiter_unavailable", None),
            Self::ClaimsUnavailable => (503, "claims_unavailable", None),
            Self::QueueFull => (503, "queue_full", None),
            Self::Displaced => (503, "displaced", None),
            Self::Overloaded => (503, "gateway_overloaded", None),
            Self::NoReplica(_) => (503, "no_replica", None),
            Self::StillStarting(..) => (503, "model_starting", None),
            Self::NotReady => (503, "not_ready", None),
            Self::ShuttingDown => (503, "shutting_down", None),
            Self::EngineUnreachable => (503, "engine_unreachable", None),
            Self::AdapterUnavailable(_) => (503, "adapter_unavailable", None),
            Self::QueueTimeout(_) => (504, "queue_timeout", None),
            Self::FirstTokenTimeout(_) => (504, "first_token_timeout", None),
            Self::IdleTimeout(_) => (504, "idle_timeout", None),
            Self::TotalTimeout(_) => (504, "total_timeout", None),
        }
    }

    pub fn status(&self) -> u16 {
        self.class().0
    }

    pub fn code(&self) -> &'static str {
        self.class().1
    }

    pub fn reply(&self) -> ErrorReply {
        let (status, code, param) = self.class();
        let mut reply = ErrorReply::new(status, code, self.to_string());
        reply.param = param.map(Into::into);
        match self {
            Self::Method(allowed) => reply.allowed_method = Some(allowed),
            Self::Limited(excess) if status == 429 => reply.advise_retry_after(Some(excess.wait_seconds)),
            _ => {}
        }
        reply
    }
}

/// Shortens a client's text for use in an error message.
pub(crate) fn excerpt(text: &str) -> String {
    const MAX_BYTES: usize = 253;
    if text.len() <= MAX_BYTES {
        text.to_owned()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(MAX_BYTES)])
    }
}
