//! Usage as a CSV file, for any period and grouping.

use axum::{Extension, extract::Query, response::IntoResponse};
use http::header;
use llmgw_controller_core::{
    api::{Interval, ReportQuery},
    csv,
};
use llmgw_tenancy::{Level, Millis, Period};
use serde::Deserialize;

use super::{ContextExtension, authorize_path, non_empty, parse_time_field};
use crate::{
    console::{
        blocks::{Field, Form},
        formatting::date,
        page::PageResult,
    },
    error::ApiError,
    handler::Params,
    state::tenants::now,
    store::Filter,
    tenancy::usage_rows,
};

const NONE: &str = "none";
const LEVELS: [(&str, &str); 5] = [
    ("team", "Team"),
    ("project", "Project or person"),
    ("key", "Key"),
    ("org", "Organisation"),
    (NONE, "All together"),
];
const INTERVALS: [(&str, &str); 4] = [("day", "Day"), ("hour", "Hour"), ("month", "Month"), (NONE, "The whole period")];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::console) struct ExportForm {
    under: String,
    /// The first and the last day, both inclusive.
    first: String,
    last: String,
    level: String,
    interval: String,
    models: String,
    labels: String,
}

/// The CSV download form. `from` and `to` are the time range of the usage page that shows the form.
pub(super) fn form(under: &str, level: Level, from: Millis, to: Millis) -> Form {
    let day = |name, label, at| Field { is_required: true, ..Field::text(name, label, &date(at)).of_kind("date") };
    let fields = vec![
        Field::hidden("under", under),
        day("first", "First day (UTC)", from),
        day("last", "Last day (UTC)", to - 1),
        Field::choice("level", "A row for each", level.name(), LEVELS),
        Field::choice("interval", "And for each", "day", INTERVALS),
        Field::choice("models", "Models", "apart", [("apart", "Apart"), (NONE, "Together")]),
        Field::choice("labels", "Also split by", NONE, [(NONE, "Nothing"), ("user", "End user"), ("tag", "Tag")]),
    ];
    Form { title: Some("Download"), action: Some("/console/usage.csv"), submit: "Download CSV", ..Form::filter(fields) }
}

pub(in crate::console) async fn download(
    Extension(context): ContextExtension,
    query: Params<ExportForm>,
) -> PageResult {
    let Query(form) = query?;
    let from = Period::Day.start(parse_time_field(&form.first)?.unwrap_or(Period::Month.start(now())));
    let to = Period::Day.end(parse_time_field(&form.last)?.unwrap_or_else(now));
    if from >= to {
        return Err(ApiError::Invalid("the first day must not be after the last").into());
    }
    let filter = Filter { from, to, under: authorize_path(&context, &form.under)?, model: None };
    let groups = ReportQuery {
        level: chosen::<Level>(&form.level)?,
        period: chosen::<Interval>(&form.interval)?,
        by_model: form.models == "apart",
        by_user: form.labels == "user",
        by_tag: form.labels == "tag",
        ..ReportQuery::default()
    };
    let text = csv::render(&groups.usage_columns(), &usage_rows(&context.hub.tenants, &filter, &groups).await?);
    let disposition = format!("attachment; filename=\"llmgw-usage-{}-to-{}.csv\"", date(from), date(to - 1));
    Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8".into()), (header::CONTENT_DISPOSITION, disposition)], text)
        .into_response())
}

fn chosen<T: serde::de::DeserializeOwned>(choice: &str) -> Result<Option<T>, ApiError> {
    let choice = non_empty(choice).filter(|choice| choice != NONE);
    choice
        .map(|choice| serde_json::from_value(choice.into()))
        .transpose()
        .map_err(|error| ApiError::InvalidInput(error.to_string()))
}
