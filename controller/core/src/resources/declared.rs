//! Validates resources from Kubernetes one by one. Unlike with files, an invalid resource does not block the others.

use std::collections::{BTreeMap, HashMap};

use llmgw_config::{
    Problem, Problems, Settings,
    yaml::{self, Document},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{API_VERSION, Catalog, Model, Pool, Team, aliases::AliasClaims};

/// The relevant fields of a Model, Pool or Team object, before validation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub name: String,
    pub uid: String,
    pub generation: u64,
    /// In seconds since the Unix epoch.
    pub created: i64,
    pub spec: Value,
    /// The value of [`super::RESTART_ANNOTATION`]. Changing it does not increase `generation`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_annotation: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rejected {
    pub reason: &'static str,
    pub message: String,
}

/// Whether one generation of a resource was accepted, for its status.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ValidationResult {
    pub generation: u64,
    /// `Ok` may carry a warning.
    pub outcome: Result<Option<String>, Rejected>,
}

/// The Models and Pools from Kubernetes, each with its latest version and its last accepted one.
#[derive(Debug, Clone, Default)]
pub struct Declared {
    models: BTreeMap<String, Entry<Model>>,
    pools: BTreeMap<String, Entry<Pool>>,
}

#[derive(Debug, Clone)]
struct Entry<T> {
    latest: Object,
    read: Result<T, Rejected>,
    /// The last accepted version. It stays in force while `latest` is rejected, so that a bad edit stops nothing.
    accepted: Option<(Object, T)>,
    outcome: Result<Option<String>, Rejected>,
}

impl Object {
    /// Changes whenever the object must be read again.
    pub fn version(&self) -> (u64, Option<String>) {
        (self.generation, self.restart_annotation.clone())
    }

    pub fn read_model(&self, settings: &Settings) -> Result<Model, Rejected> {
        self.read("Model", |document| {
            let model = Model::read(document)?;
            let field_errors = cluster_errors(&model, settings);
            Problems(field_errors.iter().map(|(field, why)| document.problem(field, why)).collect()).or(model)
        })
    }

    pub fn read_pool(&self, settings: &Settings) -> Result<Pool, Rejected> {
        self.read("Pool", |document| match Pool::read(document)? {
            pool if pool.pod_options.host_network && !settings.kubernetes.allow_host_network => {
                Err(document.problem("spec.hostNetwork", "needs the chart's models.allowHostNetwork").into())
            }
            pool => Ok(pool),
        })
    }

    pub fn read_team(&self, settings: &Settings) -> Result<Team, Rejected> {
        self.read("Team", |document| Team::read(document, settings))
    }

    fn read<T>(&self, kind: &str, read: impl Fn(&Document) -> Result<T, Problems>) -> Result<T, Rejected> {
        let metadata = json!({"name": self.name, "generation": self.generation});
        let text =
            json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": self.spec}).to_string();
        let documents = yaml::documents(kind, text.as_bytes()).map_err(Problems::from);
        let read = documents.and_then(|found| read(found.first().ok_or_else(|| Problem::in_file(kind, "is empty"))?));
        read.map_err(|Problems(problems)| {
            let messages =
                problems.iter().take(8).map(|problem| format!("{}: {:.300}", problem.field, problem.message));
            Rejected { reason: "Invalid", message: Vec::from_iter(messages).join("; ") }
        })
    }
}

/// Validates a Model against the settings, including the rules that apply only on Kubernetes.
fn cluster_errors(model: &Model, settings: &Settings) -> Vec<(String, String)> {
    let cluster = &settings.kubernetes;
    let mut field_errors = model.field_errors_under(settings);
    for workload in model.profiles.iter().map(|profile| &profile.workload) {
        let field = |name: &str| format!("spec.profiles[{}].{name}", workload.profile);
        if workload.image.is_none() && !workload.engine.traits().is_built_in {
            field_errors.push((field("image"), "is required on Kubernetes".into()));
        }
        let host_paths = workload.container.volumes.iter().filter_map(|volume| Some(&volume.host_path.as_ref()?.path));
        for path in host_paths.filter(|path| cluster.host_path_above(path) != Some(path)) {
            let allowed = cluster.allowed_host_paths.join(", ");
            let why =
                format!("{path} is none of the chart's models.allowedHostPaths ({allowed}); use `subPath` below one");
            field_errors.push((field("volumes"), why));
        }
    }
    field_errors
}

