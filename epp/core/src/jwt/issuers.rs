//! The issuers' public keys, and every check of a token against them.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jsonwebtoken::{
    Algorithm, DecodingKey,
    jwk::{Jwk, PublicKeyUse},
};
use llmgw_config::settings::{self, SigningAlgorithm};
use llmgw_tenancy::Millis;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{Claims, TokenError};
use crate::error::excerpt;

const MAX_TOKEN_BYTES: usize = 16 << 10;
/// How far an issuer's clock may be ahead when `nbf` and `iat` are checked. `exp` gets no such allowance.
const CLOCK_SKEW: Millis = 60_000;
/// Limits the work for a token that has no key id, or an id that several keys share.
const MAX_KEYS_TRIED: usize = 3;

/// The trusted JWT issuers, by their names in the settings.
#[derive(Default)]
pub struct Issuers(BTreeMap<Arc<str>, Issuer>);

struct Issuer {
    settings: settings::Issuer,
    /// The URL from the settings or, for the cluster's issuer, the one that the controller has sent.
    url: Option<String>,
    keys: Vec<Arc<SigningKey>>,
}

struct SigningKey {
    jwk: Jwk,
    key: DecodingKey,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<Value>,
}

/// A token that has passed every check except the signature check.
pub struct UnverifiedToken {
    pub issuer: Arc<str>,
    pub claims: Claims,
    text: String,
    expires_at: Millis,
    algorithm: Algorithm,
    keys: Vec<Arc<SigningKey>>,
}

pub struct VerifiedToken {
    pub issuer: Arc<str>,
    pub claims: Claims,
    expires_at: Millis,
    key: Arc<SigningKey>,
}

impl Issuers {
    pub fn new(issuers: &BTreeMap<String, settings::Issuer>) -> Self {
        let issuer = |settings: &settings::Issuer| Issuer {
            settings: settings.clone(),
            url: settings.url.clone(),
            keys: Vec::new(),
        };
        Self(issuers.iter().map(|(name, settings)| (name.as_str().into(), issuer(settings))).collect())
    }

    /// Replaces an issuer's keys with those in `jwks`, leaving out any that cannot verify a signature. Returns false if
    /// the settings have no issuer of this name, or give it another URL.
    pub fn set_keys(&mut self, name: &str, url: &str, jwks: &str) -> bool {
        let matches_url =
            |issuer: &&mut Issuer| issuer.settings.url.as_deref().is_none_or(|configured| configured == url);
        let Some(issuer) = self.0.get_mut(name).filter(matches_url) else { return false };
        let mut set: Value = serde_json::from_str(jwks).unwrap_or_default();
        let listed = set.get_mut("keys").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        let for_signing = listed
            .into_iter()
            .filter_map(|jwk| serde_json::from_value::<Jwk>(jwk).ok())
            .filter(|jwk| matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature)));
        // An unchanged key keeps its `Arc`, so that its tokens need not be verified again.
        let known_or_new = |jwk: Jwk| match issuer.keys.iter().find(|known| known.jwk == jwk) {
            Some(known) => Some(known.clone()),
            None => Some(Arc::new(SigningKey { key: DecodingKey::from_jwk(&jwk).ok()?, jwk })),
        };
        issuer.keys = for_signing.filter_map(known_or_new).collect();
        issuer.url = Some(url.into());
        true
    }

    pub fn read(&self, text: String, now: Millis) -> Result<UnverifiedToken, TokenError> {
        if text.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::TooLarge);
        }
        let mut parts = text.split('.');
        let header: Header = decode(parts.next())?;
        let payload: Map<String, Value> = decode(parts.next())?;
        if header.crit.is_some() {
            return Err(TokenError::Malformed);
        }
        let url = payload.get("iss").and_then(Value::as_str).ok_or(TokenError::Malformed)?;
        let found = self.0.iter().find(|(_, issuer)| issuer.url.as_deref() == Some(url));
        let (name, issuer) = found.ok_or_else(|| TokenError::Issuer(excerpt(url)))?;
        let algorithm = issuer.allowed_algorithm(&header.alg)?;
        let expires_at = check_dates(&payload, now)?;
        let claims = Claims::of(payload)?;
        if !claims.values("aud").any(|audience| audience == issuer.settings.audience) {
            return Err(TokenError::Audience(issuer.settings.audience.clone()));
        }
        let keys = issuer.keys_for(&header, algorithm);
        if keys.is_empty() {
            return Err(TokenError::UnknownKey(name.to_string()));
        }
        Ok(UnverifiedToken { issuer: name.clone(), claims, text, expires_at, algorithm, keys })
    }

    /// False once the token has expired, or its issuer has withdrawn the key that signed it.
    pub fn still_accepts(&self, token: &VerifiedToken, now: Millis) -> bool {
        let has_key = |issuer: &Issuer| issuer.keys.iter().any(|key| Arc::ptr_eq(key, &token.key));
        now < token.expires_at && self.0.get(&token.issuer).is_some_and(has_key)
    }
}

