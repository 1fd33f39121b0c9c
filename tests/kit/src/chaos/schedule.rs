//! Generates the random schedule of faults.

use std::{collections::HashMap, time::Duration};

use fastrand::Rng;

use super::{
    Plan,
    rig::{GATEWAYS, NODES},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FaultKind {
    Kill,
    Freeze,
    /// The component's packets are dropped. With `resets`, the connections are gone when the network returns.
    CutOff {
        resets: bool,
    },
    FillDisk,
    /// A picker is killed, and a bit of its journal is flipped.
    DamageJournal,
    /// The component's wall clock jumps days ahead, and later back.
    StepClock,
    /// The controller's disk fills and a backup is taken. Later the store is deleted, and that backup is restored.
    LoseStore,
}

/// The component that a fault affects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Component {
    /// The number chooses among the processes that there are at the time.
    Engine(u8),
    Agent(usize),
    /// An agent with all of its engines.
    Node(usize),
    Picker(usize),
    Controller,
    Redis,
}

pub(super) type Fault = (FaultKind, Component);

/// The beginning or the end of a fault.
pub(super) struct Step {
    pub(super) at: Duration,
    pub(super) fault: Fault,
    pub(super) is_end: bool,
}

/// Faults overlap, unless they are of the same component. The longest outlast every timeout of the rig.
pub(super) fn generate(plan: &Plan) -> Vec<Step> {
    let mut rng = Rng::with_seed(plan.seed);
    let mut at = Duration::ZERO;
    let mut steps = Vec::new();
    let mut free_from = HashMap::<Component, Duration>::new();
    // Usage that two wrong clocks agree on would rightly be booked in another month.
    let mut clocks_right_from = Duration::ZERO;
    while steps.is_empty() || at < plan.duration {
        for fault in every_kind(&mut rng, plan.is_soak) {
            let component = if let Component::Node(node) = fault.1 { Component::Agent(node) } else { fault.1 };
            at += Duration::from_millis(rng.u64(300..2500));
            let mut begin = at.max(free_from.get(&component).copied().unwrap_or_default());
            let length = Duration::from_millis(rng.u64(200..8000));
            if fault.0 == FaultKind::StepClock {
                begin = begin.max(clocks_right_from);
                clocks_right_from = begin + length + Duration::from_secs(10);
            }
            let end = begin + length;
            free_from.insert(component, end + Duration::from_millis(500));
            steps.extend([Step { at: begin, fault, is_end: false }, Step { at: end, fault, is_end: true }]);
        }
    }
    steps.sort_by_key(|step| step.at);
    steps
}

fn every_kind(rng: &mut Rng, is_soak: bool) -> Vec<Fault> {
    let mut faults = vec![(FaultKind::Kill, Component::Node(rng.usize(usize::from(is_soak)..NODES)))];
    for kind in [FaultKind::Kill, FaultKind::Freeze, FaultKind::CutOff { resets: rng.bool() }] {
        let spares_first = is_soak && kind == FaultKind::Kill;
        let agent = rng.usize(spares_first.into()..NODES);
        let picker = rng.usize(spares_first.into()..GATEWAYS);
        let components =
            [Component::Engine(rng.u8(..)), Component::Agent(agent), Component::Picker(picker), Component::Redis];
        faults.extend(components.map(|component| (kind, component)));
        if !spares_first {
            faults.push((kind, Component::Controller));
        }
    }
    let any_picker = |rng: &mut Rng| Component::Picker(rng.usize(usize::from(is_soak)..GATEWAYS));
    for kind in [FaultKind::FillDisk, FaultKind::StepClock] {
        faults.extend([(kind, any_picker(rng)), (kind, Component::Controller)]);
    }
    faults.push((FaultKind::DamageJournal, any_picker(rng)));
    if !is_soak {
        faults.push((FaultKind::LoseStore, Component::Controller));
    }
    rng.shuffle(&mut faults);
    faults
}
