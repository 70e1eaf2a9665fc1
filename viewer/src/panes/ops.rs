//! The step's ops in order, with search.

use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::keys::Command;
use crate::request::Request;
use crate::theme::{palette, phase_mark, regular, strong};
use crate::widgets::{Ink, ROW_HEIGHT, badge, dim, link, row, section_with, whereabouts};
use egui::{ScrollArea, TextEdit, Ui, vec2};
use gradtape_debugger::graph::{Filter, Sheet};
use gradtape_debugger::words::counted;
use gradtape_recorder::format::EventId;
use std::ops::Range;
use std::sync::Arc;

const SEARCH_HELP: &str = "Every word must match a name, module, line or shape.\n\
    op:mm  module:encoder  line:41  ask for one of them, and  >1MB  for a size.";

type Found = (Arc<Sheet>, Vec<u32>);

#[derive(Default)]
pub struct OpList {
    pub wants_focus: bool,
    /// The user wants it tall, at the cost of the diagnosis above it.
    pub is_raised: bool,
    filter: Filter,
    found: Option<Arc<Found>>,
    search: Job<(Same<Sheet>, Filter), Found>,
    /// The change of selection, the list and the height that it last scrolled for.
    followed: Option<(u64, Same<Found>, bool)>,
    visible: Range<usize>,
}

fn op_row(ui: &mut Ui, sheet: &Sheet, index: u32, is_selected: bool) -> egui::Response {
    let (colours, site, facts) = (palette(ui), sheet.site(index), sheet.row(index));
    let name = || format!("Op {}: {} {} at {}", index + 1, site.phase.name(), site.name, site.line);
    let (mut line, response) = row(ui, ROW_HEIGHT, is_selected, name);
    let painter = ui.painter();
    Ink(regular(8.0), colours.phase(site.phase)).left(painter, &mut line, phase_mark(site.phase));
    if let Some((word, colour)) = colours.health(facts.health) {
        badge(painter, &mut line, word, colour, 10.0);
    }
    Ink(strong(12.0), if facts.is_view { colours.dim } else { colours.text }).left(painter, &mut line, &site.name);
    if line.width() > 70.0 + 5.6 * sheet.shape(index).len() as f32 {
        Ink(regular(11.0), colours.dim).right(painter, &mut line, sheet.shape(index));
    }
    let place = whereabouts(&site.place, (line.width() / 6.4) as usize);
    Ink(regular(11.5), colours.dim).left(painter, &mut line, &place);
    response
}

impl OpList {
    /// The op after the selected one in the list, or before it.
    pub fn neighbour(&self, explorer: &Explorer, forwards: bool) -> Option<EventId> {
        let (sheet, rows) = self.found.as_deref()?;
        let mut ops = rows.iter().map(|&row| sheet.row(row).id);
        if forwards { ops.find(|&op| op > explorer.event) } else { ops.rfind(|&op| op < explorer.event) }
    }

    fn controls(&mut self, ui: &mut Ui, requests: &mut Vec<Request>) {
        let field = TextEdit::singleline(&mut self.filter.text).hint_text("Search name, module, line, >1MB");
        let field = ui.add(field.desired_width(f32::INFINITY).margin(vec2(8.0, 5.0))).on_hover_text(SEARCH_HELP);
        if std::mem::take(&mut self.wants_focus) {
            field.request_focus();
        }
        self.is_raised |= field.changed();
        if field.lost_focus() && ui.input(|input| input.key_pressed(egui::Key::Enter)) {
            requests.push(Request::Command(Command::Op(true)));
        }
        ui.horizontal(|ui| {
            self.is_raised |= ui.checkbox(&mut self.filter.only_non_finite, "Only non-finite").changed();
            self.is_raised |= ui.checkbox(&mut self.filter.with_views, "Views").changed();
            let words = if ui.available_width() > 66.0 { "Next bad ↓" } else { "↓" };
            ui.with_layout(egui::Layout::right_to_left(egui::Align::Center), |ui| {
                let next = link(ui, words).on_hover_text("The next op that gave a NaN or an Inf (N)");
                requests.extend(next.clicked().then_some(Request::Command(Command::NonFinite(true))));
            });
        });
    }

    pub fn show(&mut self, ui: &mut Ui, pool: &Pool, explorer: &mut Explorer, requests: &mut Vec<Request>) {
        self.found = explorer.selection.clone().and_then(|selection| {
            let (filter, sheet) = (self.filter.clone(), selection.sheet);
            self.search.latest(pool, (Same::as_(&sheet), filter.clone()), move |_| {
                let rows = sheet.search(&filter);
                (sheet, rows)
            })
        });
        let title = self.found.as_deref().map_or("Ops".to_owned(), |(sheet, _)| format!("Ops of step {}", sheet.step));
        section_with(ui, &title, |ui| {
            self.is_raised ^= link(ui, if self.is_raised { "Shrink" } else { "Expand" }).clicked();
            if let Some((_, rows)) = self.found.as_deref() {
                dim(ui, counted(rows.len() as u64, "op"));
            }
        });
        self.controls(ui, requests);
        let Some(found) = self.found.clone() else { return ui.take_available_space() };
        let (sheet, rows) = &*found;
        if ui.available_height() < 2.0 * ROW_HEIGHT {
            self.followed = None;
            return ui.take_available_space();
        }
        if rows.is_empty() {
            dim(ui, "No op of this step matches.");
        }
        let mut area = ScrollArea::vertical().id_salt("ops").auto_shrink(false).min_scrolled_height(0.0);
        let now = Some((explorer.moves, Same::as_(&found), self.is_raised));
        if self.followed != now {
            let at = rows.partition_point(|&row| Some(row) < sheet.row_near(explorer.event));
            let is_same_list = self
                .followed
                .as_ref()
                .is_some_and(|(_, list, was_raised)| *list == Same::as_(&found) && *was_raised == self.is_raised);
            if !is_same_list || at <= self.visible.start || at + 2 >= self.visible.end {
                let above = (ui.available_height() * 0.4 / ROW_HEIGHT) as usize;
                area = area.vertical_scroll_offset(at.saturating_sub(above) as f32 * ROW_HEIGHT);
            }
            self.followed = now;
        }
        ui.spacing_mut().item_spacing.y = 0.0;
        area.show_rows(ui, ROW_HEIGHT, rows.len(), |ui, visible| {
            for &index in rows.get(visible.clone()).unwrap_or_default() {
                if op_row(ui, sheet, index, sheet.row(index).id == explorer.event).clicked() {
                    explorer.go_on(sheet.rank, sheet.row(index).id);
                }
            }
            self.visible = visible;
        });
    }
}
