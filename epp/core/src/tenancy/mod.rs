//! Authenticates a request, and checks its model access, rate limits and budgets.
//!
//! [`Directory`] finds the key's [`Identity`], [`ModelCatalog`] selects the models, and [`Ledger`] reserves a
//! [`QuotaRequest`].

mod allowance;
mod catalog;
mod directory;
mod identity;
mod ledger;
mod me;
mod quota;
mod spend_counter;
#[cfg(test)]
mod tests;
mod verdict;
mod warnings;
mod window;

pub(crate) use allowance::{ASSUMED_LONGEST_OUTPUT, longest_output};
pub use allowance::{Allowance, Cap};
pub use catalog::{ModelCatalog, ModelChoice, ModelSelection};
pub use directory::Directory;
pub use identity::Identity;
pub use ledger::{Ledger, LimitUse};
pub use quota::{ActualUsage, QuotaRequest};
pub use verdict::{LimitExceeded, LimitKind, LimitReading, Refusal, Verdict};
pub use warnings::Warnings;
