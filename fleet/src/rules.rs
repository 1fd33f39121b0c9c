//! What each engine can and cannot run.

use llmgw_config::{EngineKind, is_variable_name};

use crate::{Capability, LaunchMode, Role, Workload, args};

const NATIVE_FP8: Capability = Capability(8, 9);
const NATIVE_BF16: Capability = Capability(8, 0);
/// Environment variables that placement sets, and that a profile therefore must not.
const RESERVED_VARIABLES: [&str; 6] = [
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "NCCL_IB_HCA",
    "VLLM_HOST_IP",
    "RAY_ADDRESS",
];
/// Environment variables that are equivalent to refused flags. An engine does not inherit them either.
pub const BARRED_VARIABLES: [&str; 6] = [
    "VLLM_API_KEY",
    "LLAMA_API_KEY",
    "LLAMA_ARG_TOOLS",
    "LLAMA_ARG_API_PREFIX",
    "LLAMA_ARG_SSL_KEY_FILE",
    "LLAMA_ARG_ENDPOINT_PROPS",
];

pub const API_SERVER_FLAGS: [&str; 2] = ["--api-server-count", "-asc"];

const SPEAKS_PLAIN_HTTP: &str = "would lock llmgw out: it speaks plain HTTP to an engine's usual routes";
const HIDES_FLAGS: &str = "names a file that llmgw cannot read; put its flags in `args`";
const OPENS_THE_NODE: &str = "would let callers reach the node's files or change the server";
/// Each entry is an engine (`None` for all engines), the flags that are refused for it, and the reason.
const REFUSED_FLAGS: &[(Option<EngineKind>, &[&str], &str)] = &[
    (None, &["--host", "--port", "--uds", "--listen"], "is chosen by the agent"),
    (None, &["--model", "--model-path"], "is set from `source`"),
    (Some(EngineKind::Llamacpp), &["-m"], "is set from `source`"),
    (None, &["--served-model-name"], "is set from `servedName`"),
    (Some(EngineKind::Llamacpp), &["--alias", "-a"], "is set from `servedName`"),
    (None, &["--tensor-parallel-size", "-tp", "--tp", "--tp-size"], "is set from `tp`"),
    (None, &["--pipeline-parallel-size", "-pp", "--pp-size"], "is set from `pp`"),
    (None, &["--nnodes", "--node-rank", "--master-addr", "--master-port", "--headless"], "is set from `nodes`"),
    (None, &["--dist-init-addr", "--nccl-init-addr"], "is set from `nodes`"),
    (Some(EngineKind::Sim), &["--rendezvous"], "is set from `nodes`"),
    (Some(EngineKind::Vllm), &["-n", "-r"], "is set from `nodes`"),
    (None, &["--distributed-executor-backend"], "is set from `launchMode`"),
    (Some(EngineKind::Sglang), &["--disaggregation-mode", "--disaggregation-bootstrap-port"], "is set from `role`"),
    (Some(EngineKind::Vllm), &["--device-ids"], "is chosen by placement"),
    (None, &["--grpc", "--grpc-mode", "--api-prefix", "--ssl-keyfile", "--ssl-key-file"], SPEAKS_PLAIN_HTTP),
    (None, &["--api-key", "--api-key-file"], "would lock llmgw out: it sends no key to engines"),
    (Some(EngineKind::Vllm), &["--disable-log-stats"], "would turn off the metrics that routing needs"),
    (Some(EngineKind::Vllm), &["--config"], HIDES_FLAGS),
    (Some(EngineKind::Sglang), &["--config"], HIDES_FLAGS),
    (Some(EngineKind::Llamacpp), &["--tools", "--props", "--slot-save-path", "--media-path"], OPENS_THE_NODE),
];

/// A validation error: the path of a field, and a message that says what is wrong with it.
pub type FieldError = (String, String);

/// Validates a workload, and returns the errors that do not depend on the hardware.
pub fn field_errors(workload: &Workload) -> Vec<FieldError> {
    let mut field_errors: Vec<FieldError> = Vec::new();
    if let Some((field, why)) = topology_error(workload) {
        field_errors.push((field.into(), why));
    }
    for (index, arg) in workload.args.iter().enumerate() {
        if let Some(why) = arg_error(workload, arg) {
            field_errors.push((format!("args[{index}]"), why));
        }
    }
    let api_servers = workload.arguments().number_of(&API_SERVER_FLAGS);
    if workload.engine == EngineKind::Vllm && workload.adapters.is_some() && api_servers > Some(1) {
        field_errors.push(("args".into(), "`--api-server-count` must be 1 for vLLM to load adapters".into()));
    }
    for (name, value) in &workload.env {
        let why = if !is_variable_name(name) || value.contains('\0') {
            "is not a variable that a process can have"
        } else if is_reserved_variable(name) {
            "is set by llmgw"
        } else if BARRED_VARIABLES.contains(&name.as_str()) {
            "would lock llmgw out, or let callers reach the node's files"
        } else {
            continue;
        };
        field_errors.push((format!("env.{name}"), why.into()));
    }
    field_errors.extend(workload.container.field_errors());
    field_errors
}

