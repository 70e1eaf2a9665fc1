//! A tensor's values as pictures: a heat map of one plane, and a histogram.

use crate::job::{Job, Pool, Same};
use crate::theme::{Palette, palette, regular};
use crate::widgets::{Ink, cross, named};
use egui::{Align2, ColorImage, Pos2, Rect, Sense, StrokeKind, TextureHandle, TextureOptions, Ui, Vec2, pos2, vec2};
use gradtape_debugger::inspect::{Plane, Values};
use gradtape_debugger::words::{counted, number};
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// Up to this many non-finite cells each get a ring. More get crosses, this far apart.
const MOST_RINGS: usize = 12;
const CROSS_SPACING: usize = 16;

struct Painted {
    plane: Plane,
    texture: TextureHandle,
    /// Cells.
    marks: Vec<usize>,
}

/// The values, the plane's first element, its axes, the picture's size, and whether the theme is dark.
type Key = (Same<Values>, u64, [Option<usize>; 2], [usize; 2], bool);

#[derive(Default)]
pub struct HeatMap(Job<Key, Painted>);

/// How strongly a typical element is coloured, at least.
const TYPICAL_STRENGTH: f64 = 0.12;

/// By a power of the magnitude, chosen so that one outlier does not wash out the rest.
pub fn colour(colours: &Palette, values: &Values, value: f64) -> egui::Color32 {
    let peak = values.stats.peak();
    match values.typical {
        _ if !value.is_finite() => colours.non_finite(value),
        None => colours.heat(if peak > 0.0 { (value / peak) as f32 } else { 0.0 }),
        Some(typical) => {
            let power = TYPICAL_STRENGTH.ln() / (typical / peak).min(TYPICAL_STRENGTH).ln();
            colours.heat((value.abs() / peak).powf(power).copysign(value) as f32)
        }
    }
}

fn paint(context: &egui::Context, colours: &Palette, values: &Values, plane: Plane, pixels: [usize; 2]) -> Painted {
    let [rows, columns] = plane.size;
    let image =
        ColorImage::new([columns, rows], plane.cells.iter().map(|it| colour(colours, values, it.value)).collect());
    let mut taken = FxHashSet::default();
    let patch = |cell: usize| [cell / columns * pixels[0] / rows, cell % columns * pixels[1] / columns];
    let bad = (0..plane.cells.len()).filter(|&cell| !plane.cells[cell].value.is_finite());
    let marks = bad.filter(|&cell| taken.insert(patch(cell).map(|at| at / CROSS_SPACING))).collect();
    Painted { texture: context.load_texture("heat map", image, TextureOptions::NEAREST), plane, marks }
}

