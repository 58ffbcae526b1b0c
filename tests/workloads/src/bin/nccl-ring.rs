//! One rank of a ring on NCCL's own InfiniBand transport, driven as NCCL's proxy thread would drive it.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use clap::Parser;
use rdmatrace_workloads::nccl::{Address, Channel, Pending, Transport};

/// The messages that go each way in a step.
const WIDTH: usize = 4;

/// In each step, receives four messages from the rank before and sends four to the next, and checks their
/// contents. Prints `rank R pid P nccl V`, then `ready` once connected, then `rank R sent M messages, B bytes`.
///
/// NCCL's own variables apply. On the stand-in card, the ranks must share a fabric.
#[derive(Parser)]
struct Arguments {
    /// The path of libnccl.so.2
    #[arg(long)]
    library: PathBuf,
    /// A new folder, the same for every rank, through which they find each other
    #[arg(long)]
    meet: PathBuf,
    #[arg(long)]
    rank: usize,
    #[arg(long)]
    world_size: NonZeroUsize,
    #[arg(long, default_value_t = 100)]
    steps: usize,
    /// The length of a message
    #[arg(long, default_value = "16384")]
    bytes: NonZeroUsize,
    /// Sleep this long before each step
    #[arg(long, default_value_t = 0)]
    compute_us: u64,
    /// Never join this step, counted from 0, but print `stopped` and sleep for ever
    #[arg(long, value_name = "STEP")]
    stop_at: Option<usize>,
    /// Once ready, post nothing until FILE exists
    #[arg(long, value_name = "FILE")]
    wait_before_traffic: Option<PathBuf>,
    /// Once done, destroy nothing until FILE exists
    #[arg(long, value_name = "FILE")]
    wait_before_teardown: Option<PathBuf>,
}

/// One direction of one step.
#[derive(Default)]
struct Flow {
    posted: usize,
    pending: VecDeque<Pending>,
}

impl Flow {
    /// Posts one request and polls the oldest, as far as it can. Whether all are done.
    fn advance(&mut self, channel: &mut Channel) -> bool {
        if self.posted < WIDTH
            && let Some(request) = channel.try_post(self.posted)
        {
            self.pending.push_back(request);
            self.posted += 1;
        }
        if let Some(unfinished) = self.pending.pop_front().and_then(|oldest| channel.test(oldest)) {
            self.pending.push_front(unfinished);
        }
        self.posted == WIDTH && self.pending.is_empty()
    }
}

fn wait_for(file: impl AsRef<Path>) {
    while !file.as_ref().exists() {
        thread::sleep(Duration::from_millis(5));
    }
}

/// Leaves our address for the rank before, and gives that of the next.
fn swap_addresses(meet: &Path, rank: usize, next: usize, ours: &Address) -> Address {
    let [draft, published, theirs] =
        [format!("{rank}.draft"), rank.to_string(), next.to_string()].map(|name| meet.join(name));
    fs::create_dir_all(meet)
        .and_then(|()| fs::write(&draft, ours))
        .and_then(|()| fs::rename(&draft, published))
        .expect("the meeting folder is writable");
    wait_for(&theirs);
    fs::read(theirs).expect("the next rank's file is readable").try_into().expect("it holds an address")
}

/// The byte that fills a message. It is never zero, as fresh memory is.
fn filling(rank: usize, step: usize, slot: usize) -> u8 {
    ((rank * 37 + step * WIDTH + slot) % 255 + 1) as u8
}

fn main() {
    let arguments = Arguments::parse();
    let Arguments { rank, steps, ref meet, .. } = arguments;
    let (ranks, bytes) = (arguments.world_size.get(), arguments.bytes.get());
    assert!(rank < ranks, "the rank must be less than the world size");
    let (previous, next) = ((rank + ranks - 1) % ranks, (rank + 1) % ranks);

    let transport = Transport::load(&arguments.library);
    println!("rank {rank} pid {} nccl {}", std::process::id(), transport.version);
    let (listener, address) = transport.listen();
    let mut address = swap_addresses(meet, rank, next, &address);
    let (mut sender, mut receiver) = (None, None);
    while sender.is_none() || receiver.is_none() {
        sender = sender.or_else(|| transport.try_connect(&mut address));
        receiver = receiver.or_else(|| transport.try_accept(&listener));
        thread::yield_now();
    }
    transport.close_listener(listener);
    let [mut sender, mut receiver] =
        [sender, receiver].map(|end| transport.channel(end.expect("it is connected"), WIDTH, bytes));
    println!("ready");
    arguments.wait_before_traffic.iter().for_each(wait_for);

    for step in 0..steps {
        thread::sleep(Duration::from_micros(arguments.compute_us));
        if arguments.stop_at == Some(step) {
            println!("stopped");
            loop {
                thread::park();
            }
        }
        (0..WIDTH).for_each(|slot| sender.slot(slot).fill(filling(rank, step, slot)));
        let (mut receives, mut sends) = (Flow::default(), Flow::default());
        while !(receives.advance(&mut receiver) & sends.advance(&mut sender)) {
            thread::yield_now();
        }
        for slot in 0..WIDTH {
            let is_intact = *receiver.slot(slot) == vec![filling(previous, step, slot); bytes];
            assert!(is_intact, "message {slot} of step {step} is not what rank {previous} sent");
        }
    }
    println!("rank {rank} sent {} messages, {} bytes", steps * WIDTH, steps * WIDTH * bytes);

    // A neighbour may still be waiting for an acknowledgement from our QPs.
    let done = |rank: usize| meet.join(format!("{rank}.done"));
    fs::write(done(rank), "").expect("the meeting folder is writable");
    [previous, next].map(done).iter().chain(&arguments.wait_before_teardown).for_each(wait_for);
    sender.close();
    receiver.close();
}
