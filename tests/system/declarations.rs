//! Teams in files: Team resources, and the trees of `ctl apply`.

use std::fs;

use llmgw_testkit::{Sim, Site, model, resource, until};
use serde_json::json;

use crate::{FAST, assert_error, chat};

async fn paths(site: &Site, level: &str) -> Vec<String> {
    site.items(&format!("{level} list")).await.iter().map(|scope| scope["path"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn a_team_resource_owns_its_part_of_the_tree_and_its_usage_outlives_it() {
    let sim = Sim::start(FAST).await;
    let models = model("sim", &[sim.address], json!({}));
    let team = |rpm| {
        let projects = json!([{"name": "web", "keys": [{"name": "server"}]}]);
        resource("Team", "search", json!({"org": "acme", "limits": {"rpm": rpm}, "projects": projects}))
    };
    let mut site = Site::start(&(models.clone() + &team(100)), "controller: {removalDelay: 300ms}", 1).await;
    let write = |site: &Site, teams: &str| fs::write(site.files.path("models.yaml"), models.clone() + teams).unwrap();
    until("the team exists", async || paths(&site, "keys").await == ["acme/search/web/server"]).await;
    let key = site.ctl("keys rotate acme/search/web/server").await.trim().to_owned();
    site.until_status(&key, 200).await;
    assert_eq!(site.gateways[0].chat(&key, &chat(1, false)).await.header("x-ratelimit-limit-requests"), "100");

    fs::write(site.files.path("tree.yaml"), "orgs: {acme: {teams: {search: {limits: {rpm: 1}}}}}").unwrap();
    for line in [
        "limits set acme/search --rpm 5",
        "projects create acme/search/other",
        "keys revoke acme/search/web/server",
        "orgs delete acme --recursive",
        "apply -f tree.yaml",
    ] {
        let error = site.ctl_error(line).await;
        assert!(error.contains("belongs to the Team resource `search`"), "{line}: {error}");
    }
    write(&site, &team(200));
    until("the new limit holds", async || {
        site.gateways[0].get(&key, "/me").await.json()["levels"]["team"]["rpm"] == 200
    })
    .await;

    // A controller that starts without the file cannot tell a deletion from a mistake.
    site.settled().await;
    site.controller = None;
    write(&site, "");
    site.restart_controller().await;
    site.until_status(&key, 403).await;
    write(&site, &team(200));
    site.until_status(&key, 200).await;

    // A resource that is renamed keeps its team's keys.
    let renamed = team(200).replace(r#""name":"search""#, r#""name":"renamed""#);
    write(&site, &renamed.replace(r#""org":"acme""#, r#""org":"acme","name":"search","adopt":true"#));
    until("the new resource owns it", async || site.items("teams list").await[0]["resource"] == "renamed").await;
    site.until_status(&key, 200).await;

    write(&site, "");
    site.until_status(&key, 401).await;
    assert_error(&site.gateways[0].chat(&key, &chat(1, false)).await, 401, "invalid_api_key");
    let usage = site.items("usage --by team").await;
    assert_eq!((&usage[0]["team"], &usage[0]["requests"]), (&json!("acme/search"), &json!(1)));
}

#[tokio::test]
async fn files_merge_into_one_tree_and_pruning_revokes_only_keys_that_files_created() {
    let site = Site::start("", "", 0).await;
    fs::create_dir_all(site.files.path("tree/teams")).unwrap();
    let write = |name: &str, text: &str| fs::write(site.files.path(name), text).unwrap();
    let team = |name: &str, keys: &str| {
        format!("orgs: {{acme: {{teams: {{{name}: {{projects: {{p: {{keys: {{{keys}}}}}}}}}}}}}}}")
    };
    site.ctl("keys create -p acme/a/p/older").await;
    write("tree/org.yaml", "orgs: {acme: {limits: {monthlyBudget: 500}}}");
    write("tree/teams/a.yaml", &team("a", "older: {}, declared: {}, kept: {}"));
    write("b.yaml", &team("b", ""));
    site.ctl("apply -f tree").await;
    site.ctl("apply -f b.yaml").await;
    write("emptied.yaml", "orgs:\n  acme:\n    teams:\n      # b:\n");
    site.ctl("apply -f emptied.yaml").await;
    assert_eq!(site.items("orgs list").await[0]["limits"], json!({"monthlyBudget": "500"}));

    site.ctl("keys create acme/a/p/by-hand").await;
    write("tree/teams/a.yaml", &team("a", "kept: {}"));
    let preview = site.ctl("apply -f tree -f b.yaml --prune --dry-run").await;
    assert!(preview.contains("acme/a/p/declared") && preview.matches("acme/").count() == 1, "{preview}");
    assert_eq!(paths(&site, "keys").await.len(), 4);
    site.ctl("apply -f tree b.yaml --prune").await;
    assert_eq!(paths(&site, "keys").await, ["acme/a/p/by-hand", "acme/a/p/kept", "acme/a/p/older"]);

    write("b.yaml", "orgs: {acme: {limits: {monthlyBudget: 5}}}");
    let error = site.ctl_error("apply -f tree b.yaml").await;
    assert!(error.contains("b.yaml") && error.contains("org.yaml"), "{error}");
}
