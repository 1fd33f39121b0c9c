//! Envoy's configuration, and Envoy as a child process.

mod bootstrap;
mod local_reply;
mod process;

pub use bootstrap::{Sockets, bootstrap};
pub use process::{Envoy, EnvoyError};
