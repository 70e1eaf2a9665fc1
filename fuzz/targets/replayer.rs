#![no_main]

use gradtape_fuzz::{forge, replay, with_file};

libfuzzer_sys::fuzz_target!(|choices: &[u8]| {
    with_file(&forge(choices), replay);
});
