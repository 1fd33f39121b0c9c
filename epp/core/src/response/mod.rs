//! Meters an engine's response on its way to the client, and ends it cleanly when the engine does not.
//!
//! Begin with [`ResponseReader`], which reads one engine's response. [`Relay`] joins the responses of several engines
//! into one, and [`EngineWork`] determines what is charged.

mod adjustments;
mod assembler;
mod bill;
mod counts;
mod deadlines;
mod encoding;
mod engine_error;
mod events;
mod head;
mod keep_alive;
mod meter;
mod output;
mod overflow;
mod plain;
mod reader;
mod relay;
mod retry;
mod scanner;
mod sse;
mod stream;
#[cfg(test)]
mod tests;
mod transcript;
mod usage_filter;

pub use adjustments::{Adjustments, RefusedCap, Remedy};
pub(crate) use assembler::Assembler;
pub use bill::{BillingOutcome, EngineWork, Usage};
pub use deadlines::Deadlines;
pub(crate) use engine_error::LACKS_MODEL;
pub use head::EngineHead;
pub use keep_alive::KeepAlive;
pub use reader::{Ending, ExpectedResponse, Opening, ResponseReader, Step};
pub use relay::{Relay, Retry};
pub use retry::RetryPolicy;
pub(crate) use sse::data_of_events;
