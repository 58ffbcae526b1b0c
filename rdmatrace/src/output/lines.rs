//! What `stat` prints while it runs: a terse line per interval and IA, and news as it arises.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use super::columns::{port, process_name};
use super::text::{CHEAPER_ENGINES, finding_title};
use crate::analysis::findings::RECUR_NS;
use crate::human::{self, or_dash, plain};
use crate::model::*;

/// The share of a core above which the cheaper engines are suggested.
pub const HIGH_COST: f64 = 0.05;
/// The most new findings that one interval prints.
const FINDINGS_PER_INTERVAL: usize = 10;

/// The port counters on each line. A field is the first of its counters that the port has.
const WIRE: [(&str, &[PortMetric]); 5] = [
    ("retx_timeout", &[PortMetric::SqTo]),
    ("retx_nak", &[PortMetric::SqOos]),
    ("dup", &[PortMetric::RqDup]),
    ("ooo", &[PortMetric::RqOos]),
    ("crc", &[PortMetric::CrcErrors, PortMetric::RcvErrors]),
];

/// Prints the lines of one run.
#[derive(Debug, Default)]
pub struct Lines {
    relative: bool,
    number: u64,
    /// The counts on the lines before, by object, which `relative` subtracts.
    printed: HashMap<Id, Vec<u64>>,
    /// The exited processes that have had their last line.
    ended: HashSet<Id>,
    /// How grave, and from when, the finding was that was last told of each kind on each object.
    findings_told: HashMap<(String, Option<Id>), (Severity, u64)>,
    gaps_told: HashSet<String>,
    is_cost_told: bool,
}

type Counts = Vec<(&'static str, Known)>;

fn wire<'a>(ports: impl Iterator<Item = &'a PortReport>) -> Counts {
    let ports: Vec<&PortReport> = ports.collect();
    let sum = |metrics: &[PortMetric]| {
        let gains = ports.iter().map(|it| metrics.iter().find_map(|metric| it.port.gain(*metric)));
        gains.reduce(|sum, more| Some(sum?.saturating_add(more?)))?
    };
    WIRE.map(|(name, metrics)| (name, sum(metrics).into())).into()
}

impl Lines {
    /// Lines that count from the start of the window or, if `relative`, from the line before.
    pub fn new(relative: bool) -> Self {
        Self { relative, ..Self::default() }
    }

    /// Notes that the counts start again from zero.
    pub fn start_window(&mut self) {
        self.printed.clear();
    }

    /// Writes the next numbered lines. `report` may be a summary.
    pub fn write_interval(&mut self, out: &mut impl Write, report: &Report) -> io::Result<()> {
        self.number += 1;
        self.write(out, report, Some(self.number))
    }

    /// Writes the `final` lines, which cover the whole window.
    pub fn write_final(&mut self, out: &mut impl Write, report: &Report) -> io::Result<()> {
        if self.relative {
            self.write_interval(out, report)?;
        }
        self.start_window();
        self.ended.clear();
        self.write(out, report, None)
    }

    fn write(&mut self, out: &mut impl Write, report: &Report, number: Option<u64>) -> io::Result<()> {
        let start = format!(
            "{}: {:.1}s",
            number.map_or("final".to_owned(), |number| number.to_string()),
            report.until_s()
        );
        let seconds = if number.is_some() { report.recent_s } else { report.elapsed_s };
        let bandwidth = |recent: Known, whole: Known| {
            let bytes = if number.is_some() { recent } else { whole };
            human::marked(if seconds > 0.0 { bytes } else { Known::UNKNOWN }, |bytes| {
                human::bandwidth(bytes as f64 / seconds).replace(' ', "")
            })
        };
        for (process, ia) in report.ias() {
            if self.ended.contains(&process.id) {
                continue;
            }
            write!(out, "{start} {} {}", process_name(process), plain(&ia.device))?;
            write!(out, " qps={}", human::whole(ia.counters.known(IaCounter::QpLive)))?;
            let mut counts = Counts::new();
            if report.engine.reads_queues() {
                let tx = bandwidth(ia.recent_totals.tx_bytes(), ia.totals.tx_bytes());
                let rx = bandwidth(ia.recent_totals.rx_bytes(), ia.totals.rx_bytes());
                write!(out, " tx={tx} rx={rx}")?;
                counts.extend([
                    ("posts", ia.totals.posts()),
                    ("tx_bytes", ia.totals.tx_bytes()),
                    ("recvs", ia.totals.known(EpCounter::RecvCompletions)),
                    ("rx_bytes", ia.totals.rx_bytes()),
                    ("errors", ia.evd_totals.known(EvdCounter::CompletionErrors)),
                ]);
            }
            counts.extend([("tx_pkts", ia.packets.sent()), ("rx_pkts", ia.packets.received())]);
            let own = counts.len();
            counts.extend(wire(report.ports_of(ia)));
            let fields = self.fields(ia.id, counts);
            write!(out, "{}", fields[..own].concat())?;
            if report.engine.reads_queues() {
                write_levels(out, ia)?;
            }
            if let Some(wire) = Some(fields[own..].concat()).filter(|wire| !wire.is_empty()) {
                write!(out, " | port{wire}")?;
            }
            match report.cost().filter(|_| number.is_some() && report.engine.sees_calls()) {
                Some(cost) => writeln!(out, " | cost={}", human::percent(cost))?,
                None => writeln!(out)?,
            }
        }
        self.ended =
            report.processes.iter().filter(|process| process.exited).map(|process| process.id).collect();
        let named = || report.processes.iter().filter(|process| process.named);
        if report.is_of_host() {
            for it in &report.ports {
                let tx = bandwidth(it.recent.tx_bytes.into(), it.port.tx_bytes.into());
                let rx = bandwidth(it.recent.rx_bytes.into(), it.port.rx_bytes.into());
                let mut counts =
                    vec![("tx_bytes", it.port.tx_bytes.into()), ("rx_bytes", it.port.rx_bytes.into())];
                counts
                    .extend(["tx_pkts", "rx_pkts"].into_iter().zip(port::packets(&it.port).map(Known::from)));
                counts.extend(wire([it].into_iter()));
                let (state, fields) =
                    (or_dash(it.port.state.as_deref(), plain), self.fields(it.port.id, counts));
                writeln!(
                    out,
                    "{start} port {} {state} tx={tx} rx={rx}{}",
                    port::name(&it.port),
                    fields.concat()
                )?;
            }
        }
        if report.ias().next().is_none() {
            let names: Vec<String> = named().map(process_name).collect();
            match (names.join(", "), number) {
                (none, _) if none.is_empty() && !report.ports.is_empty() => {}
                (none, _) if none.is_empty() => writeln!(out, "{start} this host has no RDMA port")?,
                (names, Some(_)) => writeln!(out, "{start} {names} uses no RDMA so far; still watching")?,
                (names, None) => writeln!(out, "{start} {names} used no RDMA")?,
            }
        }
        Ok(())
    }

