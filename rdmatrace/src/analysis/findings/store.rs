//! Keeps the findings, and folds those that are alike so that their number stays readable.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde::Serialize;

use crate::model::{Finding, Id, SECOND_NS, Severity, Subject, World};

/// The most findings of one kind that are listed for one process. The rest are counted.
pub const LISTED_ALIKE: usize = 8;
/// The most processes, or ports, that are listed for one kind. The oldest gives way.
pub const GROUPS_LISTED: usize = 64;
/// The last of a full list gives way to a finding this much younger, so that fresh trouble always shows.
const FRESH_NS: u64 = 60 * SECOND_NS;
/// The most findings that are counted without being listed.
const UNLISTED_KEPT: usize = 100_000;

macro_rules! kinds {
    ($($kind:ident $id:literal)*) => {
        /// A kind of finding.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kind { $($kind,)* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            /// Its stable name.
            pub fn id(self) -> &'static str {
                match self { $(Self::$kind => $id,)* }
            }
        }
    };
}

kinds! {
    PeerUnreachable "peer-unreachable"
    PeerLost "peer-lost"
    ReceiverNotReady "receiver-not-ready"
    Stalled "stalled"
    SendQueueFull "send-queue-full"
    TooManySges "too-many-sges"
    InlineTooLong "inline-too-long"
    RemoteAccess "remote-access"
    LocalProtection "local-protection"
    RecvTooSmall "recv-too-small"
    QpFailed "qp-failed"
    CqOverrun "cq-overrun"
    MemlockLimit "memlock-limit"
    CallFailed "call-failed"
    ResourceLeak "resource-leak"
    ConnectFailed "connect-failed"
    NoRdma "no-rdma"
    NotVisible "not-visible"
    RailImbalance "rail-imbalance"
    LinkErrors "link-errors"
    LinkDown "link-down"
    Congestion "congestion"
    Accounting "accounting"
}

impl Kind {
    /// The key of this kind of finding on `object`.
    pub fn on(self, object: Id) -> Key {
        Key { object, kind: self, variant: 0 }
    }
}

/// Names one finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub object: Id,
    pub kind: Kind,
    variant: u64,
}

impl Key {
    /// One of several findings of this kind on this object, told apart by `what`.
    pub fn about(self, what: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        what.hash(&mut hasher);
        Self { variant: hasher.finish(), ..self }
    }
}

/// A finding as a rule words it. The store adds the kind, the time and the subject.
pub struct FindingBuilder(Finding);

impl FindingBuilder {
    /// An error with a proven cause.
    pub fn new(summary: impl Into<String>, advice: impl Into<String>) -> Self {
        Self(Finding {
            id: String::new(),
            severity: Severity::Error,
            time_ns: 0,
            seen_ns: 0,
            subject: Subject::default(),
            proven: true,
            summary: summary.into(),
            evidence: BTreeMap::new(),
            advice: advice.into(),
        })
    }

    pub fn severity(self, severity: Severity) -> Self {
        Self(Finding { severity, ..self.0 })
    }

    pub fn proven(self, proven: bool) -> Self {
        Self(Finding { proven, ..self.0 })
    }

    /// Names `subject` in place of the key's object.
    pub fn of(self, subject: Subject) -> Self {
        Self(Finding { subject, ..self.0 })
    }

    /// Adds a sentence to the summary.
    pub fn and(mut self, sentence: &str) -> Self {
        self.0.summary.extend([" ", sentence]);
        self
    }

    /// Adds a piece of evidence, unless it is unknown.
    pub fn with(mut self, name: &str, value: impl Serialize) -> Self {
        let value = serde_json::to_value(value).ok().filter(|value| !value.is_null());
        self.0.evidence.extend(value.map(|value| (name.to_owned(), value)));
        self
    }
}

/// The findings of one kind in one process, or on one port.
#[derive(Clone, Debug, Default)]
struct Group {
    listed: Vec<(Key, Arc<Finding>)>,
    unlisted: u64,
}

/// Every finding so far.
#[derive(Clone, Debug, Default)]
pub struct FindingStore {
    groups: BTreeMap<(Kind, Id), Group>,
    /// The process or port of each finding, listed or not.
    owners: BTreeMap<Key, Id>,
}