pub(crate) fn is_reserved_variable(name: &str) -> bool {
    RESERVED_VARIABLES.contains(&name) || name.starts_with("LLMGW_")
}

fn topology_error(workload: &Workload) -> Option<(&'static str, String)> {
    let Workload { engine, pp, nodes, gpus_per_node, .. } = *workload;
    let has_gpus = workload.gpu_class.is_some();
    let ranks = workload.workers();
    let gpus = nodes * gpus_per_node;
    // Attention DP shares the tensor-parallel GPUs, and plain DP multiplies them.
    let fills_gpus = ranks == gpus || ranks.saturating_mul(workload.data_parallel()) == gpus;
    let (field, why) = match engine {
        _ if nodes > 1 && !engine.traits().runs_on_several_nodes => ("nodes", "must be 1: the engine runs on one node"),
        EngineKind::Llamacpp if !has_gpus && ranks > 1 => ("tp", "must be 1 for llama.cpp without GPUs"),
        _ if workload.role.is_some() && engine.traits().disaggregation.is_none() => ("role", "needs vLLM or SGLang"),
        EngineKind::Vllm if workload.role == Some(Role::Decode) && pp > 1 => ("pp", "must be 1 for vLLM's decode"),
        // Each rank takes a port of its own, and SGLang must be told the rank with each request.
        _ if workload.role.is_some() && workload.has_several_caches() => ("role", "cannot be data-parallel"),
        EngineKind::Sglang if !has_gpus => ("gpuClass", "is required: SGLang needs GPUs"),
        // SGLang treats the text after a colon as an adapter's name.
        EngineKind::Sglang if workload.served_name.contains(':') => {
            ("engine", "cannot be SGLang while `servedName` holds a colon; put that name in `aliases`")
        }
        EngineKind::Sglang if nodes > 1 && fills_gpus && ranks < gpus => {
            ("nodes", "must be 1 for SGLang's `--dp-size`; raise `replicas` instead")
        }
        _ if workload.launch_mode == LaunchMode::Ray && (!engine.traits().runs_under_ray || !has_gpus) => {
            ("launchMode", "can be `ray` only for vLLM on GPUs")
        }
        _ if !has_gpus && gpus_per_node > 0 => ("gpusPerNode", "needs a `gpuClass`"),
        _ if !ranks.saturating_mul(workload.data_parallel()).is_multiple_of(nodes) => {
            return Some(("nodes", format!("must divide tp x pp, which is {ranks}")));
        }
        _ if has_gpus && !fills_gpus => {
            return Some(("gpusPerNode", format!("times `nodes` is {gpus}, but tp x pp is {ranks}")));
        }
        _ => return None,
    };
    Some((field, why.into()))
}

fn arg_error(workload: &Workload, arg: &str) -> Option<String> {
    if arg.contains('\0') {
        return Some("must not hold a NUL character".into());
    }
    let given = args::flag_of(arg)?;
    if given.contains(char::is_whitespace) {
        return Some("must be one argument; make the flag and its value two items".into());
    }
    let engine = workload.engine;
    let is_one_of = |flags: &[&str]| flags.iter().any(|flag| args::means(engine, arg, flag));
    if workload.max_concurrency.is_some() && is_one_of(engine.traits().slot_flags) {
        return Some(format!("`{given}` is set from `maxConcurrency`; keep one of them"));
    }
    let (.., why) =
        REFUSED_FLAGS.iter().find(|(only, flags, _)| only.is_none_or(|only| only == engine) && is_one_of(flags))?;
    Some(format!("`{given}` {why}"))
}

