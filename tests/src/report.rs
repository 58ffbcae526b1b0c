//! The JSON report, read as any user's script would read it.

use std::ops::Index;

use serde_json::Value;

use crate::process::text_of;

/// Counters by name, with their expected values.
pub type Counts<'a> = [(&'a str, u64)];

/// A report. `report["health"]` reaches anything that has no method.
pub struct Report(pub Value);

impl Index<&str> for Report {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        &self.0[key]
    }
}

impl Report {
    /// Reads a file.
    #[track_caller]
    pub fn read(path: &str) -> Self {
        Self::parse(&text_of(path))
    }

    /// Reads a program's output.
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let report = Self(serde_json::from_str(text).expect("the report was written, and is JSON"));
        assert_eq!(report["format"], "rdmatrace-report");
        report
    }

    /// The pids of the processes that have an IA.
    pub fn rdma_pids(&self) -> Vec<u32> {
        let users = list(&self["processes"]).iter().filter(|process| !list(&process["ias"]).is_empty());
        users.map(|process| process["pid"].as_u64().expect("a pid is a number") as u32).collect()
    }

    /// The one process with this pid.
    #[track_caller]
    pub fn process(&self, pid: u32) -> &Value {
        only(&self["processes"], "pid", pid.into())
    }

    /// The one IA of a process.
    #[track_caller]
    pub fn ia(&self, pid: u32) -> &Value {
        let ias = list(&self.process(pid)["ias"]);
        assert_eq!(ias.len(), 1, "the IAs of process {pid}");
        &ias[0]
    }

    /// The one IA of the whole report.
    #[track_caller]
    pub fn only_ia(&self) -> &Value {
        let pids = self.rdma_pids();
        assert_eq!(pids.len(), 1, "processes that use RDMA: {pids:?}");
        self.ia(pids[0])
    }

    /// The findings with this id.
    pub fn findings(&self, id: &str) -> Vec<&Value> {
        list(&self["findings"]).iter().filter(|finding| finding["id"] == id).collect()
    }

    /// Fails the test if there is a finding above `info`.
    #[track_caller]
    pub fn assert_no_alarm(&self) {
        let alarms = list(&self["findings"]).iter().filter(|finding| finding["severity"] != "info");
        let alarms: Vec<String> = alarms.map(Value::to_string).collect();
        assert!(alarms.is_empty(), "a healthy run has findings:\n{}", alarms.join("\n"));
    }

    /// Fails the test if the tracer missed anything, or found anything wrong.
    #[track_caller]
    pub fn assert_healthy(&self) {
        self.assert_complete();
        self.assert_no_alarm();
    }

    /// Fails the test unless `health` has the gap `id`.
    #[track_caller]
    pub fn assert_gap(&self, id: &str) {
        let health = &self["health"];
        assert!(list(&health["gaps"]).iter().any(|gap| gap["id"] == id), "no {id} in {health}");
    }

    /// Fails the test if the tracer says that it missed anything.
    #[track_caller]
    pub fn assert_complete(&self) {
        assert!(self["health"]["complete"] == true, "the report is not complete: {}", self["health"]);
    }
}

/// The items of an array.
#[track_caller]
pub fn list(array: &Value) -> &[Value] {
    let Some(items) = array.as_array() else { panic!("expected an array, found {array}") };
    items
}

#[track_caller]
fn only<'a>(array: &'a Value, key: &str, value: u64) -> &'a Value {
    let matches: Vec<&Value> = list(array).iter().filter(|item| item[key] == value).collect();
    let all: Vec<String> = list(array).iter().map(|item| item[key].to_string()).collect();
    assert_eq!(matches.len(), 1, "items with {key} {value}, among {}", all.join(", "));
    matches[0]
}

/// The one EP of `ia` with this QP number.
#[track_caller]
pub fn ep(ia: &Value, qp_num: u64) -> &Value {
    only(&ia["eps"], "qp_num", qp_num)
}

/// One of a `counters` or `totals` object. `None` is an unknown one.
#[track_caller]
pub fn counter(counters: &Value, name: &str) -> Option<u64> {
    let Some(value) = counters.get(name) else { panic!("there is no counter {name} in {counters}") };
    value.as_u64()
}

/// The counters of `object` under `key`, with its lower bounds and its estimates in place of those that are not exact.
pub fn best(object: &Value, key: &str) -> Value {
    let mut counters = object[key].clone();
    for (name, value) in
        ["at_least", "estimates"].iter().flat_map(|inexact| object[inexact].as_object()).flatten()
    {
        counters[name] = value.clone();
    }
    counters
}

/// Fails the test unless each counter is known, and is as expected. `whose` is for the message.
#[track_caller]
pub fn assert_counters(whose: &str, counters: &Value, expected: &Counts<'_>) {
    let mut wrong = Vec::new();
    for &(name, value) in expected {
        match counter(counters, name) {
            Some(actual) if actual == value => {}
            Some(actual) => wrong.push(format!("{name} is {actual}, not {value}")),
            None => wrong.push(format!("{name} is unknown, not {value}")),
        }
    }
    assert!(wrong.is_empty(), "{whose}: {}\n{counters}", wrong.join("; "));
}

/// As `assert_counters`, and no other counter of posts or receives may show anything.
#[track_caller]
pub fn assert_traffic(whose: &str, counters: &Value, expected: &Counts<'_>) {
    const KINDS: &str = "post_send post_send_ud post_recv post_write post_write_imm post_read post_cmp_swap \
                         post_fetch_add recv recv_imm recv_ud recv_rdma_imm";
    assert_counters(whose, counters, expected);
    for name in KINDS.split_whitespace().flat_map(|kind| [kind.to_owned(), format!("{kind}_bytes")]) {
        let is_stray = counters[&name].as_u64().is_some_and(|value| value > 0);
        assert!(
            !is_stray || expected.iter().any(|(named, _)| *named == name),
            "{whose}: stray {name}\n{counters}"
        );
    }
}

/// The JSON in a file that is not a report, such as a ledger.
#[track_caller]
pub fn read_json(path: impl AsRef<std::path::Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).expect("the file exists")).expect("the file is JSON")
}
