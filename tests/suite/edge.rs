//! Exact counts of the uses of verbs that are easy to miscount. `verbs-edge --help` says what each case does.

use rdmatrace_tests::{
    Cmd, Counts, Crowd, Engine, Member, Place, Start, Suite, Test, assert_counters, assert_traffic, cmd,
    counter, ep, list, on,
};
use serde_json::Value;

/// Makes a case for a place and an API, if it has one there.
type Recipe = fn(Place, &str) -> Option<Case>;

const CASES: &[(&str, Recipe)] = &[
    ("bytes_come_from_the_request", opcodes),
    ("long_lists", long_lists),
    ("many_sges_and_none", sges),
    ("inline_data", inline_data),
    ("unsignaled_requests", unsignaled),
    ("a_list_refused_halfway", refused),
    ("wr_abort", abort),
    ("hundreds_of_completions_in_a_poll", big_poll),
    ("empty_polls", empty_polls),
    ("two_threads_on_one_qp", threads),
    ("short_lived_qps_made_after_the_attach", short_lived),
];

pub fn register(suite: &mut Suite) {
    for start in Start::BOTH {
        for (index, (name, _)) in CASES.iter().enumerate() {
            let case = &CASES[index..=index];
            suite.each_engine(&format!("{name}::{start}"), on::CARD, move |t, engine| {
                exact(t, engine, start, case)
            });
        }
        suite
            .each_engine(&format!("every_case::{start}"), on::BOTH_KERNELS, move |t, engine| {
                exact(t, engine, start, CASES);
            })
            .in_turns(start as usize);
    }
}

