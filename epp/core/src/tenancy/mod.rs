//! Whose a request is, what it may use, and whether its limits have room for it.

mod claim;
mod directory;
mod identity;
mod ledger;
mod menu;
mod profile;
#[cfg(test)]
mod tests;
mod verdict;
mod window;

pub use claim::{Claim, Used};
pub use directory::Directory;
pub use identity::Identity;
pub use ledger::Ledger;
pub use menu::{Choice, Menu, Order};
pub use verdict::{Bound, Excess, Reading, Refusal, Verdict};
