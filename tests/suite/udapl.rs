//! uDAPL's counters: that we have them all, and that its own test program shows what its source implies.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use rdmatrace_tests::{Counts, Engine, Suite, Test, assert_counters, cmd, counter, list, on};
use serde_json::Value;

use crate::middleware::trace_pair;
use crate::{connections, control};

pub fn register(suite: &mut Suite) {
    suite.test("each_name_is_moved_by_a_test_or_explained", on::HOST, each_name);
    suite.test("each_port_name_follows_its_file", on::HOST, port_names);
    suite.each_engine("each_operation_is_counted", on::NEW_KERNEL, operations);
    suite.each_engine("dtestx", on::BOTH_KERNELS, dtestx).in_turns(1);
}

/// From Debian's libdapl-dev.
const HEADER: &str = "/usr/include/dat2/dat_ib_extensions.h";

/// Each port-wide name, with the file that uDAPL means it to come from, or that mlx4 has for it today.
#[rustfmt::skip]
const PORT_FILES: [(&str, &str); 30] = [
    ("LNK_ERR_RCV", "counters/port_rcv_errors"),
    ("LNK_ERR_RCV_REM_PHYS", "counters/port_rcv_remote_physical_errors"),
    ("LNK_ERR_RCV_CONSTRAINT", "counters/port_rcv_constraint_errors"),
    ("LNK_ERR_XMT_DISCARDS", "counters/port_xmit_discards"),
    ("LNK_ERR_XMT_CONTRAINT", "counters/port_xmit_constraint_errors"),
    ("LNK_ERR_INTEGRITY", "counters/local_link_integrity_errors"),
    ("LNK_ERR_EXC_BUF_OVERRUN", "counters/excessive_buffer_overrun_errors"),
    ("LNK_WARN_RCV_SW_RELAY", "counters/port_rcv_switch_relay_errors"),
    ("LNK_WARN_XMT_WAIT", "counters/port_xmit_wait"),
    ("DIAG_ERR_RQ_RAE", "hw_counters/rq_num_rae"),
    ("DIAG_ERR_RQ_OOS", "hw_counters/rq_num_oos"),
    ("DIAG_ERR_RQ_RIRE", "hw_counters/rq_num_rire"),
    ("DIAG_ERR_RQ_UDSDPRD", "hw_counters/rq_num_udsdprd"),
    ("DIAG_ERR_SQ_RAE", "hw_counters/sq_num_rae"),
    ("DIAG_ERR_SQ_OOS", "hw_counters/sq_num_oos"),
    ("DIAG_ERR_SQ_RIRE", "hw_counters/sq_num_rire"),
    ("DIAG_ERR_SQ_RREE", "hw_counters/sq_num_rree"),
    ("DIAG_ERR_SQ_TREE", "hw_counters/sq_num_tree"),
    ("CM_ERR_REQ_DUP", "cm_rx_duplicates/req"), ("CM_ERR_REQ_RETRY", "cm_tx_retries/req"),
    ("CM_ERR_REP_DUP", "cm_rx_duplicates/rep"), ("CM_ERR_REP_RETRY", "cm_tx_retries/rep"),
    ("CM_ERR_RTU_DUP", "cm_rx_duplicates/rtu"), ("CM_ERR_RTU_RETRY", "cm_tx_retries/rtu"),
    ("CM_ERR_DREQ_DUP", "cm_rx_duplicates/dreq"), ("CM_ERR_DREQ_RETRY", "cm_tx_retries/dreq"),
    ("CM_ERR_DREP_DUP", "cm_rx_duplicates/drep"), ("CM_ERR_DREP_RETRY", "cm_tx_retries/drep"),
    ("CM_ERR_MRA_DUP", "cm_rx_duplicates/mra"), ("CM_ERR_MRA_RETRY", "cm_tx_retries/mra"),
];

/// The generator's options, and the counters that they must move to the values in its ledger.
const OPERATIONS: [(&str, &str); 2] = [
    (
        "--ops send,send-imm,write,write-imm,read,cmp-swap,fetch-add",
        "post_send post_send_bytes post_recv post_recv_bytes post_write post_write_bytes post_write_imm \
         post_write_imm_bytes post_read post_read_bytes post_cmp_swap post_fetch_add recv recv_bytes recv_imm \
         recv_imm_bytes recv_rdma_imm recv_rdma_imm_bytes",
    ),
    ("--transport ud --ops send", "post_send_ud post_send_ud_bytes recv_ud recv_ud_bytes"),
];

