//! Which JWTs stand for a key.

use std::collections::BTreeMap;

use llmgw_config::Wildcard;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_CLAIMS: usize = 8;
const MAX_TEXT_BYTES: usize = 512;

/// A rule that accepts a JWT in place of a key's secret, if the JWT is from the issuer and has all of the claims.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRule {
    /// The issuer's name in the `auth.issuers` setting.
    pub issuer: String,
    /// The claims that the JWT must have. A nested claim is named as `outer/inner`. A value may have one `*`, which matches any text.
    pub claims: BTreeMap<String, String>,
}

impl TokenRule {
    /// For one service account, or for every one in the namespace.
    pub fn of_service_account(issuer: &str, namespace: &str, name: Option<&str>) -> Self {
        let mut claims = BTreeMap::from([("kubernetes.io/namespace".to_owned(), namespace.to_owned())]);
        if let Some(name) = name {
            claims.insert("sub".into(), format!("system:serviceaccount:{namespace}:{name}"));
        }
        Self { issuer: issuer.into(), claims }
    }

    /// The claims that have no wildcard.
    pub fn exact_claims(&self) -> impl Iterator<Item = (&String, &String)> {
        self.claims.iter().filter(|(_, value)| !value.contains('*'))
    }

    /// Of several rules that match a token, the one for which this is highest gets it.
    pub fn specificity(&self) -> (usize, usize, usize) {
        (self.exact_claims().count(), self.claims.len(), self.claims.values().map(String::len).sum())
    }

    /// Whether the two ask for a claim of the same name, and no such claim tells their tokens apart.
    pub fn overlaps(&self, other: &Self) -> bool {
        let mut shared = self.claims.iter().filter_map(|(name, own)| Some((name, own, other.claims.get(name)?)));
        self.issuer == other.issuer
            && shared.clone().any(|(name, ..)| !is_on_every_token(name))
            && shared.all(|(_, own, others)| can_match_one_value(own, others))
    }

    pub fn first_error(&self) -> Option<String> {
        let fits = |text: &String| (1..=MAX_TEXT_BYTES).contains(&text.len());
        let narrows = |(name, value): (&String, &String)| value != "*" && !is_on_every_token(name);
        if self.claims.len() > MAX_CLAIMS || !self.claims.iter().all(|(name, value)| fits(name) && fits(value)) {
            Some(format!("can have {MAX_CLAIMS} claims, with names and values of 1 to {MAX_TEXT_BYTES} bytes"))
        } else if self.claims.values().any(|value| value.matches('*').count() > 1) {
            Some("can have only one `*` in a value".into())
        } else if !self.claims.iter().any(narrows) {
            Some("needs a claim such as `sub`, or it would match every token of the issuer".into())
        } else {
            None
        }
    }
}

/// Every token of an issuer such as GitHub has the same value for these, whoever it was issued to.
fn is_on_every_token(claim: &str) -> bool {
    matches!(claim, "iss" | "aud")
}

fn can_match_one_value(first: &str, second: &str) -> bool {
    match (Wildcard::of(first), Wildcard::of(second)) {
        (Some(first), Some(second)) => first.overlaps(&second),
        (Some(pattern), None) => pattern.matches(second),
        (None, Some(pattern)) => pattern.matches(first),
        (None, None) => first == second,
    }
}
