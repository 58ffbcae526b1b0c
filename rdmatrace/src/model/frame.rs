//! Frames, which carry what changed, and the world that they add up to.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Ep, EpActivity, Evd, Event, Health, Ia, Id, Mr, Port, Process, Srq, Subject};

/// How the data path is watched, from the engine that sees least.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Engine {
    /// Leave the target untouched: QPs and packet rates from the kernel
    Passive,
    /// Read the queues in the target's memory: open requests, counts and estimates, with no probe and no stop
    Queues,
    /// Count every call with uprobes while that fits the budget, and else read the queues
    Auto,
    /// Count every call with uprobes, at about a microsecond a call
    #[default]
    Probe,
    /// Count every call with wrappers written into the target, at nanoseconds a call
    Inline,
}

impl Engine {
    /// Whether it sees the target's verbs calls. One that does not leaves the target untouched.
    pub fn sees_calls(self) -> bool {
        self >= Self::Auto
    }

    /// Whether it counts the data path's calls whatever that costs.
    pub fn sees_every_call(self) -> bool {
        self > Self::Auto
    }

    /// Whether it reads the target's queues, and so knows of its requests.
    pub fn reads_queues(self) -> bool {
        self != Self::Passive
    }

    /// Whether each call on the data path traps into the kernel, so that a busy target is better off with another.
    pub fn traps_each_call(self) -> bool {
        self == Self::Probe
    }

    /// Its name in every output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Passive => "passive",
            Self::Queues => "queues",
            Self::Auto => "auto",
            Self::Probe => "probe",
            Self::Inline => "inline",
        }
    }
}

/// What holds for a whole stream of frames.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    pub host: String,
    /// The kernel's release.
    pub kernel: String,
    /// The version of rdmatrace.
    pub tracer: String,
    pub engine: Engine,
    /// When counting began by the host's wall clock, in nanoseconds since 1970.
    pub started_unix_ns: u64,
    /// The time between frames.
    pub interval_ns: u64,
}

/// Objects by id. They are shared, so that a copy of a table is cheap and unchanged objects are known at a glance.
pub type Table<T> = BTreeMap<Id, Arc<T>>;

/// Declares `World` and `Frame` with the same kinds of object.
macro_rules! tables {
    ($($name:ident: $kind:ty,)*) => {
        /// Everything known at one moment.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct World {
            pub time_ns: u64,
            $(pub $name: Table<$kind>,)*
            pub health: Health,
        }

        /// The cumulative values of the objects that changed, and the events since the frame before.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default)]
        pub struct Frame {
            pub time_ns: u64,
            /// Whether it holds every object, and so needs no earlier frame.
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            pub key: bool,
            /// Whether it is the last of its run.
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            pub last: bool,
            $(#[serde(skip_serializing_if = "Vec::is_empty")] pub $name: Vec<Arc<$kind>>,)*
            /// Objects that are no longer listed. Their counts have moved to their IA.
            #[serde(skip_serializing_if = "Vec::is_empty")]
            pub forgotten: Vec<Id>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            pub events: Vec<Event>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub health: Option<Health>,
        }

        impl World {
            /// The frame, without events, that turns `earlier` into this world.
            pub fn frame_since(&self, earlier: &Self) -> Frame {
                let mut forgotten = Vec::new();
                $(let $name = changes(&self.$name, &earlier.$name, &mut forgotten);)*
                forgotten.sort_unstable();
                forgotten.dedup();
                let health = (self.health != earlier.health).then(|| self.health.clone());
                Frame { time_ns: self.time_ns, $($name,)* forgotten, health, ..Frame::default() }
            }

            /// Takes in the next frame.
            pub fn apply(&mut self, frame: &Frame) {
                if frame.key {
                    *self = Self::default();
                }
                self.time_ns = frame.time_ns;
                for id in &frame.forgotten {
                    $(self.$name.remove(id);)*
                }
                $(self.$name.extend(frame.$name.iter().map(|object| (object.id, Arc::clone(object))));)*
                if let Some(health) = &frame.health {
                    self.health = health.clone();
                }
            }
        }
    };
}

tables! {
    processes: Process,
    ias: Ia,
    eps: Ep,
    activity: EpActivity,
    evds: Evd,
    srqs: Srq,
    regions: Mr,
    ports: Port,
}

/// The objects of `now` that differ from `earlier`. The ids that only `earlier` has go to `forgotten`.
fn changes<T: PartialEq>(now: &Table<T>, earlier: &Table<T>, forgotten: &mut Vec<Id>) -> Vec<Arc<T>> {
    let mut earlier = earlier.iter().peekable();
    let mut changed = Vec::new();
    for (id, object) in now {
        while let Some((gone, _)) = earlier.next_if(|(old, _)| *old < id) {
            forgotten.push(*gone);
        }
        let before = earlier.next_if(|(old, _)| *old == id);
        if !before.is_some_and(|(_, before)| Arc::ptr_eq(before, object) || before == object) {
            changed.push(Arc::clone(object));
        }
    }
    forgotten.extend(earlier.map(|(id, _)| *id));
    changed
}

impl World {
    /// The frame, without events, that holds this whole world.
    pub fn keyframe(&self) -> Frame {
        Frame { key: true, ..self.frame_since(&Self::default()) }
    }

    /// The IA that is, or that has, the object `id`.
    pub fn ia_of(&self, id: Id) -> Option<&Ia> {
        let parent = self.eps.get(&id).map(|ep| ep.ia).or_else(|| self.evds.get(&id).map(|evd| evd.ia));
        self.ias.get(&parent.or_else(|| self.srqs.get(&id).map(|srq| srq.ia)).unwrap_or(id)).map(Arc::as_ref)
    }

    /// The process that is, or that has, the object `id`.
    pub fn process_of(&self, id: Id) -> Option<&Process> {
        self.processes.get(&self.ia_of(id).map_or(id, |ia| ia.process)).map(Arc::as_ref)
    }

    /// When `ep` was destroyed, or its process exited.
    pub fn gone_ns(&self, ep: &Ep) -> Option<u64> {
        ep.life.destroyed_ns.or_else(|| self.processes.get(&self.ias.get(&ep.ia)?.process)?.exited_ns)
    }

    /// Names the object `id` of any kind, with its process and device.
    pub fn subject(&self, id: Id) -> Subject {
        let ep = self.eps.get(&id);
        let ia = self.ia_of(id);
        let port = self.ports.get(&id);
        Subject {
            run: None,
            host: None,
            pid: self.process_of(id).and_then(|process| process.pid),
            device: ia.map(|ia| ia.device.clone()).or_else(|| port.map(|port| port.device.clone())),
            port: port.map(|port| port.port),
            qp_num: ep.map(|ep| ep.qp_num),
            object: Some(id),
        }
    }
}
