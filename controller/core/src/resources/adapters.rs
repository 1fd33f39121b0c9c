//! A Model's LoRA `adapters`.

use std::collections::HashSet;

use llmgw_config::engine_traits::AdapterLoading;
use llmgw_config::{EngineKind, is_model_name};
use llmgw_fleet::{Adapter, rules::FieldError};

use super::Model;

pub(super) const MAX_ADAPTERS: usize = 256;

/// The adapters that an engine of this kind must be started with. `None` if it serves no adapters.
pub(super) fn at_launch(adapters: &[Adapter], engine: EngineKind) -> Option<Vec<Adapter>> {
    match engine.traits().adapters {
        _ if adapters.is_empty() => None,
        AdapterLoading::OnDemand => Some(Vec::new()),
        AdapterLoading::AtLaunch => Some(adapters.to_vec()),
        AdapterLoading::Unsupported => None,
    }
}

pub(super) fn field_errors(model: &Model) -> Vec<FieldError> {
    if model.adapters.len() > MAX_ADAPTERS {
        return vec![("spec.adapters".into(), format!("must have at most {MAX_ADAPTERS} items"))];
    }
    let mut field_errors = Vec::new();
    let mut names = HashSet::<&String>::from_iter(model.own_names());
    for (index, Adapter { name, source }) in model.adapters.iter().enumerate() {
        let mut refuse = |field, why: &str| field_errors.push((format!("spec.adapters[{index}].{field}"), why.into()));
        // SGLang's command line takes `NAME=PATH`, and its requests use `MODEL:NAME`, so a name cannot contain `=` or
        // `:`.
        if !is_model_name(name) || name.starts_with(['-', '{']) || name.contains(['=', ':', ',']) {
            refuse(
                "name",
                "must be 1 to 253 printable ASCII characters without spaces, `=`, `:`, `,` or a leading `-` or `{`",
            );
        } else if !names.insert(name) {
            refuse("name", "is already a name of this Model or of another adapter");
        }
        if !source.starts_with('/') || source.contains('\0') || source.len() > 4096 {
            refuse("source", "must be an absolute path as the engines see it, such as /models/support-lora");
        }
    }
    let supports_adapters = model.profiles.iter().any(|profile| profile.workload.adapters.is_some())
        || model.endpoints.iter().any(|endpoint| endpoint.takes_adapters);
    if !model.adapters.is_empty() && !supports_adapters {
        field_errors.push(("spec.adapters".into(), "need a profile or an endpoint that runs vLLM or SGLang".into()));
    }
    field_errors
}
