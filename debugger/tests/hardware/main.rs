//! Code or hardware? The built-in recurrent models on a processor that flips a bit.

mod faulty;

use clap::{Args, Command, FromArgMatches};
use faulty::{Faulty, Flip, Log};
use gradtape_debugger::diagnose::{self, Diagnosis, Question};
use gradtape_debugger::replay::{Backend, EngineBackend, Judgement, Outcome, Ready, Request, Verdict, repeat};
use gradtape_debugger::{Error, Framework, Node, Run};
use gradtape_engine::nn::{Gru, Lstm};
use gradtape_engine::{Flags, raw};
use gradtape_models::Recipe;
use gradtape_models::recurrent::Options;
use gradtape_recorder::format::{EventId, Facts, Tensor};
use gradtape_recorder::read::Rank;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const STEPS: u64 = 8;
const HIGHEST_EXPONENT_BIT: u64 = 30;
const SMALL: &[&str] = &["--width=16", "--length=6", "--batch=4"];

fn recipe<R: Args + FromArgMatches + Recipe + 'static>(flags: &[&str]) -> Box<dyn Recipe> {
    let matches = R::augment_args(Command::new("model").no_binary_name(true)).get_matches_from(flags);
    Box::new(R::from_arg_matches(&matches).unwrap())
}

fn on_cpu() -> Result<Box<dyn Backend>, Error> {
    Ok(Box::new(EngineBackend::new(None)?))
}

struct Trial {
    run: Run,
    losses: Vec<f64>,
    /// The outputs that kernels computed once the model was made.
    outputs: Range<u64>,
    flipped: Option<u64>,
    _folder: tempfile::TempDir,
}

impl Trial {
    /// An even seed trains the LSTM, and an odd one the GRU.
    fn new(seed: u64, model: &[&str], flip: Option<Flip>, recheck: Option<f64>) -> Trial {
        let (folder, log, mut flags) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Log>>::default(), Flags::default());
        (flags.record, flags.recheck) = (Some(folder.path().to_owned()), recheck);
        let device = raw::open_on(Box::new(Faulty::new(flip, Arc::clone(&log))), &flags).unwrap();
        device.seed(seed);
        let recipe =
            if seed.is_multiple_of(2) { recipe::<Options<Lstm>>(model) } else { recipe::<Options<Gru>>(model) };
        let mut training = recipe.start(&device).unwrap();
        let first = log.lock().unwrap().outputs;
        let losses = (0..STEPS).map_while(|step| training.step(step).ok()).collect();
        device.finish_recording().unwrap();
        let Log { outputs, digest } = *log.lock().unwrap();
        let run = Run::open(folder.path(), None).unwrap();
        Trial { run, losses, outputs: first..outputs, flipped: digest, _folder: folder }
    }

    fn flip_for(&self, seed: u64) -> Flip {
        let [output, element, bit] = [b"o", b"e", b"b"].map(|part| xxh3_64_with_seed(part, seed));
        Flip { output: self.outputs.start + output % (self.outputs.end - self.outputs.start), element, bit }
    }

    fn ops(&self) -> impl Iterator<Item = Node<'_>> {
        Node::all_in(&self.run.ranks[0], EventId(0)..self.run.ranks[0].end_event())
    }

    /// With no replay: the first op that a clean run has otherwise. It must hold what the processor left.
    fn flipped_op(&self, clean: &Trial) -> Node<'_> {
        let digests = |node: &Node| Vec::from_iter(node.outputs.iter().flat_map(|it| it.stats).map(|it| it.digest));
        let (op, _) = self.ops().zip(clean.ops()).find(|(own, other)| digests(own) != digests(other)).unwrap();
        assert!(digests(&op).contains(&self.flipped.unwrap()));
        op
    }

    fn diagnose(&self) -> Diagnosis {
        diagnose::diagnose(&self.run, &Question::default()).unwrap()
    }

    fn judge(&self) -> Judgement {
        let request = diagnose::replay_request(&self.run, &Question::default()).unwrap();
        repeat(&self.run, request, 2, vec![on_cpu().unwrap()], on_cpu, |_, _| {}).unwrap().judgement
    }

    #[track_caller]
    fn assert_transient(&self, clean: &Trial, seed: u64) {
        let judgement = self.judge();
        let expected = (Verdict::Transient, Some(self.flipped_op(clean).id));
        let suspect = judgement.suspect.as_ref().map(|place| place.event);
        assert_eq!((judgement.verdict, suspect), expected, "seed {seed}: {judgement:#?}");
    }
}

fn flips_and_clean_runs(seeds: Range<u64>, model: &[&str]) {
    let mut harmed = 0;
    for seed in seeds.clone() {
        let clean = Trial::new(seed, model, None, None);
        assert_eq!(clean.judge().verdict, Verdict::NoFault, "seed {seed}");
        let faulty = Trial::new(seed, model, Some(clean.flip_for(seed)), None);
        faulty.assert_transient(&clean, seed);
        harmed += u32::from(faulty.diagnose().failure.is_some());
    }
    println!("Of {} flips, {harmed} did harm.", seeds.count());
}

