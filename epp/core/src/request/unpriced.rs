//! Finds the request fields and tools for which a provider charges in addition to tokens.

use crate::{
    Error,
    error::excerpt,
    json::{Cursor, Kind},
};

/// The fields that can cost extra, each with its free values. The last four are OpenRouter's, and choose other models
/// or add searches.
pub(super) const FIELDS: [(&str, &[&str]); 13] = [
    ("service_tier", &["\"auto\"", "\"default\"", "\"flex\"", "\"standard_only\""]),
    ("speed", &["\"standard\""]),
    ("inference_geo", &["\"global\""]),
    ("modalities", &["[\"text\"]"]),
    ("audio", &[]),
    ("web_search_options", &[]),
    ("search_parameters", &[]),
    ("container", &[]),
    ("mcp_servers", &[]),
    ("models", &[]),
    ("plugins", &[]),
    ("provider", &[]),
    ("route", &[]),
];
/// The type prefixes of tools that cost only tokens: the tools that the client runs, and remote MCP servers. A provider
/// charges for each call of any other tool.
const FREE_TOOLS: [&str; 11] = [
    "function",
    "custom",
    "namespace",
    "apply_patch",
    "local_shell",
    "tool_search",
    "bash_",
    "text_editor_",
    "computer",
    "memory_",
    "mcp",
];
/// Parsing stops after this many hosted tool types.
const MAX_TOOL_TYPES: usize = 64;

pub(super) fn is_free(value: &str, free_values: &[&str]) -> bool {
    let compact = value.replace(char::is_whitespace, "");
    matches!(&*compact, "null" | "[]") || free_values.contains(&&*compact)
}

/// The types of the tools in this list that a provider would run.
pub(super) fn hosted_tools(tools: &str) -> Vec<String> {
    let mut hosted = Vec::new();
    let mut read_member = |cursor: &mut Cursor<'_>, is_type: bool| -> Result<(), Error> {
        if !is_type || cursor.peek() != Kind::String {
            return cursor.skip();
        }
        let kind = excerpt(&cursor.string()?.decoded());
        if !FREE_TOOLS.iter().any(|start| kind.starts_with(start)) && !hosted.contains(&kind) {
            hosted.push(kind);
        }
        if hosted.len() > MAX_TOOL_TYPES { Err(Error::InvalidRequest("too many tools")) } else { Ok(()) }
    };
    // Errors are ignored here. The provider itself rejects a `tools` value that is not a list of objects.
    let _ = Cursor::new(tools).array(|tool| match tool.peek() {
        Kind::Object => tool.object(|cursor, key, _| read_member(cursor, key.decoded() == "type")),
        _ => tool.skip(),
    });
    hosted
}
