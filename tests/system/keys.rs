//! Keys, and what each may reach.

use std::{
    fs,
    time::{Duration, Instant},
};

use llmgw_testkit::{Gateway, Mock, Sim, Site, model, until};
use serde_json::{Value, json};

use crate::{CHAT, FAST, assert_error, chat, finish, open};

async fn site(gateways: usize) -> (Sim, Site) {
    let sim = Sim::start(FAST).await;
    let site = Site::start(&model("sim", &[sim.address], json!({})), "", gateways).await;
    (sim, site)
}

fn request_for(model: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": "hello"}], "max_tokens": 4})
}

#[tokio::test]
async fn up_needs_no_other_service_and_one_command_makes_a_first_key() {
    let mock = Mock::start().await;
    let gateway = Gateway::over(&[mock.address], "auth: {enabled: true}").await;
    assert_error(&gateway.post(CHAT, &chat(1, false)).await, 401, "missing_api_key");
    let wrong = gateway.client.post("/v1/messages", &[("x-api-key", "sk-llmgw-guess")], "{}").await.unwrap();
    assert_error(&wrong, 401, "invalid_api_key");
    assert_eq!(
        (&wrong.json()["error"]["type"], wrong.header("www-authenticate")),
        (&json!("authentication_error"), "Bearer")
    );

    let key = gateway.ctl("keys create mine").await.unwrap().trim().to_owned();
    let has_key = async || gateway.admin.metric("llmgw_keys", &[]).await == 1.0;
    until("the picker has the key", has_key).await;
    let bearer = format!("bearer  {key}");
    for headers in [&[("authorization", &*bearer)][..], &[("authorization", "Bearer other"), ("x-api-key", &key)]] {
        let request = open(&gateway.client, CHAT, headers, chat(1, false));
        let received = mock.receive().await;
        assert!(!format!("{:?}", received.headers).contains(&key));
        received.reply_ok();
        let record = gateway.record_of(&finish(request).await).await;
        assert_eq!((&record["status"], &record["key"]), (&json!(200), &json!("default/default/default/mine")));
    }
    let stored =
        async || gateway.ctl("usage -o csv").await.unwrap().ends_with("default/default,2,0,0,2,0,2,0.000004\r\n");
    until("the usage is stored", stored).await;
    let shown = gateway.process.log() + &gateway.ctl("keys list").await.unwrap() + &gateway.ctl("audit").await.unwrap();
    assert!(shown.contains(&key[..17]) && !shown.contains(&key[17..]));
}

#[tokio::test]
async fn a_revoked_key_and_a_deleted_team_stop_on_every_picker_within_a_second() {
    let (_sim, site) = site(3).await;
    let first = site.key("acme/a/p/k --rpm 100000").await;
    let second = site.key("acme/b/p/k").await;
    for (key, command) in
        [(&first, format!("keys revoke {first}")), (&second, "teams delete acme/b --recursive".into())]
    {
        let slow = open(&site.gateways[0].client, CHAT, &[("x-api-key", key)], chat(4000, true)).await.unwrap();
        site.ctl(&command).await;
        let revoked = Instant::now();
        for gateway in &site.gateways {
            // The test measures when the last accepted request was sent, so slow responses do not count against the limit.
            let mut last_passed = Duration::ZERO;
            until("the key is refused", async || {
                let sent = revoked.elapsed();
                let status = gateway.chat(key, &chat(1, false)).await.status;
                if status != 401 {
                    last_passed = sent;
                }
                status == 401
            })
            .await;
            assert!(last_passed < Duration::from_secs(1), "{last_passed:?}");
        }
        assert!(slow.finish().await.unwrap().text().ends_with(crate::DONE));
        site.settled().await;
        assert_error(&site.gateways[0].chat(key, &chat(1, false)).await, 401, "invalid_api_key");
    }
    let states = Vec::from_iter(site.items("keys list --all").await.iter().map(|key| key["state"].clone()));
    assert_eq!(states, ["revoked", "revoked"]);
    assert_eq!(site.items("usage acme/b").await[0]["team"], "acme/b");
}

