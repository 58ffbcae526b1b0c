//! The pages of IAs, queue pairs, completion queues and ports.

use rdmatrace_common::buckets::{LATENCY, SIZE};

use super::settings::{self, text};
use super::{counters, prose};
use crate::human::{self, plain};
use crate::model::*;
use crate::output::columns::{self, process_name};
use crate::output::table::{self, Row};
use crate::tui::chart;
use crate::tui::layout::{Block, Columns, Line, heading, line, span};
use crate::tui::theme;
use crate::tui::view_model::ViewModel;

const CHART_LINES: usize = 3;
const SRQS_SHOWN: usize = 16;
const EVENTS_SHOWN: usize = 10;
/// The least width of a block.
const BLOCK_WIDTH: usize = 39;

/// What every object's page has: its name, its findings, its charts, then its own blocks and its events.
struct Page<'a> {
    model: &'a ViewModel,
    id: Id,
    name: String,
    charts: [&'static str; 2],
    width: usize,
}

impl<'a> Page<'a> {
    fn new(model: &'a ViewModel, id: Id, name: String, width: usize) -> Self {
        Self { model, id, name, charts: chart::TRAFFIC, width }
    }

    fn finish<T>(self, row: &Row<T>, blocks: Block) -> Block {
        let Self { model, id, name, charts, width } = self;
        let owner =
            row.owner.map(|(process, ia)| format!("  {} on {}", process_name(process), plain(&ia.device)));
        let mut lines = vec![Line::from(vec![span(name, theme::KEY), owner.unwrap_or_default().into()])];
        for finding in model.report.findings.iter().filter(|finding| finding.subject.object == Some(id)) {
            lines.extend(prose::explain(finding, width));
            lines.push(Line::default());
        }
        lines.extend(chart::pair(&model.history, id, charts, width, CHART_LINES));
        lines.extend(blocks);
        if model.report.events.iter().any(|event| event.subject.object == Some(id)) {
            lines.push(Line::default());
            lines.extend(prose::latest_events(&model.report, Some(id), width, EVENTS_SHOWN));
        }
        lines
    }
}

fn latency(name: &str, times: &LatencyReport, width: usize) -> Block {
    let note = format!("{} {}", times.count, if times.sampled { "sampled" } else { "timed" });
    let figures = [
        ("min", times.min_ns),
        ("p50", times.p50_ns),
        ("mean", times.mean_ns),
        ("p99", times.p99_ns),
        ("max", times.max_ns),
    ];
    let figures = figures.map(|(name, ns)| format!("{name} {}", human::duration(ns)));
    let mut block = vec![heading(format!("Latency of {name}"), &note, width)];
    block.extend(human::fill(figures, "  ", width).into_iter().map(Line::from));
    block.extend(chart::histogram(&times.buckets, LATENCY, human::duration, width));
    block
}

fn histograms(ep: &EpReport, width: usize) -> Vec<Block> {
    let Some(kinds) = &ep.latency else {
        let why = if ep.ep.visible {
            "- (completions cannot be matched)"
        } else {
            "- (its verbs calls are not visible)"
        };
        return vec![vec![heading("Latency", "", width), line(why, theme::FAINT)]];
    };
    let timed = Timed::ALL.iter().filter_map(|(kind, name)| Some(latency(name, kinds.get(kind)?, width)));
    timed.collect()
}

fn sizes(ep: &EpReport, width: usize) -> Block {
    let Some(sizes) = ep.sizes.as_ref().filter(|sizes| !sizes.is_empty()) else { return Block::new() };
    [heading("Message sizes", "", width)]
        .into_iter()
        .chain(chart::histogram(sizes, SIZE, human::bytes, width))
        .collect()
}

fn queues(row: &Row<EpReport>, width: usize) -> Block {
    use columns::ep::*;
    let cell = |column: table::Column<EpReport>| text(Some((column.cell)(row)));
    let mut rows = vec![
        ("send window", cell(WINDOW)),
        ("receive depth", cell(RECV_DEPTH)),
        ("oldest post", cell(OLDEST)),
        ("packets out", cell(PACKETS_TX)),
        ("packets in", cell(PACKETS_RX)),
    ];
    rows.extend(row.it.inexact.estimates.contains_key(MEAN_LATENCY).then(|| ("mean latency", cell(MEAN))));
    rows.extend(row.it.waiting.iter().map(|it| ("waits for", Some(request(it)))));
    let statuses = row.it.trouble.iter().flat_map(|trouble| &trouble.statuses);
    rows.extend(statuses.map(|(status, count)| ("completions", Some(format!("{count} {status}")))));
    settings::list("Queues", &rows, width)
}

fn open_requests(ep: &EpReport, width: usize) -> Block {
    let requests = ep.open_requests.iter().flat_map(|it| human::wrap(&columns::ep::request(it), width));
    let title = (!ep.open_requests.is_empty()).then(|| heading("Open requests", "oldest first", width));
    title.into_iter().chain(requests.map(Line::from)).collect()
}

