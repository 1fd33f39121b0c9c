//! JWTs in place of keys.

use llmgw_testkit::{Mock, SigningKey, Sim, Site, TokenIssuer, model, until};
use rustix::process::Signal;
use serde_json::json;

use crate::{FAST, assert_error, chat};

async fn site_with(issuer: &TokenIssuer, resources: &str, refresh_interval: &str) -> Site {
    let auth = json!({"enabled": true, "issuers": {"ci": {"url": issuer.url, "refreshInterval": refresh_interval}}});
    let site = Site::start(resources, &format!("auth: {auth}"), 1).await;
    site.ctl("keys create -p acme/a/p/builds --issuer ci --claim repository=acme/* --rpm 3").await;
    site
}

#[tokio::test]
async fn a_token_has_its_keys_limits_and_never_reaches_an_engine() {
    let key = SigningKey::new("a");
    let issuer = TokenIssuer::start(&key).await;
    let mock = Mock::start().await;
    let site = site_with(&issuer, &model("sim", &[mock.address], json!({})), "5m").await;
    let gateway = &site.gateways[0];
    let body = chat(1, false);
    let token = key.sign(&issuer.url, json!({"sub": "job", "repository": "acme/web"}));
    site.until_status(&token, 200).await;

    for _ in 0..3 {
        let engine = async {
            let received = mock.receive().await;
            assert!(!format!("{:?}", received.headers).contains(&token));
            received.reply_ok();
        };
        assert_eq!(tokio::join!(gateway.chat(&token, &body), engine).0.status, 200);
    }
    assert_error(&gateway.chat(&token, &body).await, 429, "request_rate_exceeded");
    site.settled().await;
    let usage = site.items("usage --by key").await;
    assert_eq!((&usage[0]["key"], &usage[0]["requests"]), (&json!("acme/a/p/builds"), &json!(3)));

    for (signer, changes, code, expected_message) in [
        (&key, json!({"aud": "other"}), "invalid_api_key", "audience must be `llmgw`"),
        (&key, json!({"iss": "https://other.example.com"}), "invalid_api_key", "not one of this gateway's"),
        (&key, json!({"exp": 1}), "expired_api_key", "expired"),
        (&key, json!({"repository": "rival/web"}), "invalid_api_key", "no team has a rule"),
        (&SigningKey::new("a"), json!({}), "invalid_api_key", "signature"),
    ] {
        let mut claims = json!({"repository": "acme/web"});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let response = gateway.chat(&signer.sign(&issuer.url, claims), &body).await;
        assert_error(&response, 401, code);
        assert!(response.text().contains(expected_message), "{}", response.text());
    }
    for (flags, expected_error) in [
        ("--issuer ci --claim repository=acme/*", "`acme/a/p/builds` has a rule for the same tokens"),
        ("--issuer ci --claim sub=*", "every token"),
        ("--issuer cd --claim sub=a", "has no `cd`"),
    ] {
        let error = site.ctl_error(&format!("keys create acme/a/p/second {flags}")).await;
        assert!(error.contains(expected_error), "{error}");
    }
    site.ctl("keys revoke acme/a/p/builds").await;
    assert_error(&gateway.chat(&token, &body).await, 401, "invalid_api_key");
    assert!(!gateway.picker.log().contains(&token));
}

#[tokio::test]
async fn signing_keys_rotate_and_survive_restarts_during_an_issuer_outage() {
    let [old, new] = ["old", "new"].map(SigningKey::new);
    let issuer = TokenIssuer::start(&old).await;
    let sim = Sim::start(FAST).await;
    let mut site = site_with(&issuer, &model("sim", &[sim.address], json!({})), "200ms").await;
    let token = |key: &SigningKey, job: &str| key.sign(&issuer.url, json!({"sub": job, "repository": "acme/web"}));
    let first = token(&old, "1");
    site.until_status(&first, 200).await;

    issuer.publish(&[&new]);
    site.until_status(&token(&new, "2"), 200).await;
    assert_error(&site.gateways[0].get(&first, "/me").await, 401, "invalid_api_key");

    issuer.go_down();
    until("doctor tells of it", async || {
        String::from_utf8(site.run_ctl("doctor").await.stdout).unwrap().contains("keys cannot be fetched")
    })
    .await;
    site.controller.as_ref().unwrap().signal(Signal::TERM);
    site.controller.as_mut().unwrap().exit().await;
    site.restart_picker(0, Signal::TERM).await;
    assert_eq!(site.gateways[0].chat(&token(&new, "3"), &chat(1, false)).await.status, 200);

    // A picker without saved keys gets them from the store.
    site.gateways[0].picker.signal(Signal::STOP);
    std::fs::remove_file(site.files.path("picker0-state/keys.bin")).unwrap();
    site.restart_controller().await;
    site.restart_picker(0, Signal::KILL).await;
    assert_eq!(site.gateways[0].chat(&token(&new, "4"), &chat(1, false)).await.status, 200);
}
