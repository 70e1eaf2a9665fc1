//! Frames and phases, as every front end's Python half gives them.

use gradtape_recorder::format::{Frame, Name, NameId, Phase};
use gradtape_recorder::record::Recording;

/// Mirrors `gradtape._lines.Frame`.
pub type Line = (String, u32, String, String, bool, String);

/// Also gives the frame's mark.
pub fn intern_frame(line: Line, recording: &mut Recording) -> (NameId, String) {
    let (file, line, function, source, library, mark) = line;
    (recording.intern(Name::Frame(Frame { file, line, function, source, library })), mark)
}

pub fn intern_stack(lines: Vec<Line>, recording: &mut Recording) -> NameId {
    let frames = lines.into_iter().map(|line| intern_frame(line, recording).0).collect();
    recording.intern(Name::Stack(frames))
}

pub fn phase_named(name: &str) -> Phase {
    [Phase::Backward, Phase::Optimizer].into_iter().find(|phase| phase.name() == name).unwrap_or_default()
}
