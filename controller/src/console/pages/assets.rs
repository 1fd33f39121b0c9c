//! The console's scripts, style sheet and icon, which are embedded in the binary.

use std::sync::LazyLock;

use axum::{extract::Path, response::IntoResponse};
use http::header;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{console::page::PageResult, error::ApiError};

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Embeds a file from an npm package that the build script has fetched.
macro_rules! library {
    ($path:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/node_modules/", $path))
    };
}

const FILES: [(&str, &str, &str); 8] = [
    (
        "console.css",
        "text/css; charset=utf-8",
        concat!(library!("uplot/dist/uPlot.min.css"), include_str!("../../../assets/console.css")),
    ),
    ("console.js", SCRIPT, include_str!("../../../assets/console.js")),
    ("chat.js", SCRIPT, include_str!("../../../assets/chat.js")),
    ("charts.js", SCRIPT, include_str!("../../../assets/charts.js")),
    ("uplot.js", SCRIPT, library!("uplot/dist/uPlot.iife.min.js")),
    ("marked.js", SCRIPT, library!("marked/lib/marked.umd.js")),
    ("purify.js", SCRIPT, library!("dompurify/dist/purify.min.js")),
    ("icon.svg", "image/svg+xml", include_str!("../../../assets/icon.svg")),
];

static VERSION: LazyLock<u64> =
    LazyLock::new(|| FILES.iter().fold(0, |hash, (_, _, text)| xxh3_64_with_seed(text.as_bytes(), hash)));

/// The URL of an asset. It holds a hash of all assets, so browsers may cache them.
pub(in crate::console) fn address(name: &str) -> String {
    format!("/console/assets/{name}?v={:x}", *VERSION)
}

pub(in crate::console) async fn serve(Path(name): Path<String>) -> PageResult {
    let (_, kind, text) = FILES.into_iter().find(|(file_name, ..)| *file_name == name).ok_or(ApiError::UnknownPage)?;
    Ok(([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "public, max-age=86400")], text).into_response())
}
