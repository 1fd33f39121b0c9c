//! Reading processes, and summing up samples.

use std::fs;

pub(crate) use llmgw_testkit::workload::quantile;

/// User and system time of these processes together.
pub(crate) fn cpu_seconds(ids: &[u32]) -> f64 {
    let ticks = |id: &u32| -> u64 {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
        stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
    };
    ids.iter().map(ticks).sum::<u64>() as f64 / rustix::param::clock_ticks_per_second() as f64
}

/// The sum of each process's peak resident size.
pub(crate) fn peak_mebibytes(ids: &[u32]) -> f64 {
    let kibibytes = |id: &u32| -> f64 {
        let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    ids.iter().map(kibibytes).sum::<f64>() / 1024.0
}

pub(crate) fn mean(samples: impl Iterator<Item = f64>) -> f64 {
    let (count, sum) = samples.fold((0.0, 0.0), |(count, sum), sample| (count + 1.0, sum + sample));
    sum / count
}

pub(crate) fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    quantile(samples, 0.5)
}

pub(crate) fn print_header(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
