//! Accounts that follow the groups of an OpenID provider.

use serde_json::json;

use super::{team_resources::apply_team, *};

const DAY: i64 = 86_400_000;

/// The groups `a` and `b` give the teams of those names, and `b-leads` makes an admin of the second.
fn with_teams() -> Tree {
    let mut tree = Tree::default();
    apply_team(&mut tree, 0, "a", json!({"groups": {"members": ["a"]}})).unwrap();
    apply_team(&mut tree, 1, "b", json!({"groups": {"members": ["b"], "admins": ["b-leads"]}})).unwrap();
    tree
}

fn person(groups: &[&str]) -> Person {
    Person {
        issuer: "https://id.example.com".into(),
        subject: "1".into(),
        email: "p@example.com".parse().unwrap(),
        is_email_verified: true,
        groups: groups.iter().map(|group| group.to_string()).collect(),
    }
}

fn sign_in(tree: &mut Tree, now: i64, person: &Person, hash: Option<&str>) -> Result<String, TenancyError> {
    edit(tree, now, |editor| sign_on::sign_in(editor, person, hash))
}

fn place(tree: &Tree) -> (String, Role, &'static str) {
    let account = tree.accounts.find(&person(&[]).email).unwrap();
    (tree.team_of(account).map(|team| team.scope.path.to_string()).unwrap_or_default(), account.role, account.state())
}

#[test]
fn an_account_stays_in_its_team_while_a_group_gives_it_that() {
    let mut tree = with_teams();
    assert_eq!(sign_in(&mut tree, 2, &person(&["other"]), None), Err(AccountError::NoAccess.into()));
    sign_in(&mut tree, 3, &person(&["a"]), None).unwrap();
    for (now, (groups, team, role, state)) in (4..).zip([
        (&["a", "b-leads"][..], "o/a", Role::Member, "active"),
        (&["b", "b-leads"], "o/b", Role::TeamAdmin, "active"),
        (&[], "o/b", Role::TeamAdmin, "lapsed"),
        (&["b"], "o/b", Role::Member, "active"),
        (&["auditors"], "", Role::Viewer, "active"),
    ]) {
        let groups = person(groups).groups;
        edit(&mut tree, now, |editor| Ok(sign_on::follow_groups(editor, |_| Some(&groups)))).unwrap();
        assert_eq!(place(&tree), (team.into(), role, state), "{groups:?}");
    }
}

#[test]
fn a_link_needs_both_a_verified_address_and_the_password_and_is_made_once() {
    let mut tree = with_teams();
    let owner = person(&["a"]);
    edit(&mut tree, 2, |editor| {
        editor.create_account(owner.email.clone(), "hash".into(), Some(&path("o/a")), Role::Operator)
    })
    .unwrap();
    let needs_link = Err(AccountError::NeedsLink(owner.email.clone()).into());
    assert_eq!(sign_in(&mut tree, 3, &owner, None), needs_link);
    assert_eq!(sign_in(&mut tree, 4, &owner, Some("an older hash")), needs_link);
    assert_eq!(sign_in(&mut tree, 5, &Person { is_email_verified: false, ..owner.clone() }, Some("hash")), needs_link);
    sign_in(&mut tree, 6, &owner, Some("hash")).unwrap();
    assert_eq!(place(&tree), ("o/a".into(), Role::Member, "active"));
    for other in [Person { subject: "2".into(), ..owner.clone() }, Person { issuer: "x".into(), ..owner.clone() }] {
        assert_eq!(sign_in(&mut tree, 7, &other, Some("")), needs_link);
    }
}

#[test]
fn no_sign_in_undoes_a_suspension() {
    let mut tree = with_teams();
    let member = person(&["a"]);
    sign_in(&mut tree, 2, &member, None).unwrap();
    edit(&mut tree, 3, |editor| editor.amend(None, &member.email, Amendment::Suspend)).unwrap();
    assert_eq!(sign_in(&mut tree, 4, &member, None), Err(AccountError::Suspended.into()));
    for (now, groups) in [(5, Vec::new()), (6, vec!["b".to_owned()])] {
        edit(&mut tree, now, |editor| Ok(sign_on::follow_groups(editor, |_| Some(&groups)))).unwrap();
    }
    assert!(tree.find(&path("o/b/p@example.com")).unwrap().scope.is_suspended);
}

#[test]
fn groups_count_for_a_day_after_the_provider_has_last_confirmed_them() {
    let settings = settings().console.oidc;
    let holds = |asked_at, now| {
        let confirmation = GroupConfirmation { groups: Some(vec!["a".into()]), at: 0, asked_at };
        !confirmation.groups_at(now, &settings).unwrap().is_empty()
    };
    assert!(holds(None, DAY) && !holds(None, DAY + 1) && !holds(Some(DAY + 1), DAY + 1));
    assert!(holds(Some(0), 3 * DAY), "a controller that has been away asks before it ends anyone's access");
}

#[test]
fn a_team_whose_resource_is_missing_gives_no_access_and_moves_nobody() {
    let mut tree = with_teams();
    sign_in(&mut tree, 2, &person(&["b-leads"]), None).unwrap();
    edit(&mut tree, 3, |editor| {
        teams::suspend(editor, "b");
        Ok(())
    })
    .unwrap();
    assert_eq!(sign_in(&mut tree, 4, &person(&["b-leads"]), None), Err(AccountError::NoAccess.into()));
    sign_in(&mut tree, 5, &person(&["a", "b-leads"]), None).unwrap();
    assert_eq!(place(&tree), ("o/b".into(), Role::Member, "active"));
}

#[test]
fn neither_a_move_nor_a_new_holder_gets_round_what_binds_an_accounts_keys() {
    let mut tree = with_teams();
    let member = person(&["a", "b"]);
    sign_in(&mut tree, 2, &member, None).unwrap();
    let id = tree.accounts.find(&member.email).unwrap().id;
    edit(&mut tree, 3, |editor| editor.amend(None, &member.email, Amendment::MonthlyBudget(Some(Amount(0))))).unwrap();
    assert!(edit(&mut tree, 4, |editor| sign_on::choose_team(editor, id, &member.groups, &path("o/b"))).is_err());

    edit(&mut tree, 5, |editor| editor.create_own_key(id, "k", None)).unwrap();
    edit(&mut tree, 6, |editor| editor.amend(None, &member.email, Amendment::Link { subject: "2".into() })).unwrap();
    sign_in(&mut tree, 7, &Person { subject: "2".into(), ..member }, None).unwrap();
    assert!(tree.find(&path("o/a/p@example.com")).is_some() && tree.find(&path("o/a/p@example.com/k")).is_none());
}
