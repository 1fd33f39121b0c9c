//! Serves the picker's gRPC services on dedicated worker threads.

use std::{io, sync::Arc};

use envoy_types::pb::envoy::service::{
    accesslog::v3::access_log_service_server::AccessLogServiceServer,
    ext_proc::v3::external_processor_server::SERVICE_NAME,
    load_stats::v3::load_reporting_service_server::LoadReportingServiceServer,
};
use llmgw_proto::{
    duplex,
    envoy::PROCESS,
    exit_on_panic,
    tls::Acceptor,
    transport::{Connection, Listener},
    v1::drain_server::DrainServer,
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::service::Routes;
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{
    Extension, access_log::AccessLogReceiver, drain::DrainService, hub::Hub, insight::LoadStatsService, pipeline,
};

/// The gRPC health service names under which gateways and kubelets ask for readiness.
const READINESS_NAMES: [&str; 4] = ["", "readiness", "inference-extension", SERVICE_NAME];

pub(crate) struct Server {
    stop: CancellationToken,
    cut: CancellationToken,
    connections: TaskTracker,
}

impl Server {
    /// Starts the server. Each connection stays on one single-threaded runtime, so that a chunk passes through without
    /// waking another thread.
    pub(crate) fn start(
        hub: &Arc<Hub>,
        listener: Listener,
        extension: Option<Extension>,
        tasks: &mut JoinSet<()>,
    ) -> io::Result<Self> {
        let server =
            Self { stop: CancellationToken::new(), cut: CancellationToken::new(), connections: TaskTracker::new() };
        let (reporter, health) = tonic_health::server::health_reporter();
        let (tls, health_listener) = match extension {
            Some(extension) => (extension.tls, Some(extension.health)),
            None => (None, None),
        };
        if let Some(listener) = health_listener {
            let services = Routes::new(health.clone());
            tasks.spawn(async move {
                loop {
                    tokio::spawn(listener.accept().await.serve(services.clone(), std::future::pending()));
                }
            });
        }
        // Envoy may hand over a body that it has buffered in one message.
        let largest_message = hub.settings.limits.max_request_bytes.0 + (16 << 20);
        let served = hub.clone();
        let services = duplex::routes(PROCESS, largest_message, move |metadata, messages| {
            pipeline::process(&served, metadata, Box::pin(messages))
        })
        .add_service(AccessLogServiceServer::new(AccessLogReceiver { hub: hub.clone(), stop: server.stop.clone() }))
        .add_service(LoadReportingServiceServer::new(LoadStatsService { hub: hub.clone(), stop: server.stop.clone() }))
        .add_service(DrainServer::new(DrainService(hub.clone())))
        .add_service(health)
        .prepare();
        let workers = (0..hub.settings.runtime.workers()).map(|_| server.spawn_worker(services.clone(), tls.clone()));
        let workers = workers.collect::<io::Result<Vec<_>>>()?;
        let mut ready = hub.ready.subscribe();
        tasks.spawn(async move {
            reporter.set_service_status("liveness", ServingStatus::Serving).await;
            report_readiness(&reporter, &mut ready).await;
            let accept = async {
                for worker in workers.iter().cycle() {
                    let _ = worker.send(listener.accept().await).await;
                }
            };
            let report = async {
                while ready.changed().await.is_ok() {
                    report_readiness(&reporter, &mut ready).await;
                }
            };
            tokio::join!(accept, report);
        });
        Ok(server)
    }

    fn spawn_worker(&self, services: Routes, tls: Option<Acceptor>) -> io::Result<mpsc::Sender<Connection>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (sender, mut accepted) = mpsc::channel::<Connection>(16);
        let stop = self.stop.clone();
        let cut = self.cut.clone();
        let connections = self.connections.clone();
        std::thread::Builder::new().name("picker".into()).spawn(move || {
            let _exit_on_panic = exit_on_panic::Guard;
            runtime.block_on(async {
                while let Some(connection) = accepted.recv().await {
                    let services = services.clone();
                    let tls = tls.clone();
                    let stop = stop.clone();
                    let serve = async move {
                        connection.serve_authenticated(tls.as_ref(), |_| services, stop.cancelled()).await
                    };
                    connections.spawn(cut.clone().run_until_cancelled_owned(serve));
                }
            });
        })?;
        Ok(sender)
    }

    /// Tells clients to make no new calls. Open calls continue.
    pub(crate) fn stop_accepting(&self) {
        self.stop.cancel();
    }

    pub(crate) fn cut(&self) {
        self.cut.cancel();
    }

    pub(crate) async fn stop(&self) {
        self.stop_accepting();
        self.connections.close();
        self.connections.wait().await;
    }
}

async fn report_readiness(reporter: &HealthReporter, ready: &mut watch::Receiver<bool>) {
    let status = if *ready.borrow_and_update() { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in READINESS_NAMES {
        reporter.set_service_status(name, status).await;
    }
}
