//! Turns the controller's routes, which may name hosts, into a table of addresses.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use llmgw_config::{EndpointUrl, Settings, is_public_address};
use llmgw_epp_core::{
    adapter::Adapter,
    dispatch::{Access, LatencyLimits, ModelRoute, Provider, Proxy, ReplicaSpec, Role, RouteTable},
    kv::EventSource,
};
use llmgw_proto::v1::{self, Endpoint, RouteSnapshot};
use llmgw_tenancy::Amount;
use tracing::{info, warn};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const HTTP_PORT: u16 = 80;
const CONCURRENT_LOOKUPS: usize = 64;

/// Resolves and caches the host names in the routes.
#[derive(Default)]
pub(crate) struct Resolver {
    hosts: HashMap<String, Host>,
    /// The endpoints that the last table left out, with the reasons.
    pub(crate) refused: BTreeSet<(String, &'static str)>,
}

#[derive(Default)]
struct Host {
    /// Kept through a failed lookup: an outage of DNS is not an outage of the engines.
    addresses: Vec<IpAddr>,
    is_failing: bool,
}

impl Resolver {
    /// Looks up the snapshot's host names: all of them, or only those that are new.
    pub(crate) async fn resolve(&mut self, snapshot: &RouteSnapshot, only_new: bool) {
        let endpoints = snapshot.models.iter().flat_map(|model| &model.endpoints);
        let mut names: BTreeSet<String> = endpoints.map(|endpoint| endpoint.host.clone()).collect();
        self.hosts.retain(|name, _| names.contains(name));
        names.retain(|name| name.parse::<IpAddr>().is_err() && !(only_new && self.hosts.contains_key(name)));
        let mut lookups =
            stream::iter(names).map(|name| async { (look_up(&name).await, name) }).buffer_unordered(CONCURRENT_LOOKUPS);
        while let Some((found, name)) = lookups.next().await {
            let host = self.hosts.entry(name.clone()).or_default();
            match (std::mem::replace(&mut host.is_failing, found.is_err()), &found) {
                (false, Err(error)) => warn!(host = name, %error, "host name does not resolve"),
                (true, Ok(_)) => info!(host = name, "host name resolves again"),
                _ => {}
            }
            if let Ok(addresses) = found {
                host.addresses = addresses;
            }
        }
    }

    pub(crate) fn table(&mut self, snapshot: &RouteSnapshot, settings: &Settings) -> RouteTable {
        let mut refused = BTreeSet::new();
        let models = snapshot.models.iter().map(|model| {
            let replicas = self.replicas_of(model, settings, &mut refused);
            let providers = model.providers.iter().map(|route| {
                let provider = Provider::new(&route.provider, &route.model, settings.providers.get(&route.provider));
                ReplicaSpec::external(&route.name, provider, route.max_concurrency.max(1), route.priority)
            });
            let active = snapshot.active_bands.iter().filter(|active| active.model == model.served_name);
            let [ttft, tpot] = [model.ttft_limit_us, model.tpot_limit_us].map(|limit| limit.map(Duration::from_micros));
            ModelRoute {
                active_bands: active.filter_map(|active| settings.admission.band_named(&active.band)).collect(),
                served_name: model.served_name.clone(),
                aliases: model.aliases.clone(),
                weighted_aliases: model
                    .weighted_aliases
                    .iter()
                    .map(|alias| (alias.name.clone(), alias.weight))
                    .collect(),
                parameters: serde_json::from_str(&model.parameters).unwrap_or_default(),
                audio_minute_price: model.audio_minute_price.map(Amount),
                fallbacks: model.fallbacks.clone(),
                routing_profile: Some(model.routing_profile.clone()).filter(|name| !name.is_empty()),
                price: model.price.map(Into::into).unwrap_or_default(),
                tokens_per_media_part: model.tokens_per_media_part,
                is_relayed: model.is_relayed,
                prefill: model.prefill.as_ref().map(|prefill| (prefill.model.clone(), prefill.min_tokens)),
                only_prefills: model.only_prefills,
                adapters: model.adapters.iter().map(|adapter| Adapter::new(&adapter.name, &adapter.source)).collect(),
                hold: (model.hold_ms > 0).then(|| Duration::from_millis(model.hold_ms)),
                slo: ttft.or(tpot).map(|_| LatencyLimits { ttft, tpot }),
                replicas: replicas.into_iter().chain(providers).collect(),
                is_external: model.is_external,
            }
        });
        let table = RouteTable { models: models.collect(), pickers: snapshot.live_pickers };
        for (replica, reason) in refused.difference(&self.refused) {
            warn!(replica, reason, "an endpoint is left out");
        }
        self.refused = refused;
        table
    }

