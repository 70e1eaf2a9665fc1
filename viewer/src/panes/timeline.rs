//! The whole run along the bottom: loss, gradient norm and memory, and what the trace has of each step.

use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::theme::{Palette, mono, palette, regular, strong};
use crate::widgets::{Ink, cross, height_of, named};
use egui::{Align2, Color32, Mesh, Painter, Pos2, Rect, Sense, Shape, Stroke, Ui, Vec2, pos2, vec2};
use gradtape_debugger::Run;
use gradtape_debugger::diagnose::Diagnosis;
use gradtape_debugger::timeline::{
    Bucket, Extent, MEASURES, Scale, buckets, in_units, measures, pass_count, pass_index,
};
use gradtape_debugger::words::grouped;
use gradtape_recorder::read::Rank;
use std::ops::Range;

const GUTTER: f32 = 176.0;
/// For the ends of each track's scale, at the right.
const SCALE_WIDTH: f32 = 62.0;
const AXIS_HEIGHT: f32 = 24.0;
const LEAST_SHOWN: f64 = 8.0;

#[derive(Default)]
pub struct Timeline {
    /// The passes on show, once the user has zoomed in.
    zoomed: Option<Range<f64>>,
    buckets: Job<Asked, Vec<Bucket>>,
}

/// The run, the rank, the passes and the number of buckets.
type Asked = (Same<Run>, u32, Range<usize>, usize);

/// Maps passes to the screen.
struct Axis {
    plot: Rect,
    shown: Range<usize>,
}

impl Axis {
    fn x(&self, pass: f64) -> f32 {
        self.plot.left() + self.plot.width() * ((pass - self.shown.start as f64) / self.shown.len() as f64) as f32
    }

    fn middle(&self, passes: &Range<usize>) -> f32 {
        self.x((passes.start + passes.end) as f64 / 2.0)
    }

    fn pass_at(&self, x: f32) -> usize {
        let share = f64::from((x - self.plot.left()) / self.plot.width());
        (self.shown.start + (share * self.shown.len() as f64) as usize).min(self.shown.end - 1)
    }
}

fn value_text(measure: usize, extent: &Extent) -> Option<String> {
    Some(in_units(measure, extent.worst()?))
}

/// The values at a track's top and bottom, beside it.
fn scale_ends(painter: &Painter, row: Rect, scale: &Scale, measure: usize, colours: &Palette) {
    let (ink, x) = (Ink(mono(8.5), colours.dim), row.right() + 7.0);
    let [low, high] = scale.ends.map(|end| in_units(measure, end));
    ink.fit(painter, pos2(x, row.top()), Align2::LEFT_TOP, &high, SCALE_WIDTH);
    ink.fit(
        painter,
        pos2(x, row.bottom()),
        Align2::LEFT_BOTTOM,
        &(low + if scale.is_log { " log" } else { "" }),
        SCALE_WIDTH + 6.0,
    );
}

fn track(
    painter: &Painter,
    axis: &Axis,
    rect: Rect,
    buckets: &[Bucket],
    measure: usize,
    colour: Color32,
    colours: &Palette,
) {
    let extents = || buckets.iter().map(|bucket| (axis.middle(&bucket.passes), bucket.measures[measure]));
    if let Some(scale) = Scale::of_measure(buckets, measure) {
        let finite = extents()
            .filter_map(|(x, extent)| Some(extent.finite?.map(|value| pos2(x, height_of(value, &scale, rect)))));
        let spans: Vec<[Pos2; 2]> = finite.collect();
        let mut area = Mesh::default();
        for [_, high] in &spans {
            let first = area.vertices.len() as u32;
            area.colored_vertex(*high, colour.gamma_multiply(0.22));
            area.colored_vertex(pos2(high.x, rect.bottom() + 2.0), colour.gamma_multiply(0.03));
            if first > 0 {
                area.add_triangle(first - 2, first - 1, first);
                area.add_triangle(first - 1, first, first + 1);
            }
        }
        painter.add(area);
        painter.line(spans.iter().map(|[_, high]| *high).collect(), (1.3, colour));
        for &[low, high] in &spans {
            if spans.len() < 60 {
                painter.circle_filled(high, 2.0, colour);
            } else if low.y - high.y > 1.0 {
                painter.line_segment([low, high], (1.0, colour));
            }
        }
    }
    let mut last = f32::MIN;
    for (x, value) in extents().filter_map(|(x, extent)| Some((x, extent.non_finite?))) {
        if x > last + 8.0 {
            cross(painter, pos2(x, rect.center().y), 3.2, colours.non_finite(value));
            last = x;
        }
    }
}

