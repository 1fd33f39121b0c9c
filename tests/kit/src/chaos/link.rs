//! A stretch of network on loopback that can be cut.

use std::{io, net::SocketAddr, path::PathBuf};

use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional},
    net::{TcpListener, TcpStream, UnixStream},
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone)]
pub(super) enum Far {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

#[derive(Clone, Copy, Default)]
struct State {
    /// Both of its ends may be cut off at once.
    cuts: u32,
    resets: u32,
}

pub(super) struct Link {
    pub(super) address: SocketAddr,
    state: watch::Sender<State>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    pub(super) async fn to(far: Far) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::Sender::default());
        let (address, news) = (listener.local_addr().unwrap(), state.subscribe());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(while_whole(carry(near, far.clone()), news.clone()));
            }
        });
        Self { address, state, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) fn cut(&self) {
        self.state.send_modify(|state| state.cuts += 1);
    }

    pub(super) fn mend(&self, resets: bool) {
        self.state
            .send_modify(|state| *state = State { cuts: state.cuts - 1, resets: state.resets + u32::from(resets) });
    }
}

/// Neither end hears anything during a cut, not even that the other has closed.
async fn while_whole(work: impl Future, mut news: watch::Receiver<State>) {
    let (mut work, resets) = (std::pin::pin!(work), news.borrow().resets);
    while news.wait_for(|state| state.cuts == 0).await.is_ok_and(|state| state.resets == resets) {
        tokio::select! {
            _ = &mut work => return,
            _ = news.changed() => {}
        }
    }
}

async fn carry(near: TcpStream, far: Far) -> io::Result<()> {
    async fn join(mut near: TcpStream, mut far: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        near.set_nodelay(true)?;
        copy_bidirectional(&mut near, &mut far).await.map(drop)
    }
    match far {
        Far::Unix(path) => join(near, UnixStream::connect(path).await?).await,
        Far::Tcp(address) => {
            let far = TcpStream::connect(address).await?;
            far.set_nodelay(true)?;
            join(near, far).await
        }
    }
}
