//! A program that follows a release's manual keeps working, unless the changelog has an upgrade step for it.

use std::{collections::BTreeMap, fs, path::Path};

use http::Method;
use llmgw_config::yaml;
use llmgw_testkit::{ADMIN_TOKEN, Admin, Client, HttpResponse, Site, tools};
use serde_json::{Value, json};

use super::RELEASES;
use crate::{commands::llmgw, monitoring::Roles};

/// The crates whose strings can reach a client.
const SERVING_CRATES: [&str; 6] = ["config", "controller", "envoy", "epp", "proto", "tenancy"];

fn read(path: &str) -> String {
    fs::read_to_string(tools::repository().join(path)).unwrap()
}

/// The names in backticks under the changelog's "Removed" headings.
fn removed_in(changelog: &str) -> Vec<String> {
    let sections = changelog.split("\n#").filter_map(|section| section.strip_prefix("## Removed\n"));
    sections.flat_map(|section| section.split('`').skip(1).step_by(2)).map(String::from).collect()
}

/// The names of this kind that any release had, and that the changelog has not removed.
fn released_names(kind: &str) -> Vec<String> {
    let lists = String::from_iter(RELEASES.iter().map(|release| release.text("names.txt")));
    let of_kind = lists.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix(' '));
    let mut names = Vec::from_iter(of_kind.map(String::from));
    assert!(!names.is_empty(), "no release has a {kind}");
    names.sort();
    names.dedup();
    let removed = removed_in(&read("CHANGELOG.md"));
    names.retain(|name| !removed.contains(name));
    names
}

/// Checks that every released name of this kind still exists.
/// `made_up` is a name that never existed, and shows that `exists` can return false.
async fn assert_kept(kind: &str, made_up: &str, mut exists: impl AsyncFnMut(&str) -> bool) {
    assert!(!exists(made_up).await, "the check finds the {kind} `{made_up}`");
    let mut missing = Vec::new();
    for name in released_names(kind) {
        if !exists(&name).await {
            missing.push(name);
        }
    }
    assert!(
        missing.is_empty(),
        "each released {kind} must stay, or have an upgrade step under `### Removed` in CHANGELOG.md: {missing:#?}"
    );
}

#[test]
fn only_names_under_a_removed_heading_count_as_removed() {
    let changelog =
        "# Changelog\n## 2\n### Removed\n\n- `a.b` is now\n  `c`.\n### Changed\n- `d`\n## 1\n### Removed\n- `e`";
    assert_eq!(removed_in(changelog), ["a.b", "c", "e"]);
}

/// The help text of each command, fetched once.
#[derive(Default)]
struct HelpCache(BTreeMap<String, Option<String>>);

impl HelpCache {
    fn of(&mut self, command: &str) -> Option<&str> {
        let run_help = || llmgw(format!("{command} -h").strip_prefix("llmgw ").unwrap(), &[]).ok();
        self.0.entry(command.into()).or_insert_with(run_help).as_deref()
    }

    /// `name` is a command and then one word, which `words_in` must find in a line of that command's help.
    fn lists(&mut self, name: &str, words_in: fn(&str) -> Vec<&str>) -> bool {
        let (command, word) = name.rsplit_once(' ').unwrap();
        self.of(command).is_some_and(|help| help.lines().any(|line| words_in(line).contains(&word)))
    }
}

fn flags_in(line: &str) -> Vec<&str> {
    let flags = line.split_whitespace().take_while(|word| word.starts_with('-'));
    flags.filter_map(|flag| flag.split([',', '[', '=', '.']).next()).collect()
}

fn variables_in(line: &str) -> Vec<&str> {
    line.split("[env: ").skip(1).filter_map(|rest| rest.split(['=', ']']).next()).collect()
}

fn choices_in(line: &str) -> Vec<&str> {
    let lists = line.split("[possible values: ").skip(1).filter_map(|rest| rest.split(']').next());
    lists.flat_map(|list| list.split(", ")).collect()
}

#[tokio::test]
async fn commands_and_their_flags_are_kept() {
    let mut help = HelpCache::default();
    assert_kept("command", "llmgw ctl made-up", async |name| help.of(name).is_some()).await;
    assert_kept("flag", "llmgw up --list", async |name| help.lists(name, flags_in)).await;
    assert_kept("variable", "llmgw up LLMGW_MADE_UP", async |name| help.lists(name, variables_in)).await;
    assert_kept("choice", "llmgw ctl get node", async |name| help.lists(name, choices_in)).await;
}

