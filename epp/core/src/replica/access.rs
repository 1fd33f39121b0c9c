//! How to reach an engine that llmgw does not run, beyond its address.

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
};

use llmgw_config::EndpointUrl;
use xxhash_rust::xxh3::xxh3_64;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Access {
    /// The `Host` header, if the engine's URL has a name.
    pub host: Option<Arc<str>>,
    /// What the engine calls the model, if that is not the served name.
    pub model: Option<Arc<str>>,
    pub proxy: Option<Arc<Proxy>>,
}

/// How to reach an engine that needs TLS, an API key or a path prefix. Several such engines may share one socket.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Proxy {
    pub url: EndpointUrl,
    pub socket: SocketAddr,
    /// The name of an entry in the `credentials` setting.
    pub credential: Option<String>,
}

impl Proxy {
    /// An address that distinguishes this engine from others at the same socket.
    pub fn engine_address(&self) -> SocketAddr {
        placeholder_address(&format!("{} {}", self.url, self.socket))
    }
}

/// A unique address in the IPv6 discard prefix, `100::/64`.
pub(super) fn placeholder_address(name: &str) -> SocketAddr {
    (Ipv6Addr::from_bits(0x100 << 112 | u128::from(xxh3_64(name.as_bytes()))), 0).into()
}