fn each_name(t: &Test) {
    let header = fs::read_to_string(HEADER).expect("libdapl-dev is installed");
    let words = header.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    // The header also names the end of each list, and three classes of counter.
    let is_counter = |word: &&str| {
        !["_ALL_COUNTERS", "_IA_CM", "_IA_LNK", "_IA_DIAG"].iter().any(|end| word.ends_with(end))
    };
    let names: BTreeSet<_> = words.filter(|word| word.starts_with("DCNT_")).filter(is_counter).collect();
    assert_eq!(names.len(), 119);

    let tables = connections::EXPECTED.iter().chain(&[control::IA, control::WAITED_ON]);
    let mut moved: BTreeSet<_> =
        tables.copied().flatten().filter(|count| count.1 > 0).map(|count| count.0).collect();
    moved.extend(OPERATIONS.iter().flat_map(|(_, counters)| counters.split(' ')));

    let catalogue: Value =
        serde_json::from_str(&t.run(&cmd!("rdmatrace counters --format json")).success().stdout)
            .expect("the catalogue is JSON");
    let mut explained = Vec::new();
    for name in names {
        let rows: Vec<_> =
            list(&catalogue).iter().filter(|row| list(&row["dapl"]).contains(&name.into())).collect();
        let [row] = rows[..] else { panic!("the catalogue has {} rows for {name}", rows.len()) };
        let is_moved = row["name"].as_str().is_some_and(|ours| moved.contains(ours))
            || PORT_FILES.iter().any(|(end, _)| name.strip_prefix("DCNT_IA_") == Some(end));
        assert!(is_moved != row["limit"].is_string(), "{name} needs either a test or a reason");
        explained.extend((!is_moved).then_some(name));
    }
    assert!(explained.len() <= 4, "too many names have no test: {explained:?}");
}

