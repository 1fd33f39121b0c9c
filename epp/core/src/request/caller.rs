//! The caller's identity and routing preferences, as read from request headers.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use llmgw_config::Settings;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, error::excerpt};

const BAND_HEADER: &str = "x-llmgw-band";
const TENANT_HEADER: &str = "x-llmgw-tenant";
pub(crate) const PROFILE_HEADER: &str = "x-llmgw-profile";
pub(crate) const PIN_HEADER: &str = "x-llmgw-replica";
/// The headers in which coding agents name their session: Claude Code's, Codex's and OpenCode's.
const SESSION_HEADERS: [&str; 4] = ["x-claude-code-session-id", "session-id", "x-session-affinity", "x-session-id"];
/// The headers that name a subagent. A subagent shares its session's id but not its context, so they are hashed too.
const SUBAGENT_HEADERS: [&str; 2] = ["x-claude-code-agent-id", "thread-id"];
const MAX_TENANT_BYTES: usize = 128;

/// Who a request is from, and how it asks to be routed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Caller {
    /// The index of the band in the settings. 0 is the highest band.
    pub band: usize,
    pub tenant: Arc<str>,
    pub profile: Option<String>,
    /// The routing profile of the API key. Unlike `profile`, it is ignored if the settings lack it.
    pub key_profile: Option<String>,
    /// The replica that the `x-llmgw-replica` header pins the request to. No other replica may serve it.
    pub pin: Option<String>,
    /// A hash of the request's session id and subagent id.
    pub session: Option<u64>,
    /// When the picker is another gateway's extension, the only endpoints that the gateway will send the request to. An
    /// entry without a port allows any port.
    pub subset: Option<Vec<(IpAddr, Option<u16>)>>,
    /// When the picker is another gateway's extension, the number of replicas that the gateway can try in turn.
    pub max_attempts: Option<usize>,
    /// The served names of the fallback models that may serve the request. `None` allows all of the model's fallbacks.
    pub fallbacks: Option<Vec<Arc<str>>>,
    /// The cache salt, which keeps this caller's prompts from matching other callers' in any cache.
    pub salt: Option<u64>,
    /// Whether the request may be sent to an external provider.
    pub allows_external: bool,
    /// The replicas that have already failed this request, with the most recent last.
    pub avoided: Vec<SocketAddr>,
}

impl Caller {
    pub fn anonymous(settings: &Settings) -> Self {
        Self {
            band: settings.admission.default_band(),
            tenant: "default".into(),
            allows_external: settings.auth.allow_external,
            ..Self::default()
        }
    }

    pub(crate) fn can_reach(&self, address: SocketAddr) -> bool {
        let covers =
            |(ip, port): &(IpAddr, Option<u16>)| *ip == address.ip() && port.is_none_or(|port| port == address.port());
        self.subset.as_ref().is_none_or(|subset| subset.iter().any(covers))
    }

    pub(super) fn read_header(&mut self, name: &str, value: &str, settings: &Settings) -> Result<(), Error> {
        match name {
            _ if value.is_empty() => {}
            BAND_HEADER | TENANT_HEADER if settings.auth.enabled => {}
            BAND_HEADER => {
                let unknown = || Error::UnknownChoice { header: BAND_HEADER, value: excerpt(value) };
                self.band = settings.admission.band_named(value).ok_or_else(unknown)?;
            }
            TENANT_HEADER if value.len() > MAX_TENANT_BYTES => {
                return Err(Error::InvalidRequest("The header `x-llmgw-tenant` is longer than 128 bytes."));
            }
            TENANT_HEADER => self.tenant = value.into(),
            PROFILE_HEADER => self.profile = Some(excerpt(value)),
            PIN_HEADER => self.pin = Some(value[..value.floor_char_boundary(1024)].to_owned()),
            _ if names_conversation(name, settings) => {
                // The hashes are summed, because headers can come in any order.
                self.session = Some(self.session.unwrap_or(0).wrapping_add(xxh3_64(value.as_bytes())));
            }
            _ => {}
        }
        Ok(())
    }
}

fn names_conversation(header: &str, settings: &Settings) -> bool {
    SESSION_HEADERS.contains(&header)
        || SUBAGENT_HEADERS.contains(&header)
        || header.eq_ignore_ascii_case(&settings.routing.prefix.session_affinity.header)
}
