//! The command line's commands, with their help.

use crate::args::{Demo, Devices, Diagnose, Info, Record, Replay, View};
use crate::{ask, diff, export, report, train};
use clap::builder::styling::{AnsiColor, Styles};
use clap::{Parser, Subcommand};

const STYLES: Styles = Styles::styled().literal(AnsiColor::Cyan.on_default().bold());

/// Record a training run, name the op behind its NaN, and replay that step.
#[derive(Parser)]
#[command(name = "gradtape", bin_name = "gradtape", version, styles = STYLES, after_help = "Examples:
  gradtape demo                         See it all, on a built-in model that fails
  gradtape record train.py --lr 3e-4    Run a training script unchanged, then print the diagnosis
  gradtape diagnose run.tape            Print it again
  gradtape view run.tape                See it in the graph
  gradtape replay run.tape              Run the failing step again, from the trace alone
  gradtape info run.tape                What a maintainer would ask about the run")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a program, record it, and print the diagnosis
    #[command(after_help = "Examples:
  gradtape record train.py --epochs 3
  gradtape record -o lora.tape --stop-on-harm -m my_package.train
  gradtape record --harmless train.py:88 train.py
  gradtape record -- accelerate launch train.py

Exits as the program did. The diagnosis goes to standard error.")]
    Record(Record),
    /// Train a built-in model on gradtape's own engine
    #[command(subcommand, subcommand_value_name = "MODEL", subcommand_help_heading = "Models")]
    #[command(after_help = "Examples:
  gradtape train gpt --record run.tape
  gradtape train gcn --help                 Its flags, and how to make it fail

Exits 0 when it has trained, and 2 if it could not: for an error, or a loss that is not finite.")]
    Train(train::Model),
    /// Name the op behind a run's failure, say why it does not learn, or say that it is healthy
    #[command(after_help = "Examples:
  gradtape diagnose run.tape
  gradtape diagnose run.tape --failure 2 --json
  gradtape diagnose run.tape --harmless metrics.py:30

Exits 0 for a healthy run, 1 for one that failed or is suspect, and 2 if the trace cannot answer.")]
    Diagnose(Diagnose),
    /// Open a trace in the desktop viewer, at the op where it went wrong
    #[command(after_help = "Examples:
  gradtape view run.tape
  gradtape view good.tape bad.tape               Side by side, where they part
  gradtape view user@host:runs/run.tape          On another machine, through ssh
  gradtape view run.tape --screenshot run.png    Needs no display

Press ? in the window for its keys. With no display, this writes a page for a browser.")]
    View(View),
    /// Run a step again from the trace alone, and compare every op with the recording
    #[command(after_help = "Examples:
  gradtape replay run.tape
  gradtape replay run.tape --step 0 --backend torch
  gradtape replay run.tape --repeat 5 --device cuda:0,cuda:1
  gradtape replay run.tape --import my_package.ops

Exits 0 for a faithful replay, 1 for a difference or a partial replay, and 2 if the step cannot be replayed.
With --dtype it exits 0 if it could tell whether that helps.")]
    Replay(Replay),
    /// Pack one small file that fails the same way on any machine, and print Markdown for an issue
    Report(report::Options),
    /// Find the op at which two runs part, and what differs in their environments
    Diff(diff::Options),
    /// Show each module's and parameter's history over the run, with the odd ones marked
    Layers(ask::LayersOptions),
    /// List the ops of a step, or search among them
    Ops(ask::OpsOptions),
    /// Show one op, with the values of its tensors
    Show(ask::ShowOptions),
    /// Show what a trace holds, and the environment that it was recorded in
    #[command(after_help = "Examples:
  gradtape info run.tape
  gradtape info run.tape --verify --json")]
    Info(Info),
    /// Write a trace as a page for a browser, or in the format of another tool
    Export(export::Options),
    /// List the devices to compute on, and test each against the CPU's bits
    Devices(Devices),
    /// Train a model that fails, then diagnose and replay it. It needs no Python, GPU or download
    Demo(Demo),
    /// The far end of a connection to user@host:run.tape
    #[command(hide = true)]
    Serve,
    /// Print a script that makes your shell complete gradtape's commands and flags
    #[command(after_help = "Examples:
  source <(gradtape completions bash)                                  In ~/.bashrc, and likewise for zsh
  gradtape completions fish | source                                   In config.fish
  gradtape completions powershell | Out-String | Invoke-Expression     In $PROFILE")]
    Completions { shell: clap_complete::Shell },
}
