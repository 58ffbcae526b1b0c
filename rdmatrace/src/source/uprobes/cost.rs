//! Estimates the time that the probes add to the targets: their traps, times what one costs on this host.

use std::arch::naked_asm;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use rdmatrace_common::calls::{Target, Thread};
use rdmatrace_common::functions::Role;

use super::Linker;
use super::hooks::Hooks;
use super::programs::Programs;
use crate::source::process::image::Images;
use crate::source::process::memory::Memory;
use crate::source::process::text::ProcessText;

/// Below this many traps the cost is too small to be worth the probes that measure it.
const WORTH_MEASURING: u64 = 2000;
/// What an emulated and a stepped trap are taken to cost until they are measured.
const TYPICAL_TRAP_NS: [u64; 2] = [700, 5000];
const TRIALS: usize = 10;
const CALLS_PER_TRIAL: u32 = 20;

/// Declares a function that does nothing, with the unwind information that a probe's place is checked against.
macro_rules! specimen {
    ($name:ident, $($instruction:literal),*) => {
        // SAFETY: it keeps to the C calling convention.
        #[unsafe(naked)]
        extern "C" fn $name(_: &[u64; 32]) {
            naked_asm!(".cfi_startproc", $($instruction,)* "ret", ".cfi_endproc")
        }
    };
}

specimen!(emulated, "nop", "xor eax, eax");
specimen!(stepped, "xor eax, eax");

/// The traps so far, emulated and stepped.
#[derive(Default)]
pub struct Cost {
    /// Of the threads that have exited.
    past_traps: [u64; 2],
    /// What one of each kind costs; the outer none until it was tried.
    trap_ns: Option<Option<[u64; 2]>>,
}

fn add(sum: &mut [u64; 2], thread: &Thread) {
    sum.iter_mut().zip([thread.emulated_traps, thread.stepped_traps]).for_each(|(sum, traps)| *sum += traps);
}

impl Cost {
    /// Frees the state of the thread `key`, and keeps its traps.
    pub fn retire(&mut self, programs: &Programs, key: u64) {
        programs.threads.get(key).iter().for_each(|thread| add(&mut self.past_traps, thread));
        programs.threads.remove(key);
    }

    fn of_traps(&self, traps: [u64; 2]) -> Duration {
        let trap_ns = self.trap_ns.flatten().unwrap_or(TYPICAL_TRAP_NS);
        Duration::from_nanos(trap_ns.into_iter().zip(traps).map(|(ns, traps)| ns * traps).sum())
    }

    /// About the most that the entry and the exit of one control call take.
    pub fn of_control_call(&self) -> Duration {
        self.of_traps([0, 2])
    }

    /// Gives `take` the pid and the id of each thread, with the time that its traps have taken.
    pub fn for_each_thread(&self, programs: &Programs, mut take: impl FnMut(u32, u32, Duration)) {
        programs.threads.retain(|key, thread| {
            take(
                (key >> 32) as u32,
                *key as u32,
                self.of_traps([thread.emulated_traps, thread.stepped_traps]),
            );
            true
        });
    }

    /// The time added so far, if that is known. It also frees the state of threads that have exited.
    pub fn total_ns(&mut self, programs: &Programs, linker: &mut Linker, images: &Images) -> Option<u64> {
        let mut traps = self.past_traps;
        programs.threads.retain(|key, thread| {
            let (pid, tid) = ((key >> 32) as u32, *key as u32);
            let is_alive = std::fs::exists(format!("/proc/{pid}/task/{tid}")).unwrap_or(true);
            if pid != std::process::id() {
                add(&mut traps, thread);
                (!is_alive).then(|| add(&mut self.past_traps, thread));
            }
            is_alive
        });
        if self.trap_ns.is_none() && traps.iter().sum::<u64>() >= WORTH_MEASURING {
            self.trap_ns = Some(
                measure(programs, linker, images)
                    .inspect_err(|error| log::debug!("cannot time a probe: {error:#}"))
                    .ok(),
            );
        }
        Some(self.trap_ns??.into_iter().zip(traps).map(|(ns, traps)| ns * traps).sum())
    }
}

/// Times the real programs on functions of our own.
fn measure(programs: &Programs, linker: &mut Linker, images: &Images) -> Result<[u64; 2]> {
    let specimens = [emulated as extern "C" fn(&_), stepped];
    let (mut memory, mut hooks) = (Memory::open(std::process::id())?, Hooks::default());
    memory.refresh()?;
    programs.targets.insert(memory.pid, Target::default(), true)?;
    let text = ProcessText { memory: &memory, images };
    for function in specimens {
        hooks.want_pointer(text, function as usize as u64, Role::Arm.with(0))?;
    }
    hooks.commit(programs, linker, text, false)?;
    let trap_ns = specimens.map(|function| {
        let trial = |_| {
            let began = Instant::now();
            (0..CALLS_PER_TRIAL).for_each(|_| black_box(function)(&[0; 32]));
            began.elapsed() / CALLS_PER_TRIAL
        };
        (0..TRIALS).map(trial).min().unwrap_or_default().as_nanos() as u64
    });
    linker.close(hooks.links);
    Ok(trap_ns)
}