#[tokio::test]
async fn a_key_cannot_reach_a_forbidden_model_by_alias_or_fallback() {
    let sim = Sim::start(&format!("{FAST} --model open --model secret --model free")).await;
    let resources = [
        model("open", &[sim.address], json!({"aliases": ["default"]})),
        model("secret", &[sim.address], json!({"aliases": ["best"]})),
        model("free", &[sim.address], json!({"price": {"input": 0, "output": 0}})),
        model("down", &[], json!({"fallbacks": ["secret"]})),
        model("free-down", &[], json!({"fallbacks": ["open"], "price": {"input": 0, "output": 0}})),
    ];
    let site = Site::start(&resources.concat(), "", 1).await;
    site.ctl("teams create -p acme/a --models default,down,free-down").await;
    let narrow = site.key("acme/a/p/k --models open,secret,down,free,free-down").await;
    let spent = site.key("acme/a/p/spent --daily-budget 0 --budget-fallback free").await;
    let wide = site.key("acme/b/p/k").await;
    let gateway = &site.gateways[0];

    assert_eq!(gateway.chat(&narrow, &request_for("open")).await.status, 200);
    for name in ["secret", "best", "free"] {
        assert_error(&gateway.chat(&narrow, &request_for(name)).await, 403, "model_not_allowed");
        assert_error(&gateway.get(&narrow, &format!("/v1/models/{name}")).await, 404, "model_not_found");
    }
    assert_error(&gateway.chat(&narrow, &request_for("down")).await, 503, "no_replica");
    assert_eq!(gateway.chat(&wide, &request_for("down")).await.header("x-llmgw-served-model"), "secret");
    assert_error(&gateway.chat(&spent, &request_for("open")).await, 402, "budget_exceeded");
    assert_error(&gateway.chat(&spent, &request_for("free-down")).await, 503, "no_replica");
    let listed = gateway.get(&narrow, "/v1/models").await.json();
    assert_eq!(
        Vec::from_iter(listed["data"].as_array().unwrap().iter().map(|card| &card["id"])),
        ["default", "down", "free-down", "open"]
    );
    assert!(site.ctl("limits get acme/a/p/k").await.ends_with("In force: models=open,down,free-down\n"));
}

#[tokio::test]
async fn the_key_decides_band_tenant_profile_and_salt() {
    let mock = Mock::start().await;
    let site = Site::start(&model("sim", &[mock.address], json!({})), "", 1).await;
    site.ctl("teams create -p acme/a --band bronze").await;
    let keys = [
        site.key("acme/a/p/k --routing-profile batch").await,
        site.key("acme/a/q/k --allow-pinning").await,
        site.key("acme/b/p/k").await,
        site.key("acme/c/p/k --isolate-cache=false").await,
    ];
    let gateway = &site.gateways[0];
    let mut salts = Vec::new();
    let mut explained = Vec::new();
    for key in &keys {
        let headers = [("x-api-key", &**key), ("x-llmgw-band", "platinum"), ("x-llmgw-tenant", "acme/z")];
        let request = open(
            &gateway.client,
            CHAT,
            &headers,
            json!({"model": "sim", "prompt": "long ".repeat(500), "cache_salt": "theirs"}),
        );
        let received = mock.receive().await;
        salts.push(received.json()["cache_salt"].clone());
        received.reply_ok();
        let response = finish(request).await;
        gateway.admin.settled().await;
        explained.push(gateway.admin.api(&format!("requests/{}", response.header("x-request-id"))).await.json());
    }
    let column = |field: &str| Vec::from_iter(explained.iter().map(|request| request[field].clone()));
    assert_eq!(column("band"), ["bronze", "bronze", "gold", "gold"]);
    assert_eq!(column("tenant"), ["acme/a", "acme/a", "acme/b", "acme/c"]);
    assert_eq!(column("cacheDecision"), ["miss_min_load", "hit", "miss_min_load", "miss_min_load"]);
    assert!(column("profile")[0] == "batch" && column("profile")[1] != "batch");
    assert!(salts[0] == salts[1] && salts[1] != salts[2] && salts[2].is_string() && salts[3].is_null(), "{salts:?}");

    let pinned =
        |key| open(&gateway.client, CHAT, &[("x-api-key", key), ("x-llmgw-replica", "sim/e0")], chat(1, false));
    assert_error(&finish(pinned(&keys[0])).await, 403, "pinning_not_allowed");
    let request = pinned(&keys[1]);
    mock.receive().await.reply_ok();
    assert_eq!(finish(request).await.status, 200);
}

#[tokio::test]
async fn me_shows_a_key_its_own_limits_and_nothing_of_other_teams() {
    let (_sim, site) = site(1).await;
    site.ctl("orgs create acme --monthly-budget 50").await;
    let mine = site.key("acme/mine/p/k --rpm 7").await;
    let theirs = site.key("acme/rival/p/k").await;
    let gateway = &site.gateways[0];
    let tokens = gateway.chat(&mine, &chat(5, false)).await.json()["usage"]["total_tokens"].as_u64().unwrap();
    gateway.chat(&theirs, &chat(900, false)).await;
    site.settled().await;
    let spent = async || {
        gateway.get(&mine, "/me").await.json()["levels"]["team"]["month"]["spent"]
            == format!("0.{tokens:06}").trim_end_matches('0')
    };
    until("the team's spend shows", spent).await;
    let me = gateway.get(&mine, "/me").await;
    assert_eq!((&me.json()["key"], &me.json()["levels"]["key"]["rpm"]), (&json!("acme/mine/p/k"), &json!(7)));
    assert_eq!(
        (&me.json()["levels"]["org"]["month"]["budget"], &me.json()["levels"]["org"]["month"]["spent"]),
        (&json!("50"), &Value::Null)
    );
    assert!(!me.text().contains("rival"));
    assert_error(&gateway.get(&mine, "/admin/v1/usage").await, 404, "unknown_path");
    let admin = llmgw_testkit::Client::new(site.controller.as_ref().unwrap().address("admin").await);
    let headers = [("authorization", &*format!("Bearer {mine}"))];
    assert_eq!(admin.open(http::Method::GET, "/admin/v1/usage", &headers, "").await.unwrap().status, 401);
}

