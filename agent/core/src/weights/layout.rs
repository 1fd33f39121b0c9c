//! Mistral's repositories have their weights in two layouts. An engine loads only one of them.

use llmgw_config::engine_traits::ConsolidatedWeights;
use llmgw_fleet::Workload;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// `consolidated.safetensors`, with `params.json`.
    Consolidated,
    /// `model-00001-of-00004.safetensors`, with `config.json`.
    Shards,
}

impl Layout {
    /// The layout that the workload's engine loads if both are there.
    pub fn loaded_by(workload: &Workload) -> Self {
        let given = |flag| workload.arguments().value_of(&[flag]).filter(|format| *format != "auto");
        let source = workload.source.to_lowercase();
        let is_consolidated = match given("--load-format").or(given("--config-format")) {
            Some(format) => format == "mistral",
            None => match workload.engine.traits().consolidated_weights {
                ConsolidatedWeights::Always => true,
                ConsolidatedWeights::OnlyFor(names) => names.iter().any(|name| source.contains(name)),
            },
        };
        if is_consolidated { Self::Consolidated } else { Self::Shards }
    }

    /// `None` for a file that both layouts need.
    pub(super) fn of_file(name: &str) -> Option<Self> {
        let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
        if !is_weights || name.contains('/') {
            None
        } else if name.starts_with("consolidated") {
            Some(Self::Consolidated)
        } else {
            name.starts_with("model").then_some(Self::Shards)
        }
    }

    pub(super) fn other(self) -> Self {
        if self == Self::Shards { Self::Consolidated } else { Self::Shards }
    }

    /// A cache entry contains an empty file of this name while it lacks this layout.
    pub fn absence_marker(self) -> &'static str {
        if self == Self::Shards { ".without-shards" } else { ".without-consolidated" }
    }
}
