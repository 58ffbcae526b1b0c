//! Reads the queues in the memory of processes: with no probe, no stop, and no code of theirs being run.
//!
//! The rings hold every open request and the latest completions, whoever wrote them. A thread of its own reads them
//! between frames, and `provider` knows where they are. Whatever fails a check is unknown.

mod cq;
pub mod facts;
mod provider;
mod qp;
mod reader;
mod ring;
mod search;
mod set;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use self::facts::ProcessFacts;
use self::reader::Reader;
use crate::model::Id;

/// How long a frame waits for its reading. A later frame gets one that is late.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long the thread sleeps when it has nothing to read.
const UNTIL_ASKED: Duration = Duration::from_secs(3600);

/// The facts of each process. One that is no longer watched has its last.
pub type Reading = Vec<(Id, ProcessFacts)>;

enum Request {
    /// The processes to read from now on, with their pids, and whether the new ones began after counting did.
    Watch(BTreeMap<Id, u32>, bool),
    /// Say when no first search is going on.
    AwaitSearch(Sender<()>),
    StartCounting,
    Read,
}

/// The source of what the queues hold.
pub struct Queues {
    requests: Sender<Request>,
    readings: Receiver<Reading>,
    /// Whether a reading was asked for that has not come.
    is_awaited: bool,
    watched: BTreeSet<Id>,
}

fn serve(are_calls_seen: bool, requests: &Receiver<Request>, readings: &Sender<Reading>) {
    let (mut readers, mut ended, mut waiting) =
        (BTreeMap::<Id, Reader>::new(), Reading::new(), Vec::<Sender<()>>::new());
    loop {
        let due = readers.values_mut().map(Reader::step).min();
        if !readers.values().any(Reader::is_searching) {
            waiting.clear();
        }
        match requests
            .recv_timeout(due.map_or(UNTIL_ASKED, |due| due.saturating_duration_since(Instant::now())))
        {
            Ok(Request::Watch(pids, are_new)) => {
                let gone = readers.extract_if(.., |id, _| !pids.contains_key(id));
                ended.extend(gone.map(|(id, mut reader)| (id, reader.facts(true))));
                for (id, pid) in pids {
                    readers.entry(id).or_insert_with(|| Reader::new(pid, are_new, are_calls_seen));
                }
            }
            Ok(Request::AwaitSearch(done)) => waiting.push(done),
            Ok(Request::StartCounting) => readers.values_mut().for_each(Reader::start_counting),
            Ok(Request::Read) => {
                ended.extend(readers.iter_mut().map(|(id, reader)| (*id, reader.facts(false))));
                let _ = readings.send(std::mem::take(&mut ended));
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl Queues {
    /// Reads no process yet. If `are_calls_seen`, the requests that go through the verbs are not sampled.
    pub fn open(are_calls_seen: bool) -> io::Result<Self> {
        let ((requests, requested), (answers, readings)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new()
            .name("queues".to_owned())
            .spawn(move || serve(are_calls_seen, &requested, &answers))?;
        Ok(Self { requests, readings, is_awaited: false, watched: BTreeSet::new() })
    }

    fn ask(&self, request: Request) {
        self.requests.send(request).expect("the thread runs for as long as it can be asked");
    }

    /// Reads these processes, and no others. The queues of those that `are_new` count from their creation.
    pub fn watch(&mut self, pids: BTreeMap<Id, u32>, are_new: bool) {
        if !pids.keys().eq(&self.watched) {
            self.watched = pids.keys().copied().collect();
            self.ask(Request::Watch(pids, are_new));
        }
    }

    /// Waits until the queues of every process are found, for up to `patience`. Tells whether they are.
    pub fn await_search(&self, patience: Duration) -> bool {
        let (done, awaited) = mpsc::channel();
        self.ask(Request::AwaitSearch(done));
        awaited.recv_timeout(patience) == Err(RecvTimeoutError::Disconnected)
    }

    /// Counts from now on.
    pub fn start_counting(&self) {
        self.ask(Request::StartCounting);
    }

    /// Has every queue read now, and gives what has changed.
    pub fn take(&mut self) -> Reading {
        if !self.is_awaited {
            self.ask(Request::Read);
        }
        let reading = self.readings.recv_timeout(PATIENCE);
        self.is_awaited = reading.is_err();
        reading.unwrap_or_default()
    }
}
