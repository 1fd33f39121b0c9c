//! A real Envoy as an Ingress in front of an engine. It terminates TLS, routes by host and path, and requires a key.

use std::{fs, net::SocketAddr, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Client, Process, tools, until};

pub struct TlsProxy {
    /// The URL of the engine's API behind the proxy.
    pub url: String,
    files: TempDir,
    _process: Process,
}

impl TlsProxy {
    pub const KEY: &str = "key-of-the-engine";

    pub async fn before(engine: SocketAddr) -> Self {
        let files = tempfile::tempdir().unwrap();
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        fs::write(files.path().join("ca.pem"), made.cert.pem()).unwrap();
        fs::write(files.path().join("key"), format!("{}\n", Self::KEY)).unwrap();
        let certificate = json!({
            "certificate_chain": {"inline_string": made.cert.pem()},
            "private_key": {"inline_string": made.signing_key.serialize_pem()},
        });
        let admin_file = files.path().join("admin");
        let mut command = Command::new(tools::envoy());
        command.args(["--disable-hot-restart", "--concurrency", "1", "--log-level", "error", "--admin-address-path"]);
        let process =
            Process::spawn(command.arg(&admin_file).args(["--config-yaml", &config(engine, certificate).to_string()]));
        let admin = || fs::read_to_string(&admin_file).ok()?.parse::<SocketAddr>().ok();
        let listeners = async || Client::new(admin()?).get("/listeners").await.ok().map(|response| response.text());
        until("the proxy listens", async || listeners().await.is_some_and(|text| text.contains("127.0.0.1"))).await;
        let listeners = listeners().await.unwrap();
        let port = listeners.trim().rsplit(':').next().unwrap();
        Self { url: format!("https://localhost:{port}/llm/v1"), files, _process: process }
    }

    /// Its entry in the setting `credentials`.
    pub fn credential(&self) -> Value {
        json!({"urls": [self.url], "caFile": self.files.path().join("ca.pem"), "keyFile": self.files.path().join("key")})
    }

    /// Changes the key that the gateway sends, and not the one that the proxy wants.
    pub fn write_key(&self, key: &str) {
        fs::write(self.files.path().join("key"), key).unwrap();
    }
}

fn config(engine: SocketAddr, certificate: Value) -> Value {
    let kind = |name: &str| format!("type.googleapis.com/envoy.extensions.{name}");
    let address =
        |address: SocketAddr| json!({"socket_address": {"address": address.ip(), "port_value": address.port()}});
    let any_port = address(([127, 0, 0, 1], 0).into());
    let has_key = json!({"name": "authorization", "string_match": {"exact": format!("Bearer {}", TlsProxy::KEY)}});
    let routes = json!([
        {"match": {"prefix": "/llm/", "headers": [has_key]}, "route": {"cluster": "engine", "prefix_rewrite": "/", "timeout": "0s"}},
        {"match": {"prefix": "/llm/"}, "direct_response": {"status": 401, "body": {"inline_string": "Your key is wrong"}}},
    ]);
    let manager = json!({
        "@type": kind("filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "proxy",
        "route_config": {"virtual_hosts": [{"name": "engine", "domains": ["localhost:*"], "routes": routes}]},
        "http_filters": [{"name": "router", "typed_config": {"@type": kind("filters.http.router.v3.Router")}}],
    });
    let tls = json!({
        "@type": kind("transport_sockets.tls.v3.DownstreamTlsContext"),
        "common_tls_context": {"tls_certificates": [certificate]},
    });
    json!({
        "admin": {"address": any_port},
        "static_resources": {
            "listeners": [{"name": "proxy", "address": any_port, "filter_chains": [{
                "filters": [{"name": "http", "typed_config": manager}],
                "transport_socket": {"name": "tls", "typed_config": tls},
            }]}],
            "clusters": [{"name": "engine", "max_requests_per_connection": 1, "load_assignment": {
                "cluster_name": "engine",
                "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address(engine)}}]}],
            }}],
        },
    })
}
