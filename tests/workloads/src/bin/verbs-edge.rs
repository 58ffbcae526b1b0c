//! The uses of verbs that a tracer is likeliest to miscount.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use clap::{Parser, Subcommand};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use rdmatrace_workloads::{Api, Cq, Device, Op, Qp, QpShape, Request, wait_for_go};

const SHAPE: QpShape = QpShape { depth: 1024, sges: 16, inline_bytes: 128 };
const RECEIVE_BYTES: u32 = 4096;

/// Makes one QP and prints `ready`. After a line, or the end, of standard input it runs the case, and
/// prints as JSON that QP's number and how often it polled, which depends on timing.
#[derive(Parser)]
struct Arguments {
    api: Api,
    #[command(subcommand)]
    case: Case,
}

/// A receive holds 4096 bytes, and a request is signaled, unless the case says otherwise.
#[derive(Subcommand)]
enum Case {
    /// 1 send of 100 bytes, 2 with immediate data of 200, 3 writes of 300, 4 with immediate data of 400,
    /// 5 reads of 500, 6 compare-and-swaps and 7 fetch-and-adds
    Opcodes,
    /// Lists of receives and of sends, whose nth has n bytes. Only a list's last send is signaled
    Lists { lists: u32, length: u32 },
    /// A receive and a send with each number of SGEs from 0 to 16. The nth SGE has 8 + n * STEP bytes
    Sges { step: u32 },
    /// Inline writes: one piece of 60 bytes, and then pieces of 10, 20 and 30
    Inline { times: u32 },
    /// Writes of 64 bytes, posted one by one, of which only every EVERYth is signaled
    Unsignaled { writes: u32, every: u32 },
    /// A list of 10-byte writes and one of receives, each with too many SGEs in the request after the first
    /// GOOD; then one write of 1 byte. ibv_wr_* discards all the writes of such a list
    Refused { length: usize, good: usize },
    /// Batches of three 10-byte writes that are aborted, each followed by one write of 1 byte
    Abort { times: u32 },
    /// Sends of 8 bytes, only the last signaled, whose receives are all returned by one poll
    BigPoll { sends: u32 },
    /// Polls and arms a CQ that stays empty
    Empty { polls: u32, arms: u32 },
    /// Two threads on two cores, which each post BURSTS times 16 single writes, the last one signaled. One
    /// thread's have 1 byte, the other's 2
    Threads { bursts: u32 },
    /// Further QPs, one after another. The nth makes one write of n bytes, and is destroyed
    ShortLived { qps: u32 },
    /// Writes of 1 byte, with a poll only when the full send queue refuses one, and at the end
    Backpressure { writes: u32 },
    /// Writes of 1 byte until a second line of input, and then 100 more. Prints `busy` after the first
    Steady,
}

static POLLS: AtomicUsize = AtomicUsize::new(0);
static EMPTY_POLLS: AtomicUsize = AtomicUsize::new(0);

fn poll<const MOST: usize>(cq: Cq) -> usize {
    let found = cq.poll::<MOST>();
    POLLS.fetch_add(1, Ordering::Relaxed);
    EMPTY_POLLS.fetch_add(usize::from(found == 0), Ordering::Relaxed);
    found
}

fn collect(cq: Cq, completions: u32) {
    for _ in 0..completions {
        while poll::<1>(cq) == 0 {
            thread::yield_now();
        }
    }
}

/// Posts `requests` as one list, with the last signaled, and waits for that.
fn transfer(qp: &Qp, mut requests: Vec<Request>) {
    let last = requests.pop().map(|request| request.signaled(true));
    requests.extend(last);
    qp.post(&requests).expect("the requests are accepted");
    collect(qp.send_cq, 1);
}

fn post_receives(qp: &Qp, count: u32) {
    qp.post_receives(&vec![vec![RECEIVE_BYTES]; count as usize]).expect("the receives are accepted");
}

/// One write, signaled by `transfer`.
fn write(qp: &Qp, lengths: &[u32]) {
    transfer(qp, vec![qp.request(Op::Write, lengths)]);
}

fn opcodes(qp: &Qp) {
    let arrivals = 1 + 2 + 4;
    post_receives(qp, arrivals);
    let ops = [Op::Send, Op::SendImm, Op::Write, Op::WriteImm, Op::Read, Op::CmpSwap, Op::FetchAdd];
    for (times, op) in (1..).zip(ops) {
        let bytes = if matches!(op, Op::CmpSwap | Op::FetchAdd) { 8 } else { 100 * times };
        (0..times).for_each(|_| transfer(qp, vec![qp.request(op, &[bytes])]));
    }
    collect(qp.recv_cq, arrivals);
}

