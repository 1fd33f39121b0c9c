//! Parses a client's request, and rewrites it for an engine.
//!
//! Begin with [`Head`] for the headers and [`Request`] for the body. [`Rewrite`] lists the changes made for an engine.

mod additions;
mod audio;
mod body;
mod caller;
mod continuation;
mod credentials;
mod first_message;
mod handoff;
mod head;
mod isolation;
mod labels;
mod media;
mod multipliers;
mod output_cap;
mod prompt;
mod rewrite;
#[cfg(test)]
mod tests;
mod unpriced;

pub use additions::AddedFields;
pub use audio::AUDIO_TOKENS_PER_SECOND;
pub use body::Request;
pub use caller::Caller;
pub(crate) use caller::{PIN_HEADER, PROFILE_HEADER};
pub(crate) use continuation::Continuation;
pub use credentials::Credentials;
pub use handoff::Handoff;
pub use head::{Call, Head};
pub use isolation::{PromptCache, salt_text};
pub use labels::Labels;
pub use rewrite::{Rewrite, UsageReports, Withheld};
