//! Restoring a backup without bringing back access that was withdrawn.

use std::collections::BTreeMap;

use llmgw_tenancy::{Scope, StoreVersion, secret::Hash};

use super::*;

const KEYS: [&str; 4] = ["o/t/p/kept", "o/t/p/revoked", "o/t/p/rotated", "o/gone/p/k"];

fn email(name: &str) -> Email {
    format!("{name}@example.com").parse().unwrap()
}

fn backed_up() -> Tree {
    let mut tree = with_keys(&KEYS);
    for (now, key) in (1..).zip(KEYS) {
        edit(&mut tree, now, |editor| editor.issue(&path(key), Delivery::Shown, 0)).unwrap();
    }
    for (now, (name, team)) in (10..).zip([("stays", "o/t"), ("deleted", "o/t"), ("dismissed", "o/gone")]) {
        edit(&mut tree, now, |editor| {
            editor.create_account(email(name), "old".into(), Some(&path(team)), Role::TeamAdmin)
        })
        .unwrap();
    }
    tree
}

fn later() -> Tree {
    let mut tree = backed_up();
    edit(&mut tree, 20, |editor| editor.delete(&path(KEYS[1]), false)).unwrap();
    edit(&mut tree, 21, |editor| editor.issue(&path(KEYS[2]), Delivery::Shown, 0)).unwrap();
    edit(&mut tree, 22, |editor| editor.delete(&path("o/gone"), true)).unwrap();
    edit(&mut tree, 23, |editor| editor.amend(None, &email("deleted"), Amendment::Delete)).unwrap();
    edit(&mut tree, 24, |editor| editor.set_password(&email("stays"), None, "new".into())).unwrap();
    edit(&mut tree, 25, |editor| editor.create(&path(KEYS[1]), Limits::default(), None, false)).unwrap();
    tree
}

fn alive(tree: &Tree) -> Vec<Scope> {
    tree.entries().filter(|entry| entry.deleted_at.is_none()).map(|entry| entry.scope.clone()).collect()
}

