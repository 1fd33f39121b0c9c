//! `ctl doctor`: the controller's findings, and those that only a client can make.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use http::StatusCode;
use llmgw_controller_core::{
    api::{Checkup, List, endpoints},
    checkup::{CheckStatus, Finding, check_certificates},
};
use llmgw_proto::{tls, transport::root_cause};
use reqwest::tls::TlsInfo;

use super::{
    client::{Client, ClientError},
    with_scheme,
};
use crate::{cli::Output, table::show};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(10);
const INDENT: usize = 24;

pub(super) async fn run(client: &Client, gateway: Option<&str>, output: Output) -> Result<()> {
    let checkup = client.call(endpoints::RUN_CHECKUP, &()).await;
    let mut findings = vec![examine_controller(&checkup)];
    if let Ok(checkup) = checkup {
        findings.extend(checkup.items);
    }
    if let Some(url) = gateway {
        findings.extend(examine_gateway(url).await);
    }
    let failures = findings.iter().filter(|finding| finding.verdict == CheckStatus::Failure).count();
    let printed = output.print(&List::from(findings), |findings| findings.items.iter().map(describe).collect());
    ensure!(failures == 0, "failures: {failures}");
    printed
}

fn finding(check: &str, verdict: CheckStatus, message: String, advice: Option<&str>) -> Finding {
    Finding { check: check.into(), verdict, message, advice: advice.map(Into::into), affected: Vec::new() }
}

fn examine_controller(checkup: &Result<Checkup, ClientError>) -> Finding {
    match checkup {
        Ok(checkup) if checkup.version == VERSION => {
            finding("controller", CheckStatus::Ok, format!("it answers, and is {VERSION}"), None)
        }
        Ok(checkup) => {
            let message = format!("it is {}, and this ctl is {VERSION}", show(&checkup.version));
            finding("controller", CheckStatus::Warning, message, Some("Use the ctl of the controller's release."))
        }
        Err(error) => {
            let advice = "Check --server, LLMGW_ADMIN_TOKEN and the controller's log. Gateways serve without it, \
                          but nothing else can be checked.";
            finding("controller", CheckStatus::Failure, error.to_string(), Some(advice))
        }
    }
}

/// Sends no key, so with auth on a refusal is the sign of health.
async fn examine_gateway(url: &str) -> Vec<Finding> {
    let base = with_scheme(url, "http");
    let target = format!("{}/v1/models", base.trim_end_matches('/').trim_end_matches("/v1"));
    let client = reqwest::Client::builder().tls_info(true).timeout(GATEWAY_TIMEOUT);
    // A machine without any certificate authority can still use plain HTTP.
    let client = if target.starts_with("http:") { client.tls_certs_only([]) } else { client };
    let call = async { client.build()?.get(&target).send().await };
    let response = match call.await {
        Ok(response) => response,
        Err(error) => {
            let advice = "Check the URL, the gateway's Service or load balancer, and its certificate.";
            return vec![finding(
                "endpoint",
                CheckStatus::Failure,
                format!("{target}: {}", root_cause(&error)),
                Some(advice),
            )];
        }
    };
    let status = response.status();
    let is_ours = response.headers().contains_key("x-request-id");
    let (verdict, advice) = match status {
        StatusCode::OK | StatusCode::UNAUTHORIZED if is_ours => (CheckStatus::Ok, None),
        StatusCode::SERVICE_UNAVAILABLE if is_ours => (
            CheckStatus::Failure,
            Some("Envoy answers, and its picker is away or has no routes yet. Read the picker's log."),
        ),
        _ => (
            CheckStatus::Failure,
            Some("Something else than the gateway answers. Check the URL, and what stands before it."),
        ),
    };
    let mut findings = vec![finding("endpoint", verdict, format!("{target} answers {status} without a key"), advice)];
    if let Some(certificate) = response.extensions().get::<TlsInfo>().and_then(TlsInfo::peer_certificate) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        findings.extend(check_certificates(&[("the gateway's".into(), tls::expiry(certificate))], now));
    }
    findings
}

fn describe(finding: &Finding) -> String {
    let verdict = match finding.verdict {
        CheckStatus::Ok => "ok",
        CheckStatus::Warning => "WARNING",
        CheckStatus::Failure => "FAILURE",
    };
    let head = format!("{verdict:9}{}", show(&finding.check));
    let mut text = format!("{head:INDENT$}{}\n", show(&finding.message));
    if let Some(advice) = &finding.advice {
        text += &format!("{:INDENT$}{}\n", "", show(advice));
    }
    text
}
