//! Tests of reading usage in the formats that engines, providers and proxies report it in.

use super::*;

fn counts(usage: Usage) -> (u64, u64, u64) {
    (usage.prompt, usage.cached.unwrap_or(0), usage.completion)
}

#[test]
fn every_dialect_of_one_usage_gives_the_same_counts() {
    for usage in [
        json!({"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 80}}),
        json!({"input_tokens": 100, "output_tokens": 20, "input_tokens_details": {"cached_tokens": 80}}),
        json!({"input_tokens": 15, "cache_creation_input_tokens": 5, "cache_read_input_tokens": 80, "output_tokens": 20}),
        // Both `prompt_tokens` and `input_tokens`. Either may be a placeholder zero or leave out the cached tokens.
        json!({"prompt_tokens": 100, "input_tokens": 100, "completion_tokens": 20, "output_tokens": 20, "cached_tokens": 80}),
        json!({"prompt_tokens": 100, "input_tokens": 0, "completion_tokens": 20, "output_tokens": 0, "cached_tokens": 80}),
        json!({"prompt_tokens": 0, "input_tokens": 20, "cache_read_input_tokens": 80, "completion_tokens": 0, "output_tokens": 20}),
        json!({"prompt_tokens": 100, "input_tokens": 20, "cache_read_input_tokens": 80, "completion_tokens": 20}),
        // Anthropic's cache fields beside a prompt count that includes the cached tokens, and beside one that, as the
        // total shows, leaves them out.
        json!({"prompt_tokens": 100, "completion_tokens": 20, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 5}),
        json!({"input_tokens": 100, "output_tokens": 20, "total_tokens": 120, "cache_read_input_tokens": 80}),
        json!({"prompt_tokens": 20, "completion_tokens": 20, "total_tokens": 120, "cache_read_input_tokens": 80}),
        json!({"prompt_tokens": 100, "completion_tokens": 20, "prompt_cache_hit_tokens": 80, "prompt_cache_miss_tokens": 20}),
        json!({"inputTokens": 20, "cacheReadInputTokens": 80, "outputTokens": 20, "totalTokens": 120}),
        // Reasoning tokens that appear only in the total, a total that is too small, and counts that must be derived
        // from the total.
        json!({"prompt_tokens": 100, "completion_tokens": 3, "total_tokens": 120, "num_cached_tokens": 80}),
        json!({"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 0, "cached_tokens": 80}),
        json!({"prompt_tokens": 100, "total_tokens": 120, "cached_tokens": 80}),
        json!({"completion_tokens": 20, "total_tokens": 120, "cached_tokens": 80}),
        json!({"prompt_tokens": 100.0, "completion_tokens": "20", "total_tokens": null, "cached_tokens": 8e1, "cost": 0.1, "input_tokens": -1}),
    ] {
        let plain = deliver(expecting(Api::Chat), JSON, &json!({"choices": [], "usage": usage}).to_string(), &[]).usage;
        let events = token(0, Some("stop")) + &event(json!({"choices": [], "usage": usage})) + DONE;
        let streamed = deliver(expecting(Api::Chat), EVENTS, &events, &[]).usage;
        assert_eq!((counts(plain), plain.estimated, streamed), ((100, 80, 20), false, plain), "{usage}");
    }
}

#[test]
fn usage_is_found_where_providers_put_it() {
    let usage = json!({"prompt_tokens": 100, "completion_tokens": 20});
    for last in [
        json!({"choices": [{"delta": {}, "finish_reason": "stop", "usage": usage}]}),
        json!({"choices": [{"delta": {}, "finish_reason": "stop"}], "x_groq": {"id": "a", "usage": usage}}),
    ] {
        assert_eq!(
            counts(deliver(expecting(Api::Chat), EVENTS, &(token(0, None) + &event(last)), &[]).usage),
            (100, 0, 20)
        );
    }
    for body in [
        json!({"meta": {"billed_units": {"input_tokens": 100.0}}}),
        json!({"usage": {"prompt_tokens": 0, "total_tokens": 100}}),
    ] {
        assert_eq!(counts(deliver(expecting(Api::Rerank), JSON, &body.to_string(), &[]).usage), (100, 0, 0));
    }
}

#[test]
fn provisional_counts_are_replaced_by_later_counts_and_by_streamed_output() {
    let of = |start: Value, end: Value| {
        let events = [
            event(json!({"type": "message_start", "message": {"usage": start}})),
            event(json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": " a"}})).repeat(20),
            event(json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": end})),
            event(json!({"type": "message_stop"})),
        ];
        let usage = deliver(expecting(Api::Messages), EVENTS, &events.concat(), &[]).usage;
        (counts(usage), usage.estimated)
    };
    let split = json!({"input_tokens": 20, "cache_read_input_tokens": 80, "output_tokens": 1});
    let whole = json!({"input_tokens": 20, "cache_read_input_tokens": 80, "output_tokens": 20});
    for (start, end) in [
        (json!({"input_tokens": 100, "output_tokens": 0}), whole.clone()),
        (json!({"input_tokens": 0, "output_tokens": 0}), whole),
        (split.clone(), json!({"output_tokens": 20, "input_tokens": null})),
        (split.clone(), json!({"output_tokens": 20, "input_tokens": 0, "cache_read_input_tokens": 0})),
    ] {
        assert_eq!(of(start, end.clone()), ((100, 80, 20), false), "{end}");
    }
    assert_eq!(of(split, Value::Null), ((100, 80, 20), true));
    let all_cached = json!({"input_tokens": 0, "cache_read_input_tokens": 100, "output_tokens": 20});
    assert_eq!(of(json!({"input_tokens": 100}), all_cached), ((100, 100, 20), false));
    let zeros = json!({"input_tokens": 0, "output_tokens": 0});
    assert_eq!(of(zeros.clone(), zeros), ((99, 0, 20), true));
}

#[test]
fn running_usage_of_several_choices_is_summed_with_each_prompt_once() {
    let expected = ExpectedResponse { sequences: 4, prompts: 2, ..expecting(Api::Completions) };
    let chunk = |index: u64, output: u64| {
        let usage = json!({"prompt_tokens": 10 + index / 2, "completion_tokens": output});
        event(json!({"choices": [{"index": index, "text": "a"}], "usage": usage}))
    };
    let events =
        String::from_iter([5, 10].into_iter().flat_map(|output| (0..4).map(move |index| chunk(index, output))));
    assert_eq!(counts(usage_after(expected, &events)), (21, 0, 40));
}

fn llama_cpp_finish(index: u64, cached: u64) -> String {
    let usage =
        json!({"prompt_tokens": 34, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": cached}});
    let timings = json!({"cache_n": cached, "prompt_n": 34 - cached, "predicted_n": 3});
    event(
        json!({"choices": [{"index": index, "delta": {}, "finish_reason": "stop"}], "object": "chat.completion.chunk"}),
    ) + &event(json!({"choices": [], "usage": usage, "timings": timings}))
}

#[test]
fn llama_cpps_count_for_each_sequence_is_summed() {
    let events =
        [token(0, None), token(1, None), llama_cpp_finish(1, 24), llama_cpp_finish(0, 0), DONE.into()].concat();
    let usage = deliver(ExpectedResponse { sequences: 2, ..expecting(Api::Chat) }, EVENTS, &events, &[]).usage;
    assert_eq!((counts(usage), usage.estimated), ((68, 24, 6), false));

    let response = json!({"output": [], "usage": {"input_tokens": 10, "output_tokens": 2}});
    let expected = ExpectedResponse { sequences: 2, counts_each_sequence: true, ..expecting(Api::Responses) };
    let completed = event(json!({"type": "response.completed", "response": response}));
    assert_eq!(counts(deliver(expected, EVENTS, &completed.repeat(2), &[]).usage), (20, 0, 4));
    assert_eq!(counts(deliver(expected, JSON, &json!([response, response]).to_string(), &[]).usage), (20, 0, 4));
}

#[test]
fn a_plain_response_is_put_together_from_llama_cpps_stream() {
    let delta = |index: u64, delta: Value| event(json!({"id": "c", "choices": [{"index": index, "delta": delta}]}));
    let call = |function: Value| json!({"tool_calls": [{"index": 0, "id": "t", "function": function}]});
    let events = [
        delta(0, json!({"role": "assistant", "content": null})),
        delta(1, call(json!({"name": "f", "arguments": "{"}))),
        delta(0, json!({"content": "Hel"})),
        delta(1, call(json!({"arguments": "}"}))),
        delta(0, json!({"content": "lo"})),
        llama_cpp_finish(1, 0),
        llama_cpp_finish(0, 0),
    ];
    let withheld = Withheld { stream: true, final_usage: true, timings: true, ..Withheld::default() };
    let expected = ExpectedResponse { stream: false, sequences: 2, withheld, ..expecting(Api::Chat) };
    let assembled: Value =
        serde_json::from_str(&deliver(expected, EVENTS, &(events.concat() + DONE), &[90]).body).unwrap();
    assert_eq!((&assembled["object"], &assembled["usage"]["total_tokens"]), (&json!("chat.completion"), &json!(74)));
    let calls = json!([{"id": "t", "function": {"name": "f", "arguments": "{}"}}]);
    let choices = json!([
        {"index": 0, "message": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"},
        {"index": 1, "message": {"role": "assistant", "tool_calls": calls}, "finish_reason": "stop"},
    ]);
    assert_eq!(assembled["choices"], choices);
    assert_eq!(deliver(expected, EVENTS, &events[..6].concat(), &[]).ending, Ending::Failed(Error::Truncated));
}

#[test]
fn usage_is_estimated_when_a_plain_response_reports_only_its_first_sequence() {
    let choices = Vec::from_iter((0..4).map(|index| json!({"index": index, "text": "word".repeat(8)})));
    let body = json!({"choices": choices, "usage": {"prompt_tokens": 25, "completion_tokens": 8}, "timings": {"prompt_n": 25}});
    let expected = ExpectedResponse { sequences: 4, prompts: 4, prompt_tokens: 100, ..expecting(Api::Completions) };
    let usage = deliver(expected, JSON, &body.to_string(), &[]).usage;
    assert_eq!((counts(usage), usage.estimated), ((100, 0, 32), true));
}
