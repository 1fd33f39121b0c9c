//! Models of which one reads the other's prompts.

use llmgw_fleet::Role;

use super::{Fleet, replica::Replica};
use crate::Model;

impl Fleet {
    pub(super) fn prefill_of(&self, model: &Model) -> Option<&Model> {
        Some(&self.models.get(&model.prefill.as_ref()?.model)?.model).filter(|other| other.only_prefills())
    }

    pub(super) fn note_partners(&mut self) {
        let models = self.models.values().map(|managed| &managed.model);
        let pairs =
            Vec::from_iter(models.filter_map(|own| Some([own, self.prefill_of(own)?].map(|one| one.name.clone()))));
        self.models.values_mut().for_each(|managed| managed.partners.clear());
        for [decode, prefill] in pairs {
            for (own, other) in [(&decode, &prefill), (&prefill, &decode)] {
                self.models.get_mut(own).into_iter().for_each(|managed| managed.partners.push(other.clone()));
            }
        }
    }

    pub(super) fn partners_of(&self, model: &str) -> &[String] {
        self.models.get(model).map_or(&[], |managed| &managed.partners)
    }

    /// It reads prompts, and every decode replica that could use it is on another fabric.
    pub(super) fn is_stranded(&self, replica: &Replica) -> bool {
        if replica.spec.workload.role != Some(Role::Prefill) {
            return false;
        }
        let partners = self.partners_of(&replica.spec.model).iter().flat_map(|name| self.replicas.of_model(name));
        let mut decodes = partners.filter(|other| other.is_live() && other.spec.workload.role.is_some()).peekable();
        decodes.peek().is_some() && decodes.all(|other| other.spec.fabric != replica.spec.fabric)
    }
}
