//! Adds up what an engine reports of a response, and fills the gaps with estimates.

use super::{ExpectedResponse, Usage, counts::Counts, output::Output};
use crate::request::AUDIO_TOKENS_PER_SECOND;

/// What is known of a whole response, or of one of its sequences.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    reported: Counts,
    seen: Output,
    /// The value of `seen` when the engine last reported an output count.
    seen_at_report: Output,
}

impl Tally {
    fn report(&mut self, counts: Counts) {
        self.reported.update(counts);
        if counts.covers_output() {
            self.seen_at_report = self.seen;
        }
    }

    /// Returns the output tokens, and whether the number is exact rather than partly estimated.
    fn output(&self, is_complete: bool) -> (u64, bool) {
        let reported = self.reported.output_tokens().unwrap_or(0);
        let unreported = (self.seen - self.seen_at_report).tokens();
        // A count that is missing or came before any output, as in Anthropic's `message_start`, is provisional.
        if reported == 0 || self.seen_at_report.pieces == 0 {
            (reported.max(self.seen.tokens()), self.seen.pieces == 0)
        } else if is_complete && unreported == 0 {
            (reported, true)
        } else {
            (self.seen.pieces.max(reported + unreported), false)
        }
    }
}

/// Counts the tokens of one response.
#[derive(Debug)]
pub(super) struct Meter {
    whole: Tally,
    /// Empty for a response with one sequence.
    sequences: Vec<Tally>,
    /// The engine reports a final count, prompt included, for each sequence and no total. llama.cpp does this.
    counts_each_sequence: bool,
    /// The sequence that finished last. With `counts_each_sequence`, a count without a choice belongs to it.
    last_finished: Option<usize>,
    finished: u32,
    expected_sequences: u32,
    is_provider: bool,
}

impl Meter {
    pub(super) fn new(expected: &ExpectedResponse) -> Self {
        let apart = if expected.sequences > 1 && expected.api.generates() { expected.sequences } else { 0 };
        Self {
            whole: Tally::default(),
            sequences: vec![Tally::default(); apart as usize],
            counts_each_sequence: expected.counts_each_sequence,
            last_finished: None,
            finished: 0,
            expected_sequences: expected.sequences,
            is_provider: expected.is_provider,
        }
    }

    pub(super) fn saw_output(&mut self, choice: usize, output: Output) {
        self.whole.seen += output;
        if let Some(sequence) = self.sequences.get_mut(choice) {
            sequence.seen += output;
        }
    }

    /// Records output that is not attributed to one sequence.
    pub(super) fn saw_text(&mut self, output: Output) {
        self.whole.seen += output;
    }

    pub(super) fn saw_finish(&mut self, choice: usize) {
        self.last_finished = Some(choice);
        self.finished = self.finished.saturating_add(1);
    }

    /// Called when the response turns out to come from llama.cpp.
    pub(super) fn expect_count_for_each_sequence(&mut self) {
        self.counts_each_sequence = true;
    }

    /// Records counts that the engine reported. Counts that came with a `choice` belong to that sequence, except that a
    /// provider's counts always cover the whole response.
    pub(super) fn report(&mut self, choice: Option<usize>, counts: Counts) {
        if self.sequences.is_empty() || self.is_provider {
            return self.whole.report(counts);
        }
        // A count that arrives between the ends of two sequences cannot be the total.
        self.counts_each_sequence |= choice.is_none() && (1..self.expected_sequences).contains(&self.finished);
        let sequence = choice.or(self.last_finished.filter(|_| self.counts_each_sequence));
        let tally = sequence.and_then(|index| self.sequences.get_mut(index)).unwrap_or(&mut self.whole);
        tally.report(counts);
    }

    pub(super) fn counts_each_sequence(&self) -> bool {
        self.counts_each_sequence && !self.sequences.is_empty()
    }

    pub(super) fn finished(&self) -> u32 {
        self.finished
    }

    pub(super) fn have_all_finished(&self) -> bool {
        self.finished >= self.expected_sequences
    }

