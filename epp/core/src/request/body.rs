//! Parses and validates a request body, and extracts what routing and limits need from it.

use std::ops::Range;

use llmgw_fleet::parameters::{CAP_FIELDS, is_steering_field};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Caller, Rewrite,
    audio::{self, AUDIO_TOKENS_PER_SECOND, Form},
    first_message::hash_of_first_user_message,
    multipliers::{Multipliers, length_of_list},
    output_cap::{OutputCap, is_own_field},
    prompt::{Prompt, Section, StringKind, TOKENS_PER_MEDIA_PART},
    unpriced,
};
use crate::{
    Api, Error,
    dispatch::Demand,
    error::excerpt,
    json::{Cursor, Kind},
    kv::Tokens,
    prefix::{BYTES_PER_TOKEN, Prefix},
};

const MAX_FIELDS: usize = 256;
const MAX_SEQUENCES: u64 = 4096;
/// The size limit for `/tokenize` calls. An engine tokenizes all that it is sent, even after the caller disconnects.
const MAX_TOKENIZED_BYTES: usize = 1 << 20;
const PROMPT_FIELDS: [&str; 11] = [
    "messages",
    "prompt",
    "prompt_embeds",
    "input_ids",
    "input",
    "system",
    "instructions",
    "query",
    "suffix",
    "documents",
    "functions",
];
/// An upper bound on the tokens that a chat template adds to a prompt.
const MAX_TEMPLATE_TOKENS: u64 = 512;
/// Engines work through audio in windows of 30 s.
const AUDIO_WINDOW_TOKENS: u64 = 30 * AUDIO_TOKENS_PER_SECOND;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// An inference request: the client's body, and the few properties that the gateway extracts from it.
#[derive(Debug, Clone)]
pub struct Request {
    pub api: Api,
    pub model: String,
    pub stream: bool,
    /// The prompt's length in tokens. It is an estimate unless the prompt consists of token ids.
    pub prompt_tokens: u64,
    /// The number of sequences that the engine will run for the request: prompts times `n`.
    pub sequences: u32,
    pub(super) multipliers: Multipliers,
    pub(crate) output_cap: OutputCap,
    pub(crate) prompts: u64,
    media_parts: u64,
    /// The byte ranges of the media parts' `uuid` values, in order.
    pub(super) media_ids: Vec<Range<usize>>,
    prefix: Prefix,
    tokens: Option<Tokens>,
    /// A hash of the field that best identifies a conversation or a user.
    session: Option<u64>,
    /// The JSON body or, for a multipart form, the audio file.
    pub(super) bytes: Vec<u8>,
    pub(super) fields: Vec<Field>,
    pub(super) form: Option<Box<Form>>,
}

/// The position of a top-level member of the JSON body.
#[derive(Debug, Clone)]
pub(super) struct Field {
    pub(super) role: FieldRole,
    /// From the key's opening quote to the end of the value.
    pub(super) span: Range<usize>,
    pub(super) value_start: usize,
    pub(super) name_hash: u64,
}

/// What a top-level field means to the code that rewrites the body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FieldRole {
    Model,
    Stream,
    StreamOptions,
    /// llama.cpp's `timings_per_token`.
    Timings,
    /// An output cap. `is_own` is set if the field belongs to the request's API, rather than to another API or engine.
    Cap {
        is_own: bool,
    },
    MinTokens,
    Thinking,
    Steering,
    Other,
}

