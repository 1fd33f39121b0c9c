//! Authentication with JWTs in place of API keys. A token is parsed and checked, its signature is verified once, and a
//! rule maps its claims to an API key.

mod cache;
mod claims;
mod issuers;
mod rules;
#[cfg(test)]
mod tests;

pub use cache::TokenCache;
pub use claims::Claims;
pub use issuers::{Issuers, UnverifiedToken, VerifiedToken};
pub(crate) use rules::RuleIndex;

/// Why a JWT is rejected. Only `NoRule` and `SeveralTeams` depend on the tenancy tree, and they are reported only for a
/// valid token.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("it is not a signed JWT with `iss`, `aud` and `exp`")]
    Malformed,
    #[error("it is larger than 16 KiB, or has more than 1,024 values")]
    TooLarge,
    #[error("its issuer `{0}` is not one of this gateway's")]
    Issuer(String),
    #[error("its audience must be `{0}`")]
    Audience(String),
    #[error("its algorithm `{0}` is not allowed for its issuer")]
    Algorithm(String),
    #[error("it has expired")]
    Expired,
    #[error("it is not valid yet")]
    NotYetValid,
    /// Holds the issuer's name in the settings.
    #[error("its signing key is not known; if that is new, try again in a few seconds")]
    UnknownKey(String),
    #[error("its signature is wrong")]
    Signature,
    #[error("no team has a rule for its claims; its subject is `{0}`")]
    NoRule(String),
    #[error("both `{0}` and `{1}` have a rule for its claims; an operator must remove one")]
    SeveralTeams(String, String),
}

/// Whether a credential has the shape of a JWT, whose first part is a JSON object in base64.
pub(crate) fn is_jwt(credential: &str) -> bool {
    credential.starts_with("ey") && memchr::memchr_iter(b'.', credential.as_bytes()).count() == 2
}
