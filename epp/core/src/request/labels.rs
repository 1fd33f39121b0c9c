//! The end user and the tags of a request, by which its usage can be split.

use llmgw_tenancy::labels;
use serde_json::Value;

use super::Request;
use crate::{Api, Error};

/// A field that is longer than this cannot be a user's name, so it is not parsed.
const MAX_FIELD_BYTES: usize = 4096;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Labels {
    /// Empty if the client has named no end user.
    pub end_user: String,
    /// Sorted, without duplicates.
    pub tags: Vec<String>,
}

impl Labels {
    pub(super) fn read_header(&mut self, name: &str, value: &str) -> Result<(), Error> {
        if name == "x-llmgw-user" {
            self.end_user = labels::end_user(value);
            return Ok(());
        }
        let listed = value.split(',').map(str::trim).filter(|tag| !tag.is_empty());
        let tags = Vec::from_iter(self.tags.iter().map(String::as_str).chain(listed));
        if !labels::are_tags(&tags) {
            return Err(Error::InvalidTags);
        }
        self.tags = tags.into_iter().map(Into::into).collect();
        Ok(())
    }

    /// Adds the tags of the request's key, and the user in its body unless a header has named one.
    pub fn complete<'a>(&mut self, request: &Request, key_tags: impl Iterator<Item = &'a String>) {
        self.tags.extend(key_tags.cloned());
        self.tags.sort();
        self.tags.dedup();
        if self.end_user.is_empty() {
            self.end_user = labels::end_user(&user_in(request).unwrap_or_default());
        }
    }
}

fn user_in(request: &Request) -> Option<String> {
    let field = |name| {
        let json = request.field(name).filter(|json| json.len() <= MAX_FIELD_BYTES)?;
        serde_json::from_str::<Value>(json).ok()
    };
    if request.api == Api::Messages {
        return field("metadata")?["user_id"].as_str().map(without_session);
    }
    ["safety_identifier", "user"].into_iter().find_map(|name| Some(field(name)?.as_str()?.to_owned()))
}

/// Removes the session id that Claude Code puts into `user_id`. Otherwise each session would count as a separate user.
fn without_session(user_id: &str) -> String {
    let parts: Value = serde_json::from_str(user_id).unwrap_or_default();
    let lasting =
        ["account_uuid", "device_id"].into_iter().find_map(|name| parts[name].as_str().filter(|id| !id.is_empty()));
    let before_session = user_id.split_once("_session_").filter(|_| user_id.starts_with("user_"));
    lasting.or(before_session.map(|(user, _)| user)).unwrap_or(user_id).into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_end_user_is_found_in_each_apis_field_without_a_session() {
        let claude = json!({"device_id": "laptop", "account_uuid": "", "session_id": "1"}).to_string();
        for (api, mut body, expected) in [
            (Api::Chat, json!({"user": " ann\n\u{e9} "}), "ann \u{e9}".to_owned()),
            (Api::Responses, json!({"user": "old", "safety_identifier": "new"}), "new".into()),
            (Api::Embeddings, json!({"user": "é".repeat(100)}), "é".repeat(64)),
            (Api::Chat, json!({"user": 7}), String::new()),
            (Api::Messages, json!({"metadata": {"user_id": claude}}), "laptop".into()),
            (Api::Messages, json!({"metadata": {"user_id": "user_ab_account__session_1"}}), "user_ab_account_".into()),
            (Api::Messages, json!({"metadata": []}), String::new()),
        ] {
            body["model"] = "m".into();
            let mut labels = Labels::default();
            labels.complete(&Request::read(api, body.to_string().into(), &[]).unwrap(), [].iter());
            assert_eq!(labels.end_user, expected);
        }
    }
}