impl FindingStore {
    /// Writes the finding `key`, or rewrites it and keeps its time. `note` is only called if it is listed.
    pub fn write(&mut self, world: &World, key: Key, time_ns: u64, note: impl FnOnce() -> FindingBuilder) {
        let known = self.owners.get(&key).copied();
        let owner = known.unwrap_or_else(|| world.ia_of(key.object).map_or(key.object, |ia| ia.process));
        if !self.groups.contains_key(&(key.kind, owner)) {
            self.make_room(key.kind);
        }
        let group = self.groups.entry((key.kind, owner)).or_default();
        let finding = |time_ns| {
            let FindingBuilder(finding) = note();
            let subject = Some(finding.subject.clone()).filter(|subject| *subject != Subject::default());
            let subject = subject.unwrap_or_else(|| world.subject(key.object));
            Arc::new(Finding {
                id: key.kind.id().to_owned(),
                time_ns,
                seen_ns: world.time_ns,
                subject,
                ..finding
            })
        };
        if let Some((_, listed)) = group.listed.iter_mut().find(|(listed, _)| *listed == key) {
            *listed = finding(listed.time_ns);
            return;
        }
        let is_fresh = |(_, last): &mut (Key, Arc<Finding>)| time_ns.saturating_sub(last.time_ns) > FRESH_NS;
        if group.listed.len() == LISTED_ALIKE && known.is_none() && group.listed.pop_if(is_fresh).is_some() {
            group.unlisted += 1;
        }
        if group.listed.len() < LISTED_ALIKE {
            group.listed.push((key, finding(time_ns)));
            group.unlisted = group.unlisted.saturating_sub(known.is_some().into());
            self.owners.insert(key, owner);
        } else if known.is_none() && self.owners.len() < UNLISTED_KEPT {
            group.unlisted += 1;
            self.owners.insert(key, owner);
        }
    }

    fn make_room(&mut self, kind: Kind) {
        let groups = || self.groups.range((kind, Id(0))..=(kind, Id(u64::MAX)));
        let latest = |group: &Group| group.listed.iter().map(|(_, finding)| finding.time_ns).max();
        if groups().count() >= GROUPS_LISTED
            && let Some((&oldest, _)) = groups().min_by_key(|(_, group)| latest(group))
        {
            self.groups.remove(&oldest);
            self.owners.retain(|key, owner| (key.kind, *owner) != oldest);
        }
    }

    /// Whether the finding `key` stands.
    pub fn has(&self, key: Key) -> bool {
        self.owners.contains_key(&key)
    }

    /// Whether it stands, but writing it again would show nothing.
    pub fn is_folded(&self, key: Key) -> bool {
        let group = self.owners.get(&key).and_then(|owner| self.groups.get(&(key.kind, *owner)));
        group.is_some_and(|it| it.listed.len() == LISTED_ALIKE && it.listed.iter().all(|(at, _)| *at != key))
    }

    /// Makes the finding `key` less grave, and adds the sentence that says why.
    pub fn downgrade(&mut self, key: Key, severity: Severity, why: &str) {
        let group = self.owners.get(&key).and_then(|owner| self.groups.get_mut(&(key.kind, *owner)));
        let listed = group.and_then(|group| group.listed.iter_mut().find(|(listed, _)| *listed == key));
        if let Some((_, finding)) = listed.filter(|(_, finding)| finding.severity > severity) {
            *finding = Arc::new(FindingBuilder(Finding::clone(finding)).severity(severity).and(why).0);
        }
    }

    /// Takes back the finding `key`.
    pub fn withdraw(&mut self, key: Key) {
        let Some(owner) = self.owners.remove(&key) else { return };
        let Some(group) = self.groups.get_mut(&(key.kind, owner)) else { return };
        if group.listed.extract_if(.., |(listed, _)| *listed == key).count() == 0 {
            group.unlisted = group.unlisted.saturating_sub(1);
        }
    }

    /// No rule will write of `object` again. Its findings stay.
    pub fn forget(&mut self, object: Id) {
        let first = Kind::ALL[0].on(object);
        while let Some((&key, _)) = self.owners.range(first..).next().filter(|(key, _)| key.object == object)
        {
            self.owners.remove(&key);
        }
    }

    /// The gravest first, and among equals the earliest.
    pub fn list(&self) -> Vec<Finding> {
        let rank = |finding: &Finding| (Reverse(finding.severity), finding.time_ns);
        let mut all = Vec::new();
        for Group { listed, unlisted } in self.groups.values() {
            let mut findings: Vec<Finding> = listed.iter().map(|(_, it)| Finding::clone(it)).collect();
            if let Some(first) = findings.iter_mut().min_by_key(|it| rank(it)).filter(|_| *unlisted > 0) {
                first.summary += &format!(" {unlisted} more of this kind in this process are not listed.");
                first.evidence.insert("more_alike".to_owned(), (*unlisted).into());
            }
            all.append(&mut findings);
        }
        all.sort_by_key(rank);
        all
    }
}
