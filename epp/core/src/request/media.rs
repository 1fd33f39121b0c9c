//! Checks which media URLs an engine may fetch.

use crate::{Error, json::RawString};

/// Checks a media reference. Engines fetch URLs from inside the cluster, so all but inline data needs an allowed host.
pub(super) fn check(reference: RawString<'_>, allowed_hosts: &[String]) -> Result<(), Error> {
    if reference.raw.starts_with("data:") {
        return Ok(());
    }
    let url = reference.decoded();
    let host = host_of(&url).ok_or(Error::MediaUrl)?.to_ascii_lowercase();
    let allows = |pattern: &String| {
        let pattern = pattern.to_ascii_lowercase();
        match pattern.strip_prefix('*') {
            Some(suffix) => host.ends_with(suffix),
            None => host == pattern,
        }
    };
    if allowed_hosts.iter().any(allows) { Ok(()) } else { Err(Error::MediaUrl) }
}

/// Returns a URL's host. Only plain URLs, on which every URL parser agrees, are accepted.
fn host_of(url: &str) -> Option<&str> {
    let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://"))?;
    let authority = rest.split(['/', '?']).next()?;
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    let is_plain = host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
    (is_plain && port.bytes().all(|b| b.is_ascii_digit())).then_some(host)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::Cursor;

    fn is_allowed(url: &str) -> bool {
        let hosts = ["cdn.example.com".to_owned(), "*.files.example".to_owned()];
        check(Cursor::new(&format!("\"{url}\"")).string().unwrap(), &hosts).is_ok()
    }

    #[test]
    fn inline_data_and_listed_hosts_pass() {
        for url in [
            "data:image/png;base64,AA",
            "https://CDN.example.com/a",
            r"http:\/\/cdn.example.com:81\/a",
            "https://a.files.example",
        ] {
            assert!(is_allowed(url), "{url}");
        }
    }

    #[test]
    fn hosts_that_only_resemble_a_listed_one_are_refused() {
        for url in [
            "https://other.example/cdn.example.com",
            "https://cdn.example.com.other.example/",
            "https://cdn.example.com@other.example/",
            "https://cdn.example.com:1@other.example/",
            r"https://other.example\\.files.example/",
            "https://other.example#.files.example",
            "https://notfiles.example/",
            "file:///models/a.png",
            "/models/a.png",
        ] {
            assert!(!is_allowed(url), "{url}");
        }
    }
}
