//! Who may use which route.

use std::collections::BTreeSet;

use super::*;

/// From the fewest rights to the most.
const ROLES: [&str; 5] = ["stranger", "member", "team-admin", "viewer", "operator"];

/// Each row has a method, a target, a form, the lowest role that is allowed, and the status that it gets.
/// `ROLE` stands for the visitor's role, and `REPLICA` for a replica.
#[rustfmt::skip]
const ROUTES: [(&str, &str, &str, &str, u16); 39] = [
    ("GET", "/", "", "stranger", 200),
    ("GET", "/console/assets/console.css", "", "stranger", 200),
    ("GET", "/console/login", "", "stranger", 200),
    ("POST", "/console/login", "email=ROLE@example.org&password=wrong", "stranger", 401),
    ("GET", "/console/signup", "", "stranger", 200),
    ("POST", "/console/signup", "email=ROLE@example.net&new=twelve chars&again=twelve chars", "stranger", 303),
    ("GET", "/console/sso", "", "stranger", 403),
    ("GET", "/console/sso/callback", "", "stranger", 403),
    ("GET", "/console/sso/link", "", "stranger", 403),
    ("POST", "/console/sso/link", "password=any", "stranger", 403),
    ("POST", "/console/team", "team=acme/b", "member", 403),
    ("GET", "/console/ctl", "", "member", 200),
    ("POST", "/console/ctl", "code=short", "member", 400),
    ("GET", "/console/password", "", "member", 200),
    ("POST", "/console/password", "password=wrong", "member", 401),
    ("GET", "/console/keys", "", "member", 200),
    ("POST", "/console/keys", "name=k&days=7", "member", 200),
    ("POST", "/console/keys/revoke", "path=acme/a/ROLE@example.com/k", "member", 303),
    ("GET", "/chat", "", "member", 200),
    ("CHAT", "/exchange/v1/chat/completions", "", "member", 200),
    ("GET", "/console/requests", "", "member", 200),
    ("GET", "/console/usage", "", "member", 200),
    ("GET", "/console/usage.csv", "", "member", 200),
    ("GET", "/console/accounts", "", "team-admin", 200),
    ("GET", "/console/account?name=member@example.com", "", "team-admin", 200),
    ("POST", "/console/account", "name=member@example.com&act=budget&budget=5", "team-admin", 303),
    ("GET", "/console/overview", "", "viewer", 200),
    ("GET", "/console/gateways", "", "viewer", 200),
    ("GET", "/console/drain?name=n1&act=drain", "", "viewer", 200),
    ("GET", "/console/fleet", "", "viewer", 200),
    ("GET", "/console/node?name=n1", "", "viewer", 200),
    ("POST", "/console/node", "name=n1&act=cordon", "operator", 303),
    ("GET", "/console/models", "", "viewer", 200),
    ("GET", "/console/model?name=sim", "", "viewer", 200),
    ("POST", "/console/model", "name=sim", "operator", 303),
    ("GET", "/console/replica?name=REPLICA", "", "viewer", 200),
    ("GET", "/console/traffic", "", "viewer", 200),
    ("GET", "/console/audit", "", "viewer", 200),
    ("POST", "/console/logout", "", "member", 303),
];

#[test]
fn the_table_has_every_route_of_the_console() {
    let source = include_str!("../../../controller/src/console/routes.rs");
    let mut served = BTreeSet::new();
    for (path, handlers) in source.lines().filter_map(|line| line.trim().strip_prefix("(\"")?.split_once('"')) {
        let path = path.replace("{name}", "console.css");
        for method in ["get", "post", "put", "patch", "delete", "any"] {
            if handlers.contains(&format!("{method}(")) {
                served.insert(format!("{} {path}", method.to_uppercase()));
            }
        }
    }
    let tested = ROUTES.map(|(method, target, ..)| {
        format!("{} {}", method.replace("CHAT", "POST"), target.split('?').next().unwrap())
    });
    assert_eq!(served, tested.into());
}

