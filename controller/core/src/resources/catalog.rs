//! A set of resources that agree with one another.

use std::collections::{HashMap, HashSet, hash_map::Entry};

use llmgw_config::{
    Problem, Problems, Settings,
    yaml::{self, Document},
};

use super::{Kind, Model, Pool, Team, aliases::AliasClaims, kind_of};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResourceFile {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// All valid Models, Pools and Teams, checked against one another.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Catalog {
    pub models: Vec<Model>,
    /// Oldest first. Pools from files are in the order in which they were read.
    pub pools: Vec<Pool>,
    /// The names of Pools that exist but are invalid. Their replicas keep running.
    pub rejected_pools: Vec<String>,
    /// The Teams from files. On Kubernetes, Teams are watched separately.
    pub teams: Vec<Team>,
}

impl Catalog {
    /// Whether `earlier` has a resource that this one has not.
    pub fn lacks_any_of(&self, earlier: &Self) -> bool {
        let models = HashSet::<_>::from_iter(self.models.iter().map(|model| &model.name));
        let pools = HashSet::<_>::from_iter(self.pools.iter().map(|pool| &pool.name));
        earlier.models.iter().any(|old| !models.contains(&old.name))
            || earlier.pools.iter().any(|old| !pools.contains(&old.name))
            || earlier.teams.iter().any(|old| self.teams.iter().all(|team| team.name != old.name))
    }

    /// Reads and validates the resource files. A mistake in any file rejects all of them.
    pub fn from_files(files: &[ResourceFile], settings: &Settings) -> Result<Self, Problems> {
        let mut problems = Vec::new();
        let mut read = Vec::new();
        let mut pools = Vec::new();
        let mut teams = Vec::new();
        for file in files {
            let documents = match yaml::documents(&file.name, &file.bytes) {
                Ok(documents) => documents,
                Err(problem) => {
                    problems.push(problem);
                    continue;
                }
            };
            for document in documents {
                let outcome = match kind_of(&document) {
                    Ok(Kind::Model) => match Model::read(&document) {
                        Ok(model) => {
                            read.push((document, model));
                            Ok(())
                        }
                        Err(found) => Err(found),
                    },
                    Ok(Kind::Pool) => Pool::read(&document).and_then(|pool| add_pool(&mut pools, pool, &document)),
                    Ok(Kind::Team) => {
                        Team::read(&document, settings).and_then(|team| add_team(&mut teams, team, &document))
                    }
                    Err(problem) => Err(Problems::from(problem)),
                };
                if let Err(Problems(found)) = outcome {
                    problems.extend(found);
                }
            }
        }
        // A model that could not be read would make every reference to it look like a second mistake.
        if !problems.is_empty() {
            return Err(Problems(problems));
        }

        let owners = claim_names(&read, &mut problems);
        let mut models = Vec::new();
        for (document, model) in &read {
            problems.extend(model.field_errors_under(settings).iter().map(|(field, why)| document.problem(field, why)));
            let pairing = model.pairing_error(read.iter().map(|(_, other)| other));
            problems.extend(pairing.map(|why| document.problem("spec.prefill.model", why)));
            let mut fallbacks = Vec::new();
            for (index, name) in model.fallbacks.iter().enumerate() {
                let field = format!("spec.fallbacks[{index}]");
                match owners.get(name.as_str()) {
                    None => problems.push(document.problem(&field, format!("no model is named `{name}`"))),
                    Some(owner) if owner.name == model.name => {
                        problems.push(document.problem(&field, "names this same model"))
                    }
                    Some(owner) if owner.adapters.iter().any(|adapter| adapter.name == *name) => {
                        problems.push(document.problem(&field, "names an adapter, which cannot be a fallback"))
                    }
                    Some(owner) if owner.only_prefills() => {
                        problems.push(document.problem(&field, "names a Model that only does prefill"))
                    }
                    Some(owner) => fallbacks.push(owner.served_name.clone()),
                }
            }
            models.push(Model { fallbacks, ..model.clone() });
        }
        Problems(problems).or(Self { models, pools, rejected_pools: Vec::new(), teams })
    }
}

fn add_pool(pools: &mut Vec<Pool>, pool: Pool, document: &Document) -> Result<(), Problems> {
    if pools.iter().any(|other| other.name == pool.name) {
        return Err(document.problem("metadata.name", format!("Pool `{}` is already defined", pool.name)).into());
    }
    pools.push(pool);
    Ok(())
}

