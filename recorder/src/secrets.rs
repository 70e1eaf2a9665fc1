//! Blanking tokens, keys and passwords. Every record passes through here on its way into a trace, and again on its way
//! out, since an earlier release may have written it.
//!
//! A secret is known by its shape or by the name that it is given. Training code is full of tokens and keys that are
//! none, so in a line of source a name counts only if it is given text, and not the result of other code.

use crate::format::{Record, with_texts};
use regex::{Captures, Regex};
use std::ops::Range;
use std::sync::LazyLock;

const BLANK: &str = "***";
const SHORTEST_TOKEN: usize = 6;

/// A letter of a value that has no quotes.
const BARE: &str = r#"[^\s"'`]"#;
/// In quotes, which a JSON text inside another may have escaped. The line may end before they close.
const QUOTED: &str = r#"(?:[bfru]{1,2})?(?:\\"(?<escaped>.*?)\\"|"{1,3}(?<double>(?:[^"\\\n]|\\.)*)|'{1,3}(?<single>(?:[^'\\\n]|\\.)*))"#;
const NAME: &str = r"(?<name>(?:api |access |secret )?[A-Za-z0-9_.-]*(?:token|key|secret|pass(?:word|wd|phrase)?|pwd|auth(?:orization)?|credentials?|cookie|sig(?:nature)?)s?)";

/// Words before `token` that make it a tokenizer's, and before `key` that make it a secret.
const OF_TOKENIZERS: &str = "bos eos pad padding unk unknown sep cls mask sos eot eod eol bot start begin end stop \
    special sentinel blank delimiter image img video audio vision placeholder initializer instance class prefix \
    suffix middle prompt trigger lang language task new next prev previous first last current target per max min num \
    unexpected invalid expected";
const OF_SECRETS: &str = "api access secret private license licence subscription account auth app application client \
    master encryption signing service session ssh deploy admin wandb comet neptune openai anthropic aws azure hf kaggle";

#[derive(Clone, Copy, PartialEq)]
pub enum Context {
    /// A message, a mark, a command line or a name.
    Prose,
    /// A line of Python or Rust.
    Code,
}

impl Context {
    /// Whether this byte of `text` is words or data, and not the program itself: in code, a string or a comment.
    pub fn is_prose_at(self, text: &str, at: usize) -> bool {
        if self == Context::Prose {
            return true;
        }
        let (mut open, mut before) = (None, 0);
        for &byte in &text.as_bytes()[..at] {
            match (open, byte) {
                (None, b'#') => return true,
                (None, b'"' | b'\'') => open = Some(byte),
                (Some(quote), _) if quote == byte && before != b'\\' => open = None,
                _ => {}
            }
            before = byte;
        }
        // Elsewhere than after one of Rust's statements, two slashes are Python's division.
        open.is_some() || text[..at].split_once(" // ").is_some_and(|(code, _)| code.ends_with([';', ',', '{']))
    }
}

/// One match of a rule.
struct Find<'t> {
    text: &'t str,
    context: Context,
    groups: Captures<'t>,
    /// What would be blanked.
    span: Range<usize>,
}

impl Find<'_> {
    fn value(&self) -> &str {
        &self.text[self.span.clone()]
    }

    fn before(&self) -> &str {
        &self.text[..self.groups.get_match().start()]
    }

    fn is_prose(&self) -> bool {
        self.context.is_prose_at(self.text, self.span.start)
    }
}

fn count(text: &str, class: fn(&u8) -> bool) -> usize {
    text.bytes().filter(class).count()
}

fn is_listed(list: &str, word: &str) -> bool {
    list.split_ascii_whitespace().any(|listed| listed == word)
}

/// Whether letters and digits alternate more often than they do in any name.
fn looks_random(text: &str) -> bool {
    let class = |byte: &u8| [byte.is_ascii_uppercase(), byte.is_ascii_lowercase(), byte.is_ascii_digit()];
    let begins_word = |pair: &&[u8]| {
        pair[1].is_ascii_alphanumeric()
            && class(&pair[0]) != class(&pair[1])
            && !(pair[0].is_ascii_uppercase() && pair[1].is_ascii_lowercase())
    };
    let (words, separators) = (text.as_bytes().windows(2).filter(begins_word), count(text, u8::is_ascii_punctuation));
    words.count() * 7 > text.len() * 2 && separators * 7 <= text.len()
}

/// `["hf", "api", "key"]` of `--hf-api_key` or `cfg.hfApiKey`.
fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && spaced.ends_with(|last: char| last.is_ascii_lowercase()) {
            spaced.push(' ');
        }
        spaced.push(if letter.is_ascii_alphanumeric() { letter } else { ' ' });
    }
    spaced.split_ascii_whitespace().map(str::to_ascii_lowercase).collect()
}