impl Issuer {
    fn allowed_algorithm(&self, name: &str) -> Result<Algorithm, TokenError> {
        let listed = serde_json::from_value::<SigningAlgorithm>(name.into()).ok();
        let allowed = listed.filter(|algorithm| self.settings.algorithms.contains(algorithm));
        allowed.and_then(|_| name.parse().ok()).ok_or_else(|| TokenError::Algorithm(excerpt(name)))
    }

    fn keys_for(&self, header: &Header, algorithm: Algorithm) -> Vec<Arc<SigningKey>> {
        let fits = |candidate: &&Arc<SigningKey>| {
            let common = &candidate.jwk.common;
            (header.kid.is_none() || header.kid == common.key_id)
                && candidate.key.family() == algorithm.family()
                && common.key_algorithm.as_ref().is_none_or(|algorithm| algorithm.to_string() == header.alg)
        };
        self.keys.iter().filter(fits).take(MAX_KEYS_TRIED).cloned().collect()
    }
}

impl UnverifiedToken {
    /// Verifies the signature, which is the only slow step.
    pub fn verify(self) -> Result<VerifiedToken, TokenError> {
        let (signed, signature) = self.text.rsplit_once('.').ok_or(TokenError::Malformed)?;
        let has_signed = |candidate: &Arc<SigningKey>| {
            jsonwebtoken::crypto::verify(signature, signed.as_bytes(), &candidate.key, self.algorithm).unwrap_or(false)
        };
        let key = self.keys.into_iter().find(has_signed).ok_or(TokenError::Signature)?;
        Ok(VerifiedToken { issuer: self.issuer, claims: self.claims, expires_at: self.expires_at, key })
    }
}

fn decode<T: DeserializeOwned>(part: Option<&str>) -> Result<T, TokenError> {
    let json = URL_SAFE_NO_PAD.decode(part.unwrap_or_default()).map_err(|_| TokenError::Malformed)?;
    serde_json::from_slice(&json).map_err(|_| TokenError::Malformed)
}

/// Checks `exp`, `nbf` and `iat`, and returns the expiry.
fn check_dates(payload: &Map<String, Value>, now: Millis) -> Result<Millis, TokenError> {
    let date = |name: &str| {
        let seconds = payload.get(name).map(|value| value.as_f64().ok_or(TokenError::Malformed)).transpose()?;
        Ok(seconds.map(|seconds| (seconds * 1000.0) as Millis))
    };
    let expires_at = date("exp")?.ok_or(TokenError::Malformed)?;
    if expires_at <= now {
        return Err(TokenError::Expired);
    }
    if date("nbf")?.max(date("iat")?).is_some_and(|start| start > now + CLOCK_SKEW) {
        return Err(TokenError::NotYetValid);
    }
    Ok(expires_at)
}
