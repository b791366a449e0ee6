//! Draws grouped bar charts for the docs.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// The colours of the series, chosen to stay distinct under any kind of colour blindness.
const COLOURS: [RGBColor; 3] =
    [RGBColor(170, 170, 170), RGBColor(0, 114, 178), RGBColor(230, 159, 0)];
const BAR_PIXELS: i32 = 14;
const LABEL_PIXELS: i32 = 320;
const PLOT_PIXELS: f64 = 440.0;

/// A chart of horizontal bars, in groups that have one bar for each series.
pub struct Chart<'a> {
    /// The title, which says what the numbers measure.
    pub title: &'a str,
    /// The name of each series, for the legend. There are at most three.
    pub series: Vec<&'a str>,
    /// Each group's name, and its value in each series. A value that is NaN gets no bar.
    pub groups: Vec<(String, Vec<f64>)>,
}

impl Chart<'_> {
    /// Writes the chart to `path` as SVG.
    pub fn draw(&self, path: &Path) -> Result<()> {
        let group_pixels = BAR_PIXELS * (i32::try_from(self.series.len())? + 1);
        let height = 70 + group_pixels * i32::try_from(self.groups.len())?;
        let area = SVGBackend::new(path, (830, height.try_into()?)).into_drawing_area();
        let text = |text: &str, place, side| {
            area.draw_text(
                text,
                &TextStyle::from(("sans-serif", 16)).pos(Pos::new(side, VPos::Center)),
                place,
            )
        };
        let bar = |(x, y), width, colour: RGBColor| {
            area.draw(&Rectangle::new(
                [(x, y - BAR_PIXELS / 2), (x + width, y + BAR_PIXELS / 2 - 1)],
                colour.filled(),
            ))
        };
        area.fill(&WHITE)?;
        text(self.title, (415, 16), HPos::Center)?;
        for ((name, colour), x) in
            self.series.iter().zip(COLOURS).zip((LABEL_PIXELS..).step_by(150))
        {
            bar((x, 42), BAR_PIXELS, colour)?;
            text(name, (x + 20, 42), HPos::Left)?;
        }
        let most = self
            .groups
            .iter()
            .flat_map(|group| &group.1)
            .fold(f64::MIN_POSITIVE, |most, it| most.max(*it));
        for (number, (name, values)) in (0..).zip(&self.groups) {
            let top = 72 + number * group_pixels;
            text(name, (LABEL_PIXELS - 10, top + group_pixels / 2 - BAR_PIXELS), HPos::Right)?;
            for (row, (value, colour)) in (0..).zip(values.iter().zip(COLOURS)) {
                if value.is_nan() {
                    continue;
                }
                #[expect(clippy::cast_possible_truncation)]
                let (width, y) = ((value / most * PLOT_PIXELS) as i32, top + row * BAR_PIXELS);
                bar((LABEL_PIXELS, y), width, colour)?;
                text(&format!("{value:.2}"), (LABEL_PIXELS + width + 6, y), HPos::Left)?;
            }
        }
        Ok(area.present()?)
    }
}
