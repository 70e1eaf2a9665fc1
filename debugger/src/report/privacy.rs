//! Leaving out where a run took place, and whose it was.

use crate::Run;
use crate::node::is_torch;
use gradtape_recorder::format::{Facts, Frame};
use gradtape_recorder::read::Rank;
use gradtape_recorder::secrets::{Context, names_here};
use itertools::Itertools;
use regex::{Captures, Regex};
use std::sync::LazyLock;

/// A shorter name is too likely to be a word of the program as well.
const SHORTEST_NAME: usize = 4;
const COMMON_NAMES: [&str; 6] = ["root", "user", "localhost", "admin", "main", "train"];
/// Up to and with the user's own folder, on any system.
const HOME: &str = r#"(?:[A-Za-z]:)?(?:[\\/]+[\w.-]+)*?[\\/]+(?:homes?\d*|Users|users)[\\/]+[^\\/\s"']+(?:(?: [^\\/\s"':]+){1,2}([\\/]))?|/root\b"#;
const HOST_IN_ADDRESS: &str = r#"(://|\\\\)[^\\/\s"']+"#;
const DOMAINS: &str = "com|org|net|edu|gov|io|ai|de|uk|fr|cn|ch|local|localdomain|internal|lan|corp|cluster|cloud|svc";
const KINDS_OF_MACHINE: &str = "node|host|gpu|dgx|worker|server|srv|compute|login|trainer|pod|nid|ip";

/// What is a machine's name by its shape, or by what stands beside it, in the group `it`.
static MACHINES: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let (label, odd) = (r"[A-Za-z][A-Za-z0-9-]*", r"[A-Za-z]+[0-9-][A-Za-z0-9-]*");
    let patterns = [
        r"(?:^|[^\w.-])(?<it>\d{1,3}(?:\.\d{1,3}){3})(?:$|[^\w.+-]|\.(?:$|\s))".to_owned(),
        r"(?i)(?<it>\b(?:[0-9a-f]{1,4}:){4,7}[0-9a-f]{1,4}\b|\b[0-9a-f]{4}(?::[0-9a-f]{1,4})*::[0-9a-f:]+\b)"
            .to_owned(),
        r"(?<it>[\w.+-]{2,}@[A-Za-z][\w.-]+\w)".to_owned(),
        format!(r"\b(?<it>(?:(?:{label}\.){{2,}}|{odd}\.)(?:{DOMAINS}))(?:$|[^\w.(]|\.(?:$|\s))"),
        // With a port, or with a process as NCCL's messages have it.
        format!(r"(?:^|[^\w./\\-])(?<it>{odd}):\d{{4,}}\b"),
        format!(
            r#"(?i)\b(?:host(?:name)?|node|machine|server|peer|master_addr)["']?[ =:]+["'\[(]?(?<it>{odd}(?:\.{label})*)"#
        ),
        format!(
            r"(?i)(?:^|[^\w./\\-])(?<it>(?:[a-z0-9]+-)*(?:{KINDS_OF_MACHINE})(?:-[a-z0-9]+)*-?[a-z]?\d+(?:-[a-z0-9]+)*)\b"
        ),
    ];
    patterns.iter().map(|pattern| Regex::new(pattern).expect("the tests build every pattern")).collect()
});
static PRINTED_TENSOR: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\b(tensor|array)\([\[\d-][^)]*\)?").expect("the tests build every pattern"));

