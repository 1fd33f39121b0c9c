//! The command line, and the files that the manual shows.

use std::{fs, net::TcpListener, process::Command};

use llmgw_testkit::{Deployment, model, tools};

use super::*;

/// Runs in a directory that holds `files`. Returns standard output on success, and standard error on failure.
pub(crate) fn llmgw(args: &str, files: &[(&str, &str)]) -> Result<String, String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(directory.path().join(name), text).unwrap();
    }
    let output = tools::llmgw_command().args(args.split(' ')).current_dir(&directory).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn check_accepts_the_examples_and_the_manuals_files() {
    let examples = fs::read_to_string(tools::repository().join("manifests/examples/models.yaml")).unwrap();
    assert_eq!(llmgw("check -f .", &[("m.yaml", &examples)]).unwrap(), "ok: 2 models, 3 endpoints\n");
    let fleet = fs::read_to_string(tools::repository().join("manifests/examples/simulated-fleet.yaml")).unwrap();
    assert_eq!(llmgw("check -f .", &[("m.yaml", &fleet)]).unwrap(), "ok: 3 models, 6 replicas, 2 pools\n");
    let entries = fs::read_dir(tools::repository().join("docs")).unwrap();
    let mut pages = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.push(tools::repository().join("README.md"));
    let mut checked = 0;
    for page in pages {
        // A block of resources may need the last block of settings above it on the page.
        let text = fs::read_to_string(&page).unwrap();
        let mut settings = "";
        for block in text.split("```yaml\n").skip(1) {
            let yaml = block.split("```").next().unwrap();
            let is_resource = yaml.contains("apiVersion");
            let flags = if is_resource { "-f x.yaml --config s.yaml" } else { "--config x.yaml" };
            llmgw(&format!("check {flags}"), &[("x.yaml", yaml), ("s.yaml", settings)])
                .unwrap_or_else(|error| panic!("{}: {error}", page.display()));
            if !is_resource {
                settings = yaml;
            }
            checked += 1;
        }
    }
    assert!(checked >= 3);
}

/// The names of the fields that have no description, at any depth of `schema`.
fn undescribed(schema: &Value) -> Vec<String> {
    let mut names = Vec::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        names.extend(undescribed(field));
        if field["description"].is_null() {
            names.push(name.clone());
        }
    }
    for key in ["items", "additionalProperties"] {
        if let Some(element) = schema.get(key) {
            names.extend(undescribed(element));
        }
    }
    names
}

#[test]
fn the_committed_crds_are_up_to_date_and_describe_every_field() {
    let printed = llmgw("crds", &[]).unwrap();
    for path in ["manifests/crds.yaml", "charts/llmgw/files/crds.yaml"] {
        assert!(
            fs::read_to_string(tools::repository().join(path)).unwrap() == printed,
            "{path} is out of date; run `make crds`"
        );
    }
    for definition in llmgw_config::yaml::documents("crds", printed.as_bytes()).unwrap() {
        let schema = definition.parse::<Value>().unwrap()["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
        assert_eq!(undescribed(&schema), ["apiVersion", "kind", "metadata"]);
    }
    let chart = fs::read_to_string(tools::repository().join("charts/llmgw/Chart.yaml")).unwrap();
    assert!(chart.contains(concat!("appVersion: ", env!("CARGO_PKG_VERSION"), "\n")));
}

#[test]
fn check_reports_the_errors_of_every_file() {
    let bad =
        "apiVersion: llmgw.dev/v1alpha1\nkind: Model\nmetadata: {name: a}\nspec:\n  endpoints:\n    - url: gpu-1\n";
    let errors = llmgw("check -f a.yaml b.yaml", &[("a.yaml", bad), ("b.yaml", "\n\nkind: [")]).unwrap_err();
    assert!(
        errors.starts_with("error: a.yaml:6: spec.endpoints[0].url: must look like http://HOST:PORT")
            && errors.contains("\nerror: b.yaml:"),
        "{errors}"
    );
    let errors = llmgw("check --config s.yaml", &[("s.yaml", "\u{feff}timeouts:\r\n  idle: 60\r\n")]).unwrap_err();
    assert!(errors.starts_with("error: s.yaml:2: timeouts.idle: `60` is not a duration"), "{errors}");
}

#[test]
fn up_says_why_it_cannot_start() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let resources = model("sim", &[], json!({}));
    for (flags, expected) in [
        ("--listen 0.0.0.0:0".to_owned(), "--allow-unauthenticated"),
        (format!("--listen {}", taken.local_addr().unwrap()), "cannot listen on --listen"),
        ("--listen 127.0.0.1:0".to_owned(), "cannot run Envoy as `./absent`"),
        ("--listen 127.0.0.1:0 -f gone.yaml".to_owned(), "gone.yaml: cannot be read"),
    ] {
        let errors = llmgw(
            &format!("up -f m.yaml --envoy ./absent --admin-listen 127.0.0.1:0 {flags}"),
            &[("m.yaml", &resources)],
        )
        .unwrap_err();
        assert!(errors.contains(expected), "{errors}");
    }
}

