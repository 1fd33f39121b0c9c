//! Maps the groups that the OpenID provider reports for a person to teams and a role.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use llmgw_config::settings::{Oidc, Role};
use llmgw_tenancy::{Millis, Path, Scope, millis};

use super::{Email, Tree};

/// Someone whom the provider has just signed in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Person {
    pub issuer: String,
    pub subject: String,
    pub email: Email,
    pub is_email_verified: bool,
    pub groups: Vec<String>,
}

/// The groups that the provider last reported for a user, and when it did.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GroupConfirmation {
    /// `None` if the provider has not reported any yet, as after a restore or after an operator linked the account.
    pub groups: Option<Vec<String>>,
    pub at: Millis,
    /// When the controller last tried to refresh the groups. `None` if there is no refresh token.
    pub asked_at: Option<Millis>,
}

impl GroupConfirmation {
    /// Returns the user's groups, or `None` if they are unknown. Groups that are unconfirmed for too long count as
    /// empty.
    pub fn groups_at(&self, now: Millis, settings: &Oidc) -> Option<&[String]> {
        // Measure up to the last attempt to refresh, so that groups do not expire merely because the controller was
        // down.
        let tried_until = self.asked_at.unwrap_or(now);
        if tried_until - self.at > millis(settings.max_unconfirmed) { Some(&[]) } else { self.groups.as_deref() }
    }
}

/// The team and the role that each group gives, from the settings and from Team resources.
pub struct GroupMap<'a>(HashMap<&'a str, Vec<(Option<&'a Scope>, Role)>>);

/// The access that one person's groups grant.
#[derive(Debug, Default)]
pub struct Access<'a> {
    /// The granted teams, with the role in each.
    pub teams: BTreeMap<&'a Path, Role>,
    /// Suspended teams give no access. Their members are not moved, since that would revoke their keys.
    suspended_teams: BTreeSet<&'a Path>,
    /// Set for a viewer or an operator.
    overall_role: Option<Role>,
}

impl<'a> GroupMap<'a> {
    pub fn new(tree: &'a Tree, settings: &'a Oidc) -> Self {
        let mut grants = HashMap::<_, Vec<_>>::new();
        for (group, grant) in &settings.groups {
            let team = grant.team.as_ref().and_then(|path| tree.find(&path.parse().ok()?));
            grants.entry(group.as_str()).or_default().push((team.map(|team| &team.scope), grant.role));
        }
        for team in tree.teams() {
            for (groups, role) in [(&team.groups.members, Role::Member), (&team.groups.admins, Role::TeamAdmin)] {
                for group in groups {
                    grants.entry(group.as_str()).or_default().push((Some(&team.scope), role));
                }
            }
        }
        Self(grants)
    }

    pub fn access_of(&self, groups: &[String]) -> Access<'a> {
        let mut access = Access::default();
        for (team, role) in groups.iter().filter_map(|group| self.0.get(group.as_str())).flatten() {
            match team {
                _ if role.sees_everything() => access.overall_role = access.overall_role.max(Some(*role)),
                Some(team) if team.is_suspended => {
                    access.suspended_teams.insert(&team.path);
                }
                Some(team) => {
                    let in_team = access.teams.entry(&team.path).or_default();
                    *in_team = (*role).max(*in_team);
                }
                None => {}
            }
        }
        access
    }
}

impl<'a> Access<'a> {
    pub fn is_empty(&self) -> bool {
        self.teams.is_empty() && self.overall_role.is_none()
    }

    /// Chooses an account's single team and its role. The team is `preferred` if the groups still grant it, and
    /// otherwise the first team with the highest role.
    pub(super) fn place(&self, preferred: Option<&Path>) -> (Option<&'a Path>, Role) {
        let kept = preferred.and_then(|team| self.teams.get_key_value(team));
        let kept_suspended =
            preferred.and_then(|team| self.suspended_teams.get(team)).map(|team| (team, &Role::Member));
        let chosen = kept.or(kept_suspended).or_else(|| self.teams.iter().rev().max_by_key(|(_, role)| **role));
        let role = self.overall_role.max(chosen.map(|(_, role)| *role));
        (chosen.map(|(team, _)| *team), role.unwrap_or_default())
    }
}
