//! The report that the dashboard shows, with what is worked out from it once.

use std::sync::Arc;

use foldhash::HashMap;

use super::history::{History, Samples};
use crate::model::{Finding, Id, Report};
use crate::output::columns::ep::is_gone;
use crate::output::table;

/// A report, with what takes a pass over all its objects. The feed's thread makes it, so that no key waits for that.
pub struct Digest {
    report: Arc<Report>,
    samples: Samples,
    hidden_eps: usize,
}

impl Digest {
    /// That of `report`.
    pub fn of(report: Arc<Report>) -> Self {
        let hidden_eps = table::rows(&report, |ia| &ia.eps)
            .filter(|row| !row.it.ep.visible && !row.it.ep.queues_read && !is_gone(row))
            .count();
        Self { samples: Samples::of(&report), hidden_eps, report }
    }
}

/// What is shown: one report, and the rates that led to it.
#[derive(Default)]
pub struct ViewModel {
    pub report: Arc<Report>,
    pub history: History,
    /// The live QPs whose traffic is not visible.
    pub hidden_eps: usize,
    /// The place of the gravest finding on each object, and on the IA of each such object.
    findings: HashMap<Id, usize>,
}

impl ViewModel {
    /// The gravest finding on the object `id`.
    pub fn finding(&self, id: Id) -> Option<&Finding> {
        self.findings.get(&id).map(|at| &self.report.findings[*at])
    }

    /// Shows the next report.
    pub fn set(&mut self, Digest { report, samples, hidden_eps }: Digest) {
        let ias: HashMap<_, _> =
            report.ias().map(|(process, ia)| ((process.pid, Some(ia.device.as_str())), ia.id)).collect();
        let objects = report.findings.iter().enumerate().rev().flat_map(|(at, Finding { subject, .. })| {
            let ia = ias.get(&(subject.pid, subject.device.as_deref())).filter(|_| subject.pid.is_some());
            subject.object.into_iter().chain(ia.copied()).map(move |id| (id, at))
        });
        self.findings = objects.collect();
        self.history.record(samples);
        (self.report, self.hidden_eps) = (report, hidden_eps);
    }
}
