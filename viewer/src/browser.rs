//! The dialog that opens and saves.
//!
//! It is the viewer's own, because a trace is a folder or a file and a system's dialog picks only one of the two, and
//! because a forwarded display has no system dialog.

use crate::job::{Job, Pool};
use crate::theme::{palette, regular, strong};
use crate::widgets::{Ink, ROW_HEIGHT, badge, dim, row};
use egui::{Key, ScrollArea, TextEdit, Ui};
use gradtape_recorder::remote::Address;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

struct Entry {
    name: String,
    is_trace: bool,
    is_folder: bool,
}

pub struct Browser {
    title: &'static str,
    is_saving: bool,
    folder: PathBuf,
    /// Relative to the folder, or absolute.
    typed: String,
    wants_focus: bool,
    listing: Job<PathBuf, Result<Vec<Entry>, String>>,
}

pub struct Choice {
    pub path: PathBuf,
    /// The user saw that a file is there, and asked to replace it.
    pub replaces: bool,
}

pub enum Outcome {
    Undecided,
    Cancelled,
    Chosen(Choice),
}

fn is_trace(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "tape") || path.join("attempt-0").is_dir()
}

fn list(folder: &Path) -> Result<Vec<Entry>, String> {
    let found = std::fs::read_dir(folder).map_err(|error| format!("Cannot read this folder: {error}"))?;
    let entries = found.flatten().map(|entry| Entry {
        name: entry.file_name().to_string_lossy().into_owned(),
        is_trace: is_trace(&entry.path()),
        is_folder: entry.path().is_dir(),
    });
    let mut entries: Vec<_> = entries.filter(|it| !it.name.starts_with('.') && (it.is_trace || it.is_folder)).collect();
    entries.sort_by_key(|entry| (!entry.is_trace, entry.name.to_lowercase()));
    Ok(entries)
}

impl Browser {
    /// It saves if it is given a name to suggest. It begins beside `near`, or in the working folder.
    pub fn new(title: &'static str, near: Option<&Path>, name: Option<String>) -> Browser {
        let near = near.filter(|near| Address::of(near).is_none());
        let beside = near.and_then(|near| Some(std::path::absolute(near).ok()?.parent()?.to_owned()));
        Browser {
            title,
            is_saving: name.is_some(),
            folder: beside.or_else(|| std::env::current_dir().ok()).unwrap_or_default(),
            typed: name.unwrap_or_default(),
            wants_focus: true,
            listing: Job::default(),
        }
    }

    fn entries(&mut self, ui: &mut Ui, entries: &[Entry]) -> Option<PathBuf> {
        let (colours, mut chosen) = (palette(ui), None);
        ui.spacing_mut().item_spacing.y = 0.0;
        ScrollArea::vertical().auto_shrink(false).show_rows(ui, ROW_HEIGHT, entries.len(), |ui, shown| {
            for entry in &entries[shown] {
                let (mut line, response) = row(ui, ROW_HEIGHT, entry.name == self.typed, || entry.name.clone());
                if entry.is_trace {
                    badge(
                        ui.painter(),
                        &mut line,
                        if entry.is_folder { "recording" } else { "packed" },
                        colours.accent,
                        10.0,
                    );
                    Ink(strong(12.5), colours.text).left(ui.painter(), &mut line, &entry.name);
                } else {
                    let name = format!("{}{MAIN_SEPARATOR}", entry.name);
                    Ink(regular(12.5), colours.text).left(ui.painter(), &mut line, &name);
                }
                match (response.clicked(), entry.is_trace, self.is_saving) {
                    (false, ..) => {}
                    (true, false, _) => self.folder.push(&entry.name),
                    (true, true, true) => self.typed = entry.name.clone(),
                    (true, true, false) => chosen = Some(self.folder.join(&entry.name)),
                }
            }
        });
        chosen
    }

    pub fn show(&mut self, ui: &mut Ui, pool: &Pool) -> Outcome {
        ui.set_width(520.0);
        ui.heading(self.title);
        ui.horizontal(|ui| {
            if ui.add_enabled(self.folder.parent().is_some(), egui::Button::new("↑ Up")).clicked() {
                self.folder.pop();
            }
            ui.add(egui::Label::new(self.folder.display().to_string()).truncate());
        });
        let folder = self.folder.clone();
        let listing = self.listing.want(pool, folder.clone(), move |_| list(&folder));
        let clicked = ui.allocate_ui(egui::vec2(520.0, 270.0), |ui| {
            ui.set_min_height(270.0);
            match listing.as_deref() {
                Some(Ok(entries)) if !entries.is_empty() => return self.entries(ui, entries),
                Some(Ok(_)) => dim(ui, "No trace and no folder here."),
                Some(Err(error)) => dim(ui, error),
                None => dim(ui, "Reading…"),
            };
            None
        });
        let mut outcome =
            clicked.inner.map_or(Outcome::Undecided, |path| Outcome::Chosen(Choice { path, replaces: false }));
        ui.separator();
        ui.horizontal(|ui| {
            let field = TextEdit::singleline(&mut self.typed).hint_text("A name or a path").desired_width(350.0);
            let field = ui.add(field.margin(egui::vec2(6.0, 4.0)));
            if std::mem::take(&mut self.wants_focus) {
                field.request_focus();
            }
            let (typed, path) = (Path::new(self.typed.trim()), self.folder.join(self.typed.trim()));
            let is_remote = !self.is_saving && !path.exists() && Address::of(typed).is_some();
            let path = if is_remote { typed.to_owned() } else { path };
            let replaces = self.is_saving && path.is_file();
            let verb = if replaces {
                "Replace"
            } else if self.is_saving {
                "Save"
            } else {
                "Open"
            };
            // Replacing a file takes a click on the word, so that a habitual Enter cannot do it.
            let entered = field.lost_focus() && ui.input(|input| input.key_pressed(Key::Enter)) && !replaces;
            if ui.button(verb).clicked() || entered {
                if path.is_dir() && (self.is_saving || !is_trace(&path)) {
                    (self.folder, self.typed, self.wants_focus) = (path, String::new(), true);
                } else {
                    outcome = Outcome::Chosen(Choice { path, replaces });
                }
            }
            if ui.button("Cancel").clicked() {
                outcome = Outcome::Cancelled;
            }
        });
        outcome
    }
}
