//! The window: opening and saving files, dialogs and messages, around the open trace.

use crate::browser::{Browser, Choice, Outcome};
use crate::job::{Job, Pool};
use crate::keys::{self, Command};
use crate::request::Request;
use crate::session::Session;
use crate::settings::Settings;
use crate::theme::{self, palette};
use crate::widgets::{file_name, notice};
use crate::{Options, clipboard, save, toolbar, welcome};
use egui::{Align2, Frame, Id, Modal, Theme, Ui};
use gradtape_debugger::inspect::Values;
use gradtape_debugger::{Error, Run};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A message stays for as long as it takes to read.
const LEAST_MESSAGE_SECONDS: f64 = 4.0;
const LETTERS_READ_IN_A_SECOND: f64 = 18.0;

enum Purpose {
    Open,
    Compare,
    Report,
    Tensor(Arc<Values>),
}

/// The run, and the one to compare it with. Either may be the one that is open already.
type Opened = Result<(Option<Arc<Run>>, Option<Arc<Run>>), String>;
type Work<T> = Box<dyn FnOnce() -> T + Send>;

/// Work that the user asked for once, and what to say meanwhile.
struct Errand<T> {
    doing: String,
    work: Option<Work<T>>,
    job: Job<(), T>,
}

impl<T: Send + 'static> Errand<T> {
    fn new(doing: String, work: impl FnOnce() -> T + Send + 'static) -> Option<Errand<T>> {
        Some(Errand { doing, work: Some(Box::new(work)), job: Job::default() })
    }

    /// It starts in the next frame.
    fn is_new(errand: &Option<Errand<T>>) -> bool {
        errand.as_ref().is_some_and(|errand| errand.work.is_some())
    }

    fn finished(errand: &mut Option<Errand<T>>, pool: &Pool) -> Option<Arc<T>> {
        let running = errand.as_mut()?;
        let work = running.work.take();
        let done = running.job.want(pool, (), move |_| work.expect("a job starts once for a key")());
        if done.is_some() || pool.crash.borrow().is_some() {
            *errand = None;
        }
        done
    }
}

pub struct Viewer {
    options: Options,
    settings: Settings,
    session: Option<Session>,
    opening: Option<Errand<Opened>>,
    saving: Option<Errand<Result<String, Error>>>,
    dialog: Option<(Purpose, Browser)>,
    shows_help: bool,
    /// It stays until it is dismissed.
    problem: Option<String>,
    /// Why the run is no longer on show, and how to get back to where it was.
    dropped: Option<(String, Options)>,
    /// With the time at which it goes.
    message: Option<(String, f64)>,
    is_dressed: bool,
    is_still: bool,
    is_busy: bool,
}

fn open_run(path: &Path, attempt: Option<u32>) -> Result<Arc<Run>, String> {
    let run = gradtape_debugger::attempts::open(path, attempt).map_err(|error| error.to_string())?;
    run.rank(None).map_err(|error| error.to_string())?;
    Ok(Arc::new(run))
}

impl Viewer {
    pub fn new(options: Options) -> Viewer {
        let mut viewer = Viewer {
            settings: Settings::load(options.settings.clone()),
            session: None,
            opening: None,
            saving: None,
            dialog: None,
            shows_help: false,
            problem: None,
            dropped: None,
            message: None,
            is_dressed: false,
            is_still: false,
            is_busy: true,
            options,
        };
        viewer.open(viewer.options.trace.clone(), viewer.options.attempt, viewer.options.other.clone());
        viewer
    }

    /// For a picture, which follows no run.
    pub(crate) fn still(self) -> Viewer {
        Viewer { is_still: true, ..self }
    }

