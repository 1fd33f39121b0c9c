//! A service outside the organisation, and the requests that it may be sent.

use std::sync::Arc;

use llmgw_config::settings::{self, ProviderApi};

use crate::{Api, Error, dispatch::Demand};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Provider {
    /// The name of an entry in the `providers` setting.
    pub name: Arc<str>,
    /// The provider's name for the model.
    pub model: Arc<str>,
    /// The APIs that the provider accepts. `None` means all of them.
    apis: Option<Vec<ProviderApi>>,
    allowed_unpriced: Vec<String>,
    pub(crate) may_store: bool,
}

impl Provider {
    /// `settings` is `None` if the controller names a provider that this picker's settings do not have yet.
    pub fn new(name: &str, model: &str, settings: Option<&settings::Provider>) -> Self {
        Self {
            name: name.into(),
            model: model.into(),
            apis: settings.and_then(|provider| provider.apis.clone()),
            allowed_unpriced: settings.map(|provider| provider.allow_unpriced.clone()).unwrap_or_default(),
            may_store: settings.is_some_and(|provider| provider.allow_store),
        }
    }

    pub fn serves(&self, api: Api) -> bool {
        api.provider_api().is_some_and(|api| self.apis.as_ref().is_none_or(|listed| listed.contains(&api)))
    }

    pub(crate) fn accepts(&self, demand: &Demand) -> bool {
        self.rejection("", demand).is_none()
    }

    /// Returns the reason why the provider cannot take this request for `model`, if there is one.
    pub(crate) fn rejection(&self, model: &str, demand: &Demand) -> Option<Error> {
        if let Some(api) = demand.api.filter(|api| !self.serves(*api)) {
            return Some(Error::ProviderLacksApi { model: model.into(), path: api.path() });
        }
        demand.unpriced.iter().find(|name| !self.allowed_unpriced.contains(name)).cloned().map(Error::Unpriced)
    }
}
