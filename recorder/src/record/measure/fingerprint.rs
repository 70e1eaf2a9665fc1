//! Noticing that a storage in main memory has been written by something other than an op.
//!
//! Digesting every input of every op would double the cost of recording. So a storage is checked against a few
//! samples at each read, and in full only where others are known to hold its address. That is done page by page, so
//! that using one row of a data set costs no more than a row.

use gradtape_kernels::Layout;
use rustc_hash::FxHashMap;
use std::ops::Range;
use xxhash_rust::xxh3::xxh3_64;

const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 64;
const PAGE_BYTES: u64 = 2 << 10;
/// A storage that another library shares is watched whole, and for good, up to this size.
const SHARED_BYTES: usize = 1 << 20;
/// A view that was handed out is watched until it is next read, up to this size.
const HANDED_OUT_BYTES: u64 = 64 << 20;
/// A view with more gaps than this, such as a column, has only the samples.
const MOST_BYTES_TO_ONE_USED: u64 = 16;

#[derive(Default)]
pub(super) struct Fingerprint {
    /// `None` where the memory cannot be read cheaply.
    samples: Option<u64>,
    /// The hashes of the pages that are watched.
    pages: FxHashMap<u64, u64>,
    is_shared: bool,
    /// Since the last read.
    is_handed_out: bool,
    /// A collective may be writing to it.
    is_in_flight: bool,
}

fn sampled(bytes: &[u8]) -> u64 {
    if bytes.len() as u64 <= PAGE_BYTES {
        return xxh3_64(bytes);
    }
    let mut samples = [[0; SAMPLE_BYTES]; SAMPLES];
    for (index, sample) in samples.iter_mut().enumerate() {
        sample.copy_from_slice(&bytes[(bytes.len() - SAMPLE_BYTES) * index / (SAMPLES - 1)..][..SAMPLE_BYTES]);
    }
    xxh3_64(samples.as_flattened())
}

fn hash_of(bytes: &[u8], page: u64) -> u64 {
    let rest = bytes.get((page * PAGE_BYTES) as usize..).unwrap_or_default();
    xxh3_64(&rest[..rest.len().min(PAGE_BYTES as usize)])
}

fn pages_in(span: Range<u64>) -> Range<u64> {
    span.start / PAGE_BYTES..span.end.div_ceil(PAGE_BYTES)
}

/// Those of a view, if they are worth hashing for it.
fn pages_of(view: &Layout) -> Range<u64> {
    let (span, used) = (view.span(), view.numel().saturating_mul(view.dtype.size_bytes() as u64));
    let most = used.saturating_mul(MOST_BYTES_TO_ONE_USED).clamp(16 * PAGE_BYTES, HANDED_OUT_BYTES);
    if span.end - span.start <= most { pages_in(span) } else { 0..0 }
}

impl Fingerprint {
    fn watches_all(&self, bytes: &[u8]) -> bool {
        self.is_shared && (PAGE_BYTES as usize + 1..=SHARED_BYTES).contains(&bytes.len())
    }

    fn watch(&mut self, bytes: &[u8], pages: Range<u64>) {
        pages.for_each(|page| _ = self.pages.entry(page).or_insert_with(|| hash_of(bytes, page)));
    }

    /// Something outside the framework owns the memory, and may write to it at any time.
    pub fn share(&mut self) {
        self.is_shared = true;
    }

    pub fn set_in_flight(&mut self, is_in_flight: bool) {
        *self = Fingerprint { is_in_flight, is_shared: self.is_shared, ..Fingerprint::default() };
    }

    /// Takes what a view holds now for accounted for.
    pub fn written(&mut self, bytes: Option<&[u8]>, view: &Layout) {
        let is_first = self.samples.is_none();
        let bytes = bytes.filter(|_| !self.is_in_flight);
        self.samples = bytes.map(sampled);
        match bytes {
            None => self.pages.clear(),
            Some(bytes) if is_first && self.watches_all(bytes) => self.watch(bytes, pages_in(0..bytes.len() as u64)),
            Some(_) if self.pages.is_empty() => {}
            Some(_) if pages_of(view).is_empty() => self.pages = FxHashMap::default(),
            Some(bytes) => {
                pages_of(view).for_each(|page| _ = self.pages.entry(page).and_modify(|it| *it = hash_of(bytes, page)))
            }
        }
    }

    /// A change that is already there still shows at the next read.
    pub fn hand_out(&mut self, bytes: Option<&[u8]>, view: &Layout, is_for_good: bool) {
        let was_shared = self.is_shared;
        (self.is_handed_out, self.is_shared) = (true, was_shared || is_for_good);
        if let Some(bytes) = bytes.filter(|bytes| self.samples.is_some() && bytes.len() as u64 > PAGE_BYTES) {
            let is_whole = !was_shared && self.watches_all(bytes);
            self.watch(bytes, if is_whole { pages_in(0..bytes.len() as u64) } else { pages_of(view) });
        }
    }

    /// Whether it has been handed out since this was last asked.
    pub fn take_handed_out(&mut self) -> bool {
        std::mem::take(&mut self.is_handed_out)
    }

    /// Call as a view is read. Gives the bytes that may have changed unseen, if any are seen to have.
    pub fn check(&mut self, bytes: Option<&[u8]>, view: &Layout) -> Option<Range<u64>> {
        let (bytes, samples) = bytes.zip(self.samples)?;
        let (pages, stays) = (if self.pages.is_empty() { 0..0 } else { pages_of(view) }, self.watches_all(bytes));
        let mut has_changed = false;
        for page in pages.clone() {
            let known = if stays { self.pages.get(&page).copied() } else { self.pages.remove(&page) };
            has_changed |= known.is_some_and(|known| known != hash_of(bytes, page));
        }
        let end = bytes.len() as u64;
        (sampled(bytes) != samples)
            .then_some(0..end)
            .or(has_changed.then(|| pages.start * PAGE_BYTES..end.min(pages.end * PAGE_BYTES)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gradtape_kernels::DType;

    #[test]
    fn one_byte_is_noticed_in_a_view_that_was_handed_out_and_only_its_pages_are_hashed() {
        let (mut bytes, mut fingerprint) = (vec![0; 8 << 20], Fingerprint::default());
        let row = Layout { offset: 100_000, ..Layout::contiguous(DType::U8, &[100]) };
        fingerprint.written(Some(&bytes), &Layout::contiguous(DType::U8, &[8 << 20]));
        fingerprint.hand_out(Some(&bytes), &row, true);
        assert_eq!(fingerprint.pages.len(), 1);
        bytes[100_050] = 1;
        assert_eq!(fingerprint.check(Some(&bytes), &row), Some(98_304..100_352));
        assert!(fingerprint.pages.is_empty());
    }
}
