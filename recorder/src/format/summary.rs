//! The summary: a few records a pass, kept for the whole run, from which every question starts.

use super::{
    Census, EventId, Layers, MemoryFault, NameId, Parameters, Record, RunAgain, Stream, Tensor, Usage, Variable,
    is_default,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub type Facts = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Summary {
    Start(Start),
    /// Versions, devices and settings. A later record adds to the earlier ones.
    Environment(Facts),
    Optimizer(Optimizer),
    Pass(Pass),
    Harm(Harm),
    Skip(Skip),
    /// The gradients that this check had been refusing were finite again.
    Recovered {
        check: Option<EventId>,
        /// None of them was thrown away: they were micro-batches of an update that went ahead.
        #[serde(default, skip_serializing_if = "is_default")]
        accumulated: bool,
    },
    /// An op such as `nanmean` left out the NaNs that began at this site, after the program had read some.
    Handled {
        site: NameId,
    },
    Sighting(Sighting),
    NearMiss(NearMiss),
    Spike(Spike),
    RunAgain(RunAgain),
    Parameters(Parameters),
    Layers(Layers),
    Error(Raised),
    /// The last error that an op raised, if no update followed it. It matters only if the process then fails.
    Caught(Raised),
    Census(Census),
    Variable(Variable),
    /// A limit of this recording that its reader should know of.
    Note {
        text: String,
    },
    /// The user's own words, before an event.
    Mark {
        before: EventId,
        text: String,
    },
    /// The op before this event that gave this digest gave another when it ran again.
    Mismatch {
        before: EventId,
        digest: u64,
        /// Further runs agreed with the second, so the program got the wrong result.
        #[serde(default, skip_serializing_if = "is_default")]
        outvoted: bool,
    },
    Quiet(Quiet),
    /// SIGTERM is about to end the process.
    Terminated {
        before: EventId,
    },
    Exit(Exit),
    KeyframeStart(KeyframeStart),
    KeyframeEnd {
        end_event: EventId,
        end_record: u64,
        /// The keyframe stream goes on to give what a replay from this keyframe needs for the later events.
        #[serde(default, skip_serializing_if = "is_default")]
        runs_on: bool,
    },
    /// No earlier keyframe runs on to this event, since the values from outside would have passed their limit.
    RunOnEnd {
        end_event: EventId,
        limit_bytes: u64,
    },
    /// Records that a report left out on purpose, so that their absence is no damage.
    Dropped {
        stream: String,
        first: u64,
        end: u64,
    },
    Report(Report),
    End(End),
}

impl Record for Summary {
    const STREAM: Stream = Stream::Summary;

    fn may_hold_text(&self) -> bool {
        !matches!(
            self,
            Summary::Pass(_) | Summary::Skip(_) | Summary::Census(_) | Summary::Parameters(_) | Summary::Layers(_)
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub unix_seconds: f64,
    /// The release that wrote the trace.
    pub gradtape: String,
    /// `torch`, `engine`, `tensorflow` or `jax`.
    pub source: String,
    pub digest_version: u32,
    pub world_size: u32,
    /// Lines and modules whose non-finite values the user declared harmless.
    pub harmless: Vec<String>,
    /// The same in all processes that one command started.
    #[serde(skip_serializing_if = "is_default")]
    pub job: String,
    /// How often a scheduler or a launcher had started this job again.
    #[serde(skip_serializing_if = "is_default")]
    pub restarts: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub pid: u32,
    /// Those of the machine, its user and its job's master, so that a report made elsewhere can leave them out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub private_names: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Optimizer {
    pub id: u32,
    pub name: String,
    /// Steps that it had taken, by its own count, when recording first saw it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_steps: u64,
}

/// A micro-batch, a skipped update, a validation batch, or the whole of a plain step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pass {
    pub first_event: EventId,
    pub end_event: EventId,
    /// Ops of the whole run up to `end_event`.
    pub ops_so_far: u64,
    /// When it ended, from the start of the recording.
    pub seconds: f64,
    #[serde(skip_serializing_if = "is_default")]
    pub backward: bool,
    /// The value that backward began from, with any loss scale divided out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    /// Of the gradients that backward left in parameters, likewise unscaled, before any clipping.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gradient_norm: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub skipped: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update: Option<Update>,
    /// Of that update: the largest among its optimizer's groups.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learning_rate: Option<f64>,
    /// Backward left the graph's saved tensors alive.
    #[serde(skip_serializing_if = "is_default")]
    pub retained_graph: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub memory: Vec<Usage>,
}

/// The update that ended a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    /// `None` when the program used the gradients itself.
    pub optimizer: Option<u32>,
    /// This optimizer's updates in this recording, counting this one.
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HarmKind {
    /// Backward began from it, and the update was not skipped.
    Loss,
    /// A parameter, a buffer or an optimizer's state turned bad.
    State,
    /// It stays in some other tensor that goes from step to step, such as an average of the weights.
    Carried,
    /// It was written to a file.
    Saved,
    /// It went into a choice, a comparison or a cast, whose result shows nothing of it.
    Decided,
    /// It went to another rank, and did harm there. Only a report has this, in place of that rank.
    Sent,
    /// It is new, and its step is being kept. This counts only if the trace breaks off in that keyframe.
    Suspected,
    /// The program read it out.
    #[serde(other)]
    Result,
}

impl HarmKind {
    /// Whether the recorder knows it for harm to the training. Of the others, diagnosis has the last word.
    pub fn is_certain(self) -> bool {
        matches!(self, HarmKind::Loss | HarmKind::State | HarmKind::Sent)
    }
}

/// A non-finite value where one matters. Repeats with the same cause are left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Harm {
    pub kind: HarmKind,
    /// The op that wrote the value, or read it out.
    pub op: EventId,
    pub site: NameId,
    pub value: Tensor,
    /// Where the recorder saw the value begin, in case the ops between are rotated out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<EventId>,
}

/// A backward pass whose loss or gradient norm leapt from the level of those before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spike {
    /// Just past the end of that backward pass.
    pub before: EventId,
    pub loss: Option<Leap>,
    pub gradient_norm: Option<Leap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leap {
    pub value: f64,
    pub usual: f64,
}

/// Non-finite values that were found, and not applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skip {
    pub op: EventId,
    /// The storage of the first parameter whose gradient a scaler checked. `None` if there was no scaler.
    pub check: Option<EventId>,
    pub value: Tensor,
    /// The value is no gradient: the program tested it in the forward pass.
    #[serde(default, skip_serializing_if = "is_default")]
    pub before_backward: bool,
    /// Skips in a row at this check, counting this one.
    pub streak: u32,
    pub loss_scale: Option<f64>,
    /// In a report, which has only two of the skips: how many batches were lost, and of how many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost: Option<(u64, u64)>,
}

