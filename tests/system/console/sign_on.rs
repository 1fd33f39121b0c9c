//! Single sign-on, in a real Chromium and against a real OpenID provider.

use llmgw_testkit::{resource, tools};
use tempfile::NamedTempFile;

use super::{json_lines::JsonLineProcess, *};

/// A site with single sign-on, its OpenID provider, and a browser.
struct Fixture {
    site: Site,
    provider: JsonLineProcess,
    browser: JsonLineProcess,
    _engine: Sim,
    _client_secret: NamedTempFile,
}

impl Fixture {
    /// The groups `searchers` and `sellers` give the teams `acme/search` and `acme/ads`.
    async fn start(has_passwords: bool) -> Self {
        let (mut provider, issuer) = JsonLineProcess::provider().await;
        provider.ask(json!({"isDown": true})).await;
        let client_secret = NamedTempFile::new().unwrap();
        std::fs::write(&client_secret, "secret+of/the:client\r\n").unwrap();
        let oidc = json!({
            "issuer": issuer,
            "clientSecretFile": client_secret.path(),
            "groups": {"platform": {"role": "operator"}},
            "recheckInterval": "500ms",
        });
        let engine = Sim::start(FAST).await;
        let team = |name, groups| resource("Team", name, json!({"org": "acme", "groups": groups}));
        let resources = model("sim", &[engine.address], json!({}))
            + &team("search", json!({"members": ["searchers"], "admins": ["leads"]}))
            + &team("ads", json!({"members": ["sellers"]}));
        let settings = format!("console: {}", json!({"enabled": true, "passwords": has_passwords, "oidc": oidc}));
        let site = Site::start(&resources, &settings, 1).await;
        let gateway = site.gateways[0].address;
        provider.ask(json!({"isDown": false, "redirectUri": format!("http://{gateway}/console/sso/callback")})).await;
        let visitor = ConsoleClient::new(&site.gateways[0].client).await;
        until("the provider is found", async || visitor.get("/console/sso").await.status == 303).await;
        Self {
            site,
            provider,
            browser: JsonLineProcess::browser(gateway),
            _engine: engine,
            _client_secret: client_secret,
        }
    }

    async fn set_groups(&mut self, subject: &str, groups: &[&str]) {
        self.set_person(subject, &format!("{subject}@example.com"), true, groups).await;
    }

    async fn set_person(&mut self, subject: &str, email: &str, is_verified: bool, groups: &[&str]) {
        let claims = json!({"email": email, "email_verified": is_verified, "groups": groups});
        self.provider.ask(json!({"people": {subject: claims}})).await;
    }

    /// Signs in, checks that the final page contains `words`, and returns its text.
    async fn assert_sign_in_shows(&mut self, subject: &str, words: &str) -> String {
        let page = self.browser.ask(json!(["sign_in", subject])).await;
        assert!(page.contains(words), "{subject}: {page}");
        page
    }

    async fn submit(&mut self, subject: &str, label: &str, value: &str, button: &str) -> String {
        self.browser.ask(json!(["submit", subject, "current", label, value, button])).await
    }

    async fn new_key(&mut self, subject: &str) -> String {
        let page = self.submit(subject, "Name", "laptop", "Create key").await;
        let key = page.split(' ').find(|word| word.starts_with("sk-llmgw-")).unwrap().to_owned();
        self.site.until_status(&key, 200).await;
        key
    }

    async fn account(&self, name: &str) -> Value {
        let accounts = self.site.items("accounts list").await;
        accounts.into_iter().find(|account| account["email"] == format!("{name}@example.com")).unwrap_or_default()
    }
}