/// The page of a queue pair.
pub fn ep(row: &Row<EpReport>, model: &ViewModel, width: usize) -> Block {
    let (it, columns) = (row.it, Columns::new(width, BLOCK_WIDTH, 4));
    let [connection, limits] = settings::of_ep(&it.ep, columns.width);
    let mut blocks = vec![connection, open_requests(it, columns.width)];
    blocks.extend(histograms(it, columns.width));
    blocks.extend([sizes(it, columns.width), queues(row, columns.width), limits]);
    blocks.extend(counters::of(counters::TITLES, row.report, &it.counters, &it.recent, columns.width));
    let name = format!("QP {}  {} {}", it.ep.qp_num, it.ep.kind, (columns::ep::STATE.cell)(row));
    Page::new(model, it.ep.id, name, width).finish(row, columns.flow(blocks))
}

/// The page of one process's use of one device.
pub fn ia(row: &Row<IaReport>, model: &ViewModel, width: usize) -> Block {
    let (it, columns) = (row.it, Columns::new(width, BLOCK_WIDTH, 4));
    let range = |range: Option<(u64, u64)>| range.map(|(least, greatest)| format!("{least} to {greatest}"));
    let facts = [
        ("provider", it.provider.clone()),
        ("library", row.owner.and_then(|(process, _)| process.verbs_library.clone())),
        ("send windows", range(it.send_windows)),
        ("recv depths", range(it.recv_depths)),
    ];
    let (report, each) = (row.report, columns.width);
    let mut lists = vec![
        counters::of(["Own counters", "More of its own"], report, &it.counters, &it.recent, each),
        counters::of(["All its EPs", "More of its EPs"], report, &it.totals, &it.recent_totals, each),
        counters::of(
            ["All its EVDs", "More of its EVDs"],
            report,
            &it.evd_totals,
            &it.recent_evd_totals,
            each,
        ),
    ];
    for srq in it.srqs.iter().filter(|srq| srq.life.destroyed_ns.is_none()).take(SRQS_SHOWN) {
        let titles = [format!("SRQ {}", srq.number), format!("More of SRQ {}", srq.number)];
        lists.push(counters::of([&titles[0], &titles[1]], report, &srq.counters, &srq.recent, each));
    }
    let (moved, rest): (Vec<Block>, Vec<Block>) =
        lists.into_iter().map(|[moved, rest]| (moved, rest)).unzip();
    let blocks = moved.into_iter().chain([settings::list("Adapter", &facts, each)]).chain(rest);
    Page::new(model, it.id, "IA".to_owned(), width).finish(row, columns.flow(blocks))
}

/// The page of a completion queue.
pub fn evd(row: &Row<EvdReport>, model: &ViewModel, width: usize) -> Block {
    let (it, columns) = (row.it, Columns::new(width, BLOCK_WIDTH, 2));
    let eps = row.owner.into_iter().flat_map(|(_, ia)| &ia.eps);
    let users: Vec<u32> = eps
        .filter(|user| [user.ep.send_cq, user.ep.recv_cq].contains(&Some(it.id)))
        .map(|user| user.ep.qp_num)
        .collect();
    let mut named: Vec<String> = users.iter().take(12).map(u32::to_string).collect();
    named.extend((users.len() > named.len()).then(|| format!("and {} more", users.len() - named.len())));
    let facts = [
        ("size", it.size.map(|size| format!("{size} completions"))),
        ("created", settings::life(it.life)),
        ("QPs", (!named.is_empty()).then(|| named.join(" "))),
    ];
    let [moved, rest] = counters::of(counters::TITLES, row.report, &it.counters, &it.recent, columns.width);
    let blocks = [moved, settings::list("Queue", &facts, columns.width), rest];
    let page = Page::new(model, it.id, format!("CQ {}", it.number), width);
    Page { charts: ["Polls", "Completions"], ..page }.finish(row, columns.flow(blocks))
}

/// The page of a port.
pub fn port(row: &Row<PortReport>, model: &ViewModel, width: usize) -> Block {
    let port = &row.it.port;
    let longest = port.counters.keys().map(|name| human::width(name)).max().unwrap_or(0);
    let columns = Columns::new(width, (longest + 12).max(BLOCK_WIDTH), 4);
    let facts = [
        ("state", port.state.clone()),
        ("physical", port.physical_state.clone()),
        ("link layer", port.link_layer.clone()),
        ("rate", port.rate_bits_per_s.map(|bits| human::bandwidth(bits as f64 / 8.0))),
        ("MTU", port.mtu_bytes.map(|bytes| format!("{bytes} B"))),
        ("LID", text(port.lid)),
        ("firmware", port.firmware.clone()),
    ];
    let blocks = counters::of_port(row.report, row.it, columns.width).into_iter().chain([settings::list(
        "Link",
        &facts,
        columns.width,
    )]);
    Page::new(model, port.id, format!("Port {}", columns::port::name(port)), width)
        .finish(row, columns.flow(blocks))
}

/// The page of the object `id`, whatever its kind; empty if it is not listed.
pub fn of(id: Id, model: &ViewModel, width: usize) -> Block {
    let report = &model.report;
    let page =
        table::rows(report, |ia| &ia.eps).find(|row| row.it.ep.id == id).map(|row| ep(&row, model, width));
    page.or_else(|| {
        table::rows(report, |ia| &ia.evds).find(|row| row.it.id == id).map(|row| evd(&row, model, width))
    })
    .or_else(|| {
        table::rows(report, std::slice::from_ref)
            .find(|row| row.it.id == id)
            .map(|row| ia(&row, model, width))
    })
    .or_else(|| {
        table::ownerless(report, &report.ports)
            .find(|row| row.it.port.id == id)
            .map(|row| port(&row, model, width))
    })
    .unwrap_or_default()
}
