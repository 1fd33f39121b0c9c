//! Rate limits for password attempts, sign-ups and changes in the console.

use std::{net::IpAddr, time::Duration};

use llmgw_tenancy::Millis;
use schnellru::{ByLength, LruMap};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::tenancy::AccountId;

const MAX_TRACKED: u32 = 100_000;

/// A token bucket: `burst` attempts at once, and then one in each `interval`.
#[derive(Clone, Copy)]
struct RateLimit {
    burst: i64,
    interval: Millis,
}

/// Password guesses at one account from one address. This limit is stricter than [`GUESSES_AT_ACCOUNT`], so that one
/// address cannot lock a user out.
const GUESSES_OF_PAIR: RateLimit = RateLimit { burst: 5, interval: 60_000 };
const GUESSES_AT_ACCOUNT: RateLimit = RateLimit { burst: 30, interval: 30_000 };
const GUESSES_FROM_ADDRESS: RateLimit = RateLimit { burst: 60, interval: 2000 };
const SIGNUPS: RateLimit = RateLimit { burst: 30, interval: 20_000 };
const CHANGES: RateLimit = RateLimit { burst: 100, interval: 10_000 };

#[derive(Debug, Clone, Copy)]
pub enum Attempt<'a> {
    /// A login attempt. The string identifies the stored password, and should change with it, so that a reset ends a
    /// lockout.
    Guess(&'a str, Option<IpAddr>),
    Signup(Option<IpAddr>),
    Change(AccountId),
}

pub struct Throttle {
    /// The time at which each bucket is full again.
    full_at: LruMap<u64, Millis, ByLength, rustc_hash::FxBuildHasher>,
    seed: u64,
}

impl Throttle {
    pub fn new(seed: u64) -> Self {
        Self { full_at: LruMap::with_hasher(ByLength::new(MAX_TRACKED), rustc_hash::FxBuildHasher), seed }
    }

    /// Counts the attempt, or returns how long to wait and counts nothing.
    pub fn admit(&mut self, attempt: Attempt<'_>, now: Millis) -> Result<(), Duration> {
        let mut wait = 0;
        let mut counted = Vec::new();
        for (key, limit) in self.buckets(attempt) {
            let full_at = self.full_at.get(&key).map_or(now, |at| now.max(*at)) + limit.interval;
            wait = wait.max(full_at - now - limit.burst * limit.interval);
            counted.push((key, full_at));
        }
        if wait > 0 {
            return Err(Duration::from_millis(wait.unsigned_abs()));
        }
        for (key, full_at) in counted {
            self.full_at.insert(key, full_at);
        }
        Ok(())
    }

    /// Takes back an attempt that was admitted, such as a guess that was right.
    pub fn forgive(&mut self, attempt: Attempt<'_>) {
        for (key, limit) in self.buckets(attempt) {
            if let Some(full_at) = self.full_at.get(&key) {
                *full_at -= limit.interval;
            }
        }
    }

    fn buckets(&self, attempt: Attempt<'_>) -> Vec<(u64, RateLimit)> {
        let bucket = |name: String, limit| (xxh3_64_with_seed(name.as_bytes(), self.seed), limit);
        match attempt {
            Attempt::Guess(password, address) => vec![
                bucket(format!("pair {password} {}", network(address)), GUESSES_OF_PAIR),
                bucket(format!("account {password}"), GUESSES_AT_ACCOUNT),
                bucket(format!("address {}", network(address)), GUESSES_FROM_ADDRESS),
            ],
            Attempt::Signup(address) => vec![bucket(format!("signup {}", network(address)), SIGNUPS)],
            Attempt::Change(account) => vec![bucket(format!("change {account}"), CHANGES)],
        }
    }
}

/// The network that a client is limited by: its IPv4 address, or its IPv6 /64, since one host can use a whole /64.
fn network(address: Option<IpAddr>) -> u128 {
    match address.map(|address| address.to_canonical()) {
        Some(IpAddr::V4(address)) => address.to_bits().into(),
        Some(IpAddr::V6(address)) => address.to_bits() >> 64 << 64,
        None => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Millis = 3_600_000;

    fn guesses_in_an_hour(throttle: &mut Throttle, from: impl Fn(i64) -> String) -> usize {
        let mut admits = |now| throttle.admit(Attempt::Guess("a", from(now / 100).parse().ok()), now).is_ok();
        (0..HOUR).step_by(100).filter(|now| admits(*now)).count()
    }

    #[test]
    fn one_network_gets_a_guess_a_minute_and_cannot_lock_the_holder_out() {
        let mut throttle = Throttle::new(1);
        assert_eq!(guesses_in_an_hour(&mut throttle, |turn| format!("2001:db8::{turn:x}")), 5 + 59);
        assert_eq!(throttle.admit(Attempt::Guess("a", "192.0.2.1".parse().ok()), HOUR), Ok(()));
    }

    #[test]
    fn many_networks_together_get_two_guesses_a_minute() {
        let mut throttle = Throttle::new(1);
        assert_eq!(guesses_in_an_hour(&mut throttle, |turn| format!("2001:db8:{turn:x}::1")), 30 + 119);
    }

    #[test]
    fn right_guesses_cost_nothing_and_a_refusal_says_how_long_to_wait() {
        let mut throttle = Throttle::new(1);
        let guess = Attempt::Guess("a", None);
        for _ in 0..100 {
            throttle.admit(guess, 0).unwrap();
            throttle.forgive(guess);
        }
        for _ in 0..5 {
            throttle.admit(guess, 0).unwrap();
        }
        assert_eq!(throttle.admit(guess, 1000), Err(Duration::from_secs(59)));
        assert_eq!(throttle.admit(guess, 60_000), Ok(()));
    }
}
