//! What a release stored still opens, and what its manual named still exists. `scripts/record_release.py` makes the fixtures.

mod names;
mod stored;

use std::{fs, path::PathBuf};

use llmgw_testkit::tools;
use serde_json::Value;

const RELEASES: &[Release] = &[Release("9ce5d6a")];

/// A recorded release, identified by the name of its folder in `tests/fixtures`.
struct Release(&'static str);

impl Release {
    fn path(&self, name: &str) -> PathBuf {
        tools::repository().join("tests/fixtures").join(self.0).join(name)
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }
}
