//! Cumulative distributions as SVG, written to `docs/plots/`.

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
    let x = |seconds: f64| LEFT + WIDTH * ((seconds.log10() + 2.0) / 4.0).clamp(0.0, 1.0);
    let y = |share: f64| TOP + HEIGHT * (1.0 - share);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 660 340' font-family='sans-serif' font-size='12'>\n\
         <rect width='660' height='340' fill='white'/>\n<text x='{LEFT}' y='22' font-size='14'>{title} (simulated engines)</text>\n"
    );
    for (index, label) in DECADES.iter().enumerate() {
        let at = LEFT + WIDTH * index as f64 / 4.0;
        writeln!(
            svg,
            "<path d='M{at} {TOP}v{HEIGHT}' stroke='#ddd'/><text x='{at}' y='318' text-anchor='middle'>{label}</text>"
        )
        .unwrap();
    }
    for percent in [0, 25, 50, 75, 90, 100] {
        let at = y(f64::from(percent) / 100.0);
        writeln!(
            svg,
            "<path d='M{LEFT} {at}h{WIDTH}' stroke='#ddd'/><text x='54' y='{}' text-anchor='end'>{percent}%</text>",
            at + 4.0
        )
        .unwrap();
    }
    for (index, ((name, samples), colour)) in series.iter().zip(COLOURS).enumerate() {
        let shares = (0..=200).map(|step| f64::from(step) / 200.0);
        let points: Vec<String> =
            shares.map(|share| format!("{:.1},{:.1}", x(quantile(samples.clone(), share)), y(share))).collect();
        writeln!(svg, "<polyline fill='none' stroke='{colour}' stroke-width='2' points='{}'/>", points.join(" "))
            .unwrap();
        writeln!(svg, "<text x='615' y='{}' text-anchor='end' fill='{colour}'>{name}</text>", 222 + 17 * index)
            .unwrap();
    }
    let folder = tools::repository().join("docs/plots");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join(file).with_extension("svg"), svg + "</svg>\n").unwrap();
}
