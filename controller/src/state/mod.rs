//! The state that each feature keeps between requests. [`crate::hub::Hub`] owns it, and none of it depends on the hub.

pub(crate) mod agent_streams;
pub(crate) mod budgets;
pub(crate) mod console;
pub(crate) mod expiring_cache;
pub(crate) mod idempotency;
pub(crate) mod insight;
pub(crate) mod publisher;
pub(crate) mod task_failures;
pub(crate) mod tenants;
