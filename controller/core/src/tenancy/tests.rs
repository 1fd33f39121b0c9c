//! Tests of edits to the tenancy tree, and the helpers that the submodules share.

mod people;
mod recovery;
mod team_resources;

use llmgw_config::Settings;
use llmgw_tenancy::{Amount, Limits, Path};

use super::*;

fn path(text: &str) -> Path {
    text.parse().unwrap()
}

fn settings() -> Settings {
    let text = "auth: {issuers: {kubernetes: {inCluster: true}}}\n\
                console: {oidc: {issuer: 'https://id.example.com', clientSecretFile: s, groups: {auditors: {role: viewer}}}}";
    Settings::parse("", text.as_bytes(), &[]).unwrap()
}

fn edit<T>(
    tree: &mut Tree,
    now: i64,
    change: impl FnOnce(&mut Editor<'_>) -> Result<T, TenancyError>,
) -> Result<T, TenancyError> {
    let seed = llmgw_tenancy::secret::hash(&now.to_string());
    let settings = settings();
    let mut editor = Editor::new(tree, &settings, seed, now);
    let result = change(&mut editor)?;
    tree.apply(editor.finish());
    Ok(result)
}

fn with_keys(paths: &[&str]) -> Tree {
    let mut tree = Tree::default();
    edit(&mut tree, 0, |editor| {
        for key in paths {
            editor.create(&path(key), Limits::default(), None, true)?;
        }
        Ok(())
    })
    .unwrap();
    tree
}

#[test]
fn a_link_lapses_and_a_newer_one_replaces_it() {
    let mut tree = with_keys(&["o/t/p/k"]);
    let key = path("o/t/p/k");
    edit(&mut tree, 1, |editor| editor.issue(&key, Delivery::Shown, 0)).unwrap();
    let [first, second] =
        [2, 3].map(|now| match edit(&mut tree, now, |editor| editor.issue(&key, Delivery::LinkForMs(100), 50)) {
            Ok(Issued::Link { token, .. }) => token,
            other => panic!("{other:?}"),
        });
    let expiries =
        |tree: &Tree| Vec::from_iter(tree.find(&key).unwrap().scope.secrets.iter().map(|secret| secret.expires_at));
    for (token, now) in [(&*first, 4), (&second, 103), (&second[..20], 4), ("é".repeat(9).as_str(), 4)] {
        assert_eq!(edit(&mut tree, now, |editor| editor.claim(token)), Err(TenancyError::UnknownLink));
    }
    assert_eq!(expiries(&tree), [None]);
    edit(&mut tree, 102, |editor| editor.claim(&second)).unwrap();
    assert_eq!(expiries(&tree), [Some(152), None]);
}

#[test]
fn deleting_a_team_spares_its_namesakes_and_leaves_its_spend_with_the_org() {
    let mut tree = with_keys(&["o/t/p/k", "o/t 2/p/k", "o/t2/p/k"]);
    let mut spending = Spending::default();
    let id = |tree: &Tree, text| tree.find(&path(text)).map(|entry| entry.scope.id);
    let org = id(&tree, "o").unwrap();
    let key = id(&tree, "o/t/p/k").unwrap();
    edit(&mut tree, 1, |editor| editor.delete(&path("o/t"), true)).unwrap();
    assert_eq!((tree.live_count(), id(&tree, "o/t/p/k")), (7, None));
    edit(&mut tree, 2, |editor| editor.create(&path("o/t"), Limits::default(), None, false)).unwrap();
    spending.add(&tree, key, 1, Amount(5), 1);
    assert_eq!(spending.during(org, llmgw_tenancy::Period::Day, 1), Amount(5));
    assert_eq!(spending.of(id(&tree, "o/t").unwrap()).count(), 0);
}

fn with_member() -> (Tree, Email, AccountId) {
    let mut tree = with_keys(&["o/t/p/k"]);
    let email: Email = "a@example.com".parse().unwrap();
    edit(&mut tree, 1, |editor| editor.create_account(email.clone(), "hash".into(), Some(&path("o/t")), Role::Member))
        .unwrap();
    let id = tree.accounts.find(&email).unwrap().id;
    (tree, email, id)
}

#[test]
fn a_session_ends_with_its_time_or_under_ten_newer_ones() {
    let (mut tree, email, _) = with_member();
    let tokens =
        Vec::from_iter((10..21).map(|now| edit(&mut tree, now, |editor| editor.log_in(&email, "hash")).unwrap()));
    let works = |token: &str, now| tree.accounts.logged_in(token, now).is_some();
    let end = 11 + 12 * 3_600_000;
    assert_eq!([works(&tokens[0], 21), works(&tokens[1], end - 1), works(&tokens[1], end)], [false, true, false]);
    assert!(!works(&tokens[1][..40], 21) && !works("", 21) && !works(&"é".repeat(20), 21));
    let stale = edit(&mut tree, 22, |editor| editor.log_in(&email, "the hash before a change"));
    assert_eq!(stale, Err(AccountError::WrongPassword.into()));
}

#[test]
fn pruning_spares_peoples_projects_and_a_suspension_follows_a_move() {
    let (mut tree, email, _) = with_member();
    let declared = ["o", "o/t", "o/u"].map(|text| Declaration { path: path(text), limits: None });
    edit(&mut tree, 2, |editor| apply(editor, &declared, true)).unwrap();
    assert!(tree.find(&path("o/t/a@example.com")).is_some() && tree.find(&path("o/t/p")).is_none());
    edit(&mut tree, 3, |editor| editor.amend(None, &email, Amendment::Suspend)).unwrap();
    let moved = Amendment::Assign { team: Some(path("o/u")), role: None };
    edit(&mut tree, 4, |editor| editor.amend(None, &email, moved)).unwrap();
    assert!(tree.find(&path("o/u/a@example.com")).unwrap().scope.is_suspended);
    assert!(tree.find(&path("o/t/a@example.com")).is_none());
}

#[test]
fn a_person_holds_a_bounded_number_of_keys_beside_the_playgrounds() {
    let (mut tree, _, id) = with_member();
    edit(&mut tree, 2, |editor| editor.renew_playground_key(id)).unwrap();
    let mut create = |now, name: &str| edit(&mut tree, now, |editor| editor.create_own_key(id, name, None)).is_ok();
    assert!(["", "a/b", PLAYGROUND_KEY].iter().all(|name| !create(3, name)));
    assert_eq!((10..40).filter(|now| create(*now, &now.to_string())).count(), 20);
}