#[tokio::test]
async fn groups_decide_a_users_team_and_leaving_them_disables_the_users_key() {
    if !tools::are_installed(&["browser", "oidc"]) {
        return;
    }
    let mut fixture = Fixture::start(false).await;
    let gateway = fixture.site.gateways[0].client.clone();
    fixture.set_groups("member", &["everyone", "searchers"]).await;
    fixture.assert_sign_in_shows("member", "You are in the team acme/search.").await;
    let key = fixture.new_key("member").await;
    assert_eq!(fixture.site.gateways[0].chat(&key, &chat(1, false)).await.status, 200);
    fixture
        .browser
        .ask(json!(["photograph", "member", "sign-on", "/console/keys", "/console/ctl", "/console/login"]))
        .await;

    // An outage ends nobody's access, and the admin token does not need the provider.
    fixture.provider.ask(json!({"isDown": true})).await;
    let doctor = async |site: &Site| String::from_utf8(site.run_ctl("doctor").await.stdout).unwrap();
    until("the outage is seen", async || doctor(&fixture.site).await.contains("OpenID provider cannot be used")).await;
    assert_eq!(fixture.account("member").await["state"], "active");
    fixture.provider.ask(json!({"isDown": false, "signingKey": "second"})).await;
    fixture.set_groups("member", &["leads"]).await;
    until("the new role holds", async || fixture.account("member").await["role"] == "team-admin").await;

    let cookie = fixture.browser.ask(json!(["cookie", "member"])).await;
    let session = ConsoleClient::with_cookie(&gateway, &cookie).await;
    assert_eq!(session.get("/console/accounts").await.status, 200);
    fixture.set_groups("member", &["everyone"]).await;
    fixture.site.until_status(&key, 403).await;
    assert_eq!(session.get("/console/keys").await.status, 303);
    fixture.assert_sign_in_shows("member", "of your groups gives you access").await;

    // A removal can be undone. A move to another team revokes the keys of the first.
    fixture.set_groups("member", &["searchers"]).await;
    fixture.site.until_status(&key, 200).await;
    fixture.set_person("member", "renamed@example.com", true, &["sellers"]).await;
    fixture.site.until_status(&key, 401).await;
    assert_eq!(fixture.account("member").await["team"], "acme/ads");
    fixture.provider.ask(json!({"people": {"member": null}})).await;
    until("a deleted person has no access", async || fixture.account("member").await["state"] == "lapsed").await;

    for path in ["/console/login", "/console/signup"] {
        let fields = [("email", "new@example.com"), ("password", PASSWORD), ("new", PASSWORD), ("again", PASSWORD)];
        assert_page_contains(&session.post(path, &fields).await, 403, "turned off");
    }
    // A sign-in ends only in the browser that began it.
    let begun = ConsoleClient::new(&gateway).await.get("/console/sso").await;
    let state = begun.header("location").split(['?', '&']).find(|pair| pair.starts_with("state=")).unwrap();
    assert_page_contains(&session.get(&format!("/console/sso/callback?code=1&{state}")).await, 403, "another browser");
}

#[tokio::test]
async fn a_matching_email_address_alone_does_not_link_an_existing_account() {
    if !tools::are_installed(&["browser", "oidc"]) {
        return;
    }
    let mut fixture = Fixture::start(true).await;
    let gateway = fixture.site.gateways[0].client.clone();
    let password = fixture.site.ctl("accounts create old@example.com --team acme/search").await;
    let before = ConsoleClient::logged_in(&gateway, "old@example.com", &password).await;
    let key = before.new_key("kept").await;

    fixture.set_person("unverified", "old@example.com", false, &["searchers"]).await;
    let page = fixture.assert_sign_in_shows("unverified", "Ask an operator to link it").await;
    assert!(!page.contains("Its password"), "{page}");
    fixture.set_groups("old", &["searchers"]).await;
    fixture.assert_sign_in_shows("old", "Link your account").await;
    fixture.browser.ask(json!(["photograph", "old", "sign-on", "/console/sso/link", "/console/login"])).await;
    fixture.submit("old", "Its password", "a wrong guess", "Link it").await;
    assert_eq!(fixture.account("old").await["subject"], Value::Null);
    let page = fixture.submit("old", "Its password", password.trim(), "Link it").await;
    assert!(page.contains("kept") && fixture.account("old").await["subject"] == "old", "{page}");
    fixture.site.until_status(&key, 200).await;
    assert_eq!(before.get("/console/keys").await.status, 303);
    assert_eq!(ConsoleClient::new(&gateway).await.log_in("old@example.com", &password).await.status, 401);

    fixture.site.ctl("accounts create other@example.com --team acme/search").await;
    fixture.site.ctl("accounts link other@example.com --subject unverified").await;
    fixture.assert_sign_in_shows("unverified", "You are in the team acme/search.").await;

    // Whoever signed up with an operator's address keeps nothing.
    assert_eq!(sign_up(&gateway, "chief@example.com", "acme/ads").await.status, 303);
    fixture.set_groups("chief", &["platform"]).await;
    fixture.assert_sign_in_shows("chief", "Overview").await;
    assert_eq!(fixture.account("chief").await["team"], Value::Null);
    assert_eq!(ConsoleClient::new(&gateway).await.log_in("chief@example.com", PASSWORD).await.status, 401);
}
