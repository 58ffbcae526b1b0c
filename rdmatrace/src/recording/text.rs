//! The lines of a plain or compressed file, with places to come back to.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use zstd::stream::raw::{Decoder, Operation};

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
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
    zstd: Option<Zstd>,
}

struct Zstd {
    decoder: Decoder<'static>,
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// The place of the first unread byte.
    place: Place,
    frame_ended: bool,
}

impl Zstd {
    fn at(entry: u64) -> io::Result<Self> {
        let (decoder, place) = (Decoder::new()?, Place { entry, skip: 0 });
        Ok(Self { decoder, buffer: vec![0; BUFFER_BYTES], unread: 0..0, place, frame_ended: false })
    }
}

impl Text {
    /// Starts at the beginning of `file`, which may be a pipe.
    pub fn new(file: File) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, file);
        let zstd = input.fill_buf()?.starts_with(&ZSTD_MAGIC).then(|| Zstd::at(0)).transpose()?;
        Ok(Self { input, taken: 0, zstd })
    }

    /// The place of the next line.
    pub fn place(&self) -> Place {
        self.zstd.as_ref().map_or(Place { entry: self.taken, skip: 0 }, |zstd| zstd.place)
    }

    /// Goes to `place`.
    pub fn seek(&mut self, place: Place) -> io::Result<()> {
        self.taken = self.input.seek(SeekFrom::Start(place.entry))?;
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
}

impl BufRead for Text {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let Some(zstd) = &mut self.zstd else {
            return self.input.fill_buf();
        };
        while zstd.unread.is_empty() {
            if zstd.frame_ended {
                zstd.place = Place { entry: self.taken, skip: 0 };
            }
            let status = zstd.decoder.run_on_buffers(self.input.fill_buf()?, &mut zstd.buffer)?;
            self.input.consume(status.bytes_read);
            self.taken += status.bytes_read as u64;
            zstd.unread = 0..status.bytes_written;
            zstd.frame_ended = status.remaining == 0;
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
