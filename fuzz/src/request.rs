//! Fuzzes the parsing and rewriting of requests, with serde_json as the reference.

use llmgw_config::Settings;
use llmgw_epp_core::{
    Api, Dialect, Error,
    request::{Head, Request, Rewrite, UsageReports},
};
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::picker::Picker;

const APIS: [Api; 6] = [Api::Chat, Api::Completions, Api::Embeddings, Api::Responses, Api::Messages, Api::Rerank];
/// The fields that the rewrite in `check_splice` sets.
const SET_FIELDS: [&str; 4] = ["model", "stream_options", "priority", "cache_salt"];

pub(crate) fn body(input: &[u8]) {
    let text = str::from_utf8(input).ok().map(|text| text.strip_prefix('\u{feff}').unwrap_or(text));
    let is_json = text.is_some_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok());
    for api in APIS {
        match Request::read(api, input.into(), &["cdn.example.com".into()]) {
            Ok(request) => {
                assert!(is_json, "it took what is not JSON");
                Picker::new().serve(&request, Default::default());
                check_splice(request);
            }
            Err(error) => {
                let is_misjudged = matches!(error, Error::InvalidJson { reason, .. } if !reason.starts_with("nested"));
                assert!(!(is_json && is_misjudged), "{error}");
                serde_json::from_slice::<Value>(&error.reply().body(Dialect::OpenAi)).unwrap();
            }
        }
    }
}

fn check_splice(mut request: Request) {
    request.set_tokens_per_media_part(u32::MAX);
    let before = serde_json::from_slice::<Map<String, Value>>(request.bytes());
    let rewrite = Rewrite {
        model: "a \"name\"",
        usage: UsageReports::Running,
        priority: Some(-3),
        salt: Some(7),
        ..Rewrite::default()
    };
    let api = request.api;
    let (spliced, withheld) = request.into_engine_body(rewrite);
    serde_json::from_slice::<IgnoredAny>(&spliced).unwrap();
    // Engines take unpaired surrogates and huge numbers, which a `Value` cannot hold.
    let Ok(mut before) = before else { return };
    let mut after: Map<String, Value> = serde_json::from_slice(&spliced).unwrap();
    assert_eq!((&after["model"], &after["priority"]), (&rewrite.model.into(), &(-3).into()));
    assert!(after.get("cache_salt").is_none_or(|salt| salt == "0000000000000007"));
    if withheld.final_usage || withheld.running_usage {
        assert_eq!(after["stream_options"]["include_usage"], true);
    } else {
        assert_eq!(after.get("stream_options"), before.get("stream_options"));
    }
    assert!(!after.keys().any(|name| name.starts_with("bootstrap_") || name == "kv_transfer_params"));
    before
        .retain(|name, _| !SET_FIELDS.contains(&&**name) && (after.contains_key(name) || !is_removed_field(name, api)));
    after.retain(|name, _| !SET_FIELDS.contains(&&**name));
    assert!(before.iter().eq(&after), "other fields, or their order, changed");
}

/// Whether a field of this name is removed from a request that has nothing else.
fn is_removed_field(name: &str, api: Api) -> bool {
    let alone = Request::read(api, serde_json::json!({"model": "m", name: null}).to_string().into(), &[]).unwrap();
    alone.into_engine_body(Rewrite { model: "m", ..Rewrite::default() }).0 == br#"{"model":"m"}"#
}

/// Each line is a name, a space and a value.
pub(crate) fn headers(input: &[u8]) {
    let pair = |line: &[u8]| {
        let space = line.iter().position(|byte| *byte == b' ')?;
        Some((str::from_utf8(&line[..space]).ok()?.to_owned(), line[space + 1..].to_vec()))
    };
    let head = Head::read(input.split(|byte| *byte == b'\n').filter_map(pair), &Settings::default());
    let is_private = |name: &str| name.starts_with("x-") || name == "authorization" || name == "cookie";
    assert!(!head.passed.iter().any(|(name, _)| is_private(name)));
    assert!(head.request_id.len() <= 128);
    if let Err(error) = head.call {
        serde_json::from_slice::<Value>(&error.reply().body(head.dialect)).unwrap();
    }
}
