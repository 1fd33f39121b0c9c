//! The controller's logic, without I/O: what users' resources mean.

mod catalog;
mod model;
mod resource;

pub use catalog::{Catalog, ResourceFile};
pub use model::{Endpoint, Model};
