//! libFuzzer's entry. `fuzz/run.py` builds it with coverage, and names the target in `LLMGW_FUZZ_TARGET`.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<Option<llmgw_fuzz::Check>> =
    LazyLock::new(|| llmgw_fuzz::target(&std::env::var("LLMGW_FUZZ_TARGET").ok()?));

libfuzzer_sys::fuzz_target!(|input: &[u8]| match *TARGET {
    Some(check) => check(input),
    None => std::process::abort(),
});
