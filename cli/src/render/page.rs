//! Styled text. Everything passes through here, so nothing in a trace can reach the terminal as a control code.

use anstream::AutoStream;
use anstream::stream::{AsLockedWrite, RawStream};
use anstyle::{AnsiColor, Style};
use gradtape_debugger::words::{as_text, is_obeyed};
use std::io::{self, Write};

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const NOTICE: Style = AnsiColor::Yellow.on_default();
pub const PLACE: Style = AnsiColor::Cyan.on_default();

const WIDEST: usize = 110;
const NARROWEST: usize = 40;
const COLUMN_GAP: usize = 3;
/// Otherwise one huge cell of a forged trace would pad every row to its size.
const WIDEST_COLUMN: usize = 400;

pub type Cell = (Style, String);

struct Line {
    indent: usize,
    spans: Vec<Cell>,
    /// Its last span may be wrapped, below its own start.
    wraps: bool,
}

#[derive(Default)]
pub struct Page(Vec<Line>);

/// JSON for a terminal. Serde escapes only the codes below a space.
pub fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let mut out = String::new();
    for letter in serde_json::to_string_pretty(value)?.chars() {
        match letter {
            _ if letter > ' ' && is_obeyed(letter) => out += &format!("\\u{:04x}", u32::from(letter)),
            _ => out.push(letter),
        }
    }
    Ok(out)
}

fn width(text: &str) -> usize {
    text.chars().count()
}

impl Page {
    pub fn blank_line() -> Page {
        let mut page = Page::default();
        page.gap();
        page
    }

    pub fn followed_by(mut self, other: Page) -> Page {
        self.0.extend(other.0);
        self
    }

    fn push<'a>(&mut self, indent: usize, spans: impl IntoIterator<Item = (Style, &'a str)>, wraps: bool) {
        self.0.push(Line {
            indent,
            spans: spans.into_iter().map(|(style, text)| (style, as_text(text))).collect(),
            wraps,
        });
    }

    pub fn gap(&mut self) {
        self.line(0, []);
    }

    pub fn line<const N: usize>(&mut self, indent: usize, spans: [(Style, &str); N]) {
        self.push(indent, spans, false);
    }

    pub fn heading(&mut self, style: Style, text: &str) {
        self.push(0, [(style, text)], true);
    }

    pub fn paragraph(&mut self, indent: usize, lead: (Style, &str), text: &str) {
        for (number, line) in text.lines().enumerate() {
            self.push(indent, [if number == 0 { lead } else { (PLAIN, "") }, (PLAIN, line)], true);
        }
    }

    /// Columns that are empty in every row take no room.
    pub fn table<const N: usize>(&mut self, indent: usize, rows: impl IntoIterator<Item = [Cell; N]>) {
        let rows: Vec<_> = rows.into_iter().map(|row| row.map(|(style, text)| (style, as_text(&text)))).collect();
        let widest = |column: usize| rows.iter().map(|row| width(&row[column].1)).max().unwrap_or(0);
        let widths: [usize; N] = std::array::from_fn(|column| widest(column).min(WIDEST_COLUMN));
        for row in rows {
            let last = row.iter().rposition(|(_, text)| !text.is_empty()).unwrap_or(0);
            let cells = row.into_iter().zip(widths).take(last + 1).enumerate().filter(|(_, (_, room))| *room > 0);
            let pad = |column, text: String, room: usize| {
                let spaces = if column == last { 0 } else { room.saturating_sub(width(&text)) + COLUMN_GAP };
                text + &" ".repeat(spaces)
            };
            let spans = cells.map(|(column, ((style, text), room))| (style, pad(column, text, room))).collect();
            self.0.push(Line { indent, spans, wraps: false });
        }
    }

    fn styled(&self, columns: Option<usize>) -> String {
        let mut out = String::new();
        for Line { indent, spans, wraps } in &self.0 {
            let mut column = *indent;
            out += &" ".repeat(column);
            for (index, (style, text)) in spans.iter().enumerate() {
                let room = columns
                    .filter(|_| *wraps && index + 1 == spans.len())
                    .map(|columns| columns.saturating_sub(column).max(NARROWEST));
                let options = |room| {
                    textwrap::Options::new(room).break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation)
                };
                let wrapped =
                    room.map(|room| textwrap::wrap(text, options(room)).join(&format!("\n{}", " ".repeat(column))));
                out += &format!("{style}{}{style:#}", wrapped.as_ref().unwrap_or(text));
                column += width(text);
            }
            out.push('\n');
        }
        out
    }

    pub fn plain(&self) -> String {
        anstream::adapter::strip_str(&self.styled(Some(WIDEST))).to_string()
    }

    /// Coloured and wrapped on a terminal. Piped, it is plain, with each sentence whole for `grep`.
    pub fn write_to(&self, stream: impl RawStream + AsLockedWrite) -> io::Result<()> {
        let columns = stream
            .is_terminal()
            .then(|| terminal_size::terminal_size().map_or(WIDEST, |(width, _)| WIDEST.min(width.0.into())));
        let mut stream = AutoStream::auto(stream);
        stream.write_all(self.styled(columns).as_bytes())?;
        stream.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_are_shown_and_not_obeyed() {
        let mut page = Page::default();
        page.line(0, [(PLAIN, "a\x1b]0;title\x07\rb\u{202e}")]);
        assert_eq!(page.styled(None), "a\\u{1b}]0;title\\u{7}\\rb\\u{202e}\n");
    }

    #[test]
    fn json_escapes_them_and_keeps_its_meaning() {
        let texts = ["é\x1b\x7f\u{9b}\u{200f}\u{202e}"];
        let written = json(&texts).unwrap();
        assert_eq!(written, "[\n  \"é\\u001b\\u007f\\u009b\\u200f\\u202e\"\n]");
        assert_eq!(serde_json::from_str::<Vec<String>>(&written).unwrap(), texts);
    }

    #[test]
    fn a_table_aligns_and_drops_empty_columns() {
        let mut page = Page::default();
        page.table(1, [["a", "", "b"], ["ccc", "", ""]].map(|row| row.map(|text| (PLAIN, text.to_owned()))));
        assert_eq!(page.plain(), " a     b\n ccc\n");
    }

    #[test]
    fn a_huge_cell_does_not_pad_the_other_rows() {
        let (mut page, huge) = (Page::default(), "a".repeat(10 * WIDEST_COLUMN));
        page.table(0, [[huge.as_str(), "b"], ["c", "d"]].map(|row| row.map(|text| (PLAIN, text.to_owned()))));
        let lengths: Vec<_> = page.plain().lines().map(str::len).collect();
        assert_eq!(lengths, [huge.len() + COLUMN_GAP + 1, WIDEST_COLUMN + COLUMN_GAP + 1]);
    }

    #[test]
    fn a_paragraph_wraps_below_its_own_start() {
        let mut page = Page::default();
        page.paragraph(2, (PLAIN, "Try: "), &["word"; 10].join(" "));
        assert_eq!(page.styled(Some(47)), format!("  Try: {}\n       word word\n", ["word"; 8].join(" ")));
    }
}