impl Request {
    pub fn read(api: Api, mut bytes: Vec<u8>, allowed_media_hosts: &[String]) -> Result<Self, Error> {
        if bytes.starts_with(BYTE_ORDER_MARK) {
            bytes.drain(..BYTE_ORDER_MARK.len());
        }
        let text = simdutf8::compat::from_utf8(&bytes)
            .map_err(|error| Error::InvalidJson { reason: "invalid UTF-8", offset: error.valid_up_to() })?;
        let mut cursor = Cursor::new(text);
        if cursor.peek() != Kind::Object {
            cursor.skip()?;
            return Err(Error::InvalidRequest("The request body must be a JSON object."));
        }

        let mut parser = BodyParser {
            api,
            prompt: Prompt::new(allowed_media_hosts),
            model: None,
            sessions: [None; 2],
            stream: false,
            prompts: 1,
            multipliers: Multipliers::default(),
            query_tokens: 0,
            output_cap: OutputCap::default(),
        };
        let mut fields: Vec<Field> = Vec::with_capacity(8);
        cursor.object(|cursor, key, start| {
            let name = key.decoded();
            let name_hash = xxh3_64(name.as_bytes());
            // JSON parsers disagree on which of two duplicate keys wins, so the engine might see a different value.
            if fields.iter().any(|field| field.name_hash == name_hash) {
                return Err(Error::DuplicateField(excerpt(&name)));
            }
            if fields.len() == MAX_FIELDS {
                return Err(Error::InvalidRequest("The request has more than 256 top-level fields."));
            }
            cursor.peek();
            let value_start = cursor.position();
            parser.read_field(&name, cursor)?;
            fields.push(Field { role: role_of(&name, api), span: start..cursor.position(), value_start, name_hash });
            Ok(())
        })?;
        cursor.end()?;
        let sequences = parser.prompts.saturating_mul(parser.multipliers.choices.count);
        let mut media_ids = std::mem::take(&mut parser.prompt.media_ids);
        media_ids.sort_by_key(|span| span.start);

        let mut request = Self {
            api,
            model: parser.model.filter(|model| !model.is_empty()).ok_or(Error::MissingModel)?,
            stream: parser.stream && api.generates(),
            prompt_tokens: parser.prompt.tokens() + parser.query_tokens * (parser.prompts - 1),
            sequences: sequences.clamp(1, MAX_SEQUENCES) as u32,
            multipliers: parser.multipliers,
            output_cap: parser.output_cap,
            prompts: parser.prompts,
            media_parts: parser.prompt.media_parts,
            media_ids,
            prefix: parser.prompt.prefix(),
            tokens: None,
            session: parser.sessions.into_iter().flatten().next(),
            bytes,
            fields,
            form: None,
        };
        if !api.runs_model() {
            request.prompt_tokens = 0;
            request.sequences = 1;
            request.media_parts = 0;
            request.prefix = Prefix::default();
        }
        Ok(request)
    }

    pub fn read_form(api: Api, bytes: Vec<u8>, content_type: &str) -> Result<Self, Error> {
        let (form, audio) = Form::read(bytes, content_type)?;
        let mut multipliers = Multipliers::default();
        if let Some(beams) = form.field("n") {
            multipliers.read("n", Api::Chat, &mut Cursor::new(&Value::from(beams).to_string()))?;
        }
        Ok(Self {
            api,
            model: form.field("model").filter(|model| !model.is_empty()).map(excerpt).ok_or(Error::MissingModel)?,
            stream: form.is_stream(),
            prompt_tokens: audio::estimated_tokens(&audio),
            sequences: 1,
            multipliers,
            output_cap: OutputCap::default(),
            prompts: 1,
            media_parts: 0,
            media_ids: Vec::new(),
            prefix: Prefix::default(),
            tokens: None,
            session: None,
            bytes: audio,
            fields: Vec::new(),
            form: Some(form.into()),
        })
    }

    /// The content type of the body that is sent to the engine.
    pub fn content_type(&self) -> String {
        self.form.as_ref().map_or("application/json".into(), |form| form.content_type())
    }

    /// Returns an id that all turns of a conversation share. A request outside any conversation gets an id of its own.
    pub fn conversation(&self, caller: &Caller) -> u64 {
        let messages = self.field("messages").or(self.field("input")).filter(|_| self.api.generates());
        let by_first_message = || hash_of_first_user_message(messages?);
        let session_hash =
            caller.session.or(self.session).or_else(by_first_message).unwrap_or_else(|| xxh3_64(&self.bytes));
        session_hash ^ xxh3_64(caller.tenant.as_bytes())
    }

    /// The JSON value of a top-level member.
    pub(super) fn field(&self, name: &str) -> Option<&str> {
        self.index_of(name).map(|index| self.value_of(&self.fields[index]))
    }

    pub(super) fn index_of(&self, name: &str) -> Option<usize> {
        let name_hash = xxh3_64(name.as_bytes());
        self.fields.iter().position(|field| field.name_hash == name_hash)
    }

    pub(super) fn value_of(&self, field: &Field) -> &str {
        str::from_utf8(&self.bytes[field.value_start..field.span.end]).unwrap_or_default()
    }

