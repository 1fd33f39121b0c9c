//! Runs a benchmark. The controller generates the load, since `llmgw ctl` may be unable to reach the engine.
//!
//! The response is a stream of JSON lines, of which the last has `result` or `error`. The run ends if the client
//! disconnects.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{Path, State, rejection::JsonRejection},
    response::{IntoResponse, Response},
};
use llmgw_controller_core::{
    BenchEngine, BenchTarget, Readiness,
    api::{BenchmarkProgress, BenchmarkRequest, BenchmarkUpdate},
    capacity::{Measurement, Ramp, Sample, Shape, Step},
    tenancy::AuditEvent,
    views::BenchmarkView,
};
use llmgw_load::closed_loop::{Load, Round, Timing};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use crate::{actor::Acting, error::ApiError, handler::Shared, hub::Hub};

const DEFAULT_SHAPE: Shape = Shape { prompt_tokens: 512, output_tokens: 128 };
const PREFIX_SWEEP: [u32; 3] = [0, 50, 90];
const POLL: Duration = Duration::from_millis(250);

/// A running benchmark. Dropping it frees the Model for the next one, and stops a replica that was started for it.
struct Run {
    hub: Arc<Hub>,
    model: String,
    target: BenchTarget,
    request: BenchmarkRequest,
    progress: watch::Sender<BenchmarkProgress>,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.hub.change(|fleet, _| fleet.end_bench(&self.model));
    }
}