fn diamond(painter: &Painter, at: Pos2, colour: Color32) {
    let corners = [vec2(0.0, -4.5), vec2(4.5, 0.0), vec2(0.0, 4.5), vec2(-4.5, 0.0)];
    painter.add(Shape::convex_polygon(corners.map(|corner| at + corner).to_vec(), colour, Stroke::NONE));
}

fn ruler(painter: &Painter, axis: &Axis, rank: &Rank, buckets: &[Bucket], colours: &Palette) {
    let (y, ink, passes) = (axis.plot.bottom() + 5.0, Ink(regular(10.0), colours.dim), rank.steps.passes());
    for run in buckets.chunk_by(|a, b| a.is_retained == b.is_retained) {
        let ends = [run[0].passes.start, run[run.len() - 1].passes.end].map(|pass| pos2(axis.x(pass as f64), y));
        match run[0].is_retained {
            true => _ = painter.line_segment(ends, (3.0, colours.wire.gamma_multiply(0.6))),
            false => painter.extend(Shape::dashed_line(&ends, (1.0, colours.wire), 2.0, 4.0)),
        }
    }
    for bucket in buckets {
        let at = pos2(axis.middle(&bucket.passes), y);
        if bucket.has_skip {
            skip_mark(painter, at + vec2(if bucket.has_keyframe { 10.0 } else { 0.0 }, 0.0), colours);
        }
        if bucket.has_keyframe {
            diamond(painter, at, colours.good);
        }
    }
    let per_label = axis.shown.len() as f64 * 110.0 / f64::from(axis.plot.width());
    let round = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10usize.pow(power)));
    let stride = round.into_iter().find(|&stride| stride as f64 >= per_label).unwrap_or(1);
    for index in (axis.shown.start.next_multiple_of(stride)..axis.shown.end).step_by(stride) {
        let (pass, x) = (&passes[index], axis.x(index as f64 + 0.5));
        let text = match rank.steps.passes_in(pass.step).len() {
            1 => format!("step {}", grouped(pass.step)),
            _ => format!("step {}, pass {}", grouped(pass.step), pass.number),
        };
        let x = x.clamp(axis.plot.left() + 18.0, axis.plot.right().max(axis.plot.left() + 60.0) - 30.0);
        ink.fit(painter, pos2(x, y + 7.0), Align2::CENTER_TOP, &text, 108.0);
    }
}

fn pennant(painter: &Painter, top: Pos2, colour: Color32) {
    let corners = vec![top + vec2(-5.0, 0.0), top + vec2(5.0, 0.0), top + vec2(0.0, 7.0)];
    painter.add(Shape::convex_polygon(corners, colour, Stroke::NONE));
}

fn skip_mark(painter: &Painter, at: Pos2, colours: &Palette) {
    painter.circle(at, 2.8, colours.panel, (1.2, colours.warning));
}

fn legend(painter: &Painter, corner: Pos2, colours: &Palette) {
    let places = [[0.0, 0.0], [80.0, 0.0], [0.0, 13.0], [80.0, 13.0]].map(|offset| corner + Vec2::from(offset));
    pennant(painter, places[0] - vec2(0.0, 3.5), colours.bad);
    skip_mark(painter, places[1], colours);
    diamond(painter, places[2], colours.good);
    painter.hline(places[3].x - 5.0..=places[3].x + 5.0, places[3].y, (3.0, colours.wire));
    for (at, word) in places.into_iter().zip(["failure", "skipped", "keyframe", "ops kept"]) {
        Ink(regular(10.0), colours.dim).fit(painter, at + vec2(9.0, 0.0), Align2::LEFT_CENTER, word, 70.0);
    }
}

impl Timeline {
    fn steer(&mut self, ui: &Ui, plot: Rect, pointer: Pos2, count: f64) {
        let (wheel, pinch) = ui.input(|input| (input.smooth_scroll_delta(), input.zoom_delta()));
        let (old, share) =
            (self.zoomed.clone().unwrap_or(0.0..count), f64::from((pointer.x - plot.left()) / plot.width()));
        let was = old.end - old.start;
        let length = (was / f64::from(pinch * (wheel.y / 200.0).exp())).max(LEAST_SHOWN).min(count);
        let start = old.start + share * (was - length) - f64::from(wheel.x / plot.width()) * length;
        let start = start.clamp(0.0, count - length);
        self.zoomed = (length < count).then_some(start..start + length);
    }

