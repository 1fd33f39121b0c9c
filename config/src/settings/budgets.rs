//! The `budgets` settings: when and where budget warnings are sent.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Check;

const MAX_THRESHOLDS: usize = 8;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Budgets {
    /// The percentages of a budget at which a warning is sent, in rising order.
    pub warn_at: Vec<u32>,
    /// A file with the URL to which each budget warning is posted.
    pub webhook_url_file: Option<PathBuf>,
}

impl Default for Budgets {
    fn default() -> Self {
        Self { warn_at: vec![80, 100], webhook_url_file: None }
    }
}

impl Budgets {
    pub(super) fn check(&self, check: &mut Check<'_>) {
        let are_percentages = self.warn_at.iter().all(|percent| (1..=100).contains(percent));
        if !are_percentages || !self.warn_at.is_sorted_by(|a, b| a < b) || self.warn_at.len() > MAX_THRESHOLDS {
            check.fail("budgets.warnAt", format!("must have at most {MAX_THRESHOLDS} rising numbers from 1 to 100"));
        }
    }
}
