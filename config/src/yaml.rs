//! Turns a file's bytes into documents whose errors have a line and a field.

use std::{fmt, fs::File, io::Read, path::Path, sync::Arc};

use encoding_rs::{Encoding, UTF_8};
use serde::de::DeserializeOwned;
use serde_saphyr::{
    UserMessageFormatter,
    granit_parser::{Event, Parser},
};

use crate::{ByteSize, Problem};

const MAX_FILE: ByteSize = ByteSize::mib(8);
const MAX_DEPTH: usize = 32;
const MAX_KEY_BYTES: usize = 512;

/// Reads a file, refusing an oversized one without loading it.
pub fn read_file(path: &Path) -> Result<Vec<u8>, Problem> {
    let name = path.display().to_string();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE.0 as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Problem::in_file(&name, format!("cannot be read: {error}")))?;
    if bytes.len() > MAX_FILE.0 {
        return Err(Problem::in_file(&name, format!("is larger than the limit of {MAX_FILE}")));
    }
    Ok(bytes)
}

/// One non-empty YAML document.
#[derive(Debug)]
pub struct Document {
    file: Arc<str>,
    first_line: usize,
    text: String,
    nodes: Vec<Node>,
}

/// Where a key, a list item or a value starts. Nodes are kept in the order of the file.
#[derive(Debug)]
struct Node {
    parent: Option<usize>,
    step: Step,
    position: (usize, usize),
}

/// One segment of a field's path.
#[derive(Debug)]
enum Step {
    Key(String),
    Item(usize),
}

impl Document {
    /// Its keys, list items and values.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        serde_saphyr::from_str(&self.text).map_err(|error| self.explain(error.without_snippet()))
    }

    /// An error in `field`, located at that field or else at its nearest parent in the file.
    pub fn problem(&self, field: &str, message: impl fmt::Display) -> Problem {
        let mut nearest: Option<(usize, &str)> = None;
        for (index, node) in self.nodes.iter().enumerate() {
            if node.parent == nearest.map(|(parent, _)| parent) {
                let rest = nearest.map_or(field, |(_, rest)| rest);
                if let Some(rest) = node.step.strip_from(rest) {
                    nearest = Some((index, rest));
                }
            }
        }
        let node = self.nodes.get(nearest.map_or(0, |(index, _)| index));
        self.at(node.map_or(self.first_line, |node| node.position.0), field.to_owned(), message.to_string())
    }

    fn at(&self, line: usize, field: String, message: String) -> Problem {
        Problem { file: self.file.to_string(), line: Some(line), field, message }
    }

    fn explain(&self, error: &serde_saphyr::Error) -> Problem {
        let rendered = error.render_with_formatter(&UserMessageFormatter);
        let message = rendered.rsplit_once(" at line ").map_or(rendered.as_str(), |(message, _)| message);
        let message = match message {
            "expected mapping start" => "must be a mapping of keys to values",
            "expected sequence start" => "must be a list",
            "null is not allowed here" => "needs a value",
            other => other,
        };
        let Some(location) = error.location() else {
            return self.at(self.first_line, String::new(), message.to_owned());
        };
        let line = self.first_line + (location.line() as usize).saturating_sub(1);
        let position = (line, (location.column() as usize).saturating_sub(1));
        let mut node = self.nodes.iter().rposition(|node| node.position <= position);
        let missing = message.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
        let Some(missing) = missing else {
            return self.at(line, self.path(node), message.to_owned());
        };
        // The position is that of a key in the mapping that lacks the field.
        if let Some(Node { step: Step::Key(_), parent, position: key }) = node.and_then(|index| self.nodes.get(index))
            && *key == position
        {
            node = *parent;
        }
        let parent = self.path(node);
        self.problem(&format!("{parent}{}{missing}", if parent.is_empty() { "" } else { "." }), "is required")
    }

    fn path(&self, node: Option<usize>) -> String {
        let Some(node) = node.and_then(|index| self.nodes.get(index)) else { return String::new() };
        let parent = self.path(node.parent);
        match &node.step {
            Step::Key(key) if parent.is_empty() => key.clone(),
            Step::Key(key) => format!("{parent}.{key}"),
            Step::Item(index) => format!("{parent}[{index}]"),
        }
    }
}

