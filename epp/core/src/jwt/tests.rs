//! Tests of verifying JWTs and mapping them to keys.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use llmgw_config::settings::Issuer;
use llmgw_tenancy::{Limits, Scope, TokenRule};
use serde_json::{Value, json};

use super::*;

const URL: &str = "https://issuer.example.com";
const NOW_SECONDS: i64 = 1_900_000_000;
const NOW: i64 = NOW_SECONDS * 1000;

struct Signer {
    key: EncodingKey,
    id: &'static str,
}

impl Signer {
    fn new(id: &'static str) -> Self {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Self { key: EncodingKey::from_ec_der(&pair.serialize_der()), id }
    }

    fn jwk(&self) -> Jwk {
        let mut jwk = Jwk::from_encoding_key(&self.key, Algorithm::ES256).unwrap();
        jwk.common.key_id = Some(self.id.into());
        jwk
    }

    fn sign(&self, changes: Value) -> String {
        let header = Header { kid: Some(self.id.into()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &payload(changes), &self.key).unwrap()
    }
}

fn payload(changes: Value) -> Value {
    let mut claims = json!({"iss": URL, "aud": ["other", "llmgw"], "sub": "job", "exp": NOW_SECONDS + 60});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    claims
}

fn issuers_with(keys: Value) -> Issuers {
    let mut issuers =
        Issuers::new(&BTreeMap::from([("ci".into(), Issuer { url: Some(URL.into()), ..Issuer::default() })]));
    assert!(issuers.set_keys("ci", URL, &json!({"keys": keys}).to_string()));
    issuers
}

fn verify(issuers: &Issuers, token: String) -> Result<VerifiedToken, TokenError> {
    issuers.read(token, NOW)?.verify()
}

#[test]
fn issuer_audience_dates_and_signature_are_all_checked() {
    let signer = Signer::new("a");
    let issuers = issuers_with(json!([{"kty": "unknown"}, signer.jwk()]));
    assert_eq!(verify(&issuers, signer.sign(json!({"nbf": NOW_SECONDS + 59}))).unwrap().claims.subject(), "job");
    for (changes, expected) in [
        (json!({"iss": format!("{URL}/")}), TokenError::Issuer(format!("{URL}/"))),
        (json!({"iss": [URL]}), TokenError::Malformed),
        (json!({"aud": "other"}), TokenError::Audience("llmgw".into())),
        (json!({"aud": null}), TokenError::Audience("llmgw".into())),
        (json!({"exp": NOW_SECONDS}), TokenError::Expired),
        (json!({"exp": null}), TokenError::Malformed),
        (json!({"exp": "never"}), TokenError::Malformed),
        (json!({"nbf": NOW_SECONDS + 61}), TokenError::NotYetValid),
        (json!({"iat": NOW_SECONDS + 61}), TokenError::NotYetValid),
        (json!({"groups": vec![1; 2000]}), TokenError::TooLarge),
        (json!({"note": "x".repeat(20_000)}), TokenError::TooLarge),
    ] {
        assert_eq!(verify(&issuers, signer.sign(changes)).err(), Some(expected));
    }
    assert_eq!(verify(&issuers, Signer::new("a").sign(json!({}))).err(), Some(TokenError::Signature));
    assert_eq!(verify(&issuers, Signer::new("b").sign(json!({}))).err(), Some(TokenError::UnknownKey("ci".into())));
}

#[test]
fn a_token_is_refused_if_its_algorithm_does_not_fit_the_key_or_it_has_a_critical_header() {
    let signer = Signer::new("a");
    let shared = json!({"kty": "oct", "kid": "a", "k": URL_SAFE_NO_PAD.encode("public")});
    let issuers = issuers_with(json!([shared, signer.jwk()]));
    let with_header = |header: Value| {
        let [header, payload] = [header, payload(json!({}))].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
        verify(&issuers, format!("{header}.{payload}.")).err().unwrap()
    };
    for name in ["none", "HS256", "ES384", "es256"] {
        assert_eq!(with_header(json!({"alg": name, "kid": "a"})), TokenError::Algorithm(name.into()));
    }
    assert_eq!(with_header(json!({"alg": "RS256", "kid": "a"})), TokenError::UnknownKey("ci".into()));
    assert_eq!(with_header(json!({"alg": "ES256"})), TokenError::Signature);
    assert_eq!(with_header(json!({"alg": "ES256", "crit": ["b64"]})), TokenError::Malformed);
}

#[test]
fn a_verified_token_lasts_until_it_expires_or_its_key_is_withdrawn() {
    let [old, new] = ["old", "new"].map(Signer::new);
    let mut issuers = issuers_with(json!([old.jwk()]));
    let token = verify(&issuers, old.sign(json!({}))).unwrap();
    assert!(!issuers.set_keys("ci", "https://elsewhere.example.com", "{}"));
    issuers.set_keys("ci", URL, &json!({"keys": [new.jwk(), old.jwk()]}).to_string());
    assert!(issuers.still_accepts(&token, NOW + 59_999) && !issuers.still_accepts(&token, NOW + 60_000));
    issuers.set_keys("ci", URL, &json!({"keys": [new.jwk()]}).to_string());
    assert!(!issuers.still_accepts(&token, NOW));
}

#[test]
fn a_token_matches_the_most_specific_rule_of_its_issuer() {
    let rules = [
        ("namespace", TokenRule::of_service_account("ci", "search", None)),
        ("account", TokenRule::of_service_account("ci", "search", Some("web"))),
        ("elsewhere", TokenRule::of_service_account("other", "ads", None)),
        ("branches", TokenRule { issuer: "ci".into(), claims: [("sub".into(), "repo:acme/web:*".into())].into() }),
        ("group", TokenRule { issuer: "ci".into(), claims: [("groups".into(), "bots".into())].into() }),
    ];
    let keys = Vec::from_iter((1..).zip(rules).map(|(id, (name, rule))| {
        let key = Scope::new(id, None, format!("o/t/p/{name}").parse().unwrap(), Limits::default());
        Arc::new(Scope { token_rule: Some(rule.into()), ..key })
    }));
    let mut index = RuleIndex::default();
    for key in &keys {
        index.insert(key);
    }
    let find = |index: &RuleIndex, payload: Value| {
        let claims = Claims::of(serde_json::from_value(payload).unwrap()).unwrap();
        index.find("ci", &claims).map(|key| key.path.name().to_owned()).unwrap_or_default()
    };
    let pod = |namespace, name| json!({"sub": format!("system:serviceaccount:{namespace}:{name}"), "kubernetes.io": {"namespace": namespace}});
    assert_eq!(find(&index, pod("search", "web")), "account");
    assert_eq!(find(&index, pod("search", "batch")), "namespace");
    assert_eq!(find(&index, pod("ads", "web")), "");
    assert_eq!(find(&index, json!({"sub": "repo:acme/web:ref:main"})), "branches");
    assert_eq!(find(&index, json!({"sub": "repo:acme/website:ref:main"})), "");
    assert_eq!(find(&index, json!({"groups": ["people", "bots"]})), "group");
    index.remove(&keys[1]);
    assert_eq!(find(&index, pod("search", "web")), "namespace");

    let claims = [("sub".into(), "system:serviceaccount:search:web".into())].into();
    let rival = Scope::new(9, None, "o/rival/p/k".parse().unwrap(), Limits::default());
    index.insert(&Arc::new(Scope { token_rule: Some(TokenRule { issuer: "ci".into(), claims }.into()), ..rival }));
    assert_eq!(find(&index, pod("search", "web")), "", "a token that two teams claim goes to neither");
    assert_eq!(find(&index, pod("search", "batch")), "namespace");
}

#[test]
fn the_cache_keeps_tokens_in_use_within_its_size_limit() {
    let signer = Signer::new("a");
    let large = Arc::new(
        verify(&issuers_with(json!([signer.jwk()])), signer.sign(json!({"note": "x".repeat(10_000)}))).unwrap(),
    );
    let hash = |number: u32| llmgw_tenancy::secret::hash(&number.to_string());
    let mut cache = TokenCache::default();
    for number in 0..5000 {
        cache.insert(hash(number), large.clone());
        assert!(cache.get(&hash(0)).is_some());
    }
    assert!(cache.get(&hash(1)).is_none() && Arc::strong_count(&large) < 3400);
}