fn restored(revive: &[Path], learn: impl FnOnce(&mut Recovery<'_>)) -> (Tree, CarriedOver) {
    let mut tree = backed_up();
    let mut recovery = Recovery::new(&tree, revive, 30).unwrap();
    learn(&mut recovery);
    let (change, carried) = recovery.finish();
    tree.apply(change);
    (tree, carried)
}

fn from_store(recovery: &mut Recovery<'_>) {
    recovery.learn_from_store(&later(), &BTreeMap::from([(email("deleted").to_string(), 23)]));
}

fn from_gateway(recovery: &mut Recovery<'_>) {
    recovery.learn_from_gateway(alive(&later()), |_| false);
}

fn secrets(tree: &Tree, key: &str) -> Vec<Hash> {
    tree.find(&path(key)).iter().flat_map(|entry| &entry.scope.secrets).map(|secret| secret.hash).collect()
}

fn can_log_in(tree: &Tree, name: &str) -> bool {
    tree.accounts.find(&email(name)).is_some_and(|account| account.check_active().is_ok())
}

#[test]
fn deleting_a_team_ends_its_accounts_access() {
    let mut tree = backed_up();
    let token = edit(&mut tree, 15, |editor| editor.log_in(&email("dismissed"), "old")).unwrap();
    edit(&mut tree, 16, |editor| editor.delete(&path("o/gone"), true)).unwrap();
    assert!(
        tree.accounts.logged_in(&token, 17).is_none() && !can_log_in(&tree, "dismissed") && can_log_in(&tree, "stays")
    );
    assert_eq!(tree.accounts.find(&email("dismissed")).unwrap().role, Role::Member);
}

#[test]
fn a_restore_keeps_what_the_store_or_a_gateway_knows_was_withdrawn() {
    for learn in [from_store, from_gateway] {
        let (tree, carried) = restored(&[], learn);
        for key in KEYS {
            assert_eq!(secrets(&tree, key), secrets(&later(), key), "{key}");
        }
        assert_eq!(carried.revoked_keys, [path(KEYS[3]), path(KEYS[1])]);
        assert_eq!(carried.rotated_keys, [path(KEYS[2])]);
        assert_eq!(["stays", "deleted", "dismissed"].map(|name| can_log_in(&tree, name)), [true, false, false]);
    }
    let (tree, _) = restored(&[], from_store);
    assert_eq!(tree.accounts.find(&email("stays")).unwrap().password_hash, "new");
}

#[test]
fn only_the_keys_that_are_named_come_back() {
    for learn in [from_store, from_gateway] {
        let (tree, carried) = restored(&[path(KEYS[3])], learn);
        assert_eq!(secrets(&tree, KEYS[3]), secrets(&backed_up(), KEYS[3]));
        assert!(tree.find(&path("o/gone/p")).is_some() && secrets(&tree, KEYS[1]).is_empty());
        assert_eq!(carried.revived_keys, [path(KEYS[3])]);
    }
    assert!(matches!(Recovery::new(&backed_up(), &[path("o/typo")], 30), Err(TenancyError::NotInBackup(_))));
}

#[test]
fn a_gateway_that_returns_late_undoes_nothing_that_was_changed_since() {
    let (tree, _) = restored(&[], |recovery| recovery.learn_from_gateway(alive(&later()), |own| *own == path(KEYS[3])));
    assert!(!secrets(&tree, KEYS[3]).is_empty() && tree.find(&path("o/gone")).is_some());
    assert!(secrets(&tree, KEYS[1]).is_empty());
}

#[test]
fn a_gateway_does_not_lift_the_suspension_of_an_account() {
    let mut tree = backed_up();
    let before = alive(&tree);
    edit(&mut tree, 20, |editor| editor.amend(None, &email("stays"), Amendment::Suspend)).unwrap();
    let mut recovery = Recovery::new(&tree, &[], 30).unwrap();
    recovery.learn_from_gateway(before, |_| false);
    let (change, _) = recovery.finish();
    tree.apply(change);
    assert!(tree.project_of(tree.accounts.find(&email("stays")).unwrap()).unwrap().scope.is_suspended);
}

#[test]
fn sessions_end_when_nothing_knows_what_has_become_of_their_accounts() {
    let mut tree = backed_up();
    edit(&mut tree, 15, |editor| editor.log_in(&email("dismissed"), "old")).unwrap();
    let mut recovery = Recovery::new(&tree, &[], 30).unwrap();
    recovery.end_sessions();
    let (change, _) = recovery.finish();
    tree.apply(change);
    assert!(can_log_in(&tree, "dismissed") && tree.accounts.all().all(|account| account.sessions.is_empty()));
}

#[test]
fn a_gateway_gives_up_its_keys_only_to_a_store_that_has_known_them_or_was_chosen() {
    let gateway = StoreVersion { store_id: 1, revision: 9, changed_at: 100 };
    let same =
        StoreHistory { version: StoreVersion { revision: 5, ..gateway }, has_scopes: true, ..StoreHistory::default() };
    let other = StoreHistory { version: StoreVersion { store_id: 2, ..gateway }, ..same };
    for (lineage, expected) in [
        (StoreHistory { has_gateways_change: true, ..same }, StoreRelation::Known),
        (StoreHistory { known_until: 100, replaced_at: Some(200), ..same }, StoreRelation::Known),
        (StoreHistory { known_until: 99, replaced_at: Some(200), ..same }, StoreRelation::GatewayAhead),
        (same, StoreRelation::GatewayAhead),
        (StoreHistory { has_scopes: false, has_gateways_change: true, ..same }, StoreRelation::StoreLost),
        (StoreHistory::default(), StoreRelation::StoreLost),
        (other, StoreRelation::Foreign),
        (StoreHistory { replaced_at: Some(50), ..other }, StoreRelation::Foreign),
        (StoreHistory { replaced_at: Some(200), has_scopes: false, ..other }, StoreRelation::Known),
    ] {
        assert_eq!(lineage.store_relation(gateway), expected, "{lineage:?}");
    }
}

#[test]
fn a_gateway_is_waited_for_until_it_confirms_stops_or_is_forgotten() {
    let mut gateways = Gateways::default();
    for name in ["confirms", "cut off", "stops", "forgotten"] {
        gateways.connect(name);
    }
    assert!(!gateways.forget("forgotten"), "it is connected");
    gateways.confirm("confirms", 7);
    gateways.stop("stops", 100);
    let mut next_controllers = Gateways::default();
    next_controllers.merge_earlier(serde_json::from_str(&serde_json::to_string(&gateways).unwrap()).unwrap());
    assert!(next_controllers.forget("forgotten"));
    let lagging = |now| {
        let views = next_controllers.views(7, now).into_iter().filter(|view| !view.has_confirmed);
        Vec::from_iter(views.map(|view| (view.name, view.state)))
    };
    assert_eq!(lagging(99), [("cut off".into(), GatewayState::Away), ("stops".into(), GatewayState::Stopped)]);
    assert_eq!(lagging(100), [("cut off".into(), GatewayState::Away)]);
}

#[test]
fn an_unfinished_request_counts_as_spend_once_it_has_ended_or_gone_silent() {
    let mut unfinished = Unfinished::default();
    let request = |id: &str| RequestKey { key: 1, at: 0, request_id: id.into() };
    let mut stored = 0;
    let mut corrections = 0;
    for (id, more, so_far, spend) in
        [("a", 10, Some(10), 0), ("b", 7, Some(7), 0), ("a", 5, Some(15), 0), ("a", 5, None, 20)]
    {
        stored += more;
        corrections += unfinished.update(request(id), so_far.map(Amount), 1000).2.0;
        assert_eq!(stored + corrections, spend);
    }
    assert_eq!((unfinished.expire(30_999), unfinished.expire(31_000)), (vec![], vec![(1, 0, Amount(7))]));
}