impl Declared {
    /// Builds the catalog from the complete lists of Models and Pools. `recall` returns the version of a Model that an
    /// earlier controller last accepted.
    pub fn update<'a>(
        &mut self,
        models: impl Iterator<Item = &'a Object>,
        pools: impl Iterator<Item = &'a Object>,
        recall: impl Fn(&str) -> Option<Object>,
        settings: &Settings,
    ) -> Catalog {
        // A recalled Model is not validated again, because a change of settings must not stop its engines.
        let recall = |name: &str| {
            recall(name).and_then(|old| Some((old.clone(), old.read("Model", Model::read_accepted).ok()?)))
        };
        sync_entries(&mut self.models, models, recall, |object| object.read_model(settings));
        sync_entries(&mut self.pools, pools, |_| None, |object| object.read_pool(settings));
        let pools = oldest_first(&mut self.pools).into_iter().filter_map(|entry| entry.admit(|_| None)).collect();
        let rejected = self.pools.iter().filter(|(_, entry)| entry.accepted.is_none());
        let rejected_pools = rejected.map(|(name, _)| name.clone()).collect();
        Catalog { rejected_pools, models: self.admit_models(), pools, teams: Vec::new() }
    }

    /// Resolves name conflicts, and returns the Models that are in force. A Model keeps the names that it already has,
    /// and an unclaimed name goes to the oldest Model that asks for it.
    fn admit_models(&mut self) -> Vec<Model> {
        let mut entries = oldest_first(&mut self.models);
        let mut name_owners = NameOwners::default();
        for entry in &mut entries {
            if entry.accepted.as_ref().is_some_and(|(_, old)| name_owners.conflict(old).is_some()) {
                entry.accepted = None;
            }
            if let Some((_, old)) = &entry.accepted {
                name_owners.claim(old);
            }
        }
        // The second round admits the Models that want a name which another Model released in the first.
        for _ in 0..2 {
            for entry in &mut entries {
                if let Some((_, old)) = &entry.accepted {
                    name_owners.release(old);
                }
                let admitted = entry.admit(|model| name_owners.conflict(model));
                if let Some(model) = &admitted {
                    name_owners.claim(model);
                }
            }
        }
        // The restart annotation comes from the latest version, so that a restart works even while the spec is
        // rejected.
        let in_force = |entry: &&mut Entry<Model>| {
            let restart_annotation = entry.latest.restart_annotation.clone();
            Some(Model { restart_annotation, ..entry.accepted.as_ref()?.1.clone() })
        };
        let mut models = Vec::from_iter(entries.iter().filter_map(in_force));
        let mut owners = HashMap::<String, usize>::new();
        for (index, model) in models.iter().enumerate() {
            owners.extend(model.own_names().map(|name| (name.clone(), index)));
        }
        for (index, model) in models.iter().enumerate() {
            owners.entry(model.name.clone()).or_insert(index);
        }
        // A missing fallback is only a warning, because its Model may be created later.
        for index in 0..models.len() {
            let other = |name: &String| {
                let model = owners.get(name).filter(|owner| **owner != index).map(|owner| &models[*owner]);
                model.filter(|model| !model.only_prefills())
            };
            let missing = models[index].fallbacks.iter().find(|name| other(name).is_none());
            if let Some(Ok(warning)) = self.models.get_mut(&models[index].name).map(|entry| &mut entry.outcome) {
                *warning = missing
                    .map(|name| {
                        format!("the fallback `{name:.300}` names no other model that answers, and is left out")
                    })
                    .or_else(|| models[index].pairing_error(models.iter()));
            }
            let found = models[index].fallbacks.iter().filter_map(other);
            models[index].fallbacks = found.map(|model| model.served_name.clone()).collect();
        }
        models
    }

    pub fn model_verdict(&self, name: &str) -> Option<ValidationResult> {
        self.models.get(name).map(Entry::verdict)
    }

    pub fn pool_verdict(&self, name: &str) -> Option<ValidationResult> {
        self.pools.get(name).map(Entry::verdict)
    }

    pub fn accepted_model(&self, name: &str) -> Option<&Object> {
        Some(&self.models.get(name)?.accepted.as_ref()?.0)
    }
}

