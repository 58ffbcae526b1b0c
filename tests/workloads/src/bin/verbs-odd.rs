//! Unusual surroundings for a few ordinary requests.

use std::{io, ptr};

use clap::Parser;
use rdmatrace_workloads::{Api, Device, Op, Qp, QpShape, wait_for_go};

const SHAPE: QpShape = QpShape { depth: 4, sges: 1, inline_bytes: 0 };
const PAGE_BYTES: usize = 4096;

/// Sets up and prints `ready`. After a line, or the end, of standard input it posts. A write has 64 bytes.
#[derive(Parser)]
enum Case {
    /// 100 writes on the first of the named devices, 200 on the second, and so on. Then it prints `done`, and
    /// waits for another line
    Devices { names: Vec<String> },
    /// 100 writes, in a heap with thousands of damaged copies of the QP, its CQ and its context
    Decoys { seed: u64 },
    /// 100 writes through each API from a page that was never touched. It fails if that page has been read
    Untouched,
    /// No request, but CQs that are made and destroyed as fast as can be
    Flood { cqs: u32 },
    /// One list of receives of 1 byte
    List { length: u32 },
}

fn new_qp(device: Device, api: Api, shape: QpShape) -> Qp {
    let cq = device.create_cq(api, SHAPE.depth);
    device.create_qp(shape, cq, cq)
}

fn write(qp: &Qp, times: usize) {
    for _ in 0..times {
        qp.post(&[qp.request(Op::Write, &[64]).signaled(true)]).expect("there is room");
        while qp.send_cq.poll::<1>() == 0 {
            std::thread::yield_now();
        }
    }
}

fn decoys(qp: &Qp, seed: u64) -> Vec<Vec<u64>> {
    let (mut random, originals) = (fastrand::Rng::with_seed(seed), qp.images());
    let damaged = |original: &Vec<u64>| {
        let mut copy = original.clone();
        for _ in 0..random.usize(1..8) {
            let (place, other) = (random.usize(..copy.len()), original[random.usize(..copy.len())]);
            let choices = [0, u64::MAX, random.u64(..), other, copy[place] ^ 1 << random.u32(..48)];
            copy[place] = choices[random.usize(..choices.len())];
        }
        copy
    };
    originals.iter().cycle().take(3000).map(damaged).collect()
}

fn untouched() {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: it is a new mapping. Without huge pages, no neighbour can bring it in.
    let page = unsafe {
        let page = libc::mmap(ptr::null_mut(), PAGE_BYTES, access, kind, -1, 0);
        libc::madvise(page, PAGE_BYTES, libc::MADV_NOHUGEPAGE);
        page
    };
    let is_present = || {
        let mut state = 0;
        // SAFETY: there is a byte for the one page.
        assert_eq!(unsafe { libc::mincore(page, PAGE_BYTES, &mut state) }, 0);
        state & 1 == 1
    };
    let device = Device::open().with_payload_at(page as u64);
    let qps = [Api::Classic, Api::Wr].map(|api| new_qp(device, api, SHAPE));
    wait_for_go();
    qps.iter().for_each(|qp| write(qp, 100));
    assert!(!is_present(), "the payload was read");
    // SAFETY: the page is readable.
    unsafe { page.cast::<u8>().read_volatile() };
    assert!(is_present(), "a read would not have shown");
}

fn main() {
    match Case::parse() {
        Case::Devices { names } => {
            let qps: Vec<Qp> =
                names.iter().map(|name| new_qp(Device::open_named(name), Api::Classic, SHAPE)).collect();
            wait_for_go();
            qps.iter().zip(1..).for_each(|(qp, nth)| write(qp, 100 * nth));
            println!("done");
            io::stdin().lines().next();
        }
        Case::Decoys { seed } => {
            let qp = new_qp(Device::open(), Api::Wr, SHAPE);
            let decoys = decoys(&qp, seed);
            wait_for_go();
            write(&qp, 100);
            std::hint::black_box(decoys);
        }
        Case::Untouched => untouched(),
        Case::Flood { cqs } => {
            let device = Device::open();
            wait_for_go();
            (0..cqs).for_each(|_| device.create_cq(Api::Classic, 1).destroy());
        }
        Case::List { length } => {
            let qp = new_qp(Device::open(), Api::Classic, QpShape { depth: length, ..SHAPE });
            wait_for_go();
            qp.post_receives(&vec![vec![1]; length as usize]).expect("the receives are accepted");
        }
    }
}
