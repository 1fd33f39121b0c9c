//! Which faults happen when.

use std::{collections::HashMap, time::Duration};

use fastrand::Rng;

use super::{
    Plan,
    rig::{GATEWAYS, NODES},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Harm {
    Kill,
    Freeze,
    /// Its packets are dropped. If it `resets`, the connections are gone when the network returns.
    CutOff {
        resets: bool,
    },
    FillDisk,
    /// A picker is killed, and a bit of its journal is flipped.
    DamageJournal,
    /// Its wall clock jumps days ahead, and later back.
    StepClock,
    /// The controller's disk fills and a backup is taken. Later the store is deleted, and that backup is restored.
    LoseStore,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Part {
    /// The number chooses among the processes that there are at the time.
    Engine(u8),
    Agent(usize),
    /// An agent with all of its engines.
    Node(usize),
    Picker(usize),
    Controller,
    Redis,
}

pub(super) type Fault = (Harm, Part);

pub(super) struct Step {
    pub(super) at: Duration,
    pub(super) fault: Fault,
    pub(super) is_end: bool,
}

/// Faults overlap, unless they are of the same part. The longest outlast every timeout of the rig.
pub(super) fn draw(plan: &Plan) -> Vec<Step> {
    let (mut rng, mut at) = (Rng::with_seed(plan.seed), Duration::ZERO);
    let (mut steps, mut free_from) = (Vec::new(), HashMap::<Part, Duration>::new());
    // Usage that two wrong clocks agree on would rightly be booked in another month.
    let mut clocks_right_from = Duration::ZERO;
    while steps.is_empty() || at < plan.duration {
        for fault in every_kind(&mut rng, plan.is_soak) {
            let part = if let Part::Node(node) = fault.1 { Part::Agent(node) } else { fault.1 };
            at += Duration::from_millis(rng.u64(300..2500));
            let mut begin = at.max(free_from.get(&part).copied().unwrap_or_default());
            let length = Duration::from_millis(rng.u64(200..8000));
            if fault.0 == Harm::StepClock {
                begin = begin.max(clocks_right_from);
                clocks_right_from = begin + length + Duration::from_secs(10);
            }
            let end = begin + length;
            free_from.insert(part, end + Duration::from_millis(500));
            steps.extend([Step { at: begin, fault, is_end: false }, Step { at: end, fault, is_end: true }]);
        }
    }
    steps.sort_by_key(|step| step.at);
    steps
}

fn every_kind(rng: &mut Rng, is_soak: bool) -> Vec<Fault> {
    let mut faults = vec![(Harm::Kill, Part::Node(rng.usize(usize::from(is_soak)..NODES)))];
    for harm in [Harm::Kill, Harm::Freeze, Harm::CutOff { resets: rng.bool() }] {
        let spares_first = is_soak && harm == Harm::Kill;
        let (agent, picker) = (rng.usize(spares_first.into()..NODES), rng.usize(spares_first.into()..GATEWAYS));
        let parts = [Part::Engine(rng.u8(..)), Part::Agent(agent), Part::Picker(picker), Part::Redis];
        faults.extend(parts.into_iter().chain((!spares_first).then_some(Part::Controller)).map(|part| (harm, part)));
    }
    let any_picker = |rng: &mut Rng| Part::Picker(rng.usize(usize::from(is_soak)..GATEWAYS));
    for harm in [Harm::FillDisk, Harm::StepClock] {
        faults.extend([(harm, any_picker(rng)), (harm, Part::Controller)]);
    }
    faults.push((Harm::DamageJournal, any_picker(rng)));
    faults.extend((!is_soak).then_some((Harm::LoseStore, Part::Controller)));
    rng.shuffle(&mut faults);
    faults
}
