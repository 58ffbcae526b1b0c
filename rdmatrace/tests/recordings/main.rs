//! Recordings, and what is made of them, on frames that the tests build. The suite in tests/ has the live runs.

mod busy;
mod damage;
mod fleet;
mod formats;
mod metrics;
mod round_trip;
mod stored;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use busy::Busy;
use rdmatrace::analysis::State;
use rdmatrace::model::*;
use rdmatrace::recording::{self, Destination, Rotation, Writer};
use rdmatrace::source::draft::edit;
use serde_json::Value;

/// A whole run.
struct Run {
    origin: Origin,
    frames: Vec<Frame>,
}

impl Run {
    /// `seconds` of busy QPs, some of which fail, stall, lose their timing, go and come.
    fn eventful(seconds: u64, seed: u64) -> Self {
        let mut busy = Busy::new("node1", 4, seed);
        let counter = PortCounter {
            group: PortGroup::Link,
            value: Some(0),
            delta: Some(0),
            state: Reading::Ok,
            at_least: 0,
            per_s: None,
        };
        let port = busy.draft.new_id();
        let counters = [("symbol \"error\"\n".to_owned(), counter)].into();
        let first = Port { id: port, device: "mlx5_0".to_owned(), port: 1, counters, ..Port::default() };
        busy.draft.world.ports.insert(port, first.into());
        let frames = (1..=seconds).map(|second| {
            busy.work();
            let (time_ns, eps) = (busy.draft.world.time_ns, &busy.draft.world.eps);
            let id = *eps.keys().nth(busy.random.below(eps.len() as u64) as usize).unwrap();
            let activity = edit(&mut busy.draft.world.activity, id).unwrap();
            let mut what = EventKind::DeviceOpened;
            match busy.random.below(12) {
                0 => {
                    let first_error = Some(Failure {
                        time_ns,
                        status: Status(12),
                        wr_id: Some(u64::MAX),
                        ..Failure::default()
                    });
                    activity.trouble = Some(Box::new(QpErrors { first_error, ..QpErrors::default() }));
                    what = EventKind::CompletionError { status: Status(12) };
                }
                1 => activity.waiting = activity.waiting.xor(Some(Request::default())),
                2 => activity.latency = None,
                3 => activity.counters.set(EpCounter::Flushes, None),
                4 => {
                    activity.packets =
                        Some(Packets { tx: Some(second), tx_per_s: Some(1), ..Packets::default() })
                }
                5 => {
                    busy.draft.forget(id);
                    busy.add_qp(second as u32, QpSettings::default());
                }
                6 => edit(&mut busy.draft.world.ports, port).unwrap().tx_bytes = Some(second),
                _ => busy.draft.world.health.cost_ns = Some(second),
            }
            let events = vec![Event { time_ns, subject: busy.draft.world.subject(id), what }];
            Frame { events, last: second == seconds, ..busy.frame() }
        });
        Self { frames: frames.collect(), origin: busy.origin }
    }

    fn record(&self, path: &Path, rotation: Option<Rotation>) -> PathBuf {
        let destination = Destination::claim(path, rotation, false).unwrap();
        let mut writer = Writer::begin(destination, self.origin.clone()).unwrap();
        self.frames.iter().for_each(|frame| writer.write(frame).unwrap());
        path.to_owned()
    }

    /// The state of the live run after its first `count` frames.
    fn live(&self, count: usize) -> State {
        let mut state = State::new(self.origin.clone());
        self.frames[..count].iter().for_each(|frame| state.step(frame));
        state
    }
}

/// The frames of the one run in `paths`, and the ids of its gaps.
fn read(paths: &[PathBuf]) -> anyhow::Result<(Vec<Frame>, Vec<String>)> {
    let [mut reader] = recording::open(paths)?.try_into().map_err(|_| anyhow::anyhow!("not one run"))?;
    let frames = std::iter::from_fn(|| reader.frame().transpose()).collect::<Result<_, _>>()?;
    Ok((frames, reader.gaps().iter().map(|gap| gap.id.clone()).collect()))
}

/// Runs `rdmatrace report`, and gives its output, or else its complaint.
fn report(paths: &[PathBuf], options: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdmatrace"));
    let output = command.arg("report").args(paths).args(options.split_whitespace()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn json_report(paths: &[PathBuf], options: &str) -> Value {
    serde_json::from_str(&report(paths, &format!("--format json {options}")).unwrap()).unwrap()
}

/// `state`'s report, as a reader of its JSON has it.
fn json_of(state: &State) -> Value {
    serde_json::from_str(&serde_json::to_string(&state.report()).unwrap()).unwrap()
}

fn saved(path: PathBuf, content: impl AsRef<[u8]>) -> [PathBuf; 1] {
    fs::write(&path, content).unwrap();
    [path]
}
