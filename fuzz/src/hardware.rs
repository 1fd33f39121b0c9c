//! What `nvidia-smi` prints.

use llmgw_agent_core::discovery::{assemble, confine, smi};
use llmgw_config::settings::Agent;

use crate::parts;

/// The parts are the GPUs as XML or CSV, the processes, the capabilities, the topology and `CUDA_VISIBLE_DEVICES`.
pub(crate) fn check(input: &[u8]) {
    let mut parts = parts(input).map(String::from_utf8_lossy);
    let [gpus, processes, capabilities, topology, visible] = [(); 5].map(|()| parts.next().unwrap_or_default());
    let Ok(mut survey) = smi::from_xml(&gpus).or_else(|_| smi::from_csv(&gpus, &processes)) else { return };
    smi::add_capabilities(&mut survey, &capabilities);
    smi::add_topology(&mut survey, &topology);
    let (count, mut hardware) = (survey.cards.len(), assemble(survey, Vec::new(), &Agent::default()));
    confine(&mut hardware, &visible);
    assert!(hardware.gpus.iter().map(|gpu| gpu.index as usize).eq(0..count));
    for gpu in &hardware.gpus {
        assert_eq!(gpu.schedulable, gpu.reason.is_none());
        assert!(gpu.class.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'), "{}", gpu.class);
        let first = gpu.nvlink_domain.map(|first| &hardware.gpus[first as usize]);
        assert!(first.is_none_or(|first| first.nvlink_domain == gpu.nvlink_domain));
    }
}
