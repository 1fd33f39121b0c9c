//! Usage by end user and by tag. Clients choose these labels, so a team's label sets per day are capped.

use std::collections::{BTreeMap, HashMap};

use llmgw_proto::{UNFINISHED_STATUS, v1::UsageRecord};
use llmgw_tenancy::{
    Millis, Period, ScopeId,
    labels::{OTHER, TAG_SEPARATOR},
};
use sqlx::AnyConnection;

use super::{
    Filter, Grouping, Store, StoreError,
    reports::{Group, Sums, add_to},
    rows::{Cell, LABELS, SUMS, query},
};

/// One in this many of a team's label sets is reserved for requests that have tags and no end user.
const TAG_RESERVE: u32 = 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct LabelSplit {
    pub(crate) by_user: bool,
    pub(crate) by_tag: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct LabelSet {
    day: Millis,
    key: ScopeId,
    model: String,
    end_user: String,
    tags: String,
}

/// The usage of one picker report, summed by label set.
#[derive(Default)]
pub(super) struct LabelledUsage(BTreeMap<LabelSet, Sums>);

impl LabelledUsage {
    /// A request counts here only when it has ended.
    pub(super) fn add(&mut self, record: &UsageRecord, at: Millis, sums: Sums) {
        if record.status != UNFINISHED_STATUS && !(record.end_user.is_empty() && record.tags.is_empty()) {
            let set = LabelSet {
                day: Period::Day.start(at),
                key: record.key_id,
                model: record.served_model.clone(),
                end_user: record.end_user.clone(),
                tags: record.tags.join(TAG_SEPARATOR),
            };
            add_to(self.0.entry(set).or_default(), sums);
        }
    }

    pub(super) async fn write(self, connection: &mut AnyConnection, max_sets: u32) -> Result<(), StoreError> {
        let mut writer = Writer { connection, teams: HashMap::new(), set_counts: HashMap::new() };
        for (set, sums) in self.0 {
            let other = |label: &String| if label.is_empty() { String::new() } else { OTHER.into() };
            let without_user = LabelSet { end_user: other(&set.end_user), ..set.clone() };
            let without_either = LabelSet { tags: other(&set.tags), ..without_user.clone() };
            let for_users = if set.end_user.is_empty() { max_sets } else { max_sets - max_sets / TAG_RESERVE };
            for (candidate, room) in [(set, for_users), (without_user, max_sets), (without_either, u32::MAX)] {
                if writer.add(&candidate, sums, room).await? {
                    break;
                }
            }
        }
        Ok(())
    }
}

struct Writer<'a> {
    connection: &'a mut AnyConnection,
    /// A cache of each key's team.
    teams: HashMap<ScopeId, ScopeId>,
    /// A cache of the number of stored label sets, by day and team.
    set_counts: HashMap<(Millis, ScopeId), i64>,
}

impl Writer<'_> {
    /// Adds `sums` to the set's row. Returns false, and writes nothing, if the set is new and its team already has
    /// `room` sets for that day.
    async fn add(&mut self, set: &LabelSet, sums: Sums, room: u32) -> Result<bool, StoreError> {
        let team = self.team_of(set.key).await?;
        let texts = [&set.model, &set.end_user, &set.tags].map(|text| Cell::from(text.as_str()));
        let row = Vec::from_iter(
            [set.day, team, set.key].map(Cell::from).into_iter().chain(texts).chain(sums.map(Cell::from)),
        );
        if query(update_statement(), row.clone()).execute(&mut *self.connection).await?.rows_affected() > 0 {
            return Ok(true);
        }
        let count = self.set_count(set.day, team).await?;
        if count >= i64::from(room) {
            return Ok(false);
        }
        LABELS.insert(self.connection, row, "").await?;
        self.set_counts.insert((set.day, team), count + 1);
        Ok(true)
    }

    /// Returns the key's team, or 0 if the store does not have the key.
    async fn team_of(&mut self, key: ScopeId) -> Result<ScopeId, StoreError> {
        if let Some(team) = self.teams.get(&key) {
            return Ok(*team);
        }
        let sql = "SELECT p.parent_id FROM scopes k JOIN scopes p ON p.id = k.parent_id WHERE k.id = $1";
        let team: Option<Option<ScopeId>> =
            sqlx::query_scalar(sql).bind(key).fetch_optional(&mut *self.connection).await?;
        Ok(*self.teams.entry(key).or_insert(team.flatten().unwrap_or(0)))
    }

    async fn set_count(&mut self, day: Millis, team: ScopeId) -> Result<i64, StoreError> {
        if let Some(count) = self.set_counts.get(&(day, team)) {
            return Ok(*count);
        }
        let select = sqlx::query_scalar("SELECT COUNT(*) FROM usage_labels WHERE at = $1 AND team_id = $2");
        let count = select.bind(day).bind(team).fetch_one(&mut *self.connection).await?;
        Ok(*self.set_counts.entry((day, team)).or_insert(count))
    }
}

/// The `UPDATE` that adds to a row's sums. Its parameters are all the columns of `usage_labels`, in order.
fn update_statement() -> String {
    let (sums, keys): (Vec<_>, Vec<_>) = (1..).zip(LABELS.columns).partition(|(_, column)| SUMS.contains(column));
    let additions = Vec::from_iter(sums.iter().map(|(number, column)| format!("{column} = {column} + ${number}")));
    let conditions = Vec::from_iter(keys.iter().map(|(number, column)| format!("{column} = ${number}")));
    format!("UPDATE usage_labels SET {} WHERE {}", additions.join(", "), conditions.join(" AND "))
}

impl Store {
    /// Sums usage by group, end user and tag. A missing label counts as the empty string, and a request with several
    /// tags counts once for each.
    pub(crate) async fn sums_by_label(
        &self,
        filter: &Filter,
        by: &Grouping,
        split: LabelSplit,
    ) -> Result<BTreeMap<(Group, String, String), Sums>, StoreError> {
        let columns = [split.by_user.then_some("u.end_user"), split.by_tag.then_some("u.tags")];
        let labelled = if split == LabelSplit::default() {
            Vec::new()
        } else {
            self.grouped_sums(LABELS.name, filter, by, columns).await?
        };
        let mut unlabelled = self.sums(filter, by).await?;
        let mut rows = BTreeMap::<_, Sums>::new();
        for (group, [end_user, tags], sums) in labelled {
            add_to(unlabelled.entry(group.clone()).or_default(), sums.map(|sum| -sum));
            for tag in tags.split(TAG_SEPARATOR) {
                add_to(rows.entry((group.clone(), end_user.clone(), tag.into())).or_default(), sums);
            }
        }
        for (group, sums) in unlabelled.into_iter().filter(|(_, [requests, ..])| *requests > 0) {
            add_to(rows.entry((group, String::new(), String::new())).or_default(), sums);
        }
        Ok(rows)
    }
}
