//! A JWT's claims, flattened for matching against token rules.

use llmgw_config::Wildcard;
use llmgw_tenancy::TokenRule;
use serde_json::{Map, Value};

use super::TokenError;

const MAX_VALUES: usize = 1024;
/// Limits the size of the flattened claims, in which a list's name is repeated for each of its values.
const MAX_BYTES: usize = 128 << 10;

/// A JWT's claims as name-value pairs. A nested claim is named `outer/inner`, and a list has one pair for each value.
#[derive(Debug, Default)]
pub struct Claims {
    pairs: Vec<(Box<str>, Box<str>)>,
    /// The memory that the pairs use.
    pub(super) bytes: usize,
}

impl Claims {
    pub(super) fn of(payload: Map<String, Value>) -> Result<Self, TokenError> {
        let mut claims = Self::default();
        for (name, value) in payload {
            claims.add(&name, value)?;
        }
        Ok(claims)
    }

    fn add(&mut self, name: &str, value: Value) -> Result<(), TokenError> {
        let text = match value {
            Value::Null => return Ok(()),
            Value::Array(items) => {
                for item in items {
                    self.add(name, item)?;
                }
                return Ok(());
            }
            Value::Object(members) => {
                for (inner, value) in members {
                    self.add(&format!("{name}/{inner}"), value)?;
                }
                return Ok(());
            }
            Value::String(text) => text,
            other => other.to_string(),
        };
        self.bytes += name.len() + text.len() + 2 * size_of::<Box<str>>();
        self.pairs.push((name.into(), text.into()));
        if self.pairs.len() > MAX_VALUES || self.bytes > MAX_BYTES { Err(TokenError::TooLarge) } else { Ok(()) }
    }

    pub(super) fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.pairs.iter().map(|(name, value)| (&**name, &**value))
    }

    pub(super) fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.pairs().filter(move |(claim, _)| *claim == name).map(|(_, value)| value)
    }

    pub fn subject(&self) -> &str {
        self.values("sub").next().unwrap_or_default()
    }

    pub(super) fn satisfy(&self, rule: &TokenRule) -> bool {
        rule.claims.iter().all(|(name, wanted)| match Wildcard::of(wanted) {
            Some(pattern) => self.values(name).any(|value| pattern.matches(value)),
            None => self.values(name).any(|value| value == wanted),
        })
    }
}