/// The Model that has each name.
#[derive(Default)]
struct NameOwners {
    names: HashMap<String, String>,
    aliases: AliasClaims,
}

impl NameOwners {
    fn conflict(&self, model: &Model) -> Option<Rejected> {
        let weighted = model.weighted_aliases.iter().map(|alias| &alias.name);
        let taken = model.exclusive_names().chain(weighted).find_map(|name| self.names.get_key_value(name));
        let taken = taken.map(|(name, holder)| format!("`{name}` already names Model `{holder}`"));
        let message = taken.or_else(|| self.aliases.conflict(model))?;
        Some(Rejected { reason: "NameConflict", message })
    }

    fn claim(&mut self, model: &Model) {
        self.names.extend(model.exclusive_names().map(|name| (name.clone(), model.name.clone())));
        self.aliases.add(model);
    }

    fn release(&mut self, model: &Model) {
        for name in model.exclusive_names() {
            self.names.remove(name);
        }
        self.aliases.remove(model);
    }
}

impl<T: Clone> Entry<T> {
    /// Accepts the latest version if it is valid and has no conflict. Returns the version that is in force, if any.
    fn admit(&mut self, conflict: impl Fn(&T) -> Option<Rejected>) -> Option<T> {
        let checked = match &self.read {
            Ok(new) => match conflict(new) {
                Some(rejected) => Err(rejected),
                None => Ok(new),
            },
            Err(rejected) => Err(rejected.clone()),
        };
        match checked {
            Ok(new) => {
                self.accepted = Some((self.latest.clone(), new.clone()));
                self.outcome = Ok(None);
            }
            Err(mut rejected) => {
                if let Some((old, _)) = &self.accepted {
                    rejected.message += &format!("; generation {} stays in force", old.generation);
                }
                self.outcome = Err(rejected);
            }
        }
        self.accepted.as_ref().map(|(_, resource)| resource.clone())
    }

    fn verdict(&self) -> ValidationResult {
        ValidationResult { generation: self.latest.generation, outcome: self.outcome.clone() }
    }
}

/// Makes `entries` match `objects`, reading again only the objects that have changed.
fn sync_entries<'a, T>(
    entries: &mut BTreeMap<String, Entry<T>>,
    objects: impl Iterator<Item = &'a Object>,
    recall: impl Fn(&str) -> Option<(Object, T)>,
    read: impl Fn(&Object) -> Result<T, Rejected>,
) {
    let mut before = std::mem::take(entries);
    for object in objects {
        let fresh = |accepted| Entry { latest: object.clone(), read: read(object), accepted, outcome: Ok(None) };
        let entry = match before.remove(&object.name).filter(|known| known.latest.uid == object.uid) {
            Some(known) if known.latest.version() == object.version() => known,
            Some(known) => fresh(known.accepted),
            None => fresh(recall(&object.name).filter(|(old, _)| old.uid == object.uid)),
        };
        entries.insert(object.name.clone(), entry);
    }
}

