//! Validates limits and token rules, including the names in them that refer to the settings.

use llmgw_config::Settings;
use llmgw_tenancy::{Limits, TokenRule};

/// Returns an invalid field and the reason. A name that is in `old` but no longer in the settings is allowed.
pub(crate) fn limits_error(limits: &Limits, old: &Limits, settings: &Settings) -> Option<(&'static str, String)> {
    let unknown = |field, new: &Option<String>, old: &Option<String>, known: &dyn Fn() -> Vec<String>| {
        let name = new.as_ref().filter(|_| new != old)?;
        let is_match = |known: &String| known == name || (field == "band" && known.eq_ignore_ascii_case(name));
        (!known().iter().any(is_match)).then(|| (field, not_among(name, &known())))
    };
    let bands = || settings.admission.bands.iter().map(|band| band.name.clone()).collect();
    let profiles = || settings.routing.profiles().into_keys().collect();
    let exports = || settings.content_exports.keys().cloned().collect();
    limits
        .first_error()
        .or_else(|| unknown("band", &limits.band, &old.band, &bands))
        .or_else(|| unknown("routingProfile", &limits.routing_profile, &old.routing_profile, &profiles))
        .or_else(|| unknown("exportTo", &limits.export_to, &old.export_to, &exports))
}

pub(crate) fn rule_error(rule: &TokenRule, settings: &Settings) -> Option<String> {
    let is_listed = settings.auth.issuers.contains_key(&rule.issuer);
    rule.first_error()
        .or_else(|| (!is_listed).then(|| format!("the settings' `auth.issuers` has no `{}`", rule.issuer)))
}

fn not_among(name: &str, known: &[String]) -> String {
    match known {
        [] => format!("`{name}` is not in the settings"),
        _ => format!("`{name}` is not one of {}", known.join(", ")),
    }
}
