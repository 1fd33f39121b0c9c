//! Reads what a client sent, and prepares what an engine gets.

mod body;
mod head;
mod media;
mod prompt;
mod rewrite;
#[cfg(test)]
mod tests;

pub use body::Request;
pub use head::{Call, Head};
pub use rewrite::Rewrite;
