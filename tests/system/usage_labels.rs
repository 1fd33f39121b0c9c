//! Usage by end user and by tag.

use llmgw_testkit::{Postgres, Sim, Site, model, tools};
use serde_json::{Value, json};

use crate::{CHAT, FAST, assert_error, chat};

async fn check_usage_by_label(store: &str) {
    let sim = Sim::start(FAST).await;
    let site =
        Site::start(&model("sim", &[sim.address], json!({})), &format!("usage: {{maxLabelSets: 10}}\n{store}"), 1)
            .await;
    let tagged = site.key("acme/a/p/tagged --tags prod").await;
    let plain = site.key("acme/a/p/plain").await;
    let other_team = site.key("acme/b/p/k").await;
    let send = async |key: &str, user: &str, tags: &str| {
        let mut body = chat(1, false);
        body["user"] = user.into();
        site.gateways[0]
            .client
            .post(CHAT, &[("x-api-key", key), ("x-llmgw-tags", tags)], body.to_string())
            .await
            .unwrap()
    };
    let requests_by = async |scope: &str, label: &str| {
        site.settled().await;
        let rows = site.items(&format!("usage {scope} --by {label}")).await;
        Value::from_iter(rows.iter().map(|row| (row[label].as_str().unwrap(), row["requests"].clone())))
    };
    send(&tagged, "=u'1", "search, beta").await;
    send(&tagged, "u\u{0}2", "").await;
    send(&plain, "=u'1", "").await;
    send(&plain, "", "").await;
    assert_error(&send(&plain, "", "two words").await, 400, "invalid_header");
    assert_eq!(requests_by("acme/a", "user").await, json!({"": 1, "=u'1": 2, "u 2": 1}));
    assert_eq!(requests_by("acme/a", "tag").await, json!({"": 2, "beta": 1, "prod": 2, "search": 1}));
    assert!(site.ctl("usage --by user -o csv").await.contains("'=u'1,"), "a formula stays text");

    // A team that makes up users fills only its own share, and its totals stay right.
    for number in 0..30 {
        send(&plain, &format!("made-up-{number}"), "").await;
    }
    send(&other_team, "u3", "").await;
    let users = requests_by("acme/a", "user").await;
    let counts = Vec::from_iter(users.as_object().unwrap().values().map(|count| count.as_u64().unwrap()));
    assert_eq!((counts.len(), counts.iter().sum::<u64>(), &users["(other)"]), (10, 34, &json!(24)), "{users}");
    assert_eq!(requests_by("acme/b", "user").await, json!({"u3": 1}));

    site.ctl("backup saved").await;
    site.ctl("restore saved --replace").await;
    assert_eq!(requests_by("acme/a", "user").await, users);
}

#[tokio::test]
async fn usage_is_grouped_by_a_limited_number_of_labels_in_sqlite() {
    check_usage_by_label("").await;
}

#[tokio::test]
async fn usage_is_grouped_by_a_limited_number_of_labels_in_postgres() {
    if tools::are_installed(&["postgres"]) {
        let postgres = Postgres::start().await;
        check_usage_by_label(&format!("store: {{postgresUrl: '{}'}}", postgres.url)).await;
    }
}