#[tokio::test]
async fn a_claim_link_works_once_and_rotated_keys_overlap() {
    let (_sim, site) = site(2).await;
    let link = site.ctl("keys create -p acme/a/p/k --link --rpm 9").await;
    let path = link.trim().strip_prefix("http://localhost:8080").unwrap();
    assert!(site.gateways[0].client.get(path).await.unwrap().text().contains("method=\"post\""));
    assert_eq!(site.items("keys list").await[0]["state"], "unclaimed");
    let attempts =
        futures_util::future::join_all((0..6).map(|index| site.gateways[index % 2].client.post(path, &[], ""))).await;
    let (succeeded, failed): (Vec<_>, Vec<_>) =
        attempts.into_iter().map(Result::unwrap).partition(|response| response.status == 200);
    for response in &failed {
        assert_error(response, 404, "claim_not_found");
    }
    assert_eq!((succeeded.len(), succeeded[0].header("cache-control")), (1, "no-store"));
    let first = succeeded[0].text().trim().to_owned();
    site.until_status(&first, 200).await;

    let second = site.ctl("keys rotate acme/a/p/k --overlap 1h").await.trim().to_owned();
    site.until_status(&second, 200).await;
    assert_eq!(site.gateways[1].get(&first, "/me").await.json()["levels"]["key"]["rpm"], 9);
    let third = site.ctl("keys rotate acme/a/p/k --overlap 1s").await.trim().to_owned();
    site.until_status(&second, 401).await;
    assert_error(&site.gateways[0].get(&first, "/me").await, 401, "expired_api_key");
    site.until_status(&third, 200).await;
    let actions = Vec::from_iter(site.items("audit acme/a/p/k").await.iter().map(|entry| entry["action"].clone()));
    assert_eq!(actions, ["key.create", "key.link", "key.claim", "key.rotate", "key.rotate"]);
    assert!(!site.ctl("backup -").await.contains(&third[17..]));
}

#[tokio::test]
async fn the_tree_is_applied_from_a_file() {
    let (_sim, site) = site(0).await;
    let example = llmgw_testkit::tools::repository().join("manifests/tenancy.yaml");
    let apply = format!("apply -f {}", example.display());
    assert!(site.ctl(&format!("{apply} --dry-run")).await.contains("team acme/search created"));
    assert!(site.items("orgs list").await.is_empty());
    site.ctl(&apply).await;
    assert_eq!(site.ctl(&apply).await, "nothing to change\n");
    site.key("acme/stray/p/k").await;
    site.key("acme/search/web/extra").await;
    site.key("other/t/p/k").await;
    site.ctl("limits set acme/search --rpm 1 --band silver").await;
    site.ctl("limits unset acme/search tpm").await;
    let changes = site.ctl(&format!("{apply} --prune")).await;
    assert!(changes.contains("rpm=6000 (was 1)") && changes.contains("key acme/stray/p/k revoked"), "{changes}");
    let keys = Vec::from_iter(
        site.items("keys list").await.iter().map(|key| format!("{} {}", key["path"], key["state"]).replace('"', "")),
    );
    assert_eq!(keys, ["acme/search/web/extra active", "acme/search/web/frontend unissued", "other/t/p/k active"]);

    for (text, expected) in [
        ("orgs:\n  new:\n    limits: {rpm: 0}\n", "t.yaml:3: orgs.new.limits.rpm: must be from 1"),
        ("orgs:\n  new:\n    teams:\n      t: {rpm: 5}\n", "t.yaml:4: orgs.new.teams.t.rpm: unknown field"),
        ("orgs:\n  new: {limits: {dailyBudget: $5}}\n", "t.yaml:2: orgs.new.limits.dailyBudget: `$5` is not an amount"),
        ("orgs:\n  new:\n  zz: {limits: {band: tin}}\n", "`zz`: band: `tin` is not one of platinum"),
        (
            "orgs:\n  new:\n    limits:\n      models:\n      # - a\n",
            "t.yaml:4: orgs.new.limits.models: a limit needs a value",
        ),
        ("# nothing\n", "t.yaml: declares no org"),
    ] {
        fs::write(site.files.path("t.yaml"), text).unwrap();
        let error = site.ctl_error("apply -f t.yaml --prune").await;
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(site.items("orgs list").await.len(), 2);
    for (command, expected) in [
        ("keys create acme/serch/web/k", "there is no project `acme/serch/web`"),
        ("teams create acme", "write ORG/TEAM"),
        ("teams create acme/search", "exists already"),
        ("orgs delete acme", "is not empty"),
        ("keys create old --expires 2020-01-01", "must be in the future"),
    ] {
        assert!(site.ctl_error(command).await.contains(expected), "{command}");
    }
}
