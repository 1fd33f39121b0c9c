//! The chart on a real cluster of three nodes, with simulated GPUs and engines. The tests share it, so they run one at a
//! time.
//!
//! Begin with `kubectl.rs`, which has the helpers that every test uses. Each other module tests one topic.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "helpers fail as tests do")]

mod api_faults;
mod disruptions;
mod hardware;
mod identity;
mod install;
mod kubectl;
mod proxy;
mod resources;
mod scaling;
mod scheduling;
mod serving;
mod teams;
