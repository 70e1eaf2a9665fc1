#![no_main]

use gradtape_fuzz::{forge, read, with_file};

libfuzzer_sys::fuzz_target!(|choices: &[u8]| {
    with_file(&forge(choices), read);
});
