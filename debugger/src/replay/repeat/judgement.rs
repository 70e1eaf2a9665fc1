//! From repeated replays to a verdict.
//!
//! The engine gives the same bits every time and everywhere, so there any other bit is a fault. PyTorch's kernels may
//! vary from run to run, so there other bits alone never are.

use super::alternatives::Alternative;
use super::watch::{Results, Sighting, Trial};
use crate::describe::device_name;
use crate::recheck::failed_rechecks;
use crate::replay::Fidelity;
use crate::words::{counted, non_finite, number, series};
use crate::{Node, Place};
use gradtape_kernels::Stats;
use gradtape_recorder::read::Rank;
use itertools::Itertools;
use serde::Serialize;

pub(super) const CPU: &str = "cpu";
/// No order of summation moves a statistic by this share of the largest value.
const BEYOND_ROUNDING: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Nothing went wrong in the ops that ran.
    NoFault,
    /// The failure happens wherever the step runs.
    Program,
    /// The same inputs have given different results.
    Transient,
    /// One device always disagrees with the CPU.
    Persistent,
    /// The failure goes away with another of PyTorch's kernels.
    Kernel,
    Undetermined,
}

#[derive(Debug, Serialize)]
pub struct Judgement {
    pub verdict: Verdict,
    /// The op that the verdict is about.
    pub suspect: Option<Place>,
    pub suspect_device: Option<String>,
    /// For a kernel, the Python that avoids it.
    pub switch: Option<&'static str>,
    pub evidence: Vec<String>,
}

pub(super) struct Case<'a> {
    pub rank: &'a Rank,
    /// Both the trace and the backend are the engine's.
    pub is_engine: bool,
    /// Where the run's failure began, in whichever step.
    pub failure: Option<Place>,
    pub search: Option<Sighting>,
    pub by_device: &'a [Vec<Trial>],
    pub alternatives: &'a [(&'static Alternative, Trial)],
}

pub(super) fn always_fails(trials: &[Trial]) -> bool {
    trials.iter().all(|trial| trial.replay.reproduced == Some(true))
}

fn device_of(trials: &[Trial]) -> &str {
    &trials[0].replay.device
}

fn judged(verdict: Verdict, suspect: Option<Place>, evidence: impl IntoIterator<Item = String>) -> Judgement {
    let evidence = evidence.into_iter().collect();
    Judgement { verdict, suspect, suspect_device: None, switch: None, evidence }
}

fn of_op(verdict: Verdict, node: &Node, device: &str, evidence: impl IntoIterator<Item = String>) -> Judgement {
    Judgement { suspect_device: Some(device.to_owned()), ..judged(verdict, Some(node.place()), evidence) }
}

fn recorded_device<'r>(node: &Node<'r>) -> &'r str {
    let tensor = node.outputs.first().map(|output| &output.tensor).or(node.tensors().next());
    device_name(node.rank, tensor.and_then(|tensor| tensor.device))
}

impl Results {
    /// Of the first output in which it differs from `other`.
    fn text(&self, other: &Results) -> String {
        let Some(all) = &self.0 else { return "an error".to_owned() };
        let others = other.0.as_deref().unwrap_or_default();
        let mut differing = all.iter().zip(others).filter(|(own, other)| own.digest != other.digest);
        let Some(stats) = differing.next().map(|(own, _)| own).or(all.first()) else { return "nothing".to_owned() };
        let bad = if stats.is_finite() { String::new() } else { format!("{}, ", non_finite(stats)) };
        format!("digest {:016x} ({bad}{} to {})", stats.digest, number(stats.min), number(stats.max))
    }

    fn is_far_from(&self, other: &Results) -> bool {
        let is_far = |(a, b): (&Stats, &Stats)| {
            let gap = (a.min - b.min).abs().max((a.max - b.max).abs());
            a.is_finite() != b.is_finite() || gap > BEYOND_ROUNDING * a.peak().max(b.peak())
        };
        self.0.as_ref().zip(other.0.as_ref()).is_none_or(|(own, others)| own.iter().zip(others).any(is_far))
    }
}

/// What one device gave for the suspect op, each time.
struct Testimony<'a> {
    device: &'a str,
    results: Vec<Results>,
}

impl Testimony<'_> {
    fn is_steady(&self) -> bool {
        self.results.iter().all(|each| *each == self.results[0])
    }

    fn text(&self, recorded: &Results) -> String {
        let told = self.results.iter().unique_by(|each| each.digests()).map(|one| {
            let times = counted(self.results.iter().filter(|&each| each == one).count() as u64, "time");
            format!("{} {times}", if one == recorded { "the recorded bits".to_owned() } else { one.text(recorded) })
        });
        format!("From the same inputs, {} gave {}.", self.device, series(told))
    }
}

