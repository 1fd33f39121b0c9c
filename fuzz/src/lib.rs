//! Fuzz targets for the parsers of untrusted input. `TARGETS` lists them, and `fuzz/run.py` runs them.
//!
//! Each target feeds arbitrary bytes to a parser, and passes what it accepts to the code that would use it.
//! Any panic is a bug.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic is how a check fails")]

mod hardware;
mod picker;
mod request;
mod response;

pub type Check = fn(&[u8]);

/// Each target has a folder of the same name in `fuzz/cases`.
const TARGETS: [(&str, Check); 8] = [
    ("request", request::body),
    ("headers", request::headers),
    ("stream", response::stream),
    ("relay", response::relay),
    ("metrics", picker::metrics),
    ("kv-events", picker::kv_events),
    ("hardware", hardware::gpus),
    ("port", hardware::port),
];

pub fn target(name: &str) -> Option<Check> {
    TARGETS.into_iter().find_map(|(own, check)| (own == name).then_some(check))
}

/// Splits an input into its parts, which are separated by a line of `====`.
fn parts(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    const SEPARATOR: &[u8] = b"\n====\n";
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let all = rest?;
        let end = all.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        rest = end.map(|end| &all[end + SEPARATOR.len()..]);
        Some(&all[..end.unwrap_or(all.len())])
    })
}

#[test]
fn every_kept_case_passes() {
    let cases = std::path::PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("cases");
    for (name, check) in TARGETS {
        let files = Vec::from_iter(std::fs::read_dir(cases.join(name)).unwrap().map(|entry| entry.unwrap().path()));
        assert!(!files.is_empty(), "{name} has no case");
        for file in files {
            println!("{}", file.display());
            check(&std::fs::read(file).unwrap());
        }
    }
}
