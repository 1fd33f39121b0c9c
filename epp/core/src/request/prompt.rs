//! Walks a prompt of any shape to estimate its tokens and hash its prefix. Its structure is left for the engine to
//! validate.

use std::{borrow::Cow, ops::Range};

use xxhash_rust::xxh3::xxh3_64;

use super::media;
use crate::{
    Error,
    json::{Cursor, Kind, RawString},
    prefix::{self, BYTES_PER_TOKEN, Prefix},
};

/// The estimated tokens of one image or other media part, regardless of its file size.
pub(super) const TOKENS_PER_MEDIA_PART: u64 = 1000;

/// A string longer than this counts as prompt text in any field, because a chat template may print it.
const MAX_LABEL_BYTES: usize = 128;

/// Strings of at least this size are hashed in place. Shorter strings are copied into a shared buffer.
const LEAST_BORROWED_BYTES: usize = 256;

/// Claude Code begins its system prompt with a line that changes, and that vLLM removes.
const BILLING_LINE: &str = "x-anthropic-billing-header";

/// How the strings in one part of a prompt are interpreted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StringKind {
    /// Messages and their parts, where a key may introduce media.
    Content,
    /// Tool schemas, tool arguments and citations: text, even when a key is called `url`.
    Text,
    /// Labels that the model never sees.
    Ignored,
    /// A reference to media, or an object that holds one.
    Media,
    /// Anthropic's `source`, which holds a URL, inline data or more content.
    Source,
    /// Inline base64 data. A value that looks like a URL is checked like any other media URL.
    Inline,
    /// Base64 or plain text, and never fetched.
    Document,
}

impl StringKind {
    fn under(self, key: &str) -> Self {
        match (self, key) {
            (Self::Ignored, _) | (Self::Content | Self::Text, "cache_control") => Self::Ignored,
            (Self::Text, _) => Self::Text,
            (Self::Media | Self::Source, "url") => Self::Media,
            (Self::Media, "data") | (_, "file_data") => Self::Inline,
            (Self::Source, "data") => Self::Document,
            (Self::Media, "detail" | "format" | "uuid") | (_, "type" | "media_type") => Self::Ignored,
            (_, "image_url" | "video_url" | "audio_url" | "file_url" | "input_audio" | "input_video") => Self::Media,
            (_, "image" | "video" | "audio") => Self::Media,
            (_, "image_embeds" | "audio_embeds") => Self::Inline,
            (_, "source") => Self::Source,
            (_, "tool_calls" | "function_call" | "input" | "arguments" | "tools" | "annotations" | "citations") => {
                Self::Text
            }
            _ => Self::Content,
        }
    }
}

/// The parts of a prompt in the order in which chat templates put them, which need not be the body's.
#[derive(Debug, Clone, Copy)]
pub(super) enum Section {
    Tools,
    Instructions,
    Turns,
}

/// Accumulates a prompt's size, media and content while the body is parsed.
#[derive(Debug)]
pub(super) struct Prompt<'a> {
    allowed_media_hosts: &'a [String],
    text_bytes: u64,
    exact_tokens: u64,
    pub(super) media_parts: u64,
    /// The byte ranges of the media parts' `uuid` values in the body.
    pub(super) media_ids: Vec<Range<usize>>,
    pub(super) section: Section,
    /// The text of each `Section` without the JSON around it, so that prompts match however their JSON is formatted.
    content: [Vec<Cow<'a, [u8]>>; 3],
    content_room: usize,
}

impl<'a> Prompt<'a> {
    pub(super) fn new(allowed_media_hosts: &'a [String]) -> Self {
        Self {
            allowed_media_hosts,
            text_bytes: 0,
            exact_tokens: 0,
            media_parts: 0,
            media_ids: Vec::new(),
            section: Section::Turns,
            content: Default::default(),
            content_room: prefix::MAX_BYTES,
        }
    }

    pub(super) fn prefix(&self) -> Prefix {
        Prefix::of(self.content.iter().flatten().map(|part| &**part))
    }

    /// Returns the prompt's length in tokens. Token ids are counted exactly, and everything else is estimated.
    pub(super) fn tokens(&self) -> u64 {
        self.text_bytes.div_ceil(BYTES_PER_TOKEN) + self.exact_tokens
    }

    /// Reads a value that is one prompt or a list of prompts, and returns the number of prompts.
    pub(super) fn read_batch(&mut self, cursor: &mut Cursor<'a>) -> Result<u64, Error> {
        if cursor.peek() != Kind::Array {
            self.read(cursor, StringKind::Content)?;
            return Ok(1);
        }
        let mut prompts = 0;
        cursor.array(|cursor| {
            prompts += u64::from(cursor.peek() != Kind::Number);
            self.read_item(cursor, StringKind::Content)
        })?;
        Ok(prompts.max(1))
    }

    pub(super) fn read(&mut self, cursor: &mut Cursor<'a>, string_kind: StringKind) -> Result<(), Error> {
        match cursor.peek() {
            Kind::Object => self.read_object(cursor, string_kind),
            Kind::Array => cursor.array(|cursor| self.read_item(cursor, string_kind)),
            Kind::String => self.add_string(cursor.string()?, string_kind),
            Kind::Number | Kind::Other => cursor.skip(),
        }
    }

