//! Draws the incast runs for docs/congestion.md.

use std::path::Path;

use plotters::prelude::*;

/// The time in milliseconds, the goodput in Gbit/s, and the queue's depth in KB.
pub type Sample = [f64; 3];

pub fn draw(
    path: &Path,
    title: &str,
    marked: &[Sample],
    unmarked: &[Sample],
) -> Result<(), Box<dyn std::error::Error>> {
    let page = SVGBackend::new(path, (900, 300)).into_drawing_area();
    page.fill(&WHITE)?;
    let panels = page.titled(title, ("sans-serif", 20))?.split_evenly((1, 2));
    let end = marked.last().map_or(1.0, |sample| sample[0]);
    for (panel, (column, name, top)) in
        panels.iter().zip([(1, "goodput, Gbit/s", 12.0), (2, "queue, KB", 2800.0)])
    {
        let mut chart = ChartBuilder::on(panel)
            .margin(10)
            .x_label_area_size(36)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        let whole = |value: &f64| format!("{value:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).x_labels(5).y_labels(7).x_label_formatter(&whole).y_label_formatter(&whole);
        mesh.label_style(("sans-serif", 14)).x_desc("ms").y_desc(name).draw()?;
        for (samples, label, colour) in
            [(unmarked, "no marks", RGBColor(213, 94, 0)), (marked, "ECN and DCQCN", RGBColor(0, 114, 178))]
        {
            let points: Vec<_> = samples.iter().map(|sample| (sample[0], sample[column])).collect();
            let series = chart.draw_series([PathElement::new(points, colour.stroke_width(2))])?;
            series
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
        }
        if column == 2 {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperRight)
                .label_font(("sans-serif", 14))
                .draw()?;
        }
    }
    Ok(page.present()?)
}
