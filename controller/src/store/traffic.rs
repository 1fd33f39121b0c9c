//! The history of traffic.

use std::{collections::BTreeMap, sync::LazyLock};

use llmgw_controller_core::traffic::history::{ALL, BUCKETS, RESOLUTIONS, RowKey, Sums};
use llmgw_tenancy::Millis;

use super::{
    Store, StoreError,
    rows::{Cell, insert},
};

const KEY: [&str; 5] = ["step", "team", "at", "band", "model"];

/// The columns of [`Sums::values`].
static SUMS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let buckets = |name| (0..BUCKETS).map(move |bucket| format!("{name}_{bucket}"));
    Sums::COUNTERS.map(String::from).into_iter().chain(buckets("ttft")).chain(buckets("queue")).collect()
});

/// Selects rows of the traffic history. A dimension that is `None` is summed over.
#[derive(Clone, Default)]
pub(crate) struct TrafficFilter {
    /// The step of one of [`RESOLUTIONS`].
    pub(crate) step: Millis,
    pub(crate) from: Millis,
    pub(crate) to: Millis,
    pub(crate) team: Option<String>,
    pub(crate) band: Option<String>,
    pub(crate) model: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Split {
    Team,
    Band,
    #[default]
    Model,
}

impl Split {
    pub(crate) fn name(self) -> &'static str {
        ["team", "band", "model"][self as usize]
    }
}

pub(super) fn definition() -> String {
    let sums = String::from_iter(SUMS.iter().map(|sum| format!("{sum} BIGINT NOT NULL, ")));
    format!(
        "CREATE TABLE IF NOT EXISTS traffic (step BIGINT NOT NULL, team TEXT NOT NULL, at BIGINT NOT NULL, \
         band TEXT NOT NULL, model TEXT NOT NULL, {sums}PRIMARY KEY ({}))",
        KEY.join(", ")
    )
}

impl TrafficFilter {
    /// Returns the SQL condition and its parameters. Where possible, it selects the pre-aggregated rows, whose team or
    /// model is `ALL`.
    fn clause(&self, split: Option<Split>) -> (String, Vec<Cell>) {
        let mut conditions: Vec<(&str, Cell)> =
            vec![("step =", self.step.into()), ("at >=", self.from.into()), ("at <", self.to.into())];
        let needs_teams = self.team.is_some() || split == Some(Split::Team);
        conditions.push(match &self.team {
            Some(team) => ("team =", team.as_str().into()),
            None => (if needs_teams { "team <>" } else { "team =" }, ALL.into()),
        });
        conditions.push(match &self.model {
            Some(model) => ("model =", model.as_str().into()),
            None => (if needs_teams || split == Some(Split::Model) { "model <>" } else { "model =" }, ALL.into()),
        });
        conditions.extend(self.band.as_deref().map(|band| ("band =", band.into())));
        let texts = Vec::from_iter(conditions.iter().zip(1..).map(|((text, _), number)| format!("{text} ${number}")));
        (texts.join(" AND "), conditions.into_iter().map(|(_, value)| value).collect())
    }
}

impl Store {
    pub(crate) async fn add_traffic(&self, rows: &BTreeMap<RowKey, Sums>) -> Result<(), StoreError> {
        let mut cells = Vec::new();
        for (RowKey { at, step, series }, sums) in rows {
            let [team, band, model] = [&series.team, &series.band, &series.model].map(|name| Cell::from(name.as_str()));
            cells.extend([(*step).into(), team, (*at).into(), band, model]);
            cells.extend(sums.values().into_iter().map(Cell::from));
        }
        let columns = Vec::from_iter(KEY.into_iter().chain(SUMS.iter().map(String::as_str)));
        let additions = Vec::from_iter(SUMS.iter().map(|sum| format!("{sum} = traffic.{sum} + excluded.{sum}")));
        let on_conflict = format!("ON CONFLICT ({}) DO UPDATE SET {}", KEY.join(", "), additions.join(", "));
        let mut transaction = self.begin().await?;
        insert(&mut transaction, "traffic", &columns, cells, &on_conflict).await?;
        Ok(transaction.commit().await?)
    }

    /// Returns the sums for each time step, by the step's start.
    pub(crate) async fn traffic_over_time(&self, filter: &TrafficFilter) -> Result<BTreeMap<Millis, Sums>, StoreError> {
        let groups = self.traffic_groups(filter, None).await?.into_iter();
        Ok(groups.filter_map(|(group, sums)| Some((group.number()?, sums))).collect())
    }

    pub(crate) async fn traffic_by(
        &self,
        filter: &TrafficFilter,
        split: Split,
    ) -> Result<Vec<(String, Sums)>, StoreError> {
        let groups = self.traffic_groups(filter, Some(split)).await?.into_iter().filter(|(_, sums)| sums.requests > 0);
        Ok(groups.filter_map(|(group, sums)| Some((group.into_text()?, sums))).collect())
    }

    /// Deletes a few of the oldest expired steps. Returns whether there may be more to delete.
    pub(crate) async fn prune_traffic(&self, now: Millis) -> Result<bool, StoreError> {
        let sql = "DELETE FROM traffic WHERE step = $1 AND at < $2 \
                   AND at < (SELECT MIN(at) FROM traffic WHERE step = $1) + 5 * $1";
        let mut deleted = 0;
        for resolution in RESOLUTIONS {
            let delete = sqlx::query(sql).bind(resolution.step).bind(now - resolution.kept_for);
            deleted += delete.execute(&self.pools.writers()).await?.rows_affected();
        }
        Ok(deleted > 0)
    }

    /// Sums the traffic by `split`, or by time if `split` is `None`.
    async fn traffic_groups(
        &self,
        filter: &TrafficFilter,
        split: Option<Split>,
    ) -> Result<Vec<(Cell, Sums)>, StoreError> {
        let (clause, values) = filter.clause(split);
        let group = split.map_or("at", Split::name);
        let sums = Vec::from_iter(SUMS.iter().map(|sum| format!("CAST(SUM({sum}) AS BIGINT)"))).join(", ");
        let rows = self.rows(format!("SELECT {group}, {sums} FROM traffic WHERE {clause} GROUP BY 1"), values).await?;
        let read = |row: Vec<Cell>| {
            let (group, values) = row.split_first()?;
            let mut sums = Sums::default();
            sums.add(values.iter().map(|cell| cell.number().unwrap_or(0)));
            Some((group.clone(), sums))
        };
        Ok(rows.into_iter().filter_map(read).collect())
    }
}
