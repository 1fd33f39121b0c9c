//! The admin API's routes for benchmarks and plans.

mod bench;

use std::sync::Arc;

use axum::Router;
use llmgw_controller_core::{
    api::{Empty, List, PlanQuery, ProfileQuery, endpoints},
    tenancy::AuditEvent,
    views::{BenchmarkView, PlanView},
};
use serde_json::json;

use crate::{
    api_router::{ApiCall, ApiRouter},
    error::ApiError,
    handler::change,
    hub::Hub,
};

pub(crate) fn router() -> Router<Arc<Hub>> {
    ApiRouter::default()
        .serve(endpoints::LIST_BENCHMARKS, list)
        .serve_raw(endpoints::RUN_BENCHMARK, bench::run)
        .serve(endpoints::FORGET_BENCHMARK, forget)
        .serve(endpoints::APPLY_BENCHMARK, apply)
        .serve(endpoints::PLAN_CAPACITY, plan)
        .finish()
}

async fn list(call: ApiCall) -> Result<List<BenchmarkView>, ApiError> {
    Ok(call.hub.read(|fleet, _| fleet.benchmark_views()).into())
}

async fn apply(ApiCall { hub, actor, name, input }: ApiCall<ProfileQuery>) -> Result<Empty, ApiError> {
    let event = AuditEvent::new("benchmark.apply", &name, json!({"profile": input.profile}));
    change(&hub, actor.name(), event, |fleet| fleet.apply_measurement(&name, input.profile.as_deref())).await
}

async fn forget(ApiCall { hub, actor, name, input }: ApiCall<ProfileQuery>) -> Result<Empty, ApiError> {
    let event = AuditEvent::new("benchmark.forget", &name, json!({"profile": input.profile}));
    change(&hub, actor.name(), event, |fleet| fleet.forget_measurement(&name, input.profile.as_deref())).await
}

async fn plan(ApiCall { hub, name, input, .. }: ApiCall<PlanQuery>) -> Result<PlanView, ApiError> {
    if !(1e-4..=1e9).contains(&input.target_rps) {
        return Err(ApiError::Invalid("the target must be from 0.0001 to 1000000000 requests a second"));
    }
    Ok(hub.read(|fleet, _| fleet.plan(&name, input.target_rps))?)
}