    /// Returns the replicas of `model`. Each address of a host name becomes a replica, because a headless Service lists
    /// its pods that way.
    fn replicas_of(
        &self,
        model: &v1::ModelRoute,
        settings: &Settings,
        refused: &mut BTreeSet<(String, &'static str)>,
    ) -> Vec<ReplicaSpec> {
        let mut replicas = Vec::new();
        let mut seen = BTreeSet::new();
        for endpoint in &model.endpoints {
            let Some(url) = url_of(endpoint) else { continue };
            let ips = url.ip().map_or_else(|| self.addresses_of(&url.host), |ip| vec![ip]);
            if ips.is_empty() {
                refused.insert((endpoint.name.clone(), "its host name does not resolve"));
            }
            for &ip in &ips {
                if let Some(reason) = rejection_reason(endpoint, &url, ip, settings) {
                    refused.insert((endpoint.name.clone(), reason));
                    continue;
                }
                let socket = SocketAddr::new(ip, url.port);
                // A second name for the same address on port 80 is taken to be another engine behind a proxy that
                // routes by the `Host` header.
                let shares_proxy = url.port == HTTP_PORT && seen.contains(&(socket, &endpoint.model));
                let mut replica = replica_at(socket, endpoint, access_to(endpoint, &url, socket, shares_proxy), model);
                if ips.len() > 1 {
                    replica.name = format!("{}@{ip}", endpoint.name).into();
                }
                // Two names for one engine must not double its capacity.
                if seen.insert((replica.address, &endpoint.model)) {
                    replicas.push(replica);
                }
            }
        }
        replicas
    }

    fn addresses_of(&self, name: &str) -> Vec<IpAddr> {
        self.hosts.get(name).map(|host| host.addresses.clone()).unwrap_or_default()
    }
}

fn url_of(endpoint: &Endpoint) -> Option<EndpointUrl> {
    let plain = EndpointUrl::plain(endpoint.host.clone(), endpoint.port.try_into().ok()?);
    Some(EndpointUrl { has_tls: endpoint.has_tls, prefix: endpoint.path_prefix.clone(), ..plain })
}

/// Returns why the endpoint must not be called at `ip`, if there is a reason. The controller checks endpoints too, but
/// it resolves no host names, and the routes may be older than this picker's settings.
fn rejection_reason(endpoint: &Endpoint, url: &EndpointUrl, ip: IpAddr, settings: &Settings) -> Option<&'static str> {
    if endpoint.credential.is_empty() {
        let is_public = url.has_tls && is_public_address(ip);
        return is_public.then_some("HTTPS to a public address needs a `credential` that lists the endpoint's URL");
    }
    let is_listed = settings.credentials.get(&endpoint.credential).is_some_and(|credential| credential.may_go_to(url));
    (!is_listed).then_some("this picker's setting `credentials` does not list its URL")
}

fn access_to(endpoint: &Endpoint, url: &EndpointUrl, socket: SocketAddr, shares_proxy: bool) -> Access {
    let credential = Some(endpoint.credential.clone()).filter(|name| !name.is_empty());
    let is_proxied = url.has_tls || !url.prefix.is_empty() || credential.is_some() || shares_proxy;
    Access {
        host: url.ip().is_none().then(|| url.authority().into()),
        model: (!endpoint.model.is_empty()).then(|| endpoint.model.as_str().into()),
        proxy: is_proxied.then(|| Arc::new(Proxy { url: url.clone(), socket, credential })),
    }
}

fn replica_at(socket: SocketAddr, endpoint: &Endpoint, access: Access, model: &v1::ModelRoute) -> ReplicaSpec {
    // An unknown engine name gets the default, because a newer controller may know more engines.
    let engine = endpoint.engine.parse().unwrap_or_default();
    ReplicaSpec {
        name: endpoint.name.as_str().into(),
        address: access.proxy.as_ref().map_or(socket, |proxy| proxy.engine_address()),
        engine,
        provider: None,
        listed_as: endpoint.is_managed.then(|| model.served_name.as_str().into()),
        rank: None,
        role: Role::named(&endpoint.role),
        fabric: endpoint.fabric.as_str().into(),
        bootstrap_port: endpoint.bootstrap_port as u16,
        takes_adapters: endpoint.takes_adapters && !model.adapters.is_empty(),
        has_kv_events: model.has_precise_index && EventSource::route(engine).is_some() && access.proxy.is_none(),
        pool: endpoint.pool.as_str().into(),
        max_concurrency: Some(endpoint.max_concurrency).filter(|slots| *slots > 0),
        target_waiting: endpoint.target_waiting,
        priority: endpoint.priority,
        weight: endpoint.weight,
        access,
    }
}

/// Resolves a host name. IPv6 addresses are used only if there is no IPv4 address, because both would usually lead to
/// the same engine.
async fn look_up(name: &str) -> io::Result<Vec<IpAddr>> {
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((name, 0))).await??;
    let ips: BTreeSet<IpAddr> = found.map(|address| address.ip()).collect();
    let has_v4 = ips.iter().any(IpAddr::is_ipv4);
    Ok(ips.into_iter().filter(|ip| ip.is_ipv4() == has_v4).collect())
}

