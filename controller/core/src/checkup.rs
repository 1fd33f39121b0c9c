//! The checks behind `llmgw ctl doctor`, which turn [`CheckupInputs`] into [`Finding`]s.

use std::{collections::BTreeMap, fmt::Display};

use llmgw_fleet::{Time, scrape::NO_METRICS};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Health,
    views::{ModelStatus, ModelView, NodeState, NodeView, PoolView},
};

const OLDEST_ENVOY: (u32, u32) = (1, 40);
const DAY_SECONDS: i64 = 86_400;
const RENEW_WITHIN_DAYS: i64 = 30;
/// This is more usage data than a picker normally collects between two deliveries to the controller.
const USAGE_BACKLOG_BYTES: u64 = 4 << 20;
const MAX_NAMED: usize = 5;

/// The state of the installation, as the controller has gathered it for the checks.
#[derive(Debug, Default)]
pub struct CheckupInputs {
    pub version: String,
    /// The controller has just started, and agents or pickers may not have connected yet.
    pub is_catching_up: bool,
    pub has_auth: bool,
    pub is_store_up: bool,
    pub is_store_lost: bool,
    /// The gateways that hold API keys and are disconnected, but have not reported a shutdown.
    pub gateways_away: Vec<String>,
    pub is_state_saved: bool,
    pub has_bad_files: bool,
    /// Each certificate's owner and expiry, in seconds since the Unix epoch. An unreadable one has `None`.
    pub certificates: Vec<(String, Option<i64>)>,
    pub pickers: Vec<PickerStatus>,
    pub nodes: Vec<NodeView>,
    pub pools: Vec<PoolView>,
    pub models: Vec<ModelView>,
    /// The number of endpoints that requests are routed to.
    pub endpoints: usize,
    /// Each problem's kind, and a text that names its subject and its reason.
    pub task_failures: Vec<(TaskFailureKind, String)>,
}

/// The kinds of problem that the controller can have with teams and identity providers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskFailureKind {
    TeamRefused,
    TeamMissing,
    KeyDelivery,
    Webhook,
    Issuer,
    Provider,
    /// Some accounts have no refresh token, so their groups cannot be checked again.
    UncheckedGroups,
    Account,
}

/// What one connected picker has reported about itself.
#[derive(Debug, Clone, Default)]
pub struct PickerStatus {
    pub name: String,
    pub version: String,
    /// The versions of the connected Envoys, or `None` if the picker runs behind another gateway.
    pub envoy_versions: Option<Vec<String>>,
    pub has_auth: bool,
    pub reaches_redis: Option<bool>,
    pub usage_waiting_bytes: u64,
    pub usage_dropped: u64,
    pub usage_damaged_bytes: u64,
    pub is_journal_failing: bool,
    /// The errors from scraping engine metrics, by endpoint.
    pub metrics_errors: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CheckStatus {
    Ok,
    Warning,
    Failure,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub check: String,
    pub verdict: CheckStatus,
    pub message: String,
    pub advice: Option<String>,
    /// The Models and the nodes that the message names.
    #[serde(skip)]
    pub affected: Vec<AffectedResource>,
}

/// A Model or a node that a finding is about, to which the console can link.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AffectedResource {
    Model(String),
    Node(String),
}

/// One of the things that a finding is about.
struct FindingSubject {
    text: String,
    resource: Option<AffectedResource>,
}

impl<T: Into<String>> From<T> for FindingSubject {
    fn from(text: T) -> Self {
        Self { text: text.into(), resource: None }
    }
}

impl FindingSubject {
    fn node(node: &NodeView, why: impl Display) -> Self {
        Self { text: format!("{} ({why})", node.name), resource: Some(AffectedResource::Node(node.name.clone())) }
    }

    fn model(model: &ModelView) -> Self {
        let text = format!("{} ({})", model.name, model.message.as_deref().unwrap_or("no replica is ready yet"));
        Self { text, resource: Some(AffectedResource::Model(model.name.clone())) }
    }
}

/// One check's findings.
struct Check {
    name: &'static str,
    findings: Vec<Finding>,
}

impl Check {
    fn new(name: &'static str) -> Self {
        Self { name, findings: Vec::new() }
    }

