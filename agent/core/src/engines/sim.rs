use super::{Plan, Shard, variables};

pub(super) fn plan(shard: &Shard<'_>) -> Plan {
    let mut line = shard.line();
    line.set("--model", &shard.workload.served_name)
        .set("--listen", shard.socket(&shard.host(), shard.launch.port))
        .unless_given(&["--keep-alive", &format!("{}s", shard.keep_alive_seconds())], &[]);
    if shard.gets_priorities() {
        line.unless_given(&["--priority-scheduling"], &[]);
    }
    if let Some([live, _]) = shard.kv_event_ports() {
        line.unless_given(&["--kv-events", &shard.socket(&shard.host(), live)], &[]);
    }
    if shard.workload.adapters.is_some() {
        line.unless_given(&["--enable-lora"], &[]);
    }
    if let Some((role, fabric)) = shard.workload.role.zip(shard.launch.replica.fabric.as_ref()) {
        line.set("--role", role.name()).set("--fabric", fabric);
    }
    if shard.workload.nodes > 1 {
        line.set("--nnodes", shard.workload.nodes)
            .set("--node-rank", shard.launch.rank)
            .set("--rendezvous", shard.rendezvous());
    }
    let wait_for = (!shard.is_leader()).then(|| shard.meeting_point());
    Plan { env: variables([]), steps: vec![shard.serve(&[], line, wait_for)] }
}
