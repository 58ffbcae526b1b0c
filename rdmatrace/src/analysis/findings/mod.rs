//! The rules that name causes. Each family looks at what a frame changed, and at the few objects that it awaits.

mod accounting;
mod book;
mod calls;
mod completions;
mod crawls;
mod failures;
mod leaks;
mod memory;
mod peers;
mod ports;
mod rails;
mod refusals;
mod scene;
mod setup;
mod stalls;
#[cfg(test)]
mod tests;
mod visibility;
mod words;

pub use ports::RECUR_NS;
pub use stalls::STALLED_NS;
pub use visibility::{bypass_remedy, obstacle};
pub use words::MEMLOCK_REMEDY;

use self::book::Book;
use self::peers::Peers;
use self::scene::Scene;
use crate::model::{Engine, Finding, Frame, SECOND_NS, World};

/// The span over which rates are compared: a second, less the jitter of frames.
const STEP_NS: u64 = SECOND_NS * 9 / 10;

/// The findings so far, and what the rules remember.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    book: Book,
    peers: Peers,
    ports: ports::Ports,
    setup: setup::Attempts,
    failures: failures::Failures,
    crawls: crawls::Crawls,
    stalls: stalls::Stalls,
    refusals: refusals::Refusals,
    leaks: leaks::Leaks,
    rails: rails::Rails,
    accounting: accounting::Audit,
}

impl Findings {
    /// Takes in `frame`, which has turned `previous` into `world`.
    pub fn step(&mut self, engine: Engine, previous: &World, world: &World, frame: &Frame) {
        // A keyframe repeats what has not changed, and does not say what has gone.
        let difference = frame.key.then(|| world.frame_since(previous));
        let changed = difference.as_ref().unwrap_or(frame);
        self.peers.step(previous, changed);
        let (events, is_last, peers, book) = (&frame.events[..], frame.last, &self.peers, &mut self.book);
        let scene = &Scene { engine, previous, world, changed, events, is_last, peers };
        // Causes come before their symptoms, which look in the book for them.
        self.ports.step(scene, book);
        self.setup.step(scene, book);
        self.failures.step(scene, book);
        self.crawls.step(scene, book);
        self.stalls.step(scene, book, &self.crawls);
        self.refusals.step(scene, book);
        self.leaks.step(scene, book);
        self.rails.step(scene, book);
        visibility::step(scene, book);
        self.accounting.step(scene, book);
        changed.forgotten.iter().for_each(|id| book.forget(*id));
    }

    /// The gravest first, and among equals the earliest.
    pub fn list(&self) -> Vec<Finding> {
        self.book.list()
    }
}
