use crate::{Limits, Millis, Path, secret::Hash};

/// Random, positive and never used again, so a scope that is deleted and made anew starts afresh.
pub type ScopeId = i64;

/// An org, a team, a project or a key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scope {
    pub id: ScopeId,
    pub parent: Option<ScopeId>,
    pub path: Path,
    pub limits: Limits,
    pub expires_at: Option<Millis>,
    /// A key's, newest last. There are two while a rotation overlaps, and none until its link is claimed.
    pub secrets: Vec<Secret>,
    /// No key below it works. Set on the project of an account that is suspended.
    pub is_suspended: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Secret {
    pub hash: Hash,
    /// Its first characters, by which people tell it from others.
    pub prefix: String,
    pub expires_at: Option<Millis>,
}
