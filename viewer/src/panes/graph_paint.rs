//! Painting a scene. Only what is on the screen costs anything.

use super::camera::Camera;
use crate::theme::{Palette, mix, phase_mark, regular, strong};
use crate::widgets::{Ink, badge, size};
use egui::emath::RectTransform;
use egui::epaint::{CubicBezierShape, TextShape};
use egui::{Align2, Color32, Painter, Pos2, Rect, Shape, Stroke, StrokeKind, Vec2, pos2, vec2};
use gradtape_debugger::graph::{Health, Item, Link, Scene, Sheet};
use gradtape_debugger::words::number;
use gradtape_recorder::format::Phase;

/// Smaller text cannot be read.
const LEAST_TEXT_ZOOM: f32 = 0.45;
const DOT_PITCH: f32 = 28.0;
const MOST_IN_MINIATURE: usize = 1500;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Colouring {
    #[default]
    Health,
    Magnitude,
    Memory,
}

pub struct Picture<'a> {
    pub sheet: &'a Sheet,
    pub scene: &'a Scene,
    pub camera: Camera,
    pub colours: &'static Palette,
    pub colouring: Colouring,
    /// Rows.
    pub selected: Option<u32>,
    pub cause: Option<u32>,
    pub flag: &'static str,
    /// An item.
    pub hovered: Option<usize>,
}

/// What a box says of itself, be it an op or a group.
struct Facts {
    phase: Phase,
    health: Health,
    peak: Option<f32>,
    new_bytes: u64,
}

fn curve(points: [Pos2; 4]) -> Vec<Pos2> {
    CubicBezierShape::from_points_stroke(points, false, Color32::TRANSPARENT, Stroke::NONE).flatten(Some(0.15))
}

