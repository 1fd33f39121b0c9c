//! Turns the answers of LiteLLM's `/key/list`, `/team/list`, `/user/list` and `/organization/list` into a tenancy tree.
//!
//! A team's key becomes `ORG/TEAM/USER/KEY`. A user's own key goes into a team of that user's name.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use llmgw_tenancy::{Limits, Millis, Path, secret::Hash};
use serde_json::Value;

use super::{ModelGroups, limits::limits_of};
use crate::tenancy::{ImportedKey, ImportedScope};

/// LiteLLM's web UI creates its session keys in this team.
const DASHBOARD_TEAM: &str = "litellm-dashboard";
const DEFAULT_NAME: &str = "default";
/// This leaves room for the suffix that tells equal names apart.
const MAX_NAME_CHARS: usize = 54;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("{file} is not JSON: {error}")]
    Json { file: String, error: serde_json::Error },
    #[error("{0} is none of LiteLLM's lists of keys, teams, users or organizations")]
    Unknown(String),
    #[error("{0} has only the keys' hashes; export them with /key/list?return_full_object=true")]
    BareHashes(String),
    #[error("the key `{key}` belongs to the team `{team}`, whose limits would be lost; add the answer of /team/list")]
    MissingTeam { key: String, team: String },
    #[error("the key `{0}` has a `token` that is no SHA-256 hash, or an `expires` that is no time")]
    Damaged(String),
    #[error("{0}")]
    Name(String),
}

#[derive(Debug, Default)]
pub struct KeyImport {
    /// Parents first.
    pub scopes: Vec<ImportedScope>,
    pub notes: Vec<String>,
}

/// Builds the scopes to import. `files` holds each file's name and text, which may contain several pages. Teams and
/// keys that have no LiteLLM organization go into `org`.
pub fn read_key_exports(
    files: &[(String, String)],
    org: &Path,
    groups: &ModelGroups,
    now: Millis,
) -> Result<KeyImport, ExportError> {
    let mut rows = Rows::default();
    for (file, text) in files {
        rows.add_file(file, text)?;
    }
    let mut tree = TreeBuilder {
        rows: &rows,
        org,
        groups,
        paths: BTreeMap::new(),
        taken: BTreeSet::new(),
        import: KeyImport::default(),
    };
    if rows.total_keys > rows.keys.len() {
        let found = rows.keys.len();
        let total = rows.total_keys;
        tree.import.notes.push(format!("the files have {found} of LiteLLM's {total} keys; export the other pages too"));
    }
    for team in rows.teams.values().filter(|team| team["blocked"] != true) {
        tree.team(team)?;
    }
    for key in rows.keys.values() {
        tree.add_key(key, now)?;
    }
    Ok(tree.import)
}

/// The rows of LiteLLM's exports, by id.
#[derive(Default)]
struct Rows {
    organizations: BTreeMap<String, Value>,
    teams: BTreeMap<String, Value>,
    users: BTreeMap<String, Value>,
    keys: BTreeMap<String, Value>,
    total_keys: usize,
}

impl Rows {
    fn add_file(&mut self, file: &str, text: &str) -> Result<(), ExportError> {
        let unknown = || ExportError::Unknown(file.into());
        if text.trim().is_empty() {
            return Err(unknown());
        }
        for page in serde_json::Deserializer::from_str(text).into_iter::<Value>() {
            let page = page.map_err(|error| ExportError::Json { file: file.into(), error })?;
            self.total_keys = self.total_keys.max(page["total_count"].as_u64().unwrap_or(0) as usize);
            let lists = [&page, &page["keys"], &page["teams"], &page["users"]];
            for row in lists.into_iter().find_map(Value::as_array).ok_or_else(unknown)? {
                if row.is_string() {
                    return Err(ExportError::BareHashes(file.into()));
                }
                self.add_row(row).ok_or_else(unknown)?;
            }
        }
        Ok(())
    }

