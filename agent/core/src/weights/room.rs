use llmgw_config::{ByteSize, settings::WeightCache};
use llmgw_fleet::Time;

/// An entry of the cache, whole or not.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Held {
    pub name: String,
    /// On the disk.
    pub bytes: u64,
    /// That a download which is under way will add.
    pub coming_bytes: u64,
    pub used_at: Time,
    pub is_in_use: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NoRoom {
    #[error("it needs {}, weights in use take {}, and agent.weights.quota is {quota}", ByteSize::rounded(*needed), ByteSize::rounded(*in_use))]
    Quota { needed: u64, in_use: u64, quota: ByteSize },
    #[error("the disk is full: it needs {} more, agent.weights keeps {} free, and the most that can be free is {}", ByteSize::rounded(*needed), ByteSize::rounded(*keep_free), ByteSize::rounded(*free))]
    Disk { needed: u64, free: u64, keep_free: u64 },
}

/// The entries to delete for one of `total` bytes, of which the disk has `present`. None goes in vain.
pub fn make_room<'a>(
    others: &'a [Held],
    (total, present): (u64, u64),
    (free_bytes, disk_bytes): (u64, u64),
    settings: &WeightCache,
) -> Result<Vec<&'a str>, NoRoom> {
    let (quota, keep_free) =
        (settings.quota, (settings.keep_free.0 as u64).max((disk_bytes as f64 * settings.keep_free_share) as u64));
    let sum = |of: fn(&Held) -> u64| others.iter().map(of).fold(0, u64::saturating_add);
    let in_use = sum(|held| if held.is_in_use { held.bytes + held.coming_bytes } else { 0 });
    let idle = sum(|held| if held.is_in_use { 0 } else { held.bytes });
    let (needed, free) = (total.saturating_sub(present), free_bytes.saturating_sub(sum(|held| held.coming_bytes)));
    let over_quota = total.saturating_add(in_use).saturating_add(idle).saturating_sub(quota.0 as u64);
    let over_disk = if needed == 0 { 0 } else { needed.saturating_add(keep_free).saturating_sub(free) };
    if over_quota > idle {
        return Err(NoRoom::Quota { needed: total, in_use, quota });
    } else if over_disk > idle {
        return Err(NoRoom::Disk { needed, free: free + idle, keep_free });
    }
    let mut oldest_first = Vec::from_iter(others.iter().filter(|held| !held.is_in_use));
    oldest_first.sort_by_key(|held| held.used_at);
    let mut excess = over_quota.max(over_disk);
    let must_go = |held: &&Held| {
        let before = excess;
        excess = excess.saturating_sub(held.bytes);
        before > 0
    };
    Ok(oldest_first.into_iter().take_while(must_go).map(|held| held.name.as_str()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_unused_go_first_and_only_if_that_is_enough() {
        let held = |name: &str, used_at, coming_bytes, is_in_use| Held {
            name: name.into(),
            bytes: 10,
            coming_bytes,
            used_at: Time::from_secs(used_at),
            is_in_use,
        };
        let others = [held("new", 3, 0, false), held("used", 1, 5, true), held("old", 2, 0, false)];
        let settings = WeightCache { quota: ByteSize(40), keep_free: ByteSize(100), ..WeightCache::default() };
        let room = |sizes, free_bytes| make_room(&others, sizes, (free_bytes, 1000), &settings);
        assert_eq!(room((5, 0), 110), Ok(vec![]));
        assert_eq!(room((5, 0), 109), Ok(vec!["old"]));
        assert_eq!(room((5, 1), 109), Ok(vec![]));
        assert_eq!(room((25, 0), 1000), Ok(vec!["old", "new"]));
        assert!(matches!(room((26, 0), 1000), Err(NoRoom::Quota { in_use: 15, .. })));
        assert!(matches!(room((5, 0), 89), Err(NoRoom::Disk { .. })));
        let by_share = WeightCache { keep_free_share: 0.2, ..settings.clone() };
        assert_eq!(make_room(&others, (5, 0), (209, 1000), &by_share), Ok(vec!["old"]));
    }
}
