//! The parts that pages are made of. They hold only text, and the templates escape all of it.

use super::{
    chart::Chart,
    formatting::{NOTHING, count, or_nothing, url},
    pages::fleet::FleetDiagram,
    snippets::Snippet,
};

/// One section of a page, which `block.html` renders.
pub(super) enum Block {
    /// Labels and figures.
    Stats(Vec<(&'static str, String)>),
    Facts(Vec<(&'static str, Cell)>),
    Table(Table),
    Form(Form),
    Buttons(Vec<Button>),
    /// The text and the URL of each link.
    Links(Vec<(String, String)>),
    /// Text between backticks is rendered as code.
    Note(String),
    Log {
        heading: String,
        text: String,
    },
    Snippets {
        heading: &'static str,
        snippets: Vec<Snippet>,
    },
    /// A highlighted message. Its text is rendered like a [`Block::Note`].
    Message(String, Tone),
    Problems(Vec<Problem>),
    Secret(String),
    Charts(Vec<Chart>),
    Fleet(FleetDiagram),
    /// The chat playground, with the models to choose from.
    Chat(Vec<String>),
}

pub(super) struct Problem {
    pub(super) severity: &'static str,
    pub(super) tone: Tone,
    pub(super) title: String,
    pub(super) detail: String,
    pub(super) advice: String,
    /// The text and the URL of each link.
    pub(super) links: Vec<(String, String)>,
}

pub(super) struct Table {
    pub(super) title: String,
    pub(super) headings: Vec<String>,
    pub(super) rows: Vec<Vec<Cell>>,
    pub(super) when_empty: &'static str,
}

pub(super) enum Cell {
    Text(String),
    Number(String),
    Code(String),
    Time(String),
    /// Text that is rendered like a [`Block::Note`].
    Prose(String),
    Link {
        text: String,
        href: String,
    },
    /// A number that links to the list of the items that it counts.
    Count {
        text: String,
        href: String,
    },
    Badge(String, Tone),
    /// A bar that is filled from 0 to 1, and its label.
    Meter(f64, String),
    Button(Button),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tone {
    Plain,
    Good,
    Busy,
    Bad,
}

pub(super) struct Button {
    pub(super) label: &'static str,
    pub(super) action: &'static str,
    pub(super) values: Vec<(&'static str, String)>,
    /// The browser asks the user to confirm this before it submits.
    pub(super) question: Option<String>,
}

pub(super) struct Form {
    pub(super) title: Option<&'static str>,
    /// The URL to submit to. A form without one filters the current page.
    pub(super) action: Option<&'static str>,
    /// Whether the form changes something, and so uses POST.
    pub(super) is_posted: bool,
    pub(super) fields: Vec<Field>,
    pub(super) submit: &'static str,
    pub(super) question: Option<&'static str>,
}

#[derive(Default)]
pub(super) struct Field {
    pub(super) name: &'static str,
    pub(super) label: &'static str,
    /// The `type` attribute of the `<input>`.
    pub(super) kind: &'static str,
    pub(super) value: String,
    pub(super) hint: Option<String>,
    pub(super) autocomplete: Option<&'static str>,
    pub(super) is_required: bool,
    /// The value and the label of each option. A field with options is rendered as a `<select>`.
    pub(super) options: Vec<(String, String)>,
}

impl From<Table> for Block {
    fn from(table: Table) -> Self {
        Self::Table(table)
    }
}

impl From<Form> for Block {
    fn from(form: Form) -> Self {
        Self::Form(form)
    }
}

impl Table {
    pub(super) fn new(
        title: impl Into<String>,
        headings: &[&str],
        rows: impl IntoIterator<Item = Vec<Cell>>,
        when_empty: &'static str,
    ) -> Self {
        let headings = headings.iter().map(|heading| (*heading).into()).collect();
        Self { title: title.into(), headings, rows: rows.into_iter().collect(), when_empty }
    }

    /// Each heading, with the class of the first cell under it.
    pub(super) fn columns(&self) -> impl Iterator<Item = (&String, &'static str)> {
        self.headings.iter().zip(self.rows.first().into_iter().flatten().map(Cell::class))
    }
}

impl Cell {
    pub(super) fn text(value: impl ToString) -> Self {
        Self::maybe(Some(value))
    }

    pub(super) fn maybe(value: Option<impl ToString>) -> Self {
        Self::Text(or_nothing(value))
    }

    pub(super) fn count(number: impl ToString) -> Self {
        Self::Number(count(number))
    }

    pub(super) fn number(text: Option<String>) -> Self {
        Self::Number(or_nothing(text))
    }

    /// A link to `path?name=NAME`, with the name as its text.
    pub(super) fn link(path: &str, name: &str) -> Self {
        Self::Link { text: name.into(), href: url(path, &[("name", name)]) }
    }

    /// The state of a node, a model, a replica, a key or an account.
    pub(super) fn state(state: &str) -> Self {
        Self::Badge(state.into(), Tone::of(state))
    }

    pub(super) fn class(&self) -> &'static str {
        match self {
            Self::Text(text) | Self::Prose(text) if text == NOTHING => "nothing",
            Self::Number(text) if text == NOTHING => "number nothing",
            Self::Number(_) | Self::Count { .. } => "number",
            Self::Time(_) => "time",
            Self::Prose(_) => "prose",
            Self::Meter(..) => "gauge",
            Self::Button(_) => "action",
            Self::Code(_) => "code",
            _ => "",
        }
    }
}

impl Tone {
    pub(super) fn of(state: &str) -> Self {
        match &*state.to_lowercase() {
            "ready" | "active" | "free" | "chosen" | "fits" | "moves" => Self::Good,
            "pending" | "starting" | "downloading" | "rollingout" | "draining" | "stopping" | "cordoned"
            | "drained" | "degraded" | "restarts" => Self::Busy,
            "unreachable" | "lost" | "failed" | "failing" | "halted" | "unschedulable" | "suspended" | "lapsed"
            | "stops" => Self::Bad,
            _ => Self::Plain,
        }
    }

    pub(super) fn class(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Good => "good",
            Self::Busy => "busy",
            Self::Bad => "bad",
        }
    }
}

impl Form {
    pub(super) fn filter(fields: Vec<Field>) -> Self {
        Self { title: None, action: None, is_posted: false, fields, submit: "Show", question: None }
    }

    pub(super) fn post(action: &'static str, fields: Vec<Field>, submit: &'static str) -> Self {
        Self { title: None, action: Some(action), is_posted: true, fields, submit, question: None }
    }

    pub(super) fn titled(self, title: &'static str) -> Self {
        Self { title: Some(title), ..self }
    }
}

impl Field {
    pub(super) fn text(name: &'static str, label: &'static str, value: &str) -> Self {
        Self { name, label, kind: "text", value: value.into(), ..Self::default() }
    }

    pub(super) fn hidden(name: &'static str, value: &str) -> Self {
        Self { kind: "hidden", ..Self::text(name, "", value) }
    }

    pub(super) fn choice(
        name: &'static str,
        label: &'static str,
        value: &str,
        options: impl IntoIterator<Item = (impl ToString, impl ToString)>,
    ) -> Self {
        let options = options.into_iter().map(|(value, label)| (value.to_string(), label.to_string())).collect();
        Self { options, ..Self::text(name, label, value) }
    }

    pub(super) fn of_kind(self, kind: &'static str) -> Self {
        Self { kind, ..self }
    }

    pub(super) fn hinted(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

/// Returns page number `page` of `items`, counted from 1, and links to the previous and next pages if there are any.
pub(super) fn paged<T>(
    items: Vec<T>,
    size: usize,
    page: Option<usize>,
    link: impl Fn(&str) -> String,
) -> (Vec<T>, Option<Block>) {
    let pages = items.len().div_ceil(size).max(1);
    let page = page.unwrap_or(1).clamp(1, pages);
    let mut links = Vec::new();
    for (label, other) in [("Back to", page - 1), ("On to", page + 1)] {
        if (1..=pages).contains(&other) {
            links.push((format!("{label} page {other} of {pages}"), link(&other.to_string())));
        }
    }
    let shown = items.into_iter().skip((page - 1) * size).take(size).collect();
    let pager = (pages > 1).then_some(Block::Links(links));
    (shown, pager)
}
