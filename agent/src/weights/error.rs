//! The ways in which a download can fail.

use std::{io, path::PathBuf, time::Duration};

use http::StatusCode;
use llmgw_agent_core::weights::{ListingError, MAX_FILES, NoSpace};
use llmgw_proto::transport::root_cause;

/// Each message continues the sentence "cannot download SOURCE:".
#[derive(Debug, thiserror::Error)]
pub(super) enum FetchError {
    #[error("{0}")]
    Setup(String),
    #[error("access is denied ({status}{detail}); {hint}")]
    Denied { status: StatusCode, detail: String, hint: String },
    #[error("the server has no such repository, revision, bucket or file ({}{detail})", StatusCode::NOT_FOUND)]
    Missing { detail: String },
    #[error("the server answers {status}{detail}")]
    Refused { status: StatusCode, detail: String, retry_after: Duration },
    #[error("the connection failed: {0}")]
    Connection(String),
    #[error("the server's answer makes no sense: {0}")]
    InvalidResponse(&'static str),
    #[error("it has more than {MAX_FILES} files")]
    TooManyFiles,
    #[error(transparent)]
    Listing(#[from] ListingError),
    #[error("its objects have changed since the Model first read them; put new weights under a new prefix")]
    Changed,
    #[error("its checksum is {found}, and should be {expected}")]
    Checksum { expected: String, found: String },
    #[error(transparent)]
    NoSpace(#[from] NoSpace),
    #[error("the disk is full at {}", .0.display())]
    DiskFull(PathBuf),
    #[error("cannot use {}: {error}", path.display())]
    Disk { path: PathBuf, error: io::Error },
    #[error("{name}: {error}")]
    InFile { name: String, error: Box<Self> },
    #[error("no shard waits for it any more")]
    Cancelled,
}

impl FetchError {
    pub(super) fn at(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull(path.into()),
            _ => Self::Disk { path: path.into(), error },
        }
    }

    pub(super) fn is_transient(&self) -> bool {
        match self {
            Self::Refused { status, .. } => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            other => matches!(other, Self::Connection(_)),
        }
    }
}

/// The message leaves out the URL, which may be signed.
impl From<reqwest::Error> for FetchError {
    fn from(error: reqwest::Error) -> Self {
        let host = error.url().and_then(|url| url.host_str()).map(|host| format!("{host}: ")).unwrap_or_default();
        Self::Connection(host + &root_cause(&error.without_url()))
    }
}
