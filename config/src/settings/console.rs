//! The `console` settings: sign-up, login and sessions in the web console.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Auth, Check, Oidc, section};
use crate::units::duration;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Console {
    pub enabled: bool,
    /// Whether people may sign in with a password. If false, they sign in only through `oidc`.
    pub passwords: bool,
    #[serde(deserialize_with = "section")]
    pub oidc: Oidc,
    /// Anyone who reaches the console may ask for an account.
    pub signup: bool,
    #[serde(deserialize_with = "duration")]
    pub session_ttl: Duration,
    /// The most API keys that one person may hold.
    pub max_keys: u32,
    /// How many proxies in front of the gateway add to `X-Forwarded-For`.
    pub trusted_proxies: u32,
}

impl Default for Console {
    fn default() -> Self {
        Self {
            enabled: false,
            passwords: true,
            oidc: Oidc::default(),
            signup: true,
            session_ttl: Duration::from_secs(12 * 3600),
            max_keys: 20,
            trusted_proxies: 0,
        }
    }
}

impl Console {
    pub fn takes_signups(&self) -> bool {
        self.signup && self.passwords
    }

    pub(super) fn check(&self, auth: &Auth, check: &mut Check<'_>) {
        if self.enabled && !auth.enabled {
            check.fail("console.enabled", "needs `auth.enabled`, without which its keys and limits would mean nothing");
        }
        if !self.passwords && self.oidc.issuer.is_none() {
            check.fail("console.passwords", "can be off only with `console.oidc`, or nobody could log in");
        }
        self.oidc.check(check);
        check.duration("console.sessionTtl", self.session_ttl);
        check.within("console.maxKeys", self.max_keys, 0..=1000);
        check.within("console.trustedProxies", self.trusted_proxies, 0..=8);
    }
}