impl Step {
    fn strip_from<'a>(&self, path: &'a str) -> Option<&'a str> {
        let rest = match self {
            Self::Key(key) => path.trim_start_matches('.').strip_prefix(key.as_str())?,
            Self::Item(index) => path.strip_prefix(&format!("[{index}]"))?,
        };
        (rest.is_empty() || rest.starts_with(['.', '['])).then_some(rest)
    }
}

/// Splits a file into its documents, leaving out the empty ones.
pub fn documents(file: &str, bytes: &[u8]) -> Result<Vec<Document>, Problem> {
    let text = decode(file, bytes)?;
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let name: Arc<str> = file.into();
    let mut documents = Vec::new();
    let mut outline = Outline::default();
    let mut first_line = 1;
    for event in Parser::new_from_str(&text) {
        let at = |line: usize, message: String| Problem { line: Some(line), ..Problem::in_file(file, message) };
        let (event, span) =
            event.map_err(|error| at(error.marker().line(), format!("not valid YAML: {}", error.info())))?;
        let position = (span.start.line(), span.start.col());
        match event {
            Event::DocumentStart(..) => first_line = position.0.max(1),
            Event::DocumentEnd => {
                let Outline { nodes, has_content, .. } = std::mem::take(&mut outline);
                if has_content {
                    let end = if position.1 == 0 { position.0 - 1 } else { position.0 }.min(lines.len());
                    let text = lines.get(first_line - 1..end).unwrap_or_default().concat();
                    documents.push(Document { file: name.clone(), first_line, text, nodes });
                }
            }
            event => outline.add(&event, position).map_err(|message| at(position.0, message))?,
        }
    }
    Ok(documents)
}

/// Honours a byte-order mark, since Windows tools write UTF-8 with one and PowerShell writes UTF-16.
pub fn decode(file: &str, bytes: &[u8]) -> Result<String, Problem> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let (text, damaged) = encoding.decode_without_bom_handling(&bytes[mark..]);
    // Joining files with `cat` leaves their marks at the start of a line.
    let mut text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    let bad = if damaged { text.find(char::REPLACEMENT_CHARACTER) } else { text.find('\0') };
    if let Some(offset) = bad {
        let line = Some(text[..offset].matches('\n').count() + 1);
        return Err(Problem {
            line,
            ..Problem::in_file(file, format!("is not {} text; save it as UTF-8", encoding.name()))
        });
    }
    // Text copied from a web page often has these where YAML needs spaces, and they look just the same.
    let is_misspaced = |line: &str| {
        let code = line.split(['#', '"', '\'']).next().unwrap_or_default();
        code.contains(":\u{a0}") || code.trim_start_matches([' ', '-']).starts_with('\u{a0}')
    };
    if let Some(index) = text.lines().position(is_misspaced) {
        let problem = Problem::in_file(file, "has a non-breaking space; replace it with an ordinary one");
        return Err(Problem { line: Some(index + 1), ..problem });
    }
    text.push('\n');
    Ok(text)
}

/// Records the position of each key and list item while a document is scanned.
#[derive(Default)]
struct Outline {
    nodes: Vec<Node>,
    open: Vec<Collection>,
    has_content: bool,
}

struct Collection {
    node: Option<usize>,
    is_mapping: bool,
    children: usize,
}

