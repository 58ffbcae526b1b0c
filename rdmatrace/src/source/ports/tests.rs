//! Small trees with the quirks of real ones.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;
use crate::model::{PortGroup, PortMetric, Reading};

pub const INTERVAL: Duration = Duration::from_secs(3600);

/// A tree with one active port, hca0/1, and its reader.
pub struct Host {
    pub root: TempDir,
    tree: Tree,
}

impl Host {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let root = TempDir::new().unwrap();
        let host = Self { tree: Tree::new(root.path().to_owned(), INTERVAL), root };
        host.write(&[("state", "4: ACTIVE")]);
        host.write(files);
        host
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.path().join(DEVICES).join("hca0/ports/1").join(file)
    }

    pub fn write(&self, files: &[(&str, &str)]) {
        for (file, text) in files {
            fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
            fs::write(self.path(file), format!("{text}\n")).unwrap();
        }
    }

    /// The first port in a full round, after `files` have changed.
    fn after(&mut self, files: &[(&str, &str)]) -> Port {
        self.write(files);
        self.tree.read(true).remove(0).port
    }

    /// The value, gain and state of one counter, after each of `texts` in its file.
    fn follow<const N: usize>(file: &str, texts: [&str; N]) -> [(Option<u64>, Option<u64>, Reading); N] {
        let mut host = Self::with(&[]);
        texts.map(|text| {
            let counter = host.after(&[(file, text)]).counters.into_values().next().unwrap();
            (counter.value, counter.delta, counter.state)
        })
    }
}

#[test]
fn a_port_has_its_state_rate_and_address() {
    let port = Host::with(&[]).after(&[
        ("phys_state", "5: LinkUp"),
        ("rate", "2.5 Gb/sec (1X SDR)"),
        ("lid", "0x3a4"),
        ("../../fw_ver", "2.42.5000"),
        ("gid_attrs/ndevs/0", "eth0"),
        ("../../../../net/eth0/mtu", "1500"),
    ]);
    let texts = [port.state, port.physical_state, port.firmware].map(Option::unwrap);
    assert_eq!(texts, ["ACTIVE", "LinkUp", "2.42.5000"]);
    assert_eq!(
        (port.rate_bits_per_s, port.lid, port.mtu_bytes),
        (Some(2_500_000_000), Some(932), Some(1024))
    );
}

#[test]
fn data_is_in_words_whatever_the_width_and_a_drivers_bytes_are_bytes() {
    let sent = |files: &[&str], width| {
        let all = |text| files.iter().map(|file| (*file, text)).collect::<Vec<_>>();
        let mut host = Host::with(&[("rate", width)]);
        host.after(&all("1000"));
        host.after(&all("1250")).tx_bytes
    };
    assert_eq!(sent(&["counters/port_xmit_data"], "25 Gb/sec (1X EDR)"), Some(1000));
    assert_eq!(sent(&["counters/port_xmit_data"], "300 Gb/sec (12X EDR)"), Some(1000));
    assert_eq!(sent(&["counters/port_xmit_data", "counters_ext/port_xmit_data_64"], ""), Some(1000));
    assert_eq!(sent(&["hw_counters/tx_bytes"], ""), Some(250));
    assert_eq!(sent(&["hw_counters/ip4OutOctets", "hw_counters/ip6OutOctets"], ""), Some(500));
    assert_eq!(sent(&["hw_counters/sent_pkts"], ""), None, "packets are no measure of bytes");
    assert_eq!(sent(&[], ""), None, "a port without counters is listed");
}

#[test]
fn a_counter_at_its_greatest_value_is_saturated_and_not_still() {
    use Reading::{Ok, Saturated};
    for (file, greatest) in [
        ("counters/local_link_integrity_errors", "15"),
        ("counters/link_downed", "255"),
        ("counters/symbol_error", "65535"),
        ("counters/port_xmit_data", "4294967295"),
        ("counters/port_vl_xmit_flow_ctl_update_errors_15", "3"),
    ] {
        assert_eq!(
            Host::follow(file, ["1", greatest])[1],
            (greatest.parse().ok(), None, Saturated),
            "{file}"
        );
    }
    assert_eq!(Host::follow("hw_counters/link_downed", ["0", "255"])[1], (Some(255), Some(255), Ok));
    let wide = Host::follow("counters/port_xmit_data", ["4294967290", "4294967300"]);
    assert_eq!(wide[1], (Some(4_294_967_300), Some(10), Ok));
}

#[test]
fn a_reset_by_another_tool_or_a_wrap_lowers_no_gain() {
    let gains = |file, texts| Host::follow(file, texts).map(|(_, gain, _)| gain.unwrap());
    assert_eq!(gains("counters/symbol_error", ["100", "130", "4", "9"]), [0, 30, 34, 39]);
    assert_eq!(gains("hw_counters/rx_write_requests", ["4294967290", "4", "6", "1"]), [0, 10, 12, 13]);
    for file in ["hw_counters/out_of_buffer", "hw_counters/req_cqe_flush_error"] {
        assert_eq!(gains(file, ["4294967290", "4", "6", "1"]), [0, 10, 12, 13]);
    }
}

