//! What a queue pair was set up with, in units that people use.

use crate::human::{self, UNKNOWN, plain};
use crate::model::*;
use crate::tui::layout::{Block, Line, heading, paragraph, span};
use crate::tui::theme;

const LABEL_WIDTH: usize = 14;

/// A heading over names and values. A value that does not fit beside its name goes below it.
pub fn list(title: &str, rows: &[(&str, Option<String>)], width: usize) -> Block {
    let mut block = vec![heading(title.to_owned(), "", width)];
    for (name, value) in rows {
        let label = span(format!("{name:LABEL_WIDTH$}"), theme::FAINT);
        let value = value.as_deref().unwrap_or(UNKNOWN);
        if value.split(' ').all(|word| LABEL_WIDTH + human::width(word) <= width) {
            block.extend(paragraph(label, value, width));
        } else {
            block.extend([Line::from(label), plain(value).into()]);
        }
    }
    block
}

/// A value that may be unknown, as text.
pub fn text(value: Option<impl ToString>) -> Option<String> {
    value.map(|value| value.to_string())
}

/// When an object was created and destroyed.
pub fn life(life: Life) -> Option<String> {
    let created =
        life.created_ns.map_or("before tracing".to_owned(), |ns| format!("at {}", human::moment(ns)));
    let destroyed = life.destroyed_ns.map(|ns| format!(", destroyed at {}", human::moment(ns)));
    Some(created + &destroyed.unwrap_or_default())
}

fn access(flags: u32) -> String {
    let rights = [(2, "write"), (4, "read"), (8, "atomic")].into_iter().filter(|(bit, _)| flags & bit != 0);
    rights
        .map(|(_, right)| right.to_owned())
        .reduce(|all, right| format!("{all}, {right}"))
        .unwrap_or("nothing".to_owned())
}

/// The connection and the limits of `ep`.
pub fn of_ep(ep: &Ep, width: usize) -> [Block; 2] {
    let settings = &ep.settings;
    let coded = |code: Option<u8>, meaning: Option<u64>| {
        code.map(|code| format!("{} ({code})", meaning.map_or("for ever".to_owned(), human::duration)))
    };
    let lid = settings.lid.filter(|lid| *lid != 0).map(|lid| format!("lid {lid}"));
    let local = settings.address.clone().or_else(|| text(settings.gid.map(|gid| gid.to_canonical()))).or(lid);
    let gid_type = settings.gid_type.as_ref().map(|kind| format!(" ({kind})")).unwrap_or_default();
    let connection = [
        ("local", local),
        ("peer", settings.peer()),
        ("peer QP", text(settings.peer_qp_num)),
        ("port", text(settings.port)),
        ("GID index", settings.gid_index.map(|index| format!("{index}{gid_type}"))),
        ("path MTU", settings.path_mtu_bytes.map(|bytes| format!("{bytes} B"))),
        ("traffic class", settings.traffic_class.map(|class| format!("{class} (DSCP {})", class >> 2))),
        ("service level", text(settings.service_level)),
        ("ACK timeout", coded(settings.timeout, settings.ack_timeout_ns())),
        ("retries", text(settings.retry_cnt)),
        (
            "RNR retries",
            settings
                .rnr_retry
                .map(|count| if count == 7 { "for ever (7)".to_owned() } else { count.to_string() }),
        ),
        ("RNR delay", coded(settings.min_rnr_timer, settings.rnr_delay_ns())),
        ("peer may", settings.access.map(access)),
    ];
    let limits = [
        ("send queue", ep.limits.map(|it| format!("{} requests, {} SGE", it.max_send_wr, it.max_send_sge))),
        (
            "receive queue",
            match ep.srq {
                Some(_) => text(Some("shared")),
                None => ep.limits.map(|it| format!("{} buffers, {} SGE", it.max_recv_wr, it.max_recv_sge)),
            },
        ),
        ("inline data", ep.limits.map(|it| format!("{} B", it.max_inline_bytes))),
        ("signaled", text(ep.limits.map(|it| if it.sq_sig_all { "every request" } else { "by request" }))),
        (
            "reads at once",
            settings
                .max_rd_atomic
                .zip(settings.max_dest_rd_atomic)
                .map(|(out, back)| format!("{out} out, {back} in")),
        ),
        ("created", life(ep.life)),
    ];
    [list("Connection", &connection, width), list("Limits", &limits, width)]
}
