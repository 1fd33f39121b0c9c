//! Decides how many replicas of each profile a model should have. All inputs are passed in, so it needs no `Fleet`.

use std::time::Duration;

use llmgw_fleet::{Load, Time};

use super::{
    demand::{Advice, Demand, ThroughputCurve},
    steps::{Counts, MixOptions, total, weighted_sum},
};
use crate::Scaling;

/// A queue overstates the shortage, so a scale-up adds at most as many replicas as are serving, or this many if that is
/// more.
const MIN_GROWTH_LIMIT: u32 = 4;
/// The mean time per output token (TPOT) is kept to this share of the SLO, since the SLO is a 99th percentile.
const TPOT_LIMIT_SHARE: f64 = 0.7;
/// Caps the load that is inferred from slow streams at this multiple of the open sequences. Streams that are slow on a
/// nearly empty replica are not slowed by batching.
const MAX_INFERRED_LOAD: f64 = 4.0;
/// Without this floor, a TPOT limit that is barely above an idle engine's TPOT would ask for unlimited replicas.
const MIN_BUSY_SHARE: f64 = 0.2;

/// What the autoscaler knows about one model. All counts are by profile.
pub(crate) struct Inputs<'a> {
    pub(crate) scaling: &'a Scaling,
    /// Each profile's throughput curve. The unit of work is requests a second if every profile has an applied benchmark
    /// (`is_measured`), and otherwise open sequences.
    pub(crate) curves: Vec<ThroughputCurve>,
    pub(crate) is_measured: bool,
    pub(crate) tpot_limit: Option<Duration>,
    /// The autoscaler's previous decision.
    pub(crate) wanted: Counts,
    pub(crate) placed: Counts,
    /// The replicas that are ready, and that at least one picker can use.
    pub(crate) serving: Counts,
    /// The replicas that are ready, but that every picker has ejected.
    pub(crate) ejected: Counts,
    /// The load that the model's external endpoints cannot take, or `None` if there is none.
    pub(crate) load: Option<Load>,
    /// The model's first replica is starting.
    pub(crate) is_starting: bool,
    /// Some of the load may be unreported, or come from a benchmark.
    pub(crate) is_load_uncertain: bool,
    pub(crate) is_unstable: bool,
    /// [`Hardware`] may be asked for a better mix.
    pub(crate) may_search: bool,
}

/// The autoscaler's view of the free hardware. Each call scans every node, so it is made only when the mix may change.
pub(crate) trait Hardware {
    /// Finds each profile's cost, and the cheapest mix with a capacity of `need`. `work` holds the capacity of one
    /// replica of each profile.
    fn options(&self, work: &[f64], need: f64) -> MixOptions;
    /// Whether `more` replicas fit in addition to those that the model has.
    fn has_room_for(&self, more: &Counts) -> bool;
}

#[derive(Debug, PartialEq)]
pub(crate) struct Decision {
    pub(crate) mix: Counts,
    /// The reason to log if the mix has changed. It is set only if the hardware was searched.
    pub(crate) reason: Option<String>,
}

