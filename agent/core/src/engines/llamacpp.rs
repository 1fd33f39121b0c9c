use super::{Plan, Shard, variables};

pub(super) fn plan(shard: &Shard<'_>) -> Plan {
    let layers_on_gpus = if shard.workload.gpu_class.is_some() { "999" } else { "0" };
    let mut line = shard.line();
    line.set("--model", shard.weights())
        .set("--alias", &shard.workload.served_name)
        .set("--host", shard.host())
        .set("--port", shard.launch.port)
        .unless_given(&["--metrics"], &[])
        .unless_given(&["--n-gpu-layers", layers_on_gpus], &["-ngl", "--gpu-layers"])
        .unless_given(&["--no-slots"], &["--slots"])
        .unless_given(&["--no-ui"], &["--ui", "--webui", "--no-webui"]);
    Plan { env: variables([]), steps: vec![shard.serve(&[], line, None)] }
}