    pub fn show(
        &mut self,
        ui: &mut Ui,
        pool: &Pool,
        height: f32,
        explorer: &mut Explorer,
        diagnosis: Option<&Diagnosis>,
    ) {
        let ((rect, _), colours) =
            (ui.allocate_exact_size(vec2(ui.available_width(), height), Sense::hover()), palette(ui));
        let (source, plot) = (
            explorer.source(),
            Rect::from_min_max(rect.min + vec2(GUTTER, 0.0), rect.max - vec2(SCALE_WIDTH, AXIS_HEIGHT)),
        );
        let (rank, painter) = (source.rank(), ui.painter_at(rect.expand(6.0)));
        let current = pass_index(rank, explorer.event);
        let count = pass_count(rank).max(current + 1).min(rank.steps.passes().len());
        let response =
            ui.interact(plot.with_max_y(rect.bottom()), ui.scope_id().with("timeline"), Sense::click_and_drag());
        let response = named(response, || "Timeline".to_owned());
        response.hover_pos().into_iter().for_each(|pointer| self.steer(ui, plot, pointer, count as f64));
        let zoomed = self.zoomed.as_ref().map(|it| it.start as usize..(it.end.ceil() as usize).min(count));
        let axis = Axis { plot, shown: zoomed.filter(|shown| !shown.is_empty()).unwrap_or(0..count) };
        let (shown, most, taken) = (axis.shown.clone(), (plot.width() / 2.0) as usize, source.clone());
        let key = (Same::as_(&source.run), rank.number, shown.clone(), most);
        let all = self.buckets.latest(pool, key, move |_| buckets(taken.rank(), shown, most));
        let Some(all) = all.filter(|_| count > 0 && plot.width() > 0.0) else { return };

        let inside = painter.with_clip_rect(plot.with_max_y(rect.bottom()).expand2(vec2(4.0, 6.0)));
        let band = |pass: usize| {
            let (x, width) = (axis.middle(&(pass..pass + 1)), (plot.width() / axis.shown.len() as f32).max(2.0));
            Rect::from_center_size(pos2(x, plot.center().y), vec2(width, plot.height()))
        };
        inside.rect_filled(
            band(current),
            3.0,
            colours.accent.gamma_multiply(if band(0).width() > 6.0 { 0.12 } else { 0.8 }),
        );
        let own = measures(rank, current);
        for (measure, colour) in
            [colours.accent, colours.phase(gradtape_recorder::format::Phase::Backward), colours.good]
                .into_iter()
                .enumerate()
        {
            let top = plot.top() + plot.height() * measure as f32 / 3.0;
            let row = plot.with_min_y(top).with_max_y(top + plot.height() / 3.0);
            painter.hline(plot.x_range(), row.bottom(), (1.0, colours.border.gamma_multiply(0.6)));
            track(&inside, &axis, row.shrink2(vec2(0.0, 4.0)), &all, measure, colour, colours);
            Scale::of_measure(&all, measure)
                .iter()
                .for_each(|scale| scale_ends(&painter, row, scale, measure, colours));
            let mut line = row.with_min_x(rect.left()).with_max_x(plot.left() - 12.0);
            Ink(strong(11.5), colour).left(&painter, &mut line, MEASURES[measure]);
            let tone = own[measure].non_finite.map_or(colours.text, |value| colours.non_finite(value));
            Ink(mono(11.0), tone).right(
                &painter,
                &mut line,
                &value_text(measure, &own[measure]).unwrap_or("–".to_owned()),
            );
        }
        ruler(&painter, &axis, rank, &all, colours);
        legend(&painter, pos2(rect.left() + 5.0, plot.bottom() + 8.0), colours);
        for listed in diagnosis.iter().flat_map(|it| &it.failures).filter(|listed| listed.rank == rank.number).take(200)
        {
            let at = band(pass_index(rank, listed.place.event)).center_top() + vec2(0.0, -5.0);
            inside.vline(at.x, plot.y_range(), (1.0, colours.bad.gamma_multiply(0.6)));
            pennant(&inside, at, colours.bad);
        }

        let Some(pass) = response.hover_pos().or(response.interact_pointer_pos()).map(|at| axis.pass_at(at.x)) else {
            return;
        };
        inside.rect_filled(band(pass), 3.0, colours.text.gamma_multiply(0.08));
        let (numbered, measures) = (&rank.steps.passes()[pass], measures(rank, pass));
        let mut lines = vec![format!(
            "Step {}{}",
            grouped(numbered.step),
            if numbered.pass.skipped { ", a skipped update" } else { "" }
        )];
        lines.extend((0..3).filter_map(|at| Some(format!("{} {}", MEASURES[at], value_text(at, &measures[at])?))));
        if (response.clicked() || response.dragged()) && pass != current {
            explorer.go_to_pass(rank.number, pass);
        }
        response.on_hover_text_at_pointer(lines.join("\n"));
    }
}
