//! Transcriptions and translations: multipart forms, which are charged by the length of their audio.

use llmgw_testkit::model;

use super::*;
use crate::clients::create_key;

const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";

/// A WAV file of silence, at 8 kHz and 8 bits.
fn wav(seconds: u32) -> Vec<u8> {
    let length = seconds * 8000;
    let format = b"WAVEfmt \x10\0\0\0\x01\0\x01\0\x40\x1f\0\0\x40\x1f\0\0\x01\0\x08\0data";
    [b"RIFF", &(length + 36).to_le_bytes()[..], format, &length.to_le_bytes(), &vec![0x80; length as usize]].concat()
}

fn form(fields: &[(&str, &str)], audio: &[u8]) -> Vec<u8> {
    let file = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"Köln 1.wav\"\r\n\r\n";
    let field = |(name, value): &(&str, &str)| {
        format!("\r\n--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}")
    };
    [file.as_bytes(), audio, String::from_iter(fields.iter().map(field)).as_bytes(), b"\r\n--b--\r\n"].concat()
}

fn send(client: &Client, path: &'static str, body: Vec<u8>) -> JoinHandle<HttpResponse> {
    let client = client.clone();
    tokio::spawn(async move {
        client.post(path, &[("content-type", "multipart/form-data; boundary=\"b\"")], body).await.unwrap()
    })
}

#[tokio::test]
async fn audio_reaches_the_engine_intact_and_is_charged_by_the_minute() {
    let stream = format!("{TOKEN}data: {{\"choices\":[],\"usage\":{{\"prompt_tokens\":999}}}}\n\n{DONE}");
    for delivery in ["Direct", "Relay"] {
        let mock = Mock::start().await;
        let spec = json!({"aliases": ["whisper-1"], "price": {"audioMinute": 0.006}, "delivery": delivery});
        let gateway = Gateway::up(&model("sim", &[mock.address], spec), "auth: {enabled: true}").await;
        let client = gateway.client.clone().with_key(&create_key(&gateway, "--daily-budget 0.019").await);
        let audio = wav(30);
        for (path, content_type, reply, cost) in [
            (TRANSCRIPTIONS, "application/json", r#"{"text":"a","usage":{"type":"duration","seconds":60}}"#, 6000),
            (TRANSCRIPTIONS, "application/json", r#"{"duration":19.5,"text":"a","segments":[{"duration":1}]}"#, 2000),
            ("/audio/translations", "application/json", r#"{"text":"a"}"#, 3000),
            (TRANSCRIPTIONS, "text/plain", "Hello.", 3000),
            (TRANSCRIPTIONS, EVENTS, &stream, 3000),
        ] {
            let fields = [
                ("model", "whisper-1"),
                ("vllm_xargs", "{}"),
                ("stream", if content_type == EVENTS { "true" } else { "false" }),
            ];
            let request = send(&client, path, form(&fields, &audio));
            let received = mock.receive().await;
            let text = String::from_utf8_lossy(&received.body).into_owned();
            let boundary = received.headers["content-type"].to_str().unwrap().split_once("boundary=").unwrap().1;
            assert!(received.target.starts_with("/v1/audio/") && text.ends_with(&format!("\r\n--{boundary}--\r\n")));
            assert!(
                text.contains("name=\"model\"\r\n\r\nsim\r\n") && text.contains("audio.wav") && !text.contains("xargs")
            );
            assert!(received.body.windows(audio.len()).any(|window| window == audio));
            received.reply(200, content_type, reply.to_owned());
            let response = request.await.unwrap();
            assert_eq!(response.text(), reply);
            assert_eq!(gateway.record_of(&response).await["cost_micros"], cost, "{reply}");
        }
        let beyond_budget = send(&client, TRANSCRIPTIONS, form(&[("model", "sim")], &audio)).await.unwrap();
        assert_error(&beyond_budget, 402, "budget_exceeded");
    }
}

#[tokio::test]
async fn a_bad_form_is_refused_with_its_cause() {
    let (mock, gateway) = mock_behind_gateway("").await;
    let valid_form = form(&[("model", "sim")], &wav(1));
    for (body, code) in [
        (form(&[], &wav(1)), "missing_model"),
        (form(&[("model", "sim")], b""), "invalid_request"),
        (form(&[("model", "sim"), ("model", "other")], &wav(1)), "duplicate_field"),
        (form(&[("model", "sim"), ("n", "9999")], &wav(1)), "request_exceeds_limit"),
        (valid_form[..4000].to_vec(), "invalid_request"),
    ] {
        assert_error(&send(&gateway.client, TRANSCRIPTIONS, body).await.unwrap(), 400, code);
    }
    assert_error(&gateway.post(TRANSCRIPTIONS, &chat(1, false)).await, 415, "unsupported_content_type");
    assert_error(&send(&gateway.client, CHAT, valid_form).await.unwrap(), 415, "unsupported_content_type");
    assert!(!mock.has_received().await);
}

#[tokio::test]
async fn an_engine_that_fails_every_transcription_is_ejected() {
    let (mock, gateway) = mock_behind_gateway("routing: {breakerFaults: 1}").await;
    let request = send(&gateway.client, TRANSCRIPTIONS, form(&[("model", "sim")], &wav(1)));
    mock.receive().await.reply(500, "application/json", "{}");
    assert_eq!(request.await.unwrap().status, 500);
    let mut canary = mock.receive().await;
    while canary.target != TRANSCRIPTIONS {
        canary.reply(404, "application/json", "{}");
        canary = mock.receive().await;
    }
    canary.reply(500, "application/json", "{}");
    gateway.admin.until_metric("llmgw_endpoint_ejected", &[], 1.0).await;
}