impl Skip {
    /// This many skips in a row at the end of a run mean that it has stopped learning.
    pub const STALLED_AT_END: u32 = 5;
    /// This many mean so whatever follows: halving the scale so often takes any usual one far below 1.
    pub const STALLED: u32 = 32;
}

/// The first time that a site gave a non-finite value that was not asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sighting {
    pub op: EventId,
    pub site: NameId,
    /// It began here, and was not merely passed on.
    pub began: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NearMissKind {
    /// `share` is the largest magnitude over the largest that the dtype holds.
    Overflow,
    /// `share` is the part of a gradient that became zero.
    Underflow,
    #[serde(other)]
    Other,
}

/// Written when a site first comes close, and again when it comes markedly closer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NearMiss {
    pub kind: NearMissKind,
    pub op: EventId,
    pub site: NameId,
    pub dtype: String,
    pub share: f64,
}

/// A rank is alive, and has begun no collective for a while.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quiet {
    pub before: EventId,
    pub seconds: f64,
    /// Where the program was.
    pub stack: NameId,
}

/// How a process ended, where that was not by running to its end and exiting with 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    pub before: EventId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<i64>,
    /// As in `SIGSEGV`. With a code, the program was asked to stop by this signal, and then exited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<String>,
    /// Where the program asked to exit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack: Option<NameId>,
    /// The site of an op that had begun and not ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<NameId>,
}

impl Exit {
    /// Also by the status with which a shell, or Windows, tells of one.
    pub fn signal(&self) -> Option<&str> {
        self.signal.as_deref().or_else(|| match self.code? as u32 {
            129 => Some("SIGHUP"),
            130 | 0xC000_013A => Some("SIGINT"),
            132 | 0xC000_001D => Some("SIGILL"),
            134 | 0xC000_0409 => Some("SIGABRT"),
            136 | 0xC000_0094 => Some("SIGFPE"),
            137 => Some("SIGKILL"),
            139 | 0xC000_0005 | 0xC000_00FD => Some("SIGSEGV"),
            143 => Some("SIGTERM"),
            _ => None,
        })
    }

    /// Whether someone else ended it, so that the program is not at fault.
    pub fn is_stop(&self) -> bool {
        let from_outside = ["SIGINT", "SIGTERM", "SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"];
        self.signal().is_some_and(|signal| from_outside.contains(&signal))
    }
}

/// An error that ended the program, a trial or a notebook cell, or that a device reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Raised {
    pub before: EventId,
    pub class: String,
    pub message: String,
    pub stack: Option<NameId>,
    /// The op that raised it, if one did.
    pub op: Option<EventId>,
    /// The program went on.
    pub caught: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Box<MemoryFault>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<DeviceFault>,
}

impl Raised {
    /// The class of an error that the launcher adds when the kernel has killed the program for want of memory.
    pub const KILLED: &str = "Killed";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceFault {
    pub device: Option<NameId>,
    /// Whose status code it is, such as `cuda` or `cublas`.
    pub library: String,
    pub code: i64,
    /// Every later call fails too.
    pub sticky: bool,
    /// The last op known to have finished on the device. Errors arrive late, so the culprit follows it.
    pub last_finished: Option<EventId>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyframeStart {
    pub first_event: EventId,
    /// Its first id in the keyframe stream.
    pub first_record: u64,
    pub reason: String,
    /// Settings that change results, as they stood.
    pub settings: Facts,
    /// It stands in for the next keyframe, and counts only if that is not there.
    #[serde(skip_serializing_if = "is_default")]
    pub spare: bool,
}

/// The trace was cut down to one failure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    #[serde(rename = "specimen", skip_serializing_if = "Option::is_none")]
    pub reproducer: Option<Reproducer>,
    /// Set if it holds no value of the run's: its statistics are then bounds, of this many significant digits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digits: Option<u32>,
}

/// A few shrunk ops that fail as the run did. They follow the run's own events, and have a keyframe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reproducer {
    pub first_event: EventId,
    /// The one that fails.
    pub witness: EventId,
    pub step: u64,
    /// What computed their statistics: `engine` or `torch`.
    pub source: String,
    /// Their values are made up from the recorded statistics.
    #[serde(skip_serializing_if = "is_default")]
    pub synthetic: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct End {
    /// Why recording stopped before the program did.
    pub gave_up: Option<String>,
    /// How many records each other stream has, by its name.
    pub records: BTreeMap<String, u64>,
}

impl End {
    pub(crate) fn new(gave_up: Option<String>, count: impl Fn(Stream) -> u64) -> End {
        let others = Stream::ALL.into_iter().filter(|&stream| stream != Stream::Summary);
        End { gave_up, records: others.map(|stream| (stream.name().to_owned(), count(stream))).collect() }
    }
}
