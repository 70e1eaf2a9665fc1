//! The bar along the top.

use crate::Pane;
use crate::keys::Command;
use crate::request::Request;
use crate::session::{Session, can_grow};
use crate::theme::{palette, strong};
use crate::widgets::file_name;
use crate::widgets::{dim, pill, tab};
use egui::{Align, Frame, Layout, Panel, RichText, Sense, Ui, vec2};
use gradtape_debugger::timeline::pass_index;
use gradtape_debugger::words::counted;
use std::path::PathBuf;

const ACTIONS_WIDTH: f32 = 400.0;

pub fn logo(ui: &mut Ui, height: f32) {
    let ((rect, _), colours) = (ui.allocate_exact_size(vec2(height * 1.5, height), Sense::hover()), palette(ui));
    let radius = height * 0.27;
    let reels = [-1.45, 1.45].map(|side| rect.center() + vec2(side * radius, 0.0));
    ui.painter().line_segment(reels.map(|at| at + vec2(0.0, radius * 1.2)), (height * 0.09, colours.wire));
    for (centre, colour) in reels.into_iter().zip([colours.accent, colours.bad]) {
        ui.painter().circle_stroke(centre, radius, (height * 0.12, colour));
    }
}

fn identity(ui: &mut Ui, session: &mut Session) {
    let (colours, run) = (palette(ui), session.explorer.run.clone());
    let name = egui::Label::new(RichText::new(file_name(&run.trace.path)).font(strong(13.5))).truncate();
    ui.allocate_ui(vec2(200.0, 20.0), |ui| ui.add(name).on_hover_text(run.trace.path.display().to_string()));
    if let Some(Ok(diagnosis)) = session.answer.as_deref() {
        let (word, tone) = diagnosis.badge();
        pill(ui, word, colours.tone(tone));
        if !diagnosis.missing.is_empty() {
            pill(ui, "Incomplete", colours.warning).on_hover_text(diagnosis.missing.join("\n"));
        }
        if ui.available_width() > 1100.0 {
            dim(ui, format!("{} on {}", counted(diagnosis.coverage.ops, "op"), run.framework()));
        }
    }
    if run.ranks.len() > 1 {
        ui.menu_button(format!("Rank {} of {}", session.explorer.rank, run.ranks.len()), |ui| {
            egui::ScrollArea::vertical().show(ui, |ui| {
                let explorer = &mut session.explorer;
                for rank in &run.ranks {
                    if ui.button(format!("Rank {}", rank.number)).clicked() {
                        explorer.go_to_pass(rank.number, pass_index(explorer.rank(), explorer.event));
                    }
                }
            });
        });
    }
    if can_grow(&run) {
        ui.checkbox(&mut session.is_following, "Follow").on_hover_text("Keep reading while the run is recorded");
    }
}

pub fn show(ui: &mut Ui, mut session: Option<&mut Session>, recent: &[PathBuf], requests: &mut Vec<Request>) {
    let frame = Frame::new().fill(palette(ui).panel).inner_margin(vec2(12.0, 0.0));
    let width = ui.available_width();
    Panel::top("toolbar").frame(frame).exact_size(42.0).resizable(false).show(ui, |ui| {
        ui.horizontal_centered(|ui| {
            logo(ui, 20.0);
            match &mut session {
                Some(session) => identity(ui, session),
                None => _ = ui.label(RichText::new("gradtape").font(strong(13.5))),
            }
            let mut opened = None;
            let mut offer = |ui: &mut Ui, is_chosen: bool, text: &str, command: Command| {
                requests.extend(tab(ui, is_chosen, text).clicked().then_some(Request::Command(command)));
            };
            ui.spacing_mut().item_spacing.x = 2.0;
            if let Some(session) = &session {
                ui.add_space((width / 2.0 - 180.0 - ui.cursor().left()).max(12.0));
                let panes = [(Pane::Graph, "Graph"), (Pane::Values, "Values"), (Pane::Memory, "Memory")];
                let diff = session.comparison.as_ref().map(|_| (Pane::Diff, "Diff"));
                for (pane, name) in panes.into_iter().chain([(Pane::Layers, "Layers"), (Pane::Run, "Run")]).chain(diff)
                {
                    offer(ui, session.pane == pane, name, Command::Show(pane));
                }
            }
            let is_report = session.as_ref().map(|session| session.explorer.run.is_report());
            let actions = [
                Some(("Open…", Command::Open)),
                is_report.map(|_| ("Compare…", Command::Compare)),
                (is_report == Some(false)).then_some(("Report…", Command::SaveReport)),
                Some((if ui.visuals().dark_mode { "Light" } else { "Dark" }, Command::Theme)),
                Some(("Keys", Command::Help)),
            ];
            let actions = actions.into_iter().flatten();
            let mut list_recent = |ui: &mut Ui| {
                opened = recent.iter().find(|path| ui.button(path.display().to_string()).clicked()).cloned();
            };
            ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
                if ui.available_width() < ACTIONS_WIDTH {
                    egui::Popup::menu(&tab(ui, false, "Menu")).show(|ui| {
                        actions.for_each(|(text, command)| offer(ui, false, text, command));
                        list_recent(ui);
                    });
                    return;
                }
                for (text, command) in actions.rev() {
                    if command == Command::Open && !recent.is_empty() {
                        egui::Popup::menu(&tab(ui, false, "Recent")).show(&mut list_recent);
                    }
                    offer(ui, false, text, command);
                }
            });
            requests.extend(opened.map(|path| Request::Open(path, None)));
        });
    });
}
