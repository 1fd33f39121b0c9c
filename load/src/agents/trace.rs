//! Conversations of coding agents, read from a recording or generated.

use std::time::Duration;

use fastrand::Rng;
use serde::Deserialize;

pub const BLOCK_TOKENS: u32 = 64;
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const GENERATED_CONVERSATIONS: usize = 400;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("line {line} is not a conversation: {error}")]
    Malformed { line: usize, error: serde_json::Error },
    #[error("it has no conversation whose turns all fit in {0} tokens")]
    Empty(u32),
}

/// The conversations that agents replay.
#[derive(Debug)]
pub struct Trace {
    /// There is at least one, and none is empty.
    pub(super) conversations: Vec<Vec<RecordedTurn>>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct RecordedTurn {
    pub(super) pause: Duration,
    /// 0 for the main agent.
    pub(super) subagent: usize,
    pub(super) prompt_tokens: u32,
    pub(super) output_tokens: u32,
    /// The prompt's whole blocks, as runs of a first id and a count.
    runs: Vec<(u32, u32)>,
}

/// A conversation, a request, or a subagent with its requests.
#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    requests: Vec<Entry>,
    #[serde(rename = "in")]
    prompt_tokens: Option<u32>,
    #[serde(rename = "out", default)]
    output_tokens: u32,
    think_time: Option<f64>,
    #[serde(default)]
    runs: Vec<(u32, u32)>,
}

impl RecordedTurn {
    /// The prompt's block ids. Blocks that the recording omits, such as a partial last one, get ids from the prompt's length.
    pub(super) fn blocks(&self) -> impl Iterator<Item = u64> {
        let named =
            self.runs.iter().flat_map(|(first, count)| u64::from(*first)..u64::from(*first) + u64::from(*count));
        let unnamed = u64::from(self.prompt_tokens) << 32..;
        named.chain(unnamed).take(self.prompt_tokens.div_ceil(BLOCK_TOKENS) as usize)
    }

    fn fits(&self, max_tokens: u32) -> bool {
        self.prompt_tokens.saturating_add(self.output_tokens) <= max_tokens
    }
}

impl Entry {
    /// A subagent's turns take their place among the main agent's, which waits for them.
    fn flatten_into(self, subagent: usize, turns: &mut Vec<RecordedTurn>) {
        for entry in self.requests {
            let Some(prompt_tokens) = entry.prompt_tokens else {
                entry.flatten_into(turns.len() + 1, turns);
                continue;
            };
            let pause = entry.think_time.unwrap_or(0.0).clamp(0.0, LONGEST_PAUSE.as_secs_f64());
            turns.push(RecordedTurn {
                pause: Duration::from_secs_f64(pause),
                subagent,
                prompt_tokens,
                output_tokens: entry.output_tokens.max(1),
                runs: entry.runs,
            });
        }
    }
}

impl Trace {
    /// Takes a conversation on each line, and leaves out those that grow beyond `max_tokens`.
    pub fn read(text: &str, max_tokens: u32) -> Result<Self, TraceError> {
        let mut conversations = Vec::new();
        for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
            let entry: Entry =
                serde_json::from_str(line).map_err(|error| TraceError::Malformed { line: index + 1, error })?;
            let mut turns = Vec::new();
            entry.flatten_into(0, &mut turns);
            if !turns.is_empty() && turns.iter().all(|turn| turn.fits(max_tokens)) {
                conversations.push(turns);
            }
        }
        if conversations.is_empty() { Err(TraceError::Empty(max_tokens)) } else { Ok(Self { conversations }) }
    }

    /// Conversations that begin at a twelfth of `max_tokens`, and grow by a tool's result in each turn.
    pub fn generate(max_tokens: u32) -> Self {
        let mut rng = Rng::with_seed(1);
        Self {
            conversations: (0..GENERATED_CONVERSATIONS).map(|_| generate_conversation(max_tokens, &mut rng)).collect(),
        }
    }

    pub(super) fn turn_count(&self) -> usize {
        self.conversations.iter().map(Vec::len).sum()
    }

    /// The conversation that has turn number `turn` of the whole trace, and the turn's place in it.
    pub(super) fn locate(&self, mut turn: usize) -> (usize, usize) {
        for (index, conversation) in self.conversations.iter().enumerate() {
            match turn.checked_sub(conversation.len()) {
                Some(later) => turn = later,
                None => return (index, turn),
            }
        }
        (0, 0)
    }
}

fn generate_conversation(max_tokens: u32, rng: &mut Rng) -> Vec<RecordedTurn> {
    let last_tokens = rng.u32(max_tokens / 4..=max_tokens * 3 / 4);
    let mut prompt_tokens = max_tokens / 12;
    let mut turns = Vec::new();
    while prompt_tokens <= last_tokens {
        let output_tokens = (log_normal(250.0, 1.0, rng) as u32).clamp(1, (max_tokens / 4).max(1));
        let pause = Duration::from_secs_f64(log_normal(13.0, 1.6, rng)).min(LONGEST_PAUSE);
        let runs = vec![(0, prompt_tokens / BLOCK_TOKENS)];
        turns.push(RecordedTurn { pause, subagent: 0, prompt_tokens, output_tokens, runs });
        prompt_tokens = prompt_tokens.saturating_add(output_tokens).saturating_add(log_normal(500.0, 1.4, rng) as u32);
    }
    turns
}

fn log_normal(median: f64, sigma: f64, rng: &mut Rng) -> f64 {
    let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
    median * (sigma * normal).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONVERSATION: &str = r#"{"id": "a", "requests": [{"in": 130, "out": 5, "runs": [[1, 2]], "think_time": 900},
        {"subagent": "Explore", "requests": [{"in": 64, "out": 0, "runs": [[9, 1]]}]},
        {"in": 200, "out": 5, "runs": [[1, 1], [4, 2]], "think_time": 2.5}]}"#;

    #[test]
    fn a_recording_gives_each_turn_its_blocks_its_pause_and_its_agent() {
        let trace = Trace::read(&format!("{}\r\n\r\n", CONVERSATION.replace('\n', "")), 205).unwrap();
        let turns = trace.conversations[0].iter();
        let seen = turns.map(|turn| (turn.pause.as_secs_f64(), turn.subagent, Vec::from_iter(turn.blocks())));
        assert_eq!(
            Vec::from_iter(seen),
            [(300.0, 0, vec![1, 2, 130 << 32]), (0.0, 2, vec![9]), (2.5, 0, vec![1, 4, 5, 200 << 32])]
        );
    }

    #[test]
    fn a_file_that_cannot_be_replayed_says_why() {
        let error = |text: &str| Trace::read(text, 204).unwrap_err().to_string();
        assert!(error(&CONVERSATION.replace('\n', "")).contains("fit in 204 tokens"));
        assert!(error("{}\nid,tokens").starts_with("line 2 is not a conversation"));
    }

    #[test]
    fn generated_turns_fit_and_repeat_the_prompt_before_them() {
        for conversation in Trace::generate(32_768).conversations {
            assert!(conversation.iter().all(|turn| turn.fits(32_768)));
            assert!(conversation.is_sorted_by_key(|turn| turn.runs[0]));
        }
    }
}
