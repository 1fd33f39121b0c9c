//! A map with a bounded number of entries, which limits the cardinality of labels whose values clients can choose.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::Time;

/// The name of the entry that is shared by all names that do not fit in the map.
const OTHER: &str = "other";

#[derive(Debug)]
pub struct LabelMap<T> {
    capacity: usize,
    /// Each name's value, with the time of its last use.
    named: BTreeMap<Arc<str>, (T, Time)>,
    other: Option<T>,
}

impl<T: Default> LabelMap<T> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, named: BTreeMap::new(), other: None }
    }

    /// Returns the value for `name`, or the shared `other` value if the name is new and the map is full. A name keeps
    /// its entry until `forget_idle` finds it unused.
    pub fn entry(&mut self, name: &Arc<str>, now: Time) -> &mut T {
        let has_place = self.named.len() < self.capacity || self.named.contains_key(name);
        if !has_place || &**name == OTHER {
            return self.other.get_or_insert_default();
        }
        let (value, used) = self.named.entry(name.clone()).or_default();
        *used = now;
        value
    }

    pub fn forget_idle(&mut self, idle_timeout: Duration, now: Time) {
        self.named.retain(|_, (_, used)| now.saturating_sub(*used) < idle_timeout);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        let named = self.named.iter().map(|(name, (value, _))| (&**name, value));
        named.chain(self.other.iter().map(|value| (OTHER, value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(label_map: &mut LabelMap<u32>, names: &[&str], second: u64) {
        for name in names {
            *label_map.entry(&(*name).into(), Time::from_secs(second)) += 1;
        }
    }

    #[test]
    fn names_beyond_the_capacity_share_a_place_until_an_idle_one_leaves() {
        let mut label_map = LabelMap::new(2);
        count(&mut label_map, &["other", "a", "b", "c", "d"], 0);
        count(&mut label_map, &["b"], 9);
        assert_eq!(Vec::from_iter(label_map.iter()), [("a", &1), ("b", &2), ("other", &3)]);
        label_map.forget_idle(Duration::from_secs(10), Time::from_secs(10));
        count(&mut label_map, &["d", "a"], 10);
        assert_eq!(Vec::from_iter(label_map.iter()), [("b", &2), ("d", &1), ("other", &4)]);
    }
}
