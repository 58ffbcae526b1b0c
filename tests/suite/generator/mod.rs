//! The traffic generator, alone and as the tracer's witness.

mod alone;
mod faults;
mod named;
mod peers;
mod witness;

use std::fs;

use rdmatrace_tests::{Cmd, Ended, Process, Suite, Test, cmd, counter};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    alone::register(suite);
    peers::register(suite);
    faults::register(suite);
    named::register(suite);
    witness::register(suite);
}

/// A command line of the generator's, and the ledger that it will write.
struct Generator {
    command: Cmd,
    ledger_path: String,
}

impl Generator {
    fn new(t: &Test, options: &str) -> Self {
        let ledger_path = t.fresh_path("ledger.json");
        Self { command: cmd!("rdmatrace-gen {options} --ledger {ledger_path}"), ledger_path }
    }

    /// Starts a listener on a free port, and returns it with its address.
    fn listening<'t>(t: &'t Test, ip: &str, options: &str) -> (Self, Process<'t>, String) {
        let ready = t.fresh_path("listening");
        let listener = Self::new(t, &format!("--listen {ip}:0 --ready-file {ready} {options}"));
        let mut process = t.spawn(&listener.command);
        let address = || fs::read_to_string(&ready).ok().filter(|text| text.ends_with('\n'));
        process.wait_until("the ready file", |_| address().is_some());
        (listener, process, address().unwrap().trim().to_owned())
    }

    /// Runs it to a good end, and returns its device's part of the ledger.
    fn run(&self, t: &Test) -> Value {
        t.run(&self.command).success();
        self.ia()
    }

    fn ledger(&self) -> Value {
        serde_json::from_str(&fs::read_to_string(&self.ledger_path).unwrap()).expect("the ledger is JSON")
    }

    fn ia(&self) -> Value {
        self.ledger()["ias"][0].clone()
    }
}

/// Two more Soft-RoCE devices, at the ends of a cable. They go when this is dropped.
struct Cable<'t>(&'t Test);

impl<'t> Cable<'t> {
    const DEVICES: [&'static str; 2] = ["rxe_near", "rxe_far"];
    const FAR_IP: &'static str = "198.51.100.2";

    /// Soft-RoCE works only in the first network namespace, so both ends are there, and must take local senders.
    fn lay(t: &'t Test) -> Self {
        let script = "set -e; ip link add near type veth peer name far; host=1
            for end in near far; do
                echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
                ip address add 198.51.100.$((host++))/24 dev $end; ip link set $end up
            done
            for end in near far; do
                rdma link add rxe_$end type rxe netdev $end
                until grep -q ACTIVE /sys/class/infiniband/rxe_$end/ports/1/state; do sleep 0.05; done
            done";
        let cable = Self(t);
        t.run(&Cmd::shell(script)).success();
        cable
    }
}

impl Drop for Cable<'_> {
    fn drop(&mut self) {
        self.0.run(&Cmd::shell("rdma link delete rxe_near; rdma link delete rxe_far; ip link delete near"));
    }
}

/// The sum of the counters with these names.
fn sum(counters: &Value, names: &str) -> u64 {
    names.split(' ').map(|name| counter(counters, name).expect("a ledger has no unknowns")).sum()
}

const POSTS: &str = "post_send post_send_ud post_write post_write_imm post_read post_cmp_swap post_fetch_add";

#[track_caller]
fn assert_fails(ended: &Ended, status: i32, expected: &str) {
    assert!(ended.stderr.contains(expected), "no {expected:?} in {:?}", ended.stderr);
    assert_eq!(ended.status, status, "{}", ended.stderr);
}

/// Everything that `requester` sent reached `responder`, to the byte. Each is an IA of a ledger.
#[track_caller]
fn assert_all_arrived(requester: &Value, responder: &Value) {
    let pairs = [
        ("post_send", "recv recv_imm"),
        ("post_send_bytes", "recv_bytes recv_imm_bytes"),
        ("post_send_ud", "recv_ud"),
        ("post_send_ud_bytes", "recv_ud_bytes"),
        ("post_write_imm", "recv_rdma_imm"),
        ("post_write_imm_bytes", "recv_rdma_imm_bytes"),
    ];
    for (sent, received) in pairs {
        assert_eq!(sum(&requester["totals"], sent), sum(&responder["totals"], received), "{sent}");
    }
}

/// Whatever was made was destroyed.
#[track_caller]
fn assert_torn_down(ia: &Value) {
    let pairs = [
        "pd_alloc pd_free",
        "mr_reg mr_dereg",
        "cq_create cq_destroy",
        "qp_create qp_destroy",
        "srq_create srq_destroy",
    ];
    for (made, destroyed) in pairs.map(|pair| pair.split_once(' ').unwrap()) {
        assert_eq!(ia["counters"][made], ia["counters"][destroyed], "{made}");
    }
}
