//! The web console, through the gateway.

mod access;
mod accounts;
mod browser;
mod json_lines;
mod outages;
mod pages;
mod sign_on;
mod terminal;
mod workflows;

use llmgw_testkit::{ConsoleClient, Sim, Site, managed, model, own_address, until};

use crate::*;

const ENABLED: &str = "console: {enabled: true}\n";
const PASSWORD: &str = "correct horse é";
/// Markup that pages must escape. It has no `/`, so that it can be a name.
const MARKUP: &str = "<img src=x onerror=alert(1)>\"'&`";

/// `llmgw up` with a simulated node, `n1`, and the teams `acme/a` and `acme/b`. `engines` are the agent's.
async fn gateway(resources: &str, engines: Value) -> Gateway {
    let agent = json!({"nodeName": "n1", "address": own_address(), "simulate": {"gpus": 2}, "engines": engines});
    let settings = json!({"auth": {"enabled": true}, "console": {"enabled": true}, "agent": agent});
    let gateway = Gateway::up(resources, &settings.to_string()).await;
    for team in ["acme/a", "acme/b"] {
        gateway.ctl(&format!("teams create -p {team}")).await.unwrap();
    }
    gateway
}

/// Creates the account `NAME@example.com`, and logs in.
async fn new_user(gateway: &Gateway, name: &str, flags: &str) -> ConsoleClient {
    let email = format!("{name}@example.com");
    let password = gateway.ctl(&format!("accounts create {email} {flags}")).await.unwrap();
    ConsoleClient::logged_in(&gateway.client, &email, &password).await
}

async fn sign_up(client: &Client, email: &str, team: &str) -> HttpResponse {
    let fields = [("email", email), ("team", team), ("new", PASSWORD), ("again", PASSWORD)];
    ConsoleClient::new(client).await.post("/console/signup", &fields).await
}

#[track_caller]
fn assert_page_contains(response: &HttpResponse, status: u16, words: &str) {
    assert!(response.status == status && response.text().contains(words), "{}: {}", response.status, response.text());
}
