//! `ctl plan`.

use anyhow::{Result, ensure};
use http::Method;
use serde_json::{Value, json};

use super::{
    bench::{figure, shape_words, slo_words},
    client::{Client, escaped, with_query},
};
use crate::{
    cli::Output,
    table::{self, Column, list, show},
};

const MIX: &[Column] = &[
    ("PROFILE", |line| show(&line["profile"])),
    ("POOL", |line| show(&line["pool"])),
    ("REPLICAS", |line| show(&line["replicas"])),
    ("GPUS", |line| show(&line["gpus"])),
    ("REQ/S", |line| figure(&line["requestsPerSecond"])),
    ("COST", |line| figure(&line["cost"])),
];

pub(super) async fn run(client: &Client, model: &str, target_rps: f64, output: Output) -> Result<()> {
    ensure!(target_rps > 0.0 && target_rps.is_finite(), "--target-rps must be above 0");
    let path = with_query(&format!("models/{}/plan", escaped(model)), &json!({"targetRps": target_rps.to_string()}));
    let plan = client.ask(Method::GET, &path).await?;
    output.print(&plan, describe)?;
    ensure!(plan["feasible"] == true, "no mix serves {target_rps} requests a second");
    Ok(())
}

fn describe(plan: &Value) -> String {
    let notes = String::from_iter(list(&plan["notes"]).iter().map(|note| format!("Note: {}\n", show(note))));
    if list(&plan["mix"]).is_empty() {
        return notes;
    }
    let verdict = if plan["feasible"] == true { "The cheapest mix" } else { "The most that fits on the free hardware" };
    let (rate, cost) = (figure(&plan["requestsPerSecond"]), figure(&plan["cost"]));
    let (shape, slo) = (shape_words(&plan["shape"]), slo_words(&plan["slo"]));
    format!(
        "{}\n{verdict} serves {rate} requests a second at a cost of {cost}.\nThat is for {shape}, within {slo}.\n{notes}",
        table::of(&plan["mix"], MIX)
    )
}
