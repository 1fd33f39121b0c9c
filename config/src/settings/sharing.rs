//! The `sharing` settings: how pickers exchange their load through Redis.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, Redis};
use crate::units::duration;

/// Pickers tell one another, through Redis, which requests they have sent to which replicas.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Sharing {
    /// Whether sharing is on. By default it is on if Redis is configured.
    pub(super) enabled: Option<bool>,
    #[serde(deserialize_with = "duration")]
    pub interval: Duration,
}

impl Default for Sharing {
    fn default() -> Self {
        Self { enabled: None, interval: Duration::from_millis(20) }
    }
}

impl Sharing {
    pub(super) fn check(&self, redis: &Redis, check: &mut Check<'_>) {
        if self.enabled == Some(true) && redis.urls.is_empty() {
            check.fail("sharing.enabled", "needs `redis.urls`");
        }
        if !(Duration::from_millis(5)..=Duration::from_secs(1)).contains(&self.interval) {
            check.fail("sharing.interval", "must be from 5ms to 1s");
        }
    }
}
