//! What holds for all rules together.

use proptest::prelude::*;

use super::super::*;
use super::*;
use crate::analysis::findings::store::{GROUPS_LISTED, Kind, LISTED_ALIKE};

#[test]
fn qps_that_fail_alike_fold_into_a_count() {
    const QPS: u64 = 1000;
    let mut lab = Lab::new(QPS + 1);
    let assert_folded = |lab: &mut Lab, id: &str, count: u64| {
        let findings = lab.live.findings();
        assert!(
            findings.len() == LISTED_ALIKE && findings.iter().all(|finding| finding.id == id),
            "{findings:#?}"
        );
        assert_eq!(findings[0].evidence["more_alike"], count - LISTED_ALIKE as u64);
    };
    (0..QPS).for_each(|index| _ = lab.wait(index, Opcode::Write));
    assert_folded(lab.repeat(5, |_| {}), "stalled", QPS);
    (0..QPS).for_each(|index| _ = lab.fail(index, 12, None));
    assert_folded(lab.pass(100 * SECOND_NS), "peer-unreachable", QPS);

    // They outlive their QPs, and a fresh failure still shows.
    lab.run.world.eps.retain(|id, _| *id == ep_id(QPS));
    lab.run.world.activity.retain(|id, _| *id == ep_id(QPS));
    assert_folded(lab.pass(MS).fail(QPS, 12, None).pass(MS), "peer-unreachable", QPS + 1);
    assert_eq!(lab.live.findings().last().unwrap().subject.object, Some(ep_id(QPS)));
}

#[test]
fn the_manual_has_every_finding_and_the_true_thresholds() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/findings.md")).unwrap();
    Kind::ALL
        .iter()
        .for_each(|kind| assert!(page.contains(&format!("\n### {}\n", kind.id())), "{}", kind.id()));
    macro_rules! rows {
        ($($module:ident::$name:ident)*) => { [$((stringify!($name), $module::$name as u64)),*] };
    }
    let constants = rows!(
        stalls::STALLED_NS stalls::FOUND_STALLED_NS stalls::UNPOLLED_NS
        stalls::MOVING_PACKETS_PER_S rnr_delay::CRAWL_NS rnr_delay::CRAWLING_SENDS failures::SETTLE_NS
        setup::RETRY_NS leaks::LEAK_STEPS leaks::LEAK_OBJECTS leaks::LEVEL_NS rails::IMBALANCE_NS
        rails::BUSY_BYTES_PER_S rails::UNUSED_RATIO ports::WAIT_TICKS_PER_S ports::NOTICES_PER_S ports::RECUR_NS
        visibility::OPENING_NS visibility::PASSIVE_PACKETS accounting::AUDIT_NS store::LISTED_ALIKE store::GROUPS_LISTED
    );
    for (name, value) in constants {
        let value =
            if name.ends_with("_NS") { format!("{} s", value as f64 / 1e9) } else { value.to_string() };
        assert!(
            page.contains(&format!("| `{name}` | {value} |")),
            "docs/findings.md must say that {name} is {value}"
        );
    }
}

fn wild() -> impl Strategy<Value = u64> {
    prop_oneof![0..16_u64, 0..10 * SECOND_NS, Just(u64::MAX), any::<u64>()]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn garbage_gives_no_panic_and_no_flood(steps in prop::collection::vec((0..9_u8, 0..2_u64, [wild(), wild(), wild()]), 1..30)) {
        let mut lab = Lab::pair(7);
        for (what, index, [a, b, c]) in steps {
            let posted = Request {
                posted_ns: a, address: b, remote_address: c, sges: b as u32, inline: c % 2 == 0,
                ..request((a as u32).into(), c as u32)
            };
            match what {
                0 => _ = lab.fail(index, b as u32, (c % 3 > 0).then_some(posted)),
                1 => lab.run.activity(index).waiting = Some(posted),
                2 => {
                    let refusal = Refusal { errno: Errno(c as i32), request: posted, depth: Some(a as u32), accepted_since: b % 2, ..Refusal::default() };
                    (lab.trouble(index).first_refusal, lab.trouble(index).last_refusal) = (Some(refusal), Some(refusal));
                }
                3 => {
                    let ep = lab.ep(index);
                    (ep.settings.timeout, ep.settings.retry_cnt, ep.settings.min_rnr_timer) = (Some(a as u8), Some(b as u8), Some(c as u8));
                    (ep.state_ns, ep.closed_ns) = (Some(a), Some(b).filter(|_| c % 2 == 0));
                }
                4 => lab.ia().counters.set(IaCounter::ALL[b as usize % IaCounter::COUNT], Some(a)),
                5 => lab.run.activity(index).counters.set(EpCounter::ALL[b as usize % EpCounter::COUNT], Some(a)),
                6 => lab.run.port_counter(["rcvd_rnr_err", "port_xmit_wait", "symbol_error"][b as usize % 3], Some(a), Reading::Ok),
                7 => {
                    let arguments = ["length", "pinned_bytes", "map_count", "port"].map(|name| (name.to_owned(), a)).into();
                    lab.event(Id(c), EventKind::CallFailed { call: "ibv_reg_mr".to_owned(), errno: Some(Errno(b as i32)), arguments });
                }
                _ => lab.run.world.time_ns = a,
            }
            lab.pass(b % (3 * SECOND_NS));
        }
        prop_assert!(lab.exit().live.findings().len() <= GROUPS_LISTED);
    }
}
