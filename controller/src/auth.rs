//! Authenticates callers on the gRPC port.

use std::sync::Arc;

use llmgw_proto::tls::{Peer, Role};
use tonic::{Status, metadata::MetadataMap};
use tracing::warn;

use crate::tokens::Tokens;

#[derive(Clone)]
pub(crate) enum Caller {
    /// Without TLS, a caller's claims are not checked.
    Trusted,
    Certified(Peer),
    /// The caller has no client certificate, so each call must carry a service account token.
    Token(Arc<Tokens>),
}

impl Caller {
    /// Checks that the caller has `role`, and returns its authenticated name. A trusted caller has none.
    pub(crate) async fn authenticate(&self, role: Role, call: &MetadataMap) -> Result<Option<String>, Status> {
        let peer = match self {
            Self::Trusted => return Ok(None),
            Self::Certified(peer) => peer.clone(),
            Self::Token(tokens) => tokens.review(call).await.map_err(|error| refuse(error.to_string()))?,
        };
        if peer.role != role {
            let credential = self.credential_kind();
            let Peer { role: actual_role, name } = peer;
            return Err(refuse(format!(
                "the {credential} is for the {actual_role} `{name}`, and no {role} can use it"
            )));
        }
        Ok(Some(peer.name))
    }

    pub(crate) fn credential_kind(&self) -> &'static str {
        if matches!(self, Self::Token(_)) { "token" } else { "certificate" }
    }
}

pub(crate) fn refuse(error: String) -> Status {
    warn!(error, "caller refused");
    Status::permission_denied(error)
}
