//! A version 1 recording of a real run, which every later rdmatrace must read. Never make it again after a release.
//!
//! It was made on Soft-RoCE, with the generator's ledger and the report of the live run:
//!
//! ```sh
//! cargo xtask vm --kernel 6.12 --out rdmatrace/tests/recordings/v1 -- sh -c 'cd $OUT &&
//!     rdmatrace record -f -o run.jsonl.zst -i 200ms --json live.json -- rdmatrace-gen --cm --qps 1 --count 400 \
//!         --rate 200 --fault remote-access-right --fault-after 1s --ledger ledger.json && chmod 644 *'
//! ```

use super::*;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recordings/v1").join(name)
}

fn stored_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(stored(name)).unwrap()).unwrap()
}

#[test]
fn a_format_with_no_place_for_findings_has_them_on_standard_error() {
    for format in ["csv", "dapl"] {
        let mut report = Command::new(env!("CARGO_BIN_EXE_rdmatrace"));
        let output =
            report.args(["report", "--format", format]).arg(stored("run.jsonl.zst")).output().unwrap();
        assert!(output.stderr.starts_with(b"! ERROR remote-access: "), "{output:?}");
    }
}

/// `now` has all that `then` had, and may have more fields.
fn assert_kept(now: &Value, then: &Value, path: &str) {
    match then {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, then)| assert_kept(&now[key], then, &format!("{path}.{key}")))
        }
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{path}");
            items
                .iter()
                .enumerate()
                .for_each(|(at, then)| assert_kept(&now[at], then, &format!("{path}[{at}]")));
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[test]
fn version_1_gives_what_its_live_run_and_its_ledger_did() {
    let (found, mut live, ledger) =
        (json_report(&[stored("run.jsonl.zst")], ""), stored_json("live.json"), stored_json("ledger.json"));
    // Later rules may word a finding better, or find more.
    for then in live.as_object_mut().unwrap().remove("findings").unwrap().as_array().unwrap() {
        let mut findings = found["findings"].as_array().unwrap().iter();
        assert!(findings.any(|now| now["id"] == then["id"] && now["object"] == then["object"]), "{then}");
    }
    assert_kept(&found, &live, "");
    let ia = &found["processes"][0]["ias"][0];
    for name in ["post_send", "post_write_bytes", "post_read_bytes", "recv_bytes", "post_fetch_add"] {
        assert_eq!(
            ia["totals"][name].as_u64(),
            Some(ledger["ias"][0]["totals"][name].as_u64().unwrap()),
            "{name}"
        );
    }
    let failed =
        ia["eps"].as_array().unwrap().iter().find(|ep| ep["qp_num"] == ledger["fault"]["qp_num"]).unwrap();
    assert_eq!(failed["trouble"]["first_error"]["status"], 10);
}
