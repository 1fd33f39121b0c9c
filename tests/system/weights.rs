//! Weights from `hf://` and `s3://`, against a server that misbehaves.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use llmgw_fleet::remote::Remote;
use llmgw_testkit::{Cluster, Fault, Origin, managed, until, virtual_cluster::VirtualCluster};

use super::*;
use crate::placement::{h100, on_h100, places};

const WEIGHTS: &str = "model.safetensors";
const SIZE: usize = 950_000;
const SOURCES: [&str; 2] = ["hf://org/repo", "s3://bucket"];

/// A mock weights server, and a cluster of one node that downloads from it.
struct Fixture {
    origin: Origin,
    cluster: Cluster,
    generation: u64,
}

fn weights() -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..SIZE).map(|_| rng.u8(..)).collect()
}

fn model_from(name: &str, source: &str, mut spec: Value) -> String {
    spec["source"] = source.into();
    spec["profiles"] = json!([{"engine": "sim"}]);
    managed(name, spec)
}

impl Fixture {
    /// `cache` adds to the setting `agent.weights`.
    async fn start(mut cache: Value) -> Self {
        let files =
            [(WEIGHTS, weights()), ("config.json", b"{}".into()), ("sub/empty", vec![]), ("model.onnx", vec![1])];
        let origin = Origin::start("127.0.0.1", files).await;
        cache["hubEndpoint"] = origin.url().into();
        cache["s3Endpoint"] = origin.url().into();
        cache["secretsDirectory"] = "secrets".into();
        cache["keepFree"] = cache.get("keepFree").cloned().unwrap_or("0B".into());
        Self { cluster: Cluster::start("", &[("a", json!({"weights": cache}))]).await, origin, generation: 0 }
    }

    fn set_faults(&self, faults: &[Fault]) {
        let mut contents = self.origin.contents.lock();
        contents.faults = faults.into();
        contents.reads = Vec::new();
    }

    fn serve(&mut self, source: &str, spec: Value) {
        self.generation += 1;
        self.cluster.apply(&model_from("sim", source, spec));
    }

    async fn until_model_message(&self, words: &str) {
        let has_message = |model: &Value| model["message"].as_str().is_some_and(|message| message.contains(words));
        until(&format!("a Model says `{words}`"), async || self.cluster.get("models").await.iter().any(has_message))
            .await;
    }

    /// Returns the cache entries that an engine could start from, and checks that each is complete.
    fn entries(&self) -> Vec<PathBuf> {
        let all =
            fs::read_dir(self.cluster.files.path("a/weights")).into_iter().flatten().map(|entry| entry.unwrap().path());
        let entries = Vec::from_iter(all.filter(|path| !path.file_name().unwrap().to_str().unwrap().starts_with('.')));
        for entry in &entries {
            assert!(fs::read(entry.join(WEIGHTS)).unwrap() == weights(), "{} is spoiled", entry.display());
            assert_eq!(
                ["config.json", "sub/empty", "model.onnx"].map(|name| entry.join(name).exists()),
                [true, true, false]
            );
        }
        entries
    }

