//! `ctl plan`.

use anyhow::{Result, ensure};
use llmgw_controller_core::{
    api::{PlanQuery, endpoints},
    views::{PlanLine, PlanView},
};

use super::{
    bench::{describe_shape, describe_slo, figure},
    client::Client,
};
use crate::{
    cli::Output,
    table::{self, Column, show},
};

const MIX: &[Column<PlanLine>] = &[
    ("PROFILE", |line| show(&line.profile)),
    ("POOL", |line| show(&line.pool)),
    ("REPLICAS", |line| show(&line.replicas)),
    ("GPUS", |line| show(&line.gpus)),
    ("REQ/S", |line| figure(line.requests_per_second)),
    ("COST", |line| figure(line.cost)),
];

pub(super) async fn run(client: &Client, model: &str, target_rps: f64, output: Output) -> Result<()> {
    ensure!(target_rps > 0.0 && target_rps.is_finite(), "--target-rps must be above 0");
    let plan = client.call_on(endpoints::PLAN_CAPACITY, model, &PlanQuery { target_rps }).await?;
    output.print(&plan, describe)?;
    ensure!(plan.feasible, "no mix serves {target_rps} requests a second");
    Ok(())
}

fn describe(plan: &PlanView) -> String {
    let notes = String::from_iter(plan.notes.iter().map(|note| format!("Note: {}\n", show(note))));
    if plan.mix.is_empty() {
        return notes;
    }
    let verdict = if plan.feasible { "The cheapest mix" } else { "The most that fits on the free hardware" };
    let rate = figure(plan.requests_per_second);
    let cost = figure(plan.cost);
    let shape = show(&plan.shape.map(describe_shape));
    let slo = describe_slo(plan.slo);
    format!(
        "{}\n{verdict} serves {rate} requests a second at a cost of {cost}.\nThat is for {shape}, within {slo}.\n{notes}",
        table::of(&plan.mix, MIX)
    )
}
