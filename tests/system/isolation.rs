//! Isolation of bands and tenants, on the virtual clock: the real dispatcher over simulated engines.

use std::time::Duration;

use llmgw_testkit::{
    flood::{self, BRONZE_CLIENTS},
    virtual_fleet::{Router, SHARING, VirtualFleet},
    workload::{Call, engine_config},
};

const END: Duration = Duration::from_secs(215);

#[test]
fn platinum_stays_fast_under_a_flood_and_bronze_keeps_its_throughput() {
    let idle =
        flood::platinum_ttft(&flood::run_virtual(Router::gateway(1, ""), &engine_config(), 0, 2000, false, END), 0.99);
    let direct = flood::run_virtual(Router::LeastLoaded, &engine_config(), BRONZE_CLIENTS, 2000, false, END);
    assert!(flood::platinum_ttft(&direct, 0.5) > 10.0 * idle, "the flood is too weak to show anything");
    for (pickers, settings, apart, declared) in [
        (1, "", false, true),
        (2, "", false, true),
        (2, "", true, true),
        (3, "", false, true),
        (1, "", false, false),
        (2, "", false, false),
        (3, SHARING, false, true),
        (3, SHARING, true, true),
        (3, SHARING, false, false),
    ] {
        let router = Router::Gateway { pickers, settings: settings.into(), declared };
        let served = flood::run_virtual(router.clone(), &engine_config(), BRONZE_CLIENTS, 2000, apart, END);
        let slowdown = flood::platinum_ttft(&served, 0.99) / idle;
        let throughput = flood::bronze_throughput(&served, END) / flood::bronze_throughput(&direct, END);
        assert!(slowdown <= 1.5 && throughput >= 0.85, "{router:?}, apart {apart}: {slowdown}, {throughput}");
    }
}

/// A tenant's number of clients, its tokens per prompt, and the picker that it is limited to, if any.
type Tenant = (usize, u32, Option<usize>);

/// The tokens served to each tenant, divided by its weight. The second tenant's weight is 1.
fn shares(router: impl Fn(&str) -> Router, first: Tenant, second: Tenant, weight: f64) -> [f64; 2] {
    // Long enough that one request from each picker, by which a tenant may be ahead, is a small part of its share.
    let end = Duration::from_secs(900);
    let settings =
        format!("admission: {{tenantWeights: {{first: {weight}}}, queueCapacityPerBand: 4000, queueTtl: 1h}}");
    let config = llmgw_sim::engine::EngineConfig { slots: 8, ..engine_config() };
    let mut fleet = VirtualFleet::new(router(&settings), 2, &config);
    let mut rng = fastrand::Rng::with_seed(4);
    let mut call =
        |tenant, prompt_tokens| Call { tenant, ..Call::unique(rng.u64(..1 << 40), prompt_tokens, rng.u32(20..100)) };
    for (tenant, (clients, prompt_tokens, picker)) in [("first", first), ("second", second)] {
        for _ in 0..clients {
            fleet.send(Duration::ZERO, call(tenant, prompt_tokens), picker);
        }
    }
    let all = fleet
        .run(|served| (served.sent + served.total < end).then(|| call(served.call.tenant, served.call.prompt_tokens)));
    // The first tenant fills the idle engines before the second has sent anything.
    let window = Duration::from_secs(60)..end;
    let tokens = |tenant| -> f64 {
        let counted =
            all.iter().filter(|served| served.call.tenant == tenant && window.contains(&(served.sent + served.total)));
        counted.map(|served| f64::from(served.call.prompt_tokens + served.call.output_tokens)).sum()
    };
    [tokens("first") / weight, tokens("second")]
}

/// Clients and prompt tokens of each tenant, and the first one's weight.
const TENANT_PAIRS: [([(usize, u32); 2], f64); 3] =
    [([(3000, 200), (30, 200)], 1.0), ([(40, 20_000), (40, 200)], 1.0), ([(40, 200), (40, 20_000)], 3.0)];

#[test]
fn backlogged_tenants_get_tokens_in_proportion_to_their_weights() {
    for ([a, b], weight) in TENANT_PAIRS {
        let [first, second] =
            shares(|settings| Router::gateway(1, settings), (a.0, a.1, None), (b.0, b.1, None), weight);
        assert!((0.9..=1.1).contains(&(first / second)), "{a:?} against {b:?}: {first}, {second}");
    }
}

#[test]
fn shares_stay_fair_across_three_pickers_whichever_of_them_a_tenant_reaches() {
    let [first, second] = shares(|settings| Router::gateway(3, settings), (3000, 200, None), (30, 200, Some(0)), 1.0);
    assert!(first > 1.5 * second, "pickers that do not share are fair too, so this shows nothing");
    for ([a, b], weight) in TENANT_PAIRS {
        let [alone, _] = shares(|settings| Router::gateway(1, settings), (a.0, a.1, None), (b.0, b.1, None), weight);
        for targets in [(None, None), (None, Some(0)), (Some(1), None), (Some(1), Some(0))] {
            let [first, second] =
                shares(|settings| Router::sharing(3, settings), (a.0, a.1, targets.0), (b.0, b.1, targets.1), weight);
            assert!(
                (0.9..=1.1).contains(&(first / second)) && first >= 0.9 * alone,
                "{a:?} against {b:?} at {targets:?}: {first}, {second}; {alone} from one picker"
            );
        }
    }
}

#[test]
fn a_replica_of_one_slot_is_handed_to_another_picker() {
    let config = llmgw_sim::engine::EngineConfig { slots: 1, ..engine_config() };
    let settings = "admission: {targetWaitingPerReplica: 0, queueTtl: 1h}";
    let mut fleet = VirtualFleet::new(Router::sharing(2, settings), 1, &config);
    let end = Duration::from_secs(100);
    let call = |tenant| Call { tenant, prompt_tokens: 100, output_tokens: 100, ..Call::default() };
    for (second, tenant) in [(1, "first"), (1, "first"), (2, "second"), (2, "second")] {
        fleet.send(Duration::from_secs(second), call(tenant), Some(second as usize - 1));
    }
    let all = fleet.run(|served| (served.sent + served.total < end).then(|| call(served.call.tenant)));
    let [first, second] =
        ["first", "second"].map(|tenant| all.iter().filter(|served| served.call.tenant == tenant).count());
    assert!(first > 35 && first.abs_diff(second) <= 4, "{first} against {second}");
}

#[test]
fn a_burst_is_spread_evenly_before_the_next_metrics_scrape() {
    for pickers in [1, 3] {
        let mut fleet = VirtualFleet::new(Router::gateway(pickers, ""), 4, &engine_config());
        for number in 0..200 {
            fleet.send(Duration::from_micros(number * 50), Call::unique(number, 500, 200), None);
        }
        let all = fleet.run(|_| None);
        for engine in 0..4 {
            let count = all.iter().filter(|served| served.engine == Some(engine)).count();
            assert!(count.abs_diff(50) <= pickers, "{pickers} pickers gave an engine {count}");
        }
    }
}
