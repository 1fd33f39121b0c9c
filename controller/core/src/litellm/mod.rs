//! Migration from LiteLLM: converts its `config.yaml`, and its exports of teams and keys.

mod config;
mod deployment;
mod keys;
mod limits;
#[cfg(test)]
mod tests;
mod upstreams;

pub use config::{ConfigError, Converted, ModelGroups, convert_config};
pub use keys::{ExportError, KeyImport, read_key_exports};
