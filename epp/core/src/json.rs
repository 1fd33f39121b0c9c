//! A validating JSON reader that yields positions, so that a body can be edited without being re-serialised.

use std::borrow::Cow;

use crate::Error;

const MAX_DEPTH: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Object,
    Array,
    String,
    Number,
    /// `true`, `false`, `null`, or invalid JSON.
    Other,
}

/// A JSON string as it is written in the body: still escaped, but without its quotes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RawString<'a> {
    pub(crate) raw: &'a str,
    /// How many bytes longer `raw` is than the decoded string.
    escape_bytes: usize,
    has_unicode_escapes: bool,
}

impl<'a> RawString<'a> {
    /// Returns the string with its escapes decoded. A string with an unpaired surrogate cannot be decoded, and is
    /// returned as it was written.
    pub(crate) fn decoded(self) -> Cow<'a, str> {
        if self.escape_bytes == 0 {
            return self.raw.into();
        }
        serde_json::from_str::<String>(&format!("\"{}\"", self.raw)).map_or(self.raw.into(), Cow::Owned)
    }

    /// The length of the decoded string, in bytes.
    pub(crate) fn decoded_len(self) -> usize {
        self.raw.len() - self.escape_bytes
    }

    /// Returns the JSON-escaped text in a form that does not depend on whether the client wrote non-ASCII characters as
    /// `\u` escapes.
    pub(crate) fn canonical(self) -> Cow<'a, str> {
        if !self.has_unicode_escapes {
            return self.raw.into();
        }
        let quoted = serde_json::Value::from(self.decoded()).to_string();
        quoted[1..quoted.len() - 1].to_owned().into()
    }
}

/// Returns the UTF-8 length of the character that a `\u` escape with these digits stands for. A surrogate counts as two
/// bytes, so a pair counts as four.
fn utf8_len(digits: [u8; 4]) -> usize {
    let unit = digits.iter().fold(0, |unit, digit| unit * 16 + char::from(*digit).to_digit(16).unwrap_or(0));
    char::from_u32(unit).map_or(2, char::len_utf8)
}

