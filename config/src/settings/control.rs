//! The `controller` settings, and the `tls` settings for connections between the roles.

use std::{path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::Check;
use crate::units::duration;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Controller {
    /// How often agents send a heartbeat. An agent that misses three is unreachable.
    #[serde(deserialize_with = "duration")]
    pub heartbeat_interval: Duration,
    /// How long an agent must be silent before its replicas may be treated as lost.
    #[serde(deserialize_with = "duration")]
    pub lost_after: Duration,
    /// No node is treated as lost while more than this share of the agents is missing.
    pub max_missing_share: f64,
    /// How long a controller that has just started waits for agents.
    #[serde(deserialize_with = "duration")]
    pub startup_grace: Duration,
    /// How long the requests on a draining replica have to finish.
    #[serde(deserialize_with = "duration")]
    pub drain_timeout: Duration,
    /// How long resource files must stay unchanged before a change that takes something away is applied.
    #[serde(deserialize_with = "duration")]
    pub removal_delay: Duration,
    /// The wait before a restart after a model's first failure. It doubles with each consecutive failure.
    #[serde(deserialize_with = "duration")]
    pub restart_backoff: Duration,
    #[serde(deserialize_with = "duration")]
    pub max_restart_backoff: Duration,
    /// How many failures within `quarantineFor`, of workloads that ran well elsewhere, take a GPU out of use. 0 turns
    /// quarantine off.
    pub quarantine_after: u32,
    #[serde(deserialize_with = "duration")]
    pub quarantine_for: Duration,
    /// Whether nodes that claim one fabric are checked against each other.
    pub verify_fabrics: bool,
}

impl Default for Controller {
    fn default() -> Self {
        Self {
            heartbeat_interval: Duration::from_secs(5),
            lost_after: Duration::from_secs(60),
            max_missing_share: 0.5,
            startup_grace: Duration::from_secs(15),
            drain_timeout: Duration::from_secs(600),
            removal_delay: Duration::from_secs(15),
            restart_backoff: Duration::from_secs(2),
            max_restart_backoff: Duration::from_secs(300),
            quarantine_after: 3,
            quarantine_for: Duration::from_secs(6 * 3600),
            verify_fabrics: true,
        }
    }
}

impl Controller {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        check.duration("controller.heartbeatInterval", self.heartbeat_interval);
        check.duration("controller.lostAfter", self.lost_after);
        check.within("controller.maxMissingShare", self.max_missing_share, 0.0..=1.0);
        check.duration("controller.startupGrace", self.startup_grace);
        check.duration("controller.drainTimeout", self.drain_timeout);
        check.duration("controller.removalDelay", self.removal_delay);
        check.duration("controller.restartBackoff", self.restart_backoff);
        check.duration("controller.maxRestartBackoff", self.max_restart_backoff);
        check.within("controller.quarantineAfter", self.quarantine_after, 0..=100);
        check.duration("controller.quarantineFor", self.quarantine_for);
    }
}

/// This process's PEM files for TLS between the controller and its agents and pickers.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub ca: PathBuf,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// A service account token file, which a client on Kubernetes presents in place of a certificate.
    pub token: Option<PathBuf>,
}

impl Tls {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        for (field, path) in [("tls.cert", &self.cert), ("tls.key", &self.key)] {
            match (path, &self.token) {
                (None, None) => check.fail(field, "is required"),
                (Some(_), Some(_)) => check.fail(field, "cannot stand beside `token`"),
                _ => {}
            }
        }
    }
}