fn oldest_first<T>(entries: &mut BTreeMap<String, Entry<T>>) -> Vec<&mut Entry<T>> {
    let mut sorted = Vec::from_iter(entries.values_mut());
    sorted.sort_by_key(|entry| entry.latest.created);
    sorted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(name: &str, created: i64, generation: u64, mut spec: Value) -> Object {
        spec["profiles"] = json!([{"engine": "sim", "resources": {"requests": {"cpu": 1}}}]);
        Object {
            name: name.into(),
            uid: format!("{name}-{created}"),
            generation,
            created,
            spec,
            restart_annotation: None,
        }
    }

    fn served(declared: &mut Declared, models: &[Object], recalled: Option<&Object>) -> Vec<String> {
        let catalog = declared.update(models.iter(), [].iter(), |_| recalled.cloned(), &Settings::default());
        catalog
            .models
            .iter()
            .map(|model| format!("{}={}{:?}", model.name, model.served_name, model.fallbacks))
            .collect()
    }

    #[test]
    fn a_bad_edit_leaves_the_last_good_version_in_force_even_for_the_next_controller() {
        let good = model("m", 1, 1, json!({"servedName": "a"}));
        let bad = [model("m", 1, 2, json!({"replicas": "x"}))];
        let mut declared = Declared::default();
        served(&mut declared, std::slice::from_ref(&good), None);
        assert_eq!(served(&mut declared, &bad, None), ["m=a[]"]);
        let message = declared.model_verdict("m").unwrap().outcome.unwrap_err().message;
        assert!(
            message.starts_with("spec.replicas: ") && message.ends_with("generation 1 stays in force"),
            "{message}"
        );
        assert_eq!(served(&mut Declared::default(), &bad, Some(&good)), ["m=a[]"]);
        let namesake = [model("m", 9, 1, json!({"replicas": "x"}))];
        assert_eq!(served(&mut declared, &namesake, Some(&good)), [""; 0]);
    }

    #[test]
    fn a_model_that_an_earlier_release_accepted_stays_in_force_under_stricter_rules() {
        let mut old = model("m", 1, 1, json!({"source": "/w"}));
        old.spec["profiles"] = json!([{"image": "vllm", "args": ["--config", "/w/flags.yaml"]}]);
        let mut declared = Declared::default();
        assert_eq!(served(&mut declared, std::slice::from_ref(&old), Some(&old)), ["m=m[]"]);
        assert!(declared.model_verdict("m").unwrap().outcome.unwrap_err().message.contains("--config"));
    }

    #[test]
    fn the_restart_annotation_is_followed_without_a_new_generation_and_beside_a_rejected_spec() {
        let mut declared = Declared::default();
        for value in [None, Some("1".to_owned()), Some("2026-01-02T03:04:05Z".to_owned())] {
            // Only the first of them is valid.
            let spec = if value.is_none() { json!({}) } else { json!({"replicas": "x"}) };
            let object = Object { restart_annotation: value.clone(), ..model("m", 1, 1, spec) };
            let catalog = declared.update([object].iter(), [].iter(), |_| None, &Settings::default());
            assert_eq!(catalog.models[0].restart_annotation, value);
        }
    }

    #[test]
    fn the_older_of_two_overlapping_wildcards_wins() {
        let models = [
            model("a", 3, 1, json!({"aliases": ["claude-*-4"]})),
            model("b", 1, 1, json!({"aliases": ["claude-*", "claude-opus-*"]})),
            model("c", 2, 1, json!({"aliases": ["claude-haiku", "gpt-*"]})),
        ];
        let mut declared = Declared::default();
        assert_eq!(served(&mut declared, &models, None), ["b=b[]", "c=c[]"]);
        assert!(declared.model_verdict("a").unwrap().outcome.unwrap_err().message.contains("overlaps `claude-*`"));
    }

    #[test]
    fn the_older_of_two_claims_wins_and_a_missing_fallback_only_warns() {
        let models = [
            model("a", 2, 1, json!({"aliases": ["x"]})),
            model("b", 1, 1, json!({"servedName": "x"})),
            model("c", 3, 1, json!({"fallbacks": ["gone", "b"]})),
        ];
        let mut declared = Declared::default();
        assert_eq!(served(&mut declared, &models, None), ["b=x[]", "c=c[\"x\"]"]);
        assert_eq!(declared.model_verdict("a").unwrap().outcome.unwrap_err().reason, "NameConflict");
        assert!(declared.model_verdict("c").unwrap().outcome.unwrap().unwrap().contains("`gone`"));
        assert_eq!(served(&mut declared, &models[..1], None), ["a=a[]"]);
    }

    #[test]
    fn neither_an_older_models_edit_nor_stricter_settings_stop_one_that_serves() {
        let mut declared = Declared::default();
        let younger = model("b", 2, 1, json!({}));
        served(&mut declared, &[model("a", 1, 1, json!({})), younger.clone()], None);
        assert_eq!(
            served(&mut declared, &[model("a", 1, 2, json!({"servedName": "b"})), younger], None),
            ["a=a[]", "b=b[]"]
        );

        let stale = [model("m", 1, 1, json!({"routingProfile": "removed"}))];
        assert_eq!(served(&mut declared, &stale, Some(&stale[0])), ["m=m[]"]);
        assert!(declared.model_verdict("m").unwrap().outcome.is_err());
    }
}
