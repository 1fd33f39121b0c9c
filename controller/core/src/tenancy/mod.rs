//! The tenancy tree, the changes that can be made to it, and what it has spent.

mod account;
mod editor;
mod manifest;
mod spending;
#[cfg(test)]
mod tests;
mod tree;

pub use account::{Account, AccountId, Accounts, Email, Role, Session, Standing};
pub use editor::{
    AccountChange, AccountError, Amendment, Change, Delivery, Editor, Issued, Note, PLAYGROUND_KEY, TenancyError,
};
pub use manifest::{Declaration, read_manifest};
pub use spending::Spending;
pub use tree::{Entry, Link, Tree};
