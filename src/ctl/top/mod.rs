//! `ctl top`: pools, queues and replicas, as they change.

mod board;
mod screen;

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{Result, ensure};
use futures_util::{Stream, StreamExt, stream};
use llmgw_controller_core::api::endpoints;
use ratatui::{DefaultTerminal, crossterm::event};
use tokio::sync::mpsc;

use self::{
    board::{Board, FleetState},
    screen::Screen,
};
use super::client::{Client, ClientError};
use crate::{cli::Output, signals::StopSignals};

const REFRESH_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_INTERVAL: Duration = Duration::from_millis(100);

pub(super) async fn run(client: &Client, interval: Duration, output: Output) -> Result<()> {
    ensure!(interval >= MIN_INTERVAL, "--interval must be at least {MIN_INTERVAL:?}");
    let first = fetch(client).await?;
    if output == Output::Json || !io::stdout().is_terminal() {
        return output.print(&first, |state| Board::of(state).to_text());
    }
    let later = stream::unfold((), async |()| {
        tokio::time::sleep(interval).await;
        let late = || Err(ClientError::Unreachable("the controller".into(), "it does not answer".into()));
        Some((tokio::time::timeout(REFRESH_TIMEOUT, fetch(client)).await.unwrap_or_else(|_| late()), ()))
    });
    let signals = StopSignals::listen()?;
    let watched = watch(&mut ratatui::try_init()?, Screen::new(Board::of(&first)), later, signals).await;
    ratatui::restore();
    watched
}

async fn fetch(client: &Client) -> Result<FleetState, ClientError> {
    let (activity, pools, replicas) = tokio::try_join!(
        client.call(endpoints::SHOW_ACTIVITY, &()),
        client.list(endpoints::LIST_POOLS),
        client.list(endpoints::LIST_REPLICAS)
    )?;
    Ok(FleetState { activity, pools, replicas })
}

/// Redraws until the user quits. Key presses are handled even while the server is slow to respond.
async fn watch(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    states: impl Stream<Item = Result<FleetState, ClientError>>,
    mut signals: StopSignals,
) -> Result<()> {
    let (sender, mut events) = mpsc::channel(16);
    std::thread::spawn(move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {});
    let mut states = std::pin::pin!(states);
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        tokio::select! {
            Some(state) = states.next() => screen.update(state.map(|state| Board::of(&state))),
            event = events.recv() => if !event.is_some_and(|event| screen.handle_event(&event)) {
                return Ok(());
            },
            () = signals.next() => return Ok(()),
        }
    }
}
