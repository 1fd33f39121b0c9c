//! Dynamo's mocker, a simulated engine that this project did not write, behind the routes that vLLM has.
//!
//! Dynamo's frontend serves neither the engine's metrics nor `/render`, so a small adapter stands before it.
//! The adapter also turns words into token ids, since a real tokenizer would use more CPU than everything else.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    net::SocketAddr,
    path::Path,
    process::Command,
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    response::{IntoResponse, Response},
    routing::{get, post},
    serve::ListenerExt,
};
use http::{Method, StatusCode, Uri};
use llmgw_sim::engine::EngineConfig;
use llmgw_testkit::{Client, Process, tools, until};
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinSet};

use crate::live;

const VOCABULARY: u64 = 4096;
const IN_NAMESPACE: &str = "LLMGW_BENCH_IN_NAMESPACE";

/// Runs the benchmark again in a network namespace, because the mocker's ZeroMQ sockets listen on every interface.
///
/// Returns true in the process that is inside it.
pub(crate) fn enter_namespace(benchmark: &str) -> bool {
    if std::env::var_os(IN_NAMESPACE).is_some() {
        return true;
    }
    if tools::are_installed(&["peers", "dynamo"]) {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
        command.arg(std::env::current_exe().unwrap()).arg(benchmark).env(IN_NAMESPACE, "1");
        assert!(command.status().unwrap().success(), "`{benchmark}` failed in its network namespace");
    }
    false
}

/// The mocker's cache here, and straight lines through its own timings, with which a peer is calibrated.
pub(crate) fn engine() -> EngineConfig {
    EngineConfig {
        step_time: Duration::from_micros(5740),
        prefill_token_time: Duration::from_micros(20),
        sequence_time: Duration::ZERO,
        context_token_time: Duration::from_nanos(43),
        attention_time: Duration::ZERO,
        ..live::default_engine()
    }
}

/// Workers behind one frontend. They stop when this is dropped.
pub(crate) struct Mocker {
    pub(crate) address: SocketAddr,
    /// Where the first worker publishes its KV events.
    pub(crate) kv_events: String,
    _adapter: JoinSet<()>,
    _processes: Vec<Process>,
    _folder: TempDir,
}

impl Mocker {
    /// `router_mode` is how Dynamo's frontend chooses among the workers.
    pub(crate) async fn start(workers: usize, router_mode: &str, speed: u32) -> Self {
        let folder = TempDir::new().unwrap();
        let model = folder.path().join("model");
        write_model(&model);
        let EngineConfig { block_size, kv_tokens, .. } = engine();
        let frontend = next_address();
        let metrics = next_address();
        let event_ports = Vec::from_iter((0..workers).map(|_| next_address().port().to_string()));
        let worker_flags = format!(
            "--model-name sim --num-workers {workers} --block-size {block_size} --num-gpu-blocks-override {} \
             --kv-bytes-per-token 65536 --speedup-ratio {speed} --zmq-kv-events-ports {}",
            kv_tokens / block_size,
            event_ports.join(","),
        );
        let mut worker = dynamo("mocker", &worker_flags, folder.path());
        worker.arg("--model-path").arg(&model);
        if workers == 1 {
            worker.env("DYN_SYSTEM_PORT", metrics.port().to_string());
        }
        let frontend_flags =
            format!("--http-host 127.0.0.1 --http-port {} --router-mode {router_mode}", frontend.port());
        let processes =
            vec![Process::spawn(&mut worker), Process::spawn(&mut dynamo("frontend", &frontend_flags, folder.path()))];
        let client = Client::new(frontend);
        let has_every_worker = async || {
            client.get("/health").await.is_ok_and(|page| page.text().matches(r#""generate""#).count() == workers)
                && client.get("/v1/models").await.is_ok_and(|page| page.text().contains(r#""sim""#))
        };
        until("Dynamo's frontend knows its workers", has_every_worker).await;

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap());
        let routes =
            Adapter { frontend, metrics, http: reqwest::Client::builder().no_proxy().build().unwrap() }.routes();
        let mut adapter = JoinSet::new();
        adapter.spawn(async { axum::serve(listener, routes).await.unwrap() });
        let kv_events = format!("tcp://127.0.0.1:{}", event_ports[0]);
        Self { address, kv_events, _adapter: adapter, _processes: processes, _folder: folder }
    }
}

/// Dynamo takes no port above 32,767. In the namespace, those below are all free.
fn next_address() -> SocketAddr {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
    SocketAddr::from(([127, 0, 0, 1], NEXT_PORT.fetch_add(1, Ordering::Relaxed)))
}

fn dynamo(module: &str, flags: &str, folder: &Path) -> Command {
    let mut command = Command::new(tools::path("dynamo/bin/python"));
    command.args(["-m", &format!("dynamo.{module}")]).args(flags.split_whitespace());
    command.envs([("DYN_DISCOVERY_BACKEND", "file"), ("HF_HUB_OFFLINE", "1"), ("DYN_LOG", "warn")]);
    // As vLLM does. smg adds fields of its own.
    command.env("DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS", "1");
    for plane in ["TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM"] {
        command.env(format!("DYN_{plane}_HOST"), "127.0.0.1");
    }
    command.env("DYN_FILE_KV", folder.join("registry"));
    command
}

/// The files that Dynamo needs in order to turn the mocker's tokens into text.
fn write_model(folder: &Path) {
    let words = Map::from_iter((0..VOCABULARY).map(|id| (format!("w{id}"), Value::from(id))));
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "unk_token": "w0", "vocab": words},
    });
    let template = json!({"chat_template": "{{ messages[0].content }}", "eos_token": "w1"});
    let config = json!({
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": 300_000,
        "vocab_size": VOCABULARY,
        "eos_token_id": 1,
    });
    fs::create_dir(folder).unwrap();
    for (name, content) in [("tokenizer.json", tokenizer), ("tokenizer_config.json", template), ("config.json", config)]
    {
        fs::write(folder.join(name), content.to_string()).unwrap();
    }
}

