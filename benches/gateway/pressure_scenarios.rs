//! The scenarios of the pressure benchmark, and the outcomes that each allows.

use std::time::Duration;

const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum ClientBehaviour {
    /// Sends its request, and reads the response.
    Plain,
    /// The same, without stating a length.
    Chunked,
    /// The same, on one HTTP/2 connection for the whole crowd.
    Multiplexed,
    /// Sends a byte of its request each second, after sending this many bytes at once.
    Trickles(usize),
    /// Reads nothing until the picker has ended every request.
    NeverReads,
}

/// Many clients that send the same request.
pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) clients: usize,
    pub(crate) behaviour: ClientBehaviour,
    /// The time between two clients' arrivals.
    pub(crate) gap: Duration,
    /// Further header lines.
    pub(crate) headers: String,
    pub(crate) body: String,
    pub(crate) key_limits: &'static str,
    /// Further fields of the `limits` setting.
    pub(crate) limits: &'static str,
    /// The allowed outcomes. At least one request must have the first.
    pub(crate) outcomes: &'static [&'static str],
}

pub(crate) fn all() -> Vec<Scenario> {
    let scenario = |name, clients, body: String, outcomes| Scenario {
        name,
        clients,
        behaviour: ClientBehaviour::Plain,
        gap: Duration::ZERO,
        headers: String::new(),
        body,
        key_limits: "",
        limits: "",
        outcomes,
    };
    let body_with = |model: &str, rest: String| format!(r#"{{"model":"{model}",{rest}}}"#);
    let sized = |model, bytes| body_with(model, format!(r#""prompt":"{}""#, "x".repeat(bytes)));
    // The prompt is short, since the picker would send long ones to the engine only one prefill after another.
    let padded = body_with("slow", format!(r#""prompt":"x","padding":"{}""#, "x".repeat(4 * MIB)));
    let streamed = |model| body_with(model, r#""stream":true"#.into());
    let fields = Vec::from_iter((0..300).map(|number| format!(r#""f{number}":0"#))).join(",");
    const OVERLOADED: &[&str] = &["gateway_overloaded", "200", "closed"];
    vec![
        scenario("33 MiB bodies", 100, sized("quick", 33 * MIB), &["request_too_large", "closed"]),
        scenario("31 MiB bodies at once", 100, sized("quick", 31 * MIB), OVERLOADED),
        Scenario {
            behaviour: ClientBehaviour::Chunked,
            ..scenario("33 MiB bodies, chunked", 6, sized("quick", 33 * MIB), &["request_too_large", "closed"])
        },
        Scenario {
            behaviour: ClientBehaviour::Chunked,
            ..scenario("31 MiB bodies, chunked", 100, sized("quick", 31 * MIB), OVERLOADED)
        },
        Scenario {
            behaviour: ClientBehaviour::Multiplexed,
            ..scenario("31 MiB bodies, HTTP/2", 100, sized("quick", 31 * MIB), OVERLOADED)
        },
        Scenario {
            gap: Duration::from_millis(10),
            ..scenario("4 MiB bodies, one every 10 ms, that the engine holds", 600, padded, OVERLOADED)
        },
        scenario(
            "4 MiB of nested lists",
            50,
            body_with("quick", format!(r#""prompt":{}"#, "[".repeat(4 * MIB))),
            &["invalid_json"],
        ),
        scenario("300 fields", 1000, body_with("quick", fields), &["invalid_request"]),
        scenario(
            "30 MiB of token ids",
            8,
            body_with("quick", format!(r#""prompt":[{}1]"#, "1,".repeat(15 * MIB))),
            &["200"],
        ),
        Scenario {
            headers: format!("x: {}\r\n", "x".repeat(62_000)),
            ..scenario("62 KB of headers", 2000, sized("quick", 1), &["headers_too_large"])
        },
        Scenario {
            headers: "x: y\r\n".repeat(300),
            ..scenario("300 headers", 2000, sized("quick", 1), &["headers_too_large"])
        },
        Scenario {
            key_limits: "--rpm 100",
            ..scenario("50 times a key's `rpm`", 5000, sized("quick", 1), &["request_rate_exceeded", "200"])
        },
        Scenario {
            key_limits: "--tpm 10000",
            ..scenario(
                "50 times a key's `tpm`",
                5000,
                body_with("slow", r#""max_tokens":100"#.into()),
                &["token_rate_exceeded", "200"],
            )
        },
        Scenario {
            key_limits: "--concurrency 100",
            ..scenario("50 times a key's `concurrency`", 5000, sized("slow", 1), &["concurrency_exceeded", "200"])
        },
        // That is also past the connections that Envoy accepts.
        Scenario {
            limits: "maxConcurrentRequests: 1000",
            ..scenario("5 times `maxConcurrentRequests`", 5000, sized("slow", 1), OVERLOADED)
        },
        scenario(
            "more than the queue holds",
            5000,
            sized("narrow", 1000),
            &["queue_full", "queue_timeout", "displaced", "200"],
        ),
        Scenario {
            behaviour: ClientBehaviour::Trickles(20),
            ..scenario("headers a byte at a time", 5000, sized("quick", 1), &["upload_timeout", "closed"])
        },
        Scenario {
            behaviour: ClientBehaviour::Trickles(30_000),
            ..scenario("bodies a byte at a time", 5000, sized("quick", 40_000), &["upload_timeout", "closed"])
        },
        Scenario {
            behaviour: ClientBehaviour::Trickles(1_100_000),
            ..scenario(
                "the first MB of 31 MiB",
                400,
                sized("quick", 31 * MIB),
                &["upload_timeout", "gateway_overloaded", "closed"],
            )
        },
        scenario("a request for an event that never ends", 50, streamed("endless"), &["stream_truncated"]),
        scenario("a request for a 100 MB stream, Relay", 3, streamed("relayed"), &["response_too_large"]),
        Scenario {
            behaviour: ClientBehaviour::NeverReads,
            ..scenario(
                "a request for a 100 MB stream, and never read it, Direct",
                400,
                streamed("loud"),
                &["cut", "gateway_overloaded"],
            )
        },
        Scenario {
            behaviour: ClientBehaviour::NeverReads,
            ..scenario(
                "a request for a 100 MB stream, and never read it, Relay",
                400,
                streamed("relayed"),
                &["cut", "gateway_overloaded"],
            )
        },
    ]
}
