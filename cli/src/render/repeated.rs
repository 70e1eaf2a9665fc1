use super::op_name;
use super::page::*;
use gradtape_debugger::replay::{Judgement, Repeated, Verdict};

pub fn repeated(repeated: &Repeated) -> Page {
    let Judgement { verdict, suspect, suspect_device, switch, evidence, .. } = &repeated.judgement;
    let device = suspect_device.as_deref().unwrap_or("one device");
    let (style, word, meaning) = match verdict {
        Verdict::NoFault => (GOOD, "No fault.", "Nothing went wrong in the ops that ran again.".to_owned()),
        Verdict::Program => {
            (STRONG, "The program is at fault.", "Its failure happens every time, wherever it ran.".to_owned())
        }
        Verdict::Transient => (
            BAD,
            "A passing fault of the hardware.",
            format!("An op on {device} gave a result that its inputs do not."),
        ),
        Verdict::Persistent => {
            (BAD, "A lasting fault of the hardware.", format!("On this op {device} always disagrees with the CPU."))
        }
        Verdict::Kernel => (BAD, "A library's kernel.", "The failure goes away with another one.".to_owned()),
        Verdict::Undetermined => (NOTICE, "Undetermined.", "These runs cannot tell code from hardware.".to_owned()),
    };
    let mut page = Page::default();
    page.line(0, [(style, word), (PLAIN, " "), (PLAIN, &meaning)]);
    if let Some(place) = suspect {
        page.gap();
        page.table(
            2,
            [[(PLAIN, format!("step {}, {}", place.step, place.phase)), (STRONG, op_name(place).to_owned())]],
        );
        page.gap();
        page.source("", place);
    }
    page.gap();
    evidence.iter().for_each(|fact| page.paragraph(2, (PLAIN, ""), fact));
    if let Some(switch) = switch {
        page.paragraph(2, (GOOD, "Try: "), switch);
    }
    page.caveats("Note: ", &repeated.replay.notes);
    page
}
