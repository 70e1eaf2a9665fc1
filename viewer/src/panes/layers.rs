//! The layers by steps, as a heat map whose cells lead to their ops.

use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::request::Request;
use crate::theme::{Palette, mix, mono, palette, regular};
use crate::widgets::{Ink, badge, choice, cross, dim, named, notice};
use egui::{Align2, Color32, CursorIcon, Mesh, Rect, ScrollArea, Sense, StrokeKind, Ui, pos2, vec2};
use gradtape_debugger::Run;
use gradtape_debugger::layers::{Layer, Layers, Measure, Shades, known};
use gradtape_debugger::words::{grouped, number};
use gradtape_recorder::format::EventId;
use std::sync::Arc;

const ROW_HEIGHT: f32 = 20.0;
const VALUE_WIDTH: f32 = 76.0;

/// A layer's place among all, a step, and what was shown of it.
type Cell = (usize, u64, Measure);

pub struct LayersPane {
    measure: Measure,
    layers: Job<(Same<Run>, u32), Layers>,
    clicked: Option<Cell>,
    op: Job<(Same<Layers>, Cell), Option<EventId>>,
}

impl Default for LayersPane {
    fn default() -> LayersPane {
        LayersPane { measure: Measure::GradientNorm, layers: Job::default(), clicked: None, op: Job::default() }
    }
}

/// What all the rows share.
struct Grid<'a> {
    steps: &'a [u64],
    /// The column of the step on show.
    current: Option<usize>,
    shades: Shades,
    colours: &'a Palette,
}

fn plot_in(line: Rect) -> Rect {
    line.with_min_x(line.left() + (line.width() * 0.34).min(330.0)).with_max_x(line.right() - VALUE_WIDTH)
}

fn shade(colours: &Palette, share: f32) -> Color32 {
    mix(colours.raised, colours.good, 0.08 + 0.92 * share)
}

impl Grid<'_> {
    fn cell(&self, plot: Rect, column: usize) -> Rect {
        let x = |column: usize| (plot.left() + plot.width() * column as f32 / self.steps.len() as f32).round();
        Rect::from_x_y_ranges(x(column)..=x(column + 1), plot.y_range())
    }

    fn legend(&self, ui: &mut Ui) {
        dim(ui, number(self.shades.ends[0].into()));
        let (bar, _) = ui.allocate_exact_size(vec2(96.0, 10.0), Sense::hover());
        for part in 0..24 {
            let rect = Rect::from_min_size(bar.min + vec2(4.0 * part as f32, 0.0), vec2(4.0, bar.height()));
            ui.painter().rect_filled(rect, 0.0, shade(self.colours, part as f32 / 23.0));
        }
        dim(ui, number(self.shades.ends[1].into()) + if self.shades.is_log { ", logarithmic" } else { "" });
    }

    fn ruler(&self, ui: &mut Ui) {
        let (line, _) = ui.allocate_exact_size(vec2(ui.available_width(), 16.0), Sense::hover());
        let (plot, ink) = (plot_in(line), Ink(regular(10.0), self.colours.dim));
        let stride = (self.steps.len() as f32 * 80.0 / plot.width().max(80.0)).ceil().max(1.0) as usize;
        for (column, &step) in self.steps.iter().enumerate().step_by(stride) {
            let at = self.cell(plot, column).left_center();
            ink.fit(ui.painter(), at, Align2::LEFT_CENTER, &format!("step {}", grouped(step)), 78.0);
        }
    }

    /// Returns the step that was clicked.
    fn row(&self, ui: &mut Ui, layer: &Layer, series: &[f32]) -> Option<u64> {
        let (line, _) = ui.allocate_exact_size(vec2(ui.available_width(), ROW_HEIGHT), Sense::hover());
        let (plot, painter, colours) = (plot_in(line).shrink2(vec2(0.0, 1.0)), ui.painter(), self.colours);
        let mut label = line.with_max_x(plot.left() - 8.0);
        layer.odd.into_iter().for_each(|odd| badge(painter, &mut label, odd.words(), colours.warning, 9.5));
        Ink(regular(12.0), colours.text).left(painter, &mut label, &layer.name);
        let mut mesh = Mesh::default();
        for (column, &value) in series.iter().enumerate().filter(|(_, value)| !value.is_nan()) {
            let colour = if value.is_finite() { shade(colours, self.shades.share(value)) } else { colours.bad };
            mesh.add_colored_rect(self.cell(plot, column), colour);
        }
        painter.add(mesh);
        let first_bad = series.iter().position(|value| value.is_infinite());
        first_bad.into_iter().for_each(|column| cross(painter, self.cell(plot, column).center(), 3.0, colours.canvas));
        let text = |value: f32| match value {
            _ if value.is_nan() => "not measured".to_owned(),
            f32::INFINITY => "not finite".to_owned(),
            _ => number(value.into()),
        };
        if let Some(column) = self.current {
            let rect = self.cell(plot, column);
            painter.line_segment(
                [pos2(rect.center().x, line.top()), pos2(rect.center().x, line.bottom())],
                (1.0, colours.accent),
            );
        }
        let shown = known(&series[..self.current.map_or(series.len(), |column| column + 1)]).next_back();
        Ink(mono(11.0), colours.dim).right(
            painter,
            &mut line.with_min_x(plot.right()),
            &shown.map_or("–".to_owned(), text),
        );
        let response = ui.interact(plot, ui.scope_id().with(&layer.name), Sense::click());
        let response =
            named(response, || format!("History of {}", layer.name)).on_hover_cursor(CursorIcon::PointingHand);
        let share = (response.hover_pos().or(response.interact_pointer_pos())?.x - plot.left()) / plot.width();
        let column = ((share * self.steps.len() as f32) as usize).min(self.steps.len() - 1);
        painter.rect_stroke(self.cell(plot, column), 0.0, (1.5, colours.text), StrokeKind::Outside);
        let hint = format!("{}\nStep {}: {}", layer.name, grouped(self.steps[column]), text(series[column]));
        response.on_hover_text_at_pointer(hint).clicked().then_some(self.steps[column])
    }
}