    /// Adds a finding that lists the first few `subjects`, unless there are none.
    fn flag(
        mut self,
        verdict: CheckStatus,
        what: &str,
        subjects: impl IntoIterator<Item = impl Into<FindingSubject>>,
        advice: &'static str,
    ) -> Self {
        let mut subjects = subjects.into_iter();
        let named: Vec<FindingSubject> = subjects.by_ref().take(MAX_NAMED).map(Into::into).collect();
        if named.is_empty() {
            return self;
        }
        let texts = Vec::from_iter(named.iter().map(|mention| &*mention.text)).join("; ");
        let message = match subjects.count() {
            0 => format!("{what}: {texts}"),
            more => format!("{what}: {texts}; and {more} more"),
        };
        let mut affected = Vec::from_iter(named.into_iter().filter_map(|mention| mention.resource));
        affected.dedup();
        self.findings.push(Finding {
            check: self.name.into(),
            verdict,
            message,
            advice: Some(advice.into()),
            affected,
        });
        self
    }

    /// Returns the findings, or one `Ok` finding with `message` if nothing was flagged.
    fn or_ok(mut self, message: impl Into<String>) -> Vec<Finding> {
        if self.findings.is_empty() {
            self.findings.push(Finding {
                check: self.name.into(),
                verdict: CheckStatus::Ok,
                message: message.into(),
                advice: None,
                affected: Vec::new(),
            });
        }
        self.findings
    }
}

impl CheckupInputs {
    /// Runs every check. Each one yields at least one finding.
    pub fn run_checks(&self, now: Time) -> Vec<Finding> {
        let checks = [
            self.versions(),
            self.gateways(),
            self.envoy(),
            self.redis(),
            self.store(),
            check_certificates(&self.certificates, now),
            self.agents(),
            self.serving(),
            self.metrics(),
            self.teams(),
            self.identity(),
        ];
        checks.concat()
    }

    fn pickers_that(&self, predicate: impl Fn(&PickerStatus) -> bool) -> impl Iterator<Item = &str> {
        self.pickers.iter().filter(move |picker| predicate(picker)).map(|picker| &*picker.name)
    }

    fn versions(&self) -> Vec<Finding> {
        let pickers = self.pickers.iter().map(|picker| ("picker", &picker.name, &picker.version));
        let agents = self.nodes.iter().filter_map(|node| Some(("agent", &node.name, node.version.as_ref()?)));
        let others = pickers.chain(agents).filter(|(_, _, version)| **version != self.version);
        Check::new("versions")
            .flag(
                CheckStatus::Warning,
                &format!("the controller is {}, unlike", self.version),
                others.map(|(role, name, version)| format!("{role} {name} ({version})")),
                "Finish the upgrade. Only neighbouring releases are made to work together.",
            )
            .or_ok(format!("every role is {}", self.version))
    }

    fn gateways(&self) -> Vec<Finding> {
        Check::new("gateways")
            .flag(
                CheckStatus::Warning,
                "the controller has just started",
                self.is_catching_up.then_some("it has not heard from every agent and gateway yet"),
                "Wait a moment. Gateways and engines serve meanwhile.",
            )
            .flag(
                CheckStatus::Failure,
                "no picker is connected",
                (self.pickers.is_empty() && !self.is_catching_up)
                    .then_some("gateways that still run get no new routes or keys"),
                "Start a gateway, or read its picker's log for why it cannot reach the controller.",
            )
            .flag(
                CheckStatus::Failure,
                "`auth.enabled` differs from the controller's in",
                self.pickers_that(|picker| picker.has_auth != self.has_auth),
                "Give every role the same settings. A picker without auth serves anyone.",
            )
            .or_ok(format!("pickers connected: {}", self.pickers.len()))
    }

    fn envoy(&self) -> Vec<Finding> {
        let mut versions =
            Vec::from_iter(self.pickers.iter().flat_map(|picker| picker.envoy_versions.iter().flatten()));
        versions.sort();
        versions.dedup();
        let is_old = |version: &&&String| {
            let mut numbers = version.split('.').map_while(|number| number.parse::<u32>().ok());
            numbers.next().zip(numbers.next()).is_some_and(|version| version < OLDEST_ENVOY)
        };
        Check::new("envoy")
            .flag(
                CheckStatus::Failure,
                "no Envoy is connected to",
                self.pickers_that(|picker| picker.envoy_versions.as_ref().is_some_and(Vec::is_empty)),
                "Read that Envoy's log, and check that its --picker is this picker's --listen. It reconnects within 5s.",
            )
            .flag(CheckStatus::Failure, "too old", versions.iter().filter(is_old).copied(), "Install Envoy 1.40 or later.")
            .or_ok(match &versions[..] {
                [] => "no picker serves an Envoy of ours".into(),
                all => format!("connected: {}", Vec::from_iter(all.iter().map(|text| text.as_str())).join(", ")),
            })
    }

