//! Passwords, sessions and suspension.

use std::fs;

use llmgw_testkit::{Postgres, tools};

use super::*;

const EMAIL: &str = "member@example.com";

/// Starts a site with a member of `acme/a`, and also returns that member's password.
async fn site(settings: &str, gateways: usize) -> (Sim, Site, String) {
    let sim = Sim::start(FAST).await;
    let site = Site::start(&model("sim", &[sim.address], json!({})), settings, gateways).await;
    site.ctl("teams create -p acme/a").await;
    let password = site.ctl(&format!("accounts create {EMAIL} --team acme/a")).await;
    (sim, site, password)
}

#[tokio::test]
async fn suspending_an_account_stops_its_sessions_and_its_keys_at_every_gateway() {
    let (_sim, mut site, password) = site(ENABLED, 2).await;
    let mut member = ConsoleClient::logged_in(&site.gateways[0].client, EMAIL, &password).await;
    let key = member.new_key("k").await;
    let team_key = site.key("acme/a/app/k").await;
    assert_eq!(member.chat(&chat(1, true)).await.status, 200);

    site.ctl(&format!("accounts suspend {EMAIL}")).await;
    assert_eq!(member.get("/console/keys").await.status, 303);
    assert_error(&member.chat(&chat(1, true)).await, 401, "session_ended");
    site.until_status(&key, 403).await;
    assert_error(&site.gateways[1].chat(&key, &chat(1, false)).await, 403, "account_suspended");
    assert_eq!(site.gateways[1].chat(&team_key, &chat(1, false)).await.status, 200);
    assert_page_contains(&member.log_in(EMAIL, &password).await, 403, "The account is suspended.");
    assert_eq!(site.items(&format!("keys list acme/a/{EMAIL}")).await[0]["state"], "suspended");

    site.restart_controller().await;
    site.key("acme/a/app/later").await;
    assert_error(&site.gateways[0].chat(&key, &chat(1, false)).await, 403, "account_suspended");
    site.ctl(&format!("accounts reinstate {EMAIL}")).await;
    site.until_status(&key, 200).await;
    assert_eq!(member.get("/console/keys").await.status, 303, "an old session has come back");
    assert_eq!(member.log_in(EMAIL, &password).await.status, 303);
    assert_eq!(member.chat(&chat(1, true)).await.status, 200);

    site.ctl("teams create acme/b").await;
    site.ctl(&format!("accounts set {EMAIL} --team acme/b")).await;
    site.until_status(&key, 401).await;
    let moved = member.new_key("k").await;
    site.until_status(&moved, 200).await;
    site.ctl(&format!("accounts delete {EMAIL}")).await;
    site.until_status(&moved, 401).await;
    assert_eq!(member.get("/console/keys").await.status, 303);
}

#[tokio::test]
async fn the_playground_obeys_its_users_limits_and_the_api_survives_a_console_outage() {
    let (_sim, mut site, password) = site(ENABLED, 1).await;
    let member = ConsoleClient::logged_in(&site.gateways[0].client, EMAIL, &password).await;
    site.ctl(&format!("limits set acme/a/{EMAIL} --rpm 1")).await;
    let key = site.key("acme/a/app/k").await;
    assert_eq!(member.chat(&chat(5, true)).await.status, 200);
    assert_eq!(member.chat(&chat(5, true)).await.status, 429);
    let playground_key = format!("acme/a/{EMAIL}/playground");
    assert_page_contains(
        &member.post("/console/keys/revoke", &[("path", &playground_key)]).await,
        403,
        "cannot be revoked here",
    );
    site.ctl("limits set acme --models other").await;
    site.key("acme/a/app/later").await;
    assert_error(&member.chat(&chat(5, true)).await, 403, "model_not_allowed");
    assert!(member.page("/chat").await.contains("There is no model that you may use."));

    site.controller = None;
    assert_error(&member.get("/console/keys").await, 503, "console_unavailable");
    assert_eq!(member.chat(&chat(5, true)).await.status, 503);
    assert_eq!(site.gateways[0].get(&key, "/me").await.status, 200);
}

