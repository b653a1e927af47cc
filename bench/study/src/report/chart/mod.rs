//! Charts as SVG. Nothing here knows what is being measured.
//!
//! They are narrow, so that their text is still legible on a phone.

mod axis;
mod curves;
mod rows;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

pub use self::axis::Scale;
pub use self::curves::{Curve, Curves};
pub use self::rows::{Mark, Row, Rows};
use adverb_page::printable;

const WIDTH: i32 = 460;
const MARGIN: i32 = 12;
const HEADING_HEIGHT: i32 = 50;
const LINE_HEIGHT: i32 = 18;
/// From one line of a label to its next.
const WRAPPED_HEIGHT: i32 = 14;
/// About how many lines a label may take.
const LABEL_LINES: i32 = 4;
const TEXT_SIZE: f64 = 12.0;
/// A generous mean, since SVG leaves the measuring of text to whoever shows it.
const CHARACTER_WIDTH: f64 = 6.8;
const INK: RGBColor = RGBColor(0x1c, 0x24, 0x30);
const QUIET: RGBColor = RGBColor(0x5b, 0x66, 0x75);
const GRID: RGBColor = RGBColor(0xe6, 0xe9, 0xee);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A chart with its heading.
pub struct Figure {
    /// Names its file.
    pub name: String,
    pub title: String,
    /// The unit, and how to read the marks.
    pub subtitle: String,
    pub plot: Plot,
}

pub enum Plot {
    Rows(Rows),
    Curves(Curves),
}

/// What a contender looks like in every chart.
#[derive(Clone, Copy)]
pub struct Look {
    pub colour: RGBColor,
    /// Every other run has paler bars.
    pub is_pale: bool,
}

impl Figure {
    fn height(&self) -> i32 {
        HEADING_HEIGHT
            + match &self.plot {
                Plot::Rows(rows) => rows.height(),
                Plot::Curves(curves) => curves.height(),
            }
    }

    fn draw(&self, area: &Area<'_>) -> Result<()> {
        area.draw_text(&fit(&self.title, WIDTH * 5 / 6), &bold(15.0), (MARGIN, 19))?;
        area.draw_text(&self.subtitle, &font(QUIET, HPos::Left), (MARGIN, 37))?;
        let below = area.margin(HEADING_HEIGHT, 0, MARGIN, MARGIN);
        match &self.plot {
            Plot::Rows(rows) => rows.draw(&below),
            Plot::Curves(curves) => curves.draw(&below),
        }
    }
}

/// Draws `figures` side by side, over some lines of `footer`.
pub fn svg(figures: &[&Figure], footer: &[String]) -> Result<String> {
    let width = WIDTH * figures.len() as i32;
    let columns = (f64::from(width - 2 * MARGIN) / CHARACTER_WIDTH) as usize;
    let footer: Vec<_> = footer.iter().map(|line| textwrap::fill(&printable(line), columns)).collect();
    let footer: Vec<_> = footer.iter().flat_map(|lines| lines.lines()).collect();
    let top = figures.iter().map(|figure| figure.height()).max().unwrap_or(0);
    let height = top + LINE_HEIGHT * footer.len() as i32 + MARGIN / 2;

    let mut text = String::new();
    let sheet = SVGBackend::with_string(&mut text, (width as u32, height as u32)).into_drawing_area();
    sheet.fill(&WHITE)?;
    for (column, figure) in (0..).zip(figures) {
        figure.draw(&sheet.clone().shrink((column * WIDTH, 0), (WIDTH, figure.height())))?;
    }
    for (line, words) in (0..).zip(footer) {
        sheet.draw_text(
            words,
            &font(QUIET, HPos::Left),
            (MARGIN, top + LINE_HEIGHT * line + LINE_HEIGHT / 2),
        )?;
    }
    sheet.present()?;
    drop(sheet);
    Ok(text)
}

/// plotters writes a font's size divided by 1.24.
fn sized(size: f64, weight: FontStyle) -> FontDesc<'static> {
    FontDesc::new(FontFamily::Name("Helvetica, Arial, sans-serif"), size * 1.24, weight)
}

fn font(colour: RGBColor, anchor: HPos) -> TextStyle<'static> {
    sized(TEXT_SIZE, FontStyle::Normal).color(&colour).pos(Pos::new(anchor, VPos::Center))
}

fn bold(size: f64) -> TextStyle<'static> {
    sized(size, FontStyle::Bold).color(&INK).pos(Pos::new(HPos::Left, VPos::Center))
}

fn text_width(text: &str) -> i32 {
    (text.chars().count() as f64 * CHARACTER_WIDTH).ceil() as i32
}

/// A label in lines no wider than `width`. Cutting it short could make two labels alike.
fn wrap(label: &str, width: i32) -> Vec<String> {
    let room = (f64::from(width) / CHARACTER_WIDTH) as usize;
    let label = fit(label, width * LABEL_LINES);
    textwrap::wrap(&label, room.max(1)).into_iter().map(Into::into).collect()
}

/// Draws `lines` around the height `y`.
fn draw_lines(area: &Area<'_>, lines: &[String], (x, y): (i32, i32)) -> Result<()> {
    let first = y - WRAPPED_HEIGHT * (lines.len() as i32 - 1) / 2;
    for (index, line) in (0..).zip(lines) {
        area.draw_text(line, &font(INK, HPos::Left), (x, first + WRAPPED_HEIGHT * index))?;
    }
    Ok(())
}

/// The height of an entry that takes `single` with a label of one line.
fn entry_height(lines: &[String], single: i32) -> i32 {
    single + WRAPPED_HEIGHT * (lines.len() as i32 - 1).max(0)
}

/// Makes text safe for XML, and no wider than `width`. It loses its middle, as the end tells runs apart.
fn fit(text: &str, width: i32) -> String {
    let (all, room): (Vec<_>, _) =
        (printable(text).chars().collect(), (f64::from(width) / CHARACTER_WIDTH) as usize);
    match all.len() <= room {
        true => all.iter().collect(),
        false => all[..room / 2]
            .iter()
            .chain(&['…'])
            .chain(&all[all.len() - room.saturating_sub(1) / 2..])
            .collect(),
    }
}
