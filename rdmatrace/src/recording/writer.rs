//! Writes frames so that each is whole in the file before the next begins.

use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use zstd::stream::raw::{CParameter, Encoder};
use zstd::stream::zio;

use super::header::Header;
use super::line::Line;
use super::{Destination, LONGEST_STRETCH};
use crate::model::{Frame, Origin, World};
use crate::os::stream::Stream;

/// A keyframe recurs after this many times its own size in other frames, so idle objects add next to nothing.
const STRETCH_PER_KEY: u64 = 64;
const ZSTD_LEVEL: i32 = 3;
/// Shorter matches among noisy digits cost more than the digits.
const ZSTD_MIN_MATCH: u32 = 7;

const WORDS_KEY: &[u8] = br#""ep_buckets":"#;

/// Records one run.
pub struct Writer {
    destination: Destination,
    origin: Origin,
    world: World,
    seq: u64,
    part: u64,
    file: File,
    /// The bytes in this file.
    written: u64,
    /// The bytes that it had after its first keyframe; none before that.
    opening: Option<u64>,
    /// The bytes of text that may still come before a keyframe.
    until_key: u64,
    /// The open zstd frame, with its bytes that are not yet in the file. Each keyframe opens another.
    zstd: Option<zio::Writer<Vec<u8>, Encoder<'static>>>,
}

impl Writer {
    /// Begins the first file.
    pub fn begin(mut destination: Destination, origin: Origin) -> Result<Self> {
        let (file, world) = (destination.begin(0)?, World::default());
        let (seq, part, written, opening, until_key, zstd) = (0, 0, 0, None, 0, None);
        let mut writer =
            Self { destination, origin, world, seq, part, file, written, opening, until_key, zstd };
        writer.header()?;
        Ok(writer)
    }

    /// Appends `frame`. After the last frame of a run, or an error, nothing more may be written.
    pub fn write(&mut self, frame: &Frame) -> Result<()> {
        // However small the limit, a file gets as much of other frames as its keyframe took.
        let limit = self.destination.rotation.zip(self.opening);
        if limit.is_some_and(|(rotation, opening)| self.written >= rotation.bytes.max(2 * opening)) {
            self.close_zstd()?;
            self.part += 1;
            self.file = self.destination.begin(self.part)?;
            (self.written, self.opening, self.until_key) = (0, None, 0);
            self.header()?;
        }
        if frame.key || self.until_key == 0 {
            self.world.apply(frame);
            self.close_zstd()?;
            let bytes = self.line(&Line::key(&self.world, self.seq, frame))?;
            self.until_key = (bytes * STRETCH_PER_KEY).min(LONGEST_STRETCH);
        } else {
            let bytes = self.line(&Line::following(&self.world, self.seq, frame))?;
            self.until_key = self.until_key.saturating_sub(bytes);
            self.world.apply(frame);
        }
        self.seq += 1;
        if self.opening.is_none() {
            self.opening = Some(self.written);
            self.destination.prune(self.part)?;
        }
        if frame.last { self.close_zstd() } else { Ok(()) }
    }

    fn header(&mut self) -> Result<()> {
        self.line(&Header::new(self.origin.clone(), self.part)).map(drop)
    }

    /// Writes `value` as a line, and tells the length of its text.
    fn line(&mut self, value: &impl Serialize) -> Result<u64> {
        let mut text = serde_json::to_vec(value)?;
        text.push(b'\n');
        let length = text.len() as u64;
        ensure!(
            super::fits(&text),
            "a frame is beyond the limit of about 100,000 QPs; record fewer processes at once"
        );
        if self.destination.is_compressed() {
            let zstd = match &mut self.zstd {
                Some(zstd) => zstd,
                closed => closed.insert(zio::Writer::new(Vec::new(), encoder()?)),
            };
            // A flush ends a block, and each block has its own code: digits and packed words do better apart.
            let words = text.windows(WORDS_KEY.len()).rposition(|window| window == WORDS_KEY).unwrap_or(0);
            let (numbers, words) = text.split_at(words);
            for piece in [numbers, words] {
                zstd.write_all(piece)?;
                zstd.flush()?;
            }
            text = std::mem::take(zstd.writer_mut());
        }
        self.put(&text).map(|()| length)
    }

    fn close_zstd(&mut self) -> Result<()> {
        let Some(mut zstd) = self.zstd.take() else {
            return Ok(());
        };
        zstd.finish()?;
        self.put(zstd.writer())
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        Stream(&self.file).write_all(bytes).with_context(|| {
            let path = self.destination.name(self.part);
            format!("recording stopped with the earlier frames intact, as {path:?} cannot be written")
        })
    }
}

fn encoder() -> io::Result<Encoder<'static>> {
    let mut encoder = Encoder::new(ZSTD_LEVEL)?;
    encoder.set_parameter(CParameter::MinMatch(ZSTD_MIN_MATCH))?;
    encoder.set_parameter(CParameter::ChecksumFlag(true))?;
    Ok(encoder)
}