impl HeatMap {
    /// The plane through the element at `position`, which must exist. Returns an element that was clicked.
    pub fn show(
        &mut self,
        ui: &mut Ui,
        pool: &Pool,
        size: Vec2,
        values: &Arc<Values>,
        position: u64,
        axes: [Option<usize>; 2],
    ) -> Option<u64> {
        let ((rect, response), colours) = (ui.allocate_exact_size(size, Sense::click_and_drag()), palette(ui));
        let here = values.layout.unravel(position);
        let mut origin = here.clone();
        axes.into_iter().flatten().for_each(|axis| origin[axis] = 0);
        let (origin, pixels) = (values.layout.ravel(&origin), [size.y as usize, size.x as usize]);
        let (key, shared) = ((Same::as_(values), origin, axes, pixels, ui.visuals().dark_mode), Arc::clone(values));
        let context = ui.ctx().clone();
        let work =
            move |_: &dyn Fn() -> bool| paint(&context, colours, &shared, shared.plane(origin, axes, pixels), pixels);
        let painted = self.0.latest(pool, key, work)?;
        let (plane, painter) = (&painted.plane, ui.painter_at(rect.expand(8.0)));
        let (whole, [rows, columns]) = (Rect::from_min_max(Pos2::ZERO, pos2(1.0, 1.0)), plane.size);
        painter.image(painted.texture.id(), rect, whole, egui::Color32::WHITE);
        painter.rect_stroke(rect, 0.0, (1.0, colours.border), StrokeKind::Outside);
        let cell_size = rect.size() / vec2(columns as f32, rows as f32);
        for &cell in &painted.marks {
            let at = rect.min + vec2((cell % columns) as f32 + 0.5, (cell / columns) as f32 + 0.5) * cell_size;
            let colour = colours.non_finite(plane.cells[cell].value);
            if painted.marks.len() <= MOST_RINGS {
                painter.circle(at, 6.0, colour, (1.5, colours.canvas));
            }
            cross(&painter, at, 2.4, colours.canvas);
        }
        let share =
            |side: usize| axes[side].map_or(0.5, |axis| (here[axis] as f32 + 0.5) / plane.elements[side] as f32);
        let chosen =
            Rect::from_center_size(rect.lerp_inside(vec2(share(1), share(0))), cell_size.max(Vec2::splat(16.0)));
        if size.y > 100.0 {
            painter.rect_stroke(chosen, 2.0, (1.5, colours.text), StrokeKind::Inside);
        }
        let response = named(response, || "Heat map".to_owned());
        let at = (response.hover_pos()? - rect.min) / cell_size;
        let cell = plane.cells.get((at.y as usize).min(rows - 1) * columns + (at.x as usize).min(columns - 1))?;
        let position = Some(cell.position).filter(|&position| position < values.layout.numel())?;
        let text = format!("{:?} = {}", values.layout.unravel(position).as_slice(), number(cell.value));
        let response = response.on_hover_text_at_pointer(text);
        (response.clicked() || response.dragged()).then_some(position)
    }
}

/// Heights are logarithmic, so that a lone outlier shows.
pub fn histogram(ui: &mut Ui, size: Vec2, values: &Values) {
    let ((rect, response), colours) = (ui.allocate_exact_size(size, Sense::hover()), palette(ui));
    let (bins, painter, ink) = (&values.histogram, ui.painter(), Ink(regular(10.0), colours.dim));
    let Some(&most) = bins.counts.iter().max().filter(|&&most| most > 0) else {
        ink.fit(painter, rect.center(), Align2::CENTER_CENTER, "No element is finite", rect.width());
        return;
    };
    let (plot, width) = (rect.with_max_y(rect.bottom() - 14.0), rect.width() / bins.counts.len() as f32);
    let edge = |bin: f64| bins.low + (bins.high - bins.low) * bin / bins.counts.len() as f64;
    for (bin, &count) in bins.counts.iter().enumerate().filter(|(_, count)| **count > 0) {
        let (height, left) =
            ((count as f32).ln_1p() / (most as f32).ln_1p() * plot.height(), plot.left() + width * bin as f32);
        let bar =
            Rect::from_min_max(pos2(left, plot.bottom() - height), pos2(left + (width - 1.0).max(1.0), plot.bottom()));
        painter.rect_filled(bar, 0.0, colours.heat(0.85_f32.copysign(edge(bin as f64 + 0.5) as f32)));
    }
    painter.hline(plot.x_range(), plot.bottom(), (1.0, colours.border));
    ink.fit(painter, rect.left_bottom(), Align2::LEFT_BOTTOM, &number(bins.low), 80.0);
    ink.fit(painter, rect.right_bottom(), Align2::RIGHT_BOTTOM, &number(bins.high), 80.0);
    if let Some(pointer) = response.hover_pos() {
        let bin = (((pointer.x - plot.left()) / width) as usize).min(bins.counts.len() - 1);
        let [from, to] = [bin, bin + 1].map(|bin| number(edge(bin as f64)));
        response.on_hover_text_at_pointer(format!("{} from {from} to {to}", counted(bins.counts[bin], "element")));
    }
}
