//! Moves through a run in both directions.
//!
//! Findings depend on every earlier frame, so a keyframe is not enough to resume from. The player keeps the state of
//! the analysis at some points that it has passed, and thins them out as the run grows.

use anyhow::Result;

use super::{Mark, Reader};
use crate::analysis::State;
use crate::model::Frame;

/// The most points kept.
const POINTS: usize = 32;
/// The frames between two points, until there are too many.
const FIRST_STRIDE: u64 = 16;

/// A state, and where its reader stood.
struct Point {
    frames: u64,
    state: State,
    mark: Mark,
}

/// A run, at one of its frames.
pub struct Player {
    pub reader: Reader,
    /// The analysis of all frames up to the present one.
    pub state: State,
    /// How many those are.
    pub frames: u64,
    /// The frame after them.
    next: Option<Frame>,
    points: Vec<Point>,
    stride: u64,
}

impl Player {
    /// Stands at the first frame.
    pub fn new(mut reader: Reader) -> Result<Self> {
        let (state, next) = (State::new(reader.origin.clone()), reader.frame()?);
        let mut player = Self { reader, state, frames: 0, next, points: Vec::new(), stride: FIRST_STRIDE };
        player.step()?;
        Ok(player)
    }

    /// The time of the next frame; none at the last.
    pub fn next_ns(&self) -> Option<u64> {
        self.next.as_ref().map(|frame| frame.time_ns)
    }

    /// Goes to the next frame, if there is one.
    pub fn step(&mut self) -> Result<()> {
        let Some(frame) = self.next.take() else {
            return Ok(());
        };
        self.state.step(&frame);
        self.frames += 1;
        if self.points.last().is_none_or(|point| self.frames >= point.frames + self.stride) {
            self.points.push(Point {
                frames: self.frames,
                state: self.state.clone(),
                mark: self.reader.mark(),
            });
        }
        if self.points.len() > POINTS {
            self.points = std::mem::take(&mut self.points).into_iter().step_by(2).collect();
            self.stride *= 2;
        }
        self.next = self.reader.frame()?;
        Ok(())
    }

    /// Jumps to a frame at or before `time_ns`, or else to the first, as near as can be done without stepping.
    pub fn approach(&mut self, time_ns: u64) -> Result<()> {
        let earlier = self.points.partition_point(|point| point.state.world.time_ns <= time_ns);
        let Some(point) = self.points.get(earlier.saturating_sub(1)) else {
            return Ok(());
        };
        if point.frames > self.frames || self.state.world.time_ns > time_ns {
            self.reader.seek(&point.mark)?;
            (self.state, self.frames, self.next) = (point.state.clone(), point.frames, self.reader.frame()?);
        }
        Ok(())
    }
}
