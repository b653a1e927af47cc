//! Charts with a labelled row for each value: bars, boxes and timelines.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::axis::{Axis, Scale};
use super::{
    Area, GRID, INK, Look, QUIET, TEXT_SIZE, bold, draw_lines, entry_height, fit, font, text_width, wrap,
};

const ROW_HEIGHT: i32 = 21;
/// Half of a bar's.
const THICKNESS: i32 = 7;
const AXIS_HEIGHT: i32 = 26;
/// The room for a number on the axis.
const MARK_WIDTH: i32 = 36;
const GAP: i32 = 8;
const MAX_LABEL_WIDTH: i32 = 205;
const MAX_VALUE_WIDTH: i32 = 100;

pub struct Rows {
    pub scale: Scale,
    /// Each under its heading, unless that is empty.
    pub groups: Vec<(String, Vec<Row>)>,
}

pub struct Row {
    pub label: String,
    pub look: Look,
    pub mark: Mark,
    /// Printed at the right.
    pub value: String,
}

#[derive(Clone, Copy)]
pub enum Mark {
    /// With an error bar, if there is a range.
    Bar {
        value: f64,
        range: Option<[f64; 2]>,
    },
    /// Two bars end to end, the second paler.
    Stack([f64; 2]),
    /// A bar that need not start at zero.
    Span([f64; 2]),
    Box {
        whiskers: [f64; 2],
        quartiles: [f64; 2],
        median: f64,
    },
}

impl Mark {
    fn extent(self) -> [f64; 2] {
        match self {
            Self::Bar { value, range } => [value, range.map_or(value, |[_, high]| high)],
            Self::Stack([first, second]) => [first, first + second],
            Self::Span(ends) | Self::Box { whiskers: ends, .. } => ends,
        }
    }
}

impl Rows {
    fn rows(&self) -> impl Iterator<Item = &Row> {
        self.groups.iter().flat_map(|(_, rows)| rows)
    }

    pub(super) fn height(&self) -> i32 {
        let headings = self.groups.iter().filter(|(heading, _)| !heading.is_empty());
        let rows: i32 = self.rows().map(|row| entry_height(&row.lines(), ROW_HEIGHT)).sum();
        rows + ROW_HEIGHT * headings.count() as i32 + AXIS_HEIGHT
    }

    pub(super) fn draw(&self, area: &Area<'_>) -> Result<()> {
        let label_width = self.rows().flat_map(Row::lines).map(|line| text_width(&line)).max().unwrap_or(0);
        let value_width =
            self.rows().map(|row| text_width(&row.value)).max().unwrap_or(0).min(MAX_VALUE_WIDTH) + 1;
        let plot_width = area.dim_in_pixel().0 as i32 - label_width - value_width - 2 * GAP;
        let axis = Axis::new(self.scale, self.rows().flat_map(|row| row.mark.extent()));
        let mut chart = ChartBuilder::on(area)
            .margin_left(label_width + GAP)
            .margin_right(value_width + GAP)
            .x_label_area_size(AXIS_HEIGHT)
            .build_cartesian_2d(axis, 0.0..1.0)?;
        (chart.configure_mesh().disable_y_mesh().disable_y_axis())
            .x_labels((plot_width / MARK_WIDTH).clamp(2, 6) as usize)
            .max_light_lines(0)
            .bold_line_style(GRID)
            .axis_style(GRID)
            .label_style(font(QUIET, HPos::Center))
            .draw()?;

        let place = |value: f64| chart.backend_coord(&(value, 0.0)).0 - area.get_base_pixel().0;
        let (mut y, right) = (ROW_HEIGHT / 2, area.dim_in_pixel().0 as i32);
        for (heading, rows) in &self.groups {
            if !heading.is_empty() {
                area.draw_text(&fit(heading, right), &bold(TEXT_SIZE), (0, y + 2))?;
                y += ROW_HEIGHT;
            }
            for row in rows {
                let lines = row.lines();
                let height = entry_height(&lines, ROW_HEIGHT);
                let middle = y + (height - ROW_HEIGHT) / 2;
                draw_lines(area, &lines, (0, middle))?;
                area.draw_text(&fit(&row.value, value_width), &font(INK, HPos::Right), (right, middle))?;
                row.draw_mark(area, middle, place)?;
                y += height;
            }
        }
        Ok(())
    }
}

impl Row {
    fn lines(&self) -> Vec<String> {
        wrap(&self.label, MAX_LABEL_WIDTH)
    }

    fn draw_mark(&self, area: &Area<'_>, y: i32, place: impl Fn(f64) -> i32) -> Result<()> {
        let colour = self.look.colour.mix(if self.look.is_pale { 0.6 } else { 1.0 });
        let bar = |ends: [f64; 2], colour: RGBAColor| {
            let [from, to] = ends.map(&place);
            area.draw(&Rectangle::new(
                [(from, y - THICKNESS), (to.max(from + 1), y + THICKNESS)],
                colour.filled(),
            ))
        };
        let whiskers = |ends: [f64; 2]| {
            let [from, to] = ends.map(&place);
            let path = [(from, y - 3), (from, y + 3), (from, y), (to, y), (to, y - 3), (to, y + 3)];
            area.draw(&PathElement::new(path, INK))
        };
        match self.mark {
            Mark::Bar { value, range } => {
                bar([0.0, value], colour)?;
                range.map_or(Ok(()), whiskers)?;
            }
            Mark::Stack([first, second]) => {
                bar([0.0, first], colour)?;
                bar([first, first + second], colour.mix(0.4))?;
            }
            Mark::Span(ends) => bar(ends, colour)?,
            Mark::Box { whiskers: ends, quartiles, median } => {
                whiskers(ends)?;
                bar(quartiles, colour)?;
                let x = place(median);
                area.draw(&PathElement::new([(x, y - THICKNESS - 2), (x, y + THICKNESS + 2)], INK))?;
            }
        }
        Ok(())
    }
}
