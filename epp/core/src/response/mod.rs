//! Meters an engine's answer on its way to the client, and ends it cleanly when the engine does not.

mod engine_error;
mod events;
mod json_usage;
mod relay;
mod reply;
mod sse;
#[cfg(test)]
mod tests;
mod transcript;
mod usage;

pub(crate) use engine_error::LACKS_MODEL;
pub use relay::{Relay, Retry};
pub use reply::{Ending, EngineHead, Expectation, Opening, Reply, Step};
pub use usage::Usage;
