//! The tenancy tree, the changes that can be made to it, and what it has spent.

mod account;
mod budget_warnings;
mod editor;
mod gateways;
mod groups;
mod manifest;
mod recovery;
mod retention;
mod spending;
mod store_history;
#[cfg(test)]
mod tests;
mod tree;
mod unfinished;

pub use account::{Account, AccountId, AccountStatus, Accounts, Email, Identity, Session};
pub use budget_warnings::{BudgetWarning, budget_warnings};
pub use editor::{
    AccountChange, AccountError, Amendment, AuditEvent, Change, Delivery, Editor, ImportedKey, ImportedScope, Issued,
    PLAYGROUND_KEY, TenancyError, apply, import, sign_on, teams,
};
pub(crate) use editor::{limits_error, rule_error};
pub use gateways::{GatewayState, GatewayView, Gateways};
pub use groups::{Access, GroupConfirmation, GroupMap, Person};
pub use llmgw_config::settings::Role;
pub use manifest::{Declaration, read_manifest};
pub use recovery::{CarriedOver, Recovery};
pub use retention::{HourlyCount, oldest_hours_kept};
pub use spending::{Charge, Spending};
pub use store_history::{StoreHistory, StoreRelation};
pub use tree::{Entry, Groups, Link, SecretName, Tree};
pub use unfinished::{RequestKey, Unfinished};
