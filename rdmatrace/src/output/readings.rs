//! A report as a flat list of objects and their counters, for the outputs that list counters.

use std::borrow::Cow;

use super::Pattern;
use crate::model::*;

/// One value of one object.
pub struct Reading<'a> {
    pub name: Cow<'a, str>,
    pub dapl: &'static [&'static str],
    pub value: Known,
}

/// One object with its selected counters.
pub struct Object<'a> {
    /// None for a port.
    pub process: Option<&'a ProcessReport>,
    /// The port, if it is one.
    pub port: Option<&'a Port>,
    pub host: &'a str,
    pub device: &'a str,
    /// "ia", "ep", "srq", "evd" or "port".
    pub scope: &'static str,
    /// The number of the QP, queue or port.
    pub number: Option<u32>,
    pub id: Id,
    pub readings: Vec<Reading<'a>>,
}

/// The uDAPL names of the port counter in `file`.
pub fn port_dapl(file: &str) -> &'static [&'static str] {
    PortMetric::of_file(file).map_or(&[], |metric| metric.definition().dapl)
}

fn catalogued<'a, C: Counter, const N: usize>(values: &Values<C, N>) -> Vec<Reading<'a>> {
    let reading = |(counter, value): (C, _)| {
        let row = counter.definition();
        Reading { name: row.name.into(), dapl: row.dapl, value }
    };
    values.iter().map(reading).collect()
}

fn of_ep<'a>(ep: &EpReport) -> Vec<Reading<'a>> {
    let mut readings = catalogued(&ep.counters);
    let mut add = |name, value| readings.push(Reading { name, dapl: &[], value });
    add("packets_tx".into(), ep.packets.sent());
    add("packets_rx".into(), ep.packets.received());
    if let Some(mean_ns) = ep.inexact.estimates.get(MEAN_LATENCY) {
        add(MEAN_LATENCY.into(), Known::about(*mean_ns));
    }
    for (kind, name) in Timed::ALL {
        let Some(times) = ep.latency.as_ref().and_then(|kinds| kinds.get(&kind)) else { continue };
        let LatencyReport { count, min_ns, mean_ns, p50_ns, p99_ns, max_ns, total_ns, .. } = *times;
        let parts = ["count", "min_ns", "mean_ns", "p50_ns", "p99_ns", "max_ns", "total_ns"];
        for (part, value) in parts.into_iter().zip([count, min_ns, mean_ns, p50_ns, p99_ns, max_ns, total_ns])
        {
            add(format!("latency_{name}_{part}").into(), Known::exactly(value));
        }
    }
    readings
}

fn of_ia<'a>(process: &'a ProcessReport, ia: &'a IaReport) -> impl Iterator<Item = Object<'a>> {
    let object = move |scope, number, id, readings| Object {
        process: Some(process),
        port: None,
        host: &process.host,
        device: &ia.device,
        scope,
        number,
        id,
        readings,
    };
    let eps = ia.eps.iter().map(move |it| object("ep", Some(it.ep.qp_num), it.ep.id, of_ep(it)));
    let srqs = ia.srqs.iter().map(move |it| object("srq", Some(it.number), it.id, catalogued(&it.counters)));
    let evds = ia.evds.iter().map(move |it| object("evd", Some(it.number), it.id, catalogued(&it.counters)));
    [object("ia", None, ia.id, catalogued(&ia.counters))].into_iter().chain(eps).chain(srqs).chain(evds)
}

fn of_port(PortReport { host, port, .. }: &PortReport) -> Object<'_> {
    let bytes = [("tx_bytes", port.tx_bytes), ("rx_bytes", port.rx_bytes)];
    let bytes = bytes.into_iter().filter(|(name, _)| !port.counters.contains_key(*name));
    let files = port.counters.iter().map(|(file, counter)| (file.as_str(), counter.delta));
    let readings = bytes.chain(files).map(|(name, value)| Reading {
        name: name.into(),
        dapl: port_dapl(name),
        value: value.into(),
    });
    Object {
        process: None,
        port: Some(port),
        host,
        device: &port.device,
        scope: "port",
        number: Some(port.port.into()),
        id: port.id,
        readings: readings.collect(),
    }
}

/// Every object of `report`, with the counters that `pattern` selects. A port's are its gains over the window.
pub fn objects<'a>(report: &'a Report, pattern: &'a Pattern) -> impl Iterator<Item = Object<'a>> {
    let all =
        report.ias().flat_map(|(process, ia)| of_ia(process, ia)).chain(report.ports.iter().map(of_port));
    all.map(|mut object| {
        object.readings.retain(|reading| pattern.selects(&reading.name, reading.dapl));
        object
    })
}
