//! The node's name, address and network interface.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use llmgw_config::{OBJECT_NAME_RULE, Settings, is_object_name};
use llmgw_proto::{
    tls::{Credentials, Role},
    transport::Address,
};
use tokio::net::{UdpSocket, lookup_host};

use crate::AgentError;

/// Returns the node's name from the settings, or else from the agent's certificate, or else the host name.
pub async fn node_name(settings: &Settings) -> Result<String, AgentError> {
    let holder = match &settings.tls {
        Some(files) => Credentials::read(files).await?.holder().filter(|holder| holder.role == Role::Agent),
        None => None,
    };
    let host = || rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase().replace('_', "-");
    let name = settings.agent.node_name.clone().or(holder.map(|holder| holder.name)).unwrap_or_else(host);
    if !is_object_name(&name) {
        return Err(AgentError::Name(format!("the node's name `{name}` {OBJECT_NAME_RULE}; set agent.nodeName")));
    }
    Ok(name)
}

/// The address that this machine would send from. Connecting a UDP socket only looks up the route.
pub(crate) async fn address_towards(controller: &Address) -> io::Result<IpAddr> {
    let Address::Tcp { host, port } = controller else { return Ok(Ipv4Addr::LOCALHOST.into()) };
    let target = lookup_host((host.as_str(), *port)).await?.min_by_key(SocketAddr::is_ipv6);
    let target = target.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let any: IpAddr = if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(target).await?;
    Ok(socket.local_addr()?.ip())
}

pub(crate) fn interface_with(address: IpAddr) -> Option<String> {
    let has_it = |interface: &if_addrs::Interface| {
        interface.ip() == address || (interface.is_loopback() && address.is_loopback())
    };
    if_addrs::get_if_addrs().ok()?.into_iter().find(has_it).map(|interface| interface.name)
}
