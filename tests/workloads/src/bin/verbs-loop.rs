//! Times a tight verbs loop, so that a tracer's cost is the traced time less the plain time.

use std::time::Instant;

use clap::{Parser, ValueEnum};
use rdmatrace_workloads::{Api, Device, Op, Qp, QpShape, Request, wait_for_go};

const BYTES: u32 = 64;
const BATCH: u32 = 16;
/// Too small for a tracer to take a block of the heap for a buffer, and skip it.
const BLOCK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Round {
    /// ibv_poll_cq on an empty CQ
    Empty,
    /// ibv_post_send of one signaled 64-byte write, then ibv_poll_cq until it completes
    Post,
    /// The same with a list of 16 writes, the last one signaled
    Batch,
    /// As post, through ibv_wr_* and ibv_start_poll
    Wr,
}

/// Prints `ready`. After a line, or the end, of standard input it runs the rounds, and prints the time
/// that one took.
#[derive(Parser)]
struct Arguments {
    round: Round,
    rounds: usize,
    /// The rounds go to this many QPs in turn, all on one CQ
    #[arg(default_value_t = 1)]
    qps: usize,
    /// Time the rounds in this many equal slices, and report the fastest
    #[arg(long, default_value_t = 1)]
    slices: usize,
    /// Fill this much other memory first
    #[arg(long, default_value_t = 0)]
    heap_gib: usize,
    /// First print where the provider's functions are: name, file and offset
    #[arg(long)]
    locate: bool,
}

fn main() {
    let Arguments { round, rounds, qps, slices, heap_gib, locate } = Arguments::parse();
    let _heap = std::hint::black_box(vec![vec![1_u8; BLOCK_BYTES]; (heap_gib << 30) / BLOCK_BYTES]);
    let device = Device::open_for_one_thread();
    let cq = device.create_cq(if round == Round::Wr { Api::Wr } else { Api::Classic }, 256);
    let shape = QpShape { depth: 2 * BATCH, sges: 1, inline_bytes: 0 };
    let qps: Vec<Qp> = (0..qps).map(|_| device.create_qp(shape, cq, cq)).collect();
    let length = if round == Round::Batch { BATCH } else { 1 };
    let write = |number| qps[0].request(Op::Write, &[BYTES]).signaled(number == length);
    let writes: Vec<Request> = (1..=length).map(write).collect();
    let mut post = qps[0].poster(&writes);
    if locate {
        for (name, file, offset) in qps[0].provider_functions() {
            println!("{name}\t{file}\t{offset:#x}");
        }
    }

    wait_for_go();
    let mut turns = qps.iter().cycle();
    let time_slice = |_| {
        let start = Instant::now();
        for qp in turns.by_ref().take(rounds / slices) {
            if round == Round::Empty {
                assert_eq!(cq.poll::<1>(), 0);
            } else {
                post(qp).expect("the send queue has room");
                while cq.poll::<1>() == 0 {}
            }
        }
        start.elapsed()
    };
    let fastest = (0..slices).map(time_slice).min().expect("there is a slice");
    println!("{:.1} ns a round", fastest.as_nanos() as f64 / (rounds / slices) as f64);
}