fn add_team(teams: &mut Vec<Team>, team: Team, document: &Document) -> Result<(), Problems> {
    if let Some(other) = teams.iter().find(|other| other.name == team.name || other.path == team.path) {
        let message = format!("Team `{}` is already defined, for `{}`", other.name, other.path);
        return Err(document.problem("metadata.name", message).into());
    }
    teams.push(team);
    Ok(())
}

/// Maps every name that a fallback may use to its model, and reports the names that are claimed twice.
fn claim_names<'a>(read: &'a [(Document, Model)], problems: &mut Vec<Problem>) -> HashMap<&'a str, &'a Model> {
    let mut resources: HashMap<&str, (&Document, &Model)> = HashMap::new();
    let mut owners: HashMap<&str, &Model> = HashMap::new();
    for (document, model) in read {
        if let Some((first, _)) = resources.insert(&model.name, (document, model)) {
            let Problem { file, line, .. } = first.problem("metadata.name", "");
            let message = format!("Model `{}` is already defined at {file}:{}", model.name, line.unwrap_or(1));
            problems.push(document.problem("metadata.name", message));
            continue;
        }
        let aliases = model.aliases.iter().enumerate().map(|(index, alias)| (format!("spec.aliases[{index}]"), alias));
        let adapters = model.adapters.iter().enumerate();
        let others = aliases.chain(adapters.map(|(index, own)| (format!("spec.adapters[{index}].name"), &own.name)));
        for (field, name) in [("spec.servedName".to_owned(), &model.served_name)].into_iter().chain(others) {
            match owners.entry(name) {
                Entry::Vacant(entry) => {
                    entry.insert(model);
                }
                Entry::Occupied(entry) if entry.get().name == model.name => {}
                Entry::Occupied(entry) => {
                    problems
                        .push(document.problem(&field, format!("`{name}` already names Model `{}`", entry.get().name)));
                }
            }
        }
    }
    let mut aliases = AliasClaims::default();
    for (document, model) in read {
        let field = if model.weighted_aliases.is_empty() { "spec.aliases" } else { "spec.weightedAliases" };
        let taken = model.weighted_aliases.iter().find_map(|alias| owners.get_key_value(alias.name.as_str()));
        let taken = taken.map(|(name, owner)| format!("`{name}` already names Model `{}`", owner.name));
        problems.extend(taken.or_else(|| aliases.conflict(model)).map(|why| document.problem(field, why)));
        aliases.add(model);
    }
    for (name, (_, model)) in resources {
        owners.entry(name).or_insert(model);
    }
    owners
}

#[cfg(test)]
mod tests {
    use llmgw_config::EngineKind;

    use super::*;

    fn model(name: &str, spec: &str) -> String {
        format!(
            "---\napiVersion: llmgw.dev/v1alpha1\nkind: Model\nmetadata: {{name: {name}, labels: {{a: b}}}}\nspec:\n{spec}\n"
        )
    }

    fn catalog(text: &str) -> Result<Catalog, String> {
        let files = [ResourceFile { name: "m.yaml".into(), bytes: text.into() }];
        Catalog::from_files(&files, &Settings::default()).map_err(|problems| problems.to_string())
    }

    const ONE: &str = "  endpoints: [{url: 'http://10.0.0.1:8000'}]";

    #[test]
    fn defaults_are_filled_in() {
        let read = &catalog(&model("smol", ONE)).unwrap().models[0];
        assert_eq!(read.served_name, "smol");
        let endpoint = &read.endpoints[0];
        assert_eq!((endpoint.name.as_str(), endpoint.pool.as_str()), ("smol/10.0.0.1:8000", "external"));
        assert_eq!(endpoint.engine, EngineKind::Vllm);
    }

    #[test]
    fn a_fallback_may_use_any_of_a_models_names() {
        let small = model("small", &format!("{ONE}\n  servedName: org/Small\n  aliases: [tiny]"));
        let big = model("big", &format!("{ONE}\n  fallbacks: [small, org/Small, tiny]"));
        assert_eq!(catalog(&(small + &big)).unwrap().models[1].fallbacks, ["org/Small"; 3]);
    }

