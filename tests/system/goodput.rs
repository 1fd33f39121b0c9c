//! Coding agents whose contexts outgrow the KV cache, and other work that fills an engine before its slots are full.

use std::{fs, sync::Arc, time::Duration};

use llmgw_load::agents::Trace;
use llmgw_sim::engine::{EngineConfig, Preset};
use llmgw_testkit::{
    Gateway, Sim, flood, metric, model, tools, until,
    virtual_agents::{Group, MAX_CONTEXT, VirtualReplay},
    virtual_fleet::{Router, VirtualFleet},
    workload::{Call, preset},
};

use super::*;

/// The load of peak goodput on four replicas of the 32B preset.
const PEAK_AGENTS: u32 = 14;

fn replay_of(trace: Trace) -> VirtualReplay {
    let warm_up = Duration::from_secs(900);
    let duration = Duration::from_secs(3600);
    VirtualReplay {
        trace: Arc::new(trace),
        engine: Preset::Qwen32bH100.into(),
        replicas: 4,
        warm_up,
        duration,
        seed: 0,
    }
}

fn recorded_replay() -> Option<VirtualReplay> {
    let text = fs::read_to_string(tools::data("traces")?.join("claude_code_sessions.jsonl")).unwrap();
    Some(replay_of(Trace::read(&text, MAX_CONTEXT).unwrap()))
}

#[test]
fn goodput_holds_at_150_percent_of_peak_load_with_one_or_two_pickers() {
    let Some(replay) = recorded_replay() else { return };
    let peak = replay.run(Router::learning(1), PEAK_AGENTS);
    let beyond = replay.run(Router::learning(1), PEAK_AGENTS * 3 / 2);
    assert!(beyond.goodput >= 0.75 * peak.goodput && beyond.throughput >= peak.throughput, "{beyond:?} {peak:?}");
    assert!(beyond.longest_ttft_seconds <= 300.0, "{beyond:?}");
    let shared = replay.run(Router::sharing(2, ""), PEAK_AGENTS * 3 / 2);
    assert!(shared.goodput >= 0.75 * peak.goodput, "{shared:?} {peak:?}");
}

#[test]
fn a_higher_band_and_a_small_tenant_are_served_beside_a_crowd_of_agents() {
    let replay = replay_of(Trace::generate(MAX_CONTEXT));
    let few = Group { agents: 4, tenant: "few", ..Group::default() };
    let crowd = Group { agents: 32, tenant: "crowd", ..Group::default() };
    for (crowd, advantage) in [(Group { band: "silver", ..crowd }, 2.5), (crowd, 1.5)] {
        let [few, crowd] = replay.run_groups(Router::learning(1), &[few, crowd])[..] else { panic!() };
        assert!(crowd.goodput > 0.0 && few.goodput / 4.0 >= advantage * crowd.goodput / 32.0, "{few:?} {crowd:?}");
        assert!(few.longest_ttft_seconds < crowd.longest_ttft_seconds / 1.5, "{few:?} {crowd:?}");
    }
}

#[test]
fn offloading_the_kv_cache_to_cpu_memory_raises_goodput() {
    let replay = VirtualReplay { duration: Duration::from_secs(1800), ..replay_of(Trace::generate(MAX_CONTEXT)) };
    let offloading =
        VirtualReplay { engine: EngineConfig { offload_tokens: 900_000, ..replay.engine.clone() }, ..replay.clone() };
    let [without, with] = [replay, offloading].map(|replay| replay.run(Router::learning(1), 24));
    assert!(with.goodput >= 1.3 * without.goodput && with.cached_share >= 0.9, "{with:?} {without:?}");
}

#[test]
fn two_hundred_long_prompts_of_one_tenant_do_not_hold_up_another() {
    for shape in [Preset::Llama8bH200, Preset::Qwen32bH100] {
        let wait = flood::longest_wait_beside_long_prompts(&preset(shape), 8000);
        assert!(wait <= 3.0, "{shape:?}: {wait}");
    }
}

