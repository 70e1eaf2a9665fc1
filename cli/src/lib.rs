//! The `gradtape` command. It is a library so that the Python package words a diagnosis as the command does.
//!
//! This crate is internal to gradtape, and has no stable interface.

mod args;
mod ask;
mod command;
mod demo;
mod devices;
mod diagnose;
mod diff;
mod ending;
mod export;
mod killed;
mod launch;
mod no_window;
mod output;
mod render;
mod repeat;
mod replay;
mod report;
mod survey;
mod train;
mod view;
mod watch;

pub use args::{Pane, Theme, View};
pub use diagnose::{diagnosis_text, own_run, plain_diagnosis};
pub use gradtape_engine::raw::{parse_max_size, parse_size, parse_step};
pub use view::Window;
pub use watch::Watcher;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use command::{Cli, Command};
use diagnose::judged;
use gradtape_debugger::{attempts, info::info};
use output::{CANNOT_ANSWER, answer, complain, printed, progress_bar};
use render::Page;
use std::ffi::OsString;
use std::io::{self, Write};

/// Runs the process's command line and returns its exit code. `own_python` is the one that it was installed into.
pub fn run(own_python: Option<OsString>, window: Option<&dyn Window>) -> i32 {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code();
        }
    };
    // What did not come over a dropped connection looks like damage, so an error may be no more than that.
    execute(cli.command, own_python, window).unwrap_or_else(|error| {
        complain(&gradtape_recorder::remote::check_connections().err().map_or(error, Into::into));
        CANNOT_ANSWER
    })
}

fn execute(command: Command, own_python: Option<OsString>, window: Option<&dyn Window>) -> Result<i32> {
    let python =
        |chosen: &args::Python| chosen.python.clone().or(own_python.clone()).unwrap_or_else(launch::python_on_path);
    match command {
        Command::Record(options) => record(&options, &python(&options.python)),
        Command::Train(model) => train::run(&model),
        Command::Demo(options) => demo::run(&options, |command| execute(command, None, None)),
        Command::Devices(options) => devices::run(&options),
        Command::View(options) => view::run(&options, window, python(&options.python)),
        Command::Diagnose(options) => diagnose::run(&options),
        Command::Replay(options) => replay::run(&options, python(&options.python)),
        Command::Diff(options) => diff::run(&options),
        Command::Export(options) => export::run(&options, python(&options.python)),
        Command::Report(options) => report::run(&options, python(&options.python)),
        Command::Layers(options) => ask::layers(&options),
        Command::Ops(options) => ask::ops(&options),
        Command::Show(options) => ask::show(&options, python(&options.python)),
        Command::Info(options) => run_info(&options),
        Command::Serve => Ok(gradtape_recorder::remote::serve(io::stdin().lock(), io::stdout().lock()).map(|()| 0)?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gradtape", &mut script);
            printed(io::stdout().write_all(&script)).map(|()| 0)
        }
    }
}

fn record(options: &args::Record, python: &OsString) -> Result<i32> {
    let (exit_code, job) = launch::record(options, python)?;
    // A recording whose folder has vanished has said so itself.
    if let Some(job) = job.filter(|_| !options.quiet && options.output.exists()) {
        match judged(&options.output, |start| start.job == job) {
            Ok((diagnosis, run)) => {
                let _ = Page::blank_line().followed_by(render::diagnosis(&diagnosis, &run)).write_to(io::stderr());
            }
            Err(error) => complain(&error.into()),
        }
    }
    Ok(exit_code)
}

fn run_info(options: &args::Info) -> Result<i32> {
    let mut run = attempts::open(&options.source.trace, options.source.attempt)?;
    if options.verify {
        let bar = progress_bar("Verifying");
        bar.set_length(run.trace.bytes);
        run.verify(|bytes| bar.inc(bytes));
        run.decode_all();
        bar.finish_and_clear();
    }
    let info = info(&run);
    answer(options.source.json, &info, || render::info(&info, &run))?;
    Ok(0)
}