    #[test]
    fn an_adapter_needs_a_name_of_its_own_a_path_and_an_able_engine() {
        let with = |adapter: &str| format!("{ONE}\n  adapters: [{{{adapter}}}]");
        let other = model("other", &with("name: taken, source: /a"));
        for (spec, expected) in [
            (with("name: m, source: /a"), "adapters[0].name: is already a name of this Model"),
            (with("name: taken, source: /a"), "adapters[0].name: `taken` already names Model `other`"),
            (with("name: 'a=b', source: /a"), "adapters[0].name: must be"),
            (with("name: a, source: 'hf://org/a'"), "adapters[0].source: must be an absolute path"),
            (with("name: a, source: /a").replace("8000'", "8000', engine: llamacpp"), "adapters: need a profile or"),
            (format!("{ONE}\n  fallbacks: [taken]"), "fallbacks[0]: names an adapter"),
        ] {
            let message = catalog(&(other.clone() + &model("m", &spec))).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn only_sglang_is_restarted_for_another_adapter() {
        let workloads = |name: &str| {
            let profiles = "[{name: a}, {name: b, engine: sglang, gpuClass: c}]";
            let spec = format!("  source: /w\n  adapters: [{{name: {name}, source: /a}}]\n  profiles: {profiles}");
            catalog(&model("m", &spec)).unwrap().models.remove(0).profiles
        };
        let before = workloads("one");
        let after = workloads("two");
        assert!(before[0] == after[0] && before[1] != after[1]);
    }

    #[test]
    fn roles_must_make_a_pair() {
        let with = |profiles: &str, rest: &str| format!("  source: /w\n  profiles: [{profiles}]\n  {rest}");
        let prefill = model("p", &with("{role: Prefill}", ""));
        let paired = "prefill: {model: p}";
        assert!(catalog(&(prefill.clone() + &model("m", &with("{role: Decode}, {name: whole}", paired)))).is_ok());
        for (spec, expected) in [
            (with("{role: Decode}", ""), "spec.prefill: is required"),
            (with("{}", paired), "spec.prefill: needs a profile"),
            (with("{role: Decode}, {name: b, role: Prefill}", paired), "spec.profiles: must all have"),
            (with("{role: Decode}", "prefill: {model: m}"), "prefill.model: no Model named `m` has"),
            (with("{role: Decode, engine: sim}", paired), "prefill.model: `p` does not run sim"),
            (with("{role: Decode, engine: llamacpp}", paired), "role: needs vLLM or SGLang"),
            (with("{}", "fallbacks: [p]"), "fallbacks[0]: names a Model that only does prefill"),
        ] {
            let message = catalog(&(prefill.clone() + &model("m", &spec))).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn profiles_are_sorted_and_their_gpus_follow_from_their_parallelism() {
        let spec = "  source: /w\n  profiles:
  - {name: a, gpuClass: c, tp: 8, pp: 2, nodes: 2, priority: 1}
  - {name: b, gpuClass: c, tp: 2, args: [--data-parallel-size, 2, --max-num-seqs, 16], env: {A: 1, B: true}}
  - {name: cpu, engine: llamacpp, source: /w.gguf}";
        let read = &catalog(&model("m", spec)).unwrap().models[0];
        let shapes = read.profiles.iter().map(|profile| &profile.workload);
        let shapes: Vec<_> = shapes.map(|w| (&*w.profile, w.gpus_per_node, w.slots(), &*w.source)).collect();
        assert_eq!(shapes, [("b", 4, Some(32), "/w"), ("cpu", 0, None, "/w.gguf"), ("a", 8, None, "/w")]);
        assert_eq!((read.replicas, &*read.profiles[0].workload.env["B"]), (1, "true"));
    }

    #[test]
    fn a_profile_that_cannot_run_is_refused() {
        for (profile, expected) in [
            ("gpuClass: c, tp: 4, gpusPerNode: 2", "gpusPerNode: times `nodes` is 2, but tp x pp is 4"),
            ("gpuClass: c, tp: 3, nodes: 2", "nodes: must divide tp x pp"),
            ("gpuClass: c, tp: 0", "tp: must be from 1"),
            ("gpuClass: H100", "gpuClass: must be lower-case"),
            ("engine: sglang", "gpuClass: is required"),
            ("engine: llamacpp, gpuClass: c, tp: 2, nodes: 2", "nodes: must be 1"),
            ("engine: sim, launchMode: ray", "launchMode: can be `ray` only"),
            ("args: [--port=1]", "args[0]: `--port` is chosen by the agent"),
            ("args: [-x, --tensor_parallel_size, 2]", "args[1]: `--tensor-parallel-size` is set from `tp`"),
            ("args: [--max-model-len 100]", "args[0]: must be one argument"),
            ("maxConcurrency: 4, args: [--max-num-seqs, 8]", "args[0]: `--max-num-seqs` is set from `maxConcurrency`"),
            ("env: {CUDA_VISIBLE_DEVICES: 0}", "env.CUDA_VISIBLE_DEVICES: is set by llmgw"),
            ("source: models/a", "source: must be an absolute path"),
            ("source: 'hf://gpt2'", "source: must look like hf://org/repo"),
            ("source: 'https://example.com/a'", "source: must be an absolute path on the nodes, hf://"),
            ("engine: llamacpp, source: 'hf://a/b'", "source: must end in the name of a GGUF file"),
        ] {
            let message = catalog(&model("m", &format!("  source: /w\n  profiles:\n  - {{{profile}}}"))).unwrap_err();
            assert!(message.starts_with(&format!("m.yaml:8: spec.profiles[0].{expected}")), "{message}");
        }
    }

    #[test]
    fn mistakes_name_line_and_field() {
        let with = |extra: &str| model("a", &format!("{ONE}\n{extra}"));
        let scaled = |scaling: &str| model("a", &format!("  profiles: [{{engine: sim}}]\n  scaling: {scaling}"));
        for (text, expected) in [
            (with("  alias: [x]"), "m.yaml:7: spec.alias: unknown field"),
            (with("  fallbacks: [b]"), "m.yaml:7: spec.fallbacks[0]: no model is named `b`"),
            (with("  fallbacks: [a]"), "m.yaml:7: spec.fallbacks[0]: names this same model"),
            (with("  routingProfile: x"), "m.yaml:7: spec.routingProfile: no profile is named `x`"),
            (with("  servedName: \"a\\r\\nb: c\""), "m.yaml:7: spec.servedName: must be 1 to 253"),
            (model("a", "  providers: [{name: p, model: x}]"), "m.yaml:6: spec.providers[0].name: the setting"),
            (model("a", "  aliases: []"), "m.yaml:5: spec.profiles: is required, unless there are `endpoints`"),
            (model("a", "  endpoints:\n  - url: a:1"), "m.yaml:7: spec.endpoints[0].url: must look like"),
            (model("a", "  endpoints:\n  - url: http://a\n    engine: none"), "m.yaml:8: spec.endpoints[0].engine: "),
            (
                model("a", "  endpoints:\n  - url: http://a\n  - url: http://A:80"),
                "m.yaml:8: spec.endpoints[1].url: is listed twice",
            ),
            (model("a", "  profiles: [{name: x}, {name: y}]"), "m.yaml:5: spec.source: is required"),
            (model("a", "  profiles: [{engine: sim}, {engine: sim}]"), "m.yaml:6: spec.profiles[1].name: must differ"),
            (with("  slo: {}"), "m.yaml:7: spec.slo: needs `ttftP99`"),
            (with("  slo: {ttftP99: 2}"), "m.yaml:7: spec.slo.ttftP99: "),
            (scaled("{min: 3, max: 2}"), "m.yaml:7: spec.scaling.max: must be at least `min`"),
            (scaled("{max: 2, targetUtilization: 80}"), "m.yaml:7: spec.scaling.targetUtilization: must be from"),
            (scaled("{max: 2, holdTimeout: 1h}"), "m.yaml:7: spec.scaling.holdTimeout: must be at most the setting"),
            (scaled("{max: 2}\n  replicas: 1"), "m.yaml:8: spec.replicas: cannot stand beside `scaling`"),
            (with("  replicas: 2"), "m.yaml:5: spec.profiles: is required beside"),
            (
                model("a", "  fabric: {name: x, gidPrefix: 'fe80::'}").replace("Model", "Pool"),
                "m.yaml:6: spec.fabric.gidPrefix: is every fabric's default",
            ),
            (model("a", "  gpuClass: c").replace("Model", "Pool").repeat(2), "m.yaml:10: metadata.name: Pool `a` is"),
            (model("Llama_3", ONE), "m.yaml:4: metadata.name: must be lower-case"),
            (model("a", ONE).repeat(2), "m.yaml:10: metadata.name: Model `a` is already defined at m.yaml:4"),
            (
                with("  aliases: ['c-*']") + &model("b", &format!("{ONE}\n  aliases: ['*-d']")),
                "m.yaml:14: spec.aliases: `*-d` overlaps `c-*` of Model `a`",
            ),
            (with("  aliases: ['*c*']"), "m.yaml:7: spec.aliases[0]: may have only one `*`"),
            (with("  aliases: [b]") + &model("b", ONE), "m.yaml:12: spec.servedName: `b` already names Model `a`"),
            (model("a", ONE).replace("Model", "Service"), "m.yaml:3: kind: must be Model"),
            (model("a", ONE).replace("v1alpha1", "v1"), "m.yaml:2: apiVersion: must be llmgw.dev/v1alpha1"),
        ] {
            let message = catalog(&text).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
