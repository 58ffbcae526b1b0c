//! Follows one of the kernel's QPs from dump to dump, and keeps its EP up to date.

use std::net::SocketAddr;
use std::ops::Range;

use super::psn::{Load, Psns};
use crate::model::{Ep, EpCounter, Id, Packets, QpSettings, QpState, QpType};
use crate::source::draft::{Draft, edit};
use crate::source::netlink::{Owner, Qp};

/// A QP that sends without a counted post does so in this many dumps before it is taken to bypass the verbs calls.
const UNEXPLAINED_DUMPS: u32 = 3;
/// After a late attach it must also go on for this long, as requests from before may still be draining.
const BACKLOG_NS: u64 = 5_000_000_000;
/// A change of state bears the time at which its call began, and may take this long to reach the card.
const CALL_NS: u64 = 50_000_000;

/// When a dump began and ended, since counting began.
pub type Span = Range<u64>;

/// What is remembered of one QP.
#[derive(Debug, Default)]
pub struct Track {
    /// None while it waits for the verbs source to list it.
    pub ep: Option<Id>,
    /// Whether we listed it.
    pub listed: bool,
    /// When the frame was made that first found it unlisted.
    pub unlisted_ns: Option<u64>,
    pub owner: Option<Owner>,
    pub pd: Option<u32>,
    pub port: Option<u8>,
    /// The number of the latest dump that had it.
    pub dump: u64,
    pub psns: Psns,
    /// Its state in the dump before, and when that dump began.
    before: Option<(QpState, u64)>,
    /// How many dumps have found it sending, and when the first and the latest did.
    sending: Option<(u32, Span)>,
}

impl Track {
    /// The track of a QP that is new to us.
    pub fn of(qp: &Qp) -> Self {
        Self { owner: qp.owner.clone(), pd: qp.pd, ..Self::default() }
    }

    /// Lists `qp` as an EP of `ia` whose verbs calls nobody sees.
    pub fn list(&mut self, draft: &mut Draft, ia: Id, qp: &Qp) {
        // The reading of the queues may have listed it.
        let listed = draft
            .ep(ia, qp.qp_num)
            .filter(|ep| ep.queues_read && ep.life.destroyed_ns.is_none())
            .map(|ep| ep.id);
        let id = listed.unwrap_or_else(|| {
            draft.add_unseen_ep(Ep { ia, qp_num: qp.qp_num, kind: qp.kind, ..Ep::default() })
        });
        (self.ep, self.listed) = (Some(id), true);
    }

    /// Whether its EP has no source but us.
    pub fn is_ours(&self, ep: &Ep) -> bool {
        self.listed && !ep.visible
    }

    /// Takes in what a dump says of it. `is_new` if it may be younger than the dump before.
    pub fn update(
        &mut self,
        draft: &mut Draft,
        qp: &Qp,
        span: &Span,
        is_new: bool,
        load: &Load,
    ) -> Option<()> {
        let ep = draft.world.eps.get(&self.ep?)?;
        let before = self.before.replace((qp.state, span.start));
        let (id, is_ours) = (ep.id, self.is_ours(ep));
        let lag_ns = if is_ours { 0 } else { CALL_NS };
        let is_reset_since = |moment| ep.reset_ns.is_some_and(|reset_ns| reset_ns + lag_ns >= moment);
        let is_new = before.map_or(is_new, |(_, before_ns)| is_reset_since(before_ns));
        let sent = self.psns.sent();
        self.psns.read(qp, span.end, is_new, load);
        if self.psns.sent() > sent {
            let (dumps, during) = self.sending.get_or_insert((0, span.clone()));
            (*dumps, during.end) = (*dumps + 1, span.end);
        }
        self.port = qp.port;

        if ep.life.destroyed_ns.is_some() || is_reset_since(span.start) {
            return None;
        }
        // A change that the program asked for is told by the probe on its call, which may be a moment behind the dump.
        let is_news = ep.state_ns.is_none_or(|state_ns| state_ns + lag_ns <= span.start)
            && (is_ours
                || ep.state == QpState::Unknown
                || matches!(qp.state, QpState::Err | QpState::Sqe)
                || before.is_some_and(|(state, _)| state == qp.state));
        let settings = settings(&ep.settings, qp, is_ours);
        if settings != ep.settings || ep.kind == QpType::Unknown || ep.unconfirmed {
            let ep = edit(&mut draft.world.eps, id)?;
            (ep.settings, ep.kind, ep.unconfirmed) = (settings, qp.kind, false);
        }
        if is_news {
            draft.set_state(span.end, id, qp.state, false);
        }
        Some(())
    }

    /// Whether its EP keeps sending although no post has been counted.
    pub fn bypasses_verbs(&self, draft: &Draft) -> bool {
        let unexplained = || {
            let (dumps, during) = self.sending.as_ref()?;
            let (ep, activity) = (draft.world.eps.get(&self.ep?)?, draft.world.activity.get(&self.ep?)?);
            let completions = activity.counters.get(EpCounter::SendCompletions).unwrap_or(0);
            let is_silent =
                activity.counters.posts().best().map_or(!ep.visible, |posts| posts == 0) && completions == 0;
            let may_be_backlog = ep.life.created_ns.is_none() && during.end - during.start < BACKLOG_NS;
            Some(
                matches!(ep.kind, QpType::Rc | QpType::Uc)
                    && !ep.queues_read
                    && is_silent
                    && *dumps >= UNEXPLAINED_DUMPS
                    && !may_be_backlog,
            )
        };
        unexplained().unwrap_or(false)
    }

    /// Gives its EP these packet counts.
    pub fn publish(&self, draft: &mut Draft, packets: Packets) -> Option<()> {
        if draft.world.activity.get(&self.ep?)?.packets != Some(packets) {
            edit(&mut draft.world.activity, self.ep?)?.packets = Some(packets);
        }
        Some(())
    }
}

/// `known` with what the kernel adds. What another source saw being set is newer than a dump, and stays.
fn settings(known: &QpSettings, qp: &Qp, is_ours: bool) -> QpSettings {
    fn merge<T>(known: &mut Option<T>, found: Option<T>, is_ours: bool) {
        if found.is_some() && (is_ours || known.is_none()) {
            *known = found;
        }
    }
    let mut settings = known.clone();
    let is_connected = !matches!(qp.state, QpState::Reset | QpState::Init);
    merge(&mut settings.port, qp.port, is_ours);
    merge(&mut settings.peer_qp_num, qp.peer_qp_num.filter(|_| is_connected), is_ours);
    if let Some(addresses) = qp.addresses.as_deref().filter(|_| known.peer_address.is_none()) {
        [settings.address, settings.peer_address] = addresses.each_ref().map(SocketAddr::to_string).map(Some);
    }
    settings
}
