//! End users and tags, by which usage can be split.

pub const TAG_RULE: &str = "there can be 8 tags, each of 1 to 63 letters, digits and `-_.:=/@`";
/// Stands for the end users or the tags that a team has beyond its share. No tag can have this name.
pub const OTHER: &str = "(other)";
/// Separates the tags of one request in storage.
pub const TAG_SEPARATOR: &str = ",";
const MAX_TAGS: usize = 8;
const MAX_TAG_CHARS: usize = 63;
const MAX_END_USER_BYTES: usize = 128;

pub fn are_tags(tags: &[impl AsRef<str>]) -> bool {
    let is_tag = |tag: &str| {
        (1..=MAX_TAG_CHARS).contains(&tag.chars().count())
            && tag.chars().all(|c| c.is_alphanumeric() || "-_.:=/@".contains(c))
    };
    tags.len() <= MAX_TAGS && tags.iter().all(|tag| is_tag(tag.as_ref()))
}

/// What is kept of a client's name for its user. Engines take any, so none is refused.
pub fn end_user(name: &str) -> String {
    let name = name.trim();
    name[..name.floor_char_boundary(MAX_END_USER_BYTES)].replace(char::is_control, " ")
}
