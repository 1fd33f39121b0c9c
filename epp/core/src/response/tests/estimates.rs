//! Tests of estimating usage when the engine never reports its final counts.

use super::*;

fn chat(delta: Value) -> String {
    event(json!({"choices": [{"delta": delta}]}))
}

#[test]
fn several_tokens_in_a_chunk_are_counted_from_their_text_on_every_api() {
    let five = " the river carries small boats";
    for (api, piece) in [
        (Api::Chat, chat(json!({"content": five}))),
        (Api::Chat, chat(json!({"reasoning": five, "reasoning_content": five}))),
        (Api::Chat, chat(json!({"tool_calls": [{"index": 0, "id": "call_123", "function": {"arguments": five}}]}))),
        (Api::Completions, event(json!({"choices": [{"text": five}]}))),
        (Api::Messages, event(json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": five}}))),
        (Api::Responses, event(json!({"delta": five, "type": "response.output_text.delta"}))),
    ] {
        assert_eq!(usage_after(expecting(api), &piece.repeat(80)).completion, 400, "{piece}");
    }
}

#[test]
fn one_token_in_a_chunk_counts_as_one_whatever_it_looks_like() {
    let tokens = [" information", ".\n\n", "'s", "(self", " 世界", "123", "    ", " the", "\",", " a", "é", "_name"];
    let events = String::from_iter(
        tokens.repeat(10).into_iter().chain([" responsibilities"]).map(|text| chat(json!({"content": text}))),
    );
    assert_eq!(usage_after(expecting(Api::Chat), &events).completion, 121);
}

#[test]
fn running_usage_overrides_the_estimate_from_text() {
    let usage = json!({"prompt_tokens": 50, "completion_tokens": 400});
    let vllm = event(json!({"choices": [{"delta": {"content": "a"}}], "usage": usage}));
    let timings = json!({"cache_n": 49, "prompt_n": 1, "predicted_n": 400});
    let llama_cpp = event(json!({"choices": [{"delta": {"content": "a"}}], "timings": timings}));
    let expected = Usage { prompt: 50, cached: None, completion: 400, estimated: true, ..Usage::default() };
    assert_eq!(usage_after(expecting(Api::Chat), &vllm), expected);
    assert_eq!(usage_after(expecting(Api::Chat), &llama_cpp), Usage { cached: Some(49), ..expected });
}

#[test]
fn the_expected_cache_hit_counts_only_until_the_engine_reports_usage() {
    let expected = ExpectedResponse { prompt_tokens: 1000, cached_share: 0.99, ..expecting(Api::Chat) };
    assert_eq!(usage_after(expected, &token(0, None)).cached, Some(990));
    assert_eq!(deliver(expected, EVENTS, &(token(0, Some("stop")) + USAGE_ONLY + DONE), &[]).usage.cached, None);
}

#[test]
fn a_plain_response_without_usage_is_estimated_from_its_text() {
    let body =
        json!({"id": "x".repeat(99), "choices": [{"message": {"role": "assistant", "content": "four".repeat(100)}}]});
    let usage = deliver(expecting(Api::Chat), JSON, &body.to_string(), &[150, 151]).usage;
    assert_eq!((usage.completion, usage.estimated), (100, true));
}

#[test]
fn a_failure_costs_nothing_before_the_first_token_and_unseen_output_stays_within_the_cap() {
    let (mut reader, _) = begin(ExpectedResponse { max_output: 50, ..expecting(Api::Chat) }, 200, EVENTS);
    assert_eq!(reader.work().charge(BillingOutcome::Failed), Usage::default());
    assert_eq!(reader.work().charge(BillingOutcome::Abandoned { hidden_tokens: 0 }).prompt, 99);
    reader.on_body(token(0, None).into(), false, Time::ZERO);
    assert_eq!(
        reader.work().charge(BillingOutcome::Failed),
        Usage { prompt: 99, cached: None, completion: 1, estimated: true, ..Usage::default() }
    );
    assert_eq!(reader.work().charge(BillingOutcome::Abandoned { hidden_tokens: 500 }).completion, 50);
}

#[test]
fn an_echoed_prompt_is_not_counted_as_output() {
    let response =
        json!({"choices": [{"text": "word ".repeat(800)}], "usage": {"prompt_tokens": 800, "completion_tokens": 0}});
    let usage =
        deliver(ExpectedResponse { max_output: 0, ..expecting(Api::Completions) }, JSON, &response.to_string(), &[])
            .usage;
    assert_eq!((usage.prompt, usage.completion, usage.estimated), (800, 0, false));
}