#[test]
fn the_envoy_config_is_valid_and_follows_extreme_settings() {
    let settings = "timeouts: {total: 7days, engineKeepAlive: 10s}\nadmission: {queueTtl: 2h}\n\
                    limits: {maxRequestBytes: 1GiB, maxHeaderBytes: 1MiB, maxConcurrentRequests: 1000000}";
    let deployment = Deployment::new("", settings);
    let config = deployment.envoy_config("picker");
    let seconds = |value: &Value| value.as_str().unwrap().trim_end_matches('s').parse::<f64>().unwrap();
    let http = &config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"];
    let route = &http["route_config"]["virtual_hosts"][0]["routes"][0];
    assert!(seconds(&http["stream_idle_timeout"]) > 7.0 * 86_400.0 + 7200.0);
    assert_eq!(seconds(&route["route"]["timeout"]), 0.0);
    assert!(route["request_body_buffer_limit"].as_u64() > Some(1 << 30));
    for cluster in config["static_resources"]["clusters"].as_array().unwrap() {
        assert!(cluster["circuit_breakers"]["thresholds"][0]["max_requests"].as_u64() > Some(1_000_000));
    }

    fs::write(deployment.path("envoy.yaml"), config.to_string()).unwrap();
    let validation = Command::new(tools::envoy())
        .args(["--mode", "validate", "-c"])
        .arg(deployment.path("envoy.yaml"))
        .output()
        .unwrap();
    assert!(validation.status.success(), "{}", String::from_utf8_lossy(&validation.stderr));
}

#[test]
fn shell_completions_list_the_commands() {
    assert!(llmgw("completions bash", &[]).unwrap().contains("envoy-config"));
}

#[test]
fn engine_check_accepts_llmgws_flags_and_reports_an_unknown_profile_flag() {
    assert!(llmgw("ctl engine-check sim", &[]).unwrap().contains("sim-engine: its help has all"));
    let model = llmgw_testkit::managed(
        "m",
        json!({"profiles": [{"engine": "sim", "args": ["--step-time", "1ms", "--typo=1"]}]}),
    );
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("m.yaml"), model).unwrap();
    let output =
        tools::llmgw_command().args(["ctl", "engine-check", "-f", "m.yaml"]).current_dir(&directory).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).ends_with("its help lacks --typo\n") && !output.status.success());
    assert!(
        llmgw(
            "ctl engine-check sglang --config s.yaml",
            &[("s.yaml", "agent: {engines: {sglang: {command: [./absent]}}}")]
        )
        .is_err()
    );
}

#[test]
fn the_flags_that_llmgw_builds_are_in_the_engines_recorded_help() {
    let Some(recorded) = tools::data("engines") else { return };
    let check = |engine: &str, version: &str| {
        let help = fs::read_to_string(recorded.join(version).join("flags.txt")).unwrap();
        llmgw(&format!("ctl engine-check {engine} --help-file help.txt"), &[("help.txt", &help)])
    };
    for (engine, version, flags) in
        [("vllm", "vllm-0.32.0", 15), ("vllm", "vllm-0.35.0-help-only", 15), ("llamacpp", "llama.cpp-b9222", 9)]
    {
        assert!(check(engine, version).unwrap().ends_with(&format!("its help has all {flags} flags\n")), "{version}");
    }
    assert!(check("vllm", "llama.cpp-b9222").is_err());
}
