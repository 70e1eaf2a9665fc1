//! Leaving out where a run took place, and whose it was.

use gradtape_recorder::format::{Frame, Name};
use gradtape_recorder::read::Rank;
use itertools::Itertools;
use regex::Regex;

/// A shorter name is too likely to be a word of the program as well.
const SHORTEST_NAME: usize = 4;
const COMMON_NAMES: [&str; 6] = ["root", "user", "localhost", "admin", "main", "train"];
/// Up to and with the user's own folder, on any system.
const HOME: &str = r#"(?:[A-Za-z]:)?(?:[\\/]+[\w.-]+)*?[\\/]+(?:homes?\d*|Users|users)[\\/]+(?:[^\\/\s"']+(?: [^\\/\s"':]+[\\/])?)|/root\b"#;
const HOST_IN_ADDRESS: &str = r#"(://|\\\\)[^\\/\s"']+"#;

pub(super) struct Scrubber {
    /// What the paths of all the user's own files begin with.
    project: String,
    rules: Vec<(Regex, &'static str)>,
}

fn folder_of(file: &str) -> &str {
    file.rfind(['/', '\\']).map_or("", |at| &file[..=at])
}

fn is_absolute(file: &str) -> bool {
    file.starts_with(['/', '\\']) || file.get(1..2) == Some(":")
}

impl Scrubber {
    pub fn new(rank: &Rank) -> Scrubber {
        let own = rank.names.all().filter_map(|(_, name)| match name {
            Name::Frame(frame) if !frame.library && is_absolute(&frame.file) => Some(folder_of(&frame.file)),
            _ => None,
        });
        let project = own.reduce(|mut shared, other| {
            while !other.starts_with(shared) {
                shared = folder_of(&shared[..shared.len() - 1]);
            }
            shared
        });
        let user = ["USER", "USERNAME", "LOGNAME"].map(|name| std::env::var(name).ok());
        let host = gethostname::gethostname().into_string().ok();
        let short_host = host.as_ref().and_then(|host| Some(host.split_once('.')?.0.to_owned()));
        let home = std::env::home_dir().and_then(|home| home.into_os_string().into_string().ok());
        Scrubber::with(project.unwrap_or_default(), home, [host, short_host].into_iter().chain(user).flatten())
    }

    /// `names` are those of this machine and its user.
    fn with(project: &str, home: Option<String>, names: impl Iterator<Item = String>) -> Scrubber {
        let is_telling = |name: &String| name.len() >= SHORTEST_NAME && !COMMON_NAMES.contains(&name.as_str());
        let names = names.filter(is_telling).map(|name| format!(r"\b{}\b", regex::escape(&name))).join("|");
        let home = home.filter(|home| home.len() > 1).map_or(String::new(), |home| regex::escape(&home) + r"\b");
        let project = if project.len() > 1 { project } else { "" };
        let rules =
            [(&*regex::escape(project), ""), (HOST_IN_ADDRESS, "${1}..."), (&home, "~"), (HOME, "~"), (&names, "...")];
        let compile = |(pattern, new): (&str, &'static str)| Some((Regex::new(pattern).ok()?, new));
        let rules = rules.into_iter().filter(|(pattern, _)| !pattern.is_empty()).filter_map(compile).collect();
        Scrubber { project: project.to_owned(), rules }
    }

    pub fn scrub(&self, text: &mut String) {
        for (pattern, new) in &self.rules {
            *text = pattern.replace_all(text, *new).into_owned();
        }
    }

    /// A library's file from its package on, and the user's from the project's folder on.
    pub fn scrub_frame(&self, frame: &mut Frame) {
        let inside = frame.file.rsplit_once("-packages").map(|(_, inside)| inside.trim_start_matches(['/', '\\']));
        let own = frame.file.strip_prefix(&self.project).filter(|_| !self.project.is_empty() && !frame.library);
        let bare = is_absolute(&frame.file).then(|| &frame.file[folder_of(&frame.file).len()..]);
        frame.file = inside.or(own).or(bare).unwrap_or(&frame.file).to_owned();
        [&mut frame.file, &mut frame.source].into_iter().for_each(|text| self.scrub(text));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn homes_hosts_and_names_go_and_the_rest_stays() {
        let names = ["gpu-node-7", "ada", "adeline"].map(String::from).into_iter();
        let scrubber = Scrubber::with("/data/secret/", Some("/u/x1".to_owned()), names);
        for (text, expected) in [
            ("open('/data/secret/a.csv')", "open('a.csv')"),
            ("/nfs/home/kim/x.py and /u/x1/y", "~/x.py and ~/y"),
            (r"C:\Users\Kim Lee\x.py", r"~x.py"),
            ("/Users/kim/x, /root/.cache", "~/x, ~/.cache"),
            ("tcp://10.0.0.1:29500/a on gpu-node-7 by adeline", "tcp://.../a on ... by ..."),
            ("loss = (a / b).sqrt()  # ada", "loss = (a / b).sqrt()  # ada"),
        ] {
            let mut text = text.to_owned();
            scrubber.scrub(&mut text);
            assert_eq!(text, expected);
        }
    }
}