    async fn until_served(&self) {
        self.cluster.ctl("retry sim").await.unwrap();
        self.cluster.settled("sim", self.generation).await;
        assert_eq!(self.cluster.client.post(CHAT, &[], chat(1, false).to_string()).await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn one_download_serves_all_waiting_replicas_and_resumes_after_an_agent_restart() {
    let mut fixture = Fixture::start(json!({"stallTimeout": "300ms"})).await;
    fixture.set_faults(&[Fault::StallAt(SIZE / 2)]);
    fixture.cluster.apply(
        &(model_from("sim", SOURCES[0], json!({"replicas": 2})) + &model_from("twin", "hf://org/repo@v1", json!({}))),
    );
    fixture.until_model_message("on a: downloading the weights: 50% of 927.7KiB").await;
    assert_eq!(
        fixture.cluster.get("models").await[0]["downloads"],
        json!([{"node": "a", "doneBytes": SIZE / 2 + 2, "totalBytes": SIZE + 2}])
    );
    assert_eq!(fixture.entries().len(), 0);
    fixture.cluster.start_agent("a").await;
    fixture.origin.contents.lock().faults.clear();
    fixture.cluster.settled("sim", 1).await;
    fixture.cluster.settled("twin", 1).await;
    let reads_from_start = |name| fixture.origin.reads_of(name).iter().filter(|offset| **offset == 0).count();
    assert_eq!((fixture.entries().len(), reads_from_start(WEIGHTS), reads_from_start("config.json")), (1, 1, 1));

    // The branch has moved, and the hub denies access: a further replica needs neither.
    fixture.origin.contents.lock().token = Some("another".into());
    fixture.cluster.apply(&model_from("sim", SOURCES[0], json!({"replicas": 3})));
    fixture.cluster.settled("sim", 2).await;
    assert_eq!(fixture.cluster.get("models").await[0]["revisions"], json!({SOURCES[0]: "a".repeat(40)}));
}

#[tokio::test]
async fn an_interrupted_download_resumes_at_its_offset() {
    for source in SOURCES {
        let mut fixture = Fixture::start(json!({"retryFor": "1s"})).await;
        fixture.set_faults(&[Fault::CutAt(100_000)]);
        fixture.serve(source, json!({}));
        fixture.until_model_message(&format!("cannot download {source}: {WEIGHTS}: the connection failed")).await;
        assert_eq!(fixture.entries().len(), 0);
        let ignoring = (source == SOURCES[1]).then_some(Fault::IgnoresRanges);
        fixture.set_faults(&Vec::from_iter(ignoring.into_iter().chain([Fault::CutAfter(120_000)])));
        fixture.until_served().await;
        let offsets = fixture.origin.reads_of(WEIGHTS);
        assert!(
            fixture.entries().len() == 1 && offsets.is_sorted() && offsets[0] > 0 && offsets.len() > 6,
            "{offsets:?}"
        );
    }
}

#[tokio::test]
async fn a_wrong_checksum_or_a_path_traversal_leaves_no_cache_entry() {
    for source in SOURCES {
        let mut fixture = Fixture::start(json!({})).await;
        fixture.origin.contents.lock().files.insert("../../../escaped".into(), "x".into());
        fixture.serve(source, json!({}));
        fixture.until_model_message(r#"it lists a file named "../../../escaped", which would land outside"#).await;
        assert!(!fixture.cluster.files.path("a/escaped").exists() && fixture.origin.contents.lock().reads.is_empty());

        fixture.set_faults(&[Fault::FlippedByte]);
        fixture.origin.contents.lock().files.remove("../../../escaped");
        fixture.until_model_message(&format!("{WEIGHTS}: its checksum is")).await;
        assert_eq!(fixture.entries().len(), 0);
        fixture.set_faults(&[]);
        fixture.until_served().await;
        assert_eq!(fixture.entries().len(), 1);
    }
}

#[tokio::test]
async fn a_denied_token_is_reported_and_a_fixed_secret_needs_no_restart() {
    for (source, key) in SOURCES.into_iter().zip(["HF_TOKEN", "AWS_ACCESS_KEY_ID"]) {
        let mut fixture = Fixture::start(json!({})).await;
        fixture.origin.contents.lock().token = Some("right".into());
        fixture.serve(source, json!({"sourceSecret": "hub"}));
        fixture.until_model_message("the Secret `hub` cannot be read").await;
        let secret = fixture.cluster.files.path("secrets/hub");
        fs::create_dir_all(&secret).unwrap();
        fs::write(secret.join("AWS_SECRET_ACCESS_KEY"), "s").unwrap();
        fs::write(secret.join(key), "a-wrong-one\n").unwrap();
        fixture.until_model_message(&format!("access is denied (401 Unauthorized: Invalid credentials); check the name, and that {key} in the Secret `hub`")).await;
        assert!(fixture.entries().is_empty() && !fixture.cluster.agents["a"].log().contains("a-wrong-one"));
        fs::write(secret.join(key), "\u{feff}right\r\n").unwrap();
        fixture.until_served().await;
    }
}

#[tokio::test]
async fn a_full_disk_is_reported_before_or_during_the_download() {
    let mut fixture = Fixture::start(json!({"keepFree": "1000000TiB"})).await;
    fixture.serve(SOURCES[0], json!({}));
    fixture.until_model_message("the disk is full: it needs 927.7KiB more").await;
    assert!(fixture.entries().is_empty() && fixture.origin.contents.lock().reads.is_empty());

    let mut fixture = Fixture::start(json!({})).await;
    let entry = SOURCES[0].parse::<Remote>().unwrap().entry(&"a".repeat(40));
    let partial = fixture.cluster.files.path("a/weights/.partial").join(entry);
    fs::create_dir_all(&partial).unwrap();
    symlink("/dev/full", partial.join(WEIGHTS)).unwrap();
    fixture.serve(SOURCES[0], json!({}));
    fixture.until_model_message(&format!("{WEIGHTS}: the disk is full at")).await;
    assert_eq!(fixture.entries().len(), 0);
    fs::remove_file(partial.join(WEIGHTS)).unwrap();
    fixture.until_served().await;
    assert_eq!(fixture.entries().len(), 1);
}

#[tokio::test]
async fn the_quota_evicts_only_what_is_not_in_use() {
    let mut fixture = Fixture::start(json!({"quota": "2MB"})).await;
    let models = |names: &str| {
        String::from_iter(names.split(' ').map(|name| model_from(name, &format!("hf://org/{name}"), json!({}))))
    };
    fixture.cluster.apply(&models("one two"));
    fixture.cluster.settled("one", 1).await;
    fixture.cluster.settled("two", 1).await;
    // The restarted agent must know which weights its adopted engines use.
    fixture.cluster.start_agent("a").await;
    fixture.cluster.apply(&models("one two sim"));
    fixture.until_model_message("it needs 927.7KiB, weights in use take 1.8MiB, and agent.weights.quota is").await;
    fixture.cluster.apply(&models("two sim"));
    fixture.generation = 1;
    fixture.until_served().await;
    let mut kept = Vec::from_iter(
        fixture.entries().iter().map(|path| path.file_name().unwrap().to_str().unwrap()[..10].to_owned()),
    );
    kept.sort();
    assert_eq!(kept, ["hf-org-sim", "hf-org-two"]);
}

#[tokio::test]
async fn a_bucket_revision_depends_only_on_the_objects_that_are_downloaded() {
    let mut fixture = Fixture::start(json!({})).await;
    fixture.serve(SOURCES[1], json!({}));
    fixture.cluster.settled("sim", 1).await;
    // Without its cache entry, the node behaves like a new one.
    fixture.origin.contents.lock().files.insert("README.md".into(), "new".into());
    fs::remove_dir_all(&fixture.entries()[0]).unwrap();
    fixture.serve(SOURCES[1], json!({"replicas": 2}));
    fixture.until_served().await;
    fixture.origin.contents.lock().files.insert("config.json".into(), "new".into());
    fs::remove_dir_all(&fixture.entries()[0]).unwrap();
    fixture.serve(SOURCES[1], json!({"replicas": 3}));
    fixture.until_model_message("its objects have changed since the Model first read them").await;
    fixture.origin.contents.lock().files.insert("config.json".into(), "{}".into());
    fixture.until_served().await;
}

#[test]
fn all_shards_get_one_revision_and_go_where_it_is_cached() {
    let model = |replicas| on_h100("m", replicas, json!({"source": SOURCES[0], "tp": 2, "nodes": 2}));
    for seed in 0..10 {
        let mut cluster = VirtualCluster::new(["a", "b", "c", "d"].map(|name| h100(name, 1, &["ib"])), &model(2), seed);
        for (name, node) in &mut cluster.nodes {
            node.branch = name.repeat(40);
        }
        let entries = |cluster: &VirtualCluster| {
            std::collections::BTreeSet::from_iter(cluster.engines().map(|engine| engine.launch.entry.clone().unwrap()))
        };
        cluster.settle();
        let first = entries(&cluster);
        for node in cluster.nodes.values_mut() {
            node.branch = "e".repeat(40);
        }
        if seed % 2 == 0 {
            cluster.checkpoint = None;
        }
        cluster.start_controller();
        cluster.run(30);
        for engine in cluster.node("a").engines.values_mut() {
            engine.kill();
        }
        cluster.run(10);
        cluster.settle();
        assert_eq!((first.len(), entries(&cluster)), (1, first));

        cluster.apply(&model(0));
        cluster.settle();
        for name in ["a", "c"] {
            cluster.node(name).cached_weights.clear();
        }
        cluster.run(5);
        cluster.apply(&model(1));
        cluster.settle();
        assert_eq!(places(&cluster, "m"), ["b:0 d:0"]);
    }
}

#[tokio::test]
async fn a_repository_with_two_weight_formats_is_downloaded_in_the_one_that_each_engine_loads() {
    let mut fixture = Fixture::start(json!({})).await;
    let native_format = [("consolidated.safetensors".into(), weights().into()), ("params.json".into(), "{}".into())];
    fixture.origin.contents.lock().files.extend(native_format);
    let downloads = |fixture: &Fixture| {
        ["consolidated.safetensors", WEIGHTS, "config.json"].map(|name| fixture.origin.reads_of(name).len())
    };
    fixture.serve(SOURCES[0], json!({}));
    fixture.cluster.settled("sim", 1).await;
    assert_eq!(downloads(&fixture), [1, 0, 1]);
    // The simulator does not know this flag, and ends once the weights are there.
    let profile = json!({"engine": "sim", "args": ["--load-format=safetensors"]});
    let other = llmgw_testkit::managed("other", json!({"source": SOURCES[0], "profiles": [profile]}));
    fixture.cluster.apply(&(model_from("sim", SOURCES[0], json!({})) + &other));
    fixture.until_model_message("exited").await;
    assert_eq!((downloads(&fixture), fixture.entries().len()), ([1, 1, 1], 1));
}