impl Case<'_> {
    /// The replays whose bits should be the recording's.
    fn witnesses(&self) -> impl Iterator<Item = &Sighting> {
        let trials = self.by_device.iter().flatten().map(|trial| &trial.seen);
        // A search that found nothing may not have come to the step.
        let search = self.search.iter().filter(|search| !search.deviations.is_empty());
        search.chain(trials).filter(|seen| !seen.is_elsewhere)
    }

    fn testimonies(&self, node: &Node) -> Vec<Testimony<'_>> {
        let mut all: Vec<Testimony> = Vec::new();
        for seen in self.witnesses() {
            let results = seen.deviations.get(&node.id).cloned().unwrap_or_else(|| Results::recorded(node));
            match all.iter_mut().find(|known| known.device == seen.device) {
                Some(known) => known.results.push(results),
                None => all.push(Testimony { device: &seen.device, results: vec![results] }),
            }
        }
        all
    }

    /// Judges the first op that gave other bits than it should have. All before it agree, so its inputs are the same.
    fn by_bits(&self) -> Option<Judgement> {
        let op = self.witnesses().filter_map(|seen| seen.deviations.keys().next()).min()?;
        let node = Node::get(self.rank, *op)?;
        let (recorded, all, origin) = (Results::recorded(&node), self.testimonies(&node), recorded_device(&node));
        let replayed = all.iter().flat_map(|each| &each.results).find(|&each| *each != recorded)?;
        let on_cpu = all.iter().find(|each| each.device == CPU).map(|each| &each.results[0]);
        let dissenter = all.iter().find(|each| on_cpu.is_some_and(|on_cpu| each.results[0] != *on_cpu));
        let runs: usize = all.iter().map(|each| each.results.len()).sum();
        let was_refuted = failed_rechecks(self.rank).any(|failed| failed.node.id == node.id);
        let too_few =
            "One result against another cannot say which is wrong, or whether it stays so. Repeat more often.";
        let (verdict, device, reason) = match (all.iter().find(|each| !each.is_steady()), dissenter) {
            (Some(unsteady), _) if self.is_engine => {
                (Verdict::Transient, unsteady.device, "The engine is deterministic, so this device makes errors now.")
            }
            (Some(unsteady), _) => {
                let reason = "Its kernel is not deterministic, which would hide a fault. \
                    Record with torch.use_deterministic_algorithms(True).";
                (Verdict::Undetermined, unsteady.device, reason)
            }
            (None, Some(odd)) if odd.results.len() > 1 || (odd.device == origin && odd.results[0] == recorded) => {
                (Verdict::Persistent, odd.device, "This device or its driver gets it wrong every time.")
            }
            (None, Some(odd)) => (Verdict::Undetermined, odd.device, too_few),
            (None, None) if runs < 2 => (Verdict::Undetermined, origin, too_few),
            (None, None) if self.is_engine && all.iter().all(|each| each.device != origin) => {
                let reason = "The recorded result was wrong. Repeat on the device that gave it, to see if it stays so.";
                (Verdict::Transient, origin, reason)
            }
            (None, None) if self.is_engine || was_refuted => {
                (Verdict::Transient, origin, "The recorded result was wrong, and the device does not repeat it.")
            }
            (None, None) if replayed.is_far_from(&recorded) => {
                let reason = "Rounding cannot explain that. Suspect the hardware, though a race in the kernel, or a \
                    write that gradtape cannot see, would look the same.";
                (Verdict::Transient, origin, reason)
            }
            (None, None) => {
                let reason = "That is within rounding, and PyTorch may pick another kernel in another process.";
                (Verdict::Undetermined, origin, reason)
            }
        };
        let mut evidence = vec![format!("In the recording, on {origin}, it gave {}.", recorded.text(replayed))];
        evidence.extend(all.iter().map(|each| each.text(&recorded)).chain([reason.to_owned()]));
        let later = self.failure.as_ref().filter(|it| verdict != Verdict::Undetermined && it.step > node.step());
        evidence.extend(
            later.map(|it| format!("The run's failure at step {} came after this, and may follow from it.", it.step)),
        );
        Some(of_op(verdict, &node, device, evidence))
    }

    fn tallies(&self) -> impl Iterator<Item = String> {
        self.by_device.iter().map(|trials| {
            let again = trials.iter().filter(|trial| trial.replay.reproduced == Some(true)).count();
            let runs = counted(trials.len() as u64, "run");
            format!("On {}, the failure happened again in {again} of {runs}.", device_of(trials))
        })
    }

    /// Judges a failure that some device repeats every time.
    fn by_failure(&self) -> Option<Judgement> {
        let failing = self.by_device.iter().find(|trials| always_fails(trials))?;
        let mut judgement = judged(Verdict::Undetermined, self.failure.clone(), self.tallies());
        for (alternative, Trial { replay, seen }) in self.alternatives {
            let passes = replay.failure_ran && replay.reproduced == Some(false) && !seen.went_wrong;
            let outcome = match () {
                _ if !replay.failure_ran || replay.skipped > failing[0].replay.skipped => "the step cannot be replayed",
                _ if passes => {
                    judgement.switch.get_or_insert(alternative.switch);
                    "it does not, and nothing else goes wrong"
                }
                _ => "the step still goes wrong",
            };
            judgement.evidence.push(format!("With {}, {outcome}.", alternative.name));
        }
        let never_fails =
            |trials: &[Trial]| trials.iter().all(|it| it.replay.failure_ran && it.replay.reproduced == Some(false));
        let could_tell = |trials: &&Vec<Trial>| always_fails(trials) || trials[0].replay.failure_ran;
        if judgement.switch.is_some() {
            judgement.verdict = Verdict::Kernel;
        } else if self.by_device.iter().filter(could_tell).all(|trials| always_fails(trials)) {
            judgement.verdict = Verdict::Program;
        } else if self.by_device.iter().any(|trials| device_of(trials) == CPU && never_fails(trials)) {
            (judgement.verdict, judgement.suspect_device) = (Verdict::Persistent, Some(device_of(failing).to_owned()));
            judgement.evidence.push(
                "PyTorch has other kernels for the CPU. If a second GPU of this kind fails too, the cause is theirs."
                    .to_owned(),
            );
        }
        Some(judgement)
    }

    /// The recording itself may have seen a result that it did not keep.
    fn by_recheck(&self) -> Option<Judgement> {
        let node = failed_rechecks(self.rank).next()?.node;
        let text = "The recording ran this op more than once, and the results differed.".to_owned();
        Some(of_op(Verdict::Transient, &node, recorded_device(&node), [text]))
    }

    /// The recording has run failing compiled code again itself.
    fn by_compiled_code(&self) -> Option<Judgement> {
        let call = Node::get(self.rank, self.failure.as_ref()?.event)?;
        call.run_again()?.repeat.as_ref().filter(|repeat| !repeat.recurs && !repeat.has_other_draws)?;
        let text = "The recording ran this compiled code again at once, on the same device, inputs and random draws. It \
            stayed finite, and so did its ops one by one.";
        let evidence = [text.to_owned()].into_iter().chain(self.tallies());
        Some(of_op(Verdict::Transient, &call, recorded_device(&call), evidence))
    }

    /// No replay that should give the recorded bits gave others, and no device always fails.
    fn by_default(&self) -> Judgement {
        let first = &self.by_device[0][0].replay;
        if first.reproduced.is_some() {
            let why = match first.failure_ran {
                true => "The environment differs from the recording's, so repeat this where the run was recorded.",
                false => "What made the bad value could not be replayed.",
            };
            return judged(Verdict::Undetermined, self.failure.clone(), self.tallies().chain([why.to_owned()]));
        }
        if let Some(trial) = self.by_device.iter().flatten().find(|trial| trial.replay.result == Fidelity::Diverged) {
            let text = format!(
                "On {} it lies far from the recording, but other kernels ran there, and they may rightly differ.",
                trial.replay.device
            );
            return judged(
                Verdict::Undetermined,
                trial.replay.first_difference.as_ref().map(|it| it.place.clone()),
                [text],
            );
        }
        let mut replays = self.by_device.iter().flatten().map(|trial| &trial.replay);
        if let Some(replay) = replays.find(|replay| replay.result == Fidelity::Partial) {
            let text = format!(
                "On {}, step {} ran only in part: {}. A fault may lie in the rest.",
                replay.device,
                replay.step,
                replay.shortfall()
            );
            return judged(Verdict::Undetermined, None, [text]);
        }
        let searched = self.search.iter().filter(|search| search.ops > 0).map(|search| {
            format!(
                "On {}, all {} that could be replayed gave the recorded bits.",
                search.device,
                counted(search.ops, "op")
            )
        });
        let repeated = self.by_device.iter().map(|trials| {
            let is_same = trials.iter().all(|trial| trial.replay.result == Fidelity::Identical);
            let (runs, what) =
                (counted(trials.len() as u64, "run"), if is_same { "the recorded bits" } else { "close values" });
            format!("On {}, step {} gave {what} in {runs}.", device_of(trials), first.step)
        });
        let beyond =
            self.failure.iter().map(|it| format!("The run's failure at step {} is no op's that ran here.", it.step));
        judged(Verdict::NoFault, None, searched.chain(repeated).chain(beyond))
    }

    pub fn judge(&self) -> Judgement {
        // On the engine a wrong bit outranks all else. PyTorch's bits may vary beside a failure that is real.
        let [first, second] =
            if self.is_engine { [Case::by_bits, Case::by_failure] } else { [Case::by_failure, Case::by_bits] };
        let by_recording = || self.by_recheck().or_else(|| self.by_compiled_code());
        first(self).or_else(|| second(self)).or_else(by_recording).unwrap_or_else(|| self.by_default())
    }
}
