//! What each engine can and cannot run.

use llmgw_config::{EngineKind, is_variable_name};

use crate::{Capability, LaunchMode, Role, Workload, args};

const NATIVE_FP8: Capability = Capability(8, 9);
const NATIVE_BF16: Capability = Capability(8, 0);
/// Placement decides these.
const RESERVED_VARIABLES: [&str; 6] = [
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "NCCL_IB_HCA",
    "VLLM_HOST_IP",
    "RAY_ADDRESS",
];
/// They stand for flags that are refused, so an engine does not inherit them either.
pub const BARRED_VARIABLES: [&str; 3] = ["VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_TOOLS"];

/// A profile's field, and what is wrong with it.
pub type Mistake = (String, String);

/// What is wrong with a workload on any hardware.
pub fn mistakes(workload: &Workload) -> Vec<Mistake> {
    let mut mistakes: Vec<Mistake> =
        shape_mistake(workload).map(|(field, why)| (field.into(), why)).into_iter().collect();
    for (index, arg) in workload.args.iter().enumerate() {
        mistakes.extend(arg_mistake(workload, arg).map(|why| (format!("args[{index}]"), why)));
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
        mistakes.push((format!("env.{name}"), why.into()));
    }
    mistakes.extend(workload.container.mistakes());
    mistakes
}

pub(crate) fn is_reserved_variable(name: &str) -> bool {
    RESERVED_VARIABLES.contains(&name) || name.starts_with("LLMGW_")
}

fn shape_mistake(workload: &Workload) -> Option<(&'static str, String)> {
    let Workload { engine, tp, pp, nodes, gpus_per_node, .. } = *workload;
    let has_gpus = workload.gpu_class.is_some();
    let (ranks, gpus) = (tp * pp, nodes * gpus_per_node);
    // Attention DP shares the tensor-parallel GPUs, and plain DP multiplies them.
    let fills_gpus = ranks == gpus || ranks.saturating_mul(workload.data_parallel()) == gpus;
    let (field, why) = match engine {
        EngineKind::Llamacpp if nodes > 1 => ("nodes", "must be 1: llama.cpp runs on one node"),
        EngineKind::Llamacpp if !has_gpus && ranks > 1 => ("tp", "must be 1 for llama.cpp without GPUs"),
        EngineKind::Llamacpp if workload.role.is_some() => ("role", "needs vLLM or SGLang"),
        EngineKind::Vllm if workload.role == Some(Role::Decode) && pp > 1 => ("pp", "must be 1 for vLLM's decode"),
        // Each rank takes a port of its own, and SGLang must be told the rank with each request.
        _ if workload.role.is_some() && workload.has_several_caches() => ("role", "cannot be data-parallel"),
        EngineKind::Sglang if !has_gpus => ("gpuClass", "is required: SGLang needs GPUs"),
        // It takes what follows for an adapter's name.
        EngineKind::Sglang if workload.served_name.contains(':') => {
            ("engine", "cannot be SGLang while `servedName` holds a colon; put that name in `aliases`")
        }
        EngineKind::Sglang if nodes > 1 && fills_gpus && ranks < gpus => {
            ("nodes", "must be 1 for SGLang's `--dp-size`; raise `replicas` instead")
        }
        _ if workload.launch_mode == LaunchMode::Ray && (engine != EngineKind::Vllm || !has_gpus) => {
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

fn arg_mistake(workload: &Workload, arg: &str) -> Option<String> {
    if arg.contains('\0') {
        return Some("must not hold a NUL character".into());
    }
    let flag = args::flag_of(arg)?;
    if flag.contains(char::is_whitespace) {
        return Some("must be one argument; make the flag and its value two items".into());
    }
    if workload.max_concurrency.is_some() && args::slot_flags(workload.engine).contains(&flag.as_str()) {
        return Some(format!("`{flag}` is set from `maxConcurrency`; keep one of them"));
    }
    let why = match (workload.engine, flag.as_str()) {
        (_, "--host" | "--port" | "--uds" | "--listen") => "is chosen by the agent",
        (_, "--model" | "--model-path") | (EngineKind::Llamacpp, "-m") => "is set from `source`",
        (_, "--served-model-name") | (EngineKind::Llamacpp, "--alias" | "-a") => "is set from `servedName`",
        (_, "--tensor-parallel-size" | "-tp" | "--tp" | "--tp-size") => "is set from `tp`",
        (_, "--pipeline-parallel-size" | "-pp" | "--pp-size") => "is set from `pp`",
        (_, "--nnodes" | "--node-rank" | "--master-addr" | "--master-port" | "--dist-init-addr" | "--headless")
        | (EngineKind::Sim, "--rendezvous") => "is set from `nodes`",
        (_, "--distributed-executor-backend") => "is set from `launchMode`",
        (EngineKind::Vllm, "-n" | "-r") => "is set from `nodes`",
        (EngineKind::Sglang, "--disaggregation-mode" | "--disaggregation-bootstrap-port") => "is set from `role`",
        (EngineKind::Vllm, "--device-ids") => "is chosen by placement",
        (_, "--grpc" | "--grpc-mode" | "--api-prefix" | "--ssl-keyfile" | "--ssl-key-file") => {
            "would lock llmgw out: it speaks plain HTTP to an engine's usual routes"
        }
        (_, "--api-key" | "--api-key-file") => "would lock llmgw out: it sends no key to engines",
        (EngineKind::Vllm, "--disable-log-stats") => "would turn off the metrics that routing needs",
        (EngineKind::Llamacpp, "--tools" | "--props" | "--slot-save-path" | "--media-path") => {
            "would let callers reach the node's files or change the server"
        }
        _ => return None,
    };
    Some(format!("`{flag}` {why}"))
}

/// Whether a workload runs on a card. `Ok` may carry a warning. A card whose capability is unknown passes.
pub fn fit(workload: &Workload, capability: Option<Capability>) -> Result<Option<String>, String> {
    let (engine, Some(capability)) = (workload.engine, capability) else { return Ok(None) };
    let least_for_fp8 = match engine {
        EngineKind::Vllm => Capability(7, 5),
        EngineKind::Sglang => Capability(8, 0),
        EngineKind::Llamacpp | EngineKind::Sim => return Ok(None),
    };
    let lacks = |what: &str, least: Capability| {
        Err(format!("{what} on {engine} needs compute capability {least}, and the GPU has {capability}"))
    };
    let is_fp8 = args::value_of(&workload.args, &["--quantization", "-q"]).is_some_and(|name| name.contains("fp8"));
    if is_fp8 && capability < least_for_fp8 {
        return lacks("FP8", least_for_fp8);
    }
    if args::value_of(&workload.args, &["--dtype"]) == Some("bfloat16") && capability < NATIVE_BF16 {
        return lacks("bfloat16", NATIVE_BF16);
    }
    let warning = || format!("FP8 is emulated below compute capability {NATIVE_FP8}, and the GPU has {capability}");
    Ok((is_fp8 && capability < NATIVE_FP8).then(warning))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sglang_is_refused_what_would_crash_it_at_its_start() {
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
            shape_mistake(&workload).map(|(field, _)| field)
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
            shape_mistake(&workload).map(|(field, _)| field)
        };
        assert_eq!([field_at_fault(4, 1), field_at_fault(8, 2), field_at_fault(4, 2)], [None, None, Some("nodes")]);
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
