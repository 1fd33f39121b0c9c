//! Connects to Redis: a single server, a primary found through sentinels, or a cluster.

use std::{path::PathBuf, time::Duration};

use llmgw_config::settings::{Redis, RedisMode};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue,
    IntoConnectionInfo, RedisResult, TlsCertificates, TlsMode,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    io::tcp::TcpSettings,
    sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType},
};
use tokio::time::{error::Elapsed, timeout};

use crate::limiter::RedisSetupError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The total time limit for reading the files, querying the sentinels and connecting to the server.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum RedisConnectionError {
    #[error(transparent)]
    Setup(#[from] RedisSetupError),
    #[error(transparent)]
    Redis(#[from] redis::RedisError),
    #[error("Redis did not answer in time")]
    Timeout(#[from] Elapsed),
}

#[derive(Clone)]
pub(crate) enum RedisConnection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl RedisConnection {
    pub(crate) async fn open(settings: &Redis, attempt: usize) -> Result<Self, RedisConnectionError> {
        let connect = async { Ok(Connector::read(settings).await?.connect(attempt).await?) };
        timeout(OPEN_TIMEOUT, connect).await?
    }

    pub(crate) async fn query_with_timeout<T: FromRedisValue>(
        &mut self,
        time_limit: Duration,
        command: &Cmd,
    ) -> Result<T, RedisConnectionError> {
        Ok(timeout(time_limit, self.query(command)).await??)
    }

    pub(crate) async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Server(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }
}

pub(crate) enum Connector {
    Single(Box<Client>),
    /// A client for each sentinel, so that a frozen sentinel does not keep the others from being asked.
    Sentinels(Vec<SentinelClient>),
    Cluster(Box<ClusterClient>),
}

impl Connector {
    /// Reads the password and certificate files. This is done for each connection, so renewing them needs no restart.
    pub(crate) async fn read(settings: &Redis) -> Result<Self, RedisSetupError> {
        let password = read_password("passwordFile", &settings.password_file).await?;
        let identity = read("certFile", &settings.cert_file).await?.zip(read("keyFile", &settings.key_file).await?);
        let certificates = TlsCertificates {
            client_tls: identity.map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key }),
            root_cert: read("caFile", &settings.ca_file).await?,
        };
        let server = |url: &String| -> RedisResult<ConnectionInfo> {
            let server = url.as_str().into_connection_info()?;
            let mut login = server.redis_settings().clone();
            if let Some(name) = &settings.username {
                login = login.set_username(name);
            }
            if let Some(password) = &password {
                login = login.set_password(password);
            }
            Ok(server.set_redis_settings(login).set_tcp_settings(tcp()))
        };
        let servers = settings.urls.iter().map(server).collect::<RedisResult<Vec<_>>>()?;
        let first = servers
            .first()
            .cloned()
            .ok_or_else(|| redis::RedisError::from((ErrorKind::InvalidClientConfig, "no URL")))?;
        let certificates = matches!(first.addr(), ConnectionAddr::TcpTls { .. }).then_some(certificates);
        Ok(match (settings.mode, certificates) {
            (RedisMode::Single, None) => Self::Single(Client::open(first)?.into()),
            (RedisMode::Single, Some(certificates)) => {
                Self::Single(Client::build_with_tls(first, certificates)?.into())
            }
            (RedisMode::Cluster, certificates) => {
                let mut cluster =
                    ClusterClient::builder(servers).tcp_settings(tcp()).connection_timeout(CONNECT_TIMEOUT);
                if let Some(certificates) = certificates {
                    cluster = cluster.certs(certificates);
                }
                Self::Cluster(cluster.build()?.into())
            }
            (RedisMode::Sentinel, certificates) => {
                let password = read_password("sentinelPasswordFile", &settings.sentinel_password_file).await?;
                let client = |server| sentinel(server, &settings.sentinel_service, &password, &certificates);
                Self::Sentinels(servers.iter().map(client).collect::<RedisResult<_>>()?)
            }
        })
    }

    /// Connects to Redis. With sentinels, `attempt` selects which one to ask, in round-robin order.
    pub(crate) async fn connect(self, attempt: usize) -> RedisResult<RedisConnection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_TIMEOUT)).set_response_timeout(None);
        match self {
            Self::Single(client) => {
                client.get_multiplexed_async_connection_with_config(&config).await.map(RedisConnection::Server)
            }
            Self::Sentinels(mut clients) => {
                let index = attempt % clients.len();
                clients[index].get_async_connection_with_config(&config).await.map(RedisConnection::Server)
            }
            Self::Cluster(client) => client.get_async_connection().await.map(RedisConnection::Cluster),
        }
    }
}

/// Builds the client for one sentinel. The user, password and database in `server` apply to the primary, and `password`
/// applies to the sentinel.
fn sentinel(
    server: &ConnectionInfo,
    service: &str,
    password: &Option<String>,
    certificates: &Option<TlsCertificates>,
) -> RedisResult<SentinelClient> {
    let login = server.redis_settings();
    let mut client = SentinelClientBuilder::new([server.addr().clone()], service, SentinelServerType::Master)?
        .set_client_to_redis_db(login.db())
        .set_client_to_redis_tcp_settings(tcp());
    if let Some(username) = login.username() {
        client = client.set_client_to_redis_username(username);
    }
    if let Some(password) = login.password() {
        client = client.set_client_to_redis_password(password);
    }
    if let Some(password) = password {
        client = client.set_client_to_sentinel_password(password);
    }
    if let Some(certificates) = certificates {
        client = client
            .set_client_to_redis_tls_mode(TlsMode::Secure)
            .set_client_to_redis_certificates(certificates.clone())
            .set_client_to_sentinel_tls_mode(TlsMode::Secure)
            .set_client_to_sentinel_certificates(certificates.clone());
    }
    client.build()
}

fn tcp() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

async fn read(setting: &'static str, path: &Option<PathBuf>) -> Result<Option<Vec<u8>>, RedisSetupError> {
    let Some(path) = path else { return Ok(None) };
    tokio::fs::read(path).await.map(Some).map_err(|error| RedisSetupError::File { setting, path: path.clone(), error })
}

async fn read_password(setting: &'static str, path: &Option<PathBuf>) -> Result<Option<String>, RedisSetupError> {
    let tidy = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim_matches(['\u{feff}', '\r', '\n']).to_owned();
    Ok(read(setting, path).await?.map(tidy))
}
