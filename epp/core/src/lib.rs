//! The picker's logic, without I/O. Time and randomness are passed in.
//!
//! Begin with [`dispatch`], which queues each request and chooses its replica. [`request`] parses and rewrites
//! requests, [`response`] follows the engines' responses, and [`tenancy`] applies keys, limits and budgets.

pub mod adapter;
mod api;
pub mod content;
pub mod dispatch;
mod error;
mod json;
pub mod jwt;
pub mod kv;
mod label_map;
mod model_names;
mod prefix;
mod rates;
mod replica;
pub mod request;
pub mod response;
mod schedule;
pub mod tenancy;
pub mod trace_context;

pub use api::{Api, Dialect, ModelCard, model_card, model_list};
pub use error::{Error, ErrorReply, StreamPosition};
pub use label_map::LabelMap;
pub use llmgw_fleet::scrape;
pub use schedule::SCORER_NAMES;

/// A moment, as the time since the Unix epoch on a clock that never goes back.
pub type Time = std::time::Duration;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