#[tokio::test]
async fn each_route_enforces_its_roles_and_every_change_needs_a_csrf_token_and_is_audited() {
    let gateway = gateway(&managed("sim", json!({"profiles": [{"engine": "sim"}]})), json!({})).await;
    let replica = gateway.settled("sim", 1).await[0]["name"].as_str().unwrap().to_owned();
    let mut visitors = vec![ConsoleClient::new(&gateway.client).await];
    for role in &ROLES[1..] {
        visitors.push(new_user(&gateway, role, &format!("--team acme/a --role {role}")).await);
    }
    let audit = async || gateway.admin.list("audit?limit=1000").await;
    for (method, target, form, least_role, status) in ROUTES {
        for (rank, (role, visitor)) in ROLES.into_iter().zip(&visitors).enumerate() {
            let target = target.replace("REPLICA", &replica);
            let form = form.replace("ROLE", role);
            let fields = Vec::from_iter(form.split('&').filter_map(|field| field.split_once('=')));
            let send = async |visitor: &ConsoleClient| match method {
                "GET" => visitor.get(&target).await,
                "POST" => visitor.post(&target, &fields).await,
                _ => visitor.chat(&chat(1, false)).await,
            };
            let case = format!("{role}: {method} {target}");
            let is_allowed = ROLES[..=rank].contains(&least_role) && case != "viewer: POST /console/account";
            let before = audit().await.len();
            if is_allowed && method != "GET" {
                let other_users_token = visitors[(rank + 1) % ROLES.len()].csrf.clone();
                for csrf in [other_users_token, "none".into()] {
                    assert_eq!(send(&ConsoleClient { csrf, ..visitor.clone() }).await.status, 403, "{case}");
                }
                assert_eq!(audit().await.len(), before, "{case}");
            }
            let response = send(visitor).await;
            let expected = match (is_allowed, role, method) {
                (true, ..) => status,
                (_, "stranger", "CHAT") => 401,
                (_, "stranger", _) => 303,
                _ => 403,
            };
            assert_eq!(response.status, expected, "{case}: {}", response.text());
            let is_redirected_to_login =
                response.header("location").starts_with("/console/login") && !target.ends_with("signup");
            assert_eq!(is_redirected_to_login, expected == 303 && !is_allowed, "{case}");
            if method != "CHAT" {
                assert!(response.header("content-security-policy").starts_with("default-src 'none'"), "{case}");
            }
            // The operator sets the budget that the team admin has set.
            let is_change = is_allowed && method != "GET" && status < 400 && case != "operator: POST /console/account";
            let entries = audit().await.split_off(before);
            assert_eq!(!entries.is_empty(), is_change, "{case}: {entries:?}");
            assert!(
                entries.iter().all(|entry| entry["actor"].as_str().unwrap().starts_with(&format!("{role}@"))),
                "{case}"
            );
        }
    }
    assert_eq!(gateway.admin.list("nodes").await[0]["cordon"], "Cordoned");
    assert_eq!(visitors[4].get("/console/keys").await.status, 303, "a session has outlived its logout");
}

#[tokio::test]
async fn the_gateway_publishes_the_console_and_nothing_else_of_the_controller() {
    let mock = Mock::start().await;
    let gateway = gateway(&model("sim", &[mock.address], json!({})), json!({})).await;
    let member = new_user(&gateway, "member", "--team acme/a").await;
    let exchange = "exchange/v1/chat/completions";
    for route in ["metrics", "healthz", "admin/v1/nodes", exchange] {
        for prefix in
            ["/", "//", "/console/", "/console/../", "/console/%2e%2e/", "/chat/../", "/console/assets/../../"]
        {
            let path = format!("{prefix}{route}");
            // That is where `ctl login` calls the admin API, for which a cookie is not enough.
            let status = if path == "/console/admin/v1/nodes" { 401 } else { 404 };
            let headers = [("x-llmgw-csrf", &*member.csrf)];
            for response in [member.get(&path).await, member.post_with(&path, &[], &headers).await] {
                assert_eq!((response.status, response.header("authorization")), (status, ""), "{path}");
            }
        }
    }

    // A cookie is not an API key: it works only with its CSRF token, and only for the playground's route.
    let cookie = ("cookie", &*member.cookie);
    let with_csrf_token = [cookie, ("x-llmgw-csrf", &member.csrf)];
    for (path, headers) in [(CHAT, &with_csrf_token[..1]), ("/v1/completions", &with_csrf_token)] {
        assert_error(
            &gateway.client.post(path, headers, chat(1, false).to_string()).await.unwrap(),
            401,
            "missing_api_key",
        );
    }
    let from_elsewhere = [("sec-fetch-site", "same-site")];
    assert_eq!(member.post_with("/console/logout", &[], &from_elsewhere).await.status, 403);
    assert_page_contains(&member.post("/console/keys", &[("name", &"n".repeat(20_000))]).await, 413, "too large");

    let engine = async {
        let received = mock.receive().await;
        let secret =
            ["cookie", "authorization", "x-llmgw-csrf"].into_iter().find(|name| received.headers.contains_key(*name));
        received.reply_ok();
        secret
    };
    let body = chat(1, false);
    let (response, leaked) = tokio::join!(member.chat(&body), engine);
    assert_eq!((response.status, leaked), (200, None));
    assert!(!format!("{:?}", response.headers).contains("sk-llmgw-"));
    assert_eq!(gateway.record_of(&response).await["key"], "acme/a/member@example.com/playground");

    let without_console = Gateway::over(&[mock.address], "auth: {enabled: true}").await;
    assert_error(&without_console.client.get("/console/login").await.unwrap(), 404, "unknown_path");
}

