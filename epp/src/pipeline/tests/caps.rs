//! Tests of lowering an output cap that does not fit the context, using the engine's refusals and token counts.

use super::*;

const CAP: &str = "x-llmgw-max-tokens";
const ABOVE_CONTEXT: &str =
    "max_tokens=32000 cannot be greater than max_model_len=16384. Please request fewer output tokens.";

fn capped(api: Api, stream: bool) -> Value {
    json!({if api == Api::Responses { "max_output_tokens" } else { "max_tokens" }: 32_000, "stream": stream})
}

fn cap_of(call: &Call) -> u64 {
    call.body["max_tokens"].as_u64().or(call.body["max_output_tokens"].as_u64()).unwrap()
}

async fn fixture(is_relayed: bool) -> Fixture {
    let fixture = Fixture::new(is_relayed, json!({})).await;
    fixture.set_context_length(16_384);
    fixture
}

#[tokio::test(start_paused = true)]
async fn the_engines_token_count_decides_between_a_lower_cap_and_a_context_overflow() {
    let cases = [Api::Chat, Api::Completions, Api::Messages].map(|api| [(api, false), (api, true)]);
    for (api, stream) in cases.into_iter().flatten() {
        let mut fixture = fixture(false).await;
        let client = fixture.send(api, capped(api, stream));
        fixture.call().await.refuse(400, ABOVE_CONTEXT);
        fixture.call().await.count(12_000);
        let fitting = fixture.call().await;
        assert_eq!(cap_of(&fitting), 4383);
        fitting.respond(12_000, 0, 7);
        let seen = client.seen().await;
        assert_eq!([seen.header(":status"), seen.header(CAP)], ["200", "4383"]);

        let client = fixture.send(api, capped(api, stream));
        fixture.call().await.refuse(400, ABOVE_CONTEXT);
        fixture.call().await.count(16_000);
        let seen = client.seen().await;
        assert_eq!(seen.header(":status"), "400");
        assert_eq!(seen.last_event()["error"]["code"], "context_length_exceeded");
        assert_eq!(Vec::from_iter(fixture.usage().await.iter().map(|record| record.prompt_tokens)), [12_000, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_states_the_prompt_length_needs_no_separate_token_count() {
    let mut fixture = fixture(true).await;
    let client = fixture.send(Api::Responses, capped(Api::Responses, true));
    let refusal = "This model's maximum context length is 16384 tokens on this server. You requested a total of 33000 \
                   tokens: 1000 tokens from the input messages and 32000 tokens for the completion.";
    fixture.call().await.refuse(400, refusal);
    fixture.call().await.respond(1000, 0, 7);
    assert_eq!(client.seen().await.header(CAP), "15383");
}

#[tokio::test(start_paused = true)]
async fn without_a_count_lower_caps_are_tried_until_one_fits_or_none_would_be_useful() {
    for (room, status) in [(16_200, "200"), (5000, "200"), (1024, "200"), (1023, "400")] {
        let mut fixture = fixture(false).await;
        let client = fixture.send(Api::Responses, capped(Api::Responses, false));
        loop {
            let call = fixture.call().await;
            let cap = cap_of(&call);
            if cap <= room {
                assert!(cap >= room / 2);
                break call.respond(100, 0, 7);
            }
            call.refuse(400, "This model's maximum context length is 16384 tokens. However, you requested more.");
            if cap == 1024 {
                break;
            }
        }
        assert_eq!(client.seen().await.header(":status"), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_prompt_that_is_too_long_by_itself_is_sent_once() {
    let mut fixture = fixture(false).await;
    let client = fixture.send(Api::Messages, capped(Api::Messages, true));
    let refusal = "This model's maximum context length is 16384 tokens. However, your prompt contains at least 16385 \
                   input tokens, which exceeds this limit even without any output tokens.";
    fixture.call().await.refuse(400, refusal);
    assert!(client.seen().await.body.contains("prompt is too long"));
    assert!(fixture.calls.is_empty());
}