/// Records the current load in `demand`, and returns the number of replicas that each profile should have.
pub(crate) fn decide(inputs: &Inputs<'_>, hardware: &impl Hardware, demand: &mut Demand, now: Time) -> Decision {
    let Inputs { scaling, placed, serving, load, .. } = inputs;
    let work = Vec::from_iter(inputs.curves.iter().map(|curve| curve.work_at(1.0)));
    let mut reason = observe(inputs, &work, demand, now);

    let mut mix = inputs.wanted.clone();
    let unchanged = |mix| Decision { mix, reason: None };
    let before = total(&mix);
    let min_replicas = scaling.min.max(u32::from(load.is_some() || before > 0));
    let smallest = work.iter().copied().fold(f64::INFINITY, f64::min);
    let out_of_rotation = weighted_sum(&inputs.ejected, &work);
    let advice = demand.advise((weighted_sum(&mix, &work) - out_of_rotation).max(0.0), scaling, now);
    let allowed = if advice == Advice::Idle { scaling.min } else { before.clamp(min_replicas, scaling.max) };
    match advice {
        _ if allowed != before => {
            hardware.options(&work, smallest * f64::from(allowed)).resize(&mut mix, placed, allowed);
        }
        _ if before == 0 || !inputs.may_search => return unchanged(mix),
        Advice::Stay | Advice::Idle => return unchanged(mix),
        Advice::Grow(need) => {
            // Replace no more ejected replicas than are serving. If the pickers can reach no replica at all, they would
            // eject every new one too.
            let replacements = total(&inputs.ejected).min(total(serving));
            let max_replicas = total(serving) + total(serving).max(MIN_GROWTH_LIMIT) + replacements;
            let need = need + out_of_rotation;
            hardware.options(&work, need).grow(&mut mix, need, max_replicas.min(scaling.max));
        }
        Advice::Shrink(need) => {
            let need = need + out_of_rotation;
            let may_swap = mix == *serving && !inputs.is_unstable && demand.is_time_to_review(scaling, now);
            if !may_swap && (before == min_replicas || weighted_sum(&mix, &work) - need < smallest) {
                return unchanged(mix);
            }
            let options = hardware.options(&work, need);
            options.shrink(&mut mix, placed, need, min_replicas);
            if may_swap
                && total(&mix) == before
                && let Some(more) = options.swap(&mix, need, min_replicas)
                && before + total(&more) <= scaling.max
                && hardware.has_room_for(&more)
            {
                for (count, more) in mix.iter_mut().zip(more) {
                    *count += more;
                }
                reason = "a cheaper mix will take over".into();
            }
        }
    }
    if total(&mix) > before {
        demand.note_grown(scaling, now);
    } else if total(&mix) < before && matches!(advice, Advice::Shrink(_)) {
        demand.note_shrunk(now);
    }
    Decision { mix, reason: Some(reason) }
}

/// Records the load in `demand`, and returns a description of it.
fn observe(inputs: &Inputs<'_>, work: &[f64], demand: &mut Demand, now: Time) -> String {
    let scaling = inputs.scaling;
    if inputs.load.is_some() || inputs.is_starting {
        demand.note_requests(now);
    }
    if inputs.is_load_uncertain {
        demand.note_uncertain_load(now);
    }
    let load = inputs.load.unwrap_or_default();
    let capacity = weighted_sum(&inputs.serving, work);
    demand.calibrate(load, capacity, scaling, now);

    let mut for_requests = work_of(load.sequences, &inputs.curves, &inputs.serving);
    if !inputs.is_measured
        && inputs.load.is_some()
        && let Some(token_latency) = demand.token_latency()
    {
        // Open sequences overstate the load, because they rise faster than the request rate as batching slows each
        // stream. The slowdown itself is proportional to the request rate, so use it to estimate the part of the load
        // that would remain on more replicas.
        let busy_share = 1.0 - token_latency.unloaded / token_latency.mean;
        let busy = busy_share * capacity * scaling.target_utilization;
        for_requests = for_requests * (1.0 - busy_share) + busy.min(for_requests * MAX_INFERRED_LOAD);
        if let Some(limit) = inputs.tpot_limit
            && load.sequences > f64::from(total(&inputs.serving))
        {
            let max_busy_share =
                (1.0 - token_latency.unloaded / (TPOT_LIMIT_SHARE * limit.as_secs_f64())).max(MIN_BUSY_SHARE);
            for_requests = for_requests.max(busy_share / max_busy_share * capacity);
        }
    }
    let for_caches = load.kv_replicas * capacity / f64::from(total(&inputs.serving).max(1));
    demand.observe(for_requests.max(for_caches), scaling, now);
    match inputs.load {
        None => "it has no requests".into(),
        Some(_) if for_caches > for_requests => {
            format!("its contexts need the KV cache of {:.1} replicas", load.kv_replicas)
        }
        Some(_) => format!("{:.1} sequences are open", load.sequences),
    }
}

