//! Records what the kernel does with connections and asynchronous errors, under every engine.

mod kprobe;
mod probes;
mod ringbuf;

use std::sync::Arc;

use anyhow::Result;
use rdmatrace_common::kernel::{QpKey, Queried, Record};

pub use self::probes::all_counters;
use self::probes::{Loadings, Probes};
use self::ringbuf::RecordRing;
use crate::model::IaCounter;
use crate::source::bpf::Hash;

/// What the probes that are in place can see.
#[derive(Default)]
pub struct Sight {
    /// The counters for which every probe is in place.
    pub counters: Vec<IaCounter>,
    /// Whether each QP's connects, disconnects and connection events are seen.
    pub sees_eps: bool,
    /// What is not seen, and why.
    pub shortfall: Option<String>,
}

/// What happened since the source was last asked.
#[derive(Default)]
pub struct Observed {
    pub records: Vec<Record>,
    /// How many records have found no room so far.
    pub lost: u64,
    /// What is seen from now on, if the probes were placed anew because a module was loaded.
    pub new_sight: Option<Sight>,
    pub queries: Option<Queries>,
}

/// The settings of the QPs that the latest netlink dumps had.
#[derive(Clone)]
pub struct Queries(Arc<Hash<QpKey, Queried>>);

impl Queries {
    /// Those of one QP.
    pub fn get(&self, device: &str, qp_num: u32) -> Option<Queried> {
        let mut key = QpKey { device: [0; _], qp_num };
        key.device.iter_mut().rev().skip(1).rev().zip(device.bytes()).for_each(|(place, byte)| *place = byte);
        self.0.get(key)
    }
}

/// The kprobes. Dropping this removes them.
pub struct Kernel {
    launches: bool,
    /// The modules for which the probes were placed.
    loadings: Loadings,
    probes: Option<(Probes, RecordRing, Queries)>,
}

fn attach(launches: bool) -> Result<(Probes, RecordRing, Queries)> {
    let mut probes = Probes::attach(launches)?;
    let logger = probes.logger();
    let ringbuf = RecordRing::open(&mut probes.object, logger)?;
    // A connection that was made while the probes went in is only half seen.
    ringbuf.take();
    let queries = Queries(Arc::new(probes.object.hash("QUERIED")?));
    Ok((probes, ringbuf, queries))
}

impl Kernel {
    /// Places the probes that this kernel can take. If the tracer `launches` a command, its descendants are watched.
    pub fn open(launches: bool) -> (Self, Sight) {
        let (loadings, probes) = (probes::loadings(), attach(launches));
        let sight = match &probes {
            Ok((probes, ..)) => {
                let reasons = probes.shortfalls().join("; ");
                let shortfall = (!reasons.is_empty()).then(|| {
                    format!("some connection or asynchronous error counters are unknown: {reasons}")
                });
                Sight { counters: probes.counters().collect(), sees_eps: probes.see_eps(), shortfall }
            }
            Err(error) => {
                let detail =
                    format!("connections and asynchronous errors are not counted: {}", error.root_cause());
                Sight { shortfall: Some(detail), ..Sight::default() }
            }
        };
        (Self { launches, loadings, probes: probes.ok() }, sight)
    }

    /// Takes the records. A kprobe goes with its module, so all are placed again once a module has come.
    pub fn take(&mut self, last: bool) -> Observed {
        let mut observed = Observed::default();
        if let Some((_, ringbuf, queries)) = &self.probes {
            observed.queries = Some(queries.clone());
            (observed.records, observed.lost) = (ringbuf.take(), ringbuf.lost());
        }
        let has_come = |(now, then): (Option<u64>, Option<u64>)| now.is_some() && now != then;
        if !last && probes::loadings().into_iter().zip(self.loadings).any(has_come) {
            self.probes = None;
            let (kernel, sight) = Self::open(self.launches);
            (*self, observed.new_sight) = (kernel, Some(sight));
        }
        observed
    }
}
