//! Plots as SVG, written to `docs/plots/`.

use std::fmt::Write;

use llmgw_testkit::tools;

use crate::measure::quantile;

const COLOURS: [&str; 5] = ["#7f7f7f", "#e69f00", "#009e73", "#0072b2", "#cc79a7"];
const LEFT: f64 = 60.0;
const WIDTH: f64 = 560.0;
const TOP: f64 = 40.0;
const HEIGHT: f64 = 260.0;
/// The axis runs from 10 ms to 100 s.
const DECADES: [&str; 5] = ["10 ms", "100 ms", "1 s", "10 s", "100 s"];

/// Each series is a name and its samples in seconds.
pub(crate) fn distributions(file: &str, title: &str, series: &[(String, Vec<f64>)]) {
    let x = |seconds: f64| ((seconds.log10() + 2.0) / 4.0).clamp(0.0, 1.0);
    let line = |(name, samples): &(String, Vec<f64>)| {
        let shares = (0..=200).map(|step| f64::from(step) / 200.0);
        (name.clone(), shares.map(|share| (x(quantile(samples.clone(), share)), share)).collect())
    };
    let plot = Plot {
        x_ticks: DECADES.iter().enumerate().map(|(index, label)| (index as f64 / 4.0, label.to_string())).collect(),
        y_ticks: [0, 25, 50, 75, 90, 100].map(|percent| (f64::from(percent) / 100.0, format!("{percent}%"))).into(),
        lines: series.iter().map(line).collect(),
        legend: (615, "end"),
    };
    plot.write(file, title);
}

/// Each series is a name and its points. Both axes begin at zero.
pub(crate) fn curves(file: &str, title: &str, series: &[(String, Vec<(f64, f64)>)]) {
    let points = || series.iter().flat_map(|(_, points)| points);
    let [width, height] =
        [points().map(|point| point.0).fold(0.0, f64::max), points().map(|point| point.1).fold(0.0, f64::max)]
            .map(|most| (most / 4.0).floor() * 4.0 + 4.0);
    let ticks =
        |most: f64| (0..=4).map(|step| (f64::from(step) / 4.0, (most * f64::from(step) / 4.0).to_string())).collect();
    let line = |(name, points): &(String, Vec<(f64, f64)>)| {
        (name.clone(), points.iter().map(|(x, y)| (x / width, y / height)).collect())
    };
    Plot {
        x_ticks: ticks(width),
        y_ticks: ticks(height),
        lines: series.iter().map(line).collect(),
        legend: (70, "start"),
    }
    .write(file, title);
}

/// All coordinates are fractions of the axes.
struct Plot {
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
    lines: Vec<(String, Vec<(f64, f64)>)>,
    /// The legend's x position and its SVG `text-anchor`.
    legend: (u32, &'static str),
}

impl Plot {
    fn write(self, file: &str, title: &str) {
        let x = |share: f64| LEFT + WIDTH * share;
        let y = |share: f64| TOP + HEIGHT * (1.0 - share);
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 660 340' font-family='sans-serif' font-size='12'>\n\
             <rect width='660' height='340' fill='white'/>\n<text x='{LEFT}' y='22' font-size='13'>{title} (simulated engines)</text>\n"
        );
        for (share, label) in self.x_ticks {
            let at = x(share);
            writeln!(svg, "<path d='M{at} {TOP}v{HEIGHT}' stroke='#ddd'/><text x='{at}' y='318' text-anchor='middle'>{label}</text>").unwrap();
        }
        for (share, label) in self.y_ticks {
            let at = y(share);
            let baseline = y(share) + 4.0;
            writeln!(svg, "<path d='M{LEFT} {at}h{WIDTH}' stroke='#ddd'/><text x='54' y='{baseline}' text-anchor='end'>{label}</text>").unwrap();
        }
        let (left, anchor) = self.legend;
        for (index, ((name, points), colour)) in self.lines.iter().zip(COLOURS).enumerate() {
            let points = Vec::from_iter(points.iter().map(|point| format!("{:.1},{:.1}", x(point.0), y(point.1))));
            writeln!(svg, "<polyline fill='none' stroke='{colour}' stroke-width='2' points='{}'/>", points.join(" "))
                .unwrap();
            writeln!(
                svg,
                "<text x='{left}' y='{}' text-anchor='{anchor}' fill='{colour}'>{name}</text>",
                222 + 17 * index
            )
            .unwrap();
        }
        let folder = tools::repository().join("docs/plots");
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join(file).with_extension("svg"), svg + "</svg>\n").unwrap();
    }
}