/// Whether a workload runs on a card. `Ok` may carry a warning. A card whose capability is unknown passes.
pub fn fit(workload: &Workload, capability: Option<Capability>) -> Result<Option<String>, String> {
    let Some(capability) = capability else { return Ok(None) };
    let engine = workload.engine;
    let Some((major, minor)) = engine.traits().min_fp8_capability else { return Ok(None) };
    let least_for_fp8 = Capability(major, minor);
    let lacks = |what: &str, least: Capability| {
        Err(format!("{what} on {engine} needs compute capability {least}, and the GPU has {capability}"))
    };
    let is_fp8 = workload.arguments().value_of(&["--quantization", "-q"]).is_some_and(|name| name.contains("fp8"));
    if is_fp8 && capability < least_for_fp8 {
        return lacks("FP8", least_for_fp8);
    }
    if workload.arguments().value_of(&["--dtype"]) == Some("bfloat16") && capability < NATIVE_BF16 {
        return lacks("bfloat16", NATIVE_BF16);
    }
    let warning = || format!("FP8 is emulated below compute capability {NATIVE_FP8}, and the GPU has {capability}");
    Ok((is_fp8 && capability < NATIVE_FP8).then(warning))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_that_would_crash_sglang_at_startup_are_rejected() {
        let field_at_fault = |served_name: &str, arg: &str| {
            let workload = Workload {
                engine: EngineKind::Sglang,
                gpu_class: Some("h100-80g".into()),
                role: Some(Role::Decode),
                served_name: served_name.into(),
                args: vec![arg.into()],
                tp: 2,
                pp: 1,
                nodes: 1,
                gpus_per_node: 2,
                ..Workload::default()
            };
            topology_error(&workload).map(|(field, _)| field)
        };
        assert_eq!(field_at_fault("qwen", "--attn-dp-size=1"), None);
        assert_eq!(field_at_fault("qwen:32b", "--attn-dp-size=1"), Some("engine"));
        assert_eq!(field_at_fault("qwen", "--attn-dp-size=2"), Some("role"));
    }

    #[test]
    fn sglang_spans_nodes_with_data_parallel_attention_but_not_with_whole_copies() {
        let field_at_fault = |tp, nodes| {
            let workload = Workload {
                engine: EngineKind::Sglang,
                gpu_class: Some("h100-80g".into()),
                args: vec!["--dp-size=2".into()],
                tp,
                pp: 1,
                nodes,
                gpus_per_node: 8 / nodes,
                ..Workload::default()
            };
            topology_error(&workload).map(|(field, _)| field)
        };
        assert_eq!([field_at_fault(4, 1), field_at_fault(8, 2), field_at_fault(4, 2)], [None, None, Some("nodes")]);
    }

    fn with_args(engine: EngineKind, line: &str) -> Workload {
        let args = line.split(' ').map(String::from).collect();
        Workload { engine, args, tp: 2, pp: 1, nodes: 1, ..Workload::default() }
    }

    #[test]
    fn refused_flags_are_detected_in_every_spelling() {
        for line in
            ["--tensor-par=4", "--tensor_parallel_size=4", "-t=4", "-n2", "--api-k=x", "--conf=a.yaml", "--headl"]
        {
            let field_errors = field_errors(&with_args(EngineKind::Vllm, line));
            assert_eq!(Vec::from_iter(field_errors.iter().map(|(field, _)| field)), ["args[0]"], "{line}");
        }
        assert_eq!(field_errors(&with_args(EngineKind::Vllm, "--config-format=hf --model-impl=vllm -dcp=2 -O3")), []);
    }

    #[test]
    fn every_flag_that_takes_more_gpus_is_counted() {
        for (engine, line, gpus) in [
            (EngineKind::Sglang, "--dp 4", 8),
            (EngineKind::Sglang, "--dp 2 --enable-dp-attention", 2),
            (EngineKind::Vllm, "-dp=2", 4),
            (EngineKind::Vllm, "--prefill-context 2 -dp 2", 8),
            (EngineKind::Vllm, "--data-parallel-size-local 2", 2),
        ] {
            let workload = with_args(engine, line);
            assert_eq!(workload.gpus_needed(), gpus, "{line}");
        }
    }

    #[test]
    fn adapters_need_a_single_api_server() {
        let with_adapters = |line| Workload { adapters: Some(Vec::new()), ..with_args(EngineKind::Vllm, line) };
        assert_eq!(
            [field_errors(&with_adapters("-asc 1")).len(), field_errors(&with_adapters("-asc 2")).len()],
            [0, 1]
        );
    }

    #[test]
    fn fp8_is_refused_only_where_the_engine_cannot_emulate_it() {
        let fp8 = |engine| Workload { engine, args: vec!["--quantization=fp8".into()], ..Workload::default() };
        let on = |engine, major, minor| fit(&fp8(engine), Some(Capability(major, minor))).map(|note| note.is_some());
        assert_eq!(on(EngineKind::Vllm, 9, 0), Ok(false));
        assert_eq!(on(EngineKind::Vllm, 8, 0), Ok(true));
        assert_eq!(on(EngineKind::Vllm, 7, 5), Ok(true));
        assert!(on(EngineKind::Vllm, 7, 0).is_err() && on(EngineKind::Sglang, 7, 5).is_err());
        assert_eq!(fit(&fp8(EngineKind::Vllm), None), Ok(None));
    }
}
