//! A frame as it is stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::delta::{self, Numbers, Words};
use crate::model::{Counter, EpCounter, EvdCounter, Frame, IaCounter, SrqCounter, World};

/// One frame: the objects that changed, either whole or as a row of gains, and the events since the frame before.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Frame")]
pub struct Line {
    /// The frame's number in its run, from 0. Unless it is a keyframe, it needs the frame before it.
    pub seq: u64,
    #[serde(flatten)]
    pub frame: Frame,
    /// What busy QPs gained since the frame before: columns by name, each as long as `id`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ep_gains: Numbers,
    /// The same for completion queues.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub evd_gains: Numbers,
    /// How the histograms of the QPs in `ep_gains` changed: a packed word per row.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ep_buckets: Words,
}

impl Line {
    /// `frame`, which follows `world`, in its shortest form.
    pub fn following(world: &World, seq: u64, frame: &Frame) -> Self {
        let mut frame = frame.clone();
        let (ep_gains, ep_buckets) = delta::pack(&mut frame.activity, &world.activity, frame.time_ns);
        let (evd_gains, _) = delta::pack(&mut frame.evds, &world.evds, frame.time_ns);
        Self { seq, frame, ep_gains, evd_gains, ep_buckets }
    }

    /// `frame`, which led to `world`, as a keyframe.
    pub fn key(world: &World, seq: u64, frame: &Frame) -> Self {
        let frame = Frame { last: frame.last, events: frame.events.clone(), ..world.keyframe() };
        Self { seq, frame, ..Self::default() }
    }

    /// The frame with every object whole, or none if its gains do not fit `world`.
    pub fn expand(self, world: &World) -> Option<Frame> {
        let Self { mut frame, ep_gains, evd_gains, ep_buckets, .. } = self;
        frame.activity.extend(delta::unpack(&ep_gains, &ep_buckets, &world.activity, frame.time_ns)?);
        frame.evds.extend(delta::unpack(&evd_gains, &Words::new(), &world.evds, frame.time_ns)?);
        frame.activity.sort_by_key(|activity| activity.id);
        frame.evds.sort_by_key(|evd| evd.id);
        Some(frame)
    }

    /// The frame that follows `world`, which lacks what some lost frame had. That one came just before if `is_after_gap`.
    ///
    /// Its whole objects are as good as ever. Its gains raise lower bounds, and its histograms cannot be unpacked.
    pub fn salvage(self, world: &World, is_after_gap: bool) -> Frame {
        let Self { frame, ep_gains, evd_gains, .. } = self;
        let mut next = world.clone();
        for activity in next.activity.values_mut().filter(|_| is_after_gap).map(Arc::make_mut) {
            activity.counters.doubt(EpCounter::ALL);
            *activity = activity.counts_alone();
        }
        for evd in next.evds.values_mut().filter(|_| is_after_gap).map(Arc::make_mut) {
            evd.counters.doubt(EvdCounter::ALL);
        }
        for srq in next.srqs.values_mut().filter(|_| is_after_gap).map(Arc::make_mut) {
            srq.counters.doubt(SrqCounter::ALL);
        }
        next.apply(&frame);
        delta::add_counters(&ep_gains, &mut next.activity, |activity| {
            *activity = activity.counts_alone();
            &mut activity.counters
        });
        delta::add_counters(&evd_gains, &mut next.evds, |evd| &mut evd.counters);
        // The lost frame may have listed objects that no later one tells of.
        for ia in next.ias.values_mut().map(Arc::make_mut) {
            ia.doubt_totals();
            ia.counters.doubt(IaCounter::ALL);
        }
        Frame { last: frame.last, events: frame.events, ..next.frame_since(world) }
    }
}

/// What changed between `world` and `keyframe`: the frame that the live run had in its place.
pub fn change(world: &World, keyframe: Frame) -> Frame {
    let mut next = World::default();
    next.apply(&keyframe);
    Frame { last: keyframe.last, events: keyframe.events, ..next.frame_since(world) }
}
