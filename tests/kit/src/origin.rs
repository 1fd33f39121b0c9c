//! A model hub and an S3 store in one server, which can be made to misbehave. Every repository and bucket has the same files.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use llmgw_agent_core::weights::Checksum;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{net::TcpListener, sync::mpsc, task::JoinSet};
use tokio_stream::wrappers::ReceiverStream;

const POLL: Duration = Duration::from_millis(20);
const FILES_PER_PAGE: usize = 2;
const PART_BYTES: usize = 100_000;

/// A way in which downloads go wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// Each response breaks off after this many bytes.
    CutAfter(usize),
    /// Nothing beyond this byte of a file is sent, and the connection breaks.
    CutAt(usize),
    /// Like `CutAt`, but the connection stays open until the fault ends.
    StallAt(usize),
    FlippedByte,
    IgnoresRanges,
}

/// What an [`Origin`] serves, and the log of its downloads.
#[derive(Default)]
pub struct Contents {
    pub files: BTreeMap<String, Bytes>,
    pub commit: String,
    /// A bearer token, or an access key's id.
    pub token: Option<String>,
    pub faults: Vec<Fault>,
    /// Each file that was asked for, and from which byte.
    pub reads: Vec<(String, usize)>,
}

type Shared = Arc<Mutex<Contents>>;

/// A fake source of model weights.
pub struct Origin {
    pub address: SocketAddr,
    pub contents: Shared,
    _server: JoinSet<io::Result<()>>,
}

impl Origin {
    pub async fn start(address: &str, files: impl IntoIterator<Item = (&str, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, content)| (name.into(), content.into())).collect();
        let contents = Arc::new(Mutex::new(Contents { files, commit: "a".repeat(40), ..Contents::default() }));
        let listener = TcpListener::bind((address, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut server = JoinSet::new();
        server.spawn(axum::serve(listener, Router::new().fallback(handle).with_state(contents.clone())).into_future());
        Self { address, contents, _server: server }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn reads_of(&self, name: &str) -> Vec<usize> {
        self.contents.lock().reads.iter().filter(|(file, _)| file == name).map(|(_, offset)| *offset).collect()
    }
}

fn digest(kind: Checksum, content: &[u8]) -> String {
    let mut verifier = kind.verifier(content.len() as u64);
    verifier.update(content);
    verifier.finish()
}

fn etag(content: &[u8]) -> String {
    match content.len().div_ceil(PART_BYTES) {
        ..2 => format!("\"{}\"", digest(Checksum::Md5(String::new()), content)),
        parts => {
            let kind = Checksum::Md5OfParts { digest: String::new(), part_bytes: PART_BYTES as u64 };
            format!("\"{}-{parts}\"", digest(kind, content))
        }
    }
}

async fn handle(State(shared): State<Shared>, request: Request) -> Response {
    let contents = shared.lock();
    let query = request.uri().query().unwrap_or_default();
    let parameter = |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    let bearer = request.headers().get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let shown = bearer.or(parameter("X-Amz-Credential").and_then(|credential| credential.split('%').next()));
    if contents.token.is_some() && shown != contents.token.as_deref() {
        return (StatusCode::UNAUTHORIZED, [("x-error-message", "Invalid credentials")]).into_response();
    }
    let start = parameter("cursor").or(parameter("continuation-token")).map_or(0, |start| start.parse().unwrap());
    let page = contents.files.iter().skip(start).take(FILES_PER_PAGE);
    let next = start + FILES_PER_PAGE;
    let next = (next < contents.files.len()).then_some(next);
    let name = match Vec::from_iter(request.uri().path().split('/').skip(1))[..] {
        ["api", "models", _, _, "revision", _] => return json!({"sha": contents.commit}).to_string().into_response(),
        ["api", "models", _, _, "tree", _] => {
            let entries = page.map(|(path, content)| {
                let lfs = (content.len() > PART_BYTES)
                    .then(|| json!({"oid": digest(Checksum::Sha256(String::new()), content)}));
                let oid =
                    if lfs.is_some() { "0".repeat(40) } else { digest(Checksum::GitBlob(String::new()), content) };
                json!({"type": "file", "path": path, "size": content.len(), "oid": oid, "lfs": lfs})
            });
            let link = next
                .map(|next| [("link", format!("<http://127.0.0.1:1/x?recursive=true&cursor={next}>; rel=\"next\""))]);
            return (link, json!(Vec::from_iter(entries)).to_string()).into_response();
        }
        [_, ""] | [_] => {
            let object = |(key, content): (&String, &Bytes)| {
                format!(
                    "<Contents><Key>{key}</Key><ETag>{}</ETag><Size>{}</Size></Contents>",
                    etag(content),
                    content.len()
                )
            };
            let token =
                next.map(|next| format!("<NextContinuationToken>{next}</NextContinuationToken>")).unwrap_or_default();
            let objects = String::from_iter(page.map(object));
            return format!("<ListBucketResult xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">{objects}{token}</ListBucketResult>").into_response();
        }
        [_, _, "resolve", _, ref name @ ..] | [_, ref name @ ..] => name.join("/"),
        [] => String::new(),
    };
    let Some(content) = contents.files.get(&name).cloned() else { return StatusCode::NOT_FOUND.into_response() };
    drop(contents);
    if request.method() == Method::HEAD {
        let part =
            parameter("partNumber").and_then(|part| content.chunks(PART_BYTES).nth(part.parse::<usize>().unwrap() - 1));
        return [("content-length", part.unwrap_or(&content).len())].into_response();
    }
    send_file(shared, name, content, request.headers())
}

fn send_file(shared: Shared, name: String, mut content: Bytes, headers: &HeaderMap) -> Response {
    let asked = headers
        .get("range")
        .map_or(0, |range| range.to_str().unwrap()["bytes=".len()..].trim_end_matches('-').parse().unwrap());
    shared.lock().reads.push((name, asked));
    let faults = shared.lock().faults.clone();
    let size = content.len();
    let start = if faults.contains(&Fault::IgnoresRanges) { 0 } else { asked };
    let mut end = size;
    for fault in &faults {
        match fault {
            Fault::CutAfter(count) => end = end.min(asked + count),
            Fault::CutAt(place) | Fault::StallAt(place) => end = end.min(start.max(*place)),
            Fault::FlippedByte if size > PART_BYTES => {
                content = [&content[..size - 1], &[!content[size - 1]]].concat().into()
            }
            Fault::FlippedByte | Fault::IgnoresRanges => {}
        }
    }
    let (sender, chunks) = mpsc::channel::<io::Result<Bytes>>(1);
    tokio::spawn(async move {
        let _ = sender.send(Ok(content.slice(start..end))).await;
        let is_stalled = |faults: &[Fault]| faults.iter().any(|fault| matches!(fault, Fault::StallAt(_)));
        if is_stalled(&faults) {
            while end < size && is_stalled(&shared.lock().faults) && !sender.is_closed() {
                tokio::time::sleep(POLL).await;
            }
            let _ = sender.send(Ok(content.slice(end..))).await;
        }
        // Otherwise the connection could break before the server has sent what it has.
        tokio::time::sleep(POLL).await;
    });
    // A body that ends before its stated length breaks the connection.
    let range = (start > 0).then(|| [("content-range", format!("bytes {start}-{}/{size}", size - 1))]);
    let status = if start > 0 { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    (status, range, [("content-length", size - start)], Body::from_stream(ReceiverStream::new(chunks))).into_response()
}
