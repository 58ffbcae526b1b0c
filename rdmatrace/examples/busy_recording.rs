//! Writes a recording of made-up busy QPs, for `cargo xtask bench recording`: busy_recording FILE QPS QPS_PER_CQ SECONDS

#[path = "../tests/recordings/busy.rs"]
mod busy;

use anyhow::{Result, bail};
use rdmatrace::model::Frame;
use rdmatrace::recording::{Destination, Writer};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, qps, qps_per_cq, seconds] = &arguments[..] else {
        bail!("usage: busy_recording FILE QPS QPS_PER_CQ SECONDS")
    };
    let (mut busy, seconds): (_, u64) = (busy::Busy::new("node1", 0, 1), seconds.parse()?);
    busy.qps_per_cq = qps_per_cq.parse()?;
    for qp_num in 0..qps.parse()? {
        busy.add_qp(qp_num, Default::default());
    }
    let mut writer = Writer::begin(Destination::claim(path.as_ref(), None, true)?, busy.origin.clone())?;
    for second in 1..=seconds {
        busy.work();
        writer.write(&Frame { last: second == seconds, ..busy.frame() })?;
    }
    Ok(())
}
