use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGINT, SIGTERM and a terminal's hang-up. The first asks for a drain, and a second cuts it short.
pub(crate) struct StopSignals([Signal; 2], Option<Signal>);

impl StopSignals {
    pub(crate) fn listen() -> io::Result<Self> {
        // A limit on the size of files then fails a write, as a full disk does, and does not end the process.
        drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
        let hangup = (!is_under_nohup()).then(|| signal(SignalKind::hangup())).transpose()?;
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?], hangup))
    }

    pub(crate) async fn next(&mut self) {
        let Self([interrupt, terminate], hangup) = self;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
    }
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    // The lowest bit is signal 1.
    ignored.is_some_and(|mask| mask & 1 == 1)
}
