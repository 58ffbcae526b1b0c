//! This process's card, and what drives it: a thread, or the program itself.

use std::cell::UnsafeCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::card::Card;

/// The card, beside its lock and not inside it, so that a single-threaded benchmark can do without.
struct Shared {
    lock: Mutex<()>,
    card: UnsafeCell<Option<Card>>,
}

// SAFETY: the card is reached under the lock, or by a program that has promised to have one thread.
unsafe impl Sync for Shared {}

static SHARED: Shared = Shared { lock: Mutex::new(()), card: UnsafeCell::new(None) };
static DRIVEN_BY_HAND: AtomicBool = AtomicBool::new(false);

const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Runs `action` while no other thread uses the card. The first call makes the card.
pub fn with_card<T>(action: impl FnOnce(&mut Card) -> T) -> T {
    let _held = SHARED.lock.lock().expect("the card has not panicked");
    // SAFETY: the lock is held.
    action(unsafe { &mut *SHARED.card.get() }.get_or_insert_with(|| {
        let card = Card::new();
        if !DRIVEN_BY_HAND.load(Ordering::Relaxed) {
            thread::spawn(if card.fabric.is_some() { run_on_fabric } else { run_alone });
        }
        card
    }))
}

/// No doorbell wakes this thread, so it spins while there is traffic and naps when there is none.
fn run_alone() {
    const SPIN: Duration = Duration::from_micros(200);
    let mut last_work = Instant::now();
    loop {
        let idle = last_work.elapsed();
        if with_card(Card::drain_all) {
            last_work = Instant::now();
        } else if idle > SPIN {
            let sweep = last_work.elapsed() - idle;
            // Sweeping thousands of idle QPs must not take more than a twentieth of a core.
            thread::sleep(idle.min(LONGEST_NAP.max(sweep * 20)));
            continue;
        }
        thread::yield_now();
    }
}

/// A job may have more polling ranks than there are cores. A thread that naps wakes ahead of them, where
/// one that yields would wait for their whole turn. The nap also leaves the locks to others.
fn run_on_fabric() {
    const SHORTEST_NAP: Duration = Duration::from_micros(20);
    let mut last_work = Instant::now();
    loop {
        if with_card(Card::drain_all) {
            last_work = Instant::now();
        }
        thread::sleep((last_work.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP));
    }
}

/// Keeps the card's thread from starting, and gives the function that drains one QP, by number, in its
/// place. That keeps a benchmark on one core. Call it before the device is opened.
#[unsafe(no_mangle)]
pub extern "C" fn standin_card_by_hand() -> unsafe extern "C" fn(u32) {
    /// # Safety
    /// No other thread may be in a verbs call.
    unsafe extern "C" fn drain(qp_num: u32) {
        // SAFETY: the card has no thread, and the caller has no other that uses it.
        if let Some(card) = unsafe { &mut *SHARED.card.get() } {
            card.drain_numbered(qp_num);
        }
    }
    DRIVEN_BY_HAND.store(true, Ordering::Relaxed);
    drain
}