/// Converts `load` open sequences into units of work on the `ready` replicas. If none is ready, it assumes one replica
/// of the first profile.
fn work_of(load: f64, curves: &[ThroughputCurve], ready: &Counts) -> f64 {
    let first = [1];
    let counts = if total(ready) == 0 { &first[..] } else { ready };
    let replicas = || curves.iter().zip(counts.iter().map(|count| f64::from(*count)));
    let fill = load / replicas().map(|(curve, count)| curve.full * count).sum::<f64>();
    replicas().map(|(curve, count)| curve.work_at(fill) * count).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct OneProfile;

    impl Hardware for OneProfile {
        fn options(&self, work: &[f64], _: f64) -> MixOptions {
            MixOptions { work: work.into(), cost: vec![1.0], ideal: vec![0] }
        }

        fn has_room_for(&self, _: &Counts) -> bool {
            true
        }
    }

    fn scaling() -> Scaling {
        serde_json::from_str(r#"{"max": 100, "targetUtilization": 1}"#).unwrap()
    }

    /// The inputs for a model with four replicas of 32 slots each.
    fn four_replicas(scaling: &Scaling, load: Load, ejected: u32) -> Inputs<'_> {
        Inputs {
            scaling,
            curves: vec![ThroughputCurve::direct(32.0)],
            is_measured: false,
            tpot_limit: Some(Duration::from_millis(50)),
            wanted: vec![4],
            placed: vec![4],
            serving: vec![4 - ejected],
            ejected: vec![ejected],
            load: Some(load),
            is_starting: false,
            is_load_uncertain: false,
            is_unstable: false,
            may_search: true,
        }
    }

    /// The number of replicas that a model with four is scaled to after five minutes of this load.
    fn replicas_for(load: Load, ejected: u32) -> u32 {
        let scaling = scaling();
        let mut inputs = four_replicas(&scaling, load, ejected);
        let mut demand = Demand::new(Time::ZERO);
        for second in 0..300 {
            inputs.wanted = decide(&inputs, &OneProfile, &mut demand, Time::from_secs(second)).mix;
        }
        total(&inputs.wanted)
    }

    #[test]
    fn a_replica_that_had_to_come_back_is_not_given_up_as_easily_again() {
        let scaling = scaling();
        let mut inputs = four_replicas(&scaling, Load::default(), 0);
        let mut demand = Demand::new(Time::ZERO);
        let mut sizes = Vec::new();
        for second in (0..3 * 3600).step_by(10) {
            let is_burst = second % 1800 < 300;
            inputs.load = Some(Load { sequences: if is_burst { 132.0 } else { 119.0 }, ..Load::default() });
            let mix = decide(&inputs, &OneProfile, &mut demand, Time::from_secs(second)).mix;
            sizes.push(total(&mix));
            inputs = Inputs { wanted: mix.clone(), placed: mix.clone(), serving: mix, ..inputs };
        }
        sizes.dedup();
        assert_eq!(sizes, [4, 5, 4, 5]);
    }

    #[test]
    fn conversations_that_outgrow_the_caches_add_replicas_however_few_sequences_are_open() {
        assert_eq!(replicas_for(Load { sequences: 10.0, kv_replicas: 3.5, ..Load::default() }, 0), 4);
        assert_eq!(replicas_for(Load { sequences: 10.0, kv_replicas: 6.5, ..Load::default() }, 0), 7);
    }

    #[test]
    fn an_ejected_replica_is_no_capacity() {
        let load = Load { sequences: 120.0, ..Load::default() };
        assert_eq!([0, 1, 4].map(|ejected| replicas_for(load, ejected)), [4, 5, 4]);
    }

    #[test]
    fn streams_that_come_near_their_limit_add_replicas_before_the_slots_are_full() {
        let with_streaming_time = |streaming_seconds| Load {
            sequences: 60.0,
            streamed_tokens: 1000.0,
            streaming_seconds,
            unloaded_seconds: 20.0,
            ..Load::default()
        };
        assert_eq!([30.0, 50.0].map(|seconds| replicas_for(with_streaming_time(seconds), 0)), [4, 6]);
    }
}
