//! One JSON object a line, on standard error.

use llmgw_config::settings::LogLevel;
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// Lines are dropped beyond this backlog, rather than hold up requests behind a slow reader.
const BACKLOG_LINES: usize = 16_384;

/// Dropping the guard writes what is left.
pub(crate) fn start(level: LogLevel) -> WorkerGuard {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BACKLOG_LINES).finish(std::io::stderr());
    let format = tracing_subscriber::fmt::layer().json().flatten_event(true).with_target(false).with_writer(writer);
    // Libraries' debug output would include request bodies.
    tracing_subscriber::registry().with(format).with(Targets::new().with_target("llmgw", level)).init();
    guard
}
