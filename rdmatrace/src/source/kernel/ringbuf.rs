//! Empties the probes' ring as it fills, and keeps the records until the next frame.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use anyhow::Result;
use aya::maps::{Map, MapData, PerCpuArray, RingBuf};
use aya_log::EbpfLogger;
use rdmatrace_common::kernel::Record;
use tokio::io::unix::AsyncFd;
use zerocopy::TryFromBytes;

use crate::source::bpf::Loaded;
use crate::source::descriptor;

/// The most records that wait for a frame: those of about 5,000 connections made and ended.
const RECORDS_HELD: usize = 50_000;
/// How long a burst may gather in the ring, so that the tracer does not wake for each record.
const PAUSE: Duration = Duration::from_millis(10);

/// Passes on the programs' log lines.
pub type Logger = EbpfLogger<&'static dyn log::Log>;

struct Held {
    ring: RingBuf<MapData>,
    logger: Option<Logger>,
    records: Vec<Record>,
    dropped: u64,
}

impl Held {
    fn drain(&mut self) {
        while let Some(bytes) = self.ring.next() {
            match Record::try_read_from_bytes(&bytes) {
                Ok(record) if self.records.len() < RECORDS_HELD => self.records.push(record),
                _ => self.dropped += 1,
            }
        }
        self.logger.iter_mut().for_each(EbpfLogger::flush);
    }
}

fn lock(held: &Mutex<Held>) -> MutexGuard<'_, Held> {
    held.lock().expect("draining does not panic")
}

async fn follow(ring: AsyncFd<OwnedFd>, held: Weak<Mutex<Held>>) {
    while let Ok(mut readiness) = ring.readable().await {
        readiness.clear_ready();
        let Some(()) = held.upgrade().map(|held| lock(&held).drain()) else { return };
        tokio::time::sleep(PAUSE).await;
    }
}

/// The records that have come.
pub struct RecordRing {
    held: Arc<Mutex<Held>>,
    ring_was_full: PerCpuArray<MapData, u64>,
}

impl RecordRing {
    /// Starts to follow the ring of `object`, on the current runtime.
    pub fn open(object: &mut Loaded, logger: Option<Logger>) -> Result<Self> {
        let ring = RingBuf::try_from(Map::RingBuf(object.take("RECORDS")?))?;
        let ring_was_full = Map::PerCpuArray(object.take("LOST")?).try_into()?;
        let readable = descriptor::watch(ring.as_fd().try_clone_to_owned()?)?;
        let held = Arc::new(Mutex::new(Held { ring, logger, records: Vec::new(), dropped: 0 }));
        tokio::spawn(follow(readable, Arc::downgrade(&held)));
        Ok(Self { held, ring_was_full })
    }

    /// Every record since the last call, in the kernel's order.
    pub fn take(&self) -> Vec<Record> {
        let mut held = lock(&self.held);
        held.drain();
        std::mem::take(&mut held.records)
    }

    /// How many records were lost since the start.
    pub fn lost(&self) -> u64 {
        lock(&self.held).dropped + self.ring_was_full.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum())
    }
}
