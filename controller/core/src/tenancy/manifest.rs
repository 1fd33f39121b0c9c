//! Reads the files of `llmgw ctl apply`, which declare orgs, teams, projects and keys.

use std::collections::BTreeMap;

use llmgw_config::{
    Problem, Problems,
    yaml::{self, Document},
};
use llmgw_tenancy::{Limits, Path};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::ResourceFile;

const MAX_PROBLEMS: usize = 50;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Declaration {
    pub path: Path,
    /// The scope's limits, or null for a scope that is named only as the parent of others. Such a scope keeps its limits.
    pub limits: Option<Limits>,
}

/// Child scopes by name. A value is optional, because YAML reads `name:` with nothing after it as null.
type Named<T> = Option<BTreeMap<String, Option<T>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    orgs: Named<Org>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Org {
    #[serde(default, deserialize_with = "stated")]
    limits: Option<Limits>,
    #[serde(default, deserialize_with = "stated")]
    teams: Named<Team>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Team {
    #[serde(default, deserialize_with = "stated")]
    limits: Option<Limits>,
    #[serde(default, deserialize_with = "stated")]
    projects: Named<Project>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Project {
    #[serde(default, deserialize_with = "stated")]
    limits: Option<Limits>,
    #[serde(default, deserialize_with = "stated")]
    keys: Named<Key>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Key {
    limits: Option<Limits>,
}

/// Reads a null field as empty and not as absent. A field is null when all the lines below it are commented out.
fn stated<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

/// What every level has in common: its limits, and the field that lists its children.
trait Node: Default {
    type Child: Node;
    const CHILDREN: &str;
    fn split(self) -> (Option<Limits>, Named<Self::Child>);
}

macro_rules! node {
    ($($node:ty => $children:ident: $child:ty),*) => {$(
        impl Node for $node {
            type Child = $child;
            const CHILDREN: &str = stringify!($children);
            fn split(self) -> (Option<Limits>, Named<$child>) {
                (self.limits, self.$children)
            }
        }
    )*};
}

node!(Org => teams: Team, Team => projects: Project, Project => keys: Key);

impl Node for Key {
    type Child = Self;
    const CHILDREN: &str = "";
    fn split(self) -> (Option<Limits>, Named<Self>) {
        (self.limits, None)
    }
}

/// Merges the files into one list of declarations. Parents come before their children.
pub fn read_manifest(files: &[ResourceFile]) -> Result<Vec<Declaration>, Problems> {
    let mut reader = Reader::default();
    for file in files {
        let mut has_org = false;
        for document in &yaml::documents(&file.name, &file.bytes)? {
            if document.parse::<Resource>().is_ok() {
                let advice = "is for a resource; give that to `kubectl apply`, or to the controller with -f";
                return Err(document.problem("apiVersion", advice).into());
            }
            let orgs = document.parse::<Manifest>()?.orgs;
            has_org |= orgs.as_ref().is_some_and(|orgs| !orgs.is_empty());
            reader.read(&file.name, document, None, "orgs", orgs);
        }
        if !has_org {
            reader.problems.push(Problem::in_file(&file.name, "declares no org under `orgs`"));
        }
    }
    let declaration = |(path, node): (Path, Declared)| {
        let stated = node.limits.map(|(limits, _)| limits);
        Declaration { path, limits: if node.lists_children { stated } else { Some(stated.unwrap_or_default()) } }
    };
    Problems(reader.problems).or(reader.declared.into_iter().map(declaration).collect())
}

#[derive(Deserialize)]
struct Resource {
    #[serde(rename = "apiVersion")]
    _api_version: String,
}

#[derive(Default)]
struct Reader {
    declared: BTreeMap<Path, Declared>,
    problems: Vec<Problem>,
}

/// What all files say of one path.
#[derive(Default)]
struct Declared {
    /// The limits, and the name of the file that states them.
    limits: Option<(Limits, String)>,
    /// Whether the scope has a list of children, even an empty one. This is always true of an org, since every team's
    /// file names it.
    lists_children: bool,
}

impl Reader {
    fn read<N: Node>(&mut self, file: &str, document: &Document, parent: Option<&Path>, list: &str, nodes: Named<N>) {
        for (name, node) in nodes.into_iter().flatten() {
            let field = format!("{list}.{name}");
            let (limits, children) = node.unwrap_or_default().split();
            let path = match Path::below(parent, &name) {
                Ok(path) => path,
                Err(why) => {
                    self.report(document, &field, why);
                    continue;
                }
            };
            if let Some((limit, why)) = limits.as_ref().and_then(Limits::first_error) {
                self.report(document, &format!("{field}.limits.{limit}"), why);
            }
            let declared = self.declared.entry(path.clone()).or_default();
            declared.lists_children |= children.is_some() || parent.is_none();
            match (&declared.limits, limits) {
                (Some((first, first_file)), Some(second)) if *first != second => {
                    let why = format!("is declared twice, and differs from that in {first_file}");
                    self.report(document, &format!("{field}.limits"), why);
                }
                (None, Some(limits)) => declared.limits = Some((limits, file.into())),
                _ => {}
            }
            self.read(file, document, Some(&path), &format!("{field}.{}", N::CHILDREN), children);
        }
    }

    /// Records a problem, up to a limit, since finding each one's line takes a pass over the file.
    fn report(&mut self, document: &Document, field: &str, why: String) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(document.problem(field, why));
        }
    }
}
