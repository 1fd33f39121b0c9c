//! Measures processes' CPU and memory, and summarises samples.

use std::{borrow::Borrow, fs};

pub(crate) use llmgw_testkit::workload::quantile;

/// User and system time of these processes together.
pub(crate) fn cpu_seconds(pids: &[u32]) -> f64 {
    let ticks = |id: &u32| -> u64 {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
        stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
    };
    pids.iter().map(ticks).sum::<u64>() as f64 / rustix::param::clock_ticks_per_second() as f64
}

/// The sum of each process's peak resident size.
pub(crate) fn peak_mebibytes(pids: &[u32]) -> f64 {
    pids.iter().map(|id| llmgw_testkit::mebibytes(*id, "VmHWM")).sum()
}

/// Returns each subject's samples, one from each round. Rounds rotate their order, so that drift favours none.
pub(crate) async fn interleaved<T, S>(
    name: &str,
    subjects: &[T],
    mut measure: impl AsyncFnMut(&T) -> S,
) -> Vec<Vec<S>> {
    let rounds = llmgw_testkit::tools::number("ROUNDS", 5) as usize;
    let mut samples = Vec::from_iter(subjects.iter().map(|_| Vec::new()));
    for round in 0..rounds {
        eprintln!("{name}: round {} of {rounds}", round + 1);
        for index in (0..subjects.len()).map(|offset| (round + offset) % subjects.len()) {
            samples[index].push(measure(&subjects[index]).await);
        }
    }
    samples
}

pub(crate) fn mean(samples: impl Iterator<Item = f64>) -> f64 {
    let (count, sum) = samples.fold((0.0, 0.0), |(count, sum), sample| (count + 1.0, sum + sample));
    sum / count
}

pub(crate) fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    quantile(samples, 0.5)
}

pub(crate) fn print_header(title: &str, columns: &[impl Borrow<str>]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
