//! Organizations, teams, projects and keys, with their limits and money, as the controller and the picker both see them.

#![warn(clippy::disallowed_methods)]

mod cache_users;
mod limits;
mod money;
mod path;
mod period;
mod scope;
pub mod secret;
mod spend;
mod version;

pub use cache_users::{CacheUse, CacheUsers};
pub use limits::Limits;
pub use money::{Amount, Price};
pub use path::{Level, Path};
pub use period::{Millis, Period, instant, millis};
pub use scope::{Scope, ScopeId, Secret};
pub use spend::{Spend, SpendHistory};
pub use version::StoreVersion;