#[tokio::test]
async fn guesses_are_throttled_and_a_new_password_ends_other_sessions() {
    let (_sim, site, password) = site(ENABLED, 1).await;
    let client = &site.gateways[0].client;
    let mut this_session = ConsoleClient::logged_in(client, EMAIL, &password).await;
    let other_session = ConsoleClient::logged_in(client, " Member@Example.COM", &password).await;
    let change = |new| [("password", password.trim()), ("new", new), ("again", new)];
    assert_page_contains(
        &this_session.post("/console/password", &change("too short")).await,
        400,
        "12 to 256 characters",
    );
    let changed = this_session.post("/console/password", &change(PASSWORD)).await;
    assert!(changed.header("set-cookie").contains("; HttpOnly; SameSite=Lax"));
    this_session.keep(&changed).await;
    assert_eq!(
        (this_session.get("/console/keys").await.status, other_session.get("/console/keys").await.status),
        (200, 303)
    );

    let mut stranger = ConsoleClient::new(client).await;
    for (next, location) in
        [("/chat", "/chat"), ("//example.com", "/console/keys"), ("/console/\r\nx: y", "/console/keys")]
    {
        let fields = [("email", EMAIL), ("password", PASSWORD), ("next", next)];
        assert_eq!(stranger.post("/console/login", &fields).await.header("location"), location);
    }
    assert_eq!(stranger.get("/console/keys").await.status, 303, "the cookie from before a login is a session");
    assert_page_contains(&stranger.log_in("nobody@example.com", PASSWORD).await, 401, "or the password is wrong");
    let mut guesses = 0;
    let refusal = loop {
        // The console trusts only Envoy for the client's address, so this header must not evade the throttle.
        let address = format!("192.0.2.{guesses}");
        let fields = [("email", EMAIL), ("password", password.trim())];
        let response = stranger.post_with("/console/login", &fields, &[("x-llmgw-client", &address)]).await;
        if response.status != 401 || guesses == 10 {
            break response;
        }
        guesses += 1;
    };
    assert!((5..10).contains(&guesses) && !refusal.header("retry-after").is_empty(), "{guesses}");
    assert_page_contains(&refusal, 429, "Too many attempts");

    let reset = site.ctl(&format!("accounts reset-password {EMAIL}")).await;
    assert_eq!(this_session.get("/console/keys").await.status, 303);
    assert_eq!(stranger.log_in(EMAIL, &reset).await.status, 303, "the lockout has outlasted a reset");
}

#[tokio::test]
async fn behind_a_proxy_one_browsers_guesses_do_not_lock_out_another() {
    let (_sim, site, password) = site("console: {enabled: true, trustedProxies: 1}", 1).await;
    let visitor = ConsoleClient::new(&site.gateways[0].client).await;
    let log_in = async |password: &str, forwarded_for: &str| {
        let fields = [("email", EMAIL), ("password", password.trim())];
        visitor.post_with("/console/login", &fields, &[("x-forwarded-for", forwarded_for)]).await.status
    };
    let mut statuses = Vec::new();
    for claimed in 0..10 {
        statuses.push(log_in("wrong", &format!("198.51.100.{claimed}, 192.0.2.1")).await);
    }
    assert_eq!((statuses[0], statuses.contains(&429), log_in(&password, "192.0.2.2").await), (401, true, 303));

    // Where the proxy has ended TLS, the cookie is a secure one, for the playground too.
    let member = ConsoleClient::logged_in(&visitor.client, EMAIL, &password).await;
    let secure = ("x-forwarded-proto", "https");
    for (prefix, is_known) in [("", false), ("__Host-", true)] {
        let headers = [("cookie", &*format!("{prefix}{}", member.cookie)), ("x-llmgw-csrf", &member.csrf), secure];
        let response = member.client.post(CHAT, &headers, chat(1, false).to_string()).await.unwrap();
        assert_eq!(response.json()["error"]["code"] != "session_ended", is_known);
    }
}

