//! Work that is done off the drawing thread.
//!
//! A pane says in every frame what it wants, by a key. It gets the answer once there is one, and never waits.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::sync::{Arc, Weak};

/// Says whether the answer is still wanted. Long work asks now and then.
pub type Wanted<'a> = &'a dyn Fn() -> bool;

/// What the jobs of one frame share.
pub struct Pool {
    context: egui::Context,
    is_waiting: Cell<bool>,
    pub crash: RefCell<Option<String>>,
}

impl Pool {
    pub fn new(context: &egui::Context) -> Pool {
        Pool { context: context.clone(), is_waiting: Cell::new(false), crash: RefCell::new(None) }
    }

    /// Whether the frame lacks something that is on its way.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting.get()
    }

    /// Asks for a frame soon, to show how far a job has come.
    pub fn tick(&self) {
        self.context.request_repaint_after_secs(0.25);
    }

    /// The next frame will differ, though no job is running.
    pub fn unsettle(&self) {
        self.is_waiting.set(true);
        self.context.request_repaint();
    }
}

struct Running<K, T> {
    key: K,
    is_wanted: Arc<AtomicBool>,
    answer: Receiver<std::thread::Result<T>>,
}

/// One question at a time. A new key calls the running one off, and only the latest key is answered.
pub struct Job<K, T> {
    /// No answer if the work panicked.
    done: Option<(K, Option<Arc<T>>)>,
    running: Option<Running<K, T>>,
}

impl<K, T> Default for Job<K, T> {
    fn default() -> Self {
        Job { done: None, running: None }
    }
}

/// A key that stands for one shared value, without comparing its contents or keeping them alive.
pub struct Same<T>(Weak<T>);

impl<T> Same<T> {
    pub fn as_(value: &Arc<T>) -> Same<T> {
        Same(Arc::downgrade(value))
    }
}

impl<T> PartialEq for Same<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl<K: PartialEq, T: Send + 'static> Job<K, T> {
    /// The answer for this key. If there is none yet, `work` is started as soon as the job is free.
    pub fn want(&mut self, pool: &Pool, key: K, work: impl FnOnce(Wanted) -> T + Send + 'static) -> Option<Arc<T>> {
        self.collect(pool, &key);
        if let Some((_, answer)) = self.done.as_ref().filter(|(done, _)| *done == key) {
            return answer.clone();
        }
        pool.is_waiting.set(true);
        if self.running.is_none() {
            let (is_wanted, (sender, answer)) = (Arc::new(AtomicBool::new(true)), channel());
            let (flag, context) = (Arc::downgrade(&is_wanted), pool.context.clone());
            std::thread::spawn(move || {
                let is_wanted = || flag.upgrade().is_some_and(|flag| flag.load(Ordering::Relaxed));
                let _ = sender.send(catch_unwind(AssertUnwindSafe(|| work(&is_wanted))));
                context.request_repaint();
            });
            self.running = Some(Running { key, is_wanted, answer });
        }
        None
    }

    /// Like [`Job::want`], but until then it gives the answer before, so that a pane does not flicker.
    pub fn latest(&mut self, pool: &Pool, key: K, work: impl FnOnce(Wanted) -> T + Send + 'static) -> Option<Arc<T>> {
        self.want(pool, key, work).or_else(|| self.done.as_ref()?.1.clone())
    }

    fn collect(&mut self, pool: &Pool, key: &K) {
        let Some(running) = self.running.take() else { return };
        let received = running.answer.try_recv();
        if matches!(received, Err(TryRecvError::Empty)) {
            running.is_wanted.fetch_and(running.key == *key, Ordering::Relaxed);
            self.running = Some(running);
        } else if running.is_wanted.load(Ordering::Relaxed) {
            let answer = received.ok().and_then(Result::ok).map(Arc::new);
            if answer.is_none() {
                pool.crash.replace(Some("A bug in gradtape kept part of this from being shown.".to_owned()));
            }
            self.done = Some((running.key, answer));
        }
    }
}
