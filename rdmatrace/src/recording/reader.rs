//! Turns the files of a run back into its frames.
//!
//! Damage is told in `gaps`. From there to the next keyframe, what the intact frames gained adds up to lower bounds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::header::{Header, Unlisted};
use super::line::{self, Line};
use super::text::{MOST_EXPANSION, Place, Text};
use super::{LONGEST_LINE, LONGEST_STRETCH};
use crate::model::GapKind;
use crate::model::{Frame, Gap, Health, Origin, World};

const LONGEST_HEADER: u64 = 1 << 20;
/// Analysis keeps thousands of events beyond the next keyframe, so each must be small.
const LONGEST_EVENT: usize = 16 << 10;
/// The most places in one run that cannot be read.
const MOST_DAMAGE: u64 = 10_000;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// One file of a run.
struct Part {
    path: PathBuf,
    number: u64,
    /// Its size; none for a pipe, which can be read only once.
    bytes: Option<u64>,
    unlisted: Unlisted,
    /// The text after the header, while it is in use. A run can have more files than we may hold open.
    text: Option<Text>,
    /// Where its frames begin.
    start: Place,
}

fn open_text(path: &Path) -> Result<(Text, Option<u64>)> {
    let open = || {
        let stdin = path == Path::new("-");
        let file = if stdin { io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
        let bytes = Some(file.metadata()?).filter(|file| file.is_file() && !stdin).map(|file| file.len());
        io::Result::Ok((Text::new(file)?, bytes))
    };
    open().with_context(|| format!("cannot read the recording {path:?}"))
}

/// `line` without the white space and byte order mark that editors add.
fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix(BOM).unwrap_or(line).trim_ascii()
}

impl Part {
    /// Reads the header. A file that holds nothing gives none.
    fn open(path: &Path) -> Result<Option<(Origin, Self)>> {
        let (mut text, bytes) = open_text(path)?;
        let mut line = Vec::new();
        while trimmed(&line).is_empty() {
            text.line(&mut line, LONGEST_HEADER)
                .with_context(|| format!("cannot read the recording {path:?}"))?;
            if line.is_empty() {
                return Ok(None);
            }
        }
        let header = Header::parse(trimmed(&line)).map_err(|error| anyhow!("{path:?} {error:#}"))?;
        let (number, unlisted, start) = (header.part, header.unlisted(), text.place());
        let text = bytes.is_none().then_some(text);
        Ok(Some((header.origin, Self { path: path.to_owned(), number, bytes, unlisted, text, start })))
    }

    fn text(&mut self) -> Result<&mut Text> {
        let text = match self.text.take() {
            Some(text) => text,
            None => {
                ensure!(
                    self.bytes.is_some(),
                    "{:?} is a pipe, which cannot be read again; give a file",
                    self.path
                );
                let (mut text, _) = open_text(&self.path)?;
                text.seek(self.start)?;
                text
            }
        };
        Ok(self.text.insert(text))
    }
}

/// Opens recordings, and gives a reader per run, by host and start. The files of a rotated run may be in any order.
pub fn open(paths: &[PathBuf]) -> Result<Vec<Reader>> {
    let mut runs: BTreeMap<(String, u64), Reader> = BTreeMap::new();
    let mut empty = Vec::new();
    for path in paths {
        let Some((origin, part)) = Part::open(path)? else {
            empty.push(path);
            continue;
        };
        let run = runs.entry((origin.host.clone(), origin.started_unix_ns));
        let new = || Reader { origin, parts: Vec::new(), at: Mark::default(), line: Vec::new() };
        run.or_insert_with(new).parts.push(part);
    }
    let mut runs: Vec<Reader> = runs.into_values().collect();
    runs.iter_mut().for_each(|run| run.parts.sort_by_key(|part| part.number));
    // A full disk leaves an empty file, which must not keep the others from opening.
    if let Some(path) = empty.first() {
        let run =
            runs.first_mut().with_context(|| format!("{path:?} is empty, and so no rdmatrace recording"))?;
        let detail = format!("{} of the files given held nothing, the first being {path:?}", empty.len());
        run.at.notes.note(GapKind::RecordingEmpty, detail);
    }
    Ok(runs)
}

