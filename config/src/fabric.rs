//! How an operator says which fabric a port is on. Ports cannot tell: every subnet manager has the same default prefix.

use std::net::Ipv6Addr;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{OBJECT_NAME_PATTERN, is_object_name};

/// What is shown for a port that no label covers.
pub const UNKNOWN_FABRIC: &str = "unknown";
const DEFAULT_SUBNET_PREFIX: u64 = 0xfe80 << 48;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.hcas) || size(self.hcas) == 0 || !has(self.gidPrefix)", "message": "gidPrefix cannot stand beside hcas"},
    {"rule": "self.name != 'unknown'", "message": "name cannot be `unknown`"},
]))]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping such as {name: ib-a, hcas: [mlx5_0]}")]
pub struct FabricLabel {
    /// The fabric's name. Nodes whose ports have the same fabric name are trusted to reach one another.
    #[schemars(length(max = 253), pattern(OBJECT_NAME_PATTERN))]
    pub name: String,
    /// The RDMA devices on this fabric: `mlx5_0` for every port of a device, or `mlx5_0:2` for one port.
    #[serde(default)]
    #[schemars(inner(pattern(r"^[A-Za-z0-9_.-]+(:[0-9]{1,9})?$")))]
    pub hcas: Vec<String>,
    /// The subnet prefix of the fabric's ports, if its subnet manager assigns a unique prefix.
    pub gid_prefix: Option<String>,
}

impl FabricLabel {
    pub fn names_port(&self, hca: &str, port: u32) -> bool {
        self.hcas.iter().any(|entry| match entry.split_once(':') {
            Some((device, number)) => device == hca && number.parse() == Ok(port),
            None => entry == hca,
        })
    }

    pub fn has_prefix(&self, gid_prefix: &str) -> bool {
        self.gid_prefix.as_deref().and_then(subnet_prefix).is_some_and(|own| Some(own) == subnet_prefix(gid_prefix))
    }

    /// Each field that is wrong, and why.
    pub fn field_errors(&self) -> Vec<(String, &'static str)> {
        let mut field_errors = Vec::new();
        if !is_object_name(&self.name) || self.name == UNKNOWN_FABRIC {
            field_errors.push(("name".into(), "must be lower-case letters, digits, `-` and `.`, and not `unknown`"));
        }
        for (index, _) in self.hcas.iter().enumerate().filter(|(_, entry)| !is_hca(entry)) {
            field_errors
                .push((format!("hcas[{index}]"), "must be one device, such as mlx5_0, or one port, as mlx5_0:1"));
        }
        let prefix_error = match self.gid_prefix.as_deref().map(subnet_prefix) {
            Some(None) => Some("must be a subnet prefix, such as fec0:0000:0000:000a"),
            Some(Some(DEFAULT_SUBNET_PREFIX)) => Some("is every fabric's default, so it names none; list `hcas`"),
            Some(Some(_)) if !self.hcas.is_empty() => Some("cannot stand beside `hcas`"),
            _ => None,
        };
        if let Some(message) = prefix_error {
            field_errors.push(("gidPrefix".into(), message));
        }
        field_errors
    }
}

fn is_hca(entry: &str) -> bool {
    let (device, port) = entry.split_once(':').unwrap_or((entry, "1"));
    !device.is_empty()
        && device.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b))
        && port.parse::<u32>().is_ok()
}

/// Takes the forms of sysfs (`fec0:0000:0000:000a`), OpenSM (`0xfec000000000000a`) and IPv6 (`fec0:0:0:a::/64`).
fn subnet_prefix(text: &str) -> Option<u64> {
    let text = text.trim().trim_end_matches("/64");
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    let address: Ipv6Addr = text.parse().or_else(|_| format!("{text}::").parse()).ok()?;
    Some((address.to_bits() >> 64) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_matched_whole_and_not_by_prefix() {
        let label = FabricLabel { hcas: vec!["mlx5_1".into(), "mlx4_0:2".into()], ..FabricLabel::default() };
        assert!(label.names_port("mlx5_1", 1) && label.names_port("mlx4_0", 2));
        assert!(!label.names_port("mlx5_10", 1) && !label.names_port("mlx4_0", 1));
    }

    #[test]
    fn a_prefix_may_be_written_in_any_usual_form_but_not_be_the_default() {
        let label = |prefix: &str| FabricLabel { name: "a".into(), hcas: vec![], gid_prefix: Some(prefix.into()) };
        for form in ["fec0:0000:0000:000a", "0xfec000000000000a", "FEC0:0:0:A::/64"] {
            assert!(label(form).field_errors().is_empty() && label(form).has_prefix("fec0:0000:0000:000a"), "{form}");
            assert!(!label(form).has_prefix("fec0:0000:0000:000b"));
        }
        for wrong in ["fe80::", "fe80:0000:0000:0000", "ib-a"] {
            assert_eq!(label(wrong).field_errors().len(), 1, "{wrong}");
        }
    }
}
