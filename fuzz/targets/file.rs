#![no_main]

use gradtape_fuzz::{read, with_file};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    with_file(bytes, read);
});
