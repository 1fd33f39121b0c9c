//! Why an operator's command cannot be carried out.

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AdminError {
    #[error("no node is named `{0}`")]
    UnknownNode(String),
    #[error("no model is named `{0}`")]
    UnknownModel(String),
    #[error("no replica is named `{0}`")]
    UnknownReplica(String),
    #[error("replica `{0}` has no rank {1}")]
    UnknownRank(String, usize),
    #[error("node `{0}` is connected; drain it and stop its agent first")]
    NodeConnected(String),
    #[error("model `{0}` has no profiles, so llmgw runs none of its engines")]
    NothingToRestart(String),
    #[error("the controller has just started, and is waiting for agents; try again shortly")]
    Settling,
    #[error("{0}")]
    UnknownProfile(String),
    #[error("profile `{0}` has not been measured")]
    NotMeasured(String),
    #[error("the measurement cannot be applied: {0}")]
    Unusable(String),
    #[error("model `{0}` is being measured already")]
    BenchRunning(String),
    #[error("{0}")]
    NoBenchTarget(String),
}