#[test]
fn a_counter_that_comes_back_from_saturation_shows_no_jump() {
    let mut host = Host::with(&[]);
    let [_, full, cleared] =
        ["5", "4294967295", "7"].map(|text| host.after(&[("counters/port_xmit_data", text)]));
    assert_eq!((full.tx_bytes, full.counters["port_xmit_data"].at_least), (None, 4_294_967_290));
    assert_eq!(cleared.since(&full).tx_bytes, Some(28));
}

#[test]
fn a_bad_file_costs_only_its_own_counter() {
    let bad =
        [("counters/na", "N/A (no PMA)"), ("counters/negative", "-1"), ("counters/huge", &"9".repeat(500))];
    let mut host = Host::with(&bad);
    fs::write(host.path("counters/empty"), "").unwrap();
    symlink("nowhere", host.path("counters/failing")).unwrap();
    nix::unistd::mkfifo(&host.path("counters/pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    host.after(&[("counters/symbol_error", "1")]);
    let mut counters = host.after(&[("counters/symbol_error", "3")]).counters;
    assert_eq!(counters.remove("symbol_error").unwrap().delta, Some(2));
    let rest: Vec<_> = counters.values().map(|it| (it.value, it.delta, it.state)).collect();
    assert_eq!(rest, [(None, None, Reading::Unavailable); 6]);
    let passing = Host::follow("counters/symbol_error", ["5", "", "8"]).map(|(_, gain, _)| gain);
    assert_eq!(passing, [Some(0), None, Some(3)]);
}

#[test]
fn a_file_that_fails_is_not_read_again_until_the_port_changes() {
    let mut host = Host::with(&[("counters/symbol_error", "0")]);
    symlink("../hidden", host.path("counters/port_xmit_data")).unwrap();
    host.after(&[]);
    for _ in 0..100 {
        assert_eq!(host.after(&[("hidden", "1")]).counters["port_xmit_data"].value, None);
    }
    assert_eq!(host.after(&[("state", "1: DOWN")]).counters["port_xmit_data"].value, Some(1));
}

#[test]
fn every_file_is_shown_once_under_its_own_name() {
    let mut host = Host::with(&[
        ("hw_counters/rx, \"odd\" name", "1"),
        ("hw_counters/lifespan", "10"),
        ("hw_counters/active_qps", "500"),
        ("hw_counters/rq_num_oos", "2"),
        ("cm_tx_retries/req", "3"),
        ("../../hw_counters/rq_num_oos", "4"),
        ("../../diag_counters/rq_num_udsdprd", "5"),
        ("../../diag_counters/clear_diag", ""),
        ("../2/state", "1: DOWN"),
    ]);
    fs::write(host.path("hw_counters").join(OsStr::from_bytes(b"x\xff")), "6").unwrap();
    host.after(&[]);
    let port = host.after(&[("cm_tx_retries/req", "10"), ("hw_counters/rq_num_oos", "3")]);
    let names = [
        "cm_tx_retries/req",
        "device/hw_counters/rq_num_oos",
        "rq_num_oos",
        "rq_num_udsdprd",
        "rx, \"odd\" name",
        "x\u{fffd}",
    ];
    assert_eq!(Vec::from_iter(port.counters.keys()), names);
    assert_eq!(port.counters["cm_tx_retries/req"].group, PortGroup::Cm);
    let gains =
        [PortMetric::CmReqRetry, PortMetric::RqOos, PortMetric::SqOos].map(|metric| port.gain(metric));
    assert_eq!(gains, [Some(7), Some(1), None]);
    assert!(host.tree.read(true)[1].port.counters.is_empty());
}

#[test]
fn between_full_rounds_only_traffic_and_what_moves_is_read() {
    let files = ["counters/port_rcv_data", "counters/port_xmit_wait", "counters/symbol_error"];
    let mut host = Host::with(&files.map(|file| (file, "0")));
    host.after(&[]);
    host.after(&[(files[1], "1")]);
    host.write(&files.map(|file| (file, "2")));
    let counters = host.tree.read(false).remove(0).port.counters;
    assert_eq!(Vec::from_iter(counters.values().map(|it| it.value.unwrap())), [2, 2, 0]);
}

#[test]
fn a_device_that_goes_during_a_round_keeps_its_totals() {
    let mut host = Host::with(&[("counters/port_xmit_data", "0")]);
    host.after(&[]);
    host.after(&[("counters/port_xmit_data", "5")]);
    fs::remove_file(host.path("counters/port_xmit_data")).unwrap();
    assert_eq!(host.after(&[]).tx_bytes, None);
    fs::remove_dir_all(host.root.path().join(DEVICES)).unwrap();
    assert_eq!(host.after(&[]).tx_bytes, Some(20));
}

#[test]
fn a_root_that_is_no_sysfs_is_refused_with_the_remedy() {
    let host = Host::with(&[]);
    for wrong in [host.path("missing"), host.path("state"), host.root.path().join(DEVICES)] {
        let error = format!("{:#}", open(&wrong, INTERVAL).err().unwrap());
        assert!(error.contains("--sysfs-root") && error.contains(wrong.to_str().unwrap()), "{error}");
    }
}