#[derive(Default)]
struct Case {
    arguments: String,
    /// The counters of posts, but for `post_signaled`.
    posted: Vec<(&'static str, u64)>,
    /// The counters of receive completions.
    received: Vec<(&'static str, u64)>,
    signaled: u64,
    receive_completions: u64,
    arms: u64,
    /// Whether the traffic is that of QPs that each live for one write, and not of the first QP.
    is_on_brief_qps: bool,
}

const RECEIVE_BYTES: u64 = 4096;

fn sum_up_to(n: u64) -> u64 {
    n * (n + 1) / 2
}

fn writes(arguments: String, count: u64, bytes: u64, signaled: u64) -> Case {
    Case {
        arguments,
        posted: vec![("post_write", count), ("post_write_bytes", bytes)],
        signaled,
        ..Case::default()
    }
}

fn sends(arguments: String, count: u64, bytes: u64, capacity: u64, signaled: u64) -> Case {
    Case {
        arguments,
        posted: vec![
            ("post_send", count),
            ("post_send_bytes", bytes),
            ("post_recv", count),
            ("post_recv_bytes", capacity),
        ],
        received: vec![("recv", count), ("recv_bytes", bytes)],
        signaled,
        receive_completions: count,
        ..Case::default()
    }
}

/// libmlx5 leaves the length in the completion of a send or a write unset.
fn opcodes(_: Place, _: &str) -> Option<Case> {
    Some(Case {
        arguments: "opcodes".into(),
        posted: vec![
            ("post_send", 1 + 2),
            ("post_send_bytes", 100 + 2 * 200),
            ("post_write", 3),
            ("post_write_bytes", 3 * 300),
            ("post_write_imm", 4),
            ("post_write_imm_bytes", 4 * 400),
            ("post_read", 5),
            ("post_read_bytes", 5 * 500),
            ("post_cmp_swap", 6),
            ("post_fetch_add", 7),
            ("post_recv", 1 + 2 + 4),
            ("post_recv_bytes", (1 + 2 + 4) * RECEIVE_BYTES),
        ],
        received: vec![
            ("recv", 1),
            ("recv_bytes", 100),
            ("recv_imm", 2),
            ("recv_imm_bytes", 2 * 200),
            ("recv_rdma_imm", 4),
            ("recv_rdma_imm_bytes", 4 * 400),
        ],
        signaled: sum_up_to(7),
        receive_completions: 1 + 2 + 4,
        ..Case::default()
    })
}

fn long_lists(_: Place, _: &str) -> Option<Case> {
    let (lists, length) = (2, 600);
    let bytes = lists * sum_up_to(length);
    Some(sends(format!("lists {lists} {length}"), lists * length, bytes, bytes, lists))
}

fn sges(place: Place, api: &str) -> Option<Case> {
    // Debian's librxe miscalculates the length of unequal SGEs in ibv_wr_set_sge_list.
    let step = u64::from(place == Place::Card || api == "classic");
    let bytes = (0..=16).map(|sges| 8 * sges + step * sum_up_to(sges)).sum();
    Some(sends(format!("sges {step}"), 17, bytes, bytes, 17))
}

fn inline_data(_: Place, _: &str) -> Option<Case> {
    let times = 5;
    let mut case = writes(format!("inline {times}"), 2 * times, times * (60 + 10 + 20 + 30), 2 * times);
    case.posted.push(("post_inline", 2 * times));
    Some(case)
}

fn unsignaled(_: Place, _: &str) -> Option<Case> {
    let (count, every) = (200, 25);
    Some(writes(format!("unsignaled {count} {every}"), count, count * 64, count / every))
}

fn refused(_: Place, api: &str) -> Option<Case> {
    let (length, good) = (20, 9);
    let accepted = if api == "classic" { good } else { 0 };
    let mut case = writes(format!("refused {length} {good}"), accepted + 1, accepted * 10 + 1, 1);
    case.posted.extend([("post_recv", good), ("post_recv_bytes", good * RECEIVE_BYTES), ("post_refused", 2)]);
    Some(case)
}

fn abort(_: Place, api: &str) -> Option<Case> {
    let times = 5;
    (api == "wr").then(|| writes(format!("abort {times}"), times, times, times))
}

fn big_poll(_: Place, _: &str) -> Option<Case> {
    let count = 700;
    Some(sends(format!("big-poll {count}"), count, count * 8, count * RECEIVE_BYTES, 1))
}

fn empty_polls(_: Place, _: &str) -> Option<Case> {
    let (polls, arms) = (300, 3);
    Some(Case { arguments: format!("empty {polls} {arms}"), arms, ..Case::default() })
}

fn threads(place: Place, _: &str) -> Option<Case> {
    let bursts = if place == Place::Card { 2000 } else { 20 };
    Some(writes(format!("threads {bursts}"), 2 * 16 * bursts, (1 + 2) * 16 * bursts, 2 * bursts))
}

fn short_lived(place: Place, _: &str) -> Option<Case> {
    let qps = if place == Place::Card { 500 } else { 20 };
    Some(Case { is_on_brief_qps: true, ..writes(format!("short-lived {qps}"), qps, sum_up_to(qps), qps) })
}

/// Runs `recipes` through both APIs, beside a process that uses the same libraries and is not a target.
fn exact(t: &Test, engine: Engine, start: Start, recipes: &[(&str, Recipe)]) {
    let for_api = |api| recipes.iter().filter_map(move |(_, recipe)| Some((api, recipe(t.place, api)?)));
    let cases: Vec<(&str, Case)> = for_api("classic").chain(for_api("wr")).collect();
    let commands: Vec<Cmd> =
        cases.iter().map(|(api, case)| cmd!("verbs-edge {api} {}", case.arguments)).collect();
    let crowd = Crowd::start(t, engine.stat(), start, &commands, |members| {
        members.iter().for_each(|member| member.wait_for_output("ready"));
    });
    t.run(&cmd!("verbs-edge classic opcodes")).success();

    let run = |member: &Member<'_>| -> (u32, Value) {
        member.tell("go");
        member.wait_for_success();
        (member.pid, serde_json::from_str(member.output.stdout().lines().last().unwrap()).unwrap())
    };
    let tallies: Vec<(u32, Value)> = crowd.members.iter().map(run).collect();
    let report = crowd.finish();
    for ((api, case), (pid, tally)) in cases.iter().zip(&tallies) {
        case.check(api, report.ia(*pid), tally);
    }
    assert_eq!(report.rdma_pids().len(), cases.len(), "a process that is no target was counted");
    report.assert_complete();
}

impl Case {
    /// `tally` is what the program itself counted.
    fn check(&self, api: &str, ia: &Value, tally: &Value) {
        let whose = format!("{api} {}", self.arguments);
        let is_late = list(&ia["eps"]).iter().any(|ep| ep["life"]["created_ns"].is_null());
        self.check_traffic(api, &format!("the totals of {whose}"), &ia["totals"], is_late);
        if self.is_on_brief_qps {
            self.check_brief_qps(&whose, ia);
        } else {
            assert_eq!(list(&ia["eps"]).len(), 1, "the EPs of {whose}");
            let ep = ep(ia, tally["qp_num"].as_u64().unwrap());
            assert_eq!(ep["type"], "RC");
            self.check_traffic(api, &format!("the QP of {whose}"), &ep["counters"], is_late);
        }

        let [polls, empty] = ["polls", "polls_empty"].map(|name| tally[name].as_u64().unwrap());
        let expected: &Counts<'_> = &[
            ("polls", polls),
            ("polls_empty", empty),
            ("polls_found", polls - empty),
            ("completions", self.signaled + self.receive_completions),
            ("arms", self.arms),
        ];
        assert_eq!(list(&ia["evds"]).len(), 2, "the EVDs of {whose}");
        assert_counters(&format!("the CQs of {whose}"), &ia["evd_totals"], expected);
    }

    fn check_traffic(&self, api: &str, whose: &str, counters: &Value, is_late: bool) {
        let mut polled = self.received.clone();
        polled.push(("send_completions", self.signaled));
        // After ibv_start_poll a completion's QP, kind and length may be unknown, but never wrong.
        polled.retain(|(name, _)| api == "classic" || counter(counters, name).is_some());
        // Whether a QP that was there before us signals every request may never be proven, as when two threads share it.
        if !is_late || counter(counters, "post_signaled").is_some() {
            polled.push(("post_signaled", self.signaled));
        }
        assert_traffic(whose, counters, &[&self.posted[..], &polled].concat());
    }

    /// The nth wrote n bytes, and the first QP nothing. Their numbers and addresses may all be the same.
    fn check_brief_qps(&self, whose: &str, ia: &Value) {
        let writes =
            |ep: &Value| ["post_write", "post_write_bytes"].map(|name| counter(&ep["counters"], name));
        let mut found: Vec<[Option<u64>; 2]> = list(&ia["eps"]).iter().map(writes).collect();
        found.sort_unstable();
        let expected: Vec<_> = (0..=self.signaled).map(|nth| [Some(nth.min(1)), Some(nth)]).collect();
        assert!(found == expected, "the writes and bytes of each QP of {whose}: {found:?}");
        assert_counters(whose, &ia["counters"], &[("qp_destroy", self.signaled)]);
    }
}