#[tokio::test]
async fn signing_up_needs_approval_and_can_be_disabled() {
    let open = Site::start("", ENABLED, 1).await;
    let client = &open.gateways[0].client;
    assert_page_contains(&sign_up(client, EMAIL, "a").await, 409, "Nobody can approve an account yet");
    open.ctl("teams create -p acme/a").await;
    assert_page_contains(&sign_up(client, "member", "a").await, 400, "looks like name@example.com");
    assert_page_contains(&sign_up(client, EMAIL, "absent").await, 400, "No team has that name");
    assert_eq!(sign_up(client, EMAIL, "a").await.status, 303);
    assert_eq!(sign_up(client, "eager@example.com", "").await.status, 303);
    let mut eager = ConsoleClient::new(client).await;
    let mut statuses = Vec::new();
    for _ in 0..10 {
        statuses.push(eager.log_in("eager@example.com", PASSWORD).await.status);
    }
    assert!(statuses[0] == 403 && statuses.contains(&429), "{statuses:?}");
    assert_page_contains(&sign_up(client, "MEMBER@example.com", "a").await, 409, "already");
    assert_page_contains(&ConsoleClient::new(client).await.log_in(EMAIL, PASSWORD).await, 403, "waiting for approval");
    assert!(open.ctl(&format!("accounts approve {EMAIL}")).await.contains("approved: role=member team=acme/a"));
    ConsoleClient::logged_in(client, EMAIL, PASSWORD).await;

    let settings = json!({"auth": {"enabled": true, "publicUrl": "https://llm.example.com"}, "console": {"enabled": true, "signup": false}});
    let closed = Gateway::up("", &settings.to_string()).await;
    assert_page_contains(&sign_up(&closed.client, EMAIL, "").await, 403, "made by operators");
    let cookie = closed.client.get("/console/login").await.unwrap().header("set-cookie").to_owned();
    assert!(cookie.starts_with("__Host-llmgw=") && cookie.ends_with("; Secure"), "{cookie}");
}

#[tokio::test]
async fn accounts_are_restored_from_a_backup_that_holds_no_plaintext_secret() {
    if !tools::are_installed(&["postgres"]) {
        return;
    }
    let (_sim, first, password) = site(ENABLED, 1).await;
    let postgres = Postgres::start().await;
    let member = ConsoleClient::logged_in(&first.gateways[0].client, EMAIL, &password).await;
    let key = member.new_key("k").await;
    let path = first.files.path("backup");
    first.ctl("backup backup").await;
    let backup = fs::read_to_string(&path).unwrap();
    assert!(backup.contains("$argon2id$"));
    for secret in [password.trim(), &key, member.cookie.split_once('=').unwrap().1] {
        assert!(!backup.contains(secret) && !first.controller.as_ref().unwrap().log().contains(secret));
    }

    let second = Site::start("", &format!("{ENABLED}store: {{postgresUrl: '{}'}}", postgres.url), 1).await;
    second.ctl(&format!("restore {}", path.display())).await;
    assert_eq!(second.items("accounts list").await, first.items("accounts list").await);
    let moved = ConsoleClient { client: second.gateways[0].client.clone(), ..member };
    assert!(moved.page("/console/keys").await.contains(&key[..17]));
    second.ctl(&format!("accounts set {EMAIL} --role operator")).await;
    let operator = ConsoleClient::logged_in(&moved.client, EMAIL, &password).await;
    for page in ["usage?under=acme/a/member@example.com", "requests?under=acme&model=m", "audit?subject=acme"] {
        operator.page(&format!("/console/{page}")).await;
    }
    assert_page_contains(&operator.get("/console/requests?id=absent").await, 404, "No recent request");
}
