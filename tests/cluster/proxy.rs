//! A proxy for the API server, in which watches can be delayed and cut.

use std::{net::SocketAddr, path::PathBuf, process::Command, time::Duration};

use llmgw_testkit::Process;
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixStream},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::kubectl::until;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Watches {
    Delayed(Duration),
    /// Open ones end, and new ones get no answer. Afterwards they are told that their version is too old.
    Cut,
}

pub(crate) struct Proxy {
    pub(crate) watches: watch::Sender<Watches>,
    files: TempDir,
    _kubectl: Process,
    _accepting: JoinSet<()>,
}

impl Proxy {
    pub(crate) async fn start() -> Self {
        let files = tempfile::tempdir().unwrap();
        let socket = files.path().join("api");
        let kubectl = Process::spawn(Command::new("kubectl").arg("proxy").arg("--unix-socket").arg(&socket));
        until("kubectl listens", async || socket.exists()).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let watches = watch::Sender::new(Watches::Delayed(Duration::ZERO));
        std::fs::write(files.path().join("config"), kubeconfig(listener.local_addr().unwrap())).unwrap();
        let mut accepting = JoinSet::new();
        let state = watches.subscribe();
        accepting.spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(relay(caller, UnixStream::connect(&socket).await.unwrap(), state.clone()));
            }
        });
        Self { watches, files, _kubectl: kubectl, _accepting: accepting }
    }

    pub(crate) fn kubeconfig(&self) -> PathBuf {
        self.files.path().join("config")
    }
}

fn kubeconfig(server: SocketAddr) -> String {
    let clusters = json!([{"name": "c", "cluster": {"server": format!("http://{server}")}}]);
    json!({"current-context": "c", "clusters": clusters, "contexts": [{"name": "c", "context": {"cluster": "c"}}]})
        .to_string()
}

/// A connection carries ordinary calls until it carries a watch.
async fn relay(mut caller: TcpStream, mut server: UnixStream, mut state: watch::Receiver<Watches>) -> io::Result<()> {
    let mut request_buffer = vec![0; 1 << 16];
    let mut response_buffer = vec![0; 1 << 16];
    loop {
        tokio::select! {
            count = server.read(&mut response_buffer) => caller.write_all(filled(&response_buffer, count?)?).await?,
            count = caller.read(&mut request_buffer) => {
                let request = filled(&request_buffer, count?)?;
                server.write_all(request).await?;
                if request.starts_with(b"GET ") && String::from_utf8_lossy(request).contains("watch=true") {
                    break;
                }
            }
        }
    }
    let Watches::Delayed(_) = *state.borrow() else { return expire(caller, state).await };
    let (sender, mut held) = mpsc::channel(4096);
    let delays = state.clone();
    let read = async move {
        while let Ok(count @ 1..) = server.read(&mut response_buffer).await {
            let Watches::Delayed(delay) = *delays.borrow() else { break };
            let _ = sender.send((Instant::now() + delay, response_buffer[..count].to_vec())).await;
        }
    };
    let write = async {
        while let Some((due, bytes)) = held.recv().await {
            sleep_until(due).await;
            caller.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::select! {
        ((), written) = async { tokio::join!(read, write) } => written,
        _ = state.wait_for(|state| *state == Watches::Cut) => Ok(()),
    }
}

async fn expire(mut caller: TcpStream, mut state: watch::Receiver<Watches>) -> io::Result<()> {
    let _ = state.wait_for(|state| *state != Watches::Cut).await;
    let status = json!({"kind": "Status", "status": "Failure", "reason": "Expired", "message": "too old", "code": 410});
    let event = format!("{}\n", json!({"type": "ERROR", "object": status}));
    caller
        .write_all(
            format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{event}", event.len())
                .as_bytes(),
        )
        .await
}

/// The bytes that a read has filled, or an error at the end of the stream.
fn filled(buffer: &[u8], count: usize) -> io::Result<&[u8]> {
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(&buffer[..count]) }
}
