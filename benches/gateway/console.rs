//! How long the console's pages take with a large fleet and a busy traffic history.

use llmgw_controller_core::traffic::history::{ALL, BUCKETS, OTHER, RESOLUTIONS, Sums};
use llmgw_testkit::{
    ConsoleClient, IdleAgents, Site, managed, until,
    virtual_cluster::{hardware, report_of},
};
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection, sqlite::SqliteConnectOptions};

use crate::{
    measure::{median, print_header},
    tenancy,
};

const NODES: usize = 1000;
const MODELS: usize = 200;
const REPLICAS: usize = 5;
const TEAMS: usize = 1000;
const LOADS: usize = 21;
/// How much history is written at each of [`RESOLUTIONS`], in milliseconds: an hour and a day.
const HISTORY_SPANS: [i64; 2] = [3_600_000, 86_400_000];
const PAGES: [(&str, &str); 11] = [
    ("the first page, `/`", "/"),
    ("Overview", "/console/overview"),
    ("Fleet", "/console/fleet"),
    ("Models", "/console/models"),
    ("one Model", "/console/model?name=m0"),
    ("the preview of a drain", "/console/drain?name=node-0&act=drain"),
    ("Traffic of an hour, for one team", "/console/traffic?minutes=60&team=org/team-0"),
    ("Traffic of an hour, by Model", "/console/traffic?minutes=60&by=model"),
    ("Traffic of an hour, by team", "/console/traffic?minutes=60&by=team"),
    ("Traffic of a day, by Model", "/console/traffic?minutes=1440&by=model"),
    ("Traffic of a day, by team", "/console/traffic?minutes=1440&by=team"),
];

pub(crate) async fn run() {
    let profile = json!({"engine": "sim", "gpuClass": "h100-80g", "tp": 4});
    let spec = json!({"replicas": REPLICAS, "profiles": [profile]});
    let models = String::from_iter((0..MODELS).map(|number| managed(&format!("m{number}"), spec.clone())));
    let site = Site::start(&models, "console: {enabled: true}", 1).await;
    site.ctl("teams create -p org/team-0").await;
    let password = site.ctl("accounts create operator@example.com --role operator").await;
    let operator = ConsoleClient::logged_in(&site.gateways[0].client, "operator@example.com", &password).await;

    let reports = (0..NODES).map(|number| {
        let name = format!("node-{number}");
        let fabric = format!("ib-{}", number % 4);
        report_of(&name, hardware(&name, "H100", 8, &[&fabric]))
    });
    let _agents = IdleAgents::connect(&site, reports).await;
    let all_replicas = format!(" of {}<", MODELS * REPLICAS);
    until("the replicas are placed", async || {
        operator.page("/console/fleet").await.replace(',', "").contains(&all_replicas)
    })
    .await;
    let row_bytes = write_history(&site).await;

    print_header(&format!("The console, with {NODES} nodes and {MODELS} Models"), &["Page", "Time, ms", "Size, KB"]);
    for (name, path) in PAGES {
        let mut millis = Vec::new();
        let mut kilobytes = 0;
        for _ in 0..LOADS {
            let response = operator.get(path).await;
            assert_eq!(response.status, 200, "{path}: {}", response.text());
            millis.push(response.elapsed.as_secs_f64() * 1e3);
            kilobytes = response.body.len() / 1000;
        }
        println!("| {name} | {:.1} | {kilobytes} |", median(millis));
    }

    let kept_steps: i64 = RESOLUTIONS.iter().map(|resolution| resolution.kept_for / resolution.step).sum();
    let gigabytes = kept_steps as f64 * series().len() as f64 * row_bytes / 1e9;
    println!("\nA row of the history takes {row_bytes:.0} bytes, and a whole history would take {gigabytes:.1} GB.");
}

/// The team and the Model of each row of a time step, when the teams have as many rows as the history keeps.
fn series() -> Vec<[String; 2]> {
    let mut series = vec![[ALL.into(), ALL.into()]];
    series.extend((0..MODELS).map(|model| [ALL.into(), format!("m{model}")]));
    for number in 0..TEAMS {
        let team = format!("org/team-{number}");
        series.push([team.clone(), format!("m{}", number % MODELS)]);
        series.push([team, OTHER.into()]);
    }
    series
}

/// Writes random counts straight to the store. Returns the bytes that a row takes there.
async fn write_history(site: &Site) -> f64 {
    let options = SqliteConnectOptions::new().filename(site.files.path("controller-state/store.db"));
    let mut store = SqliteConnection::connect_with(&options).await.unwrap();
    let bytes_before = store_bytes(&mut store).await;

    let counts = ", abs(random() % 1000)".repeat(Sums::COUNTERS.len() + 2 * BUCKETS);
    let insert_step = format!(
        "INSERT OR REPLACE INTO traffic SELECT $1, value ->> 0, $2, 'default', value ->> 1{counts} FROM json_each($3)"
    );
    let series = json!(series()).to_string();
    let now = tenancy::now();
    let mut rows = 0;
    for (resolution, span) in RESOLUTIONS.iter().zip(HISTORY_SPANS) {
        let step = resolution.step;
        for number in (now - span) / step..=now / step {
            let insert = sqlx::query(AssertSqlSafe(insert_step.clone())).bind(step).bind(number * step).bind(&series);
            rows += insert.execute(&mut store).await.unwrap().rows_affected();
        }
    }
    (store_bytes(&mut store).await - bytes_before) as f64 / rows as f64
}

async fn store_bytes(store: &mut SqliteConnection) -> i64 {
    let size = "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()";
    sqlx::query_scalar(size).fetch_one(store).await.unwrap()
}