impl LayersPane {
    fn follow_click(
        &mut self,
        pool: &Pool,
        layers: &Arc<Layers>,
        explorer: &mut Explorer,
        requests: &mut Vec<Request>,
    ) {
        let Some(cell @ (layer, step, measure)) = self.clicked else { return };
        let (source, shared) = (explorer.source(), Arc::clone(layers));
        let seek = move |_: &dyn Fn() -> bool| shared.all().nth(layer)?.op_in(source.rank(), step, measure);
        match self.op.want(pool, (Same::as_(layers), cell), seek).as_deref() {
            None => return,
            Some(Some(op)) => explorer.go(*op),
            Some(None) => {
                requests.push(Request::Tell(format!("The trace has no op of that layer in step {}.", grouped(step))))
            }
        }
        self.clicked = None;
    }

    pub fn show(&mut self, ui: &mut Ui, pool: &Pool, explorer: &mut Explorer, requests: &mut Vec<Request>) {
        let source = explorer.source();
        let key = (Same::as_(&source.run), explorer.rank);
        let Some(layers) = self.layers.latest(pool, key, move |_| Layers::of(source.rank(), &[])) else { return };
        if layers.steps.is_empty() {
            return notice(ui, "This trace has no history of layers, which begins with a run's first update.");
        }
        let measures =
            Vec::from_iter(Measure::OF_MODULES.into_iter().chain(Measure::OF_PARAMETERS).map(|it| (it, it.names()[1])));
        ui.horizontal_wrapped(|ui| choice(ui, &mut self.measure, &measures));
        let rows =
            Vec::from_iter(layers.all().enumerate().filter_map(|(at, it)| Some((at, it, it.series(self.measure)?))));
        let step = explorer.rank().steps.step_of(explorer.event);
        let grid = Grid {
            steps: &layers.steps,
            current: layers.steps.partition_point(|&other| other <= step).checked_sub(1),
            shades: Shades::over(rows.iter().flat_map(|(.., series)| known(series))),
            colours: palette(ui),
        };
        ui.horizontal(|ui| grid.legend(ui));
        grid.ruler(ui);
        ui.spacing_mut().item_spacing.y = 0.0;
        ScrollArea::vertical().id_salt("layers").auto_shrink(false).show_rows(
            ui,
            ROW_HEIGHT,
            rows.len(),
            |ui, shown| {
                for &(at, layer, series) in &rows[shown] {
                    self.clicked = grid.row(ui, layer, series).map(|step| (at, step, self.measure)).or(self.clicked);
                }
            },
        );
        self.follow_click(pool, &layers, explorer, requests);
    }
}
