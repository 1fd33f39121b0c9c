//! Errors in users' files, each with its file, line and field.

use std::fmt;

/// One error in a file, with its location.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    pub file: String,
    /// The line number, counted from 1. It is absent when the whole file is at fault.
    pub line: Option<usize>,
    /// A path such as `spec.endpoints[0].url`. Empty when no field is at fault.
    pub field: String,
    pub message: String,
}

impl Problem {
    pub fn in_file(file: &str, message: impl fmt::Display) -> Self {
        Self { file: file.to_owned(), line: None, field: String::new(), message: message.to_string() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_printable(f, &self.file)?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        for part in [&self.field, &self.message].into_iter().filter(|part| !part.is_empty()) {
            f.write_str(": ")?;
            write_printable(f, part)?;
        }
        Ok(())
    }
}

/// Messages quote the file, which may hold terminal escapes or one enormous line.
fn write_printable(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    const MAX_CHARS: usize = 600;
    for (index, c) in text.chars().enumerate() {
        if index == MAX_CHARS {
            return f.write_str("…");
        }
        if c.is_control() {
            write!(f, "{}", c.escape_default())?;
        } else {
            write!(f, "{c}")?;
        }
    }
    Ok(())
}

/// Every error that was found. They are displayed one to a line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    /// `value` if there are no problems.
    pub fn or<T>(self, value: T) -> Result<T, Self> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 50;
        for (index, problem) in self.0.iter().take(MAX_SHOWN).enumerate() {
            write!(f, "{}{problem}", if index == 0 { "" } else { "\n" })?;
        }
        match self.0.len().saturating_sub(MAX_SHOWN) {
            0 => Ok(()),
            hidden => write!(f, "\nand {hidden} more"),
        }
    }
}

impl std::error::Error for Problems {}