    fn redis(&self) -> Vec<Finding> {
        let is_in_use = self.pickers.iter().any(|picker| picker.reaches_redis.is_some());
        let lacks_redis = |picker: &PickerStatus| {
            picker.has_auth && picker.reaches_redis.is_none() && picker.envoy_versions.is_some()
        };
        Check::new("redis")
            .flag(
                CheckStatus::Failure,
                "Redis cannot be used by",
                self.pickers_that(|picker| picker.reaches_redis == Some(false)),
                "That picker's log has Redis's error. Check `redis.urls`, the password, and that Redis has memory left.",
            )
            .flag(
                CheckStatus::Warning,
                "there are several pickers, and no Redis is set in",
                self.pickers_that(|picker| self.pickers.len() > 1 && lacks_redis(picker)),
                "Set `redis.urls`. Until then each picker allows only its share of a limit.",
            )
            .or_ok(if is_in_use { "every picker reaches it" } else { "not in use" })
    }

    fn store(&self) -> Vec<Finding> {
        Check::new("store")
            .flag(
                CheckStatus::Failure,
                "it has been deleted or emptied",
                self.is_store_lost.then_some("gateways keep their keys and their usage"),
                "Run `llmgw ctl restore BACKUP`, or `llmgw ctl init-store` to start afresh without the keys.",
            )
            .flag(
                CheckStatus::Failure,
                "it cannot be used",
                (!self.is_store_up && !self.is_store_lost)
                    .then_some("keys cannot change, and usage waits in the pickers"),
                "The controller's log has the database's error. Check its volume, or PostgreSQL and its URL.",
            )
            .flag(
                CheckStatus::Failure,
                "the fleet's state cannot be saved",
                (!self.is_state_saved).then_some("cordons and rollouts would not survive a restart"),
                "The controller's log says why. Check its --state-dir, or its access to the Kubernetes API.",
            )
            .flag(
                CheckStatus::Warning,
                "usage is piling up in",
                self.pickers_that(|picker| picker.usage_waiting_bytes > USAGE_BACKLOG_BYTES),
                "Keep these pickers running until the store has caught up, or their usage is lost with their disk.",
            )
            .flag(
                CheckStatus::Warning,
                "usage has been dropped by",
                self.pickers_that(|picker| picker.usage_dropped > 0),
                "Their request logs still have it. Raise `usage.maxJournalBytes` to outlast a longer outage.",
            )
            .flag(
                CheckStatus::Failure,
                "the usage journal cannot be written by",
                self.pickers_that(|picker| picker.is_journal_failing),
                "Their usage waits in memory. Make room in their --state-dir before they stop.",
            )
            .flag(
                CheckStatus::Warning,
                "damaged usage has been skipped by",
                self.pickers_that(|picker| picker.usage_damaged_bytes > 0),
                "Their request logs still have it, and `usage.journal.damaged` has the bytes. Check their disks.",
            )
            .flag(
                CheckStatus::Warning,
                "revocations do not reach",
                self.gateways_away.iter(),
                "Bring these gateways back. If one is gone for good, run `llmgw ctl gateways forget NAME`.",
            )
            .or_ok("it can be read and written")
    }