pub(super) struct Scrubber {
    /// What the paths of all the user's own files begin with, once the rules have been through them.
    project: String,
    rules: Vec<(Regex, &'static str)>,
}

/// A message without the values that were printed into it.
pub(super) fn without_tensors(text: &str) -> String {
    PRINTED_TENSOR.replace_all(text, "$1(...)").into_owned()
}

fn without_machines(text: &str, context: Context) -> String {
    // Each twice, since what ends one match may begin the next.
    MACHINES.iter().flat_map(|pattern| [pattern; 2]).fold(text.to_owned(), |text, pattern| {
        let replace = |found: &Captures| {
            let whole = found.get_match();
            match found.name("it").filter(|it| context.is_prose_at(&text, it.start())) {
                Some(it) => [&text[whole.start()..it.start()], "...", &text[it.end()..whole.end()]].concat(),
                None => whole.as_str().to_owned(),
            }
        };
        pattern.replace_all(&text, replace).into_owned()
    })
}

/// A cluster's machines differ only in their numbers.
fn with_any_number(name: &str) -> String {
    let pieces = name.chars().chunk_by(char::is_ascii_digit);
    let pattern = |(is_number, piece): (bool, _)| match is_number {
        true => r"\d+".to_owned(),
        false => regex::escape(&String::from_iter(piece)),
    };
    format!(r"\b{}\b", pieces.into_iter().map(pattern).join(""))
}

fn folder_of(file: &str) -> &str {
    file.rfind(['/', '\\']).map_or("", |at| &file[..=at])
}

/// The file name of a command's first word, which is in quotes if it has a space.
fn program_of(command: &str) -> &str {
    let first = command.strip_prefix('\'').map_or(command.split(' ').next(), |quoted| quoted.split("' ").next());
    first.and_then(|path| path.trim_end_matches('\'').rsplit(['/', '\\']).next()).unwrap_or_default()
}

/// The frames of a stack whose lines a diagnosis can show: the user's innermost, and a library's inside that. Callers'
/// lines explain nothing, and are where keys and paths are passed in.
pub(super) fn shown_frames<'f>(frames: &[&'f Frame]) -> [Option<&'f Frame>; 2] {
    let first = |is_it: fn(&Frame) -> bool| frames.iter().copied().find(|frame| is_it(frame));
    [first(|frame| !frame.library).or(frames.first().copied()), first(|frame| !is_torch(frame))]
}

fn is_absolute(file: &str) -> bool {
    file.starts_with(['/', '\\', '~']) || file.get(1..2) == Some(":")
}

impl Scrubber {
    pub fn new(run: &Run, rank: &Rank) -> Scrubber {
        let own = rank.names.all_frames().filter(|frame| !frame.library && is_absolute(&frame.file));
        let folders = own.map(|frame| folder_of(&frame.file));
        let recorded = run.ranks.iter().flat_map(|rank| rank.start.private_names.clone());
        let with_short =
            |name: String| [name.split('.').next().map(str::to_owned), Some(name)].into_iter().rev().flatten();
        let home = std::env::home_dir().and_then(|home| home.into_os_string().into_string().ok());
        Scrubber::with(folders, home, recorded.chain(names_here()).flat_map(with_short))
    }

