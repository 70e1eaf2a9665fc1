use gradtape_debugger::Run;
use gradtape_fuzz::{forge, read, replay, seeds, with_file};
use std::ops::Range;
use std::panic::catch_unwind;
use std::path::Path;
use xxhash_rust::xxh3::xxh3_64_with_seed;

fn try_seeds(numbers: Range<u64>) {
    let (mut diagnosed, mut replayed, mut panicked) = (0, 0, Vec::new());
    for seed in numbers.clone() {
        let choices = (0..=seed as u8 % 6).flat_map(|word| xxh3_64_with_seed(&[word], seed).to_le_bytes());
        match catch_unwind(|| with_file(&forge(&Vec::from_iter(choices)), |path| (read(path), replay(path)))) {
            Ok((one, other)) => (diagnosed, replayed) = (diagnosed + usize::from(one), replayed + usize::from(other)),
            Err(_) => panicked.push(seed),
        }
    }
    assert!(panicked.is_empty(), "seeds {panicked:?}");
    // Forgeries that were refused at once would test little, and so would ones that changed nothing.
    let all = numbers.count();
    assert!((all / 2..all).contains(&diagnosed) && (all / 4..all).contains(&replayed), "{diagnosed}, {replayed}");
}

#[test]
fn no_forgery_panics() {
    try_seeds(0..500);
}

#[test]
#[ignore = "takes minutes"]
fn none_of_many_forgeries_panics() {
    try_seeds(500..20_000);
}

/// Only a build with overflow checks, as the fuzzer's is, panicked on this.
#[test]
fn a_trace_whose_ids_reach_the_last_leaves_room_for_a_report() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("found/last-ids.tape");
    assert!(Run::open(&path, None).unwrap().ranks.iter().all(|rank| rank.end_event().0 < 1 << 63));
    assert!(read(&path));
    replay(&path);
}

#[test]
fn a_step_that_claims_endless_events_is_searched_to_its_end() {
    assert!(read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("found/endless-step.tape")));
}

#[test]
fn the_seeds_are_sound() {
    for path in seeds() {
        assert!(read(&path) && replay(&path), "{}", path.display());
    }
}
