//! A client that behaves badly, and an engine that some requests break.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::Request;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

/// A [`FragileEngine`] answers 500 to a request with this in it.
pub const CAUSES_500: &str = "this-causes-a-500";
/// A [`FragileEngine`] closes the connection on a request with this in it.
pub const CAUSES_CLOSE: &str = "this-causes-a-close";

/// Sends a chat request of `length` bytes, of which only `body` comes, and reads nothing. `None` if the gateway hangs up.
pub async fn send_and_stall(gateway: SocketAddr, key: &str, body: &[u8], length: usize) -> Option<TcpStream> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stream = socket.connect(gateway).await.unwrap();
    let head = format!(
        "POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\ncontent-length: {length}\r\n\r\n"
    );
    stream.write_all(head.as_bytes()).await.ok()?;
    stream.write_all(body).await.ok()?;
    Some(stream)
}

/// Sends a chat request over HTTP/2, where a client can leave the least unread, and keeps its response open for `time`.
pub async fn leave_unread(gateway: SocketAddr, key: &str, body: String, time: Duration) {
    let stream = TokioIo::new(TcpStream::connect(gateway).await.unwrap());
    let mut client = http2::Builder::new(TokioExecutor::new());
    let (mut sender, connection) = client.initial_stream_window_size(1024).handshake(stream).await.unwrap();
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::post(format!("http://{gateway}/v1/chat/completions")).header("x-api-key", key);
    let _answer = sender.send_request(request.body(body).unwrap()).await;
    tokio::time::sleep(time).await;
}

/// A proxy in front of a healthy engine. It forwards every request except those that are marked to break it.
pub struct FragileEngine {
    pub address: SocketAddr,
    broken: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl FragileEngine {
    pub async fn before(engine: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let broken = Arc::<AtomicUsize>::default();
        let counter = broken.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((caller, _)) = listener.accept().await {
                connections.spawn(forward(caller, engine, counter.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { address, broken, _task: AbortOnDropHandle::new(task) }
    }

    /// How many requests have broken it.
    pub fn broken(&self) -> usize {
        self.broken.load(Relaxed)
    }
}

async fn forward(mut caller: TcpStream, engine: SocketAddr, broken: Arc<AtomicUsize>) -> std::io::Result<()> {
    let mut engine = TcpStream::connect(engine).await?;
    caller.set_nodelay(true)?;
    engine.set_nodelay(true)?;
    let (mut from_caller, mut to_caller) = caller.split();
    let (mut from_engine, mut to_engine) = engine.split();
    let find_poison = async {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = from_caller.read(&mut buffer).await?;
            let text = String::from_utf8_lossy(&buffer[..length]);
            let poison = [CAUSES_500, CAUSES_CLOSE].into_iter().find(|poison| text.contains(poison));
            if length == 0 || poison.is_some() {
                return std::io::Result::Ok(poison);
            }
            to_engine.write_all(&buffer[..length]).await?;
        }
    };
    let poison = tokio::select! {
        poison = find_poison => poison?,
        _ = tokio::io::copy(&mut from_engine, &mut to_caller) => None,
    };
    broken.fetch_add(poison.is_some().into(), Relaxed);
    if poison == Some(CAUSES_500) {
        to_caller
            .write_all(b"HTTP/1.1 500 Internal Server Error\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
            .await?;
    }
    Ok(())
}
