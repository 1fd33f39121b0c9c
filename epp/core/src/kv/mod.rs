//! The precise prefix index, which is built from engines' KV cache events.
//!
//! A block is identified by its prefix hash: the picker's own hash of its tokens and of all the tokens before it.

mod events;
mod index;
mod source;
#[cfg(test)]
mod tests;
mod tokens;

pub use events::{Batch, Malformed};
pub(crate) use index::PreciseIndex;
pub use source::{EventSource, EventSourceError};
pub use tokens::Tokens;