    /// Whether the latest frame lacked something that is on its way.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Whether the latest frame had the diagnosis, and the graph around the selected op.
    pub fn shows_answer(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.answer.is_some() && session.graph.is_current())
    }

    pub(crate) fn problem(&self) -> Option<&str> {
        self.problem.as_deref().or(self.dropped.as_ref().map(|(why, _)| why.as_str()))
    }

    fn open(&mut self, trace: Option<PathBuf>, attempt: Option<u32>, other: Option<PathBuf>) {
        let Some(name) = trace.as_deref().or(other.as_deref()).map(file_name) else { return };
        self.opening = Errand::new(format!("Opening {name}…"), move || {
            let run = trace.map(|trace| open_run(&trace, attempt)).transpose()?;
            Ok((run, other.map(|other| open_run(&other, None)).transpose()?))
        });
    }

    fn arrive(&mut self, ui: &Ui, opened: &Opened) {
        let (run, other) = match opened {
            Ok(opened) => opened.clone(),
            Err(error) => return self.problem = Some(error.clone()),
        };
        if let Some(run) = run {
            if let Some((_, resume)) = self.dropped.take().filter(|(_, it)| it.trace.as_ref() == Some(&run.trace.path))
            {
                self.options = resume;
            }
            self.settings.remember(&run.trace.path);
            let title = format!("{} - gradtape", file_name(&run.trace.path));
            ui.ctx().send_viewport_cmd(egui::ViewportCommand::Title(title));
            self.session = Some(Session::new(run, &self.options, !self.is_still));
        }
        if let Some((session, other)) = self.session.as_mut().zip(other) {
            session.compare_with(other, self.options.pane);
        }
        // These were about the command line's trace alone.
        (self.options.failure, self.options.pane, self.problem) = (None, None, None);
        (self.options.step, self.options.op, self.options.rank) = (None, None, None);
    }

    /// What did not arrive would look like damage, so nothing of the run stays on show.
    fn notice_a_dropped_connection(&mut self) {
        let Some(session) = &self.session else { return };
        let runs = session.runs();
        let Some(error) = runs.iter().find_map(|run| run.trace.check_connection().err()) else { return };
        let explorer = &session.explorer;
        let resume = Options {
            rank: Some(explorer.rank),
            trace: Some(runs[0].trace.path.clone()),
            attempt: Some(runs[0].attempt),
            other: runs.get(1).map(|other| other.trace.path.clone()),
            failure: session.failure,
            pane: Some(session.pane).filter(|_| session.answer.is_some()),
            op: explorer.selection.as_ref().map(|_| explorer.event),
            ..self.options.clone()
        };
        (self.session, self.dropped) = (None, Some((error.to_string(), resume)));
    }

    fn offer_to_retry(&mut self, ui: &mut Ui, why: &str, resume: Options) {
        egui::CentralPanel::default().show(ui, |ui| {
            notice(ui, why);
            let is_clicked = ui.vertical_centered(|ui| ui.button("Try again").clicked()).inner;
            if is_clicked || (self.dialog.is_none() && ui.input(|input| input.key_pressed(egui::Key::Enter))) {
                self.problem = None;
                self.open(resume.trace, resume.attempt, resume.other);
            }
        });
    }

    fn ask(&mut self, purpose: Purpose) {
        let trace = self.session.as_ref().map(|session| session.explorer.run.trace.path.as_path());
        let (title, name) = match purpose {
            Purpose::Open => ("Open a trace", None),
            _ if trace.is_none() => return,
            Purpose::Compare => ("Compare with", None),
            Purpose::Report => ("Save a report", Some("bug.tape".to_owned())),
            Purpose::Tensor(_) => ("Save the tensor", Some("tensor.safetensors".to_owned())),
        };
        self.dialog = Some((purpose, Browser::new(title, trace, name)));
    }

    fn chosen(&mut self, purpose: Purpose, Choice { path, replaces }: Choice) {
        let doing = format!("Saving {}…", file_name(&path));
        let open = self.session.as_ref().map(|session| (Arc::clone(&session.explorer.run), session.failure));
        match (purpose, open) {
            (Purpose::Open, _) => self.open(Some(path), None, None),
            (Purpose::Compare, _) => self.open(None, None, Some(path)),
            (Purpose::Report, Some((run, failure))) => {
                let python = self.options.python.clone();
                self.saving = Errand::new(doing, move || save::report(&run, failure, python, &path, replaces));
            }
            (Purpose::Tensor(values), Some((run, _))) => {
                self.saving = Errand::new(doing, move || save::tensor(&run, &values, &path, replaces));
            }
            (_, None) => {}
        }
    }

    fn serve(&mut self, ui: &Ui, request: Request) {
        match request {
            Request::Open(trace, attempt) => self.open(Some(trace), attempt, None),
            Request::SaveTensor(values) => self.ask(Purpose::Tensor(values)),
            Request::Tell(text) => {
                let seconds = LEAST_MESSAGE_SECONDS.max(text.len() as f64 / LETTERS_READ_IN_A_SECOND);
                self.message = Some((text, ui.input(|input| input.time) + seconds));
            }
            Request::Element(element) => {
                let Some(session) = &mut self.session else { return };
                session.values.seek(element);
                session.obey(Command::Show(crate::Pane::Values));
            }
            Request::Demo => {
                let Some(demo) = self.options.demo.clone() else { return };
                let beside_settings = self.options.settings.as_ref().map(|file| file.with_file_name("demo.tape"));
                let trace = beside_settings.unwrap_or("demo.tape".into());
                self.opening = Errand::new("Training a small GPT until it fails…".to_owned(), move || {
                    let run = open_run(&trace, None).or_else(|_| demo(&trace).and_then(|()| open_run(&trace, None)));
                    Ok((Some(run?), None))
                });
            }
            Request::Command(Command::Open) => self.ask(Purpose::Open),
            Request::Command(Command::Compare) => self.ask(Purpose::Compare),
            Request::Command(Command::SaveReport) => self.ask(Purpose::Report),
            Request::Command(Command::Quit) => ui.ctx().send_viewport_cmd(egui::ViewportCommand::Close),
            Request::Command(Command::Help) => self.shows_help ^= true,
            Request::Command(Command::Theme) => {
                self.settings.dark = Some(!ui.visuals().dark_mode);
                self.settings.save();
                ui.ctx().set_theme(Theme::from_dark_mode(!ui.visuals().dark_mode));
            }
            Request::Command(command) => self.session.iter_mut().for_each(|session| session.obey(command)),
        }
    }

    fn overlays(&mut self, ui: &Ui, pool: &Pool) {
        let (context, colours) = (ui.ctx(), palette(ui));
        let frame = Frame::window(ui.style()).inner_margin(16.0);
        if self.shows_help {
            self.shows_help = !Modal::new(Id::unique("help")).frame(frame).show(context, keys::help).should_close();
        }
        if let Some((purpose, mut browser)) = self.dialog.take() {
            let shown = Modal::new(Id::unique("browser")).frame(frame).show(context, |ui| browser.show(ui, pool));
            match (shown.should_close(), shown.inner) {
                (_, Outcome::Chosen(choice)) => self.chosen(purpose, choice),
                (false, Outcome::Undecided) => self.dialog = Some((purpose, browser)),
                _ => {}
            }
        }
        let now = ui.input(|input| input.time);
        self.message.take_if(|(_, until)| now > *until);
        if self.message.is_some() {
            context.request_repaint_after_secs(1.0);
        }
        let doing = self.opening.as_ref().map(|it| &it.doing).or(self.saving.as_ref().map(|it| &it.doing));
        let doing = doing.map(String::as_str).or(self.session.as_ref().and_then(Session::doing));
        let is_dropping = ui.input(|input| !input.raw.hovered_files.is_empty());
        let hint = is_dropping.then_some("Drop a trace to open it, or two to compare them.");
        let told = self.message.as_ref().map(|(text, _)| text.as_str());
        let Some(text) = hint.or(doing).or(self.problem.as_deref()).or(told).map(str::to_owned) else { return };
        let is_problem = self.problem.as_ref() == Some(&text);
        let border = if is_problem { colours.bad } else { colours.accent };
        egui::Area::new(Id::unique("message")).anchor(Align2::CENTER_TOP, [0.0, 96.0]).show(context, |ui| {
            frame.inner_margin(10.0).stroke((1.0, border)).show(ui, |ui| {
                ui.set_max_width(620.0);
                ui.label(text);
                self.problem.take_if(|_| is_problem && ui.button("Dismiss").clicked());
            });
        });
    }

    /// Draws one frame.
    pub fn show(&mut self, ui: &mut Ui) {
        let pool = Pool::new(ui.ctx());
        if let Some(opened) = Errand::finished(&mut self.opening, &pool) {
            self.arrive(ui, &opened);
        }
        if !std::mem::replace(&mut self.is_dressed, true) {
            theme::install(ui.ctx());
            ui.ctx().add_plugin(clipboard::Guard);
            let theme = self.options.theme.or(self.settings.dark.map(Theme::from_dark_mode));
            theme.into_iter().for_each(|theme| ui.ctx().set_theme(theme));
            return ui.ctx().request_repaint();
        }
        let mut requests = Vec::new();
        match Errand::finished(&mut self.saving, &pool).as_deref() {
            Some(Ok(done)) => requests.push(Request::Tell(done.clone())),
            Some(Err(error)) => self.problem = Some(error.to_string()),
            None => {}
        }
        if self.dialog.is_none() {
            requests.extend(keys::pressed(ui).into_iter().map(Request::Command));
        }
        let dropped = ui.input(|input| Vec::from_iter(input.raw.dropped_files.iter().map(|it| it.path().to_owned())));
        self.open(dropped.first().cloned(), None, dropped.get(1).cloned());

        self.notice_a_dropped_connection();
        toolbar::show(ui, self.session.as_mut(), &self.settings.recent, &mut requests);
        match &mut self.session {
            Some(session) => session.show(ui, &pool, &mut requests),
            None if self.opening.is_some() => _ = egui::CentralPanel::default().show(ui, |_| {}),
            None => match self.dropped.clone() {
                Some((why, resume)) => self.offer_to_retry(ui, &why, resume),
                None => welcome::show(ui, &self.settings.recent, self.options.demo.is_some(), &mut requests),
            },
        }
        self.overlays(ui, &pool);
        if !requests.is_empty() || Errand::is_new(&self.opening) || Errand::is_new(&self.saving) {
            pool.unsettle();
        }
        requests.into_iter().for_each(|request| self.serve(ui, request));
        self.problem = pool.crash.take().or(self.problem.take());
        self.is_busy = pool.is_waiting();
    }
}