fn check_settings(settings: &Value) -> Result<String, String> {
    llmgw("check --config settings.yaml", &[("settings.yaml", &settings.to_string())])
}

/// The binary lists a section's fields when it refuses an unknown one. In `section`, `*` is a map's key and `[]` a list's item.
fn fields_of(section: &str) -> Vec<String> {
    let mut document = json!({"no-such-field": 0});
    for step in section.replace("[]", ".[]").rsplit_terminator('.') {
        document = match step {
            "[]" => json!([document]),
            // Every map accepts this key.
            "*" => json!({"vllm": document}),
            field => json!({field: document}),
        };
    }
    let error = check_settings(&document).err().unwrap_or_default();
    let expected = error.split_once("unknown field `no-such-field`, expected ").unwrap_or_default().1;
    expected.split(|character: char| !character.is_alphanumeric()).map(String::from).collect()
}

#[tokio::test]
async fn settings_are_kept() {
    let mut sections = BTreeMap::new();
    assert_kept("setting", "routing.profiles.*.madeUp", async |name| {
        let (section, field) = name.rsplit_once('.').unwrap_or(("", name));
        let fields = sections.entry(section.to_owned()).or_insert_with(|| fields_of(section));
        fields.iter().any(|known| known == field)
    })
    .await;
    assert_kept("scorer", "made-up", async |name| {
        check_settings(&json!({"routing": {"profiles": {"own": {"scorers": {name: 1}}}}})).is_ok()
    })
    .await;
}

#[test]
fn the_examples_of_each_releases_manual_are_accepted() {
    let removed = removed_in(&read("CHANGELOG.md"));
    let is_about_a_removal = |error: &str| {
        let mut last_words = removed.iter().filter_map(|name| name.rsplit(['.', '=']).next());
        last_words.any(|word| error.contains(&format!("`{word}`")))
    };
    for release in RELEASES {
        for example in release.json("examples.json").as_array().unwrap() {
            let mut command = String::from("check --config settings.yaml");
            let mut files = vec![("settings.yaml", example["settings"].as_str().unwrap())];
            if let Some(resources) = example["resources"].as_str() {
                command += " -f models.yaml";
                files.push(("models.yaml", resources));
            }
            if let Err(error) = llmgw(&command, &files) {
                assert!(is_about_a_removal(&error), "{} of {}: {error}", example["page"], release.0);
            }
        }
    }
}

/// The part of a JSON schema at a path such as `spec.profiles[].tp`, or null.
fn schema_at<'a>(root: &'a Value, path: &str) -> &'a Value {
    let mut schema = root;
    for step in path.replace("[]", ".[]").split('.') {
        schema = if step == "[]" { &schema["items"] } else { &schema["properties"][step] };
    }
    schema
}

/// The schemas of the resources' released version, as the properties of one object.
fn resource_schemas() -> Value {
    let mut schemas = json!({"properties": {}});
    for document in yaml::documents("crds", llmgw("crds", &[]).unwrap().as_bytes()).unwrap() {
        let spec = document.parse::<Value>().unwrap()["spec"].take();
        let kind = spec["names"]["kind"].as_str().unwrap();
        for version in spec["versions"].as_array().unwrap() {
            if spec["group"] == "llmgw.dev" && version["name"] == "v1alpha1" && version["served"] == true {
                schemas["properties"][kind] = version["schema"]["openAPIV3Schema"].clone();
            }
        }
    }
    schemas
}

#[tokio::test]
async fn the_fields_of_resources_are_kept() {
    let schemas = resource_schemas();
    assert_kept("field", "Model.spec.profiles[].madeUp", async |name| match name.split_once('=') {
        Some((path, choice)) => {
            schema_at(&schemas, path)["enum"].as_array().is_some_and(|choices| choices.contains(&choice.into()))
        }
        None => !schema_at(&schemas, name).is_null(),
    })
    .await;
}

#[tokio::test]
async fn helm_values_are_kept() {
    let schema = serde_json::from_str(&read("charts/llmgw/values.schema.json")).unwrap();
    assert_kept("value", "gateway.madeUp", async |name| !schema_at(&schema, name).is_null()).await;
}

