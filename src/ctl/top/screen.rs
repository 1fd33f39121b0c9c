//! Drawing the board in a terminal, and moving about in it.

use ratatui::{
    Frame,
    crossterm::event::{Event, KeyCode, KeyModifiers},
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Block, Borders, Paragraph},
};

use super::board::Board;
use crate::{ctl::client::ClientError, table};

const HELP: &str = "q quit   tab next pane   arrows, page up, page down scroll";
/// A pane's title and its headings.
const FRAME_LINES: usize = 2;
const MIN_LINES_FOR_ALL_PANES: u16 = 14;
const PAGE: usize = 10;
const UNHEALTHY_STATES: [&str; 3] = ["Ejected", "Failed", "Unreachable"];

pub(super) struct Screen {
    board: Board,
    /// Why `board` is out of date.
    error: Option<String>,
    focus: usize,
    /// For each pane, the rows above its first.
    scrolled: [usize; 3],
    /// Columns left of the first.
    panned: u16,
}

impl Screen {
    pub(super) fn new(board: Board) -> Self {
        Self { board, error: None, focus: 2, scrolled: [0; 3], panned: 0 }
    }

    pub(super) fn update(&mut self, board: Result<Board, ClientError>) {
        match board {
            Ok(board) => {
                self.board = board;
                self.error = None;
            }
            Err(error) => self.error = Some(format!("out of date: {error}")),
        }
    }

    /// Returns false if the user has asked to quit.
    pub(super) fn handle_event(&mut self, event: &Event) -> bool {
        let Some(key) = event.as_key_press_event() else { return true };
        let panes = self.scrolled.len();
        let scrolled = &mut self.scrolled[self.focus];
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Tab => self.focus = (self.focus + 1) % panes,
            KeyCode::BackTab => self.focus = (self.focus + panes - 1) % panes,
            KeyCode::Down | KeyCode::Char('j') => *scrolled += 1,
            KeyCode::Up | KeyCode::Char('k') => *scrolled = scrolled.saturating_sub(1),
            KeyCode::PageDown => *scrolled += PAGE,
            KeyCode::PageUp => *scrolled = scrolled.saturating_sub(PAGE),
            KeyCode::Right => self.panned = self.panned.saturating_add(PAGE as u16),
            KeyCode::Left => self.panned = self.panned.saturating_sub(PAGE as u16),
            _ => {}
        }
        true
    }

    pub(super) fn draw(&mut self, frame: &mut Frame<'_>) {
        let third = usize::from(frame.area().height) * 3 / 10;
        let fitted = |index: usize| Constraint::Length((self.board.panes[index].rows.len() + 1).min(third) as u16);
        let heights = [Constraint::Length(1), fitted(0), fitted(1), Constraint::Fill(1), Constraint::Length(1)];
        let [top, panes @ .., bottom] = Layout::vertical(heights).areas::<5>(frame.area());
        frame.render_widget(Line::from(&*self.board.summary).bold(), top);
        frame.render_widget(
            self.error.as_deref().map_or(Line::from(HELP).dim(), |error| Line::from(error).red()),
            bottom,
        );
        if frame.area().height < MIN_LINES_FOR_ALL_PANES {
            return self.draw_pane(frame, self.focus, panes[0].union(panes[2]));
        }
        for (index, area) in panes.into_iter().enumerate() {
            self.draw_pane(frame, index, area);
        }
    }

    fn draw_pane(&mut self, frame: &mut Frame<'_>, index: usize, area: Rect) {
        let pane = &self.board.panes[index];
        let scrolled = &mut self.scrolled[index];
        let rows = pane.rows.len() - 1;
        let room = usize::from(area.height).saturating_sub(FRAME_LINES);
        *scrolled = (*scrolled).min(rows.saturating_sub(room));
        let part =
            if rows > room { format!("{}-{} of {rows} ", *scrolled + 1, *scrolled + room) } else { String::new() };
        let text = table::render(&pane.rows);
        let mut lines = text.lines().zip(&pane.rows).map(|(line, cells)| {
            let is_unhealthy = cells.get(1).is_some_and(|state| UNHEALTHY_STATES.contains(&state.as_str()));
            if is_unhealthy { Line::from(line).red() } else { Line::from(line) }
        });
        let headings = lines.next().map(Stylize::bold);
        let shown = Vec::from_iter(headings.into_iter().chain(lines.skip(*scrolled).take(room)));
        let style = if index == self.focus { Style::new().cyan() } else { Style::new().dim() };
        let block = Block::new().borders(Borders::TOP).border_style(style).title(format!("{} {part}", pane.title));
        frame.render_widget(Paragraph::new(shown).scroll((0, self.panned)).block(block), area);
    }
}
