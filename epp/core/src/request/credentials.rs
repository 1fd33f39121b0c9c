//! The API key or JWT that a request presents.

use llmgw_tenancy::{
    ScopeId,
    secret::{self, Hash},
};

use crate::jwt::is_jwt;

#[derive(Default)]
pub struct Credentials {
    /// The hashes of the `Authorization` and `x-api-key` values. Some clients send both.
    pub hashes: [Option<Hash>; 2],
    /// The credential that looks like a JWT, with its hash. It is removed when the request is authenticated.
    pub token: Option<(String, Hash)>,
    /// The API key that the JWT maps to.
    pub token_key: Option<ScopeId>,
}

impl Credentials {
    pub fn add(&mut self, header: &str, value: &str) {
        let Some(credential) = value.split_ascii_whitespace().find(|word| !word.eq_ignore_ascii_case("bearer")) else {
            return;
        };
        let hash = secret::hash(credential);
        let is_authorization = header == "authorization";
        self.hashes[usize::from(!is_authorization)] = Some(hash);
        if is_jwt(credential) && (is_authorization || self.token.is_none()) {
            self.token = Some((credential.into(), hash));
        }
    }
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Credentials")
    }
}
