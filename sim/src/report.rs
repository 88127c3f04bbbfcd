//! A run as a picture: one self-contained HTML page, with a lane for each node.

use std::fmt::{Display, Write};
use std::time::Duration;

use crate::base::Node;
use crate::base::timeline::{LANES, Span, Track};
use crate::world::World;

const WIDTH: f64 = 1200.0;
const GUTTER: f64 = 70.0;
const ROW: f64 = 17.0;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

const STYLE: &str = "body{font:14px system-ui,sans-serif;margin:24px;color:#1c2330;background:#fff}\
    h1{font-size:20px}h2{font-size:15px}svg{width:100%;max-width:1500px}svg text{font:10px system-ui,sans-serif;fill:#1c2330}\
    svg .name{font-size:13px;font-weight:600}.broke{color:#b3261e;font-weight:600}pre{background:#f4f5f7;padding:12px;overflow:auto}\
    i{display:inline-block;width:22px;height:10px;margin:0 5px 0 14px}";

fn colour(span: &Span) -> String {
    match (span.track, span.label.as_str()) {
        (Track::Tier, "pinned") => "#1f5fbf".into(),
        (Track::Tier, "paired") => "#8db8f2".into(),
        (Track::Tier, _) => "#d5d9e0".into(),
        (Track::State, "paused") => "#f2b13866".into(),
        (Track::State, _) => "#55607055".into(),
        (Track::Instance(_), label) => {
            let workload = label.split('/').next().unwrap_or_default();
            format!("hsl({} 55% 76%)", 60 + u32::from(blake3::hash(workload.as_bytes()).as_bytes()[0]))
        }
    }
}

struct Canvas<'a> {
    world: &'a World,
    svg: String,
    y: f64,
}

impl Canvas<'_> {
    fn x(&self, time: Duration) -> f64 {
        GUTTER + (WIDTH - GUTTER - 25.0) * time.as_secs_f64() / self.world.now().as_secs_f64().max(0.001)
    }

    fn bar(&mut self, span: &Span, y: f64, height: f64, labelled: bool) -> std::fmt::Result {
        let to = span.to.unwrap_or(self.world.now());
        let x = self.x(span.from);
        let label = escape(&span.label);
        let width = (self.x(to) - x).max(1.5);
        let fill = colour(span);
        let title = format!("{label}, {:.3}s to {:.3}s", span.from.as_secs_f64(), to.as_secs_f64());
        write!(
            self.svg,
            r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" fill="{fill}"><title>{title}</title></rect>"#
        )?;
        if labelled && width > 6.0 * span.label.len() as f64 {
            write!(self.svg, r#"<text x="{:.1}" y="{}">{label}</text>"#, x + 3.0, y + 11.0)?;
        }
        Ok(())
    }

    /// Without a node, the lane is for what concerns the whole cluster.
    fn lane(&mut self, node: Option<Node>) -> std::fmt::Result {
        let world = self.world;
        let top = self.y;
        let spans = || world.timeline().spans().iter().filter(|span| Some(span.node) == node);
        let name = escape(node.map_or("cluster", |node| world.machines()[node].name()));
        write!(
            self.svg,
            r##"<path d="M0 {top}H{WIDTH}" stroke="#d5d9e0"/><text class="name" x="2" y="{}">{name}</text>"##,
            top + 17.0
        )?;
        let mut rows: Vec<Duration> = Vec::new();
        for span in spans().filter(|span| span.track != Track::State) {
            if span.track == Track::Tier {
                self.bar(span, top + 2.0, 4.0, false)?;
                continue;
            }
            let row = rows.iter().position(|free| *free <= span.from).unwrap_or(rows.len());
            rows.resize(rows.len().max(row + 1), Duration::ZERO);
            rows[row] = span.to.unwrap_or(Duration::MAX);
            self.bar(span, top + 26.0 + ROW * row as f64, ROW - 2.0, true)?;
        }
        self.y = top + 30.0 + ROW * rows.len() as f64;
        for span in spans().filter(|span| span.track == Track::State) {
            self.bar(span, top + 7.0, self.y - top - 8.0, false)?;
        }
        let mut clear = 0.0;
        for (time, _, text) in world.timeline().marks().iter().filter(|(_, at, _)| *at == node) {
            let x = self.x(*time);
            let verb = text.split(' ').next().unwrap_or_default();
            let title = format!("{:.3}s {}", time.as_secs_f64(), escape(text));
            write!(
                self.svg,
                r##"<circle cx="{x:.1}" cy="{}" r="3.5" fill="#c2571a"><title>{title}</title></circle>"##,
                top + 16.0
            )?;
            let next = world
                .timeline()
                .marks()
                .iter()
                .find(|(later, at, _)| *at == node && later > time)
                .map_or(WIDTH + 30.0, |m| self.x(m.0));
            if x >= clear && next - x > 5.5 * verb.len() as f64 + 8.0 {
                write!(self.svg, r#"<text x="{:.1}" y="{}">{}</text>"#, x + 6.0, top + 19.5, escape(verb))?;
                clear = x + 1.0;
            }
        }
        Ok(())
    }

    fn draw(&mut self) -> std::fmt::Result {
        self.lane(None)?;
        (0..self.world.machines().len().min(LANES)).try_for_each(|node| self.lane(Some(node)))?;
        for tenth in 0..=10 {
            let time = self.world.now() * tenth / 10;
            let x = self.x(time);
            let seconds = time.as_secs_f64();
            write!(
                self.svg,
                r##"<path d="M{x:.1} 14V{}" stroke="#0000000f"/><text x="{x:.1}" y="10" text-anchor="middle">{seconds:.1}s</text>"##,
                self.y
            )?;
        }
        if let Some(violation) = self.world.violation() {
            let x = self.x(violation.at);
            let y = self.y;
            let name = escape(&violation.invariant);
            write!(self.svg, r##"<path d="M{x:.1} 14V{y}" stroke="#b3261e" stroke-width="2.5"/>"##)?;
            write!(
                self.svg,
                r#"<text x="{x:.1}" y="{}" text-anchor="end" class="name" style="fill:#b3261e">{name}</text>"#,
                y + 15.0
            )?;
        }
        Ok(())
    }
}

pub(crate) fn page(scenario: &impl Display, world: &World) -> String {
    let mut canvas = Canvas { world, svg: String::new(), y: 16.0 };
    canvas.draw().expect("a string takes any text");
    let verdict = match world.violation() {
        Some(violation) => format!(r#"<p class="broke">{}</p>"#, escape(&violation.to_string())),
        None => "<p>Every invariant held.</p>".into(),
    };
    let keys = [
        ("#1f5fbf", "pinned"),
        ("#8db8f2", "paired"),
        ("#d5d9e0", "discovered"),
        ("#55607055", "down"),
        ("#f2b13866", "paused"),
        ("#c2571a", "action"),
    ];
    let legend = keys.map(|(colour, name)| format!(r#"<i style="background:{colour}"></i>{name}"#)).concat();
    format!(
        "<!doctype html><html lang=\"en\"><meta charset=\"utf-8\"><title>Moorline simulation</title><style>{STYLE}</style>\
         <h1>Moorline simulation</h1>{verdict}<p>A bar is one run of an instance: workload/replica #fence. Hover for times.{legend}</p>\
         <svg viewBox=\"0 0 {WIDTH} {}\" role=\"img\" aria-label=\"Timeline\">{}</svg><h2>Scenario</h2><pre>{}</pre></html>\n",
        canvas.y + 22.0,
        canvas.svg,
        escape(&scenario.to_string()),
    )
}
