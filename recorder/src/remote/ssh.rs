//! Running `gradtape serve` on another machine, through the user's own `ssh`.

use super::protocol::{GREETING, Request, receive, send};
use crate::read::OpenError;
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

const SSH_VARIABLE: &str = "GRADTAPE_SSH";
const COMMAND_VARIABLE: &str = "GRADTAPE_REMOTE_COMMAND";
/// A shell that is not interactive often lacks the folders that pip and cargo install to.
const USUAL_COMMAND: &str = r#"sh -c 'PATH="$PATH:$HOME/.local/bin:$HOME/.cargo/bin" exec gradtape serve'"#;
/// As for `scp`, what a configuration sets up for a login stays off. The last notices a line that has gone silent.
const OPTIONS: [&str; 7] = [
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "ServerAliveInterval=10",
];
const NOT_FOUND_STATUS: i32 = 127;
const MOST_BYTES_BEFORE_GREETING: u64 = 1 << 20;
const MOST_LINES_TOLD: usize = 3;
const TIME_TO_LOG_IN: Duration = Duration::from_secs(3);
const TIME_TO_END: Duration = Duration::from_secs(2);

pub struct Ssh {
    child: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
    complaints: Receiver<String>,
}

/// A slow login may be waiting for the user to visit an address or touch a key, which ssh says on its error stream.
fn tell_until(greeted: Receiver<()>, complaints: &mut Receiver<String>) {
    let mut patience = TIME_TO_LOG_IN;
    while greeted.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
        patience = TIME_TO_LOG_IN / 20;
        for line in complaints.try_iter() {
            let _ = writeln!(io::stderr(), "{}", line.replace(char::is_control, " "));
        }
    }
}

fn start(host: &str) -> io::Result<Ssh> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let words = shlex::split(&variable(SSH_VARIABLE).unwrap_or("ssh".to_owned())).unwrap_or_default();
    let (program, own_options) =
        words.split_first().ok_or_else(|| io::Error::other(format!("{SSH_VARIABLE} is no command")))?;
    let mut command = Command::new(program);
    command.args(own_options).args(OPTIONS.iter().flat_map(|option| ["-o", option])).args(["--", host]);
    command.arg(variable(COMMAND_VARIABLE).map_or(USUAL_COMMAND.to_owned(), |gradtape| gradtape + " serve"));
    let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = started.map_err(|error| io::Error::other(format!("cannot run {program}: {error}")))?;
    let (Some(requests), Some(answers), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three are piped")
    };
    let (sender, complaints) = channel();
    let mut lines = BufReader::new(errors).split(b'\n').map_while(Result::ok);
    std::thread::Builder::new()
        .spawn(move || lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).trim().to_owned())))?;
    Ok(Ssh { child, requests, answers: BufReader::new(answers), complaints })
}

impl Ssh {
    pub fn connect(host: &str) -> Result<Ssh, OpenError> {
        let failed = |reason: String| OpenError::Unreachable { host: host.to_owned(), reason };
        let mut ssh = start(host).map_err(|error| failed(error.to_string()))?;
        let (any_version, _) = GREETING.rsplit_once(' ').unwrap_or_default();
        let mut lines = (&mut ssh.answers).take(MOST_BYTES_BEFORE_GREETING).split(b'\n').map_while(Result::ok);
        let greeting = std::thread::scope(|scope| {
            let (_until_greeted, greeted) = channel();
            scope.spawn(|| tell_until(greeted, &mut ssh.complaints));
            lines.find(|line| line.starts_with(any_version.as_bytes()))
        });
        match greeting {
            Some(line) if line == GREETING.as_bytes() => Ok(ssh),
            Some(_) => Err(failed("its gradtape is of another release; install the same on both machines".to_owned())),
            None => {
                let said = ssh.last_words();
                Err(failed(match ssh.child.wait().ok().and_then(|status| status.code()) {
                    Some(NOT_FOUND_STATUS) => format!(
                        "gradtape was not found there ({said}). Install it, or say where it is, as in \
                         {COMMAND_VARIABLE}='~/venv/bin/gradtape'"
                    ),
                    _ => said,
                }))
            }
        }
    }

    pub fn ask(&mut self, request: &Request) -> io::Result<()> {
        // In one write, so that it travels in one packet.
        let mut message = Vec::new();
        send(&mut message, request)?;
        self.requests.write_all(&message)
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        receive(&mut self.answers)
    }

    /// Ends it, and gives what it said of why it failed. A shared connection may keep its error stream open for good.
    pub fn last_words(&mut self) -> String {
        let deadline = Instant::now() + TIME_TO_END;
        let next = || self.complaints.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
        let lines = Vec::from_iter(std::iter::from_fn(next).filter(|line| !line.is_empty()));
        while Instant::now() < deadline && matches!(self.child.try_wait(), Ok(None)) {
            std::thread::sleep(TIME_TO_END / 100);
        }
        let _ = self.child.kill();
        match lines[lines.len().saturating_sub(MOST_LINES_TOLD)..].join(" ").trim_end_matches('.') {
            "" => "ssh has ended".to_owned(),
            said => said.to_owned(),
        }
    }
}

impl Drop for Ssh {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