#[tokio::test]
async fn team_admins_manage_only_their_team_and_members_only_their_keys() {
    let gateway = gateway("", json!({})).await;
    let admin = new_user(&gateway, "admin", "--team acme/a --role team-admin").await;
    let teammate = new_user(&gateway, "near", "--team acme/a").await;
    let outsider = new_user(&gateway, "far", "--team acme/b").await;
    let operator = new_user(&gateway, "operator", "--team acme/a --role operator").await;
    gateway.ctl("teams create acme/ab").await.unwrap();
    for visitor in [&admin, &teammate, &outsider] {
        visitor.new_key("k").await;
    }
    for (name, team) in [("asks", " A "), ("other", "acme/b"), ("unsure", "")] {
        assert_eq!(sign_up(&gateway.client, &format!("{name}@example.com"), team).await.status, 303);
    }

    let listed = admin.page("/console/accounts").await;
    let names = ["near", "asks", "far", "other", "unsure"].map(|name| listed.contains(&format!("{name}@example.com")));
    assert_eq!(names, [true, true, false, false, false]);
    assert!(!admin.page("/console/usage").await.contains("acme/b"));
    for under in ["acme", "acme/b", "acme/ab", "acme/b/far@example.com", "absent"] {
        for page in ["usage", "usage.csv", "requests"] {
            assert_eq!(admin.get(&format!("/console/{page}?under={under}")).await.status, 403, "{page} {under}");
            assert_eq!(teammate.get(&format!("/console/{page}?under=acme/a")).await.status, 403, "{page}");
        }
    }
    assert_eq!(admin.get("/console/account?name=far@example.com").await.status, 404);

    for (actor, name, action, status) in [
        (&admin, "far", "suspend", 404),
        (&admin, "other", "approve&team=acme/a", 404),
        (&admin, "asks", "approve&team=acme/b", 403),
        (&admin, "asks", "approve&role=team-admin", 403),
        (&admin, "asks", "approve", 303),
        (&admin, "asks", "assign&role=operator", 403),
        (&admin, "asks", "delete", 403),
        (&admin, "asks", "budget&budget=lots", 400),
        (&admin, "operator", "suspend", 403),
        (&admin, "admin", "budget&budget=9", 403),
        (&admin, "asks", "suspend", 303),
        (&admin, "asks", "reinstate", 303),
        (&operator, "asks", "suspend", 303),
        (&admin, "asks", "reinstate", 403),
        (&operator, "unsure", "approve", 400),
        (&operator, "operator", "suspend", 403),
        (&operator, "operator", "assign&role=member", 403),
    ] {
        let form = format!("name={name}@example.com&act={action}");
        let fields = Vec::from_iter(form.split('&').filter_map(|field| field.split_once('=')));
        assert_eq!(actor.post("/console/account", &fields).await.status, status, "{form}");
    }
    for (actor, key, status) in [
        (&teammate, "acme/a/admin@example.com/k", 403),
        (&teammate, "acme/a/near@example.com", 403),
        (&admin, "acme/b/far@example.com/k", 403),
        (&admin, "acme/a/near@example.com/k", 303),
        (&operator, "acme/b/far@example.com/k", 303),
    ] {
        assert_eq!(actor.post("/console/keys/revoke", &[("path", key)]).await.status, status, "{key}");
    }
}
