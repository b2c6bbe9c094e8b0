//! The chart in `docs/performance.md`: events a second with 64 in flight.

use std::fmt::Write;

use crate::external::ExternalProgram;
use crate::inbound_throughput::{Contender, Row};
use crate::support::Kind;
use crate::transport::{Transport, WEBHOOKS_64};

const LINE: usize = 22;
const BARS_START: f64 = 280.0;
const LONGEST_BAR: f64 = 390.0;

/// Each broker has its own scale.
pub fn draw(brokers: &[(Kind, Vec<Row>)]) -> String {
    let (mut shapes, mut y) = (String::new(), 0);
    for (kind, rows) in brokers {
        let mut rows: Vec<_> = rows
            .iter()
            .filter(|row| [Transport::Socket, WEBHOOKS_64].contains(&row.transport))
            .collect();
        rows.sort_by(|a, b| b.measurement.per_second.total_cmp(&a.measurement.per_second));
        y += LINE + 8;
        let title = format!("{kind:?}").replace("Nats", "NATS").replace("Mq", "MQ");
        writeln!(shapes, r#"<text x="16" y="{y}" font-weight="bold">{title}: events a second, 64 in flight</text>"#).unwrap();
        for row in &rows {
            y += LINE;
            let (case, rate) = (&row.case, row.measurement.per_second);
            let width = rate / rows[0].measurement.per_second * LONGEST_BAR;
            let colour = match row.contender {
                Contender::Bridge => "#2563eb",
                Contender::BareClient(_) | Contender::External(ExternalProgram::BareHandler(_)) => {
                    "#cbd5e1"
                }
                Contender::External(_) => "#64748b",
            };
            let (top, label, figure) = (y - 13, BARS_START - 8.0, BARS_START + width + 6.0);
            writeln!(shapes, r#"<text x="{label}" y="{y}" text-anchor="end">{case}</text>"#)
                .unwrap();
            writeln!(shapes, r#"<rect x="{BARS_START}" y="{top}" width="{width:.0}" height="16" fill="{colour}"/>"#).unwrap();
            writeln!(shapes, r#"<text x="{figure:.0}" y="{y}">{:.1}k</text>"#, rate / 1000.0)
                .unwrap();
        }
    }
    let size = format!(r#"width="740" height="{}""#, y + LINE);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect {size} fill=\"white\"/>\n{shapes}</svg>\n"
    )
}
