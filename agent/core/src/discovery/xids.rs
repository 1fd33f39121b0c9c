//! The Xid errors that cards have raised. The driver reports each once, so they are kept until the card is reset.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct XidHistory {
    boot_id: String,
    /// Each GPU's errors, by its UUID.
    cards: BTreeMap<String, CardErrors>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CardErrors {
    xids: BTreeSet<u32>,
    /// The card's energy counter at its latest error, or when it could next be read. Reloading the driver resets it.
    energy_millijoules: Option<u64>,
}

impl XidHistory {
    /// Continues the `saved` history, unless the node has rebooted since.
    pub fn resume(saved: Option<Self>, boot_id: String) -> Self {
        saved.filter(|saved| saved.boot_id == boot_id).unwrap_or(Self { boot_id, cards: BTreeMap::new() })
    }

    pub fn record(&mut self, uuid: String, xid: u32, energy_millijoules: Option<u64>) {
        let card = self.cards.entry(uuid).or_default();
        card.xids.insert(xid);
        card.energy_millijoules = energy_millijoules.or(card.energy_millijoules);
    }

    /// A card's errors. They are forgotten if its energy counter has gone back.
    pub fn errors_of(&mut self, uuid: &str, energy_millijoules: Option<u64>) -> Vec<u32> {
        let at_error = self.cards.get(uuid).and_then(|card| card.energy_millijoules);
        if energy_millijoules.zip(at_error).is_some_and(|(now, at_error)| now < at_error) {
            self.cards.remove(uuid);
        }
        let Some(card) = self.cards.get_mut(uuid) else { return Vec::new() };
        card.energy_millijoules = card.energy_millijoules.or(energy_millijoules);
        card.xids.iter().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_lasts_until_the_node_boots_or_the_driver_is_loaded_anew() {
        let mut saved = XidHistory::resume(None, "first".into());
        saved.record("GPU-0".into(), 79, Some(5000));
        let after =
            |boot: &str, energy| XidHistory::resume(Some(saved.clone()), boot.into()).errors_of("GPU-0", energy);
        assert_eq!([after("first", Some(6000)), after("first", None)], [[79], [79]]);
        assert!(after("first", Some(10)).is_empty() && after("second", Some(6000)).is_empty());
    }
}