/// Whether a value is a secret, going by what it is called.
fn is_named_secret(find: &Find) -> bool {
    let (words, value) = (words_of(&find.groups["name"]), find.value());
    let stands_for_one = value.starts_with(['{', '$']) && (value.ends_with('}') || !value.contains(char::is_lowercase));
    if !find.is_prose() || value.is_empty() || stands_for_one || is_listed("True False None true false null", value) {
        return false;
    }
    let mut words = words.iter().rev().map(String::as_str);
    let (last, qualifier) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let is_mixed = |run: &str| run.len() >= 10 && (1..run.len() * 9 / 10).contains(&count(run, u8::is_ascii_digit));
    let is_opaque = !value.contains(' ')
        && (value.split(|letter: char| !letter.is_ascii_alphanumeric()).any(is_mixed) || is_uuid(value));
    let is_word_of_a_text = value.len() < SHORTEST_TOKEN
        || value.contains([' ', '<', '[', '('])
        || !value.is_ascii()
        || (value.len() < 12 && value.parse::<f64>().is_ok());
    match last {
        "token" | "key" | "pass"
            if is_listed(OF_SECRETS, qualifier) || is_listed("db user", qualifier) && last == "pass" =>
        {
            true
        }
        "token" => !is_listed(OF_TOKENIZERS, qualifier) && !is_word_of_a_text,
        _ if is_listed(
            "secret credential credentials auth authorization cookie apikey authtoken accesstoken",
            last,
        ) =>
        {
            true
        }
        _ if ["password", "passwd", "passphrase", "pwd"].iter().any(|end| last.ends_with(end)) => {
            !value.starts_with('/')
        }
        _ => is_opaque,
    }
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
}

/// A pattern whose group `it`, or whose value, is blanked if the function agrees.
type Rule<Pattern> = (Pattern, fn(&Find) -> bool);

