//! The first line of a recording.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rdmatrace_common::catalogue::{self, Definition};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::*;

const FORMAT: &str = "rdmatrace-recording";
const VERSION: u64 = 2;

/// The first line of each file.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Header {
    #[schemars(extend("const" = FORMAT))]
    format: String,
    #[schemars(range(min = 1, max = VERSION))]
    version: u64,
    #[serde(flatten)]
    pub origin: Origin,
    /// The clock of every moment in the frames, which count nanoseconds from `started_unix_ns`.
    clock: String,
    /// The file's place in its run, from 0.
    pub part: u64,
    /// The counters that the recorder knew. One that an object leaves out is zero if it is here, else unknown.
    catalogue: Vec<Entry>,
}

/// One counter.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct Entry {
    name: String,
    /// ia, ep, srq or evd.
    scope: String,
    /// counter, level or highwater.
    class: String,
    /// count or bytes.
    unit: String,
}

impl From<&Definition> for Entry {
    fn from(row: &Definition) -> Self {
        let word = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
        Self {
            name: row.name.to_owned(),
            scope: word(&row.scope),
            class: word(&row.class),
            unit: word(&row.unit),
        }
    }
}

impl Header {
    /// The header of the file at place `part` of a run.
    pub fn new(origin: Origin, part: u64) -> Self {
        let catalogue = catalogue::definitions().map(Entry::from).collect();
        Self {
            format: FORMAT.to_owned(),
            version: VERSION,
            origin,
            clock: "monotonic".to_owned(),
            part,
            catalogue,
        }
    }

    /// Reads `line`. The error completes a sentence that begins with the file's name.
    pub fn parse(line: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
        match (value["format"].as_str(), value["version"].as_u64()) {
            (Some(FORMAT), Some(version)) if version > VERSION => bail!(
                "has format version {version}, and this rdmatrace reads up to version {VERSION}; use a newer rdmatrace"
            ),
            (Some(FORMAT), _) => serde_json::from_value(value).context("has a damaged header"),
            _ => bail!(
                "is not an rdmatrace recording: its first line is no {FORMAT} header; \
                 give a file that `rdmatrace record` wrote, plain or zstd"
            ),
        }
    }

    /// Our counters that the recorder did not have.
    pub fn unlisted(&self) -> Unlisted {
        Unlisted { ia: self.lacking(), ep: self.lacking(), srq: self.lacking(), evd: self.lacking() }
    }

    fn lacking<C: Counter>(&self) -> Vec<C> {
        let listed =
            |ours: Entry| self.catalogue.iter().any(|its| its.name == ours.name && its.scope == ours.scope);
        C::ALL.iter().copied().filter(|counter| !listed(counter.definition().into())).collect()
    }
}

/// The counters that a recording cannot tell.
pub struct Unlisted {
    ia: Vec<IaCounter>,
    ep: Vec<EpCounter>,
    srq: Vec<SrqCounter>,
    evd: Vec<EvdCounter>,
}

impl Unlisted {
    /// Makes them unknown in the whole objects of `frame`, where leaving them out has made them zero.
    pub fn blank(&self, frame: &mut Frame) {
        fn blank<C: Counter, const N: usize>(values: &mut Values<C, N>, counters: &[C]) {
            counters.iter().for_each(|counter| values.set(*counter, None));
        }
        for ia in frame.ias.iter_mut().map(Arc::make_mut) {
            blank(&mut ia.counters, &self.ia);
            blank(&mut ia.folded, &self.ep);
            blank(&mut ia.folded_evds, &self.evd);
            blank(&mut ia.folded_srqs, &self.srq);
        }
        frame.activity.iter_mut().for_each(|activity| blank(&mut Arc::make_mut(activity).counters, &self.ep));
        frame.evds.iter_mut().for_each(|evd| blank(&mut Arc::make_mut(evd).counters, &self.evd));
        frame.srqs.iter_mut().for_each(|srq| blank(&mut Arc::make_mut(srq).counters, &self.srq));
    }
}