#[cfg(test)]
mod tests {
    use llmgw_epp_core::SCORER_NAMES;

    use super::*;

    /// Each endpoint is a host, a port and a credential. All hosts have the one address `ip`.
    fn routed(ip: &str, endpoints: &[(&str, u32, &str)]) -> Vec<String> {
        let settings = b"credentials: {lab: {urls: ['https://a.example']}}";
        let mut resolver = Resolver::default();
        let mut model = v1::ModelRoute::default();
        for &(host, port, credential) in endpoints {
            resolver.hosts.insert(host.into(), Host { addresses: vec![ip.parse().unwrap()], is_failing: false });
            let plain = Endpoint { name: host.into(), host: host.into(), port, ..Endpoint::default() };
            model.endpoints.push(Endpoint { has_tls: port == 443, credential: credential.into(), ..plain });
        }
        let snapshot = RouteSnapshot { models: vec![model], ..RouteSnapshot::default() };
        let table = resolver.table(&snapshot, &Settings::parse("test", settings, SCORER_NAMES).unwrap());
        table.models[0].replicas.iter().map(ReplicaSpec::host).collect()
    }

    #[test]
    fn https_reaches_a_public_address_only_where_the_operator_has_listed_it() {
        let endpoints = [("a.example", 443, "lab"), ("b.example", 443, "lab"), ("c.example", 443, "")];
        assert_eq!(routed("203.0.113.9", &endpoints), ["a.example"]);
        assert_eq!(routed("10.0.0.9", &endpoints), ["a.example", "c.example"]);
    }

    #[test]
    fn two_names_for_one_address_are_two_engines_only_behind_a_proxy() {
        assert_eq!(routed("10.0.0.9", &[("a", 8000, ""), ("b", 8000, "")]), ["a:8000"]);
        assert_eq!(routed("10.0.0.9", &[("a", 80, ""), ("b", 80, "")]), ["a", "b"]);
    }
}