/// `route` is a method and a path. The request has no body.
async fn call(server: &Client, route: &str, token: &str) -> HttpResponse {
    let (method, path) = route.split_once(' ').unwrap();
    let method = method.parse::<Method>().unwrap();
    let authorization = format!("Bearer {token}");
    let response = server.open(method, path, &[("authorization", &authorization)], "").await.unwrap();
    response.finish().await.unwrap()
}

/// An existing route may also return 404, but with an error code other than `unknown_path`.
fn route_exists(response: &HttpResponse) -> bool {
    let body = serde_json::from_slice::<Value>(&response.body).unwrap_or_default();
    match response.status {
        404 => body["error"]["code"].as_str().is_some_and(|code| code != "unknown_path"),
        status => status != 405,
    }
}

#[tokio::test]
async fn routes_are_kept() {
    let site = Site::start("", "console: {enabled: true}", 1).await;
    let key = site.key("org/team/project/key").await;
    let gateway = &site.gateways[0].client;
    assert_kept("route", "POST /v1/made-up", async |route| route_exists(&call(gateway, route, &key).await)).await;

    let Admin(admin) = Admin::of(site.controller.as_ref().unwrap()).await;
    assert_kept("admin-route", "GET /admin/v1/made-up", async |route| {
        route_exists(&call(&admin, route, ADMIN_TOKEN).await)
    })
    .await;
}

#[tokio::test]
async fn the_controller_serves_its_openapi_document_and_every_route_in_it() {
    let site = Site::start("", "", 0).await;
    let Admin(admin) = Admin::of(site.controller.as_ref().unwrap()).await;
    let document = call(&admin, "GET /admin/v1/openapi.json", ADMIN_TOKEN).await.json();
    let mut routes = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            routes.push(format!("{} {}", method.to_uppercase(), path.replace("{name}", "NAME")));
        }
    }
    assert!(routes.len() > 40);
    for route in routes {
        let is_only_at_the_gateway = route == "POST /admin/v1/login";
        assert_eq!(route_exists(&call(&admin, &route, ADMIN_TOKEN).await), !is_only_at_the_gateway, "{route}");
    }
}

/// The Rust code in and below `path`, without its tests.
fn code_in(path: &Path) -> String {
    if path.file_stem().is_some_and(|stem| stem == "tests") {
        String::new()
    } else if path.is_dir() {
        fs::read_dir(path).unwrap().map(|entry| code_in(&entry.unwrap().path())).collect()
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let code = fs::read_to_string(path).unwrap();
        code.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()
    } else {
        String::new()
    }
}

/// Other tests trigger these headers and errors. This one catches a name that is changed together with its test.
#[tokio::test]
async fn headers_and_error_codes_are_kept() {
    let code = SERVING_CRATES.map(|name| code_in(&tools::repository().join(name))).concat();
    assert_kept("header", "x-llmgw-made-up", async |name| code.contains(&format!("\"{name}\""))).await;
    // The tables of errors have a status, and then the code.
    assert_kept("error", "500 invalid_json", async |name| match name.split_once(' ') {
        Some((status, error)) => code.contains(&format!("{status}, \"{error}\"")),
        None => code.contains(&format!("\"{name}\"")),
    })
    .await;
}

/// `name` is `METRIC{LABEL}`. A metric without any series on these pages passes, since it shows no labels.
fn has_label(pages: &str, name: &str) -> bool {
    let (metric, label) = name.trim_end_matches('}').split_once('{').unwrap();
    let after_metric = pages.lines().filter_map(|line| line.strip_prefix(metric));
    let series = after_metric.map(|rest| rest.trim_start_matches("_count"));
    let mut label_sets = series.filter(|rest| rest.starts_with(['{', ' ']));
    label_sets.all(|labels| labels.starts_with(&format!("{{{label}=")) || labels.contains(&format!(",{label}=")))
}

#[tokio::test]
async fn metrics_and_their_labels_are_kept() {
    let pages = Roles::start().await.pages_after_traffic().await.concat();
    assert_kept("metric", "llmgw_requests", async |name| pages.contains(&format!("# TYPE {name} "))).await;
    assert_kept("label", "llmgw_requests_total{made_up}", async |name| has_label(&pages, name)).await;
}
