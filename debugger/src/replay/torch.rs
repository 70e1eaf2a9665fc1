//! The `torch` backend: PyTorch in a child process, so that a crash there costs nothing here.
//!
//! Each message, either way, is a line of JSON with a `bytes` count, and then that many raw bytes.

use super::{Backend, Outcome, Ready};
use crate::describe::view_json;
use crate::{Error, Framework, Node, unanswerable};
use gradtape_recorder::format::{EventId, Facts, Tensor};
use gradtape_recorder::read::Rank;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

/// The working directory leaves the module path, since a bug report may have been unpacked in it.
/// Ctrl-C reaches the whole process group, and is for the parent to tell of.
const PROGRAM: &str = "import sys; sys.path[:] = [entry for entry in sys.path if entry]\n\
    import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)\n\
    try: import gradtape, torch\n\
    except ImportError as error: sys.exit(print('{\"error\": \"%s has no module %s\"}' % (sys.argv[1], error.name)))\n\
    from gradtape._torch._replay import serve; serve()";

pub struct TorchBackend {
    python: OsString,
    imports: Vec<String>,
    device: Option<String>,
    /// Started at the first request.
    child: Option<(Child, BufReader<ChildStdout>)>,
    /// Sent along with the next request, to save a round trip each.
    freed: Vec<u64>,
}

impl TorchBackend {
    /// `imports` are modules whose custom ops may run. `device` replaces the one that the run was on.
    pub fn new(python: OsString, imports: Vec<String>, device: Option<String>) -> TorchBackend {
        let device = device.as_deref().map(gradtape_engine::raw::plain_device_name);
        TorchBackend { python, imports, device, child: None, freed: Vec::new() }
    }

    /// Starts PyTorch, to see that it is there.
    pub fn check(&mut self) -> Result<(), Error> {
        self.ask(json!({"do": "greet"}), &[]).map(|((), _)| ())
    }

    fn start(&self) -> io::Result<(Child, BufReader<ChildStdout>)> {
        let mut command = Command::new(&self.python);
        command.args(["-c", PROGRAM, "the Python that replay runs in"]).env_remove("GRADTAPE_RECORD");
        command.env_remove("GRADTAPE_PARENT_RECORDS");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((child, BufReader::new(answers)))
    }

    fn ask<T: DeserializeOwned>(&mut self, mut request: Value, payload: &[u8]) -> Result<(T, Vec<u8>), Error> {
        let (mut child, mut answers) = match self.child.take().map_or_else(|| self.start(), Ok) {
            Ok(started) => started,
            Err(error) => {
                return unanswerable(format!(
                    "cannot run {}, which the torch backend needs: {error}",
                    self.python.display()
                ));
            }
        };
        request["bytes"] = payload.len().into();
        request["free"] = std::mem::take(&mut self.freed).into();
        let answer = exchange(&mut child, &mut answers, &request, payload);
        let Ok((mut answer, bytes)) = answer else {
            drop(child.stdin.take());
            let status = child.wait().map_or("for no known reason".to_owned(), |status| format!("with {status}"));
            let during = request["call"]["name"].as_str().map(|op| format!(" while running {op}")).unwrap_or_default();
            return unanswerable(format!("the PyTorch process ended {status}{during}"));
        };
        self.child = Some((child, answers));
        match (answer["error"].as_str().map(str::to_owned), serde_json::from_value(answer["answer"].take())) {
            (Some(error), _) => unanswerable(error),
            (None, Ok(value)) => Ok((value, bytes)),
            (None, Err(error)) => unanswerable(format!(
                "the gradtape package in {} does not match this command: {error}",
                self.python.display()
            )),
        }
    }
}

fn exchange(
    child: &mut Child,
    answers: &mut BufReader<ChildStdout>,
    request: &Value,
    payload: &[u8],
) -> io::Result<(Value, Vec<u8>)> {
    let requests = child.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
    // A child that has already left may have said why.
    let _ = requests.write_all(format!("{request}\n").as_bytes()).and_then(|()| requests.write_all(payload));
    let answer: Value = loop {
        let mut line = Vec::new();
        if answers.read_until(b'\n', &mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // Start-up code of the user's Python may print before the child has the channel to itself.
        if let Ok(answer @ Value::Object(_)) = serde_json::from_slice(&line) {
            break answer;
        }
    };
    let mut bytes = Vec::new();
    answers.take(answer["bytes"].as_u64().unwrap_or(0)).read_to_end(&mut bytes)?;
    Ok((answer, bytes))
}

impl Drop for TorchBackend {
    fn drop(&mut self) {
        if let Some((mut child, _)) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

impl Backend for TorchBackend {
    fn framework(&self) -> Framework {
        Framework::Torch
    }

    fn begin(&mut self, environment: &Facts, settings: &Facts, device: &str) -> Result<Ready, Error> {
        let request = json!({
            "do": "begin",
            "environment": environment,
            "settings": settings,
            "recorded_device": device,
            "device": self.device,
            "imports": self.imports,
        });
        self.ask(request, &[]).map(|(ready, _)| ready)
    }

    fn write(&mut self, _: &Rank, storage: EventId, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.ask(json!({"do": "write", "storage": storage.0, "offset": offset}), bytes).map(|((), _)| ())
    }

    fn run(&mut self, node: &Node, generator: &[u8]) -> Result<Outcome, Error> {
        self.ask(json!({"do": "run", "call": node.call_json()}), generator).map(|(outcome, _)| outcome)
    }

    fn free(&mut self, storage: EventId) {
        self.freed.push(storage.0);
    }

    fn read(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Vec<u8>, Error> {
        self.ask(json!({"do": "read", "view": view_json(rank, tensor)}), &[]).map(|((), bytes)| bytes)
    }
}
