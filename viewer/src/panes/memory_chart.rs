//! Live bytes, stacked by kind.

use crate::theme::{palette, regular, strong};
use crate::widgets::{Ink, named, size};
use egui::{Align2, Mesh, Rect, Sense, Shape, StrokeKind, Ui, Vec2, pos2, vec2};
use gradtape_debugger::memory::Column;
use gradtape_recorder::format::EventId;

const GUTTER: f32 = 66.0;
/// Room at the right, so that a request refused at the very end can be drawn.
const REQUEST_WIDTH: f32 = 10.0;

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub capacity_bytes: Option<u64>,
    /// The event, what was alive then, and the request.
    pub refused: Option<(EventId, u64, u64)>,
}

pub struct Stacked<'a> {
    pub name: &'a str,
    pub columns: &'a [Column],
    pub limits: Limits,
    pub cursor: EventId,
    /// What to write under a column.
    pub caption: &'a dyn Fn(&Column) -> String,
}

impl Stacked<'_> {
    /// Returns the peak of a column that was clicked.
    pub fn show(&self, ui: &mut Ui, room: Vec2) -> Option<EventId> {
        let ((rect, response), colours) = (ui.allocate_exact_size(room, Sense::click_and_drag()), palette(ui));
        let (painter, ink, columns) = (ui.painter(), Ink(regular(10.0), colours.dim), self.columns);
        painter.rect_filled(rect, 7.0, colours.panel);
        let plot = Rect::from_min_max(rect.min + vec2(GUTTER, 16.0), rect.max - vec2(12.0 + REQUEST_WIDTH, 22.0));
        let (first, last) = (columns.first()?, columns.last()?);
        let refused = self.limits.refused.filter(|(at, ..)| (first.events.start..=last.events.end).contains(at));
        let needed = refused.map(|(_, alive, request)| alive.saturating_add(request));
        let peak = columns.iter().map(Column::bytes).chain(needed).max()?.max(1);
        // A limit far above would flatten the chart.
        let capacity = self.limits.capacity_bytes.filter(|&capacity| capacity / 4 <= peak);
        let top = peak.max(capacity.unwrap_or(0));
        let (y, width) = (
            |bytes: u64| plot.bottom() - plot.height() * (bytes as f32 / top as f32),
            plot.width() / columns.len() as f32,
        );
        let x = |column: usize| plot.left() + width * column as f32;
        let unit = (top / 4).max(1).checked_next_power_of_two().unwrap_or(1 << 63);
        for bytes in (0..=top / unit).map(|line| line * unit) {
            painter.hline(plot.x_range(), y(bytes), (1.0, colours.border.gamma_multiply(0.7)));
            ink.fit(painter, pos2(plot.left() - 7.0, y(bytes)), Align2::RIGHT_CENTER, &size(bytes), GUTTER);
        }
        let mut stacks = Mesh::default();
        for (index, column) in columns.iter().enumerate() {
            let (mut below, right) = (0u64, x(index + 1) - if width > 20.0 { 1.0 } else { 0.0 });
            for (colour, bytes) in colours.bands().zip(column.bands()).filter(|(_, bytes)| *bytes > 0) {
                let bottom = y(below);
                below = below.saturating_add(bytes);
                stacks.add_colored_rect(Rect::from_min_max(pos2(x(index), y(below)), pos2(right, bottom)), colour);
            }
        }
        painter.add(stacks);
        let mut caption_end = f32::MIN;
        for run in Vec::from_iter(columns.iter().map(self.caption).enumerate()).chunk_by(|a, b| a.1 == b.1) {
            let (left, text) = (x(run[0].0), &run[0].1);
            if left > caption_end && left + 6.0 * text.len() as f32 <= rect.right() {
                painter.vline(left, plot.bottom()..=plot.bottom() + 14.0, (1.0, colours.border));
                caption_end =
                    ink.fit(painter, pos2(left + 4.0, plot.bottom() + 4.0), Align2::LEFT_TOP, text, 99.0).right()
                        + 24.0;
            }
        }
        if let Some(capacity) = capacity {
            let ends = [plot.left(), plot.right() + REQUEST_WIDTH].map(|x| pos2(x, y(capacity)));
            painter.extend(Shape::dashed_line(&ends, (1.3, colours.bad), 6.0, 4.0));
            let text = format!("limit {}", size(capacity));
            Ink(strong(10.5), colours.bad).patch(
                painter,
                ends[0] + vec2(6.0, 0.0),
                Align2::LEFT_CENTER,
                &text,
                colours.panel,
            );
        }
        let column_of = |event: EventId| columns.partition_point(|it| it.events.end <= event).min(columns.len() - 1);
        if (first.events.start..last.events.end).contains(&self.cursor) {
            let at = x(column_of(self.cursor)) + width / 2.0;
            painter.vline(at, plot.top() - 4.0..=plot.bottom(), (1.3, colours.text));
            painter.circle_filled(pos2(at, plot.top() - 4.0), 2.8, colours.text);
        }
        if let Some((at, alive, request)) = refused {
            let left = x(column_of(at) + 1);
            let bar = Rect::from_min_max(
                pos2(left, y(alive.saturating_add(request)).min(y(alive) - 4.0)),
                pos2(left + REQUEST_WIDTH, y(alive)),
            );
            painter.rect(bar, 1.0, colours.bad.gamma_multiply(0.5), (1.2, colours.bad), StrokeKind::Inside);
            let (text, anchor) =
                (format!("{} refused", size(request)), pos2(left - 8.0, bar.top().max(rect.top() + 10.0)));
            Ink(strong(10.5), colours.canvas).patch(painter, anchor, Align2::RIGHT_CENTER, &text, colours.bad);
        }
        let response = named(response, || self.name.to_owned());
        let pointer = response.hover_pos().or(response.interact_pointer_pos())?;
        let column = &columns[(((pointer.x - plot.left()) / width) as usize).min(columns.len() - 1)];
        let response =
            response.on_hover_text_at_pointer(format!("{}: {}", (self.caption)(column), size(column.bytes())));
        (response.clicked() || response.dragged()).then_some(column.at.max(column.events.start))
    }
}