    /// Returns the request's fields and tools for which a provider would charge in addition to tokens.
    fn unpriced(&self) -> Vec<String> {
        let is_used =
            |(name, free): &&(&str, &[&str])| self.field(name).is_some_and(|value| !unpriced::is_free(value, free));
        let fields = unpriced::FIELDS.iter().filter(is_used).map(|(name, _)| name.to_string());
        fields.chain(self.field("tools").into_iter().flat_map(unpriced::hosted_tools)).collect()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn mean_prompt_tokens(&self) -> u64 {
        self.prompt_tokens / self.prompts
    }

    /// A lower estimate for one prompt. Repetitive text, such as indentation, has far fewer tokens than estimated.
    pub(crate) fn least_prompt_tokens(&self) -> u64 {
        if self.tokens.is_some() { self.mean_prompt_tokens() } else { self.mean_prompt_tokens() / 2 }
    }

    /// An upper bound on the prompt's tokens, which assumes one token for each byte.
    pub(crate) fn most_prompt_tokens(&self) -> u64 {
        if self.tokens.is_some() {
            self.prompt_tokens
        } else {
            self.prompt_tokens * BYTES_PER_TOKEN + MAX_TEMPLATE_TOKENS
        }
    }

    /// Describes the request to the dispatcher. A session header takes precedence over the body's fields.
    pub fn demand(&self, caller: Caller) -> Demand {
        let Self { prompt_tokens, sequences, stream, .. } = *self;
        let session_header = caller.session.filter(|_| self.api.runs_model());
        let conversation_id = session_header.map(|id| id ^ xxh3_64(caller.tenant.as_bytes()));
        let caller = Caller { session: caller.session.or(self.session).filter(|_| self.api.runs_model()), ..caller };
        let prefix = caller.salt.map_or_else(|| self.prefix.clone(), |salt| self.prefix.salted(salt));
        let can_be_split = matches!(self.api, Api::Chat | Api::Completions) && sequences == 1;
        Demand {
            unpriced: if caller.allows_external && self.api.runs_model() { self.unpriced() } else { Vec::new() },
            caller,
            prompt_tokens: if self.api.takes_audio() { prompt_tokens.min(AUDIO_WINDOW_TOKENS) } else { prompt_tokens },
            sequences,
            stream,
            prefix,
            tokens: self.tokens.clone(),
            adapter: None,
            api: Some(self.api),
            can_be_split,
            output_cap: if self.api.generates() { self.output_cap.guaranteed() } else { Some(0) },
            conversation_id,
            turn: Default::default(),
        }
    }

    /// Builds the body for an engine's `/tokenize`. Returns `None` unless this is a chat or completions request with a
    /// single prompt, no media and at most `MAX_TOKENIZED_BYTES`.
    pub fn for_tokenizer(&self, model: &str) -> Option<Vec<u8>> {
        let prompt_field = match self.api {
            Api::Chat => "messages",
            Api::Completions => "prompt",
            _ => return None,
        };
        // If the body has a second prompt field, the engine might count the wrong one, or only a part of the prompt.
        let others = PROMPT_FIELDS.map(|name| (name != prompt_field).then(|| xxh3_64(name.as_bytes())));
        let is_plain = self.fields.iter().all(|field| !others.contains(&Some(field.name_hash)))
            && self.media_parts == 0
            && self.prompts == 1
            && self.bytes.len() <= MAX_TOKENIZED_BYTES;
        let rewrite = Rewrite { model, ..Rewrite::default() };
        is_plain.then(|| self.clone().into_engine_body(rewrite).0)
    }

    /// Builds the request that asks an engine for the prompt's length. `model` is the engine's name for the model.
    pub fn for_counting(&self, model: &str) -> Option<(Api, Vec<u8>)> {
        if self.api != Api::Messages {
            return Some((Api::Tokenize, self.for_tokenizer(model)?));
        }
        let mut body = format!(r#"{{"model":{}"#, Value::from(model));
        for name in ["system", "messages", "tools", "tool_choice", "thinking"] {
            if let Some(value) = self.field(name) {
                body += &format!(r#","{name}":{value}"#);
            }
        }
        Some((Api::CountTokens, (body + "}").into_bytes()))
    }

    pub fn set_tokens(&mut self, tokens: Tokens) {
        self.prompt_tokens = tokens.count;
        self.tokens = Some(tokens);
    }

    /// Recounts each media part as `tokens`, in place of `TOKENS_PER_MEDIA_PART`.
    pub fn set_tokens_per_media_part(&mut self, tokens: u32) {
        let parts = std::mem::take(&mut self.media_parts);
        self.prompt_tokens = self.prompt_tokens - parts * TOKENS_PER_MEDIA_PART + parts * u64::from(tokens);
    }
}

fn role_of(name: &str, api: Api) -> FieldRole {
    match name {
        "model" => FieldRole::Model,
        "stream" => FieldRole::Stream,
        "stream_options" => FieldRole::StreamOptions,
        "timings_per_token" => FieldRole::Timings,
        "min_tokens" => FieldRole::MinTokens,
        "thinking" if api == Api::Messages => FieldRole::Thinking,
        _ if CAP_FIELDS.contains(&name) => FieldRole::Cap { is_own: is_own_field(name, api) },
        _ if is_steering_field(name) => FieldRole::Steering,
        _ => FieldRole::Other,
    }
}

/// Collects the request's properties while its top-level fields are parsed.
struct BodyParser<'a> {
    api: Api,
    prompt: Prompt<'a>,
    model: Option<String>,
    /// The session hashes from `prompt_cache_key` and from the user's id.
    sessions: [Option<u64>; 2],
    stream: bool,
    prompts: u64,
    multipliers: Multipliers,
    /// An engine processes a rerank's query once for each document.
    query_tokens: u64,
    output_cap: OutputCap,
}

impl<'a> BodyParser<'a> {
    fn read_field(&mut self, name: &str, cursor: &mut Cursor<'a>) -> Result<(), Error> {
        self.prompt.section = match name {
            "tools" | "functions" => Section::Tools,
            "system" | "instructions" | "query" => Section::Instructions,
            _ => Section::Turns,
        };
        match (name, self.api) {
            ("prompt_cache_key", _) => self.sessions[0] = session_of(cursor)?,
            ("user", _) => self.sessions[1] = session_of(cursor)?,
            ("metadata", Api::Messages) if cursor.peek() == Kind::Object => cursor.object(|cursor, key, _| {
                let session = session_of(cursor)?;
                if key.raw == "user_id" && session.is_some() {
                    self.sessions[1] = session;
                }
                Ok(())
            })?,
            ("model", _) if cursor.peek() == Kind::String => self.model = Some(excerpt(&cursor.string()?.decoded())),
            ("stream", _) => self.stream = is_true(cursor.raw_value()?),
            _ if CAP_FIELDS.contains(&name) => self.output_cap.read(name, self.api, cursor.raw_value()?),
            ("previous_response_id", Api::Responses) => refuse_if_set("previous_response_id", cursor)?,
            ("conversation", Api::Responses) => refuse_if_set("conversation", cursor)?,
            ("background", Api::Responses) => refuse_if_set("background", cursor)?,
            // If the body has several such fields, an engine may use any of them.
            ("prompt", Api::Completions)
            | ("input" | "content", Api::Embeddings)
            | ("documents" | "texts", Api::Rerank) => {
                self.prompts = self.prompts.max(self.prompt.read_batch(cursor)?);
            }
            ("prompt_embeds", Api::Completions) if cursor.peek() == Kind::Array => {
                self.prompts = self.prompts.max(length_of_list(cursor)?);
            }
            ("query", Api::Rerank) => {
                let before = self.prompt.tokens();
                self.prompt.read(cursor, StringKind::Content)?;
                self.query_tokens = self.prompt.tokens() - before;
            }
            ("messages" | "input" | "prompt" | "system" | "instructions" | "query" | "suffix", _) => {
                self.prompt.read(cursor, StringKind::Content)?;
            }
            // These two fields are specific to SGLang and vLLM.
            ("input_ids" | "previous_input_messages", _) => self.prompt.read(cursor, StringKind::Content)?,
            ("tools" | "functions" | "documents" | "chat_template" | "chat_template_kwargs", _) => {
                self.prompt.read(cursor, StringKind::Text)?
            }
            ("image_data" | "video_data" | "audio_data", _) => self.prompt.read(cursor, StringKind::Media)?,
            _ if self.multipliers.read(name, self.api, cursor)? => {}
            _ => cursor.skip()?,
        }
        Ok(())
    }
}

/// Parses a boolean as leniently as vLLM and SGLang do. Otherwise a stream could pass without its usage being
/// requested.
pub(super) fn is_true(value: &str) -> bool {
    if value.starts_with(['{', '[']) {
        return false;
    }
    match serde_json::from_str::<Value>(value).ok() {
        Some(Value::Bool(flag)) => flag,
        Some(Value::Number(number)) => number.as_f64() == Some(1.0),
        Some(Value::String(word)) => {
            ["true", "t", "yes", "y", "on", "1"].iter().any(|yes| word.eq_ignore_ascii_case(yes))
        }
        _ => false,
    }
}

/// Parses a non-negative count. Like the engines, it also accepts `64.0` and `"64"`.
pub(super) fn count_of(value: &str) -> Option<u64> {
    let number = value.trim_matches('"').trim().parse::<f64>().ok();
    number.filter(|number| *number >= 0.0).map(|number| number.ceil() as u64)
}

fn session_of(cursor: &mut Cursor<'_>) -> Result<Option<u64>, Error> {
    let id = cursor.raw_value()?.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    Ok(id.filter(|id| !id.is_empty()).map(|id| xxh3_64(id.as_bytes())))
}

fn refuse_if_set(name: &'static str, cursor: &mut Cursor<'_>) -> Result<(), Error> {
    if matches!(cursor.raw_value()?, "null" | "false") { Ok(()) } else { Err(Error::Stateful(name)) }
}