pub(super) async fn run(
    State(hub): Shared,
    actor: Acting,
    Path(model): Path<String>,
    request: Result<Json<BenchmarkRequest>, JsonRejection>,
) -> Result<Response, ApiError> {
    let Json(request) = request?;
    check(&request).map_err(ApiError::Invalid)?;
    let target = hub
        .change(|fleet, now| fleet.begin_bench(&model, request.profile.as_deref(), request.replica.as_deref(), now))?;
    hub.tenants
        .fleet_audit
        .add(actor.name(), AuditEvent::new("benchmark.run", &model, json!({"replica": target.replica})));
    let run = Run {
        hub,
        model,
        target,
        request,
        progress: watch::Sender::new(BenchmarkProgress::Starting { starting: None }),
    };
    let lines = async_stream::stream! {
        let mut measured = std::pin::pin!(run.measure());
        loop {
            let update = tokio::select! {
                ended = &mut measured => match ended {
                    Ok(view) => BenchmarkUpdate::Finished { result: Box::new(view) },
                    Err(error) => BenchmarkUpdate::Failed { error: error.to_string() },
                },
                () = sleep(POLL) => run.progress_update(),
            };
            let is_last = !matches!(update, BenchmarkUpdate::Running { .. });
            yield Ok::<_, Infallible>(format!("{}\n", json!(update)));
            if is_last {
                break;
            }
        }
    };
    Ok(([("content-type", "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

fn check(request: &BenchmarkRequest) -> Result<(), &'static str> {
    if request.prompt_tokens.is_some_and(|count| !(16..=1_000_000).contains(&count)) {
        Err("a prompt must have from 16 to 1000000 tokens")
    } else if request.output_tokens.is_some_and(|count| !(2..=32_768).contains(&count)) {
        Err("an answer must have from 2 to 32768 tokens")
    } else if !(1..=4096).contains(&request.max_concurrency) {
        Err("the concurrency must be from 1 to 4096")
    } else if !(100..=3_600_000).contains(&request.step_ms) {
        Err("a step must last from 100ms to 1h")
    } else {
        Ok(())
    }
}

impl Run {
    fn progress_update(&self) -> BenchmarkUpdate {
        BenchmarkUpdate::Running { replica: self.target.replica.clone(), progress: self.progress.borrow().clone() }
    }

    async fn measure(&self) -> Result<BenchmarkView, ApiError> {
        let request = &self.request;
        let usual = self.target.shape.unwrap_or(DEFAULT_SHAPE);
        let shape = Shape {
            prompt_tokens: request.prompt_tokens.unwrap_or(usual.prompt_tokens),
            output_tokens: request.output_tokens.unwrap_or(usual.output_tokens),
        };
        let (engine, ..) = self.until_ready().await?;
        let mut ramps = Vec::new();
        for &prefix_percent in &PREFIX_SWEEP[..if request.sweep_prefix { PREFIX_SWEEP.len() } else { 1 }] {
            let Shape { prompt_tokens, output_tokens } = shape;
            let model = self.target.served_name.clone();
            let seed = self.hub.read(|_, now| now.as_nanos() as u64);
            ramps.push(self.ramp(Load { engine, model, prompt_tokens, output_tokens, prefix_percent, seed }).await?);
        }
        let (_, engine_version, had_traffic) = self.until_ready().await?;
        let measured_at = self.hub.read(|_, now| now.as_secs());
        let mut measurement =
            Measurement { revision: String::new(), engine_version, measured_at, shape, had_traffic, ramps };
        let BenchEngine::Fleet { profile, revision } = &self.target.runner else {
            return Ok(BenchmarkView::new(
                self.target.replica.clone(),
                &self.model,
                self.target.slo.unwrap_or_default(),
                measurement,
            ));
        };
        measurement.revision.clone_from(revision);
        self.hub.change(|fleet, _| fleet.record_measurement(&self.model, profile, measurement))?;
        self.hub.save().await?;
        let mut views = self.hub.read(|fleet, _| fleet.benchmark_views()).into_iter();
        let recorded = views.find(|view| view.model == self.model && view.profile.as_ref() == Some(profile));
        recorded.ok_or_else(|| ApiError::Bench("the profile was removed meanwhile".into()))
    }

    /// Returns the replica's address, its engine's version, and whether clients have used it.
    async fn until_ready(&self) -> Result<(SocketAddr, Option<String>, bool), ApiError> {
        if let BenchEngine::External(endpoint) = &self.target.runner {
            let url = &endpoint.url;
            if url.has_tls || !url.prefix.is_empty() || endpoint.credential.is_some() || endpoint.model.is_some() {
                let why = "an endpoint with TLS, a path prefix, a credential or a `model` cannot be measured";
                return Err(ApiError::Bench(why.into()));
            }
            let found =
                tokio::net::lookup_host((&*endpoint.url.host, endpoint.url.port)).await.ok().and_then(|all| all.min());
            return Ok((
                found.ok_or_else(|| ApiError::Bench(format!("{} does not resolve", endpoint.url.host)))?,
                None,
                false,
            ));
        }
        loop {
            match self.hub.read(|fleet, _| fleet.bench_readiness(&self.model))? {
                Readiness::Ready { address, engine_version, had_traffic } => {
                    return Ok((address, engine_version, had_traffic));
                }
                Readiness::Starting(doing) => {
                    self.progress.send_replace(BenchmarkProgress::Starting { starting: Some(doing) });
                }
            }
            sleep(POLL).await;
        }
    }

    async fn ramp(&self, load: Load) -> Result<Ramp, ApiError> {
        let slo = self.target.slo.unwrap_or_default();
        let prefix_percent = load.prefix_percent;
        // The prompts of all in-flight requests are in memory at once, so their total number of tokens is capped.
        let most = self.request.max_concurrency.min(((16 << 20) / load.prompt_tokens).max(1));
        let mut ramp = Ramp { prefix_percent, steps: Vec::new() };
        while let Some(concurrency) = ramp.next_concurrency(&slo, most) {
            let done = ramp.steps.len();
            let left = ramp.steps_left(&slo, most);
            self.progress.send_replace(BenchmarkProgress::Measuring { prefix_percent, concurrency, done, left });
            let mut round = self.round(&load, concurrency).await?;
            if round.failure.is_some() {
                // Retry once, since the failure may be transient. The pause gives a dead replica time to be reported.
                sleep(POLL * 4).await;
                round = self.round(&load, concurrency).await?;
            }
            if let Some(why) = round.failure.as_ref().filter(|_| ramp.steps.is_empty()) {
                return Err(ApiError::Bench(format!("{} fails a single request: {why}", self.target.replica)));
            }
            let sample = |&Timing { ttft, total, output_tokens, cached_share }| Sample {
                ttft,
                total,
                output_tokens,
                cached_share,
            };
            ramp.add(Step::of(concurrency, &Vec::from_iter(round.timings.iter().map(sample)), round.failure));
        }
        Ok(ramp)
    }

    /// Runs one round of load at a fixed concurrency. Fails as soon as a managed replica can no longer be used.
    async fn round(&self, load: &Load, concurrency: u32) -> Result<Round, ApiError> {
        let watch = async {
            loop {
                self.until_ready().await?;
                sleep(POLL).await;
            }
        };
        tokio::select! {
            biased;
            ended = watch, if matches!(self.target.runner, BenchEngine::Fleet { .. }) => ended,
            round = load.run(concurrency, Duration::from_millis(self.request.step_ms)) => Ok(round),
        }
    }
}
