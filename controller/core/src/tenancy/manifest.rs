//! The tenancy tree as a file.

use std::collections::{BTreeMap, BTreeSet};

use llmgw_config::{
    Problem, Problems,
    yaml::{self, Document},
};
use llmgw_tenancy::{Limits, Path};
use serde::{Deserialize, Serialize};

const MAX_PROBLEMS: usize = 50;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Declaration {
    pub path: Path,
    pub limits: Limits,
}

/// A name with nothing after it is null.
type Named<T> = Option<BTreeMap<String, Option<T>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    orgs: Named<Org>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Org {
    limits: Option<Limits>,
    teams: Named<Team>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Team {
    limits: Option<Limits>,
    projects: Named<Project>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Project {
    limits: Option<Limits>,
    keys: Named<Key>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Key {
    limits: Option<Limits>,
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

/// Parents come before their children.
pub fn read_manifest(file: &str, bytes: &[u8]) -> Result<Vec<Declaration>, Problems> {
    let mut reader = Reader::default();
    for document in &yaml::documents(file, bytes)? {
        reader.read(document, None, "orgs", document.parse::<Manifest>()?.orgs);
    }
    if reader.declared.is_empty() && reader.problems.is_empty() {
        reader.problems.push(Problem::in_file(file, "declares no org under `orgs`"));
    }
    Problems(reader.problems).or(reader.declared)
}

#[derive(Default)]
struct Reader {
    declared: Vec<Declaration>,
    seen: BTreeSet<Path>,
    problems: Vec<Problem>,
}

impl Reader {
    fn read<N: Node>(&mut self, document: &Document, parent: Option<&Path>, list: &str, nodes: Named<N>) {
        for (name, node) in nodes.into_iter().flatten() {
            let (field, (limits, children)) = (format!("{list}.{name}"), node.unwrap_or_default().split());
            let limits = limits.unwrap_or_default();
            let mistake = limits.mistake().map(|(limit, why)| (format!("{field}.limits.{limit}"), why));
            match (Path::below(parent, &name), mistake) {
                (Err(why), _) => self.complain(document, &field, why),
                (_, Some((field, why))) => self.complain(document, &field, why),
                (Ok(path), _) if !self.seen.insert(path.clone()) => {
                    self.complain(document, &field, "is declared twice".into())
                }
                (Ok(path), _) => {
                    self.declared.push(Declaration { path: path.clone(), limits });
                    self.read(document, Some(&path), &format!("{field}.{}", N::CHILDREN), children);
                }
            }
        }
    }

    /// Finding a mistake's line takes a pass over the file.
    fn complain(&mut self, document: &Document, field: &str, why: String) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(document.problem(field, why));
        }
    }
}
