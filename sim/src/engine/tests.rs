//! Tests of the engine model's timing, scheduling and KV cache.

use clap::{Args, Command, FromArgMatches};

use super::*;

const MS: Duration = Duration::from_millis(1);

/// Steps take 10 ms, and 1 ms more for every 20 prompt tokens.
fn plain() -> EngineConfig {
    EngineConfig { sequence_time: Duration::ZERO, context_token_time: Duration::ZERO, ..EngineConfig::default() }
}

/// Jobs with the same `text` share their whole prompt.
fn job(id: u64, text: u64, prompt_tokens: u32, output_tokens: u32) -> Job {
    let blocks = (0..u64::from(prompt_tokens / 16)).map(|block| text << 32 | block).collect();
    Job { id, blocks, prompt_tokens, output_tokens, ..Job::default() }
}

fn run(engine: &mut Engine, jobs: impl IntoIterator<Item = Job>) -> Vec<(Duration, Token)> {
    for job in jobs {
        engine.submit(job);
    }
    let mut now = Duration::ZERO;
    let mut tokens = Vec::new();
    while let Some(step) = engine.begin_step() {
        now += step;
        engine.end_step(|token| tokens.push((now, token)));
    }
    tokens
}

fn times(tokens: &[(Duration, Token)], job: u64) -> Vec<u128> {
    tokens.iter().filter(|(_, token)| token.job == job).map(|(time, _)| time.as_millis()).collect()
}

#[test]
fn a_flag_replaces_one_value_of_a_preset() {
    let config = |line: &str| {
        let matches = EngineFlags::augment_args(Command::new("sim")).get_matches_from(line.split(' '));
        EngineFlags::from_arg_matches(&matches).unwrap().config()
    };
    assert_eq!(config("sim"), EngineConfig::default());
    assert_eq!(
        config("sim --preset qwen3-32b-h100 --slots 8"),
        EngineConfig { slots: 8, ..Preset::Qwen32bH100.into() }
    );
}

#[test]
fn attention_makes_prefill_slower_as_the_context_grows() {
    let mut engine = Engine::new(Preset::Qwen32bH100.into());
    let mut seconds = |tokens| run(&mut engine, [job(1, 1, tokens, 1)])[0].0.as_secs_f64();
    let [cold, warm] = [100_000, 102_000].map(&mut seconds);
    assert!((13.0..14.0).contains(&cold) && (0.42..0.44).contains(&warm), "{cold} {warm}");
}

#[test]
fn a_long_prompt_is_prefilled_in_chunks_that_delay_the_others() {
    let config = EngineConfig { prefill_chunk: 2000, ..plain() };
    let tokens = run(&mut Engine::new(config), [job(1, 1, 20, 4), job(2, 2, 4980, 1)]);
    assert_eq!(times(&tokens, 1), [110, 220, 280, 290]);
    assert_eq!(times(&tokens, 2), [280]);
}

#[test]
fn steps_grow_with_the_batch_and_its_context() {
    let config = EngineConfig {
        sequence_time: MS,
        context_token_time: MS / 1000,
        prefill_token_time: Duration::ZERO,
        ..plain()
    };
    let first_token =
        |jobs: u64, prompt| run(&mut Engine::new(config.clone()), (0..jobs).map(|id| job(id, id, prompt, 1)))[0].0;
    assert_eq!([first_token(1, 1000), first_token(2, 500), first_token(2, 1000)], [12 * MS, 13 * MS, 14 * MS]);
}

#[test]
fn jobs_wait_for_a_slot_in_order_of_arrival_or_priority() {
    for (priority_scheduling, expected) in [(false, [1, 2, 3]), (true, [3, 1, 2])] {
        let mut engine = Engine::new(EngineConfig { slots: 1, priority_scheduling, ..plain() });
        let tokens = run(&mut engine, [job(1, 1, 20, 1), job(2, 2, 20, 1), Job { priority: -1, ..job(3, 3, 20, 1) }]);
        assert_eq!(tokens.iter().map(|(_, token)| token.job).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_repeated_prompt_is_served_from_whole_cached_blocks() {
    let mut engine = Engine::new(plain());
    assert_eq!(times(&run(&mut engine, [job(1, 7, 1600, 1)]), 1), [90]);
    let (time, token) = run(&mut engine, [job(2, 7, 1600, 1)])[0];
    assert_eq!((time.as_millis(), token.cached_tokens), (10, 1584));
    assert_eq!(engine.counters().kv_usage, 0.0, "cached blocks are not in use");
}

#[test]
fn the_cache_evicts_the_tail_of_the_least_recently_used_prompt() {
    let mut engine = Engine::new(EngineConfig { kv_tokens: 16 * 25, ..plain() });
    let mut cached = |text| run(&mut engine, [job(0, text, 161, 1)])[0].1.cached_tokens / 16;
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut cached), [0, 0, 10, 0, 10, 4]);
}

#[test]
fn cache_changes_tell_what_is_stored_and_evicted() {
    let mut engine = Engine::new(EngineConfig { kv_tokens: 16 * 3, ..plain() });
    engine.take_cache_changes();
    run(&mut engine, [job(1, 0, 33, 1)]);
    let stored = |index: usize, parent| CacheChange::Stored { job: 1, index, hash: index as u64, parent };
    assert_eq!(engine.take_cache_changes(), [stored(0, None), stored(1, Some(0))]);
    run(&mut engine, [job(2, 0, 33, 1), Job { blocks: Vec::new(), ..job(3, 0, 20, 1) }]);
    assert_eq!(engine.take_cache_changes(), [CacheChange::Removed { hash: 1 }]);
}

#[test]
fn every_job_gets_all_its_tokens_though_kv_runs_out() {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut engine = Engine::new(EngineConfig { kv_tokens: 2048, prefill_chunk: 256, ..plain() });
    let jobs: Vec<Job> = (0..200).map(|id| job(id, rng.u64(..5), rng.u32(1..700), rng.u32(1..600))).collect();
    let tokens = run(&mut engine, jobs.clone());
    for job in jobs {
        let indices = tokens.iter().filter(|(_, token)| token.job == job.id).map(|(_, token)| token.index);
        assert!(indices.eq(0..job.output_tokens));
    }
    let counters = engine.counters();
    assert!(counters.preemptions > 0);
    assert_eq!((counters.running, counters.waiting, counters.kv_usage), (0, 0, 0.0));
}

#[test]
fn cancelling_frees_the_slot_and_its_blocks() {
    let mut engine = Engine::new(EngineConfig { slots: 1, ..plain() });
    engine.submit(job(1, 1, 100, 50));
    engine.submit(job(2, 2, 100, 50));
    engine.begin_step();
    assert!(engine.counters().kv_usage > 0.0);
    engine.cancel(1);
    engine.cancel(2);
    engine.end_step(|token| panic!("{token:?} was cancelled"));
    assert_eq!(engine.counters(), Counters::default());
}

#[test]
fn an_evicted_prompt_is_loaded_from_cpu_memory_at_its_own_cost() {
    let mut engine =
        Engine::new(EngineConfig { kv_tokens: 3216, offload_tokens: 8000, offload_token_time: MS / 100, ..plain() });
    let seen = [1, 2, 1].map(|text| run(&mut engine, [job(0, text, 3201, 1)])[0]);
    assert_eq!(seen.map(|(time, token)| (time.as_millis(), token.cached_tokens)), [(180, 0), (180, 0), (42, 3200)]);
}
