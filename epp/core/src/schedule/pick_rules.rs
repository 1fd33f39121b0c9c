//! The rules that choose a replica from the candidates' scores.

use fastrand::Rng;
use llmgw_config::settings::{Picker, PickerKind};

use super::{Candidate, Scores};

/// Returns up to `count` indexes into `candidates`: the chosen replica, then its backups in order of score.
pub(super) fn pick(
    rule: Picker,
    candidates: &[Candidate<'_>],
    scores: &[Scores],
    count: usize,
    rng: &mut Rng,
) -> Vec<usize> {
    let size = scores.len();
    if size == 0 {
        return Vec::new();
    }
    let by_score = |a: &usize, b: &usize| scores[*a].total.total_cmp(&scores[*b].total);
    // A random starting index breaks ties at random.
    let start = rng.usize(..size);
    let all = || (start..size).chain(0..start);
    let choice = match rule.kind {
        PickerKind::P2c if size > 1 => [start, (start + rng.usize(1..size)) % size].into_iter().max_by(by_score),
        PickerKind::Softmax if rule.temperature > 0.0 => {
            // With Gumbel noise added, the highest logit wins as often as its softmax share.
            let noisy = all().map(|index| (index, scores[index].total / rule.temperature - (-rng.f64().ln()).ln()));
            noisy.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
        }
        PickerKind::RoundRobin => (0..size).min_by(|a, b| {
            candidates[*a].replica.round_robin_position.total_cmp(&candidates[*b].replica.round_robin_position)
        }),
        PickerKind::MaxScore | PickerKind::P2c | PickerKind::Softmax => None,
    };
    let mut order = Vec::with_capacity(count + 1);
    order.extend(choice);
    let ranked_from = order.len();
    for index in all().filter(|index| Some(*index) != choice) {
        if order.len() < count || order.last().is_some_and(|last| by_score(&index, last).is_gt()) {
            let place = ranked_from + order[ranked_from..].partition_point(|other| by_score(other, &index).is_ge());
            order.insert(place, index);
            order.truncate(count);
        }
    }
    order
}
