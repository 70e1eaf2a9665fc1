#![no_main]

use gradtape_fuzz::Server;
use std::sync::LazyLock;

// SAFETY: libFuzzer's one other thread only watches the memory.
static SERVER: LazyLock<Server> = LazyLock::new(|| unsafe { Server::new() });

libfuzzer_sys::fuzz_target!(|answers: &[u8]| {
    SERVER.says(answers);
});