/// A position in a JSON text. Its methods consume and validate one value at a time.
pub(crate) struct Cursor<'a> {
    text: &'a str,
    position: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        Self { text, position: 0, depth: 0 }
    }

    /// Returns the text from `start` to the current position.
    pub(crate) fn since(&self, start: usize) -> &'a str {
        &self.text[start..self.position()]
    }

    pub(crate) fn position(&self) -> usize {
        self.position
    }

    /// Skips whitespace and returns the kind of the next value, without consuming the value.
    pub(crate) fn peek(&mut self) -> Kind {
        match self.next_token() {
            Some(b'{') => Kind::Object,
            Some(b'[') => Kind::Array,
            Some(b'"') => Kind::String,
            Some(b'-' | b'0'..=b'9') => Kind::Number,
            _ => Kind::Other,
        }
    }

    /// Consumes an object. `member` is called with each key and the key's offset, and must consume the value.
    pub(crate) fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, RawString<'a>, usize) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.collection(b'{', b'}', |cursor| {
            cursor.next_token();
            let start = cursor.position;
            let key = cursor.string()?;
            cursor.expect(b':', "expected `:`")?;
            member(cursor, key, start)
        })
    }

    /// Consumes an array. `item` is called for each element, and must consume it.
    pub(crate) fn array(&mut self, item: impl FnMut(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        self.collection(b'[', b']', item)
    }

    pub(crate) fn string(&mut self) -> Result<RawString<'a>, Error> {
        self.expect(b'"', "expected a string")?;
        let bytes = self.text.as_bytes();
        let start = self.position;
        let mut escape_bytes = 0;
        let mut has_unicode_escapes = false;
        loop {
            self.position += plain_run(&bytes[self.position..]);
            match bytes[self.position..] {
                [b'"', ..] => break,
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => {
                    self.position += 2;
                    escape_bytes += 1;
                }
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => {
                    self.position += 6;
                    escape_bytes += 6 - utf8_len([a, b, c, d]);
                    has_unicode_escapes = true;
                }
                [b'\\', ..] => return Err(self.error("invalid escape")),
                _ => return Err(self.error("control character in a string")),
            }
        }
        self.position += 1;
        Ok(RawString { raw: &self.text[start..self.position - 1], escape_bytes, has_unicode_escapes })
    }

    /// Consumes any value.
    pub(crate) fn skip(&mut self) -> Result<(), Error> {
        match self.peek() {
            Kind::Object => self.object(|cursor, _, _| cursor.skip())?,
            Kind::Array => self.array(|cursor| cursor.skip())?,
            Kind::String => drop(self.string()?),
            Kind::Number => self.number()?,
            Kind::Other => {
                let word =
                    ["true", "false", "null"].into_iter().find(|word| self.text[self.position..].starts_with(word));
                self.position += word.ok_or_else(|| self.error("expected a value"))?.len();
            }
        }
        Ok(())
    }

    /// Consumes any value, and returns its text.
    pub(crate) fn raw_value(&mut self) -> Result<&'a str, Error> {
        self.peek();
        let start = self.position;
        self.skip()?;
        Ok(self.since(start))
    }

    pub(crate) fn end(&mut self) -> Result<(), Error> {
        match self.next_token() {
            Some(_) => Err(self.error("text after the end")),
            None => Ok(()),
        }
    }

    fn collection(
        &mut self,
        open: u8,
        close: u8,
        mut each: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.expect(open, "expected an object or a list")?;
        if self.depth == MAX_DEPTH {
            return Err(Error::InvalidJson { reason: "nested more than 128 levels deep", offset: self.position });
        }
        self.depth += 1;
        if self.next_token() != Some(close) {
            each(self)?;
            while self.next_token() == Some(b',') {
                self.position += 1;
                each(self)?;
            }
        }
        self.depth -= 1;
        self.expect(close, "expected `,` or a closing bracket")
    }

    fn number(&mut self) -> Result<(), Error> {
        self.take_one_of(b"-");
        if !self.take_one_of(b"0") {
            self.digits()?;
        }
        if self.take_one_of(b".") {
            self.digits()?;
        }
        if self.take_one_of(b"eE") {
            self.take_one_of(b"+-");
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<(), Error> {
        let count = self.text.as_bytes()[self.position..].iter().take_while(|b| b.is_ascii_digit()).count();
        self.position += count;
        if count == 0 { Err(self.error("expected a digit")) } else { Ok(()) }
    }

    fn take_one_of(&mut self, options: &[u8]) -> bool {
        let found = self.text.as_bytes().get(self.position).is_some_and(|b| options.contains(b));
        self.position += usize::from(found);
        found
    }

    fn next_token(&mut self) -> Option<u8> {
        loop {
            match *self.text.as_bytes().get(self.position)? {
                b' ' | b'\t' | b'\n' | b'\r' => self.position += 1,
                token => return Some(token),
            }
        }
    }

    fn expect(&mut self, token: u8, reason: &'static str) -> Result<(), Error> {
        if self.next_token() != Some(token) {
            return Err(self.error(reason));
        }
        self.position += 1;
        Ok(())
    }

    fn error(&self, reason: &'static str) -> Error {
        let reason = if self.position == self.text.len() { "it ends too early" } else { reason };
        Error::InvalidJson { reason, offset: self.position }
    }
}

fn is_special(byte: u8) -> bool {
    (byte < 0x20) | (byte == b'"') | (byte == b'\\')
}

/// Counts the bytes before the first quote, backslash or control character.
fn plain_run(bytes: &[u8]) -> usize {
    const BLOCK: usize = 32;
    let (first, rest) = bytes.split_at(bytes.len().min(2 * BLOCK));
    let start = short_plain_run(first);
    if start < first.len() {
        return start;
    }
    // Without an early exit inside a block, the compiler uses vector instructions.
    let is_plain = |block: &&[u8; BLOCK]| block.iter().fold(0, |found, byte| found | u8::from(is_special(*byte))) == 0;
    let skipped = rest.as_chunks().0.iter().take_while(is_plain).count() * BLOCK;
    start + skipped + short_plain_run(&rest[skipped..])
}

/// Does the same as `plain_run`, eight bytes at a time.
fn short_plain_run(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    // The subtraction sets the top bit of a byte that is below `bound`. A borrow can also mark later bytes, which is
    // harmless because only the first match is used.
    let below = |word: u64, bound: u8| word.wrapping_sub(ONES * u64::from(bound)) & !word;
    let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    let (words, tail) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let found = (below(word, 0x20) | equal(word, b'"') | equal(word, b'\\')) & (ONES << 7);
        if found != 0 {
            return index * 8 + found.trailing_zeros() as usize / 8;
        }
    }
    words.len() * 8 + tail.iter().take_while(|byte| !is_special(**byte)).count()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};
    use serde::de::IgnoredAny;

    use super::*;

    fn is_valid(text: &str) -> bool {
        let mut cursor = Cursor::new(text);
        cursor.skip().and_then(|_| cursor.end()).is_ok()
    }

    const PIECES: &[&str] = &[
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        " ",
        "\n",
        "\"",
        "\"k\":",
        "\"plain text here\"",
        "é",
        "\\",
        "\\n",
        "\\u00e9",
        "\\u12",
        "\u{1}",
        "0",
        "12",
        "-",
        ".",
        "e",
        "+",
        "true",
        "null",
        "nul",
        "",
    ];

    proptest! {
        #![proptest_config(crate::seeded(4000))]

        #[test]
        fn agrees_with_serde_json_on_damaged_documents(at in 0..90usize, cut in 0..3usize, pieces in prop::collection::vec(select(PIECES), 0..3)) {
            let document = r#"{"a":[1,-0.5e+3,true,null,{"b":"a longer string \n \u00e9 \"quoted\" to cross words"}],"c":{}}"#;
            let text = format!("{}{}{}", &document[..at], pieces.concat(), &document[at + cut..]);
            prop_assert_eq!(is_valid(&text), serde_json::from_str::<IgnoredAny>(&text).is_ok(), "{}", text);
        }

        #[test]
        fn decodes_any_string(text in ".*") {
            let encoded = serde_json::to_string(&text).unwrap();
            prop_assert_eq!(Cursor::new(&encoded).string().unwrap().decoded(), text.as_str());
            let escaped = format!("\"{}\"", String::from_iter(text.encode_utf16().map(|unit| format!("\\u{unit:04x}"))));
            let [plain, escaped] = [&encoded, &escaped].map(|json| Cursor::new(json).string().unwrap());
            prop_assert_eq!([plain.decoded_len(), escaped.decoded_len()], [text.len(); 2]);
            prop_assert_eq!(plain.canonical(), escaped.canonical());
        }
    }

    #[test]
    fn a_run_ends_at_its_first_special_byte_wherever_that_is() {
        for (place, special) in (0..200).flat_map(|place| [b'"', b'\\', 0x1f].map(|special| (place, special))) {
            let mut bytes = [0xe9; 200];
            assert_eq!(plain_run(&bytes[..place]), place);
            bytes[place] = special;
            assert_eq!(plain_run(&bytes), place);
        }
    }

    #[test]
    fn depth_is_limited() {
        let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
        assert!(is_valid(&nested(MAX_DEPTH)));
        assert!(!is_valid(&nested(MAX_DEPTH + 1)));
        assert!(!is_valid(&"[".repeat(1_000_000)));
    }
}
