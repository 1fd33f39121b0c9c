//! Formats numbers, times and URLs for the console.

use llmgw_tenancy::{Amount, Millis};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub(super) const NOTHING: &str = "–";
pub(super) const UNKNOWN: &str = "Unknown";
const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');

/// Builds a URL with a query string. Parameters with empty values are left out.
pub(super) fn url(path: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    let pairs = Vec::from_iter(given.map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, IN_QUERY))));
    if pairs.is_empty() { path.into() } else { format!("{path}?{}", pairs.join("&")) }
}

pub(super) fn or_nothing(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| NOTHING.into())
}

/// Formats an integer with commas between thousands.
pub(super) fn count(number: impl ToString) -> String {
    let digits = Vec::from_iter(number.to_string().chars());
    Vec::from_iter(digits.rchunks(3).rev().map(String::from_iter)).join(",")
}

/// Formats two counts as in `3 of 1,000`.
pub(super) fn part_of(part: usize, whole: usize) -> String {
    format!("{} of {}", count(part), count(whole))
}

/// Formats a number to about three significant digits.
pub(super) fn rate(value: f64) -> String {
    let trimmed = |text: String| text.trim_end_matches('0').trim_end_matches('.').to_owned();
    match value {
        ..1.0 => trimmed(format!("{value:.2}")),
        ..100.0 => trimmed(format!("{value:.1}")),
        _ => count(value.round()),
    }
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

pub(super) fn latency(millis: f64) -> String {
    if millis < 1000.0 { format!("{millis:.0} ms") } else { format!("{} s", rate(millis / 1000.0)) }
}

/// Rounds an amount to hundredths, or to two significant digits if it is small.
pub(super) fn money(Amount(micros): Amount) -> String {
    let step = 10_i64.pow(micros.checked_ilog10().unwrap_or(0).saturating_sub(1).min(4));
    exact_money(Amount(micros.saturating_add(step / 2) / step * step))
}

pub(super) fn exact_money(amount: Amount) -> String {
    let text = amount.to_string();
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    format!("{}.{fraction:0<2}", count(whole))
}

pub(super) fn time(at: Millis) -> String {
    or_nothing(llmgw_tenancy::instant(at).map(|text| text.replace('T', " ").replace('Z', " UTC")))
}

pub(super) fn date(at: Millis) -> String {
    time(at).chars().take("2000-01-01".len()).collect()
}

/// Formats a time as the value of a `datetime-local` input.
pub(super) fn field_time(at: Millis) -> String {
    llmgw_tenancy::instant(at).unwrap_or_default().chars().take("2000-01-01T00:00".len()).collect()
}

pub(super) fn ago(at: Millis, now: Millis) -> String {
    match now.saturating_sub(at) / 60_000 {
        ..1 => "just now".into(),
        minutes @ ..120 => format!("{minutes} min ago"),
        minutes @ ..2880 => format!("{} h ago", minutes / 60),
        minutes => format!("{} days ago", minutes / 1440),
    }
}

/// Turns an error message into a sentence, with a capital letter and a full stop.
pub(super) fn sentence(text: &str) -> String {
    let mut letters = text.trim_end_matches('.').chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_amounts_stay_visible_and_large_ones_readable() {
        let shown = [0, 17, 56_772, 990_000, 1_234_567_890].map(|micros| money(Amount(micros)));
        assert_eq!(shown, ["0.00", "0.000017", "0.057", "0.99", "1,234.57"]);
        assert_eq!([0.0, 0.254, 10.0, 12.34, 12_345.6].map(rate), ["0", "0.25", "10", "12.3", "12,346"]);
        assert_eq!(url("/p", &[("a", "x&y=<z> é/"), ("b", "")]), "/p?a=x%26y%3D%3Cz%3E%20%C3%A9/");
    }
}
