//! The path that names an org, a team, a project or a key.

use std::{fmt, str::FromStr, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_NAME_CHARS: usize = 63;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Org,
    Team,
    Project,
    Key,
}

impl Level {
    pub const ALL: [Self; 4] = [Self::Org, Self::Team, Self::Project, Self::Key];

    pub fn name(self) -> &'static str {
        ["org", "team", "project", "key"][self as usize]
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The path of an org, team, project or key: `ORG/TEAM/PROJECT/KEY`, or a prefix of it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Path(Arc<str>);

impl Path {
    /// The path of `name` below `parent`, or of an org.
    pub fn below(parent: Option<&Self>, name: &str) -> Result<Self, String> {
        if name.contains('/') {
            return Err("a name cannot hold `/`".into());
        }
        match parent {
            Some(parent) => format!("{parent}/{name}").parse(),
            None => name.parse(),
        }
    }

    pub fn level(&self) -> Level {
        Level::ALL[self.0.matches('/').count()]
    }

    /// The last of its names.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn parent(&self) -> Option<Self> {
        self.0.rsplit_once('/').map(|(parent, _)| Self(parent.into()))
    }

    /// Whether this path is `other` or lies below it.
    pub fn is_within(&self, other: &Self) -> bool {
        self.0.strip_prefix(&*other.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// The `ORG/TEAM` part of the path. An org's path is returned whole.
    pub fn team(&self) -> &str {
        let text = &**self.text();
        text.match_indices('/').nth(1).map_or(text, |(end, _)| &text[..end])
    }

    pub fn text(&self) -> &Arc<str> {
        &self.0
    }
}

impl FromStr for Path {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.split('/').nth(Level::ALL.len()).is_some() {
            return Err("a path has at most four names: ORG/TEAM/PROJECT/KEY".into());
        }
        // Invisible characters would let two different names look alike.
        let is_invisible = |c: char| {
            c.is_control()
                || (c.is_whitespace() && c != ' ')
                || matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
        };
        for name in text.split('/') {
            if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) {
                return Err(format!("a name must have 1 to {MAX_NAME_CHARS} characters"));
            }
            if name.trim() != name || name.contains(is_invisible) {
                return Err("a name cannot hold invisible characters, or start or end with a space".into());
            }
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for Path {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_one_to_four_visible_names() {
        let path = |text: &str| text.parse::<Path>();
        assert_eq!(path("acme/Équipe R&D").unwrap().level(), Level::Team);
        assert!(path("a/b/c").unwrap().is_within(&path("a/b").unwrap()));
        assert!(!path("a/bc").unwrap().is_within(&path("a/b").unwrap()));
        for text in ["", "a/", "/a", "a/b/c/d/e", "a /b", "a\nb", "a\u{200b}", "a\u{a0}b", &"n".repeat(64)] {
            assert!(path(text).is_err(), "{text:?}");
        }
    }
}