static RULES: LazyLock<Vec<Rule<Regex>>> = LazyLock::new(|| {
    let scheme = r"(?:(?:bearer|basic|token) +)?";
    let rules: [Rule<&str>; _] = [
        (r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?<it>(?s:.+?))(?:-----END |\z)", |_| true),
        // A password may have any of a URL's own marks in it.
        (&format!(r#"://(?<it>[^\s"'`/:]*:{BARE}*|[^\s"'`/]+)@"#), |_| true),
        (&format!(r#"://[^\s"'`?\#]*(?:\?|\#(?:[A-Za-z_]+=))(?<it>{BARE}*[^\s"'`).,>])"#), |_| true),
        (&format!(r"(?:hooks\.slack\.com/[a-z]+/|/webhooks?/|api\.telegram\.org/bot)(?<it>{BARE}+)"), |_| true),
        (&format!(r#"(?:^|[ "'])(?:-u|--user)[ =]["']?[^\s"':]+:(?<it>{BARE}+)"#), |find| find.is_prose()),
        (r"(?i:bearer) +(?<it>[A-Za-z0-9._~+/=-]{6,})", |find| find.value() != "token" && find.is_prose()),
        (r"(?<it>eyJ[A-Za-z0-9_-]{8,}(?:\.[A-Za-z0-9_-]*){2,4})", |_| true),
        (r"(?-u:\b)(?<it>(?:(?:AKIA|ASIA)[A-Z0-9]{12,}|AIza[A-Za-z0-9_-]{20,}|ya29\.[A-Za-z0-9._-]{20,}))", |_| true),
        (r"(?-u:\b)(?<it>(?:gh[pousr]|github_pat|[sr]k_(?:live|test)|api_org|wandb_v1)_[A-Za-z0-9_]{6,})", |_| true),
        // These prefixes also begin names, such as `hf_tokenizer`.
        (r"(?-u:\b)(?:hf|gsk|npm|r8)_(?<it>[A-Za-z0-9]{16,})", |find| {
            find.value().len() >= 30
                || (find.is_prose() && count(find.value(), u8::is_ascii_lowercase) < find.value().len())
        }),
        (r"(?:^|[^A-Za-z0-9_-])(?:sk|xox[a-z]|xapp|glpat|pypi|xai|nvapi)-(?<it>[A-Za-z0-9_-]{6,})", |find| {
            find.value().len() >= 20 || (find.is_prose() && !find.value().starts_with("learn"))
        }),
        // `name = "value"`, `"name": "value"`, `env["NAME"] = "value"`, `name: str = "value"` and `name("value")`.
        (&format!(r#"(?i){NAME}(?:\\?["']\]?)?(?: *: *[&A-Za-z\[\]| ]+?)? *(?:[:=]=?|\() *{QUOTED}"#), is_named_secret),
        // `get("NAME", "value")` and `add_argument("--name", default="value")`.
        (&format!(r#"(?i)["']{NAME}["'], *(?:[^"'\n]*default *= *)?{QUOTED}"#), |find| {
            let name = &find.groups["name"];
            (name.starts_with("--") || !name.contains(char::is_lowercase))
                && !find.value().starts_with('-')
                && is_named_secret(find)
        }),
        // A shell's quotes around the whole of `--name=some value`.
        (&format!(r"(?i)'--?{NAME}=(?<it>[^'\n]+)'"), is_named_secret),
        (&format!(r#"(?i)(?:^|[ "'])--?{NAME} +(?:{QUOTED}|(?<it>[^\s"'`-]{BARE}*))"#), is_named_secret),
        (&format!(r#"(?i){NAME}["']? *[=:] *{scheme}(?<it>[^\s"'`=](?:{BARE}*[^\s"'`,;)])?)"#), is_named_secret),
        // Keys with no prefix, such as those of Weights & Biases. Commits and caches have such names too.
        (r"(?<it>[0-9A-Za-z]*[0-9a-f]{32,}[0-9A-Za-z]*)", |find| {
            let before = find.before().trim_end_matches([' ', '=', ':', '"', '\'', '-']).to_ascii_lowercase();
            let is_hash = ["/", "\\", "@", "commit", "revision", "hash", "digest", "checksum", "md5", "sha1", "sha256"];
            (1..find.span.len()).contains(&count(find.value(), u8::is_ascii_digit))
                && !is_hash.iter().any(|word| before.ends_with(word))
        }),
        (r"(?<it>[A-Za-z0-9+][A-Za-z0-9+/_-]{31,}=*)", |find| {
            let has_share = |class| count(find.value(), class) * 6 >= find.span.len();
            has_share(u8::is_ascii_uppercase) && has_share(u8::is_ascii_lowercase) && looks_random(find.value())
        }),
    ];
    let build = |pattern: &str| Regex::new(pattern).expect("the tests build every pattern");
    rules.into_iter().map(|(pattern, is_secret)| (build(pattern), is_secret)).collect()
});

/// The text without its secrets, unless it has none.
pub fn blank(text: &str, context: Context) -> Option<String> {
    let mut spans = Vec::new();
    // A large model has many thousands of names, and asking for groups allocates.
    for (pattern, is_secret) in RULES.iter().filter(|(pattern, _)| pattern.is_match(text)) {
        let mut at = 0;
        while let Some(groups) = pattern.captures_at(text, at) {
            let Some(value) = ["it", "escaped", "double", "single"].iter().find_map(|name| groups.name(name)) else {
                break;
            };
            let find = Find { text, context, span: value.range(), groups };
            let is_found = find.value() != BLANK && is_secret(&find);
            spans.extend(is_found.then(|| find.span.clone()));
            // The value of a name that is harmless may hold one that is not.
            at =
                find.groups.name("name").filter(|_| !is_found).map_or(find.groups.get_match().end(), |name| name.end());
        }
    }
    spans.sort_by_key(|span| span.start);
    let (mut blanked, mut end) = (String::new(), None);
    for span in spans {
        if end.is_none_or(|end| span.start > end) {
            blanked.extend([&text[end.unwrap_or(0)..span.start], BLANK]);
        }
        end = end.max(Some(span.end));
    }
    Some(blanked + &text[end?..])
}

/// The record without its secrets, unless it has none. It is boxed so that an op's pays for no more than a test.
#[inline]
pub(crate) fn blanked<R: Record>(record: &R) -> Option<Box<R>> {
    let in_field = |field: &str, text: &str| match field {
        "source" => blank(text, Context::Code),
        _ if field.ends_with(".commit") => None,
        _ => blank(text, Context::Prose),
    };
    record.may_hold_text().then(|| with_texts(record, in_field).map(Box::new))?
}

/// What this machine, its user and the master of its job are called.
pub fn names_here() -> Vec<String> {
    let set = ["USER", "USERNAME", "LOGNAME", "MASTER_ADDR", "SLURM_SUBMIT_HOST"].map(std::env::var_os);
    let all = [gethostname::gethostname()].into_iter().chain(set.into_iter().flatten());
    let mut names: Vec<String> = all.filter_map(|name| name.into_string().ok()).collect();
    names.dedup();
    names
}
