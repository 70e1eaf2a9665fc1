//! Text as a language model sees it: tokens, batches, and samples.

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use gradtape_engine::{Device, Error, ErrorKind, Result, Tensor, no_grad};
use std::fmt::Display;
use std::path::Path;
use tokenizers::Tokenizer;

pub(crate) const SOURCE: (&str, &str) = (file!(), include_str!("text.rs"));

const SENTENCES: i64 = 4000;
const GRAMMAR: [&[&str]; 6] = [
    &["The old", "A young", "The quiet", "One small", "That clever", "The tired"],
    &["fox", "sailor", "heron", "baker", "otter", "tailor", "crow", "miller"],
    &["finds", "carries", "paints", "follows", "hides", "mends"],
    &["a lantern", "the letter", "a basket", "the kettle", "a ladder", "the map"],
    &["near the", "under the", "behind the", "beyond the"],
    &["river.", "bridge.", "orchard.", "harbour.", "mill."],
];
const PROMPT_TOKENS: usize = 4;
const SAMPLED_TOKENS: usize = 56;
const TEMPERATURE: f64 = 0.5;

pub fn file_error(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::File, format!("{}: {cause}", path.display()))
}

/// A text file as any editor or shell saves it: UTF-8, UTF-16 with a mark, or Windows-1252, with any line ends.
pub fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|cause| file_error(path, cause))?;
    // A file that was cut in the middle of a letter is UTF-8 all the same.
    let (mut letters, mut strays) = (0, 0);
    for chunk in bytes.utf8_chunks() {
        letters += chunk.valid().chars().filter(|letter| !letter.is_ascii()).count();
        strays += usize::from(!chunk.invalid().is_empty());
    }
    let encoding: &Encoding = if strays <= letters { UTF_8 } else { WINDOWS_1252 };
    let (text, ..) = encoding.decode(&bytes);
    if text.contains('\0') {
        return Err(file_error(path, "this is not text; save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Sentences of a small grammar, the same for every run.
fn generated() -> Result<String> {
    let draws = Tensor::randint(0, 1 << 30, &[SENTENCES * GRAMMAR.len() as i64], &Device::cpu())?.to_vec::<i64>()?;
    let words = draws.iter().zip(GRAMMAR.iter().cycle()).map(|(&draw, words)| words[draw as usize % words.len()]);
    Ok(words.collect::<Vec<_>>().join(" "))
}

/// The tokenizer takes a hundred times its input's memory. No token spans a word's end and the space after it.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    const LEAST_BYTES: usize = 1 << 16;
    std::iter::from_fn(move || {
        let ends_word = |pair: &[u8]| pair[0].is_ascii_graphic() && pair[1].is_ascii_whitespace();
        let end = text
            .as_bytes()
            .windows(2)
            .skip(LEAST_BYTES)
            .position(ends_word)
            .map_or(text.len(), |at| LEAST_BYTES + at + 1);
        let piece;
        (piece, text) = text.split_at(end);
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

pub enum Vocabulary {
    Bytes,
    Learned(Box<Tokenizer>),
}

impl Vocabulary {
    pub const BYTES: i64 = 256;

    fn encode(&self, text: &str) -> tokenizers::Result<Vec<i64>> {
        let Vocabulary::Learned(tokenizer) = self else { return Ok(text.bytes().map(i64::from).collect()) };
        let mut tokens = Vec::new();
        for piece in pieces(text) {
            tokens.extend(tokenizer.encode_fast(piece, false)?.get_ids().iter().map(|&id| i64::from(id)));
        }
        Ok(tokens)
    }

    fn decode(&self, tokens: &[i64]) -> tokenizers::Result<String> {
        match self {
            Vocabulary::Bytes => Ok(String::from_utf8_lossy(&Vec::from_iter(tokens.iter().map(|&id| id as u8))).into()),
            Vocabulary::Learned(tokenizer) => {
                tokenizer.decode(&Vec::from_iter(tokens.iter().map(|&id| id as u32)), true)
            }
        }
    }
}

pub struct Corpus {
    vocabulary: Vocabulary,
    tokens: Vec<i64>,
    device: Device,
}

fn tokenizer_error(cause: tokenizers::Error) -> Error {
    Error::new(ErrorKind::Invalid, format!("the tokenizer failed: {cause}"))
}

impl Corpus {
    /// Of a file, or else of generated sentences.
    pub fn new(file: Option<&Path>, vocabulary: Vocabulary, device: &Device) -> Result<Corpus> {
        let tokens = vocabulary.encode(&file.map_or_else(generated, read)?).map_err(tokenizer_error)?;
        match file {
            _ if tokens.len() >= 2 => Ok(Corpus { vocabulary, tokens, device: device.clone() }),
            Some(file) => Err(file_error(file, "there is too little text to learn from")),
            None => {
                Err(tokenizer_error("it has no tokens for the generated sentences; give a text with --data".into()))
            }
        }
    }

    /// Inputs, and the tokens that follow them, both `[rows, length]`. Batches go through the text in order, and round.
    #[track_caller]
    pub fn batch(&self, number: u64, rows: i64, length: i64) -> Result<[Tensor; 2]> {
        let count = (rows * length) as usize;
        let start = (u128::from(number) * count as u128 % self.tokens.len() as u128) as usize;
        let mut window: Vec<i64> = Vec::new();
        window.try_reserve_exact(count + 1).map_err(|cause| Error::new(ErrorKind::OutOfMemory, cause.to_string()))?;
        window.extend(self.tokens[start..].iter().chain(self.tokens.iter().cycle()).take(count + 1));
        let inputs = Tensor::from_slice(&window[..count], &[rows, length], &self.device)?;
        Ok([inputs, Tensor::from_slice(&window[1..], &[rows, length], &self.device)?])
    }

    /// Continues the text's first tokens. `logits` gives `[length, vocabulary]` for `[1, length]`.
    pub fn sample(&self, context: i64, logits: impl Fn(&Tensor) -> Result<Tensor>) -> Result<String> {
        let mut tokens = self.tokens[..PROMPT_TOKENS.min(self.tokens.len())].to_vec();
        for _ in 0..SAMPLED_TOKENS {
            let recent =
                Tensor::from_slice(&tokens[tokens.len().saturating_sub(context as usize)..], &[1, -1], &self.device)?;
            let scores = no_grad(|| logits(&recent))?.select(0, -1)?.div(TEMPERATURE)?;
            // The greatest score after Gumbel noise is a draw from the softmax.
            let noise = scores.rand_like()?.log()?.neg()?.log()?;
            tokens.push(scores.sub(noise)?.argmax(0, false)?.item()? as i64);
        }
        Ok(format!("It writes: {}", self.vocabulary.decode(&tokens).map_err(tokenizer_error)?.replace('\n', " ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tokenizer_that_finds_no_tokens_is_refused() {
        let empty = Tokenizer::new(tokenizers::models::bpe::BPE::default());
        assert!(Corpus::new(None, Vocabulary::Learned(Box::new(empty)), &Device::cpu()).is_err());
    }

    #[test]
    fn a_text_reads_the_same_however_it_was_saved() {
        let (text, folder) = ("caf\u{e9}\nau lait\n", tempfile::tempdir().unwrap());
        let windows = text.replace('\n', "\r\n");
        let marked = format!("\u{feff}{windows}");
        let forms: [Vec<u8>; 5] = [
            text.replace('\n', "\r").into(),
            marked.clone().into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            windows.chars().map(|letter| letter as u8).collect(),
        ];
        for bytes in forms {
            std::fs::write(folder.path().join("text"), &bytes).unwrap();
            assert_eq!(read(&folder.path().join("text")).unwrap(), text, "{bytes:?}");
        }
        std::fs::write(folder.path().join("text"), &"\u{732b}\u{72ac}".as_bytes()[..5]).unwrap();
        assert_eq!(read(&folder.path().join("text")).unwrap(), "\u{732b}\u{fffd}");
    }
}
