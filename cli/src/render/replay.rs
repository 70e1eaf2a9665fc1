use super::page::*;
use super::{op_name, stats_text};
use gradtape_debugger::Framework;
use gradtape_debugger::describe::StatsFacts;
use gradtape_debugger::replay::{Difference, Fidelity, Growth, Precision, Replay};
use gradtape_debugger::words::{counted, number};

fn difference(page: &mut Page, difference: &Difference, step: u64) {
    let earlier =
        if difference.place.step < step { format!(" of step {}", difference.place.step) } else { String::new() };
    page.gap();
    page.line(
        2,
        [
            (PLAIN, "The first op that differs is "),
            (STRONG, op_name(&difference.place)),
            (PLAIN, &format!(", in {}{earlier}.", difference.place.phase)),
        ],
    );
    page.source("", &difference.place);
    if let Some(error) = &difference.error {
        page.paragraph(2, (PLAIN, ""), error);
    }
    let row = |(name, stats): (&str, &Option<StatsFacts>)| {
        let stats = stats.as_ref()?;
        Some([
            (DIM, name.to_owned()),
            (PLAIN, stats_text(stats, None)),
            (DIM, format!("digest {}", stats.digest.as_ref()?)),
        ])
    };
    page.table(4, [("recorded", &difference.recorded), ("replayed", &difference.replayed)].into_iter().filter_map(row));
}

fn failure(page: &mut Page, replay: &Replay) {
    if let Some(place) = &replay.failure {
        let what = place.op.as_ref().map(|op| format!(" of {op}")).unwrap_or_default();
        let outcome = match replay.reproduced {
            Some(true) if replay.repeats_only_the_write => {
                (PLAIN, "is a write, which ran again. A replay has no autograd to refuse it.")
            }
            Some(true) => (STRONG, "happened again."),
            Some(false) if replay.failure_ran => (BAD, "did not happen again."),
            Some(false) if place.op.is_none() => (BAD, "began in nothing that ran here, so this does not show it."),
            Some(false) => (BAD, "is among the ops that did not run."),
            None => (PLAIN, "was raised by no op, so a replay cannot show it."),
        };
        page.line(0, [(PLAIN, &format!("The failure{what} at ")), (PLACE, &place.short_line()), (PLAIN, " "), outcome]);
    }
    if replay.substituted > 0 {
        page.line(
            0,
            [(PLAIN, &format!("The results of {} came from the trace.", counted(replay.substituted, "other op")))],
        );
    }
}

fn growth_row(growth: &Growth) -> [Cell; 4] {
    let change = match growth.overflows {
        true => format!("overflows, where the wider result reaches {}", number(growth.peak)),
        false => {
            let [before, after] =
                [growth.before, growth.after].map(|it| if it == 0.0 { "0".into() } else { format!("{it:.0e}") });
            format!("{before} to {after}, on values up to {}", number(growth.peak))
        }
    };
    let place = &growth.place;
    [
        (STRONG, op_name(place).to_owned()),
        (DIM, format!("{}, {}", growth.dtype, place.phase)),
        (PLACE, place.short_line()),
        (PLAIN, change),
    ]
}

fn wider(replay: &Replay, precision: &Precision) -> Page {
    let (mut page, Replay { step, device, .. }, wide) = (Page::default(), replay, precision.dtype);
    let verdict = match (precision.helps, &replay.failure) {
        (Some(true), _) => (GOOD, format!("In {wide} the failure goes away.")),
        (Some(false), _) if replay.reproduced == Some(true) => (BAD, format!("In {wide} the failure stays.")),
        (Some(false), _) => (BAD, format!("In {wide} the failure only moves.")),
        (None, Some(_)) => (NOTICE, format!("This cannot tell whether {wide} would help.")),
        (None, None) => (PLAIN, "No failure began in this step.".to_owned()),
    };
    let text = format!(" Step {step} ran again on {device}, with its {} in {wide}.", counted(replay.ops, "op"));
    page.line(0, [(verdict.0, &verdict.1), (PLAIN, &text)]);
    if precision.helps.is_none() {
        failure(&mut page, replay);
    }
    if let Some(place) = &precision.moved_to {
        page.line(0, [(PLAIN, &format!("But {} still gives NaN, at ", op_name(place))), (PLACE, &place.short_line())]);
    }
    if !precision.growth.is_empty() {
        page.gap();
        page.line(2, [(PLAIN, &format!("Where the relative error against {wide} grows most, from inputs to output:"))]);
        page.table(4, precision.growth.iter().map(growth_row));
    }
    page.caveats("Note: ", &replay.notes);
    page
}

pub fn replay(replay: &Replay) -> Page {
    if let Some(room) = &replay.memory {
        return super::memory::replay(replay, room);
    }
    if let Some(precision) = &replay.precision {
        return wider(replay, precision);
    }
    let mut page = Page::default();
    let (style, word, meaning) = match replay.result {
        Fidelity::Identical => (GOOD, "Identical.", "gave the recorded bits"),
        Fidelity::Close => (NOTICE, "Close.", "gave nearly the recorded values"),
        Fidelity::Partial => (NOTICE, "Partial.", "showed no difference"),
        Fidelity::Diverged => (BAD, "Diverged.", "did not all give the recorded values"),
    };
    let Replay { step, backend, device, .. } = replay;
    let backend = if *backend == Framework::Engine.name() { "gradtape's engine" } else { backend };
    let ops = counted(replay.ops, "op");
    let ops = if replay.is_whole() && replay.substituted == 0 {
        format!("its {ops}")
    } else {
        format!("the {ops} that could run")
    };
    let text = format!(" Step {step} ran again with {backend} on {device}, and {ops} {meaning}.");
    page.line(0, [(style, word), (PLAIN, &text)]);
    if replay.result == Fidelity::Partial {
        page.line(0, [(PLAIN, &format!("That does not vouch for the step, since {}.", replay.shortfall()))]);
    }
    if replay.earlier_ops > 0 {
        let (from, ops) = (replay.from_step, counted(replay.earlier_ops, "op"));
        let text = format!("To get there it ran on from step {from}, and compared {ops} on the way.");
        page.line(0, [(PLAIN, &text)]);
    }
    failure(&mut page, replay);
    if let Some(first) = replay.first_difference.as_ref().filter(|_| replay.result == Fidelity::Diverged) {
        difference(&mut page, first, replay.step);
    }
    page.caveats("Note: ", &replay.notes);
    page
}
