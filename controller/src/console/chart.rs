//! Line charts, drawn on the server. The drawing stretches to any width, so its labels are outside it.

use std::fmt::Write;

use super::words::or_nothing;

/// Both ways.
const SIZE: f64 = 1000.0;

pub(super) struct Chart {
    pub(super) title: &'static str,
    pub(super) lines: Vec<Line>,
    /// From the top down.
    pub(super) levels: [String; 3],
    /// Under its left and its right end.
    pub(super) ends: [String; 2],
}

pub(super) struct Line {
    pub(super) label: &'static str,
    pub(super) latest: String,
    /// An SVG path.
    pub(super) path: String,
}

impl Chart {
    /// A line has a gap where its value is `None`.
    pub(super) fn new(
        title: &'static str,
        series: Vec<(&'static str, Vec<Option<f64>>)>,
        words: fn(f64) -> String,
        ends: [String; 2],
    ) -> Self {
        let top = round_up(series.iter().flat_map(|(_, values)| values).flatten().copied().fold(0.0, f64::max));
        let line = |(label, values): (_, Vec<Option<f64>>)| Line {
            label,
            latest: or_nothing(values.last().copied().flatten().map(words)),
            path: path(&values, top),
        };
        Self { title, levels: [top, top / 2.0, 0.0].map(words), lines: series.into_iter().map(line).collect(), ends }
    }
}

/// To a figure whose half is round too.
fn round_up(value: f64) -> f64 {
    if value <= 0.0 {
        return 1.0;
    }
    let power = 10_f64.powf(value.log10().floor());
    [1.0, 2.0, 4.0, 6.0, 8.0].map(|step| step * power).into_iter().find(|top| *top >= value).unwrap_or(10.0 * power)
}

fn path(values: &[Option<f64>], top: f64) -> String {
    let (mut path, mut is_drawing) = (String::new(), false);
    let step = SIZE / values.len().saturating_sub(1).max(1) as f64;
    for (index, value) in values.iter().enumerate() {
        if let Some(value) = value {
            let (x, y) = (index as f64 * step, SIZE * (1.0 - value / top));
            // A line of no length shows a value that stands alone as a dot.
            let _ = if is_drawing { write!(path, "L{x:.0} {y:.0}") } else { write!(path, "M{x:.0} {y:.0}h0") };
        }
        is_drawing = value.is_some();
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_breaks_where_nothing_is_known_and_fits_under_a_round_top() {
        let values = vec![Some(0.0), Some(30.0), None, Some(10.0), None];
        let chart = Chart::new("", vec![("", values)], |value| value.to_string(), Default::default());
        assert_eq!(chart.levels, ["40", "20", "0"]);
        assert_eq!((&*chart.lines[0].path, &*chart.lines[0].latest), ("M0 1000h0L250 250M750 750h0", "–"));
    }
}
