//! Latency against load, as SVG: one panel for the first token, and one for the tokens after it.

use std::fmt::Write;

use llmgw_controller_core::{
    capacity::{Ramp, Step},
    views::BenchmarkView,
};

use super::report::{describe_shape, figure};
use crate::table::show;

const COLOURS: [&str; 3] = ["#0072b2", "#e69f00", "#009e73"];
const WIDTH: f64 = 360.0;
const HEIGHT: f64 = 240.0;
const TOP: f64 = 80.0;

/// From 0 to a round number, in round steps.
struct Axis {
    step: f64,
    steps: u32,
}

impl Axis {
    fn up_to(most: f64) -> Self {
        let rough = most.clamp(1e-3, 1e12) / 5.0;
        let decade = 10_f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|factor| factor * decade)
            .into_iter()
            .find(|step| *step >= rough)
            .unwrap_or(decade * 10.0);
        Self { step, steps: (rough * 5.0 / step).ceil() as u32 }
    }

    fn share(&self, value: f64) -> f64 {
        value / (self.step * f64::from(self.steps))
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        (0..=self.steps).map(|index| f64::from(index) * self.step).map(|value| (self.share(value), figure(value)))
    }
}

pub(super) fn latency_against_load(benchmark: &BenchmarkView) -> String {
    let title = format!("{}: {}", show(&benchmark.name), describe_shape(benchmark.measurement.shape));
    let title = title.replace('&', "&amp;").replace('<', "&lt;");
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 900 400' font-family='sans-serif' font-size='12'>\n\
         <rect width='900' height='400' fill='white'/>\n<text x='64' y='28' font-size='16'>{title}</text>\n"
    );
    let ramps = &benchmark.measurement.ramps;
    svg += &panel(ramps, |step| step.ttft_p99_ms, benchmark.slo.ttft_p99_ms, "Time to first token, p99 (ms)", 64.0);
    svg += &panel(ramps, |step| step.tpot_p99_ms, benchmark.slo.tpot_p99_ms, "Time per output token, p99 (ms)", 510.0);
    for ((ramp, colour), x) in ramps.iter().zip(COLOURS).zip([64, 244, 424]) {
        let percent = ramp.prefix_percent;
        let _ = writeln!(svg, "<text x='{x}' y='388' fill='{colour}'>● {percent}% of the prompt shared</text>");
    }
    svg + "<text x='870' y='388' text-anchor='end' fill='#555'>Labels are concurrencies.</text>\n</svg>\n"
}

/// `limit` is the SLO for `latency`, and `left` is where the panel begins.
fn panel(ramps: &[Ramp], latency: fn(&Step) -> f64, limit: Option<f64>, title: &str, left: f64) -> String {
    let points = |ramp: &Ramp| {
        let measured = ramp.steps.iter().filter(|step| step.requests != 0);
        Vec::from_iter(measured.map(|step| (step.requests_per_second, latency(step), step.concurrency)))
    };
    let series = Vec::from_iter(ramps.iter().map(points));
    let across = Axis::up_to(series.iter().flatten().map(|point| point.0).fold(0.0, f64::max));
    let up = Axis::up_to(series.iter().flatten().map(|point| point.1).chain(limit).fold(0.0, f64::max));
    let x = |share: f64| left + WIDTH * share;
    let y = |share: f64| TOP + HEIGHT * (1.0 - share);

    let mut svg = format!("<text x='{left}' y='{}' font-size='13'>{title}</text>\n", TOP - 18.0);
    let _ = writeln!(svg, "<text x='{}' y='{}' text-anchor='middle'>Requests a second</text>", x(0.5), y(0.0) + 38.0);
    for (at, label) in across.ticks().map(|(share, label)| (x(share), label)) {
        let _ = writeln!(
            svg,
            "<path d='M{at:.1} {TOP}v{HEIGHT}' stroke='#e4e4e4'/><text x='{at:.1}' y='{}' text-anchor='middle'>{label}</text>",
            y(0.0) + 18.0
        );
    }
    for (at, label) in up.ticks().map(|(share, label)| (y(share), label)) {
        let _ = writeln!(
            svg,
            "<path d='M{left} {at:.1}h{WIDTH}' stroke='#e4e4e4'/><text x='{}' y='{:.1}' text-anchor='end'>{label}</text>",
            left - 6.0,
            at + 4.0
        );
    }
    if let Some(at) = limit.map(|limit| y(up.share(limit))) {
        let _ = writeln!(
            svg,
            "<path d='M{left} {at:.1}h{WIDTH}' stroke='#c00' stroke-dasharray='5 4'/><text x='{}' y='{:.1}' fill='#c00'>SLO</text>",
            left + 4.0,
            at + 14.0
        );
    }
    let mut labelled: Vec<(f64, f64)> = Vec::new();
    for (points, colour) in series.iter().zip(COLOURS) {
        let places =
            || points.iter().map(|(rate, ms, concurrency)| (x(across.share(*rate)), y(up.share(*ms)), concurrency));
        let line = Vec::from_iter(places().map(|(x, y, _)| format!("{x:.1},{y:.1}"))).join(" ");
        let _ = writeln!(svg, "<polyline fill='none' stroke='{colour}' stroke-width='2' points='{line}'/>");
        for (x, y, concurrency) in places() {
            let _ = writeln!(svg, "<circle cx='{x:.1}' cy='{y:.1}' r='3' fill='{colour}'/>");
            if labelled.iter().all(|other| (other.0 - x).abs() > 20.0 || (other.1 - y).abs() > 12.0) {
                labelled.push((x, y));
                let _ = writeln!(
                    svg,
                    "<text x='{:.1}' y='{:.1}' text-anchor='end' font-size='10' fill='{colour}'>{concurrency}</text>",
                    x - 5.0,
                    y - 5.0
                );
            }
        }
    }
    svg
}
