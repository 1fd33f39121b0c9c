//! The admin API's contract, which the controller, `llmgw ctl` and the console share.
//!
//! [`endpoints`] lists every route with the types of its request and its response. [`openapi`] publishes that list.

pub mod endpoints;
mod fleet;
mod openapi;
mod reports;
mod tenancy;

use std::{borrow::Cow, marker::PhantomData};

pub use fleet::*;
use llmgw_tenancy::Millis;
pub use openapi::openapi;
pub use reports::*;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
pub use tenancy::*;

/// Every endpoint's path is below this one.
pub const PREFIX: &str = "/admin/v1";

/// A route that takes an `I` and responds with an `R`.
pub struct Endpoint<I, R> {
    pub method: Method,
    /// The path below [`PREFIX`]. It has at most one parameter, which is `{name}`.
    pub path: &'static str,
    pub input: Input,
    pub format: Format,
    types: PhantomData<fn(I) -> R>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Get,
    Post,
    Put,
    Patch,
    Delete,
}

/// Where a request carries its input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Nothing,
    Query,
    /// In a JSON body.
    Body,
    /// In the query, while the body is a stream of JSON lines.
    QueryAndLines,
}

/// The format of a successful response.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    /// A stream with one JSON value on each line.
    JsonLines,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub struct List<T> {
    pub items: Vec<T>,
}

impl<T> From<Vec<T>> for List<T> {
    fn from(items: Vec<T>) -> Self {
        Self { items }
    }
}

/// The response to a change that has nothing to report.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct Empty {}

/// The body of every response whose status is not 200.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ErrorResponse {
    pub error: ErrorDetail,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ErrorDetail {
    /// A stable name for the kind of error, such as `node_not_found`.
    pub code: String,
    pub message: String,
}

impl ErrorResponse {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { error: ErrorDetail { code: code.into(), message: message.into() } }
    }
}

/// A time that is written to JSON as an RFC 3339 string, to the second. A time outside that format's range is null.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub Millis);

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        llmgw_tenancy::instant(self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Some(text) = Option::<String>::deserialize(deserializer)? else { return Ok(Self(Millis::MAX)) };
        let time: jiff::Timestamp = text.parse().map_err(serde::de::Error::custom)?;
        Ok(Self(time.as_millisecond()))
    }
}

impl JsonSchema for Timestamp {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Timestamp".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}