    /// The counts of the object `id`, each as a space, its name and its value. Those that the driver lacks are empty.
    fn fields(&mut self, id: Id, counts: Counts) -> Vec<String> {
        let values = counts.iter().map(|(_, known)| known.value).collect();
        let before = self.relative.then(|| self.printed.insert(id, values)).flatten().unwrap_or_default();
        let is_optional = |name: &str| name.ends_with("_pkts") || WIRE.iter().any(|(wire, _)| *wire == name);
        let field = |(index, (name, known)): (usize, (&str, Known))| {
            let gained =
                Known { value: known.value.saturating_sub(before.get(index).copied().unwrap_or(0)), ..known };
            if known == Known::UNKNOWN && is_optional(name) {
                String::new()
            } else {
                format!(" {name}={}", human::whole(gained))
            }
        };
        counts.into_iter().enumerate().map(field).collect()
    }

    /// Whether `finding` is the first of its kind on its object, is graver than the last, or arose much later.
    fn is_news(&mut self, finding: &Finding) -> bool {
        let key = (finding.id.clone(), finding.subject.object);
        let told = self.findings_told.get(&key).copied();
        let (severity, time_ns) = told.unwrap_or((finding.severity, finding.time_ns));
        let is_news = told.is_none()
            || finding.severity > severity
            || finding.time_ns.saturating_sub(time_ns) > RECUR_NS;
        if is_news {
            self.findings_told.insert(key, (severity.max(finding.severity), time_ns.max(finding.time_ns)));
        }
        is_news
    }

    /// Writes the findings and gaps that are new, and once that tracing costs much.
    pub fn write_news(&mut self, out: &mut impl Write, report: &Report) -> io::Result<()> {
        let new: Vec<&Finding> = report.findings.iter().filter(|finding| self.is_news(finding)).collect();
        for finding in new.iter().take(FINDINGS_PER_INTERVAL) {
            writeln!(out, "! {}: {}", finding_title(finding), plain(&finding.summary))?;
        }
        if let Some(more @ 1..) = new.len().checked_sub(FINDINGS_PER_INTERVAL) {
            writeln!(out, "! ... and {more} more findings")?;
        }
        for Gap { id, detail, .. } in &report.health.gaps {
            if self.gaps_told.insert(id.clone()) {
                writeln!(out, "# not seen, {}: {}", plain(id), plain(detail))?;
            }
        }
        if let Some(cost) = report.cost().filter(|cost| *cost > HIGH_COST && report.engine.traps_each_call())
            && !std::mem::replace(&mut self.is_cost_told, true)
        {
            let cost = human::percent(cost);
            writeln!(out, "# tracing costs the target about {cost} of a core; {CHEAPER_ENGINES}")?;
        }
        Ok(())
    }
}

fn write_levels(out: &mut impl Write, ia: &IaReport) -> io::Result<()> {
    let range = |range: Option<(u64, u64)>, high_water| {
        let high_water = human::whole(ia.totals.known(high_water));
        match range {
            None if high_water == human::UNKNOWN => high_water,
            _ => {
                format!("{}^{high_water}", or_dash(range, |(least, greatest)| format!("{least}..{greatest}")))
            }
        }
    };
    let verdict = |check: Option<bool>| or_dash(check, |good| if good { "good" } else { "BAD" }.to_owned());
    write!(
        out,
        " pending={} window={} rq={} recv_check={} sum_check={}",
        human::whole(ia.totals.known(EpCounter::SendWindow)),
        range(ia.send_windows, EpCounter::SendWindowMax),
        range(ia.recv_depths, EpCounter::RecvDepthMax),
        verdict(ia.checks.receives),
        verdict(ia.checks.kinds),
    )
}
