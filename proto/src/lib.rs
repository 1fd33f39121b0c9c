//! The protocols between llmgw's roles, and between them and Envoy.
//!
//! Begin with the `.proto` files in `llmgw/v1`, from which [`v1`] is generated. [`transport`] and [`tls`] carry the
//! calls, and [`envoy`] has the names that Envoy's configuration shares with the picker.

pub mod authority;
mod convert;
mod cork;
pub mod duplex;
pub mod envoy;
pub mod exit_on_panic;
mod reconnect;
pub mod tls;
pub mod transport;

pub use reconnect::Reconnect;

pub use convert::Malformed;

#[allow(clippy::all, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("llmgw.v1");
}

/// The status in the usage record of a request that has not ended, or whose picker was killed before it did.
pub const UNFINISHED_STATUS: u32 = 102;

/// The largest snapshot that a picker accepts.
pub const MAX_SNAPSHOT_BYTES: usize = 64 << 20;
