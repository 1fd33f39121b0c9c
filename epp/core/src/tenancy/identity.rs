//! An authenticated caller, and the settings that its key inherits.

use std::sync::Arc;

use llmgw_config::Settings;
use llmgw_tenancy::{Level, Limits, Scope};

use crate::{Error, request::Caller};

/// A key, with the org, the team and the project above it.
#[derive(Debug, Clone)]
pub struct Identity {
    pub(super) chain: [Arc<Scope>; 4],
}

impl Identity {
    pub fn scope(&self, level: Level) -> &Scope {
        &self.chain[level as usize]
    }

    /// Gives a request its key's band, tenant, profile and salt.
    pub fn apply_to(&self, caller: &mut Caller, settings: &Settings) -> Result<(), Error> {
        let team = self.scope(Level::Team);
        caller.band = self.band(settings);
        caller.tenant = team.path.text().clone();
        caller.key_profile = self.routing_profile().map(Into::into);
        caller.salt = self.nearest(|limits| limits.isolate_cache).unwrap_or(true).then_some(team.id as u64);
        caller.allows_external = self.allows_external();
        let may_pin = self.nearest(|limits| limits.allow_pinning).unwrap_or(false);
        if caller.pin.is_some() && !may_pin { Err(Error::PinForbidden) } else { Ok(()) }
    }

    pub fn has_budget(&self) -> bool {
        self.limits().any(Limits::has_budget)
    }

    pub fn has_tpm(&self) -> bool {
        self.limits().any(|limits| limits.tpm.or(limits.observe.tpm).is_some())
    }

    /// The tags of every level.
    pub fn tags(&self) -> impl Iterator<Item = &String> {
        self.limits().flat_map(|limits| limits.tags.iter().flatten())
    }

    /// Where the key's prompts and responses are exported, if anywhere.
    pub fn export_to(&self) -> Option<&str> {
        self.nearest(|limits| limits.export_to.as_deref())
    }

    /// Whether requests may go to an external provider. A level that forbids it overrides all levels below.
    pub fn allows_external(&self) -> bool {
        self.limits().filter_map(|limits| limits.allow_external).min().unwrap_or(false)
    }

    /// A band that is no longer in the settings counts as the lowest.
    pub(super) fn band(&self, settings: &Settings) -> usize {
        let admission = &settings.admission;
        let named = |name| admission.band_named(name).unwrap_or(admission.bands.len() - 1);
        self.nearest(|limits| limits.band.as_deref()).map_or_else(|| admission.default_band(), named)
    }

    pub(super) fn routing_profile(&self) -> Option<&str> {
        self.nearest(|limits| limits.routing_profile.as_deref())
    }

    pub(super) fn limits(&self) -> impl DoubleEndedIterator<Item = &Limits> {
        self.chain.iter().map(|scope| &scope.limits)
    }

    /// Returns the first value that is set, searching from the key up to the org.
    pub(super) fn nearest<'a, T>(&'a self, field: impl Fn(&'a Limits) -> Option<T>) -> Option<T> {
        self.limits().rev().find_map(field)
    }
}
