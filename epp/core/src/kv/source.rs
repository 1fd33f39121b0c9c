//! Finds where an engine publishes its KV events. Only the ports are trusted: the host is always the replica's own.

use llmgw_config::EngineKind;
use llmgw_config::engine_traits::KvEventsRoute;
use serde_json::Value;

/// The ZeroMQ ports on which an engine publishes and replays its KV events.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EventSource {
    pub port: u16,
    pub replay_port: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum EventSourceError {
    #[error("the engine names no publisher on a TCP port; start it with --kv-events-config")]
    Unnamed,
    #[error("the engine has several data-parallel ranks, each with a cache of its own")]
    SeveralRanks,
}

impl EventSource {
    /// The engine's HTTP path that reports its event ports. `None` for an engine that publishes no KV events.
    pub fn route(engine: EngineKind) -> Option<&'static str> {
        engine.traits().kv_events.map(|route| match route {
            KvEventsRoute::EventSources => "/kv_event_sources",
            KvEventsRoute::ServerInfo => "/server_info",
        })
    }

    pub fn read(engine: EngineKind, response: &[u8]) -> Result<Self, EventSourceError> {
        let response: Value = serde_json::from_slice(response).unwrap_or_default();
        let (has_several, [port, replay_port]) = if engine.traits().kv_events == Some(KvEventsRoute::ServerInfo) {
            let events = &response["kv_events"];
            let port = |field: &str| events[field].as_u64()?.try_into().ok();
            (events["dp_size"].as_u64() > Some(1), ["endpoint_port_base", "replay_endpoint_port_base"].map(port))
        } else {
            let port =
                |field: &str| response["0"][field].as_str()?.strip_prefix("tcp://")?.rsplit_once(':')?.1.parse().ok();
            (!response["1"].is_null(), ["endpoint", "replay_endpoint"].map(port))
        };
        if has_several {
            Err(EventSourceError::SeveralRanks)
        } else {
            Ok(Self { port: port.ok_or(EventSourceError::Unnamed)?, replay_port })
        }
    }
}