/// The names and values in the `--format dapl` lines of one process.
fn lines_of(output: &str, pid: u32) -> BTreeMap<String, u64> {
    let pair = |line: &str| {
        let (name, value) =
            line.split_once(&format!(":{pid:#x}: DCNT_"))?.1.strip_suffix(' ')?.split_once(" = ")?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    let pairs: Vec<_> = output.lines().filter_map(pair).collect();
    let names = BTreeMap::from_iter(pairs.clone());
    assert_eq!(names.len(), pairs.len(), "a name has two lines");
    names
}

fn port_names(t: &Test) {
    let port = t.path("sys/class/infiniband/mlx4_0/ports/1");
    let write = |file: &str, text: String| {
        let path = std::path::Path::new(&port).join(file);
        fs::create_dir_all(path.parent().expect("it is in a folder"))
            .and_then(|()| fs::write(path, text))
            .expect("the test's folder is writable");
    };
    write("state", "4: ACTIVE\n".to_owned());
    PORT_FILES.iter().for_each(|(_, file)| write(file, "1\n".to_owned()));
    let tracer = t.attach(cmd!("rdmatrace stat --format dapl --sysfs-root {}", t.path("sys")), &[]);
    let gains = || PORT_FILES.iter().zip(1..);
    gains().for_each(|((_, file), gain)| write(file, format!("{}\n", 1 + gain)));
    let output = tracer.process.output.clone();
    tracer.interrupt();
    assert_eq!(
        lines_of(&output.stdout(), 0),
        gains().map(|((end, _), gain)| (format!("IA_{end}"), gain)).collect()
    );
}

fn operations(t: &Test, engine: Engine) {
    for (options, counters) in OPERATIONS {
        let ledger = t.fresh_path("ledger.json");
        let generator = cmd!("rdmatrace-gen {options} --count 140 --depth 4 --events --ledger {ledger}");
        let report = t.launch(engine.stat(), &generator).finish();
        let ledger: Value =
            serde_json::from_slice(&fs::read(ledger).expect("it was written")).expect("it is JSON");
        let known =
            |name| (name, counter(&ledger["ias"][0]["totals"], name).filter(|value| *value > 0).expect(name));
        assert_counters(
            options,
            &report.only_ia()["totals"],
            &counters.split(' ').map(known).collect::<Vec<_>>(),
        );
    }
}

/// What test/dtest/dtestx.c does on either side. It registers ten buffers of 256 bytes and one of 8, and posts
/// seven to receive. It then sends a 16-byte triplet, writes one buffer with immediate data, and makes one
/// compare-and-swap and two fetch-and-adds. Only one of its EVDs is a CQ, and both sides disconnect.
///
/// Beneath it, librdmacm keeps a PD, and uDAPL's dapl_ib_inline_data makes a PD, a CQ and a QP to try the device.
#[rustfmt::skip]
const EITHER_SIDE: &Counts = &[
    ("IA_PZ_CREATE", 3), ("IA_PZ_FREE", 3), ("IA_EVD_CREATE", 2), ("IA_EVD_FREE", 2),
    ("IA_EP_CREATE", 2), ("IA_EP_FREE", 2), ("IA_LMR_CREATE", 11), ("IA_LMR_FREE", 11),
    ("IA_MEM_ALLOC", 11), ("IA_MEM_ALLOC_DATA", 10 * 256 + 8), ("IA_MEM_FREE", 11),
    ("EP_POST_RECV", 7), ("EP_POST_RECV_DATA", 7 * 256),
    ("EP_POST_SEND", 1), ("EP_POST_SEND_DATA", 16), ("EP_RECV", 1), ("EP_RECV_DATA", 16),
    ("EP_POST_WRITE_IMM", 1), ("EP_POST_WRITE_IMM_DATA", 256), ("EP_RECV_RDMA_IMM", 1), ("EP_RECV_RDMA_IMM_DATA", 256),
    ("EP_POST_CMP_SWAP", 1), ("EP_POST_FETCH_ADD", 2), ("EP_DISCONNECT", 1), ("EVD_CONN_CALLBACK", 2),
];
#[rustfmt::skip]
const SERVER: &Counts = &[
    ("IA_PSP_CREATE", 1), ("IA_PSP_FREE", 1), ("IA_CM_LISTEN", 1), ("IA_SP_CR", 1), ("IA_SP_CR_ACCEPTED", 1),
    ("IA_CM_REQ_RX", 1), ("IA_CM_REP_TX", 1), ("IA_CM_RTU_RX", 1), ("IA_CM_PASSIVE_EST", 1),
];
const CLIENT: &Counts = &[
    ("EP_CONNECT", 1),
    ("IA_CM_REQ_TX", 1),
    ("IA_CM_REP_RX", 1),
    ("IA_CM_RTU_TX", 1),
    ("IA_CM_ACTIVE_EST", 1),
];

fn dtestx(t: &Test, engine: Engine) {
    const PORT: u16 = 15828;
    let providers = t.path("dat.conf");
    fs::write(&providers, "rxe u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 \"eth0 0\" \"\"\n")
        .expect("the test's folder is writable");
    let [server, client] =
        ["-s", "-c -h 192.0.2.1"].map(|side| cmd!("dtestx -P rxe {side}").env("DAT_OVERRIDE", &providers));
    let (report, pids, output) =
        trace_pair(t, engine.stat().arg("--format").arg("dapl"), server, &client, PORT);
    report.assert_healthy();
    for (pid, side) in pids.into_iter().zip([SERVER, CLIENT]) {
        let mut lines = lines_of(&output, pid);
        // Each of its seven requests and receives completes, and up to five spare receives are flushed.
        assert!((7..=12).contains(&lines["EVD_DEQUEUE_POLL_FOUND"]), "{lines:?}");
        // How often it polls and waits, who disconnects first, and what the port repeats, all depend on timing.
        let varies = ["EVD_DEQUEUE", "EVD_WAIT", "EVD_DTO", "IA_CM_DRE", "IA_CM_ERR_DRE", "IA_DIAG"];
        lines.retain(|name, _| !varies.iter().any(|start| name.starts_with(start)));
        assert_eq!(
            lines,
            [EITHER_SIDE, side].concat().iter().map(|(name, value)| (name.to_string(), *value)).collect()
        );
    }
}
