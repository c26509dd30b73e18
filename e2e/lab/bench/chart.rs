//! The README's chart: for each headline figure, one bar for each contender.

use super::contender::Contender;
use super::figure::Figure;
use super::report::{Report, rounded};

const FIGURES: [Figure; 6] = [
    Figure::Provision300,
    Figure::Attach300,
    Figure::Provision1000,
    Figure::Cpu,
    Figure::IdleMemory,
    Figure::Memory10000,
];
const BARS: [(Contender, &str); 3] = [
    (Contender::GoDefaults, "#9aa4af"),
    (Contender::GoUnthrottled, "#9aa4af"),
    (Contender::Chandler, "#1f6feb"),
];
const WIDTH: u32 = 720;
const BAR_START: f64 = 190.0;
const BAR_LENGTH: f64 = 440.0;
const LINE: u32 = 20;

pub fn svg(report: &Report) -> String {
    let (mut shapes, mut y) = (Vec::new(), 4);
    for figure in FIGURES {
        let bars: Vec<_> = BARS
            .iter()
            .filter_map(|&(contender, colour)| {
                Some((contender, colour, report.median(figure, contender)?))
            })
            .collect();
        let Some(longest) = bars.iter().map(|(.., value)| *value).reduce(f64::max) else {
            continue;
        };
        y += LINE + 6;
        shapes
            .push(format!(r#"<text x="16" y="{y}" font-weight="bold">{}</text>"#, figure.title()));
        for (contender, colour, value) in bars {
            y += LINE;
            let length = BAR_LENGTH * value / longest;
            shapes.push(format!(r#"<text x="16" y="{y}">{contender}</text>"#));
            shapes.push(format!(
                r#"<rect x="{BAR_START}" y="{}" width="{length:.1}" height="14" fill="{colour}"/>"#,
                y - 12
            ));
            shapes.push(format!(
                r#"<text x="{:.1}" y="{y}">{} {}</text>"#,
                BAR_START + length + 6.0,
                rounded(value),
                figure.unit()
            ));
        }
    }
    let head = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{}" font-family="sans-serif" font-size="13" fill="#1f2328">"##,
        y + LINE
    );
    format!(
        "{head}\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
        shapes.join("\n")
    )
}