impl Outline {
    fn add(&mut self, event: &Event<'_>, position: (usize, usize)) -> Result<(), String> {
        let scalar = match event {
            Event::Scalar(text, ..) => text.as_ref(),
            Event::Alias(..) | Event::MappingStart(..) | Event::SequenceStart(..) => "?",
            Event::MappingEnd | Event::SequenceEnd => {
                self.open.pop();
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.has_content |= !matches!(scalar, "" | "~" | "null");
        if let Some(parent) = self.open.last_mut() {
            let step = match (parent.is_mapping, parent.children % 2) {
                (false, _) => Some(Step::Item(parent.children)),
                (true, 0) if scalar.len() > MAX_KEY_BYTES => {
                    return Err(format!("a key is over {MAX_KEY_BYTES} bytes"));
                }
                (true, 0) => Some(Step::Key(scalar.to_owned())),
                (true, _) => None,
            };
            if let Some(step) = step {
                self.nodes.push(Node { parent: parent.node, step, position });
            }
            parent.children += 1;
        }
        if let Event::MappingStart(..) | Event::SequenceStart(..) = event {
            if self.open.len() == MAX_DEPTH {
                return Err(format!("is nested more than {MAX_DEPTH} levels deep"));
            }
            let is_mapping = matches!(event, Event::MappingStart(..));
            self.open.push(Collection { node: self.nodes.len().checked_sub(1), is_mapping, children: 0 });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Shelf {
        name: String,
        #[serde(default)]
        books: Vec<Book>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Book {
        title: String,
        pages: Option<u32>,
    }

    fn names(bytes: &[u8]) -> Vec<String> {
        documents("f", bytes).unwrap().iter().map(|document| document.parse::<Shelf>().unwrap().name).collect()
    }

    fn error_of(text: &str) -> String {
        let parsed = documents("f", text.as_bytes());
        let problem = parsed.and_then(|all| all.iter().try_for_each(|document| document.parse::<Shelf>().map(drop)));
        problem.unwrap_err().to_string()
    }

    #[test]
    fn files_as_people_save_them() {
        let utf16: Vec<u8> = "\u{feff}name: a\r\n---\r\nname: b".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(names(&utf16), ["a", "b"]);
        for text in [
            "\u{feff}name: a\r\n---\r\nname: b\r\n",
            "name: a\r---\rname: b\r",
            "---\n---\n# only a comment\n---\nname: a\n---\n\n---\nname: b\n---\n",
            "%YAML 1.2\n---\nname: a\n...\n%YAML 1.2\n---\nname: b\n...\n",
            "{\"name\": \"a\"}\n--- {name: b}",
            "\u{feff}name: a\n\u{feff}---\nname: b",
        ] {
            assert_eq!(names(text.as_bytes()), ["a", "b"], "{text:?}");
        }
        assert!(names(b"").is_empty());
    }

    #[test]
    fn an_error_names_line_and_field() {
        let second = "name: a\n---\nname: b\nbooks:\n  - title: x\n  - title: y\n";
        assert!(error_of(&format!("{second}    pages: many\n")).starts_with("f:7: books[1].pages: "));
        assert!(error_of(&format!("{second}    colour: red\n")).starts_with("f:7: books[1].colour: unknown field"));
        assert_eq!(error_of(&format!("{second}  - pages: 3\n")), "f:7: books[2].title: is required");
        assert_eq!(error_of(&format!("{second}  - {{}}\n")), "f:7: books[2].title: is required");
        assert_eq!(error_of("books:\n  - title: x\n"), "f:1: name: is required");
        assert!(error_of("name: a\nname: b\n").starts_with("f:2: name: duplicate"));
        assert!(error_of("books: []\nname:\u{a0}a\n").starts_with("f:2: has a non-breaking space"));
        assert!(error_of("name: a\nbooks: [\n").contains("not valid YAML"));
    }

    #[test]
    fn a_later_check_finds_the_line_of_its_field() {
        let all = documents("f", b"---\nname: b\nbooks:\n  - title: x\n  - pages: 1\n    title: y\n").unwrap();
        assert_eq!(all[0].problem("books[1].title", "no").to_string(), "f:6: books[1].title: no");
        assert_eq!(all[0].problem("books[0].pages", "no").line, Some(4));
    }

    #[test]
    fn text_in_another_encoding_is_refused_at_its_line() {
        let problem = documents("f", b"name: a\n# caf\xe9\n").unwrap_err();
        assert_eq!(problem.to_string(), "f:2: is not UTF-8 text; save it as UTF-8");
    }

    #[test]
    fn deep_nesting_is_refused() {
        assert!(error_of(&format!("{}x", "- ".repeat(100_000))).contains("nested"));
    }
}
