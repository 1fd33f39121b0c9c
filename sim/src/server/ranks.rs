//! One engine on several nodes, failing as vLLM's does: neither side exits when the other dies.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::{Faults, driver::Driver};

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, clap::Args)]
pub(super) struct Ranks {
    /// Number of ranks that must join before the engine serves
    #[arg(long, default_value_t = 1, requires = "rendezvous", value_parser = clap::value_parser!(u16).range(1..))]
    nnodes: u16,
    /// Rank of this process. Only rank 0 serves HTTP
    #[arg(long, default_value_t = 0, requires = "rendezvous")]
    node_rank: u16,
    /// Address at which rank 0 waits for the other ranks
    #[arg(long, value_name = "ADDRESS")]
    rendezvous: Option<SocketAddr>,
}

impl Ranks {
    /// On rank 0, returns a connection to each worker. On a worker, it never returns unless it fails.
    pub(super) async fn join(&self) -> io::Result<Vec<TcpStream>> {
        let Some(address) = self.rendezvous else { return Ok(Vec::new()) };
        if self.node_rank > 0 {
            let mut leader = TcpStream::connect(address).await?;
            leader.write_u16(self.node_rank).await?;
            tracing::info!(rank = self.node_rank, "joined");
            return std::future::pending().await;
        }
        let listener = TcpListener::bind(address).await?;
        let mut workers = BTreeMap::new();
        while workers.len() + 1 < self.nnodes.into() {
            let (mut stream, _) = listener.accept().await?;
            // Others connect only to see whether the port is open.
            if let Ok(Ok(rank)) = timeout(GREETING_TIMEOUT, stream.read_u16()).await {
                workers.insert(rank, stream);
            }
        }
        Ok(workers.into_values().collect())
    }
}

pub(super) async fn hang_when_lost(mut worker: TcpStream, driver: Arc<Driver>) {
    let _ = worker.read_u8().await;
    driver.set_faults(Faults { hang: true, ..Faults::default() });
}