#[derive(Clone)]
struct Adapter {
    frontend: SocketAddr,
    metrics: SocketAddr,
    http: reqwest::Client,
}

impl Adapter {
    fn routes(self) -> Router {
        Router::new()
            .route("/v1/chat/completions", post(chat))
            .route("/v1/chat/completions/render", post(render))
            .route("/metrics", get(metrics))
            .fallback(async |State(adapter): State<Self>, method: Method, uri: Uri, body: Bytes| {
                adapter.forward(method, uri.path(), body).await
            })
            .layer(DefaultBodyLimit::disable())
            .with_state(self)
    }

    async fn forward(&self, method: Method, path: &str, body: Bytes) -> Response {
        let request = self.http.request(method, format!("http://{}{path}", self.frontend));
        match request.header("content-type", "application/json").body(body).send().await {
            Ok(response) => http::Response::from(response).map(Body::new),
            Err(_) => StatusCode::BAD_GATEWAY.into_response(),
        }
    }
}

/// One token for each word of the first message.
fn token_ids(request: &Value) -> Vec<u64> {
    let id_of = |word: &str| {
        let mut hasher = DefaultHasher::new();
        word.hash(&mut hasher);
        hasher.finish() % VOCABULARY
    };
    request["messages"][0]["content"].as_str().unwrap_or_default().split_ascii_whitespace().map(id_of).collect()
}

async fn chat(State(adapter): State<Adapter>, Json(mut request): Json<Value>) -> Response {
    request["nvext"] = json!({"token_data": token_ids(&request)});
    request["messages"] = json!([{"role": "user", "content": "w2"}]);
    adapter.forward(Method::POST, "/v1/chat/completions", request.to_string().into()).await
}

async fn render(Json(request): Json<Value>) -> Json<Value> {
    Json(json!({"token_ids": token_ids(&request), "model": request["model"], "sampling_params": {}}))
}

/// The worker's own page, with the size of its cache added as vLLM states it.
async fn metrics(State(adapter): State<Adapter>) -> Result<String, StatusCode> {
    let response = adapter.http.get(format!("http://{}/metrics", adapter.metrics)).send().await;
    let page = response.or(Err(StatusCode::BAD_GATEWAY))?.text().await.or(Err(StatusCode::BAD_GATEWAY))?;
    let EngineConfig { block_size, kv_tokens, .. } = engine();
    let labels = format!(r#"block_size="{block_size}",engine="0",num_gpu_blocks="{}""#, kv_tokens / block_size);
    Ok(format!("{page}\n# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{labels}}} 1\n"))
}
