//! The simulator's presets against the measurements to which they were fitted.

use std::{collections::HashMap, fs, time::Duration};

use llmgw_sim::engine::{Engine, Job, Preset};
use llmgw_testkit::{
    tools,
    virtual_fleet::{Router, VirtualFleet},
    workload::Call,
};

/// A row of a CSV file, by column name.
struct Row(HashMap<String, String>);

impl Row {
    fn number(&self, column: &str) -> f64 {
        self.0[column].parse().unwrap()
    }
}

fn rows(file: &str) -> Option<Vec<Row>> {
    let text = fs::read_to_string(tools::data("timings")?.join(file)).unwrap();
    let mut lines = text.lines().map(|line| Vec::from_iter(line.split(',').map(String::from)));
    let columns = lines.next().unwrap();
    Some(lines.map(|cells| Row(columns.iter().cloned().zip(cells).collect())).collect())
}

/// Checks the count of the relative `errors`, and their mean and worst magnitudes.
fn assert_within(errors: &[f64], rows: usize, mean: f64, worst: f64) {
    assert_eq!(errors.len(), rows);
    assert!(errors.iter().map(|error| error.abs()).sum::<f64>() / rows as f64 <= mean, "{errors:.3?}");
    assert!(errors.iter().all(|error| error.abs() <= worst), "{errors:.3?}");
}

#[test]
fn the_32b_preset_serves_requests_in_their_measured_time() {
    let Some(rows) = rows("qwen3-32b-h100-serving.csv") else { return };
    let mut errors_within_cache = Vec::new();
    let mut errors_beyond_cache = Vec::new();
    for row in rows.iter().filter(|row| row.0["engine"] == "vllm" && row.0["tp"] == "2") {
        let [prompt_tokens, output_tokens, clients] =
            ["prompt_tokens", "output_tokens", "concurrency"].map(|column| row.number(column) as u32);
        let call = |output_tokens| Call { prompt_tokens, output_tokens, ..Call::default() };
        let mut fleet = VirtualFleet::new(Router::RoundRobin, 1, &Preset::Qwen32bH100.into());
        for client in 1..=clients {
            fleet.send(Duration::ZERO, call((output_tokens * client).div_ceil(clients)), None);
        }
        let mut remaining = 0..clients * 5;
        let served = fleet.run(|_| remaining.next().map(|_| call(output_tokens)));
        let steady = &served[clients as usize * 2..clients as usize * 4];
        let simulated = steady.iter().map(|request| request.total.as_secs_f64()).sum::<f64>() / steady.len() as f64;
        let measured = (row.number("ttft_ms") + f64::from(output_tokens - 1) * row.number("tpot_ms")) / 1000.0;
        let outgrows_cache = clients * (prompt_tokens + output_tokens) > 280_000;
        let error = simulated / measured - 1.0;
        if outgrows_cache {
            errors_beyond_cache.push(error);
        } else {
            errors_within_cache.push(error);
        }
    }
    assert_within(&errors_within_cache, 25, 0.02, 0.04);
    // These were left out of the fit. Their requests wait for KV cache, and are preempted.
    assert_within(&errors_beyond_cache, 5, 0.08, 0.15);
}

#[test]
fn the_8b_preset_prefills_and_decodes_in_the_measured_time() {
    let Some((prefills, decodes)) = rows("llama-prefill.csv").zip(rows("llama-8b-h200-decode.csv")) else { return };
    // Returns the milliseconds until every sequence has its first token, and those of the next decode step.
    let run = |sequences: u32, prompt_tokens: u32| {
        let mut engine = Engine::new(Preset::Llama8bH200.into());
        for id in 0..sequences {
            engine.submit(Job { id: id.into(), prompt_tokens, output_tokens: 1000, ..Job::default() });
        }
        let mut elapsed = Duration::ZERO;
        let mut started = 0;
        while started < sequences {
            elapsed += engine.begin_step().unwrap();
            engine.end_step(|token| started += u32::from(token.index == 0));
        }
        [elapsed, engine.begin_step().unwrap()].map(|time| time.as_secs_f64() * 1000.0)
    };

    // The simulator has no tokenizer and no HTTP, which take this much of every measured first token.
    const FRONT_END_MS: f64 = 14.1;
    let on_h200 = prefills.iter().filter(|row| row.0["gpu"] == "h200_sxm");
    let error =
        |row: &Row| (run(1, row.number("prompt_tokens") as u32)[0] + FRONT_END_MS) / row.number("ttft_ms") - 1.0;
    assert_within(&Vec::from_iter(on_h200.map(error)), 17, 0.04, 0.10);

    let fitted = decodes.iter().filter(|row| row.number("sequences") <= 256.0);
    let error = |row: &Row| {
        run(row.number("sequences") as u32, row.number("context_tokens") as u32)[1] / row.number("itl_ms") - 1.0
    };
    assert_within(&Vec::from_iter(fitted.map(error)), 34, 0.04, 0.17);
}