    /// `folders` hold the user's own files. `names` are those of machines and users.
    fn with<'f>(
        folders: impl Iterator<Item = &'f str>,
        home: Option<String>,
        names: impl Iterator<Item = String>,
    ) -> Scrubber {
        let is_telling = |name: &String| {
            name.len() >= SHORTEST_NAME && name.contains(char::is_alphabetic) && !COMMON_NAMES.contains(&name.as_str())
        };
        let names = names.filter(is_telling).map(|name| with_any_number(&name)).unique().join("|");
        let home = home.filter(|home| home.len() > 1).map_or(String::new(), |home| regex::escape(&home) + r"\b");
        let rules = [(HOST_IN_ADDRESS, "${1}..."), (&home, "~"), (HOME, "~${1}"), (&names, "...")];
        let compile = |(pattern, new): (&str, &'static str)| Some((Regex::new(pattern).ok()?, new));
        let rules = rules.into_iter().filter(|(pattern, _)| !pattern.is_empty()).filter_map(compile).collect();
        let scrubber = Scrubber { project: String::new(), rules };
        let project = folders.unique().map(|folder| scrubber.by_rules(folder)).reduce(|mut shared, other| {
            while !other.starts_with(&shared) {
                shared.pop();
            }
            folder_of(&shared).to_owned()
        });
        Scrubber { project: project.filter(|project| project.len() > 2).unwrap_or_default(), ..scrubber }
    }

    fn by_rules(&self, text: &str) -> String {
        self.rules.iter().fold(text.to_owned(), |text, (pattern, new)| pattern.replace_all(&text, *new).into_owned())
    }

    pub fn scrubbed(&self, text: &str, context: Context) -> String {
        without_machines(&self.by_rules(text).replace(&self.project, ""), context)
    }

    pub fn scrub(&self, text: &mut String) {
        *text = self.scrubbed(text, Context::Prose);
    }

    pub fn scrub_environment(&self, facts: &mut Facts) {
        // Arguments are where paths, hosts and tokens usually are.
        facts.entry("command".to_owned()).and_modify(|command| *command = program_of(command).to_owned());
        facts.retain(|name, _| !name.ends_with(".uuid") && name != "launch");
        facts.values_mut().for_each(|value| self.scrub(value));
    }

    /// A library's file from its package on, and the user's from the project's folder on.
    pub fn scrub_frame(&self, frame: &mut Frame) {
        frame.file = self.by_rules(&frame.file);
        let inside = frame.file.rsplit_once("-packages").map(|(_, inside)| inside.trim_start_matches(['/', '\\']));
        let own = frame.file.strip_prefix(&self.project).filter(|_| !self.project.is_empty() && !frame.library);
        let bare = is_absolute(&frame.file).then(|| &frame.file[folder_of(&frame.file).len()..]);
        frame.file = inside.or(own).or(bare).unwrap_or(&frame.file).to_owned();
        frame.source = self.scrubbed(&frame.source, Context::Code);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn homes_hosts_and_names_go_and_the_rest_stays() {
        let names = ["gpu-node-7", "ada", "adeline"].map(String::from).into_iter();
        let scrubber =
            Scrubber::with(["/data/secret/", "/data/secret/lib/"].into_iter(), Some("/u/x1".to_owned()), names);
        for (text, expected) in [
            ("open('/data/secret/a.csv')", "open('a.csv')"),
            ("/nfs/home/kim/x.py and /u/x1/y", "~/x.py and ~/y"),
            (r"C:\Users\Kim Lee\x.py", r"~\x.py"),
            ("/Users/kim/x, /root/.cache", "~/x, ~/.cache"),
            ("tcp://10.0.0.1:29500/a on gpu-node-7 by adeline", "tcp://.../a on ... by ..."),
            ("gpu-node-12 and 192.168.7.21, 10.0.0.2:80, fe80::1ff:fe23", "... and ..., ...:80, ..."),
            ("mail kim@lab.org at nas.lab.example.edu.", "mail ... at ...."),
            ("hopper7:4411:4500 [0] NCCL WARN, host: lynx-a", "...:4411:4500 [0] NCCL WARN, host: ..."),
            ("lost dgx-a100-03 and ip-10-2-3-4", "lost ... and ..."),
            ("model.net at model.py:1234, 2.10.0, cuda:0", "model.net at model.py:1234, 2.10.0, cuda:0"),
            ("Linux-5.15.153.1-microsoft", "Linux-5.15.153.1-microsoft"),
            ("loss = (a / b).sqrt()  # ada", "loss = (a / b).sqrt()  # ada"),
        ] {
            let mut text = text.to_owned();
            scrubber.scrub(&mut text);
            assert_eq!(text, expected);
        }
    }

    #[test]
    fn code_is_not_taken_for_a_machine_unless_it_is_in_a_string() {
        let line = "y = self.body.net(node1 @ gpu0, w1@w2)[x1:1024], connect('node17')";
        assert_eq!(without_machines(line, Context::Code), line.replace("node17", "..."));
    }

    #[test]
    fn a_message_loses_the_tensors_in_it() {
        let message = "invalid values:\ntensor([[0.31, nan],\n [4.2, 7.]], grad_fn=<AddBackward0>) of tensor(x)";
        assert_eq!(without_tensors(message), "invalid values:\ntensor(...) of tensor(x)");
    }

    #[test]
    fn files_in_several_homes_or_beside_one_name_no_user() {
        for other in ["/srv/home/bob/", "/srv/jobs/"] {
            let scrubber = Scrubber::with(["/srv/home/kim/a/", other].into_iter(), None, std::iter::empty());
            let (file, source) = ("/srv/home/kim/a/x.py".to_owned(), "load('/srv/home/bob/w.pt')".to_owned());
            let mut frame = Frame { file, source, line: 1, function: String::new(), library: false };
            scrubber.scrub_frame(&mut frame);
            assert_eq!((&*frame.file, &*frame.source), ("x.py", "load('~/w.pt')"));
        }
    }
}