    fn agents(&self) -> Vec<Finding> {
        let nodes = || self.nodes.iter();
        let mismatches = nodes().flat_map(|node| {
            node.fabric_mismatches.iter().map(|(fabric, why)| FindingSubject {
                text: format!("{} on {fabric} ({why})", node.name),
                ..FindingSubject::node(node, "")
            })
        });
        let faulty_gpus = nodes().flat_map(|node| {
            node.gpus.iter().filter_map(|gpu| {
                Some(FindingSubject {
                    text: format!("{} GPU {} ({})", node.name, gpu.gpu.index, gpu.fault()?),
                    ..FindingSubject::node(node, "")
                })
            })
        });
        Check::new("agents")
            .flag(
                CheckStatus::Failure,
                "not connected",
                nodes()
                    .filter(|node| !matches!(node.state, NodeState::Ready | NodeState::Unknown))
                    .map(|node| FindingSubject::node(node, node.state.name())),
                "Read the agent's log. For a node that will not come back, run `llmgw ctl delete-node NODE`.",
            )
            .flag(
                CheckStatus::Failure,
                "GPUs cannot be read",
                nodes().filter_map(|node| Some(FindingSubject::node(node, node.probe_error.as_ref()?))),
                "Run `llmgw agent discover` there, and check the driver.",
            )
            .flag(
                CheckStatus::Failure,
                "not on the fabric that it claims",
                mismatches,
                "Check the cabling and the Pool's `fabric`. The node gets no multi-node replica until then.",
            )
            .flag(
                CheckStatus::Warning,
                "out of use",
                faulty_gpus,
                "`llmgw ctl get node NODE` says more. After a repair, `llmgw ctl uncordon NODE` ends a quarantine.",
            )
            .flag(
                CheckStatus::Warning,
                "a Pool has no usable hardware",
                self.pools.iter().filter_map(|pool| Some(format!("{} ({})", pool.name, pool.problem.as_ref()?))),
                "Set what the message names. A Pool that a node autoscaler has emptied needs nothing.",
            )
            .flag(
                CheckStatus::Warning,
                "not heard from yet",
                nodes()
                    .filter(|node| node.state == NodeState::Unknown)
                    .map(|node| FindingSubject::node(node, node.state.name())),
                "Wait a moment. Their engines serve meanwhile.",
            )
            .or_ok(match nodes().filter(|node| node.has_inferred_gpus).count() {
                0 => format!("agents connected: {}", self.nodes.len()),
                some => format!(
                    "agents connected: {}; without NVML, so that GPU health and topology are unknown: {some}",
                    self.nodes.len()
                ),
            })
    }

    fn serving(&self) -> Vec<Finding> {
        let lacks_room = |model: &&ModelView| model.status == ModelStatus::Unschedulable;
        let models_with = |health| {
            let found = self.models.iter().filter(move |model| model.health == health && !lacks_room(model));
            found.map(FindingSubject::model)
        };
        let remedy = "If replicas fail, read `llmgw ctl logs MODEL --previous`, mend the cause, and run `llmgw ctl retry \
                      MODEL`. If an engine is out of rotation, check that the gateway can reach it.";
        Check::new("models")
            .flag(
                CheckStatus::Failure,
                "the resource files have a mistake",
                self.has_bad_files.then_some("the last good ones serve, and a restart would fail"),
                "`llmgw check -f FILE` names the line.",
            )
            .flag(CheckStatus::Failure, "failing", models_with(Health::Failing), remedy)
            .flag(
                CheckStatus::Failure,
                "without room",
                self.models.iter().filter(lacks_room).map(FindingSubject::model),
                "`llmgw ctl explain-placement MODEL` says why each pool is rejected.",
            )
            .flag(CheckStatus::Failure, "degraded", models_with(Health::Degraded), remedy)
            .flag(
                CheckStatus::Warning,
                "health unknown",
                models_with(Health::Unknown),
                "This ends when the gateways and the agents report to the controller.",
            )
            .flag(
                CheckStatus::Warning,
                "not serving yet",
                models_with(Health::Starting),
                "`llmgw ctl get replicas` shows their progress.",
            )
            .or_ok(format!("models without a fault: {}", self.models.len()))
    }

    fn problems_of(&self, kind: TaskFailureKind) -> impl Iterator<Item = &String> {
        self.task_failures.iter().filter(move |(own, _)| *own == kind).map(|(_, text)| text)
    }

