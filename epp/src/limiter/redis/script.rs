//! Builds the calls to the Redis script `limits.lua`, and parses its replies.

use std::sync::LazyLock;

use llmgw_config::settings::Redis;
use llmgw_epp_core::tenancy::{ActualUsage, Ledger, LimitKind, LimitReading, QuotaRequest, Refusal, Verdict};
use llmgw_tenancy::{Amount, Millis, Period, ScopeId, Spend, millis};
use redis::{ErrorKind, RedisResult, Script, ServerErrorKind};
use serde::Serialize;

use crate::redis_connection::RedisConnection;

const SOURCE: &str = include_str!("limits.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
/// The limits in the order in which the script numbers them, from 1.
const LIMIT_KINDS: [LimitKind; 7] = [
    LimitKind::Requests,
    LimitKind::Tokens,
    LimitKind::Concurrency,
    LimitKind::Spent(Period::Day),
    LimitKind::Spent(Period::Month),
    LimitKind::Reserved(Period::Day),
    LimitKind::Reserved(Period::Month),
];

pub(super) struct CallBuilder {
    prefix: String,
    lease_ttl: Millis,
    run_id: i64,
    /// Redis's clock minus ours. Windows, leases and periods use Redis's clock, so pickers' clocks need not agree.
    pub(super) skew: Millis,
}

pub(super) struct Call {
    keys: Vec<String>,
    argument: Vec<u8>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Argument {
    step: &'static str,
    id: String,
    now: Millis,
    began: Millis,
    starts: [Millis; 2],
    ttl: Millis,
    tokens: u64,
    cost: i64,
    extra_cost: i64,
    may_waive: bool,
    /// The amount that the request's lease has reserved, if it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    reserved: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    used: Option<Charge>,
    levels: Vec<LevelLimits>,
}

#[derive(Serialize)]
struct Charge {
    tokens: u64,
    cost: i64,
}

/// Unset fields are omitted, because Lua treats JSON's null as a value.
#[derive(Default, Serialize)]
struct LevelLimits {
    #[serde(skip_serializing_if = "Option::is_none")]
    rpm: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tpm: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    concurrency: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    day: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    month: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    floors: Option<[i64; 2]>,
}

pub(super) struct ScriptReply {
    refusal: Option<Refusal>,
    /// For a reservation, whether its cost was waived because a budget does not cover it. For a settlement, whether
    /// Redis charged it at every level.
    pub(super) is_waived_or_charged: bool,
    reserved: Amount,
    levels: Vec<[i64; 8]>,
}

impl CallBuilder {
    pub(super) fn new(settings: &Redis, run_id: i64) -> Self {
        Self { prefix: settings.key_prefix.clone(), lease_ttl: millis(settings.lease_ttl), run_id, skew: 0 }
    }

    pub(super) fn reserve(&self, id: u64, quota: &QuotaRequest, ledger: &Ledger) -> Call {
        let mut argument = self.argument("reserve", id, quota, quota.at);
        for (level, scope) in argument.levels.iter_mut().zip(&quota.scopes) {
            let limits = &scope.limits;
            let spend = ledger.spend(scope.id);
            let floor = |period: Period| spend.during(period, argument.began).0;
            *level = LevelLimits {
                rpm: limits.rpm,
                tpm: limits.tpm,
                concurrency: limits.concurrency,
                day: scope.budget(Period::Day, quota.at).map(|budget| budget.0),
                month: scope.budget(Period::Month, quota.at).map(|budget| budget.0),
                floors: Some(Period::BOTH.map(floor)),
            };
        }
        self.call(quota, &argument)
    }

    pub(super) fn renew(&self, id: u64, quota: &QuotaRequest, reserved: Amount, now: Millis) -> Call {
        self.call(quota, &Argument { reserved: Some(reserved.0), ..self.argument("renew", id, quota, now) })
    }

    pub(super) fn settle(
        &self,
        id: u64,
        quota: &QuotaRequest,
        reserved: Option<Amount>,
        used: Option<ActualUsage>,
        ended: Millis,
    ) -> Call {
        let used = used.map(|used| Charge { tokens: used.tokens, cost: used.cost.0 });
        let reserved = reserved.map(|amount| amount.0);
        self.call(quota, &Argument { used, reserved, ..self.argument("settle", id, quota, ended) })
    }

    /// A test write to the shard of `org`. It fails on a read-only replica, a full server or a dead cluster shard.
    pub(super) fn probe(&self, org: ScopeId) -> Call {
        let argument = Argument { step: "settle", levels: vec![LevelLimits::default()], ..Argument::default() };
        Call { keys: self.keys(org, 0).into(), argument: serde_json::to_vec(&argument).unwrap_or_default() }
    }

    fn argument(&self, step: &'static str, id: u64, quota: &QuotaRequest, now: Millis) -> Argument {
        Argument {
            step,
            id: format!("{:x}-{id:x}", self.run_id),
            now: now + self.skew,
            began: quota.at + self.skew,
            starts: Period::BOTH.map(|period| period.start(quota.at + self.skew)),
            ttl: self.lease_ttl,
            tokens: quota.tokens,
            cost: quota.cost.0,
            extra_cost: quota.extra_cost.0,
            may_waive: quota.may_waive,
            reserved: None,
            used: None,
            levels: quota
                .scopes
                .iter()
                .map(|scope| LevelLimits { tpm: scope.limits.tpm, ..LevelLimits::default() })
                .collect(),
        }
    }

    fn call(&self, quota: &QuotaRequest, argument: &Argument) -> Call {
        let keys = quota.scopes.iter().flat_map(|scope| self.keys(quota.org, scope.id)).collect();
        Call { keys, argument: serde_json::to_vec(argument).unwrap_or_default() }
    }

    /// The braces are a hash tag that keeps an org on one cluster shard. The number is the version of the key layout.
    fn keys(&self, org: ScopeId, scope: ScopeId) -> [String; 2] {
        ["counts", "leases"].map(|kind| format!("{}:1:{{{org:x}}}:{scope:x}:{kind}", self.prefix))
    }
}

impl Call {
    pub(super) async fn make(&self, connection: &mut RedisConnection) -> RedisResult<ScriptReply> {
        let command = |name, script: &str| {
            let mut command = redis::cmd(name);
            command.arg(script).arg(self.keys.len()).arg(&self.keys).arg(&self.argument);
            command
        };
        let result = match connection.query(&command("EVALSHA", SCRIPT.get_hash())).await {
            // `EVAL` also caches the script and, unlike `SCRIPT LOAD`, does not depend on the other nodes of a cluster.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                connection.query(&command("EVAL", SOURCE)).await
            }
            result => result,
        };
        let ([bound, scope, wait_seconds], is_waived_or_charged, reserved, levels): (
            [i64; 3],
            bool,
            i64,
            Vec<[i64; 8]>,
        ) = result?;
        let bound = usize::try_from(bound - 1).ok().and_then(|index| LIMIT_KINDS.get(index));
        let refusal = bound.map(|bound| Refusal { scope: (scope - 1) as usize, bound: *bound, wait_seconds });
        Ok(ScriptReply { refusal, is_waived_or_charged, reserved: Amount(reserved), levels })
    }
}

impl ScriptReply {
    pub(super) fn verdict(&self) -> Verdict {
        let reading = |&[requests, tokens, open_requests, reset_seconds, ..]: &[i64; 8]| LimitReading {
            requests: requests.max(0) as u64,
            tokens: tokens.max(0) as u64,
            open_requests: open_requests.max(0) as u64,
            reset_seconds,
        };
        Verdict {
            refusal: self.refusal,
            waived: self.is_waived_or_charged,
            reserved: self.reserved,
            readings: self.levels.iter().map(reading).collect(),
        }
    }

    pub(super) fn update_ledger(&self, quota: &QuotaRequest, ledger: &mut Ledger, now: Millis) {
        for (scope, &[.., day_start, day, month_start, month]) in quota.scopes.iter().zip(&self.levels) {
            let spend =
                [(day_start, day), (month_start, month)].map(|(start, amount)| Spend { start, amount: Amount(amount) });
            ledger.learn(scope.id, spend, now);
        }
    }
}