    fn add_row(&mut self, row: &Value) -> Option<()> {
        let (rows, id) = if row.get("token").is_some() {
            (&mut self.keys, "token")
        } else if row.get("team_alias").is_some() || row.get("members_with_roles").is_some() {
            (&mut self.teams, "team_id")
        } else if row.get("organization_alias").is_some() {
            (&mut self.organizations, "organization_id")
        } else {
            (&mut self.users, "user_id")
        };
        rows.insert(row[id].as_str()?.into(), row.clone());
        Some(())
    }
}

struct TreeBuilder<'a> {
    rows: &'a Rows,
    org: &'a Path,
    groups: &'a ModelGroups,
    /// The path of each scope added so far, by its parent's path and its LiteLLM id.
    paths: BTreeMap<(Option<Path>, String), Path>,
    taken: BTreeSet<Path>,
    import: KeyImport,
}

impl TreeBuilder<'_> {
    fn add_key(&mut self, row: &Value, now: Millis) -> Result<(), ExportError> {
        let token = row["token"].as_str().unwrap_or_default();
        let name = text(row, "key_alias").map_or_else(|| format!("key-{token:.8}"), Into::into);
        let damaged = || ExportError::Damaged(name.clone());
        let sha256: Hash = hex::FromHex::from_hex(token).map_err(|_| damaged())?;
        let expires_at = text(row, "expires").map(|time| millis_of(time).ok_or_else(damaged)).transpose()?;
        let team_id = text(row, "team_id");
        let team = team_id.and_then(|id| self.rows.teams.get(id));
        let is_for_management = matches!(text(row, "key_type"), Some("management" | "read_only"));
        let reasons_to_skip = [
            (team_id == Some(DASHBOARD_TEAM), "it is a login to LiteLLM's own pages"),
            (row["blocked"] == true || !row["deleted_at"].is_null(), "it is blocked or deleted"),
            (team.is_some_and(|team| team["blocked"] == true), "its team is blocked"),
            (expires_at.is_some_and(|at| at <= now), "it has expired"),
            (is_for_management, "it may call no model"),
        ];
        if let Some((_, why)) = reasons_to_skip.into_iter().find(|(applies, _)| *applies) {
            self.import.notes.push(format!("the key `{name}` is left out: {why}"));
            return Ok(());
        }
        let project = match (team_id, team) {
            (Some(id), None) => return Err(ExportError::MissingTeam { key: name, team: id.into() }),
            (_, Some(team)) => self.member_project(team, text(row, "user_id"))?,
            (None, None) => self.personal_project(row)?,
        };
        self.scope(Some(project), token, &name, row)?;
        let prefix = text(row, "key_name").filter(|shown| shown.contains("...")).unwrap_or("sk-...").into();
        if let Some(added) = self.import.scopes.last_mut() {
            added.key = Some(ImportedKey { sha256, prefix, expires_at });
        }
        Ok(())
    }

    fn org_of(&mut self, row: &Value) -> Result<Path, ExportError> {
        let id = text(row, "organization_id").or(text(row, "org_id"));
        match id.and_then(|id| self.rows.organizations.get_key_value(id)) {
            Some((id, own)) => self.scope(None, id, text(own, "organization_alias").unwrap_or(id), own),
            None => {
                self.note_once(id.is_some(), "organizations' limits are not carried over without /organization/list");
                self.scope(None, "", self.org.name(), &Value::Null)
            }
        }
    }

    fn team(&mut self, row: &Value) -> Result<Path, ExportError> {
        let org = self.org_of(row)?;
        let id = row["team_id"].as_str().unwrap_or_default();
        self.scope(Some(org), id, text(row, "team_alias").unwrap_or(id), row)
    }

    /// Returns a user's project in a team, which has that user's limits within the team.
    fn member_project(&mut self, team: &Value, user_id: Option<&str>) -> Result<Path, ExportError> {
        let team_path = self.team(team)?;
        let mut memberships = team["team_memberships"].as_array().into_iter().flatten();
        let membership = memberships.find(|own| user_id.is_some_and(|id| own["user_id"] == id));
        let name = self.name_of_user(user_id);
        self.scope(Some(team_path), user_id.unwrap_or_default(), &name, membership.unwrap_or(&Value::Null))
    }

    fn personal_project(&mut self, key: &Value) -> Result<Path, ExportError> {
        let user_id = text(key, "user_id");
        let user = user_id.and_then(|id| self.rows.users.get(id));
        self.note_once(
            user_id.is_some() && user.is_none(),
            "users' own limits are not carried over without /user/list",
        );
        let org = self.org_of(key)?;
        let name = self.name_of_user(user_id);
        let id = format!("user {}", user_id.unwrap_or_default());
        let team = self.scope(Some(org), &id, &name, user.unwrap_or(&Value::Null))?;
        self.scope(Some(team), "", DEFAULT_NAME, &Value::Null)
    }

    fn name_of_user(&self, user_id: Option<&str>) -> String {
        let user = user_id.and_then(|id| self.rows.users.get(id));
        user.and_then(|user| text(user, "user_email")).or(user_id).unwrap_or(DEFAULT_NAME).into()
    }

    /// Returns the path of the scope whose LiteLLM id is `id`. The first call adds the scope, with the limits in `row`.
    fn scope(&mut self, parent: Option<Path>, id: &str, name: &str, row: &Value) -> Result<Path, ExportError> {
        let identity = (parent, id.to_owned());
        if let Some(path) = self.paths.get(&identity) {
            return Ok(path.clone());
        }
        let below = |name: &str| Path::below(identity.0.as_ref(), name).map_err(ExportError::Name);
        let mut path = below(&sanitized_name(name))?;
        if self.taken.contains(&path) {
            path = below(&format!("{}-{:08x}", path.name(), xxhash_rust::xxh3::xxh3_64(id.as_bytes()) as u32))?;
        }
        let (limits, notes) = limits_of(row, self.groups);
        // LiteLLM restricts access to external providers only through lists of models, so every imported org allows
        // them.
        let limits = Limits { allow_external: identity.0.is_none().then_some(true), ..limits };
        self.import.notes.extend(notes.into_iter().map(|note| format!("{path}: {note}")));
        self.note_once(
            limits.has_budget(),
            "budgets begin afresh; what was spent in their current period is not counted",
        );
        self.import.scopes.push(ImportedScope { path: path.clone(), limits, key: None });
        self.taken.insert(path.clone());
        self.paths.insert(identity, path.clone());
        Ok(path)
    }

    fn note_once(&mut self, applies: bool, note: &str) {
        if applies && !self.import.notes.iter().any(|earlier| earlier == note) {
            self.import.notes.push(note.into());
        }
    }
}

fn text<'a>(row: &'a Value, field: &str) -> Option<&'a str> {
    row[field].as_str().filter(|text| !text.trim().is_empty())
}

fn sanitized_name(name: &str) -> String {
    let is_kept = |c: char| c.is_alphanumeric() || (c.is_ascii_graphic() && c != '/') || c == ' ';
    let plain: String = name.trim().chars().take(MAX_NAME_CHARS).map(|c| if is_kept(c) { c } else { '-' }).collect();
    match plain.trim() {
        "" => DEFAULT_NAME.into(),
        trimmed => trimmed.into(),
    }
}

/// Parses a LiteLLM timestamp. One without a time zone is in UTC.
fn millis_of(time: &str) -> Option<Millis> {
    let in_utc = || Some(time.parse::<DateTime>().ok()?.to_zoned(TimeZone::UTC).ok()?.timestamp());
    time.parse::<Timestamp>().ok().or_else(in_utc).map(Timestamp::as_millisecond)
}
