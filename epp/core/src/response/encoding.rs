//! Decompresses the response of an upstream that compressed it without being asked to.

use std::io::{self, Write};

use flate2::write::{MultiGzDecoder, ZlibDecoder};

/// The largest size of one chunk after decompression.
const MAX_DECODED_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(super) enum Decoder {
    Gzip(MultiGzDecoder<Decoded>),
    Deflate(ZlibDecoder<Decoded>),
    Unsupported,
}

#[derive(Debug, Default)]
pub(super) struct Decoded(Vec<u8>);

impl Decoder {
    /// `None` if `content_encoding` names no compression.
    pub(super) fn of(content_encoding: &str) -> Option<Self> {
        let is_compression = |coding: &&str| !coding.is_empty() && !coding.eq_ignore_ascii_case("identity");
        let mut codings = content_encoding.split(',').map(str::trim).filter(is_compression);
        Some(match (codings.next()?.to_ascii_lowercase().as_str(), codings.next()) {
            ("gzip" | "x-gzip", None) => Self::Gzip(MultiGzDecoder::new(Decoded::default())),
            ("deflate", None) => Self::Deflate(ZlibDecoder::new(Decoded::default())),
            _ => Self::Unsupported,
        })
    }

    pub(super) fn decode(&mut self, chunk: &[u8]) -> io::Result<Vec<u8>> {
        let decoded = match self {
            _ if chunk.is_empty() => return Ok(Vec::new()),
            Self::Gzip(decoder) => {
                decoder.write_all(chunk)?;
                decoder.flush()?;
                decoder.get_mut()
            }
            Self::Deflate(decoder) => {
                decoder.write_all(chunk)?;
                decoder.flush()?;
                decoder.get_mut()
            }
            Self::Unsupported => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(std::mem::take(&mut decoded.0))
    }
}

impl Write for Decoded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_DECODED_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
