//! Charts of lines, with a legend below.

use anyhow::Result;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::axis::{Axis, Scale};
use super::{Area, GRID, INK, LINE_HEIGHT, Look, QUIET, fit, font};

const PLOT_HEIGHT: i32 = 250;
const LEGEND_COLUMNS: usize = 2;
const SAMPLE_WIDTH: i32 = 24;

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

impl Curves {
    pub(super) fn height(&self) -> i32 {
        PLOT_HEIGHT + LINE_HEIGHT * self.curves.len().div_ceil(LEGEND_COLUMNS) as i32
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
        for curve in self.curves.iter().rev() {
            let pixels = curve.points.iter().map(|point| chart.backend_coord(point));
            let pixels: Vec<_> = pixels.map(|(x, y)| (x - left, y - top)).collect();
            for &pixel in pixels.iter().filter(|_| self.x == Scale::Sizes) {
                plot.draw(&Circle::new(pixel, 2, curve.look.colour.filled()))?;
            }
            line(&plot, pixels, curve.look)?;
        }
        let column_width = area.dim_in_pixel().0 as i32 / LEGEND_COLUMNS as i32;
        for (index, curve) in self.curves.iter().enumerate() {
            let x = (index % LEGEND_COLUMNS) as i32 * column_width;
            let y = (index / LEGEND_COLUMNS) as i32 * LINE_HEIGHT + LINE_HEIGHT / 2;
            line(&legend, vec![(x, y), (x + SAMPLE_WIDTH, y)], curve.look)?;
            let label = fit(&curve.label, column_width - SAMPLE_WIDTH - 10);
            legend.draw_text(&label, &font(INK, HPos::Left), (x + SAMPLE_WIDTH + 6, y))?;
        }
        Ok(())
    }
}

fn line(area: &Area<'_>, pixels: Vec<(i32, i32)>, look: Look) -> Result<()> {
    let stroke = look.colour.stroke_width(2);
    match look.run {
        0 => area.draw(&PathElement::new(pixels, stroke))?,
        run => area.draw(&DashedPathElement::new(pixels, [2, 7, 4][run % 3], 3, stroke))?,
    }
    Ok(())
}
