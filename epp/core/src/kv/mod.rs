//! What an engine has cached, from its own reports. Blocks are named by our hash of their tokens, not by the engine's.

mod events;
mod index;
mod source;
#[cfg(test)]
mod tests;
mod tokens;

pub use events::{Batch, Malformed};
pub(crate) use index::PreciseIndex;
pub use source::{NoSource, Source};
pub use tokens::Tokens;
