//! Settings, and the reading of the YAML that users write.

mod engine;
mod problem;
pub mod settings;
mod units;
pub mod yaml;

pub use engine::{EngineKind, EngineMetrics, MetricOverrides, PriorityOrder};
pub use problem::{Problem, Problems};
pub use settings::Settings;
pub use units::ByteSize;
