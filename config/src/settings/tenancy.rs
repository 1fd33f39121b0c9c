//! The `auth`, `store`, `redis` and `usage` settings.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Check, Issuer, identity::check_issuers, section};
use crate::{ByteSize, units::duration};

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Auth {
    pub enabled: bool,
    /// The URL at which people reach the gateway, used in the console and in links for claiming a key.
    pub public_url: String,
    /// While auth is off, whether any request may go to an external provider.
    pub allow_external: bool,
    /// While auth is off, the web origins that may call the API, besides the gateway's own. `*` allows all origins.
    #[serde(deserialize_with = "section")]
    pub allowed_origins: Vec<String>,
    /// The issuers whose JWTs may be used in place of API keys, by the names that token rules use.
    #[serde(deserialize_with = "section")]
    pub issuers: BTreeMap<String, Issuer>,
}

impl Default for Auth {
    fn default() -> Self {
        Self {
            enabled: false,
            public_url: "http://localhost:8080".into(),
            allow_external: false,
            allowed_origins: Vec::new(),
            issuers: BTreeMap::new(),
        }
    }
}

impl Auth {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        if !is_url(&self.public_url, &["http", "https"]) {
            check.fail("auth.publicUrl", "must be a URL such as https://llm.example.com");
        }
        for (index, origin) in self.allowed_origins.iter().enumerate() {
            let is_host = |(_, host): (&str, &str)| !host.is_empty() && !host.contains(['/', '*']);
            let is_origin =
                origin.split_once("://").is_some_and(is_host) && origin.bytes().all(|b| b.is_ascii_graphic());
            if !is_origin && origin != "*" {
                let rule = "must be `*`, or an origin such as https://chat.example.com, without a path or a last `/`";
                check.fail(&format!("auth.allowedOrigins[{index}]"), rule);
            }
        }
        check_issuers(&self.issuers, check);
        if self.enabled && self.allow_external {
            check.fail(
                "auth.allowExternal",
                "is for a gateway without keys; give teams the limit `allowExternal` instead",
            );
        }
    }
}

/// The controller's database. Defaults to SQLite in the state directory.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Store {
    pub sqlite_path: Option<PathBuf>,
    pub postgres_url: Option<String>,
    pub postgres_url_file: Option<PathBuf>,
}

impl Store {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        let given = [self.sqlite_path.is_some(), self.postgres_url.is_some(), self.postgres_url_file.is_some()];
        if given.iter().filter(|given| **given).count() > 1 {
            check.fail("store", "takes only one of `sqlitePath`, `postgresUrl` and `postgresUrlFile`");
        }
        if self.postgres_url.as_deref().is_some_and(|url| !is_url(url, &["postgres", "postgresql"])) {
            check.fail("store.postgresUrl", "must be a URL such as postgres://llmgw@db.example.com/llmgw");
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Usage {
    /// How long the record of each request is kept.
    #[serde(deserialize_with = "duration")]
    pub retention: Duration,
    /// The approximate number of request records to keep. Beyond it, the oldest are deleted early.
    pub max_requests: u64,
    /// How long hourly usage totals are kept.
    #[serde(deserialize_with = "duration")]
    pub hourly_retention: Duration,
    /// How many combinations of key, model, end user and tags get separate totals, for one team in one day.
    pub max_label_sets: u32,
    /// The disk space for usage records that a picker keeps until the controller has stored them.
    pub max_journal_bytes: ByteSize,
    /// How long a picker that is stopping tries to deliver its usage records.
    #[serde(deserialize_with = "duration")]
    pub flush_timeout: Duration,
}

impl Default for Usage {
    fn default() -> Self {
        Self {
            retention: 7 * DAY,
            max_requests: 50_000_000,
            hourly_retention: 800 * DAY,
            max_label_sets: 10_000,
            max_journal_bytes: ByteSize::mib(256),
            flush_timeout: Duration::from_secs(5),
        }
    }
}

impl Usage {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        if self.hourly_retention < 32 * DAY {
            check.fail("usage.hourlyRetention", "must be at least 32days, since monthly budgets are rebuilt from it");
        }
        check.duration("usage.flushTimeout", self.flush_timeout);
        check.within("usage.maxJournalBytes", self.max_journal_bytes, ByteSize::kib(64)..=ByteSize::mib(1 << 16));
    }
}

/// The Redis in which pickers count usage against limits together. Without `urls`, each picker counts on its own.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Redis {
    /// The URLs of the Redis server, of the sentinels, or of some nodes of the cluster.
    pub urls: Vec<String>,
    pub mode: RedisMode,
    /// The name under which the sentinels know the primary.
    pub sentinel_service: String,
    pub username: Option<String>,
    pub password_file: Option<PathBuf>,
    pub sentinel_password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub key_prefix: String,
    /// The longest that a request waits for Redis.
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    /// For how long the reservations of a picker that has died go on counting.
    #[serde(deserialize_with = "duration")]
    pub lease_ttl: Duration,
    pub when_down: WhenDown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RedisMode {
    Single,
    Sentinel,
    Cluster,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WhenDown {
    /// Each picker enforces its share of every limit.
    Share,
    Refuse,
}

impl Default for Redis {
    fn default() -> Self {
        Self {
            urls: Vec::new(),
            mode: RedisMode::Single,
            sentinel_service: "mymaster".into(),
            username: None,
            password_file: None,
            sentinel_password_file: None,
            ca_file: None,
            cert_file: None,
            key_file: None,
            key_prefix: "llmgw".into(),
            timeout: Duration::from_millis(250),
            lease_ttl: Duration::from_secs(30),
            when_down: WhenDown::Share,
        }
    }
}

impl Redis {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        for (index, url) in self.urls.iter().enumerate() {
            if !is_url(url, &["redis", "rediss"]) {
                check.fail(
                    &format!("redis.urls[{index}]"),
                    "must be a URL such as redis://HOST:6379, or rediss:// for TLS",
                );
            }
        }
        if self.urls.len() > 1 && self.mode == RedisMode::Single {
            check.fail("redis.urls", "can have several only when `mode` is sentinel or cluster");
        }
        if self.cert_file.is_some() != self.key_file.is_some() {
            check.fail("redis.certFile", "and `keyFile` go together");
        }
        let has_certificates = self.ca_file.is_some() || self.cert_file.is_some();
        if has_certificates && self.urls.iter().any(|url| url.starts_with("redis:")) {
            check.fail("redis.urls", "must start with rediss:// beside `caFile` or `certFile`");
        }
        if !super::is_label(&self.key_prefix) {
            check.fail("redis.keyPrefix", "must be 1 to 63 letters, digits, `-` and `_`");
        }
        check.duration("redis.timeout", self.timeout);
        if !(Duration::from_secs(1)..=Duration::from_secs(3600)).contains(&self.lease_ttl) {
            check.fail("redis.leaseTtl", "must be from 1s to 1h");
        }
    }
}

fn is_url(text: &str, schemes: &[&str]) -> bool {
    let is_whole = |(scheme, rest): (&str, &str)| schemes.contains(&scheme) && !rest.is_empty();
    text.split_once("://").is_some_and(is_whole) && text.bytes().all(|b| b.is_ascii_graphic())
}
