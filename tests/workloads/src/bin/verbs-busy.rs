//! A threaded program that notices whatever a tracer might do to it.

use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use std::{env, io, panic, thread};

use clap::{Parser, ValueEnum};
use nix::sys::signal::SigSet;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rdmatrace_workloads::{Api, Device, Filter, Op, Qp, QpShape, Sleep, wait_for_go};

const SHAPE: QpShape = QpShape { depth: 4, sges: 1, inline_bytes: 0 };

/// What a further thread does again and again.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Habit {
    /// Makes a CQ and a QP, writes once, and destroys them
    Churn,
    /// The same on a device that it opens and closes
    Reopen,
    /// Forks a child, which polls a CQ that it inherited
    Fork,
    /// Starts a thread that ends at once
    Spawn,
    /// Executes this program anew, which then starts without waiting
    Exec,
}

/// Prints `ready`. After a line of standard input it prints `busy`, and a thread for each API writes 64 bytes at a
/// time while one sleeps in each way. At the next line, or the end, it prints as JSON how many writes it made.
#[derive(Parser)]
struct Arguments {
    habits: Vec<Habit>,
    /// Microseconds between two writes of a thread. A habit pauses ten times as long
    #[arg(long, default_value_t = 200)]
    pause: u64,
    /// How the main thread sleeps
    #[arg(long, default_value = "epoll")]
    sleep: Sleep,
    #[arg(long)]
    seccomp: Option<Filter>,
    #[arg(long)]
    block_signals: bool,
    /// Do not wait for the first line
    #[arg(long, overrides_with = "now")]
    now: bool,
}

static IS_OVER: AtomicBool = AtomicBool::new(false);
/// The kernel starts no thread during an exec, so the two take turns.
static TURN: Mutex<()> = Mutex::new(());
static WRITES: AtomicU64 = AtomicU64::new(0);
/// Those of them that were on a device that was just opened.
static FRESH_WRITES: AtomicU64 = AtomicU64::new(0);

fn is_over() -> bool {
    IS_OVER.load(Ordering::Relaxed)
}

fn new_qp(device: &Device, api: Api) -> Qp {
    let cq = device.create_cq(api, SHAPE.depth);
    device.create_qp(SHAPE, cq, cq)
}

fn write(qp: &Qp) {
    qp.post(&[qp.request(Op::Write, &[64]).signaled(true)]).expect("there is room");
    while qp.send_cq.poll::<1>() == 0 {
        thread::sleep(Duration::from_micros(50));
    }
    WRITES.fetch_add(1, Ordering::Relaxed);
}

fn write_on_brief_qp(device: &Device, api: Api) {
    let qp = new_qp(device, api);
    let cq = qp.send_cq;
    write(&qp);
    qp.destroy();
    cq.destroy();
}

fn poll_in_child(qp: &Qp) {
    // SAFETY: the child takes only the lock of a CQ that no other thread uses, and exits at once.
    match unsafe { fork() }.expect("there is room for a process") {
        // SAFETY: as above.
        ForkResult::Child => unsafe { libc::_exit(qp.send_cq.poll::<1>() as i32) },
        ForkResult::Parent { child } => assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0))),
    }
}

fn indulge(habit: Habit, own: &Qp, api: Api) {
    match habit {
        Habit::Churn => write_on_brief_qp(own.device(), api),
        Habit::Reopen => {
            let device = Device::open();
            write_on_brief_qp(&device, api);
            FRESH_WRITES.fetch_add(1, Ordering::Relaxed);
            device.close();
        }
        Habit::Fork => poll_in_child(own),
        Habit::Spawn => {
            let _turn = TURN.lock();
            thread::spawn(|| ()).join().expect("it does nothing");
        }
        Habit::Exec => {
            let _turn = TURN.lock();
            let words = env::args().skip(1).filter(|word| word != "--now");
            panic!("{}", Command::new("verbs-busy").args(words).arg("--now").exec())
        }
    }
}

fn main() {
    let Arguments { habits, pause, sleep, seccomp, block_signals, now } = Arguments::parse();
    panic::set_hook(Box::new(|failure| {
        eprintln!("{failure}");
        process::abort()
    }));
    seccomp.into_iter().for_each(Filter::install);
    if block_signals {
        SigSet::all().thread_block().expect("any thread may block signals");
    }
    let (device, apis, pause) = (Device::open(), [Api::Classic, Api::Wr], Duration::from_micros(pause));
    let writers = apis.map(|api| new_qp(&device, api));
    let habits: Vec<(Habit, Qp)> =
        habits.into_iter().map(|habit| (habit, new_qp(&device, Api::Wr))).collect();
    if !now {
        wait_for_go();
    }
    thread::scope(|scope| {
        let turn = TURN.lock();
        for qp in &writers {
            scope.spawn(move || {
                while !is_over() {
                    write(qp);
                    thread::sleep(pause);
                }
            });
        }
        for (habit, qp) in &habits {
            scope.spawn(move || {
                for api in apis.into_iter().cycle() {
                    thread::sleep(10 * pause);
                    if is_over() {
                        return;
                    }
                    indulge(*habit, qp, api);
                }
            });
        }
        for other in Sleep::value_variants().iter().filter(|other| **other != sleep) {
            scope.spawn(|| other.until(is_over));
        }
        scope.spawn(|| {
            println!("busy");
            io::stdin().read_line(&mut String::new()).expect("standard input is readable");
            IS_OVER.store(true, Ordering::Relaxed);
        });
        drop(turn);
        sleep.until(is_over);
    });
    println!("{} on fresh devices", FRESH_WRITES.load(Ordering::Relaxed));
    println!("{}", serde_json::json!({ "writes": WRITES.load(Ordering::Relaxed) }));
}
