//! A frame as it is stored.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::delta::{self, Numbers, Words};
use crate::model::{Frame, World};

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
}

/// What changed between `world` and `keyframe`: the frame that the live run had in its place.
pub fn change(world: &World, keyframe: Frame) -> Frame {
    let mut next = World::default();
    next.apply(&keyframe);
    Frame { last: keyframe.last, events: keyframe.events, ..next.frame_since(world) }
}