    fn read_object(&mut self, cursor: &mut Cursor<'a>, string_kind: StringKind) -> Result<(), Error> {
        let mut is_media_part = string_kind == StringKind::Media;
        let mut ids = Vec::new();
        cursor.object(|cursor, key, _| {
            if string_kind == StringKind::Text {
                self.add_text(key);
            }
            let name = key.decoded();
            let inner = string_kind.under(&name);
            let is_string = cursor.peek() == Kind::String;
            let start = cursor.position();
            if name == "type" && is_string && string_kind == StringKind::Content {
                let kind = cursor.string()?;
                is_media_part |= names_media(&kind.decoded());
                return self.add_string(kind, inner);
            }
            self.read(cursor, inner)?;
            is_media_part |= string_kind == StringKind::Content && names_media(&name);
            if name == "uuid" && cursor.since(start) != "null" {
                ids.push(start..cursor.position());
            }
            Ok(())
        })?;
        if is_media_part {
            self.media_ids.append(&mut ids);
        }
        Ok(())
    }

    fn read_item(&mut self, cursor: &mut Cursor<'a>, string_kind: StringKind) -> Result<(), Error> {
        if string_kind == StringKind::Content && cursor.peek() == Kind::Number {
            let token_id = cursor.raw_value()?;
            self.add_opaque(token_id, 1);
            return Ok(());
        }
        self.read(cursor, string_kind)
    }

    fn add_string(&mut self, string: RawString<'a>, string_kind: StringKind) -> Result<(), Error> {
        match string_kind {
            StringKind::Ignored if string.decoded_len() > MAX_LABEL_BYTES => self.add_text(string),
            StringKind::Ignored => {}
            StringKind::Document if starts_like_base64(string.raw) => self.add_media(string.raw),
            StringKind::Content | StringKind::Text | StringKind::Source | StringKind::Document => self.add_text(string),
            StringKind::Media | StringKind::Inline => {
                if string_kind == StringKind::Media || starts_like_url(string.raw) {
                    media::check(string, self.allowed_media_hosts)?;
                }
                self.add_media(string.raw);
            }
        }
        Ok(())
    }

    fn add_text(&mut self, text: RawString<'a>) {
        self.text_bytes += text.decoded_len() as u64;
        if self.content_room == 0 {
            return;
        }
        let canonical = match text.canonical() {
            Cow::Borrowed(whole) => Cow::Borrowed(without_billing_line(whole)),
            Cow::Owned(whole) if whole.starts_with(BILLING_LINE) => without_billing_line(&whole).to_owned().into(),
            owned => owned,
        };
        match canonical {
            Cow::Borrowed(long) if long.len() >= LEAST_BORROWED_BYTES => {
                let long = self.what_fits(long.as_bytes());
                self.content[self.section as usize].push(long.into());
            }
            other => {
                let other = self.what_fits(other.as_bytes());
                self.add_copy(other);
            }
        }
    }

    fn add_media(&mut self, identity: &str) {
        self.media_parts += 1;
        self.add_opaque(identity, TOKENS_PER_MEDIA_PART);
    }

    /// Adds a token id or a media part. Its hash fills as many bytes of the content as its tokens would.
    fn add_opaque(&mut self, identity: &str, tokens: u64) {
        self.exact_tokens += tokens;
        let mark = (xxh3_64(identity.as_bytes()) as u32).to_le_bytes();
        for _ in 0..tokens.min(self.content_room as u64) {
            let mark = self.what_fits(&mark);
            self.add_copy(mark);
        }
    }

    fn what_fits<'b>(&mut self, bytes: &'b [u8]) -> &'b [u8] {
        let bytes = &bytes[..bytes.len().min(self.content_room)];
        self.content_room -= bytes.len();
        bytes
    }

    fn add_copy(&mut self, bytes: &[u8]) {
        let parts = &mut self.content[self.section as usize];
        match parts.last_mut() {
            Some(Cow::Owned(last)) => last.extend_from_slice(bytes),
            _ => parts.push(bytes.to_vec().into()),
        }
    }
}

/// Removes a leading `BILLING_LINE`. `text` is still JSON-escaped, so the line ends with the two characters `\n`.
fn without_billing_line(text: &str) -> &str {
    if text.starts_with(BILLING_LINE) { text.split_once("\\n").map_or("", |(_, rest)| rest) } else { text }
}

/// Whether a part's `type` or one of its keys names a kind of media. A part with a `uuid` may omit its data, and can
/// then be recognised only this way.
fn names_media(name: &str) -> bool {
    let name = name.strip_prefix("input_").unwrap_or(name);
    ["image", "video", "audio"].iter().any(|kind| name.starts_with(kind))
}

/// Whether a value that should be base64 may be a URL. Base64 has no colon. Some encoders write its `+` as a Unicode
/// escape, but any other such escape could hide a URL scheme.
fn starts_like_url(raw: &str) -> bool {
    let start = raw[..raw.floor_char_boundary(32)].to_ascii_lowercase().replace("\\u002b", "+");
    start.contains(':') || start.match_indices("\\u").any(|(at, _)| at < 16 && at + 6 <= start.len())
}

fn starts_like_base64(raw: &str) -> bool {
    raw.as_bytes().get(..64).is_some_and(|start| start.iter().all(|b| b.is_ascii_alphanumeric() || b"+/\\".contains(b)))
}