impl Picture<'_> {
    fn facts(&self, item: &Item) -> Facts {
        let first = self.sheet.rows_of(item.member).start;
        let (row, phase) = (self.sheet.row(first), self.sheet.site(first).phase);
        match self.sheet.group(item.member) {
            Some(group) => Facts { phase, health: group.health, peak: group.peak, new_bytes: group.new_bytes },
            None => Facts { phase, health: row.health, peak: row.peak, new_bytes: row.new_bytes },
        }
    }

    /// In steps, or zooming would fill the font atlas.
    fn font_size(&self, size: f32) -> f32 {
        (size * self.camera.zoom * 2.0).round() / 2.0
    }

    fn selected_item(&self) -> Option<usize> {
        self.scene.item_of(self.selected?)
    }

    /// A box's word and colour, and how strongly to tint it.
    fn mark(&self, facts: &Facts, most_bytes: u64) -> Option<(String, Color32, f32)> {
        let colours = self.colours;
        let health = colours.health(facts.health).map(|(word, colour)| (word.to_owned(), colour, 0.13));
        match self.colouring {
            Colouring::Health => {
                health.map(|(word, colour, tint)| (word, colour, tint * f32::from(facts.health.is_bad())))
            }
            Colouring::Magnitude if facts.health.is_bad() => health,
            Colouring::Magnitude => facts.peak.map(|peak| {
                let colour = if peak < 1.0 { colours.accent } else { colours.good };
                (number(peak.into()), colour, (peak.max(1e-30).log10().abs() / 12.0).min(0.4))
            }),
            Colouring::Memory => (facts.new_bytes > 0).then(|| {
                (size(facts.new_bytes), colours.good, 0.4 * (facts.new_bytes as f32 / most_bytes as f32).sqrt())
            }),
        }
    }

    fn frame_fill(&self, item: &Item) -> Color32 {
        mix(self.colours.canvas, self.colours.phase(self.facts(item).phase), 0.025 + 0.016 * item.depth.min(8) as f32)
    }

    fn frame(&self, painter: &Painter, index: usize, item: &Item, rect: Rect) {
        let (zoom, phase) = (self.camera.zoom, self.facts(item).phase);
        let (colour, fill) = (self.colours.phase(phase), self.frame_fill(item));
        let border = mix(fill, colour, if self.hovered == Some(index) { 0.8 } else { 0.25 });
        // A GPU gains nothing from corners that lie far off the screen.
        painter.rect(
            rect.intersect(self.camera.screen.expand(40.0)),
            9.0 * zoom,
            fill,
            (1.0, border),
            StrokeKind::Inside,
        );
        if zoom >= LEAST_TEXT_ZOOM {
            let title =
                if item.depth == 0 { format!("{} {}", phase_mark(phase), item.title) } else { item.title.clone() };
            let ink = Ink(strong(self.font_size(11.0)), mix(self.colours.dim, colour, 0.55));
            let room = (rect.width() - 20.0 * zoom).min(270.0 * zoom);
            ink.fit(painter, rect.min + vec2(11.0, 13.0) * zoom, Align2::LEFT_CENTER, &title, room);
            // Where the title is off the screen, it runs down the margin, in which no box or wire ever lies.
            let top = self.camera.screen.top() + 8.0;
            if rect.top() + 24.0 * zoom < top {
                let galley = painter.layout_no_wrap(item.title.clone(), strong(self.font_size(9.5)), ink.1);
                let left = rect.left() + 7.0 * zoom - galley.size().y / 2.0;
                let foot = pos2(left, (top + galley.size().x).min(rect.bottom() - 8.0 * zoom));
                painter.add(TextShape::new(foot, galley, ink.1).with_angle(-std::f32::consts::FRAC_PI_2));
            }
        }
    }

    fn link(&self, painter: &Painter, link: &Link) {
        let (camera, colours, zoom) = (&self.camera, self.colours, self.camera.zoom);
        let [from, bend, mut to] = [link.from, [link.from[0], link.bend], link.to].map(|at| camera.point(at));
        if !Rect::from_two_pos(from, to).expand(8.0).intersects(camera.screen) {
            return;
        }
        let is_chosen = [self.selected_item(), self.hovered].contains(&Some(link.source));
        let (width, colour) = match (link.is_lit, is_chosen) {
            (true, _) => (2.4, colours.bad),
            (false, true) => (1.7, colours.accent),
            (false, false) => (1.2, colours.wire),
        };
        if link.arrives && zoom >= LEAST_TEXT_ZOOM {
            let side = (2.6 + width) * zoom;
            let head = vec![to, to + vec2(-side * 0.85, -side * 1.4), to + vec2(side * 0.85, -side * 1.4)];
            painter.add(Shape::convex_polygon(head, colour, Stroke::NONE));
            to.y -= side * 1.2;
        }
        let mut points = vec![from];
        if (to.x - from.x).abs() > 0.5 {
            let middle = (bend.y + to.y) / 2.0;
            points.extend(curve([bend, pos2(bend.x, middle), pos2(to.x, middle), to]));
        } else {
            points.push(to);
        }
        points.dedup_by(|a, b| a.distance(*b) < 0.1);
        painter.line(points, Stroke::new((width * zoom).max(0.8), colour));
    }

    /// What the selected op read from another phase. The layout leaves those edges out.
    fn saved_tensors(&self, painter: &Painter) {
        let Some((row, item)) = self.selected.zip(self.selected_item()) else { return };
        let side = |item: &Item| self.camera.rect(item.corner, item.size).right_center();
        let saved = self.sheet.producers(row).filter(|&from| self.sheet.site(from).phase != self.sheet.site(row).phase);
        for source in saved.take(8).filter_map(|from| self.scene.item_of(from)).filter(|&source| source != item) {
            let (from, to) = (side(&self.scene.items[source]), side(&self.scene.items[item]));
            // Its far end may be a long way off, and every dash is a shape.
            let from = self.camera.screen.expand(300.0).clamp(from);
            let bulge = from.x.max(to.x) + 110.0 * self.camera.zoom;
            if self.camera.screen.expand(300.0).contains(to) {
                let points = curve([from, pos2(bulge, from.y), pos2(bulge, to.y), to]);
                painter.extend(Shape::dashed_line(&points, (1.3, self.colours.accent.gamma_multiply(0.7)), 5.0, 4.0));
            }
        }
    }

    /// Under the wires, so that their arrows show.
    fn halo(&self, painter: &Painter) {
        let Some(item) = self.selected_item().map(|item| &self.scene.items[item]) else { return };
        let (rect, zoom, accent) = (self.camera.rect(item.corner, item.size), self.camera.zoom, self.colours.accent);
        painter.rect_filled(rect.expand(8.0 * zoom), 15.0 * zoom, accent.gamma_multiply(0.14));
        painter.rect_stroke(rect.expand(2.5 * zoom), 9.5 * zoom, (2.0, accent), StrokeKind::Outside);
    }

    fn block(&self, painter: &Painter, index: usize, item: &Item, rect: Rect, most_bytes: u64) {
        let (colours, zoom, facts) = (self.colours, self.camera.zoom, self.facts(item));
        let (mark, radius) = (self.mark(&facts, most_bytes), 7.0 * zoom);
        let plain = mix(colours.panel, colours.raised, if colours.panel == Color32::WHITE { 0.0 } else { 0.7 });
        let fill = mark.as_ref().map_or(plain, |(_, colour, tint)| mix(plain, *colour, *tint));
        let is_cause = self.cause.and_then(|row| self.scene.item_of(row)) == Some(index);
        let border = match (item.is_lit || is_cause, self.hovered == Some(index)) {
            (_, true) => Stroke::new(1.4, colours.accent),
            (true, _) => Stroke::new(1.4, colours.bad),
            _ => Stroke::new(1.0, mix(colours.border, colours.wire, 0.45)),
        };
        let is_group = self.sheet.group(item.member).is_some();
        if is_group && zoom >= LEAST_TEXT_ZOOM {
            let behind = rect.translate(vec2(3.5, 3.5) * zoom);
            painter.rect(behind, radius, plain, (1.0, border.color.gamma_multiply(0.55)), StrokeKind::Inside);
        }
        painter.rect(rect, radius, fill, border, StrokeKind::Inside);
        if zoom < LEAST_TEXT_ZOOM {
            return;
        }
        let (mut first, mut second) = rect.shrink2(vec2(9.0, 3.5) * zoom).split_top_bottom_at_fraction(0.54);
        if let Some((word, colour, _)) = &mark {
            badge(painter, &mut first, word, *colour, self.font_size(9.5));
        }
        let sign = Ink(regular(self.font_size(if is_group { 13.0 } else { 8.0 })), colours.phase(facts.phase));
        sign.fit(
            painter,
            first.left_center(),
            Align2::LEFT_CENTER,
            if is_group { "+" } else { phase_mark(facts.phase) },
            99.0,
        );
        (first.min.x, second.min.x) = (first.min.x + 13.0 * zoom, second.min.x + 13.0 * zoom);
        Ink(strong(self.font_size(12.5)), colours.text).left(painter, &mut first, &item.title);
        Ink(regular(self.font_size(10.5)), colours.dim).left(painter, &mut second, &item.subtitle);
        if !item.gives.is_empty() {
            let ink = Ink(regular(self.font_size(10.0)), colours.dim);
            let at = rect.center_bottom() + vec2(7.0, 14.0) * zoom;
            ink.fit(painter, at, Align2::LEFT_CENTER, &item.gives, rect.width() / 2.0 + 14.0 * zoom);
        }
    }

    /// Below the guilty op and to the left of its wire, where nothing else is drawn.
    fn flag(&self, painter: &Painter) {
        let Some(item) = self.cause.and_then(|row| self.scene.item_of(row)).map(|item| &self.scene.items[item]) else {
            return;
        };
        let (at, colours) = (self.camera.rect(item.corner, item.size).left_bottom(), self.colours);
        let ink = Ink(strong(self.font_size(9.5).max(8.0)), colours.canvas);
        ink.patch(
            painter,
            at + vec2(-5.0, -1.0) * self.camera.zoom,
            Align2::LEFT_TOP,
            &self.flag.to_uppercase(),
            colours.bad,
        );
    }

    /// They show the canvas moving where there is nothing else on it.
    fn dots(&self, painter: &Painter) {
        let (camera, mut mesh) = (&self.camera, egui::Mesh::default());
        let pitch = DOT_PITCH * camera.zoom / camera.zoom.log2().round().exp2();
        let along = |origin: f32, range: egui::Rangef| {
            let first = range.min + (origin - range.min).rem_euclid(pitch);
            (0..=(range.span() / pitch) as usize).map(move |nth| (first + nth as f32 * pitch).round())
        };
        let origin = camera.point([0.0; 2]);
        for y in along(origin.y, camera.screen.y_range()) {
            for x in along(origin.x, camera.screen.x_range()) {
                mesh.add_colored_rect(
                    Rect::from_min_size(pos2(x, y), Vec2::splat(2.0)),
                    self.colours.border.gamma_multiply(0.6),
                );
            }
        }
        painter.add(mesh);
    }

    pub fn paint(&self, painter: &Painter) {
        self.dots(painter);
        let placed = self.scene.items.iter().enumerate().map(|(at, it)| (at, it, self.camera.rect(it.corner, it.size)));
        let shown: Vec<_> = placed.filter(|(_, _, rect)| rect.expand(30.0).intersects(self.camera.screen)).collect();
        for &(index, item, rect) in shown.iter().filter(|(_, item, _)| item.is_open) {
            self.frame(painter, index, item, rect);
        }
        self.halo(painter);
        for is_lit in [false, true] {
            self.scene.links.iter().filter(|link| link.is_lit == is_lit).for_each(|link| self.link(painter, link));
        }
        self.saved_tensors(painter);
        let closed = self.scene.items.iter().filter(|item| !item.is_open && self.colouring == Colouring::Memory);
        let most_bytes = closed.map(|item| self.facts(item).new_bytes).max().unwrap_or(1);
        for &(index, item, rect) in shown.iter().filter(|(_, item, _)| !item.is_open) {
            self.block(painter, index, item, rect, most_bytes);
        }
        self.flag(painter);
    }

    pub fn miniature(&self, painter: &Painter, map: &RectTransform) {
        let (colours, selected) = (self.colours, self.selected_item());
        let stride = self.scene.items.len().div_ceil(MOST_IN_MINIATURE).max(1);
        for (index, item) in self.scene.items.iter().enumerate() {
            let rect = map.transform_rect(Rect::from_min_size(item.corner.into(), item.size.into()));
            let colour = match (item.is_open, item.is_lit) {
                _ if selected == Some(index) => colours.text,
                (false, true) => colours.bad,
                _ if index % stride != 0 => continue,
                (true, _) => colours.phase(self.facts(item).phase).gamma_multiply(0.07),
                (false, false) => colours.wire,
            };
            painter.rect_filled(Rect::from_center_size(rect.center(), rect.size().max(Vec2::splat(1.0))), 0.0, colour);
        }
    }
}
