//! The agent's logic, without I/O: what the hardware's descriptions mean, how engines are started, each shard's life, and which weights to get and to keep.

#![warn(clippy::disallowed_methods)]

pub mod discovery;
pub mod engines;
pub mod pod;
pub mod supervisor;
pub mod weights;