/// A list of receives, then a list of sends that fill them exactly.
fn exchange(qp: &Qp, messages: &[Vec<u32>]) {
    qp.post_receives(messages).expect("the receives are accepted");
    transfer(qp, messages.iter().map(|lengths| qp.request(Op::Send, lengths)).collect());
    collect(qp.recv_cq, messages.len() as u32);
}

fn refused(qp: &Qp, api: Api, length: usize, good: usize) {
    let with_one_bad = |bytes: u32| {
        let mut list = vec![vec![bytes]; length];
        list[good] = vec![bytes; 100];
        list
    };
    let writes: Vec<Request> =
        with_one_bad(10).iter().map(|lengths| qp.request(Op::Write, lengths)).collect();
    assert_eq!(qp.post(&writes), Err(if api == Api::Classic { good } else { 0 }));
    assert_eq!(qp.post_receives(&with_one_bad(RECEIVE_BYTES)), Err(good));
    write(qp, &[1]);
}

fn threads(qp: &Qp, bursts: u32) {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).expect("a thread may read its own affinity");
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    thread::scope(|scope| {
        for bytes in [1, 2] {
            let mut core = CpuSet::new();
            core.set(cores.next().expect("this case needs two cores")).expect("the core exists");
            scope.spawn(move || {
                sched_setaffinity(this_thread, &core).expect("the core is allowed");
                for _ in 0..bursts {
                    (1..16).for_each(|_| qp.post(&[qp.request(Op::Write, &[bytes])]).expect("there is room"));
                    write(qp, &[bytes]);
                }
            });
        }
    });
}

fn backpressure(qp: &Qp, writes: u32) {
    let mut polled = 0;
    for _ in 0..writes {
        while qp.post(&[qp.request(Op::Write, &[1]).signaled(true)]).is_err() {
            polled += poll::<16>(qp.send_cq) as u32;
        }
    }
    collect(qp.send_cq, writes - polled);
}

fn steady(qp: &Qp) {
    let order_to_stop = thread::spawn(|| io::stdin().lines().next());
    write(qp, &[1]);
    println!("busy");
    while !order_to_stop.is_finished() {
        write(qp, &[1]);
    }
    (0..100).for_each(|_| write(qp, &[1]));
}

fn main() {
    let Arguments { api, case } = Arguments::parse();
    let device = Device::open();
    let qp = &device.create_qp(SHAPE, device.create_cq(api, SHAPE.depth), device.create_cq(api, SHAPE.depth));
    wait_for_go();
    match case {
        Case::Opcodes => opcodes(qp),
        Case::Lists { lists, length } => {
            (0..lists).for_each(|_| exchange(qp, &(1..=length).map(|bytes| vec![bytes]).collect::<Vec<_>>()));
        }
        Case::Sges { step } => {
            (0..=SHAPE.sges).for_each(|sges| exchange(qp, &[(1..=sges).map(|nth| 8 + nth * step).collect()]));
        }
        Case::Inline { times } => {
            for lengths in (0..times).flat_map(|_| [&[60][..], &[10, 20, 30]]) {
                transfer(qp, vec![qp.request(Op::Write, lengths).inline()]);
            }
        }
        Case::Unsignaled { writes, every } => {
            for is_signaled in (1..=writes).map(|nth| nth % every == 0) {
                qp.post(&[qp.request(Op::Write, &[64]).signaled(is_signaled)]).expect("there is room");
                collect(qp.send_cq, is_signaled.into());
            }
        }
        Case::Refused { length, good } => refused(qp, api, length, good),
        Case::Abort { times } => {
            for _ in 0..times {
                qp.abort(&vec![qp.request(Op::Write, &[10]).signaled(true); 3]);
                write(qp, &[1]);
            }
        }
        Case::BigPoll { sends } => {
            post_receives(qp, sends);
            transfer(qp, vec![qp.request(Op::Send, &[8]); sends as usize]);
            assert_eq!(poll::<{ SHAPE.depth as usize }>(qp.recv_cq), sends as usize);
        }
        Case::Empty { polls, arms } => {
            (0..polls).for_each(|_| assert_eq!(poll::<16>(qp.send_cq), 0));
            (0..arms).for_each(|_| qp.send_cq.arm());
        }
        Case::Threads { bursts } => threads(qp, bursts),
        Case::Backpressure { writes } => backpressure(qp, writes),
        Case::Steady => steady(qp),
        Case::ShortLived { qps } => {
            for bytes in 1..=qps {
                let brief = device.create_qp(QpShape { depth: 4, ..SHAPE }, qp.send_cq, qp.recv_cq);
                write(&brief, &[bytes]);
                brief.destroy();
            }
        }
    }
    let (polls, empty) = (POLLS.load(Ordering::Relaxed), EMPTY_POLLS.load(Ordering::Relaxed));
    println!("{}", serde_json::json!({ "qp_num": qp.number(), "polls": polls, "polls_empty": empty }));
}