    pub(super) fn has_output(&self) -> bool {
        self.whole.seen.pieces > 0
    }

    pub(super) fn output_so_far(&self) -> u64 {
        let of_sequences: u64 = self.sequences.iter().map(|sequence| sequence.output(false).0).sum();
        of_sequences.max(self.whole.output(false).0)
    }

    pub(super) fn usage(&self, expected: &ExpectedResponse, is_complete: bool) -> Usage {
        if !expected.api.runs_model() {
            return Usage::default();
        }
        if expected.api.takes_audio() {
            let counted = self.whole.reported.audio_seconds().map(|seconds| seconds.max(1) * AUDIO_TOKENS_PER_SECOND);
            let prompt = counted.unwrap_or(expected.prompt_tokens);
            return Usage { prompt, estimated: counted.is_none(), ..Usage::default() };
        }
        let is_apart =
            self.whole.reported.is_empty() && self.sequences.iter().any(|sequence| !sequence.reported.is_empty());
        let counted =
            if is_apart { self.sum_of_sequences(expected, is_complete) } else { self.of_whole(expected, is_complete) };
        let prompt = counted.prompt.unwrap_or(expected.prompt_tokens);
        let estimated = !is_complete || counted.prompt.is_none() || !counted.is_exact;
        // Cached tokens are not estimated if the engine's final count has none.
        let is_guessed = (!is_complete || counted.prompt.is_none()) && expected.cached_share > 0.0;
        let guessed_cached = is_guessed.then(|| (prompt as f64 * expected.cached_share).round() as u64);
        let cached = expected.cached_at_prefill.or(counted.cached).or(guessed_cached);
        Usage {
            prompt,
            cached: cached.map(|cached| cached.min(prompt)),
            completion: counted.output,
            cache_write_premium: if self.is_provider { self.whole.reported.cache_write_premium() } else { 0 },
            estimated,
        }
    }

    fn of_whole(&self, expected: &ExpectedResponse, is_complete: bool) -> Counted {
        let reported = self.whole.reported;
        let cached = reported.cached_tokens();
        if !expected.api.generates() {
            return Counted { prompt: reported.all_input_tokens(), cached, output: 0, is_exact: true };
        }
        // A request that only scores its prompt gets that prompt back as its text.
        let is_echo = expected.max_output == 0 && reported.output_tokens() == Some(0);
        let (output, is_exact) = if is_echo { (0, true) } else { self.whole.output(is_complete) };
        Counted { prompt: reported.prompt_tokens(), cached, output, is_exact }
    }

    fn sum_of_sequences(&self, expected: &ExpectedResponse, is_complete: bool) -> Counted {
        let mut sum = Counted { prompt: None, cached: None, output: 0, is_exact: true };
        for sequence in &self.sequences {
            let (output, is_exact) = sequence.output(is_complete);
            sum.output += output;
            sum.is_exact &= is_exact;
        }
        // llama.cpp counts the prompt for each sequence. Other engines process it once for all its choices.
        let choices =
            if self.counts_each_sequence { 1 } else { self.sequences.len() / expected.prompts.max(1) as usize };
        for siblings in self.sequences.chunks(choices.max(1)) {
            match siblings.iter().map(|sequence| sequence.reported).find(|counts| counts.prompt_tokens().is_some()) {
                Some(counts) => {
                    sum.prompt = add(sum.prompt, counts.prompt_tokens());
                    sum.cached = add(sum.cached, counts.cached_tokens());
                }
                None if is_complete => {
                    sum.prompt = add(sum.prompt, Some(expected.prompt_tokens / expected.prompts.max(1)));
                    sum.is_exact = false;
                }
                None => {}
            }
        }
        if !sum.is_exact {
            sum.output = sum.output.max(self.whole.seen.tokens());
        }
        sum
    }
}

struct Counted {
    prompt: Option<u64>,
    cached: Option<u64>,
    output: u64,
    is_exact: bool,
}

fn add(sum: Option<u64>, more: Option<u64>) -> Option<u64> {
    more.map(|more| more + sum.unwrap_or(0)).or(sum)
}
