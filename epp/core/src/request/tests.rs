//! Tests of parsing and rewriting request bodies.

use proptest::{prelude::*, sample::subsequence};
use serde_json::{Value, json};

use super::*;
use crate::{Api, Error};

fn read(api: Api, body: impl ToString) -> Result<Request, Error> {
    Request::read(api, body.to_string().into_bytes(), &[])
}

fn code(api: Api, body: impl ToString) -> &'static str {
    read(api, body).unwrap_err().code()
}

fn rewritten(body: &str, model: &str) -> (String, bool) {
    let rewrite = Rewrite { model, usage: UsageReports::Final, ..Rewrite::default() };
    let (bytes, withheld) = read(Api::Chat, body).unwrap().into_engine_body(rewrite);
    (String::from_utf8(bytes).unwrap(), withheld.final_usage)
}

#[test]
fn content_parts_are_accepted_on_every_role() {
    for role in ["system", "user", "assistant", "tool"] {
        let parts = json!([{"type": "text", "text": "x".repeat(400)}, {"type": "hologram", "depth": 3}]);
        let request = read(Api::Chat, json!({"model": "m", "messages": [{"role": role, "content": parts}]})).unwrap();
        assert!((100..110).contains(&request.prompt_tokens), "{}", request.prompt_tokens);
    }
}

#[test]
fn nulls_and_odd_types_are_left_to_the_engine() {
    let turn =
        json!({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": null}}]});
    for body in
        [json!({"model": "m", "messages": [turn]}), json!({"model": "m", "messages": 7, "n": "x", "stream": {}})]
    {
        assert_eq!(read(Api::Chat, body).unwrap().sequences, 1);
    }
}

#[test]
fn any_stream_value_that_an_engine_treats_as_true_enables_streaming() {
    let is_stream = |value| read(Api::Chat, json!({"model": "m", "stream": value})).unwrap().stream;
    assert_eq!([json!(true), json!(1.0), json!("Yes")].map(is_stream), [true; 3]);
    assert_eq!([json!(null), json!(0), json!("false")].map(is_stream), [false; 3]);
}

#[test]
fn prompt_lists_and_token_ids_are_counted() {
    for (prompt, sequences, tokens) in [
        (json!("abcdefgh"), 1, 2),
        (json!(["abcd", "efgh"]), 2, 2),
        (json!([10000, 20000, 30000]), 1, 3),
        (json!([[1], [2, 3]]), 2, 3),
        (json!([]), 1, 0),
    ] {
        for (api, field) in [(Api::Completions, "prompt"), (Api::Embeddings, "input")] {
            let request = read(api, json!({"model": "m", field: prompt})).unwrap();
            assert_eq!((request.sequences, request.prompt_tokens), (sequences, tokens), "{prompt}");
        }
    }
}

#[test]
fn each_choice_is_a_sequence() {
    assert_eq!(read(Api::Completions, json!({"model": "m", "n": 4, "prompt": ["a", "b"]})).unwrap().sequences, 8);
    assert_eq!(
        read(Api::Completions, json!({"model": "m", "n": u64::MAX, "prompt": ["a", "b"]})).unwrap().sequences,
        4096
    );
    assert_eq!(read(Api::Chat, json!({"model": "m", "n": 16_384})).unwrap().all_sequences(), 16_384);
}

#[test]
fn inline_media_is_not_counted_as_text() {
    let data = "A".repeat(2_000_000);
    for part in [
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{data}"), "detail": "low"}}),
        json!({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}),
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}),
    ] {
        let request = read(Api::Chat, json!({"model": "m", "messages": [{"content": [part]}]})).unwrap();
        assert_eq!(request.prompt_tokens, 1000);
    }
}

#[test]
fn media_urls_are_refused_wherever_an_engine_would_fetch_them() {
    let url = "http://media.invalid/a";
    for part in [
        json!({"image_url": {"url": url}}),
        json!({"type": "input_image", "image_url": url}),
        json!({"video_url": {"url": url}}),
        json!({"input_audio": {"data": url}}),
        json!({"type": "input_file", "file_url": url}),
        json!({"source": {"type": "url", "url": url}}),
        json!({"type": "tool_result", "content": [{"source": {"url": url}}]}),
    ] {
        assert_eq!(code(Api::Chat, json!({"model": "m", "messages": [{"content": [part]}]})), "media_url_not_allowed");
        assert_eq!(
            code(Api::Responses, json!({"model": "m", "input": [{"content": [part]}]})),
            "media_url_not_allowed"
        );
    }
    let hidden = r#"{"model":"m","messages":[{"content":[{"image_\u0075rl":{"url":"http://media.invalid"}}]}]}"#;
    assert_eq!(code(Api::Chat, hidden), "media_url_not_allowed");
}

