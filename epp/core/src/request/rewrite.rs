//! Splices changes into a request body. All other bytes stay as they were, because the order of JSON keys can change
//! the model's output.

use std::{fmt::Write, ops::Range};

use llmgw_config::engine_traits::{CacheSalt, RunningUsage};
use llmgw_fleet::parameters::{CAP_FIELDS, Parameters};
use serde_json::Value;

use super::{
    AddedFields,
    body::{Field, FieldRole, Request, count_of, is_true},
    isolation::{PromptCache, kwargs_without_text, salt_text, salted_media_id, salted_system},
    output_cap::{cap_of, lower_thinking, own_field},
};
use crate::{
    Api,
    dispatch::Grant,
    json::{Cursor, Kind},
};

/// The changes to make to a request body for the chosen engine.
#[derive(Debug, Clone, Copy, Default)]
pub struct Rewrite<'a> {
    /// The name by which the chosen engine knows the model.
    pub model: &'a str,
    pub usage: UsageReports,
    /// The request's band, converted to the engine's `priority` value.
    pub priority: Option<i32>,
    pub salt: Option<u64>,
    pub media_salt: Option<u64>,
    /// Whether the engines also accept a salt for embeddings and rerank.
    pub salts_pooling: bool,
    pub prompt_cache: PromptCache,
    /// The gateway's output cap. It replaces any higher cap in the body, and is added if the body has none.
    pub output_cap: Option<u64>,
    pub is_for_provider: bool,
    /// Whether the provider must be told not to store the response.
    pub forbids_store: bool,
    /// The Model's default and maximum parameters. Their output cap is already included in `output_cap`.
    pub parameters: Option<&'a Parameters>,
    /// The additions to omit, because the provider has rejected them.
    pub omitted: AddedFields,
    /// More JSON members to append to the body, each preceded by a comma.
    pub more: &'a str,
}

/// What an engine is asked to report in a chat or completions stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum UsageReports {
    #[default]
    Unasked,
    /// Usage at the end, which is all that providers offer.
    Final,
    /// Also usage in every chunk, as vLLM and SGLang give it.
    Running,
    /// Also llama.cpp's `timings` in every chunk.
    Timings,
}

/// The parts of a response that only the gateway asked for, and that the client must not see.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Withheld {
    pub final_usage: bool,
    pub running_usage: bool,
    pub timings: bool,
    /// The engine is asked for a stream although the client did not ask for one. The events are assembled into a
    /// non-streaming response.
    pub stream: bool,
}

impl<'a> Rewrite<'a> {
    pub fn of(grant: &'a Grant, asks_for_usage: bool, output_cap: Option<u64>) -> Self {
        let replica = &grant.replicas[0];
        let usage = match replica.engine.traits().running_usage {
            _ if !asks_for_usage || grant.refused_additions.usage_option => UsageReports::Unasked,
            _ if replica.provider.is_some() => UsageReports::Final,
            RunningUsage::ContinuousUsageStats => UsageReports::Running,
            RunningUsage::TimingsPerToken => UsageReports::Timings,
        };
        Self {
            model: &grant.engine_model,
            usage,
            priority: grant.engine_priority,
            salt: grant.salt,
            media_salt: grant.media_salt,
            salts_pooling: grant
                .replicas
                .iter()
                .any(|replica| replica.engine.traits().cache_salt == CacheSalt::AllRoutes),
            prompt_cache: grant.prompt_cache,
            output_cap,
            is_for_provider: replica.provider.is_some(),
            forbids_store: replica.provider.as_ref().is_some_and(|provider| !provider.may_store),
            parameters: Some(&grant.parameters),
            omitted: grant.refused_additions,
            more: grant.handoff.as_ref().map_or("", |handoff| &handoff.fields),
        }
    }
}

/// New values for a body's members, and members to add at its end.
#[derive(Default)]
struct Changes {
    /// New values, each with the index of its member in the body.
    replaced: Vec<(usize, String)>,
    appended: String,
}

impl Changes {
    /// Replaces the member at `index`, or appends a new one if the body lacks it.
    fn set(&mut self, index: Option<usize>, name: &str, value: String) {
        match index {
            Some(index) => self.replaced.push((index, value)),
            None => self.append(name, value),
        }
    }