#[test]
fn a_flipped_bit_is_transient_at_its_op_and_a_clean_run_has_no_fault() {
    flips_and_clean_runs(0..20, SMALL);
}

#[test]
#[ignore = "takes minutes: a hundred of each, on the models at their usual size"]
fn so_it_is_in_a_hundred_trials() {
    flips_and_clean_runs(0..100, &[]);
}

#[test]
fn a_nan_that_follows_a_flip_is_not_blamed_on_a_line() {
    let clean = [0, 1].map(|seed| Trial::new(seed, SMALL, None, None));
    let (mut harmed, mut missed) = (0, Vec::new());
    for seed in 0..200 {
        let clean = &clean[seed as usize % 2];
        let flip = Flip { bit: HIGHEST_EXPONENT_BIT, ..clean.flip_for(seed) };
        let trial = Trial::new(seed % 2, SMALL, Some(flip), None);
        let Some(failure) = trial.diagnose().failure else { continue };
        trial.assert_transient(clean, seed);
        harmed += 1;
        if failure.mechanism != "impossible_output" || failure.place != trial.flipped_op(clean).place() {
            missed.push((seed, trial.flipped_op(clean).def().name.clone(), failure.mechanism, failure.place.op));
        }
    }
    println!("{harmed} flips did harm.");
    assert!(harmed >= 20 && missed.is_empty(), "of {harmed}: {missed:?}");
}

#[test]
fn a_recheck_catches_a_flip_that_does_no_harm_and_changes_no_result() {
    let (plain, clean) = (Trial::new(0, SMALL, None, None), Trial::new(0, SMALL, None, Some(1.0)));
    assert_eq!(plain.losses, clean.losses);
    assert_eq!((clean.diagnose().verdict, clean.judge().verdict), (diagnose::Verdict::Healthy, Verdict::NoFault));
    // The first output is the op's own, and the second is the recheck's.
    for (later, whose) in [(0, "got the odd one"), (1, "got the usual one")] {
        let flip = Flip { output: clean.outputs.start + later, ..Flip::default() };
        let trial = Trial::new(0, SMALL, Some(flip), Some(1.0));
        let Diagnosis { verdict, failure, .. } = trial.diagnose();
        let (failure, judgement) = (failure.unwrap(), trial.judge());
        assert_eq!((verdict, judgement.verdict), (diagnose::Verdict::Corrupt, Verdict::Transient));
        assert!(failure.explanation.contains(whose), "{}", failure.explanation);
        assert_eq!(Some(failure.place), judgement.suspect);
        let first = diagnose::diagnose(&trial.run, &Question { failure: Some(1), ..Question::default() });
        assert_eq!(first.unwrap().verdict, diagnose::Verdict::Corrupt);
    }
}

/// The engine under another device's name, which reports other bits for `tanh` in its first few replays.
struct Unsound {
    engine: EngineBackend,
    bad_replays: Option<u32>,
}

impl Backend for Unsound {
    fn framework(&self) -> Framework {
        Framework::Engine
    }

    fn begin(&mut self, environment: &Facts, settings: &Facts, device: &str) -> Result<Ready, Error> {
        self.bad_replays = self.bad_replays.and_then(|left| left.checked_sub(1));
        Ok(Ready { device: "cuda:1".to_owned(), ..self.engine.begin(environment, settings, device)? })
    }

    fn write(&mut self, rank: &Rank, storage: EventId, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.engine.write(rank, storage, offset, bytes)
    }

    fn run(&mut self, node: &Node, generator: &[u8]) -> Result<Outcome, Error> {
        let mut outcome = self.engine.run(node, generator)?;
        if let (Outcome::Ran(all), "tanh", Some(_)) = (&mut outcome, node.base_name(), self.bad_replays) {
            all.iter_mut().flatten().for_each(|stats| stats.digest = Some("bad".to_owned()));
        }
        Ok(outcome)
    }

    fn free(&mut self, storage: EventId) {
        self.engine.free(storage);
    }

    fn read(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Vec<u8>, Error> {
        self.engine.read(rank, tensor)
    }
}

#[test]
fn a_device_that_errs_in_a_replay_is_named_and_one_result_is_too_few() {
    let clean = Trial::new(0, SMALL, None, None);
    let cases = [(3, 9, Verdict::Persistent), (3, 1, Verdict::Transient), (1, 9, Verdict::Undetermined)];
    for (times, bad_replays, verdict) in cases {
        let unsound = Unsound { engine: EngineBackend::new(None).unwrap(), bad_replays: Some(bad_replays) };
        let request = Request { step: Some(0), ..Request::default() };
        let judgement =
            repeat(&clean.run, request, times, vec![Box::new(unsound)], on_cpu, |_, _| {}).unwrap().judgement;
        assert_eq!((judgement.verdict, judgement.suspect_device.as_deref()), (verdict, Some("cuda:1")));
        assert_eq!(judgement.suspect.unwrap().op.as_deref(), Some("aten.tanh.default"));
    }
}
