//! Splices changes into a body. Every other byte stays as it was, because key order changes what a model writes.

use std::ops::Range;

use super::body::{Request, Role};
use crate::{
    Api,
    json::{Cursor, Kind},
};

const INCLUDE_USAGE: &str = r#""include_usage":true"#;

#[derive(Debug, Clone, Copy, Default)]
pub struct Rewrite<'a> {
    /// The name by which the chosen engine knows the model.
    pub model: &'a str,
    pub inject_usage: bool,
    /// The band, as the engine counts priority.
    pub priority: Option<i32>,
    pub salt: Option<u64>,
    /// Further JSON members, each after a comma.
    pub more: &'a str,
}

/// A salt as engines are told it.
pub fn salt_text(salt: u64) -> String {
    format!("{salt:016x}")
}

impl Request {
    pub(crate) fn asks_for_usage(&self) -> bool {
        let options = self.fields.iter().find(|field| field.role == Role::StreamOptions);
        options.is_some_and(|field| with_usage(&self.bytes[field.value_start..field.span.end]).is_none())
    }

    /// The body for the engine, and whether it asks for usage that the client did not ask for.
    pub fn into_engine_body(self, rewrite: Rewrite<'_>) -> (Vec<u8>, bool) {
        let wants_usage = rewrite.inject_usage && self.stream && matches!(self.api, Api::Chat | Api::Completions);
        let options = self.fields.iter().find(|field| field.role == Role::StreamOptions);
        let old_options = options.map_or(&b"null"[..], |field| &self.bytes[field.value_start..field.span.end]);
        let new_options = wants_usage.then(|| with_usage(old_options)).flatten();
        let new_model = (self.model != rewrite.model).then(|| serde_json::Value::from(rewrite.model).to_string());
        let is_clean = self.fields.iter().all(|field| field.role != Role::Steering) && rewrite.more.is_empty();
        let (Some(first), Some(last)) = (self.fields.first(), self.fields.last()) else { return (self.bytes, false) };
        let salt = rewrite.salt.filter(|_| self.api.generates());
        if is_clean && new_options.is_none() && new_model.is_none() && rewrite.priority.is_none() && salt.is_none() {
            return (self.bytes, false);
        }

        // The largest field, which is the prompt, stays in its buffer. What stands around it is written anew.
        let others = self.fields.iter().filter(|field| field.role == Role::Other);
        let largest = others.map(|field| field.span.clone()).max_by_key(Range::len).unwrap_or_default();
        let (mut before_largest, mut body) = (Vec::new(), Vec::with_capacity(256));
        body.extend_from_slice(&self.bytes[..first.span.start]);
        let (mut previous_end, mut kept_any) = (first.span.start, false);
        for field in &self.fields {
            let separator = &self.bytes[previous_end..field.span.start];
            previous_end = field.span.end;
            let new_value = match field.role {
                Role::Steering => continue,
                Role::Model => new_model.as_deref(),
                Role::StreamOptions => new_options.as_deref(),
                Role::Other => None,
            };
            if std::mem::replace(&mut kept_any, true) {
                body.extend_from_slice(separator);
            }
            if field.span == largest {
                before_largest = std::mem::take(&mut body);
                continue;
            }
            body.extend_from_slice(&self.bytes[field.span.start..field.value_start]);
            body.extend_from_slice(new_value.map_or(&self.bytes[field.value_start..field.span.end], str::as_bytes));
        }
        if let (None, Some(value)) = (options, &new_options) {
            body.extend_from_slice(br#","stream_options":"#);
            body.extend_from_slice(value.as_bytes());
        }
        if let Some(priority) = rewrite.priority {
            body.extend_from_slice(format!(r#","priority":{priority}"#).as_bytes());
        }
        if let Some(salt) = salt {
            body.extend_from_slice(format!(r#","cache_salt":"{}""#, salt_text(salt)).as_bytes());
        }
        body.extend_from_slice(rewrite.more.as_bytes());
        body.extend_from_slice(&self.bytes[last.span.end..]);
        let mut bytes = self.bytes;
        bytes.truncate(largest.end);
        bytes.reserve_exact(before_largest.len().saturating_sub(largest.start) + body.len());
        bytes.splice(..largest.start, before_largest);
        bytes.extend_from_slice(&body);
        (bytes, new_options.is_some())
    }
}

/// `None` when the options ask for usage already, or are of a type that the engine should reject.
fn with_usage(options: &[u8]) -> Option<String> {
    let options = std::str::from_utf8(options).ok()?;
    let mut cursor = Cursor::new(if options == "null" { "{}" } else { options });
    if cursor.peek() != Kind::Object {
        return None;
    }
    let (mut result, mut asked) = (String::from("{"), false);
    let read = cursor.object(|cursor, key, start| {
        let value = cursor.raw_value()?;
        match key.decoded().as_ref() {
            "include_usage" => asked = value == "true",
            // Idle without include_usage; with ours, it would put usage into every event.
            "continuous_usage_stats" => {}
            _ => result.extend([&options[start..cursor.position()], ","]),
        }
        Ok(())
    });
    (read.is_ok() && !asked).then(|| result + INCLUDE_USAGE + "}")
}
