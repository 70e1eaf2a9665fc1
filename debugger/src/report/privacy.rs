//! Leaving out where a run took place, and whose it was.

use gradtape_recorder::format::Frame;
use gradtape_recorder::read::Rank;
use itertools::Itertools;
use regex::Regex;

/// A shorter name is too likely to be a word of the program as well.
const SHORTEST_NAME: usize = 4;
const COMMON_NAMES: [&str; 6] = ["root", "user", "localhost", "admin", "main", "train"];
/// Up to and with the user's own folder, on any system.
const HOME: &str = r#"(?:[A-Za-z]:)?(?:[\\/]+[\w.-]+)*?[\\/]+(?:homes?\d*|Users|users)[\\/]+[^\\/\s"']+(?:(?: [^\\/\s"':]+){1,2}([\\/]))?|/root\b"#;
const HOST_IN_ADDRESS: &str = r#"(://|\\\\)[^\\/\s"']+"#;

pub(super) struct Scrubber {
    /// What the paths of all the user's own files begin with, once the rules have been through them.
    project: String,
    rules: Vec<(Regex, &'static str)>,
}

fn folder_of(file: &str) -> &str {
    file.rfind(['/', '\\']).map_or("", |at| &file[..=at])
}

fn is_absolute(file: &str) -> bool {
    file.starts_with(['/', '\\', '~']) || file.get(1..2) == Some(":")
}

impl Scrubber {
    pub fn new(rank: &Rank) -> Scrubber {
        let own = rank.names.all_frames().filter(|frame| !frame.library && is_absolute(&frame.file));
        let folders = own.map(|frame| folder_of(&frame.file));
        let user = ["USER", "USERNAME", "LOGNAME"].map(|name| std::env::var(name).ok());
        let host = gethostname::gethostname().into_string().ok();
        let short_host = host.as_ref().and_then(|host| Some(host.split_once('.')?.0.to_owned()));
        let home = std::env::home_dir().and_then(|home| home.into_os_string().into_string().ok());
        Scrubber::with(folders, home, [host, short_host].into_iter().chain(user).flatten())
    }

    /// `folders` hold the user's own files. `names` are those of this machine and its user.
    fn with<'f>(
        folders: impl Iterator<Item = &'f str>,
        home: Option<String>,
        names: impl Iterator<Item = String>,
    ) -> Scrubber {
        let is_telling = |name: &String| name.len() >= SHORTEST_NAME && !COMMON_NAMES.contains(&name.as_str());
        let names = names.filter(is_telling).map(|name| format!(r"\b{}\b", regex::escape(&name))).join("|");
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

    pub fn scrub(&self, text: &mut String) {
        *text = self.by_rules(text).replace(&self.project, "");
    }

    /// A library's file from its package on, and the user's from the project's folder on.
    pub fn scrub_frame(&self, frame: &mut Frame) {
        frame.file = self.by_rules(&frame.file);
        let inside = frame.file.rsplit_once("-packages").map(|(_, inside)| inside.trim_start_matches(['/', '\\']));
        let own = frame.file.strip_prefix(&self.project).filter(|_| !self.project.is_empty() && !frame.library);
        let bare = is_absolute(&frame.file).then(|| &frame.file[folder_of(&frame.file).len()..]);
        frame.file = inside.or(own).or(bare).unwrap_or(&frame.file).to_owned();
        self.scrub(&mut frame.source);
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
            ("loss = (a / b).sqrt()  # ada", "loss = (a / b).sqrt()  # ada"),
        ] {
            let mut text = text.to_owned();
            scrubber.scrub(&mut text);
            assert_eq!(text, expected);
        }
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
