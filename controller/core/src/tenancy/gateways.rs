//! Tracks the gateways that hold API keys, and the revision of the keys that each has confirmed.

use std::collections::BTreeMap;

use llmgw_tenancy::Millis;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Beyond this many gateways, disconnected ones are forgotten.
const MAX_GATEWAYS: usize = 4096;

/// The known gateways. A disconnected one may still be serving, so it is kept until it reconnects, reports a shutdown
/// or is forgotten.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gateways(BTreeMap<String, Gateway>);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Gateway {
    #[serde(skip)]
    connections: u32,
    confirmed: i64,
    /// For a gateway that has stopped, the time until which it could restart from its saved keys.
    stopped_until: Option<Millis>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GatewayState {
    Connected,
    Away,
    Stopped,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GatewayView {
    pub name: String,
    pub state: GatewayState,
    /// Whether the gateway has confirmed the revision that was asked about.
    pub has_confirmed: bool,
}

impl Gateways {
    pub fn connect(&mut self, name: &str) {
        if self.0.len() >= MAX_GATEWAYS {
            self.0.retain(|_, gateway| gateway.connections > 0);
        }
        let gateway = self.0.entry(name.into()).or_default();
        gateway.connections += 1;
        gateway.confirmed = 0;
        gateway.stopped_until = None;
    }

    pub fn disconnect(&mut self, name: &str) {
        if let Some(gateway) = self.0.get_mut(name) {
            gateway.connections = gateway.connections.saturating_sub(1);
        }
    }

    /// Records that a gateway has this revision. An unknown gateway is added, as when another one reports it.
    pub fn confirm(&mut self, name: &str, revision: i64) {
        if self.0.len() < MAX_GATEWAYS || self.0.contains_key(name) {
            let gateway = self.0.entry(name.into()).or_default();
            gateway.confirmed = gateway.confirmed.max(revision);
        }
    }

    /// Records that a gateway has stopped, but could restart from its saved keys until `until`.
    pub fn stop(&mut self, name: &str, until: Millis) {
        // A second connection means that the gateway's successor already uses the name.
        if let Some(gateway) = self.0.get_mut(name).filter(|gateway| gateway.connections <= 1) {
            gateway.stopped_until = Some(until);
        }
    }

    /// Removes a disconnected gateway. Returns false if the gateway is unknown or connected.
    pub fn forget(&mut self, name: &str) -> bool {
        let is_disconnected = self.0.get(name).is_some_and(|gateway| gateway.connections == 0);
        if is_disconnected {
            self.0.remove(name);
        }
        is_disconnected
    }

    pub fn prune(&mut self, now: Millis) {
        self.0.retain(|_, gateway| gateway.connections > 0 || gateway.stopped_until.is_none_or(|until| now < until));
    }

    /// Adds the gateways that an earlier controller knew.
    pub fn merge_earlier(&mut self, earlier: Self) {
        for (name, gateway) in earlier.0 {
            self.0.entry(name).or_insert(gateway);
        }
    }

    /// Copies the confirmations that another controller has from gateways that are not connected to this one.
    pub fn take_confirmations(&mut self, others: &Self) {
        for (name, gateway) in self.0.iter_mut().filter(|(_, gateway)| gateway.connections == 0) {
            gateway.confirmed = gateway.confirmed.max(others.0.get(name).map_or(0, |other| other.confirmed));
        }
    }

    pub fn views(&self, revision: i64, now: Millis) -> Vec<GatewayView> {
        let view = |(name, gateway): (&String, &Gateway)| {
            let state = match gateway.stopped_until {
                Some(until) if until <= now => return None,
                Some(_) => GatewayState::Stopped,
                None if gateway.connections > 0 => GatewayState::Connected,
                None => GatewayState::Away,
            };
            Some(GatewayView { name: name.clone(), state, has_confirmed: gateway.confirmed >= revision })
        };
        self.0.iter().filter_map(view).collect()
    }
}