/// A point between two frames, to come back to.
#[derive(Clone, Debug, Default)]
pub struct Mark {
    part: usize,
    place: Option<Place>,
    /// The lines read of this part, after its header.
    lines: u64,
    /// The number of the latest frame.
    seq: Option<u64>,
    world: World,
    /// The bytes of text since the latest keyframe.
    stretch: u64,
    ended: bool,
    /// Whether a frame is missing since the latest keyframe.
    has_gap: bool,
    damaged: u64,
    notes: Health,
}

/// The frames of one run.
pub struct Reader {
    pub origin: Origin,
    parts: Vec<Part>,
    at: Mark,
    line: Vec<u8>,
}

fn seconds(time_ns: u64) -> String {
    format!("{:.1} s", time_ns as f64 / 1e9)
}

impl Reader {
    /// The first of its files.
    pub fn path(&self) -> &Path {
        &self.parts[0].path
    }

    /// The size of its files, unless one is a pipe.
    pub fn bytes(&self) -> Option<u64> {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    /// How much of that has been read.
    pub fn bytes_read(&self) -> u64 {
        let (done, rest) = self.parts.split_at(self.at.part);
        let current = rest.first().and_then(|part| part.text.as_ref()).map_or(0, |text| text.taken);
        done.iter().filter_map(|part| part.bytes).sum::<u64>() + current
    }

    /// What the files lack of the run, as far as they have been read.
    pub fn gaps(&self) -> &[Gap] {
        &self.at.notes.gaps
    }

    /// Adds what the files lack to `health`. A run that has lost frames is not complete.
    pub fn own_up(&self, health: &mut Health) {
        health.gaps.extend_from_slice(self.gaps());
        health.complete &= [GapKind::RecordingGap, GapKind::RecordingDamaged, GapKind::RecordingUnfinished]
            .iter()
            .all(|kind| !self.at.notes.has(*kind, None));
    }

    /// The point before the next frame.
    pub fn mark(&self) -> Mark {
        let place = self.parts.get(self.at.part).and_then(|part| part.text.as_ref()).map(Text::place);
        Mark { place, ..self.at.clone() }
    }

    /// Goes back, or on, to `mark`.
    pub fn seek(&mut self, mark: &Mark) -> Result<()> {
        self.parts.iter_mut().for_each(|part| part.text = None);
        self.at = mark.clone();
        if let (Some(part), Some(place)) = (self.parts.get_mut(mark.part), mark.place) {
            part.text()?.seek(place)?;
        }
        Ok(())
    }

    /// The next frame, as the live run had it; none at the end.
    pub fn frame(&mut self) -> Result<Option<Frame>> {
        while let Some(part) = self.parts.get_mut(self.at.part) {
            let (path, text) = (part.path.clone(), part.text()?);
            let read = text.line(&mut self.line, LONGEST_LINE + 1);
            ensure!(
                !text.is_implausible(),
                "{path:?} unpacks to over {MOST_EXPANSION} times its size, as no recording does; give the file that `rdmatrace record` wrote"
            );
            ensure!(
                self.at.damaged < MOST_DAMAGE,
                "{path:?} is damaged in over {MOST_DAMAGE} places; give the file that `rdmatrace record` wrote"
            );
            self.at.lines += 1;
            match read {
                Ok(()) if self.line.is_empty() => {}
                Ok(()) if !super::fits(&self.line) => {
                    if !self.line.ends_with(b"\n") {
                        let _ = text.skip_until(b'\n');
                    }
                    self.damage("it is beyond the limit of about 100,000 QPs");
                    continue;
                }
                Ok(()) => match self.decode()? {
                    Some(frame) => return Ok(Some(frame)),
                    None => continue,
                },
                Err(error) => {
                    let goes_on = text.recover().unwrap_or(false);
                    self.damage(&format!("{error}, so the frames just before may be wrong too"));
                    if goes_on {
                        continue;
                    }
                }
            }
            self.parts[self.at.part].text = None;
            (self.at.part, self.at.lines) = (self.at.part + 1, 0);
        }
        ensure!(self.at.seq.is_some(), "{:?} has a header but no whole frame to show", self.path());
        if !self.at.ended {
            let detail = format!(
                "the recording stops at {}, before the end of its run: the recorder still runs, was killed or \
                 ran out of space, or a later file was not given",
                seconds(self.at.world.time_ns)
            );
            self.at.notes.note(GapKind::RecordingUnfinished, detail);
        }
        Ok(None)
    }

    fn damage(&mut self, why: &str) {
        self.at.damaged += 1;
        let (path, line, count) = (&self.parts[self.at.part].path, self.at.lines + 1, self.at.damaged);
        let detail = format!("line {line} of {path:?} cannot be read ({why:.200}); lines like that: {count}");
        self.at.notes.note(GapKind::RecordingDamaged, detail);
    }

    /// The frame on the line just read, if it has one that can be used.
    fn decode(&mut self) -> Result<Option<Frame>> {
        let text = trimmed(&self.line);
        if text.is_empty() {
            return Ok(None);
        }
        let why = match serde_json::from_slice(text) {
            Ok(line) => match self.follow(line) {
                Ok(frame) => return Ok(frame),
                Err(why) => why.to_owned(),
            },
            // A line that was cut short is what a killed recorder leaves.
            Err(error) if error.is_eof() && !self.line.ends_with(b"\n") => return Ok(None),
            Err(error) => match (text.len() as u64 <= LONGEST_HEADER).then(|| Header::parse(text)) {
                Some(Ok(header)) => {
                    let path = &self.parts[self.at.part].path;
                    ensure!(
                        header.origin == self.origin,
                        "{path:?} holds several runs; give each as its own file"
                    );
                    return Ok(None);
                }
                _ => error.to_string(),
            },
        };
        self.damage(&why);
        Ok(None)
    }

    /// Takes in `line`, unless it is a repeat or needs a frame that is missing.
    fn follow(&mut self, mut line: Line) -> Result<Option<Frame>, &'static str> {
        let (at, seq) = (&mut self.at, line.seq);
        if at.seq.is_some_and(|latest| seq <= latest) {
            return Ok(None);
        }
        if seq != at.seq.map_or(0, |latest| latest + 1) || (at.seq.is_none() && !line.frame.key) {
            let (id, from) = match at.seq {
                Some(_) => (GapKind::RecordingGap, seconds(at.world.time_ns)),
                None => (GapKind::RecordingBeginsLate, "the start".to_owned()),
            };
            let detail = format!(
                "the frames from {from} to {} are missing, and with them their events and findings; \
                 counts are lower bounds from there to the next keyframe",
                seconds(line.frame.time_ns)
            );
            at.notes.note(id, detail);
            if !line.frame.key && at.seq.is_none() {
                return Ok(None);
            }
        }
        let stretch = if line.frame.key { 0 } else { at.stretch + self.line.len() as u64 };
        let too_long = |event| serde_json::to_vec(event).is_ok_and(|text| text.len() > LONGEST_EVENT);
        if stretch > LONGEST_STRETCH + LONGEST_LINE {
            return Err("too far from a keyframe");
        } else if line.frame.time_ns < at.world.time_ns {
            return Err("earlier than the frame before");
        } else if line.frame.events.iter().any(too_long) {
            return Err("an event is too long");
        }
        self.parts[at.part].unlisted.blank(&mut line.frame);
        let is_after_gap = at.seq.is_some_and(|latest| seq != latest + 1);
        let has_gap = !line.frame.key && (at.has_gap || is_after_gap);
        let mut frame = match has_gap {
            true => line.salvage(&at.world, is_after_gap),
            false => line.expand(&at.world).ok_or("its gains do not fit the frames before")?,
        };
        at.has_gap = has_gap;
        if frame.key && at.seq.is_some() {
            frame = line::change(&at.world, frame);
        }
        at.world.apply(&frame);
        (at.seq, at.stretch, at.ended) = (Some(seq), stretch, frame.last);
        Ok(Some(frame))
    }
}
