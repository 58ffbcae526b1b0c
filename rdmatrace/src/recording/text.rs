//! The lines of a plain or compressed file, with places to come back to.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use zstd::stream::raw::{Decoder, Operation};

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The bytes before each block of a zstd frame.
const BLOCK_HEADER_BYTES: usize = 3;
/// A compressed file may hold this many times its size in text, and [`SPARE_BYTES`] more. No recording comes near that.
pub const MOST_EXPANSION: u64 = 1000;
const SPARE_BYTES: u64 = 16 << 20;
/// That of the longest block, so that decoding one never has to stop half way.
const BUFFER_BYTES: usize = 128 << 10;

/// A place in the text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    /// Where in the file decoding can begin.
    entry: u64,
    /// The bytes of text from there.
    skip: u64,
}

/// A file's text.
pub struct Text {
    input: BufReader<File>,
    /// The bytes taken from the file.
    pub taken: u64,
    /// The bytes of text that those have given.
    given: u64,
    zstd: Option<Zstd>,
}

struct Zstd {
    decoder: Decoder<'static>,
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// The place of the first unread byte.
    place: Place,
    /// The bytes that the decoder wants next; zero between two frames.
    wanted: usize,
}

impl Zstd {
    fn at(entry: u64) -> io::Result<Self> {
        let (decoder, place) = (Decoder::new()?, Place { entry, skip: 0 });
        Ok(Self { decoder, buffer: vec![0; BUFFER_BYTES], unread: 0..0, place, wanted: 0 })
    }
}

impl Text {
    /// Starts at the beginning of `file`, which may be a pipe.
    pub fn new(file: File) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, file);
        let zstd = input.fill_buf()?.starts_with(&ZSTD_MAGIC).then(|| Zstd::at(0)).transpose()?;
        Ok(Self { input, taken: 0, given: 0, zstd })
    }

    /// The place of the next line.
    pub fn place(&self) -> Place {
        self.zstd.as_ref().map_or(Place { entry: self.taken, skip: 0 }, |zstd| zstd.place)
    }

    /// Goes to `place`.
    pub fn seek(&mut self, place: Place) -> io::Result<()> {
        (self.taken, self.given) = (self.input.seek(SeekFrom::Start(place.entry))?, 0);
        if let Some(zstd) = &mut self.zstd {
            *zstd = Zstd::at(place.entry)?;
        }
        io::copy(&mut self.by_ref().take(place.skip), &mut io::sink()).map(drop)
    }

    /// Puts the next line into `line`, or its first `limit` bytes. At the end it is empty.
    pub fn line(&mut self, line: &mut Vec<u8>, limit: u64) -> io::Result<()> {
        line.clear();
        self.by_ref().take(limit).read_until(b'\n', line).map(drop)
    }

    /// Whether it has given far more text than any recording of its size holds.
    pub fn is_implausible(&self) -> bool {
        self.given > self.taken.saturating_mul(MOST_EXPANSION).saturating_add(SPARE_BYTES)
    }

    /// After an error, goes on to the next zstd frame, where a keyframe begins. Tells whether there is one.
    pub fn recover(&mut self) -> io::Result<bool> {
        let Some(zstd) = &mut self.zstd else { return Ok(false) };
        // The damage may have made a block seem to reach into the next frame. A pipe cannot go back for that.
        let back = self.taken.saturating_sub(zstd.place.entry + 1).min(BUFFER_BYTES as u64);
        if self.input.seek_relative(-(back as i64)).is_ok() {
            self.taken -= back;
        }
        let mut latest = [0; ZSTD_MAGIC.len()];
        for byte in self.input.by_ref().bytes() {
            latest.rotate_left(1);
            (latest[ZSTD_MAGIC.len() - 1], self.taken) = (byte?, self.taken + 1);
            if latest == ZSTD_MAGIC {
                *zstd = Zstd::at(self.taken - ZSTD_MAGIC.len() as u64)?;
                zstd.wanted = zstd.decoder.run_on_buffers(&ZSTD_MAGIC, &mut zstd.buffer)?.remaining;
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl BufRead for Text {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.is_implausible() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let Some(zstd) = &mut self.zstd else {
            return self.input.fill_buf();
        };
        while zstd.unread.is_empty() {
            if zstd.wanted == 0 {
                zstd.place = Place { entry: self.taken, skip: 0 };
            }
            // An error loses the text of its whole call, so no call goes on from a block into the header of the next.
            let input = self.input.fill_buf()?;
            let input = &input[..input.len().min(zstd.wanted.saturating_sub(BLOCK_HEADER_BYTES).max(1))];
            let status = zstd.decoder.run_on_buffers(input, &mut zstd.buffer)?;
            self.given += status.bytes_written as u64;
            self.input.consume(status.bytes_read);
            self.taken += status.bytes_read as u64;
            zstd.unread = 0..status.bytes_written;
            zstd.wanted = status.remaining;
            if status.bytes_read == 0 {
                break;
            }
        }
        Ok(&zstd.buffer[zstd.unread.clone()])
    }

    fn consume(&mut self, amount: usize) {
        match &mut self.zstd {
            Some(zstd) => {
                zstd.unread.start += amount;
                zstd.place.skip += amount as u64;
            }
            None => {
                self.input.consume(amount);
                self.taken += amount as u64;
            }
        }
    }
}

impl Read for Text {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let amount = self.fill_buf()?.read(buffer)?;
        self.consume(amount);
        Ok(amount)
    }
}
