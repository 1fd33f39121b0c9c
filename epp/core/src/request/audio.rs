//! A request for a transcription or a translation, which is a multipart form.
//!
//! The form is re-serialised for the engine, so that the engine's parser cannot find a field that the gateway's missed.

use std::{
    convert::Infallible,
    io::{Cursor, Write},
    time::Duration,
};

use futures_util::{FutureExt, stream};
use llmgw_fleet::parameters::is_steering_field;
use lofty::{
    config::ParseOptions,
    file::{AudioFile, FileType, TaggedFileExt},
    probe::Probe,
};
use multer::Multipart;
use xxhash_rust::xxh3::xxh3_128;

use super::body::is_true;
use crate::{Error, error::excerpt};

/// The token rate of Whisper's encoder. Limits and usage count audio at this rate for every model.
pub const AUDIO_TOKENS_PER_SECOND: u64 = 50;
/// 64 kbit/s, which is usual for compressed speech.
const COMPRESSED_BYTES_PER_SECOND: u64 = 8000;
const MAX_SECONDS: u64 = 24 * 3600;
const MAX_FIELDS: usize = 64;
const MAX_FIELD_BYTES: usize = 64 << 10;

/// A parsed multipart form, without the bytes of its audio.
#[derive(Debug, Clone)]
pub(super) struct Form {
    fields: Vec<(String, String)>,
    /// Engines detect the audio format from the file name.
    file_name: String,
    file_type: String,
    boundary: String,
}

impl Form {
    /// Parses a form, and returns it together with its audio.
    pub(super) fn read(body: Vec<u8>, content_type: &str) -> Result<(Self, Vec<u8>), Error> {
        let clients_boundary = multer::parse_boundary(content_type).map_err(|_| Error::NotAForm)?;
        let boundary = unused_boundary(&body);
        let parts = Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), clients_boundary);
        let form = Self { fields: Vec::new(), file_name: String::new(), file_type: String::new(), boundary };
        // The whole body is in memory, so the future completes on its first poll.
        form.fill(parts).now_or_never().unwrap_or(Err(Error::InvalidForm("it ends too early".into())))
    }

    async fn fill(mut self, mut parts: Multipart<'_>) -> Result<(Self, Vec<u8>), Error> {
        let unreadable = |error: multer::Error| Error::InvalidForm(excerpt(&error.to_string()));
        let mut audio = None;
        while let Some(part) = parts.next_field().await.map_err(unreadable)? {
            let name = part.name().unwrap_or_default().to_owned();
            if name != "file" {
                self.add_field(name, &part.bytes().await.map_err(unreadable)?)?;
                continue;
            }
            self.file_name = plain_file_name(part.file_name().unwrap_or_default());
            self.file_type = part.content_type().map_or("application/octet-stream", |mime| mime.essence_str()).into();
            if audio.replace(part.bytes().await.map_err(unreadable)?).is_some() {
                return Err(Error::DuplicateField(name));
            }
        }
        let audio = audio.filter(|audio| !audio.is_empty());
        Ok((self, audio.ok_or(Error::InvalidRequest("The form needs the audio in `file`."))?.into()))
    }

    fn add_field(&mut self, name: String, value: &[u8]) -> Result<(), Error> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.[]".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_plain) {
            return Err(Error::InvalidForm(format!("`{}` is no field's name", excerpt(&name))));
        }
        if self.fields.len() == MAX_FIELDS || value.len() > MAX_FIELD_BYTES {
            return Err(Error::InvalidRequest("A form may have 64 fields of 64 KiB beside its `file`."));
        }
        if matches!(&*name, "model" | "stream" | "n") && self.field(&name).is_some() {
            return Err(Error::DuplicateField(name));
        }
        let value =
            str::from_utf8(value).map_err(|_| Error::InvalidForm(format!("`{}` is not UTF-8", excerpt(&name))))?;
        self.fields.push((name, value.into()));
        Ok(())
    }

    pub(super) fn field(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|(field_name, _)| field_name == name).map(|(_, value)| value.trim())
    }

    pub(super) fn is_stream(&self) -> bool {
        self.field("stream").is_some_and(|word| is_true(&format!("\"{word}\"")))
    }

    pub(super) fn content_type(&self) -> String {
        format!("multipart/form-data; boundary={}", self.boundary)
    }

    /// Serialises the form for an engine, with `model` as the model's name.
    pub(super) fn write(&self, audio: &[u8], model: &str) -> Vec<u8> {
        let Self { file_name, file_type, boundary, .. } = self;
        let mut body = Vec::with_capacity(audio.len() + 1024);
        for (name, value) in self.fields.iter().filter(|(name, _)| !is_steering_field(name)) {
            let value = if name == "model" { model } else { value };
            let _ = write!(body, "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n");
        }
        let _ = write!(
            body,
            "--{boundary}\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{file_name}\"\r\n\
             Content-Type: {file_type}\r\n\r\n"
        );
        body.extend_from_slice(audio);
        let _ = write!(body, "\r\n--{boundary}--\r\n");
        body
    }
}

fn unused_boundary(body: &[u8]) -> String {
    let mut boundary = format!("{:032x}", xxh3_128(body));
    while memchr::memmem::find(body, boundary.as_bytes()).is_some() {
        boundary = format!("{:032x}", xxh3_128(boundary.as_bytes()));
    }
    boundary
}

/// Returns a plain file name to send to the engine, which needs only the extension.
fn plain_file_name(name: &str) -> String {
    let extension = name.rsplit_once('.').map(|(_, extension)| extension);
    let is_plain =
        |extension: &&str| extension.len() <= 8 && extension.bytes().all(|byte| byte.is_ascii_alphanumeric());
    extension.filter(is_plain).map_or("audio".into(), |extension| format!("audio.{extension}"))
}

/// Estimates the tokens of this audio, for use until an engine has measured it.
pub(super) fn estimated_tokens(audio: &[u8]) -> u64 {
    let by_size = (audio.len() as u64).div_ceil(COMPRESSED_BYTES_PER_SECOND);
    let stated = stated_duration(audio).map(|duration| duration.as_secs_f64().ceil() as u64);
    stated.unwrap_or(by_size).min(MAX_SECONDS) * AUDIO_TOKENS_PER_SECOND
}

/// Returns the duration in the file's headers, raised if its format could not hold so many bytes in that time. The
/// duration of a WebM file is not read.
fn stated_duration(audio: &[u8]) -> Option<Duration> {
    let options = ParseOptions::new().read_tags(false).read_cover_art(false);
    let file = Probe::new(Cursor::new(audio)).options(options).guess_file_type().ok()?.read().ok()?;
    let most_bytes_per_second = match file.file_type() {
        FileType::Mpeg | FileType::Aac | FileType::Opus | FileType::Vorbis | FileType::Speex => 64_000,
        _ => 1_200_000,
    };
    let least = Duration::from_secs(audio.len() as u64 / most_bytes_per_second);
    Some(file.properties().duration()).filter(|stated| !stated.is_zero()).map(|stated| stated.max(least))
}
