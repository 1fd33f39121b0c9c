//! The fields that multiply an engine's work, and their bounds.

use llmgw_config::settings::Limits;
use llmgw_fleet::parameters::{CHOICE_FIELDS, Parameters};

use super::{Request, body::count_of};
use crate::{
    Api, Error,
    json::{Cursor, Kind},
};

/// The fields that make an engine rank, decode and send alternatives for every token. A list counts by its length.
const LOGPROB_FIELDS: [&str; 7] = [
    "top_logprobs",
    "logprobs",
    "prompt_logprobs",
    "n_probs",
    "top_logprobs_num",
    "logprob_token_ids",
    "token_ids_logprob",
];

/// The largest value that a request gives to one kind of field.
#[derive(Debug, Clone, Copy)]
pub(super) struct Largest {
    pub(super) count: u64,
    field: &'static str,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Multipliers {
    pub(super) choices: Largest,
    logprobs: Largest,
}

impl Default for Multipliers {
    fn default() -> Self {
        Self { choices: Largest { count: 1, field: "prompt" }, logprobs: Largest { count: 0, field: "logprobs" } }
    }
}

impl Multipliers {
    /// Returns false, and consumes nothing, if the field is not a multiplier.
    pub(super) fn read(&mut self, name: &str, api: Api, cursor: &mut Cursor<'_>) -> Result<bool, Error> {
        let among = |fields: &[&'static str]| fields.iter().copied().find(|field| *field == name);
        // On the other APIs, engines ignore `n` and similar fields.
        let takes_choices = matches!(api, Api::Chat | Api::Completions | Api::Responses);
        let (largest, field) = match (among(&CHOICE_FIELDS), among(&LOGPROB_FIELDS)) {
            (Some(field), _) if takes_choices => (&mut self.choices, field),
            (_, Some(field)) => (&mut self.logprobs, field),
            _ => return Ok(false),
        };
        let count = read_count(field, cursor)?;
        if count > largest.count {
            *largest = Largest { count, field };
        }
        Ok(true)
    }
}

/// Parses a count. Text such as `"1_000"` is rejected, because an engine might parse it as a number. Other odd values
/// are left for the engine to validate.
fn read_count(field: &'static str, cursor: &mut Cursor<'_>) -> Result<u64, Error> {
    if cursor.peek() == Kind::Array {
        return length_of_list(cursor);
    }
    let value = cursor.raw_value()?;
    match value.trim_matches('"').trim() {
        // To an engine, -1 means the whole vocabulary.
        negative if negative.starts_with('-') => Ok(u64::MAX),
        text if value.starts_with('"') && text.contains(char::is_numeric) => {
            count_of(value).ok_or(Error::NotACount(field))
        }
        _ => Ok(count_of(value).unwrap_or(0)),
    }
}

pub(super) fn length_of_list(cursor: &mut Cursor<'_>) -> Result<u64, Error> {
    let mut length = 0;
    cursor.array(|cursor| {
        length += 1;
        cursor.skip()
    })?;
    Ok(length)
}

impl Request {
    pub fn check_multipliers(&self, limits: &Limits) -> Result<(), Error> {
        let Multipliers { choices, logprobs } = self.multipliers;
        let within = |count: u64, limit: u32, what, setting, param| {
            if count <= limit.into() { Ok(()) } else { Err(Error::TooMany { what, limit, setting, param }) }
        };
        match self.api {
            Api::Embeddings => within(self.prompts, limits.max_inputs, "inputs", "maxInputs", "input"),
            Api::Rerank => within(self.prompts, limits.max_inputs, "documents", "maxInputs", "documents"),
            _ => {
                within(self.all_sequences(), limits.max_sequences, "answers", "maxSequences", choices.field)?;
                within(logprobs.count, limits.max_logprobs, "alternatives for a token", "maxLogprobs", logprobs.field)
            }
        }
    }

    /// Lowers the request's count of choices to the Model's maximum, which the rewritten body will be held to.
    pub fn limit_choices(&mut self, parameters: &Parameters) {
        let choices = &mut self.multipliers.choices;
        if let Some(maximum) = parameters.maximums.get(choices.field).filter(|_| self.api.generates()) {
            choices.count = choices.count.min(*maximum as u64).max(1);
            self.sequences = self.all_sequences().min(self.sequences.into()) as u32;
        }
    }

    /// The number of prompts times the number of choices.
    pub(crate) fn all_sequences(&self) -> u64 {
        self.prompts.saturating_mul(self.multipliers.choices.count)
    }
}
