//! The tenancy tree, the changes that can be made to it, and what it has spent.

mod editor;
mod manifest;
mod spending;
#[cfg(test)]
mod tests;
mod tree;

pub use editor::{Change, Delivery, Editor, Issued, Note, TenancyError};
pub use manifest::{Declaration, read_manifest};
pub use spending::Spending;
pub use tree::{Entry, Link, Tree};