#[test]
fn urls_in_text_and_tools_are_only_text() {
    let url = "http://media.invalid/a";
    let body = json!({
        "model": "m",
        "tools": [{"parameters": {"properties": {"image_url": {"type": "string", "default": url}}}}],
        "messages": [{"content": url}, {"content": [{"type": "tool_use", "input": {"image_url": url}}]}],
    });
    assert!(read(Api::Messages, body).is_ok());
}

#[test]
fn a_plain_text_document_is_text_however_it_starts() {
    for start in [r"Caf\u00e9", "https://example.com is", r"C:\\Users"] {
        let source = format!(r#"{{"data":"{start}{}","type":"text"}}"#, " abc".repeat(5000));
        let request =
            read(Api::Messages, format!(r#"{{"model":"m","messages":[{{"content":[{{"source":{source}}}]}}]}}"#));
        assert!(request.unwrap().prompt_tokens > 5000);
    }
}

#[test]
fn invalid_bodies_get_specific_errors() {
    for (body, expected) in [
        ("", "invalid_json"),
        (r#"{"model":"m""#, "invalid_json"),
        (r#"{"model":"m"} x"#, "invalid_json"),
        (r#"{"model":"m","x":NaN}"#, "invalid_json"),
        (r#"["model"]"#, "invalid_request"),
        ("{}", "missing_model"),
        (r#"{"model":7}"#, "missing_model"),
        (r#"{"model":"a","model":"b"}"#, "duplicate_field"),
        (r#"{"model":"a","\u006dodel":"b"}"#, "duplicate_field"),
    ] {
        assert_eq!(code(Api::Chat, body), expected, "{body}");
    }
    assert_eq!(Request::read(Api::Chat, b"{\"model\":\"\xff\"}".to_vec(), &[]).unwrap_err().code(), "invalid_json");
    assert_eq!(code(Api::Chat, format!(r#"{{"model":"m","messages":{}"#, "[".repeat(100_000))), "invalid_json");
}

#[test]
fn stateful_responses_are_refused() {
    assert_eq!(code(Api::Responses, json!({"model": "m", "previous_response_id": "r"})), "unsupported_parameter");
    assert_eq!(code(Api::Responses, json!({"model": "m", "background": true})), "unsupported_parameter");
    assert!(read(Api::Responses, json!({"model": "m", "background": false, "previous_response_id": null})).is_ok());
}

#[test]
fn a_byte_order_mark_is_dropped() {
    assert_eq!(rewritten("\u{feff}{\"model\":\"m\"}", "m").0, r#"{"model":"m"}"#);
}

#[test]
fn a_rewrite_keeps_the_bytes_of_fields_that_it_does_not_change() {
    let schema = r#""tools" : [{"z":1.0,"a":1e3,"m":"\u00e9"}]"#;
    let (body, injected) = rewritten(&format!("{{ \"model\": \"alias\",\n {schema},\"stream\":true }}\n"), "org/m");
    assert_eq!(
        body,
        format!(
            "{{ \"model\": \"org/m\",\n {schema},\"stream\":true,\"stream_options\":{{\"include_usage\":true}} }}\n"
        )
    );
    assert!(injected);
}

#[test]
fn usage_is_asked_for_only_on_streams_that_lack_it() {
    for (rest, options, injected) in [
        (r#""stream":false"#, Value::Null, false),
        (r#""stream":true,"stream_options":null"#, json!({"include_usage": true}), true),
        (
            r#""stream":true,"stream_options":{"include_usage":false,"x":1}"#,
            json!({"x": 1, "include_usage": true}),
            true,
        ),
        (r#""stream":true,"stream_options":{"include_usage":true}"#, json!({"include_usage": true}), false),
        (r#""stream":true,"stream_options":7"#, json!(7), false),
    ] {
        let result = rewritten(&format!(r#"{{"model":"m",{rest}}}"#), "m");
        assert_eq!(
            (&serde_json::from_str::<Value>(&result.0).unwrap()["stream_options"], result.1),
            (&options, injected)
        );
    }
}

#[test]
fn the_bands_priority_replaces_the_clients() {
    let request = read(Api::Chat, r#"{"priority":-9,"model":"m"}"#).unwrap();
    let (body, _) = request.into_engine_body(Rewrite { model: "m", priority: Some(200), ..Rewrite::default() });
    assert_eq!(body, br#"{"model":"m","priority":200}"#);
}

fn demand(api: Api, body: Value) -> crate::dispatch::Demand {
    read(api, body).unwrap().demand(Caller::default())
}

#[test]
fn every_api_shape_and_spelling_of_a_prompt_has_the_same_prefix() {
    let tools = json!([{"name": "t".repeat(600)}]);
    let rules = "r".repeat(600);
    let question = "q".repeat(600);
    let turns = json!([{"role": "user", "content": question}]);
    let parts =
        json!([{"role": "user", "content": [{"type": "text", "text": question, "cache_control": {"ttl": "1h"}}]}]);
    let reference =
        demand(Api::Messages, json!({"model": "m", "tools": tools, "system": rules, "messages": turns})).prefix;
    assert_eq!(reference.hashes().len(), 7);
    for (api, body) in [
        (Api::Messages, json!({"messages": parts, "system": rules, "seed": 1, "tools": tools, "model": "alias"})),
        (Api::Responses, json!({"model": "m", "input": turns, "instructions": rules, "tools": tools})),
    ] {
        assert_eq!(demand(api, body).prefix, reference);
    }
    let other_tools = demand(
        Api::Messages,
        json!({"model": "m", "tools": [{"name": "u".repeat(600)}], "system": rules, "messages": turns}),
    );
    assert!(other_tools.prefix.hashes().iter().all(|hash| !reference.hashes().contains(hash)));
}

#[test]
fn a_longer_conversation_or_list_of_ids_extends_the_prefix() {
    let turn = json!({"role": "user", "content": [{"text": "x".repeat(700)}, {"image_url": {"url": "data:,a"}}]});
    let ids = |count: u32| (0..count).collect::<Vec<_>>();
    for (api, field, short, long) in [
        (Api::Chat, "messages", json!([turn]), json!([turn, turn])),
        (Api::Completions, "prompt", json!(ids(300)), json!(ids(900))),
    ] {
        let [short, long] = [short, long].map(|prompt| demand(api, json!({"model": "m", field: prompt})).prefix);
        assert!(
            !short.hashes().is_empty()
                && long.hashes().len() > short.hashes().len()
                && long.hashes().starts_with(short.hashes())
        );
    }
}

#[test]
fn a_session_comes_from_the_cache_key_or_the_user() {
    let session = |api, body| demand(api, body).caller.session;
    let expected = session(Api::Chat, json!({"model": "m", "user": "a"}));
    assert!(expected.is_some());
    assert_eq!(session(Api::Chat, json!({"model": "m", "prompt_cache_key": "a", "user": "b"})), expected);
    assert_eq!(session(Api::Messages, json!({"model": "m", "metadata": {"user_id": "a", "x": "b"}})), expected);
    assert_eq!(session(Api::Chat, json!({"model": "m", "user": null})), None);
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn fields_that_steer_the_engine_are_removed_and_the_rest_keep_their_order(
        names in subsequence(vec!["priority", "a", "cache_salt", "b", "bootstrap_host", "rid", "c"], 0..=7).prop_shuffle(),
        model_at in 0..8usize,
    ) {
        let mut names = names;
        names.insert(model_at.min(names.len()), "model");
        let object = |names: &[&str]| format!("{{ {} }}", names.iter().map(|name| format!(r#""{name}": "m""#)).collect::<Vec<_>>().join(" , "));
        let kept: Vec<&str> = names.iter().copied().filter(|name| name.len() == 1 || *name == "model").collect();
        prop_assert_eq!(rewritten(&object(&names), "m").0, object(&kept));
    }
}

#[test]
fn only_a_request_with_one_plain_prompt_is_sent_to_be_tokenized() {
    let is_sent =
        |api, rest: &str| read(api, format!(r#"{{"model":"m",{rest}}}"#)).unwrap().for_tokenizer("m").is_some();
    assert!(is_sent(Api::Chat, r#""messages":[],"tools":[]"#) && is_sent(Api::Completions, r#""prompt":"a""#));
    for (api, rest) in [
        (Api::Chat, r#""messages":[],"prompt":"a""#),
        (Api::Chat, r#""messages":[],"documents":[]"#),
        (Api::Completions, r#""prompt":"a","messages":[]"#),
        (Api::Completions, r#""prompt":["a","b"]"#),
        (Api::Completions, &format!(r#""prompt":"{}""#, "a".repeat(1 << 20))),
        (Api::Embeddings, r#""input":"a""#),
    ] {
        assert!(!is_sent(api, rest), "{rest:.60}");
    }
}

#[test]
fn engine_specific_prompt_fields_are_counted_and_stream_interval_is_removed() {
    let body =
        r#"{"model":"m","stream_interval":200,"input_ids":[1,2,3],"previous_input_messages":[{"content":"12345678"}]}"#;
    let request = Request::read(Api::Chat, body.into(), &[]).unwrap();
    assert_eq!(request.prompt_tokens, 5);
    let (sent, _) = request.into_engine_body(Rewrite { model: "m", ..Rewrite::default() });
    assert_eq!(sent, body.replace(r#""stream_interval":200,"#, "").as_bytes());
}

#[test]
fn escaped_text_counts_and_matches_as_the_same_text_in_utf8() {
    let text = "Привет, 世界 😀 \"quoted\"\n".repeat(100);
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii_alphabetic() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    let [plain, escaped] =
        [json!(text).to_string(), format!("\"{}\"", String::from_iter(text.encode_utf16().map(escape)))].map(
            |content| read(Api::Chat, format!(r#"{{"model":"m","messages":[{{"content":{content}}}]}}"#)).unwrap(),
        );
    assert_eq!([plain.prompt_tokens, escaped.prompt_tokens], [text.len().div_ceil(4) as u64; 2]);
    assert_eq!(plain.demand(Caller::default()).prefix, escaped.demand(Caller::default()).prefix);
}

#[test]
fn a_reranks_query_counts_once_for_each_document() {
    let query = "q".repeat(400);
    let document = "d".repeat(40);
    for body in [
        json!({"model": "m", "query": query, "documents": [document, document, document]}),
        json!({"documents": [{"text": document}, {"text": document}, {"text": document}], "query": query, "model": "m"}),
    ] {
        assert_eq!(read(Api::Rerank, body).unwrap().prompt_tokens, 3 * (100 + 10));
    }
}

fn sent(api: Api, rest: Value, rewrite: Rewrite<'_>) -> (Value, Withheld) {
    let mut body = rest;
    body["model"] = "m".into();
    let (bytes, withheld) = read(api, body).unwrap().into_engine_body(Rewrite { model: "m", ..rewrite });
    let mut body: Value = serde_json::from_slice(&bytes).unwrap();
    body.as_object_mut().unwrap().remove("model");
    (body, withheld)
}

#[test]
fn each_engine_is_asked_for_the_running_usage_that_it_offers() {
    let ask = |usage, rest| sent(Api::Chat, rest, Rewrite { usage, ..Rewrite::default() });
    let both = json!({"stream": true, "stream_options": {"include_usage": true, "continuous_usage_stats": true}});
    let running = Withheld { running_usage: true, ..Withheld::default() };
    assert_eq!(
        ask(UsageReports::Running, json!({"stream": true})),
        (both.clone(), Withheld { final_usage: true, ..running })
    );
    let final_only = json!({"stream": true, "stream_options": {"include_usage": true}});
    assert_eq!(ask(UsageReports::Running, final_only), (both.clone(), running));
    assert_eq!(ask(UsageReports::Running, both.clone()), (both, Withheld::default()));

    assert_eq!(ask(UsageReports::Timings, json!({"n": 1})), (json!({"n": 1}), Withheld::default()));
    let (body, withheld) = ask(UsageReports::Timings, json!({"n": 2, "stream": false}));
    assert_eq!(
        body,
        json!({"n": 2, "stream": true, "stream_options": {"include_usage": true}, "timings_per_token": true})
    );
    assert!(withheld.stream && withheld.timings);
}

#[test]
fn an_output_cap_overrides_every_field_that_could_exceed_it() {
    for (api, asked, expected) in [
        (Api::Chat, json!({}), json!({"max_tokens": 100})),
        (Api::Chat, json!({"max_completion_tokens": 900}), json!({"max_completion_tokens": 100})),
        (Api::Chat, json!({"max_tokens": null, "min_tokens": 500}), json!({"max_tokens": 100, "min_tokens": 100})),
        (Api::Chat, json!({"max_tokens": 5, "n_predict": -1}), json!({"max_tokens": 5, "n_predict": 100})),
        (Api::Responses, json!({"max_tokens": "900"}), json!({"max_tokens": 100, "max_output_tokens": 100})),
        (Api::Messages, json!({"max_tokens": 32_000}), json!({"max_tokens": 100})),
        (Api::Chat, json!({"max_completion_tokens": 0}), json!({"max_completion_tokens": 100})),
        (
            Api::Messages,
            json!({"max_tokens": 32_000, "thinking": {"type": "enabled", "budget_tokens": 31_999}}),
            json!({"max_tokens": 100, "thinking": {"type": "disabled"}}),
        ),
    ] {
        assert_eq!(sent(api, asked, Rewrite { output_cap: Some(100), ..Rewrite::default() }).0, expected);
    }
    let for_provider = Rewrite { output_cap: Some(100), is_for_provider: true, ..Rewrite::default() };
    assert_eq!(sent(Api::Chat, json!({}), for_provider).0, json!({"max_completion_tokens": 100}));
}

#[test]
fn a_thinking_budget_is_lowered_to_below_the_output_cap() {
    let asked = json!({"max_tokens": 32_000, "thinking": {"type": "enabled", "budget_tokens": 31_999}});
    let (body, _) = sent(Api::Messages, asked, Rewrite { output_cap: Some(5000), ..Rewrite::default() });
    assert_eq!(body["thinking"], json!({"type": "enabled", "budget_tokens": 4999}));
}

#[test]
fn fields_that_multiply_an_engines_work_are_bounded_however_they_are_spelled() {
    let limits = llmgw_config::settings::Limits::default();
    let verdict = |api, members: &str| {
        let request = read(api, format!(r#"{{"model": "m", {members}}}"#));
        request.and_then(|request| request.check_multipliers(&limits)).err().map(|error| error.code())
    };
    let list = |length| json!(vec!["a"; length]);
    for members in [r#""n": 32"#, r#""n": null, "logprobs": true, "top_logprobs": 20"#, r#""logprobs": "5""#] {
        assert_eq!(verdict(Api::Chat, members), None, "{members}");
    }
    for members in [
        r#""n": 33"#,
        r#""\u006e": "33""#,
        r#""n": 1e9"#,
        r#""n_cmpl": 33.0"#,
        r#""best_of": 33"#,
        &format!(r#""n": 8, "prompt": {}"#, list(5)),
        &format!(r#""prompt_embeds": {}, "prompt": "a""#, list(33)),
        r#""top_logprobs": 21"#,
        r#""logprobs": -1"#,
        r#""prompt_logprobs": "-1""#,
        r#""n_probs": 1000"#,
        &format!(r#""logprob_token_ids": {}"#, list(21)),
    ] {
        assert_eq!(verdict(Api::Completions, members), Some("request_exceeds_limit"), "{members}");
    }
    assert_eq!(verdict(Api::Chat, r#""n": "1_000""#), Some("invalid_request"));
    let hidden = format!(r#""documents": {}, "texts": "a""#, list(2049));
    assert_eq!(verdict(Api::Rerank, &hidden), Some("request_exceeds_limit"));
    for (api, field) in [(Api::Embeddings, "input"), (Api::Embeddings, "content"), (Api::Rerank, "documents")] {
        let verdicts = [2048, 2049].map(|length| verdict(api, &format!(r#""{field}": {}"#, list(length))));
        assert_eq!(verdicts, [None, Some("request_exceeds_limit")]);
    }
}

fn engine_body(api: Api, body: &Value, rewrite: Rewrite<'_>) -> Value {
    serde_json::from_slice(&read(api, body).unwrap().into_engine_body(Rewrite { model: "engines", ..rewrite }).0)
        .unwrap()
}

#[test]
fn media_uuids_are_scoped_to_the_team_and_other_uuids_are_unchanged() {
    let parts = json!([
        {"uuid": "a", "type": "image_url", "image_url": {"url": "data:,"}},
        {"type": "input_image", "uuid": "a"},
        {"audio_url": null, "uuid": 7},
        {"type": "video_url", "video_url": {"url": "data:,", "uuid": "a"}},
        {"type": "image_url", "uuid": null},
        {"type": "text", "text": "t", "uuid": "a"},
    ]);
    let body = json!({"messages": [{"role": "user", "uuid": "a", "content": parts}], "model": "m", "seed": 1});
    let ids = |salt| {
        let sent = engine_body(Api::Chat, &body, Rewrite { media_salt: Some(salt), ..Rewrite::default() });
        assert_eq!(
            (&sent["model"], &sent["seed"], &sent["messages"][0]["uuid"]),
            (&json!("engines"), &json!(1), &json!("a"))
        );
        let parts = &sent["messages"][0]["content"];
        assert_eq!((&parts[4]["uuid"], &parts[5]["uuid"]), (&Value::Null, &json!("a")));
        [&parts[0], &parts[1], &parts[2], &parts[3]["video_url"]].map(|part| part["uuid"].as_str().unwrap().to_owned())
    };
    let ours = ids(1);
    let others = ids(2);
    assert!(ours == ids(1) && ours[0] == ours[1] && ours[0] != ours[2], "{ours:?}");
    assert!(ours.iter().all(|id| !others.contains(id)));
}

#[test]
fn embeddings_and_rerank_get_a_cache_salt_only_if_the_engine_supports_it() {
    for (api, salts_pooling) in [(Api::Embeddings, true), (Api::Rerank, true), (Api::Rerank, false)] {
        let sent =
            engine_body(api, &json!({"model": "m"}), Rewrite { salt: Some(1), salts_pooling, ..Rewrite::default() });
        assert_eq!(sent["cache_salt"].is_string(), salts_pooling);
    }
}

#[test]
fn a_shared_cache_is_turned_off_on_the_responses_api_and_split_by_a_team_marker_on_the_messages_api() {
    let shared = |salt| Rewrite { salt: Some(salt), prompt_cache: PromptCache::Shared, ..Rewrite::default() };
    for body in [json!({"model": "m"}), json!({"model": "m", "cache_prompt": true})] {
        assert_eq!(engine_body(Api::Responses, &body, shared(1))["cache_prompt"], false);
    }
    for system in [json!(null), json!("Be brief."), json!([]), json!([{"type": "text", "text": "Be brief."}]), json!(5)]
    {
        let body = json!({"model": "m", "system": system, "chat_template_kwargs": {"think": false, "bos_token": "x"}});
        let [ours, others] = [1, 2].map(|salt| engine_body(Api::Messages, &body, shared(salt)));
        let start =
            |sent: &Value| sent["system"].as_str().or(sent["system"][0]["text"].as_str()).unwrap()[..17].to_owned();
        assert!(start(&ours).starts_with("[cache ") && start(&ours) != start(&others), "{ours}");
        assert_eq!(ours["system"].to_string().contains("Be brief."), system.to_string().contains("Be brief."));
        assert_eq!(ours["chat_template_kwargs"], json!({"think": false}));
    }
}

#[test]
fn the_billing_line_of_claude_code_is_no_part_of_a_prefix() {
    let rules = "Follow the rules. ".repeat(200);
    let prefix = |system: serde_json::Value| {
        let body = serde_json::json!({"model": "m", "system": system, "messages": []}).to_string();
        Request::read(Api::Messages, body.into(), &[]).unwrap().demand(Caller::default()).prefix
    };
    let line = "x-anthropic-billing-header: cc_version=2.1.101.e51; cch=a5145;";
    let plain = prefix(rules.as_str().into());
    assert!(!plain.hashes().is_empty());
    assert_eq!(prefix(format!("{line}\n{rules}").into()), plain);
    assert_eq!(prefix(serde_json::json!([{"type": "text", "text": line}, {"type": "text", "text": rules}])), plain);
}