    fn replacement(&self, index: usize) -> Option<&str> {
        self.replaced.iter().find(|(changed, _)| *changed == index).map(|(_, value)| value.as_str())
    }

    fn append(&mut self, name: &str, value: impl std::fmt::Display) {
        let _ = write!(self.appended, r#","{name}":{value}"#);
    }
}

impl Request {
    pub(crate) fn asks_for_usage(&self) -> bool {
        self.stream_options().is_some_and(|options| options.include_usage)
    }

    /// The body for the engine, and what its response will hold that the client did not ask for.
    pub fn into_engine_body(mut self, rewrite: Rewrite<'_>) -> (Vec<u8>, Withheld) {
        if let Some(form) = &self.form {
            return (form.write(&self.bytes, rewrite.model), Withheld::default());
        }
        if let Some(salt) = rewrite.media_salt.filter(|_| !self.media_ids.is_empty()) {
            self.salt_media_ids(salt);
        }
        let mut changes = Changes::default();
        if self.model != rewrite.model {
            self.set(&mut changes, FieldRole::Model, "model", Value::from(rewrite.model).to_string());
        }
        if !self.api.runs_model() {
            return (self.splice(&changes), Withheld::default());
        }
        let additions = self.additions(rewrite);
        let withheld = self.ask_for_usage(&mut changes, rewrite.usage);
        if let Some(cap) = rewrite.output_cap {
            self.lower_caps(&mut changes, cap, additions.completion_cap);
        }
        if additions.store || (rewrite.forbids_store && self.field("store").is_some_and(|store| store != "null")) {
            changes.set(self.index_of("store"), "store", "false".into());
        }
        if let Some(priority) = rewrite.priority {
            changes.append("priority", priority);
        }
        if let Some(salt) = rewrite.salt.filter(|_| self.api.generates() || rewrite.salts_pooling) {
            changes.append("cache_salt", format_args!(r#""{}""#, salt_text(salt)));
        }
        if rewrite.prompt_cache == PromptCache::Shared {
            self.avoid_prompt_cache(&mut changes, rewrite.salt);
        }
        if let Some(parameters) = rewrite.parameters {
            self.apply_maximums(&mut changes, parameters);
            for (name, value) in self.missing_defaults(parameters).filter(|_| !rewrite.omitted.defaults) {
                changes.set(self.index_of(name), name, value.to_string());
            }
        }
        changes.appended += rewrite.more;
        (self.splice(&changes), withheld)
    }

    /// Returns the fields that `rewrite` adds to this request for a provider.
    pub fn additions(&self, rewrite: Rewrite<'_>) -> AddedFields {
        if !rewrite.is_for_provider || !self.api.runs_model() {
            return AddedFields::default();
        }
        let is_counted_stream = self.stream && matches!(self.api, Api::Chat | Api::Completions);
        let lacks_cap = self.api == Api::Chat && self.text_of(FieldRole::Cap { is_own: true }).is_none();
        // The Responses API stores responses by default.
        let is_stored = self.api == Api::Responses && self.field("store").is_none_or(|store| store == "null");
        let lacks_default =
            rewrite.parameters.is_some_and(|parameters| self.missing_defaults(parameters).next().is_some());
        AddedFields {
            usage_option: is_counted_stream && rewrite.usage != UsageReports::Unasked && !self.asks_for_usage(),
            completion_cap: lacks_cap && rewrite.output_cap.is_some() && !rewrite.omitted.completion_cap,
            store: is_stored && rewrite.forbids_store && !rewrite.omitted.store,
            defaults: lacks_default && !rewrite.omitted.defaults,
        }
    }

    fn missing_defaults<'a>(&self, parameters: &'a Parameters) -> impl Iterator<Item = (&'a String, &'a Value)> {
        let is_missing = |name: &str| self.field(name).is_none_or(|value| value == "null");
        parameters.defaults.iter().filter(move |(name, _)| !CAP_FIELDS.contains(&name.as_str()) && is_missing(name))
    }

    fn apply_maximums(&self, changes: &mut Changes, parameters: &Parameters) {
        for (name, maximum) in parameters.maximums.iter().filter(|(name, _)| !CAP_FIELDS.contains(&name.as_str())) {
            let Some(value) = self.field(name).filter(|value| !matches!(*value, "null" | "true" | "false")) else {
                continue;
            };
            // An engine may parse a number from text that the gateway cannot parse.
            let is_within = value.trim_matches('"').trim().parse().is_ok_and(|number: f64| number <= *maximum);
            if !is_within {
                changes.set(self.index_of(name), name, maximum.to_string());
            }
        }
    }

    /// Salts the media parts' ids. They are nested inside fields, so the body is rebuilt and the fields' offsets are
    /// updated.
    fn salt_media_ids(&mut self, salt: u64) {
        let mut bytes = Vec::with_capacity(self.bytes.len());
        // Each pair is the offset at which a media id ends in the old body and in the new body.
        let mut ends = vec![(0, 0)];
        let mut copied = 0;
        // An id that is nested inside another id is replaced along with the outer id.
        for id in std::mem::take(&mut self.media_ids) {
            if id.start >= copied {
                bytes.extend_from_slice(&self.bytes[copied..id.start]);
                bytes.extend_from_slice(salted_media_id(&self.bytes[id.clone()], salt).as_bytes());
                copied = id.end;
                ends.push((id.end, bytes.len()));
            }
        }
        bytes.extend_from_slice(&self.bytes[copied..]);
        self.bytes = bytes;

        let moved = |position: usize| {
            let (old_end, new_end) = ends[ends.partition_point(|(old_end, _)| *old_end <= position) - 1];
            new_end + (position - old_end)
        };
        for field in &mut self.fields {
            field.span = moved(field.span.start)..moved(field.span.end);
            field.value_start = moved(field.value_start);
        }
    }

    fn avoid_prompt_cache(&self, changes: &mut Changes, salt: Option<u64>) {
        let value_at = |index: usize| self.value_of(&self.fields[index]);
        if self.api != Api::Messages {
            return changes.set(self.index_of("cache_prompt"), "cache_prompt", "false".into());
        }
        let system = self.index_of("system");
        changes.set(system, "system", salted_system(system.map(value_at), salt));
        if let Some(index) = self.index_of("chat_template_kwargs") {
            changes.replaced.push((index, kwargs_without_text(value_at(index))));
        }
    }

    fn ask_for_usage(&self, changes: &mut Changes, reports: UsageReports) -> Withheld {
        // llama.cpp's non-streaming response has the token counts of only one sequence, so several need a stream.
        let needs_stream = !self.stream && self.sequences > 1 && reports == UsageReports::Timings;
        let can_report = matches!(self.api, Api::Chat | Api::Completions) && (self.stream || needs_stream);
        if reports == UsageReports::Unasked || !can_report {
            return Withheld::default();
        }
        let Some(options) = self.stream_options() else { return Withheld::default() };
        let withheld = Withheld {
            final_usage: !options.include_usage,
            running_usage: reports == UsageReports::Running && !options.continuous_usage,
            timings: reports == UsageReports::Timings && self.text_of(FieldRole::Timings) != Some("true"),
            stream: needs_stream,
        };
        if withheld.stream {
            self.set(changes, FieldRole::Stream, "stream", "true".into());
        }
        if withheld.final_usage || withheld.running_usage {
            let running = if reports == UsageReports::Running { r#","continuous_usage_stats":true"# } else { "" };
            let value = format!(r#"{{{}"include_usage":true{running}}}"#, options.others);
            self.set(changes, FieldRole::StreamOptions, "stream_options", value);
        }
        if withheld.timings {
            self.set(changes, FieldRole::Timings, "timings_per_token", "true".into());
        }
        withheld
    }

    fn lower_caps(&self, changes: &mut Changes, cap: u64, is_completion_cap: bool) {
        for (index, field) in self.fields.iter().enumerate() {
            let count = || count_of(self.value_of(field));
            let must_change = match field.role {
                FieldRole::Cap { is_own: false } if self.value_of(field) == "null" => false,
                FieldRole::Cap { .. } => cap_of(self.value_of(field), self.api).is_none_or(|requested| requested > cap),
                FieldRole::MinTokens => count().is_some_and(|least| least > cap),
                _ => false,
            };
            if must_change {
                changes.replaced.push((index, cap.to_string()));
            } else if field.role == FieldRole::Thinking
                && let Some(value) = lower_thinking(self.value_of(field), cap)
            {
                changes.replaced.push((index, value));
            }
        }
        if self.text_of(FieldRole::Cap { is_own: true }).is_none() {
            changes.append(if is_completion_cap { "max_completion_tokens" } else { own_field(self.api) }, cap);
        }
    }

    fn set(&self, changes: &mut Changes, role: FieldRole, name: &str, value: String) {
        changes.set(self.fields.iter().position(|field| field.role == role), name, value);
    }

    fn text_of(&self, role: FieldRole) -> Option<&str> {
        self.fields.iter().find(|field| field.role == role).map(|field| self.value_of(field))
    }

    /// Returns `None` if `stream_options` has a type that the engine should reject.
    fn stream_options(&self) -> Option<StreamOptions> {
        match self.text_of(FieldRole::StreamOptions) {
            None | Some("null") => Some(StreamOptions::default()),
            Some(text) => StreamOptions::read(text),
        }
    }

    /// Applies `changes` to the body, and removes the steering fields (see `is_steering_field`), which clients may not
    /// set.
    fn splice(self, changes: &Changes) -> Vec<u8> {
        let (Some(first), Some(last)) = (self.fields.first(), self.fields.last()) else { return self.bytes };
        let has_steering = self.fields.iter().any(|field| field.role == FieldRole::Steering);
        if !has_steering && changes.replaced.is_empty() && changes.appended.is_empty() {
            return self.bytes;
        }

        // The largest unchanged field, usually the prompt, stays in its buffer. Only the text around it is rebuilt.
        let is_kept =
            |(index, field): &(usize, &Field)| field.role == FieldRole::Other && changes.replacement(*index).is_none();
        let kept = self.fields.iter().enumerate().filter(is_kept);
        let largest = kept.map(|(_, field)| field.span.clone()).max_by_key(Range::len).unwrap_or_default();
        let mut before_largest = Vec::new();
        let mut written = Vec::with_capacity(256);
        written.extend_from_slice(&self.bytes[..first.span.start]);
        let mut previous_end = first.span.start;
        let mut kept_any = false;
        for (index, field) in self.fields.iter().enumerate() {
            let separator = &self.bytes[previous_end..field.span.start];
            previous_end = field.span.end;
            if field.role == FieldRole::Steering {
                continue;
            }
            if kept_any {
                written.extend_from_slice(separator);
            }
            kept_any = true;
            if field.span == largest {
                before_largest = std::mem::take(&mut written);
            } else if let Some(value) = changes.replacement(index) {
                written.extend_from_slice(&self.bytes[field.span.start..field.value_start]);
                written.extend_from_slice(value.as_bytes());
            } else {
                written.extend_from_slice(&self.bytes[field.span.clone()]);
            }
        }
        written.extend_from_slice(changes.appended.as_bytes());
        written.extend_from_slice(&self.bytes[last.span.end..]);

        let mut bytes = self.bytes;
        bytes.truncate(largest.end);
        bytes.reserve_exact(before_largest.len().saturating_sub(largest.start) + written.len());
        bytes.splice(..largest.start, before_largest);
        bytes.extend_from_slice(&written);
        bytes
    }
}

#[derive(Default)]
struct StreamOptions {
    include_usage: bool,
    continuous_usage: bool,
    /// The other members, each followed by a comma.
    others: String,
}

impl StreamOptions {
    fn read(text: &str) -> Option<Self> {
        let mut cursor = Cursor::new(text);
        if cursor.peek() != Kind::Object {
            return None;
        }
        let mut options = Self::default();
        let read = cursor.object(|cursor, key, start| {
            let is_on = is_true(cursor.raw_value()?);
            match key.decoded().as_ref() {
                "include_usage" => options.include_usage = is_on,
                "continuous_usage_stats" => options.continuous_usage = is_on,
                _ => options.others.extend([&text[start..cursor.position()], ","]),
            }
            Ok(())
        });
        read.ok().map(|()| options)
    }
}
