//! A non-finite value that came out of compiled code, and that no op of its graph is seen to have made.

use crate::Node;
use crate::diagnose::failure::Failure;
use crate::diagnose::origin::reason::Compiled;
use crate::words::series;
use gradtape_recorder::format::Repeat;
use itertools::Itertools;
use std::path::Path;

const MOST_LINES: usize = 8;

fn kernel_text(call: &Node, repeat: &Repeat) -> Option<String> {
    let frames = repeat.sites.iter().filter_map(|&site| call.rank.names.user_frame(site));
    let lines = frames.filter_map(|it| Some(format!("{}:{}", Path::new(&it.file).file_name()?.display(), it.line)));
    let lines = Vec::from_iter(lines.unique());
    let from =
        (1..=MOST_LINES).contains(&lines.len()).then(|| format!(", which has ops like those of {}", series(lines)));
    Some(format!(" The first kernel to give it is {}{}.", repeat.kernel.as_ref()?, from.unwrap_or_default()))
}

pub fn explain(call: &Node, kind: &str, compiled: &Compiled) -> Failure {
    let lead = format!("Compiled code gave this {kind}, and its graph stays finite when it is run op by op.");
    match compiled {
        Compiled::NotRunAgain(reason) => {
            let why = reason.as_ref().map(|reason| format!(", since {reason}")).unwrap_or_default();
            let text =
                format!("Compiled code gave this {kind}. It was not run again op by op{why}, so the op is not known.");
            Failure::new("opaque", text).advising("record with --eager")
        }
        Compiled::Unmeasured => {
            let text = format!(
                "Compiled code gave this {kind}. There was no memory to run it again op by op, and the engine could \
                 not run it from the trace here, so the op is not known."
            );
            Failure::new("opaque", text).advising("diagnose this trace on a machine with more memory")
        }
        Compiled::Differs(None) => {
            Failure::new("opaque", format!("{lead} The compiled code itself was not run again."))
                .advising("record with --eager, and see whether it still happens")
        }
        Compiled::Differs(Some(repeat)) if repeat.has_other_draws => {
            let text = format!(
                "{lead} But its random draws could not be had again, so the code is as likely a cause as the hardware."
            );
            Failure::new("undetermined", text).advising("draw from stateless random ops, and record again")
        }
        Compiled::Differs(Some(repeat)) if repeat.recurs => {
            let kernel = kernel_text(call, repeat).unwrap_or_default();
            let text = format!("{lead} The compiled code gave it again, so it differs from its graph.{kernel}");
            Failure::new("compiler", text)
                .advising("leave that part uncompiled, and report it to the compiler's makers")
        }
        Compiled::Differs(Some(_)) => {
            let text = format!(
                "{lead} So did the compiled code, on the same inputs and random draws. So the fault comes and goes, and no line of the program is at fault: suspect the hardware."
            );
            Failure::new("intermittent", text)
                .advising("another device. If it happens there too, suspect a race or unwritten memory in a kernel")
        }
    }
}
