//! Telling `user@host:runs/run.tape` from a path on this machine.

use std::path::Path;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// With any user. It is a plain word, so neither `ssh` nor a `ProxyCommand`'s shell finds anything in it to obey.
    pub host: String,
    pub path: String,
}

fn is_plain(name: &str, signs: &str) -> bool {
    let is_allowed = |letter: char| letter.is_alphanumeric() || signs.contains(letter);
    !name.is_empty() && !name.starts_with('-') && name.chars().all(is_allowed)
}

/// `user@host`, as ssh would be told to come here.
pub fn login_here() -> String {
    let user = ["USER", "USERNAME", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    user.map(|user| user + "@").unwrap_or_default() + &gethostname::gethostname().to_string_lossy()
}

impl Address {
    /// `None` for whatever is on this machine, however it is spelt.
    pub fn of(path: &Path) -> Option<Address> {
        Address::parse(path.to_str()?).filter(|_| path.symlink_metadata().is_err())
    }

    fn parse(text: &str) -> Option<Address> {
        let bracketed = text.split_once("]:").and_then(|(before, path)| Some((before.split_once('[')?, path)));
        let (host, path, signs) = match bracketed.filter(|((user, _), _)| !user.contains(':')) {
            Some(((user, host), path)) => ([user, host].concat(), path, ":."),
            None => text.split_once(':').map(|(host, path)| (host.to_owned(), path, "._-"))?,
        };
        let (user, name) = host.rsplit_once('@').map_or((None, &*host), |(user, name)| (Some(user), name));
        let is_drive_or_url = host.len() == 1 || path.starts_with("//");
        let is_host = is_plain(name, signs) && !name.starts_with('.') && user.is_none_or(|it| is_plain(it, "._-+@"));
        (is_host && !is_drive_or_url).then(|| Address { host, path: path.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_as_it_does_to_rsync() {
        for (text, host, path) in [
            ("kim@gpu-7.lab.org:runs/a.tape", "kim@gpu-7.lab.org", "runs/a.tape"),
            ("cluster:/scratch/12:30 [b]:.tape", "cluster", "/scratch/12:30 [b]:.tape"),
            ("kim@lab.org@gate:~/a", "kim@lab.org@gate", "~/a"),
            ("kim@[fe80::1]:a", "kim@fe80::1", "a"),
            ("pc:C:\\runs\\a", "pc", "C:\\runs\\a"),
            ("pc:-rf $(x)", "pc", "-rf $(x)"),
        ] {
            assert_eq!(Address::parse(text), Some(Address { host: host.into(), path: path.into() }));
        }
    }

    #[test]
    fn no_drive_folder_url_option_or_command_is_a_host() {
        let local = ["C:\\runs\\run.tape", "c:run.tape", "\\\\?\\C:\\a", "./a:b", "runs/12:30", ":a", "s3://bucket/a"];
        let obeyed =
            ["-oProxyCommand=x:a", "-F:a", "-l@h:a", "kim@-h:a", "a;b:c", "$(x):a", "`x`@h:a", "a b:c", "%h:a"];
        for text in local.into_iter().chain(obeyed) {
            assert_eq!(Address::parse(text), None, "{text}");
        }
    }
}
