//! Writes a recording of made-up busy QPs, for `cargo xtask bench recording`: busy_recording FILE QPS SECONDS

#[path = "../tests/recordings/busy.rs"]
mod busy;

use anyhow::{Result, bail};
use rdmatrace::model::Frame;
use rdmatrace::recording::{Destination, Writer};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, qps, seconds] = &arguments[..] else { bail!("usage: busy_recording FILE QPS SECONDS") };
    let (mut busy, seconds): (_, u64) = (busy::Busy::new("node1", qps.parse()?, 1), seconds.parse()?);
    let mut writer = Writer::begin(Destination::claim(path.as_ref(), None, true)?, busy.origin.clone())?;
    for second in 1..=seconds {
        busy.work();
        writer.write(&Frame { last: second == seconds, ..busy.frame() })?;
    }
    Ok(())
}
