//! Tests of exporting prompts and responses.

use serde_json::{Value, json};

use super::*;

fn recording(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/recordings/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn input_of(api: Api, request: Value, room: usize) -> Content {
    Content::of(api, request.to_string().as_bytes(), b"", room)
}

#[test]
fn recorded_responses_are_parsed_on_every_api_whole_streamed_and_truncated() {
    let apis = [
        (Api::Chat, "chat"),
        (Api::Completions, "completions"),
        (Api::Messages, "messages"),
        (Api::Responses, "responses"),
    ];
    for engine in ["vllm", "llamacpp"] {
        for (api, name) in apis {
            let [plain, stream] = [".json", "-stream.sse"].map(|end| recording(&format!("{engine}/{name}{end}")));
            let output = |response: &[u8]| Content::of(api, b"{}", response, 1000).output_messages[0].take();
            let text = |message: &Value| message["parts"][0]["content"].as_str().unwrap().to_owned();
            let [plain, streamed, cut] = [&plain[..], &stream, &stream[..stream.len() * 6 / 10]].map(output);
            for whole in [&plain, &streamed] {
                assert!(!text(whole).is_empty() && whole["finish_reason"] != "error", "{engine} {name}: {whole}");
            }
            assert!(
                text(&streamed).starts_with(&text(&cut)) && cut["finish_reason"] == "error",
                "{engine} {name}: {cut}"
            );
        }
        let call = Content::of(Api::Chat, b"{}", &recording(&format!("{engine}/tool-stream-required.sse")), 1000);
        assert_eq!(call.output_messages[0]["parts"][0]["type"], "tool_call", "{}", call.output_messages);
    }
}

#[test]
fn tool_calls_and_results_are_exported_alike_on_every_api_and_images_are_omitted() {
    let picture = json!({"type": "image", "source": {"data": "AAAA"}});
    let chat = json!({"messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, picture]},
        {"role": "assistant", "content": null, "tool_calls": [{"id": "1", "function": {"name": "ls", "arguments": "{\"a\":1}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "x"},
    ]});
    let messages = json!({"system": "Be brief", "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, picture]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "ls", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "x"}, picture]}]},
    ]});
    let responses = json!({"instructions": "Be brief", "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, picture]},
        {"type": "function_call", "call_id": "1", "name": "ls", "arguments": "{\"a\":1}"},
        {"type": "function_call_output", "call_id": "1", "output": "x"},
    ]});
    let expected = json!([
        [{"type": "text", "content": "Hi"}, {"type": "omitted", "kind": "image"}],
        [{"type": "tool_call", "id": "1", "name": "ls", "arguments": {"a": 1}}],
        [{"type": "tool_call_response", "id": "1", "response": "x"}],
    ]);
    for (api, request) in [(Api::Chat, chat), (Api::Messages, messages), (Api::Responses, responses)] {
        let content = input_of(api, request, 1000);
        let parts =
            Value::from_iter(content.input_messages.as_array().unwrap().iter().map(|message| message["parts"].clone()));
        assert_eq!((parts, content.is_truncated), (expected.clone(), false));
        assert_eq!(content.system_instructions[0]["content"] == "Be brief", api != Api::Chat);
    }
}

#[test]
fn a_long_prompt_is_truncated_to_its_latest_turns() {
    let turns = Vec::from_iter(
        (0..500).map(|number| json!({"role": "user", "content": format!("{number} {}", "é".repeat(99))})),
    );
    let content = input_of(Api::Chat, json!({"messages": turns}), 2000);
    let kept = content.input_messages.as_array().unwrap();
    assert!(content.is_truncated && content.input_messages.to_string().len() < 2000);
    assert_eq!(kept.last().unwrap()["parts"][0]["content"], turns[499]["content"]);
}