#[test]
fn streams_that_outgrow_the_kv_cache_all_finish_before_and_after_their_length_is_learned() {
    let engine = EngineConfig { kv_tokens: 157_000, ..Preset::Qwen32bH100.into() };
    let mut fleet = VirtualFleet::new(Router::learning(1), 1, &engine);
    for round in [0, 1000] {
        for _ in 0..150 {
            fleet.send(
                Duration::from_secs(round),
                Call { prompt_tokens: 200, output_tokens: 3000, ..Call::default() },
                None,
            );
        }
    }
    assert_eq!(fleet.run(|_| None).iter().filter(|served| served.engine.is_some()).count(), 300);
}

const INSTANT: &str = "--step-time 0s --prefill-token-time 0s --context-token-time 0s";

async fn cached_tokens(gateway: &Gateway, call: &Call) -> u64 {
    let response = gateway.client.post(CHAT, &[], call.body()).await.unwrap();
    response.events().last().unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[tokio::test]
async fn conversations_stay_with_their_data_parallel_rank() {
    let sim = Sim::start(&format!("{INSTANT} --data-parallel-size 4 --kv-tokens 64000")).await;
    for delivery in ["Direct", "Relay"] {
        let gateway = Gateway::up(&model("sim", &[sim.address], json!({"delivery": delivery})), "").await;
        gateway.admin.until_metric("llmgw_kv_capacity_tokens", &[], 256_000.0).await;
        for tokens in [3000, 4000] {
            for conversation in 0..12 {
                let cached =
                    cached_tokens(&gateway, &Call::unique(conversation + 100 * delivery.len() as u64, tokens, 1)).await;
                assert_eq!(cached > 2900, tokens == 4000, "{delivery}: conversation {conversation} had {cached}");
            }
        }
        let page = gateway.admin.0.get("/metrics").await.unwrap().text();
        assert_eq!(page.matches("llmgw_endpoint_inflight{").count(), 1, "the engine is still one replica");
    }
    let page = llmgw_testkit::Client::new(sim.address).get("/metrics").await.unwrap().text();
    let used = (0..4).filter(|rank| metric(&page, "vllm:prompt_tokens_total", &[&format!("engine=\"{rank}\"")]) > 0.0);
    assert!(used.count() > 1, "{page}");
}

#[tokio::test]
async fn top_names_a_waiting_request_and_explain_says_why_it_waits() {
    let sim = Sim::start("--hang").await;
    let spec = json!({"each": {"maxConcurrency": 1}});
    let gateway = Gateway::up(&model("sim", &[sim.address], spec), "admission: {targetWaitingPerReplica: 0}").await;
    let requests = [(); 2].map(|()| open(&gateway.client, CHAT, &[], chat(1, false)));
    let oldest = async || gateway.admin.api("activity").await.json()["models"]["sim"]["oldestRequestId"].take();
    until("one is queued", async || oldest().await.is_string()).await;
    let id = oldest().await.as_str().unwrap().to_owned();
    assert!(gateway.ctl("top").await.unwrap().contains(&id));
    let explanation = gateway.ctl(&format!("explain {id}")).await.unwrap();
    assert!(explanation.contains("still waiting") && explanation.contains("no replica has slots"), "{explanation}");

    sim.set_faults(json!({})).await;
    for request in requests {
        assert_eq!(finish(request).await.status, 200);
    }
    until("none is queued", async || oldest().await.is_null()).await;
}

#[tokio::test]
async fn ctl_bench_replays_a_file_of_conversations_through_the_gateway() {
    let sim = Sim::start(INSTANT).await;
    let gateway = Gateway::over(&[sim.address], "").await;
    let turn = |blocks: u32| json!({"in": blocks * 64, "out": 2, "runs": [[1, blocks]], "think_time": 0.05});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("\u{feff}{}\r\n", json!({"requests": Vec::from_iter((50..60).map(turn))}))).unwrap();
    let bench = async |model: &str| {
        let address = gateway.address;
        let path = file.path().display();
        let run = format!("--agents 2 --gateway http://{address}/v1 --trace {path} --warm-up 0s --duration 2s");
        gateway.ctl(&format!("bench {model} {run} -o json")).await
    };
    let score = serde_json::from_str::<Value>(&bench("sim").await.unwrap()).unwrap()["items"][0]["score"].take();
    assert!(score["goodput"].as_f64() > Some(0.0) && score["cachedShare"].as_f64() > Some(0.0), "{score}");
    assert!(gateway.admin.metric("llmgw_goodput_requests_total", &[]).await > 0.0);
    assert!(bench("absent").await.unwrap_err().contains("answers 404"));
}