    fn teams(&self) -> Vec<Finding> {
        Check::new("teams")
            .flag(
                CheckStatus::Failure,
                "a Team is not applied",
                self.problems_of(TaskFailureKind::TeamRefused),
                "Mend what the message names. Until then, only what it takes away is in force.",
            )
            .flag(
                CheckStatus::Warning,
                "suspended, since its Team resource is missing",
                self.problems_of(TaskFailureKind::TeamMissing),
                "Apply the resource again, or end the team with `llmgw ctl teams delete --recursive ORG/TEAM`.",
            )
            .flag(
                CheckStatus::Failure,
                "a key is not delivered",
                self.problems_of(TaskFailureKind::KeyDelivery),
                "Mend what the message names. The controller keeps trying.",
            )
            .flag(
                CheckStatus::Warning,
                "the webhook takes no budget warnings",
                self.problems_of(TaskFailureKind::Webhook),
                "Check the URL in `budgets.webhookUrlFile`. Each warning is tried until its day or month is over.",
            )
            .or_ok("nothing waits to be applied or delivered")
    }

    fn identity(&self) -> Vec<Finding> {
        Check::new("identity")
            .flag(
                CheckStatus::Warning,
                "an issuer's keys cannot be fetched",
                self.problems_of(TaskFailureKind::Issuer),
                "Check `auth.issuers`, and that the controller reaches it. The keys that were fetched before stay in use.",
            )
            .flag(
                CheckStatus::Failure,
                "the OpenID provider cannot be used",
                self.problems_of(TaskFailureKind::Provider),
                "Check `console.oidc`. People keep their access for `maxUnconfirmed`, and the admin token still works.",
            )
            .flag(
                CheckStatus::Warning,
                "some people's groups cannot be checked",
                self.problems_of(TaskFailureKind::UncheckedGroups),
                "Have them sign in, and allow the client refresh tokens. Until then, their access ends after `maxUnconfirmed`.",
            )
            .flag(
                CheckStatus::Warning,
                "an account cannot follow its groups",
                self.problems_of(TaskFailureKind::Account),
                "Delete what the message names. Until then, the account has no access.",
            )
            .or_ok("no issuer or provider is failing")
    }

    fn metrics(&self) -> Vec<Finding> {
        let errors = BTreeMap::from_iter(self.pickers.iter().flat_map(|picker| &picker.metrics_errors));
        let (unpublished, errors): (Vec<_>, Vec<_>) = errors.into_iter().partition(|(_, why)| *why == NO_METRICS);
        Check::new("metrics")
            .flag(
                CheckStatus::Warning,
                "publishing no metrics",
                unpublished.into_iter().map(|(endpoint, _)| endpoint),
                "They are routed by the gateway's own counts. Set `maxConcurrency` on each, or turn its metrics on.",
            )
            .flag(
                CheckStatus::Failure,
                "routed without the engine's own load",
                errors.into_iter().map(|(endpoint, why)| format!("{endpoint} ({why})")),
                "Check the endpoint's `engine`, and turn its metrics on. If a release has renamed one, set `engines.KIND.metrics`.",
            )
            .or_ok(format!("no picker misses a metric; endpoints: {}", self.endpoints))
    }
}

/// Checks for unreadable, expired and expiring certificates, which are given as in [`CheckupInputs::certificates`].
pub fn check_certificates(certificates: &[(String, Option<i64>)], now: Time) -> Vec<Finding> {
    let days_left = |end: i64| end.saturating_sub(now.as_secs() as i64).div_euclid(DAY_SECONDS);
    let known = || certificates.iter().filter_map(|(whose, end)| Some((whose, days_left((*end)?))));
    let renew = "Issue a new one: `llmgw ctl cert`, or on Kubernetes its Secret. An agent's or a picker's \
                 is listed here until that connects again.";
    let ending = known().filter(|(_, left)| (0..RENEW_WITHIN_DAYS).contains(left));
    Check::new("certificates")
        .flag(
            CheckStatus::Failure,
            "unreadable",
            certificates.iter().filter(|(_, end)| end.is_none()).map(|(whose, _)| whose),
            "Put the file back. Connections that are open go on, and new ones fail.",
        )
        .flag(CheckStatus::Failure, "expired", known().filter(|(_, left)| *left < 0).map(|(whose, _)| whose), renew)
        .flag(
            CheckStatus::Warning,
            "ending soon",
            ending.map(|(whose, left)| format!("{whose} (days left: {left})")),
            renew,
        )
        .or_ok(match known().min_by_key(|(_, left)| *left) {
            Some((whose, left)) => format!("the first to end is {whose}, in {left} days"),
            None => "none is in use".into(),
        })
}

#[cfg(test)]
mod tests;
