//! Charts of lines, with a legend below.

use anyhow::Result;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::axis::{Axis, Scale};
use super::{
    Area, GRID, LINE_HEIGHT, Look, MARGIN, QUIET, WIDTH, draw_lines, entry_height, font, text_width, wrap,
};

const PLOT_HEIGHT: i32 = 250;
const LEGEND_WIDTH: i32 = WIDTH - 2 * MARGIN;
/// Of the piece of line in a legend, and of the gap after it.
const SAMPLE_WIDTH: i32 = 32;
const GAP: i32 = 6;
/// A curve with more points has no markers.
const MAX_MARKERS: usize = 32;

pub struct Curves {
    pub x: Scale,
    pub y: Scale,
    pub curves: Vec<Curve>,
}

pub struct Curve {
    pub label: String,
    pub look: Look,
    pub points: Vec<(f64, f64)>,
}

struct LegendEntry {
    x: i32,
    y: i32,
    lines: Vec<String>,
}

impl Curves {
    /// Where each entry of the legend goes, with its lines, and the height of all. Long labels get a row each.
    fn legend(&self) -> (Vec<LegendEntry>, i32) {
        let room = |columns| LEGEND_WIDTH / columns - SAMPLE_WIDTH - GAP;
        let columns = if self.curves.iter().all(|curve| text_width(&curve.label) < room(2)) { 2 } else { 1 };
        let (mut entries, mut top) = (Vec::new(), 0);
        for row in self.curves.chunks(columns as usize) {
            let labels: Vec<_> = row.iter().map(|curve| wrap(&curve.label, room(columns))).collect();
            let height = entry_height(&labels[0], LINE_HEIGHT);
            let entry = |(column, lines)| LegendEntry {
                x: column * LEGEND_WIDTH / columns,
                y: top + height / 2,
                lines,
            };
            entries.extend((0..).zip(labels).map(entry));
            top += height;
        }
        (entries, top)
    }

    pub(super) fn height(&self) -> i32 {
        PLOT_HEIGHT + self.legend().1
    }

    /// Neighbours differ in their markers, and curves of one colour also in their dashes.
    fn pen(&self, index: usize) -> Pen {
        let Curve { look: Look { colour, .. }, ref points, .. } = self.curves[index];
        let earlier = self.curves[..index].iter().filter(|curve| curve.look.colour == colour).count();
        Pen {
            colour,
            dash: [None, Some(7), Some(2), Some(12)][earlier % 4],
            marker: (points.len() <= MAX_MARKERS).then_some(index),
        }
    }

    pub(super) fn draw(&self, area: &Area<'_>) -> Result<()> {
        let points = || self.curves.iter().flat_map(|curve| &curve.points);
        let (x, y) = (
            Axis::new(self.x, points().map(|point| point.0)),
            Axis::new(self.y, points().map(|point| point.1)),
        );
        let (plot, legend) = area.split_vertically(PLOT_HEIGHT);
        let mut chart = ChartBuilder::on(&plot)
            .margin_top(4)
            .margin_right(12)
            .x_label_area_size(28)
            .y_label_area_size(48)
            .build_cartesian_2d(x, y)?;
        (chart.configure_mesh().x_labels(8).y_labels(8).max_light_lines(0))
            .bold_line_style(GRID)
            .axis_style(GRID)
            .label_style(font(QUIET, HPos::Center))
            .draw()?;

        let (left, top) = plot.get_base_pixel();
        // The first curves matter most, so they are drawn last.
        for (index, curve) in self.curves.iter().enumerate().rev() {
            let pixels = curve.points.iter().map(|point| chart.backend_coord(point));
            let pixels: Vec<_> = pixels.map(|(x, y)| (x - left, y - top)).collect();
            self.pen(index).draw(&plot, &pixels, &pixels)?;
        }
        for (index, LegendEntry { x, y, lines }) in self.legend().0.into_iter().enumerate() {
            self.pen(index).draw(&legend, &[(x, y), (x + SAMPLE_WIDTH, y)], &[(x + SAMPLE_WIDTH / 2, y)])?;
            draw_lines(&legend, &lines, (x + SAMPLE_WIDTH + GAP, y))?;
        }
        Ok(())
    }
}

struct Pen {
    colour: RGBColor,
    /// The length of a dash.
    dash: Option<u32>,
    /// Which shape marks the points.
    marker: Option<usize>,
}

impl Pen {
    fn draw(&self, area: &Area<'_>, line: &[(i32, i32)], points: &[(i32, i32)]) -> Result<()> {
        const SHAPES: [&[(i32, i32)]; 4] = [
            &[(-1, -3), (1, -3), (3, -1), (3, 1), (1, 3), (-1, 3), (-3, 1), (-3, -1)],
            &[(0, -4), (4, 3), (-4, 3)],
            &[(-3, -3), (3, -3), (3, 3), (-3, 3)],
            &[(0, -4), (4, 0), (0, 4), (-4, 0)],
        ];
        let stroke = self.colour.stroke_width(if self.marker.is_some() { 2 } else { 1 });
        match self.dash {
            None => area.draw(&PathElement::new(line, stroke))?,
            Some(length) => area.draw(&DashedPathElement::new(line.to_vec(), length, 3, stroke))?,
        }
        let Some(marker) = self.marker else { return Ok(()) };
        // Each shape comes filled, and then hollow.
        let fill = if (marker / SHAPES.len()).is_multiple_of(2) { self.colour } else { WHITE };
        for (x, y) in points {
            let shape = SHAPES[marker % SHAPES.len()];
            let outline: Vec<_> = shape.iter().chain(&shape[..1]).map(|(dx, dy)| (x + dx, y + dy)).collect();
            area.draw(&Polygon::new(outline.clone(), fill))?;
            area.draw(&PathElement::new(outline, self.colour))?;
        }
        Ok(())
    }
}
