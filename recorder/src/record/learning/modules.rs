//! Each module's output, which is the last result computed in it or below it.

use super::history::{Labels, Row, UNKNOWN, rms};
use crate::format::{EventId, NameId, Names, Phase, Role};
use crate::record::Call;
use crate::record::journal::Journal;
use rustc_hash::FxHashMap;

const MOST_MODULES: usize = 1 << 14;

struct Module {
    name: String,
    label: Option<NameId>,
    /// It lies before its children.
    parent: Option<usize>,
    /// With its RMS and its share of zeros.
    output: Option<(EventId, [f32; 2])>,
}

#[derive(Default)]
pub struct Modules {
    all: Vec<Module>,
    /// Paths tell modules apart only within one model.
    models: FxHashMap<usize, u32>,
    model: Option<u32>,
    by_id: FxHashMap<(Option<u32>, NameId), usize>,
    by_path: FxHashMap<(Option<u32>, String), usize>,
    labels: Labels,
}

impl Modules {
    /// The one that the program called last.
    pub fn model(&self) -> Option<u32> {
        self.model
    }

    pub fn model_called(&mut self, model: usize) {
        let next = self.models.len() as u32;
        self.model = match self.models.len() < MOST_MODULES {
            true => Some(*self.models.entry(model).or_insert(next)),
            false => self.models.get(&model).copied(),
        };
    }

    fn at_path(&mut self, model: Option<u32>, path: &str) -> usize {
        if let Some(&known) = self.by_path.get(&(model, path.to_owned())) {
            return known;
        }
        let parent = (!path.is_empty()).then(|| self.at_path(model, path.rsplit_once('.').map_or("", |it| it.0)));
        let name = if path.is_empty() { "model" } else { path }.to_owned();
        self.all.push(Module { name, label: None, parent, output: None });
        self.by_path.insert((model, path.to_owned()), self.all.len() - 1);
        self.all.len() - 1
    }

    #[cold]
    fn meet(&mut self, model: Option<u32>, id: NameId, names: &Names) -> Option<usize> {
        let module = names.module(id).filter(|_| self.all.len() < MOST_MODULES)?;
        let at = self.at_path(model, &module.path);
        if module.path.is_empty() {
            self.all[at].name.clone_from(&module.class);
        }
        Some(*self.by_id.entry((model, id)).or_insert(at))
    }

    #[inline]
    pub fn op_ends(&mut self, call: &Call, id: EventId, names: &Names) {
        let site = &call.facts.site;
        if let Some(module) = site.module.filter(|_| site.phase == Phase::Forward && !call.facts.is_observation)
            && let Some(output) = call.op.outputs.first().filter(|output| output.tensor.layout.dtype.is_float())
            && let Some(stats) = &output.stats
            // A constructor's ops come before any call, and its results are parameters.
            && (self.model.is_some() || site.again)
            && output.tensor.label.is_none()
            // Compiled code is run again when any model may have been called since.
            && let model = self.model.filter(|_| !site.again)
            && let Some(at) = self.by_id.get(&(model, module)).copied().or_else(|| self.meet(model, module, names))
        {
            self.all[at].output = Some((id, [rms(stats), stats.zeros as f32 / output.tensor.layout.numel() as f32]));
        }
    }

    /// With what they have given since the last row.
    pub fn fill(&mut self, row: &mut Row, journal: &mut Journal) {
        for at in (0..self.all.len()).rev() {
            if let Module { parent: Some(parent), output: own @ Some((op, _)), .. } = self.all[at]
                && self.all[parent].output.is_none_or(|(other, _)| other < op)
            {
                self.all[parent].output = own;
            }
        }
        for Module { name, label, output, .. } in &mut self.all {
            if let Some((_, [rms, zeros])) = output.take() {
                let label = *label.get_or_insert_with(|| self.labels.take(Role::Other, name, journal));
                row.push(label, [rms, zeros, UNKNOWN], None);
            }
        }
    }
}
