#![cfg(target_os = "linux")]

use gradtape_fuzz::Server;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const ANSWERS: &[u8] = include_bytes!("../answers/torch-cut.bin");

#[test]
fn no_damage_to_a_servers_answers_panics() {
    // SAFETY: this is the only test of its program.
    let server = unsafe { Server::new() };
    assert!(server.says(ANSWERS));
    let damaged = (0..100).map(|seed| {
        let (mut answers, choice) = (ANSWERS.to_vec(), xxh3_64_with_seed(&[], seed));
        answers[(choice >> 8) as usize % ANSWERS.len()] = choice as u8;
        server.says(&answers)
    });
    // A reader goes on past a damaged chunk, and not past a damaged listing.
    let refused = damaged.filter(|is_diagnosed| !is_diagnosed).count();
    assert!((1..100).contains(&refused), "{refused}");
}
