//! A metric family whose series can be removed by label value.

use std::{collections::BTreeMap, fmt};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::TypedMetric,
};

const SEPARATOR: &str = "\0";

/// A metric family that, unlike prometheus-client's, can drop all the series of a model that has been removed.
pub(super) struct Table<M, const LABELS: usize> {
    name: &'static str,
    help: &'static str,
    labels: [&'static str; LABELS],
    create: fn() -> M,
    series: Mutex<BTreeMap<String, M>>,
}

impl<M: EncodeMetric + TypedMetric, const LABELS: usize> Table<M, LABELS> {
    pub(super) fn new(
        name: &'static str,
        help: &'static str,
        labels: [&'static str; LABELS],
        create: fn() -> M,
    ) -> Self {
        Self { name, help, labels, create, series: Mutex::default() }
    }

    pub(super) fn update<T>(&self, values: [&str; LABELS], change: impl FnOnce(&M) -> T) {
        change(self.series.lock().entry(values.join(SEPARATOR)).or_insert_with(self.create));
    }

    fn pairs<'a>(&self, key: &'a str) -> Vec<(&'static str, &'a str)> {
        self.labels.into_iter().zip(key.split(SEPARATOR)).collect()
    }
}

pub(super) trait Family {
    /// Keeps a series only if `keep(label, value)` is true for each of its labels.
    fn retain(&self, keep: &dyn Fn(&str, &str) -> bool);
    fn encode(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result;
}

impl<M: EncodeMetric + TypedMetric, const LABELS: usize> Family for Table<M, LABELS> {
    fn retain(&self, keep: &dyn Fn(&str, &str) -> bool) {
        self.series.lock().retain(|key, _| self.pairs(key).iter().all(|(name, value)| keep(name, value)));
    }

    fn encode(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let mut family = encoder.encode_descriptor(self.name, self.help, None, M::TYPE)?;
        for (key, metric) in self.series.lock().iter() {
            metric.encode(family.encode_family(&self.pairs(key))?)?;
        }
        Ok(())
    }
}
