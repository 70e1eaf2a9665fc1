//! Where in the program an op is.

use crate::context::{Context, Interned, Line, Place};
use gradtape_recorder::format::{Frame, Module, Name, NameId, OpDef, Phase, Site};
use gradtape_recorder::record::Recording;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};

static EMBEDDED: Mutex<Vec<(&str, &str)>> = Mutex::new(Vec::new());

/// Lets traces quote a source file where it is not on the disk. `file` is what `file!()` gives in it.
pub fn embed_source(file: &'static str, text: &'static str) {
    let mut embedded = EMBEDDED.lock();
    if embedded.iter().all(|(known, _)| *known != file) {
        embedded.push((file, text));
    }
}

/// The compiler gives paths from the workspace's root, which is above the working directory or the executable.
fn read_source(file: &str) -> Option<String> {
    if let Some((_, text)) = EMBEDDED.lock().iter().find(|(known, _)| *known == file) {
        return Some((*text).to_owned());
    }
    let manifest = std::env::var_os("CARGO_MANIFEST_DIR").map(PathBuf::from);
    let starts = [manifest, std::env::current_exe().ok(), std::env::current_dir().ok()];
    let mut roots = starts.iter().flatten().flat_map(|start| Path::ancestors(start));
    roots.find_map(|root| std::fs::read_to_string(root.join(file)).ok())
}

/// All that decides a site, by address where that will do.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    op: usize,
    line: Interned<std::panic::Location<'static>>,
    place: Option<Interned<Place>>,
    node: Option<usize>,
    forward: Option<NameId>,
    phase: Phase,
    recomputed: bool,
    scaler: bool,
}

#[derive(Default)]
pub struct Sites {
    known: FxHashMap<Key, NameId>,
    sources: FxHashMap<String, Vec<String>>,
}

fn forward_site(context: &Context) -> Option<NameId> {
    let linked = context.node.and_then(|(_, link)| link).map(|(_, site)| site);
    linked.or(context.backward_site).filter(|_| context.phase == Phase::Backward)
}

impl Sites {
    pub fn frame(&mut self, recording: &mut Recording, file: &str, line: u32) -> NameId {
        let lines = self.sources.entry(file.to_owned()).or_insert_with(|| {
            read_source(file).iter().flat_map(|text| text.lines()).map(|line| line.trim().to_owned()).collect()
        });
        let source = lines.get((line as usize).wrapping_sub(1)).cloned().unwrap_or_default();
        let frame = Frame { file: file.to_owned(), line, function: String::new(), source, library: false };
        recording.intern(Name::Frame(frame))
    }

    pub fn stack(&mut self, recording: &mut Recording, context: &Context, line: Line) -> NameId {
        let mut frames: Vec<NameId> =
            context.lines(line).map(|line| self.frame(recording, line.file(), line.line())).collect();
        frames.dedup();
        recording.intern(Name::Stack(frames))
    }

    fn new_site(&mut self, recording: &mut Recording, op: OpDef, context: &Context, line: Line) -> NameId {
        let module = context.place.and_then(|place| place.0.module);
        let traits = gradtape_ops::aten::traits(&op.name);
        let site = Site {
            op: recording.define_op(op, traits),
            phase: context.phase,
            stack: self.stack(recording, context, line),
            module: module.map(|(path, class)| {
                recording.intern(Name::Module(Module { path: path.0.clone(), class: class.to_owned() }))
            }),
            node: context.node.map(|(name, _)| recording.text(name)),
            forward: forward_site(context),
            recomputed: context.recomputed,
            scaler: context.scaler,
            ..Site::default()
        };
        recording.intern(Name::Site(site))
    }

    pub fn site(
        &mut self,
        recording: &mut Recording,
        op: usize,
        define: impl FnOnce() -> OpDef,
        context: &Context,
        line: Line,
    ) -> NameId {
        let key = Key {
            op,
            line: Interned(line),
            place: context.place,
            node: context.node.map(|(name, _)| name.as_ptr() as usize),
            forward: forward_site(context),
            phase: context.phase,
            recomputed: context.recomputed,
            scaler: context.scaler,
        };
        if let Some(&site) = self.known.get(&key) {
            return site;
        }
        let site = self.new_site(recording, define(), context, line);
        self.known.insert(key, site);
        site
    }
}
