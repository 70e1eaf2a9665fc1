//! Where in the program an op is. The Python stack gives the line, the module and the phase alike, so that no hook
//! has to stay balanced across exceptions and threads.

use super::address;
use super::bridge::Bridge;
use super::context::Context;
use crate::naming::intern_frame;
use gradtape_recorder::format::{Name, NameId};
use pyo3::ffi;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// A code object's address, and the offset of the instruction that it is running.
type Instruction = (usize, i32);

#[derive(Clone, Copy, Default)]
pub(super) struct Stack {
    pub id: NameId,
    pub has_frames: bool,
    pub in_optimizer: bool,
    pub in_scaler: bool,
    pub in_checkpoint: bool,
    /// How many frames lie inside the call of a Keras layer, if none of them is the user's.
    pub inside_layer: Option<usize>,
}

#[derive(Default)]
pub(super) struct Places {
    walked: Vec<Instruction>,
    stacks: FxHashMap<Box<[Instruction]>, Stack>,
    /// Each with its code object, which keeps the address from being reused, and its mark from `_frames.describe`.
    frames: FxHashMap<Instruction, (Py<PyAny>, NameId, String)>,
}

pub(super) struct Place<'py> {
    pub stack: Stack,
    /// The walk ended at the call that started a backward pass.
    pub in_backward: bool,
    /// The frames of the innermost and the outermost module call.
    pub module_calls: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)>,
}

/// Each frame of this thread with its code, innermost first.
fn frames<'py>(py: Python<'py>, bridge: &Bridge) -> impl Iterator<Item = (Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    // SAFETY: the thread is attached, and the call returns a borrowed frame or null.
    let innermost = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    std::iter::successors(innermost, |frame| bridge.frame_caller.of(frame).ok().filter(|caller| !caller.is_none())).map(
        move |frame| {
            // SAFETY: `frame` is a frame object, for which the call returns a new reference that is never null.
            let code = unsafe { Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast()) };
            (frame, code)
        },
    )
}

impl Places {
    pub fn find<'py>(&mut self, cx: &mut Context<'_, 'py>) -> PyResult<Place<'py>> {
        let mut place = Place { stack: Stack::default(), in_backward: false, module_calls: None };
        self.walked.clear();
        for (frame, code) in frames(cx.py, cx.bridge) {
            let code = address(&code);
            if code == cx.bridge.backward_code {
                place.in_backward = true;
                break;
            }
            self.walked.push((code, cx.bridge.frame_instruction.of(&frame)?.extract()?));
            if code == cx.bridge.module_call_code {
                let innermost = place.module_calls.take().map_or_else(|| frame.clone(), |(innermost, _)| innermost);
                place.module_calls = Some((innermost, frame));
            }
        }
        place.stack = match self.stacks.get(self.walked.as_slice()) {
            Some(&stack) => stack,
            None => self.new_stack(cx)?,
        };
        Ok(place)
    }

    fn new_stack(&mut self, cx: &mut Context) -> PyResult<Stack> {
        let walked: Box<[Instruction]> = self.walked.as_slice().into();
        let (mut stack, mut ids, mut in_closure, mut spells_infinity) = (Stack::default(), Vec::new(), false, false);
        for (&instruction, (frame, code)) in walked.iter().zip(frames(cx.py, cx.bridge)) {
            let (_, id, mark) = &*match self.frames.entry(instruction) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let (id, mark) = describe(&frame, &frame.getattr("f_lineno")?, cx)?;
                    new.insert((code.unbind(), id, mark))
                }
            };
            match mark.as_str() {
                "closure" => in_closure = true,
                "optimizer" | "compiled optimizer" => stack.in_optimizer |= !in_closure,
                "scaler" => stack.in_scaler |= !in_closure && !stack.in_optimizer,
                "checkpoint" => stack.in_checkpoint = true,
                "layer" if stack.inside_layer.is_none() => {
                    let is_library = |&id: &NameId| cx.recording.names().frame(id).is_some_and(|frame| frame.library);
                    stack.inside_layer = ids.iter().all(is_library).then_some(ids.len());
                }
                "infinity" => spells_infinity |= ids.is_empty(),
                _ => {}
            }
            if !matches!(mark.as_str(), "plumbing" | "closure" | "compiled optimizer") {
                ids.push(*id);
            }
        }
        stack.has_frames = !ids.is_empty();
        stack.id = cx.recording.intern(Name::Stack(ids));
        if spells_infinity {
            cx.recording.spells_infinity(stack.id);
        }
        self.stacks.insert(walked, stack);
        Ok(stack)
    }
}

fn describe<'py>(
    frame: &Bound<'py, PyAny>,
    line: &Bound<'py, PyAny>,
    cx: &mut Context<'_, 'py>,
) -> PyResult<(NameId, String)> {
    Ok(intern_frame(cx.ask("describe_frame", (frame, line))?.extract()?, cx.recording))
}

/// With their line numbers, innermost first.
pub(super) type Frames<'py> = Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>;

pub(super) fn stack_of<'py>(frames: &Frames<'py>, cx: &mut Context<'_, 'py>) -> PyResult<NameId> {
    let ids = frames.iter().map(|(frame, line)| Ok(describe(frame, line, cx)?.0)).collect::<PyResult<_>>()?;
    Ok(cx.recording.intern(Name::Stack(ids)))
}
