//! Turns a QP's slot into what it did, with null for whatever the slot cannot vouch for.

use std::collections::BTreeMap;

use rdmatrace_common::buckets::SIZE;
use rdmatrace_common::count::{is_written, piece_of};
use rdmatrace_common::request::{self, WrBits};
use rdmatrace_common::tables::{self, MAX_RING, Qp, Timing, signaling};
use rdmatrace_common::verbs::{GRH_BYTES, opcode};
use rdmatrace_common::word::Word;

use crate::model::EpCounter::{self, *};
use crate::model::*;

/// The counters of the data path, which a slot has.
const COUNTED: &[EpCounter] = EpCounter::ALL.split_at(Flushes as usize + 1).0;
/// What a receive's kind and length decide.
const RECEIVED: [EpCounter; 8] =
    [Recv, RecvBytes, RecvImm, RecvImmBytes, RecvRdmaImm, RecvRdmaImmBytes, RecvUd, RecvUdBytes];

/// Turns readings of the monotonic clock into time since counting began.
#[derive(Clone, Copy)]
pub struct Clock {
    pub start_ns: u64,
}

impl Clock {
    fn moment(self, monotonic_ns: u64) -> u64 {
        monotonic_ns.saturating_sub(self.start_ns)
    }

    fn request(self, slot: &Qp, request: request::Request) -> Request {
        let shape = request.shape;
        Request {
            posted_ns: self.moment(request.stamp_ns),
            opcode: u32::from(shape.opcode()).into(),
            found: false,
            wr_id: Some(request.wr_id),
            length: shape.bytes() as u32,
            sges: shape.sges() as u32,
            signaled: is_signaled(slot, shape),
            inline: shape.has(WrBits::INLINE),
            address: request.address,
            lkey: request.keys as u32,
            remote_address: request.remote_address,
            rkey: (request.keys >> 32) as u32,
        }
    }
}

fn is_signaled(slot: &Qp, shape: WrBits) -> bool {
    shape.has(WrBits::SIGNALED) || slot.signaling.get() == signaling::ALL
}

/// The counts other than zero in words that hold two each, by index, given those of the last reading.
fn unpack(words: &[Word], before: impl ExactSizeIterator<Item = (u8, u64)>) -> Vec<(u8, u64)> {
    let (mut counts, mut before) = (Vec::with_capacity(before.len() + 2), before.peekable());
    for (word, index) in words.iter().map(Word::get).zip((0..).step_by(2)) {
        let [low, high] =
            [index, index + 1].map(|index| before.next_if(|old| old.0 == index).map_or(0, |old| old.1));
        if word != 0 {
            let gained = word.wrapping_sub(low.wrapping_add(high << 32));
            let both = [(index, low + (gained & 0xffff_ffff)), (index + 1, high + (gained >> 32))];
            counts.extend(both.into_iter().filter(|(_, count)| *count > 0));
        }
    }
    counts
}

/// The least and greatest capacity of the receives that were posted.
pub fn capacity_bytes(slot: &Qp) -> Option<(u32, u32)> {
    slot.recv_least.is_set().then(|| (!slot.recv_least.get() as u32, slot.recv_greatest.get() as u32))
}

/// What `ep` has done by `slot`. `old` is the reading before, and has what other sources know.
pub fn read(clock: Clock, slot: &Qp, ep: &Ep, old: &EpActivity, is_gone: bool) -> EpActivity {
    let is_sure = slot.is_matched(is_gone);
    let latency = |((kind, _), timing): (&(Timed, &str), &Timing)| {
        let before =
            || old.latency.iter().find_map(|old| old.get(kind)).map_or(&[][..], |old| &old.buckets.0);
        let latency = || Latency {
            buckets: Histogram(unpack(&timing.buckets, before().iter().copied())),
            total_ns: timing.total_ns.get(),
            min_ns: !timing.least_ns.get(),
            max_ns: timing.greatest_ns.get(),
            first_ns: clock.moment(timing.first_ns.get()),
            last_ns: clock.moment(timing.last_ns.get()),
            sampled: slot.sampled.is_set(),
        };
        timing.last_ns.is_set().then(|| (*kind, latency()))
    };
    EpActivity {
        id: old.id,
        counters: counters(slot, ep, old.counters, is_sure),
        packets: old.packets,
        sizes: Histogram::of(slot.cells[..SIZE.len].iter().map(Word::get)),
        latency: is_sure
            .then(|| Timed::ALL.iter().zip(&slot.timings).filter_map(latency).collect::<BTreeMap<_, _>>()),
        oldest_ns: (is_sure && slot.head.get() > slot.tail.get()).then(|| clock.moment(slot.oldest_ns.get())),
        waiting: None,
        waiting_is_done: None,
        open_requests: Vec::new(),
        queued_ns: None,
        recv_capacity_bytes: capacity_bytes(slot),
        trouble: trouble(clock, slot, old.trouble.as_deref()).map(Box::new),
    }
}

fn counters(slot: &Qp, ep: &Ep, mut values: EpValues, is_sure: bool) -> EpValues {
    COUNTED.iter().for_each(|counter| values.set(*counter, Some(slot.cell(*counter).get())));
    let cell = |counter| slot.cell(counter).get();
    let posts = slot.posts();
    values.set(Posts, Some(posts));
    // What was learnt of a QP's signaling stands only while its completions fit its requests.
    match slot.signaling.get() {
        _ if cell(PostSignaled) == posts => {}
        _ if slot.identity.late.is_set() && !is_sure => values.doubt(&[PostSignaled]),
        signaling::ALL => values.set(PostSignaled, Some(posts)),
        signaling::UNKNOWN => values.doubt(&[PostSignaled]),
        _ => {}
    }
    if ep.kind == QpType::Ud {
        let datagrams = cell(Recv).saturating_add(cell(RecvImm));
        let payload = cell(RecvBytes)
            .saturating_add(cell(RecvImmBytes))
            .saturating_sub(datagrams.saturating_mul(GRH_BYTES));
        [PostSend, PostSendBytes]
            .into_iter()
            .chain(RECEIVED)
            .for_each(|counter| values.set(counter, Some(0)));
        let moved = [
            (PostSendUd, cell(PostSend)),
            (PostSendUdBytes, cell(PostSendBytes)),
            (RecvUd, datagrams),
            (RecvUdBytes, payload),
        ];
        moved.into_iter().for_each(|(counter, value)| values.set(counter, Some(value)));
    }
    let is_late = slot.identity.late.is_set();
    // A QP that has posted nothing since we came may be stuck on what it posted before.
    let knows_window = is_sure && (!is_late || posts > 0);
    let (window, depth) = (slot.head.get().saturating_sub(slot.tail.get()), slot.recv_depth());
    values.set(SendWindow, knows_window.then_some(window));
    values.set(
        SendWindowMax,
        Known::from(knows_window.then_some(slot.window_max.get())).whole_if(!slot.agreements.is_set()),
    );
    values.set(RecvDepth, (!is_late).then_some(depth));
    values.set(RecvDepthMax, (!is_late).then_some(slot.recv_depth_max.get()));
    values
}

fn trouble(clock: Clock, slot: &Qp, old: Option<&QpErrors>) -> Option<QpErrors> {
    let is_sure = slot.is_matched(false);
    let failure = |failure: &tables::Failure| {
        let request = Some(failure.request.get()).filter(|request| request.shape.has(WrBits::PRESENT));
        let all_sends_seen = is_sure && !slot.identity.late.is_set();
        failure.time_ns.is_set().then(|| Failure {
            time_ns: clock.moment(failure.time_ns.get()),
            status: Status(failure.status.get() as u32),
            vendor_error: failure.vendor_error.get().checked_sub(1).map(|error| error as u32),
            found: false,
            wr_id: Some(failure.request.wr_id.get()),
            receive: if request.is_some() { Some(false) } else { all_sends_seen.then_some(true) },
            request: request.map(|request| clock.request(slot, request)),
            ambiguous: failure.ambiguous.is_set(),
            successes: failure.successes.get(),
        })
    };
    let refusal = |refusal: &tables::Refusal| {
        let (request, depth) = (refusal.request.get(), refusal.depth.get());
        let (is_known, accepted) = match request.shape.opcode() {
            opcode::RECV => (!slot.identity.late.is_set(), slot.cell(PostRecv).get()),
            _ => (is_sure, slot.posts()),
        };
        refusal.errno.is_set().then(|| Refusal {
            errno: Errno(refusal.errno.get() as i32),
            request: clock.request(slot, request),
            depth: is_known.then_some(depth as u32),
            batch: refusal.batch.get() as u32,
            signaled: (is_known && request.shape.opcode() != opcode::RECV).then_some((depth >> 32) as u32),
            accepted_since: accepted.saturating_sub(refusal.accepted.get()),
        })
    };
    let before =
        old.map_or(&[][..], |old| &old.statuses).iter().map(|(status, count)| (status.0 as u8, *count));
    let ([first_error, first_flush], [first_refusal, last_refusal]) =
        (slot.failures.each_ref().map(failure), slot.refusals.each_ref().map(refusal));
    first_error.or(first_flush).map(drop).or(last_refusal.map(drop))?;
    let statuses = unpack(&slot.statuses, before)
        .into_iter()
        .map(|(status, count)| (Status(status.into()), count))
        .collect();
    Some(QpErrors { statuses, first_error, first_flush, first_refusal, last_refusal })
}

/// The oldest signaled request that has no completion. `ring` reads the place of a sequence number in a piece of the slot's ring.
pub fn waiting(
    clock: Clock,
    slot: &Qp,
    mut ring: impl FnMut(u64, u64) -> Option<request::Request>,
) -> Option<Request> {
    let outstanding = (slot.tail.get()..slot.head.get()).take(MAX_RING as usize).map_while(|seq| {
        ring(piece_of(seq, slot.ring_len.get()), seq).filter(|request| is_written(request.shape, seq))
    });
    let mut due =
        outstanding.filter(|request| is_signaled(slot, request.shape) && !request.shape.has(WrBits::DONE));
    slot.is_matched(false).then(|| due.next())?.map(|request| clock.request(slot, request))
}

/// Makes null what depends on the kind and length of each receive.
pub fn forget_receive_kinds(activity: &mut EpActivity) {
    RECEIVED.into_iter().for_each(|counter| activity.counters.set(counter, None));
}

/// Makes null what depends on every receive having been seen posted.
pub fn forget_receive_depth(activity: &mut EpActivity) {
    [RecvDepth, RecvDepthMax].into_iter().for_each(|counter| activity.counters.set(counter, None));
}

/// Makes null what depends on the completions of the receive queue.
pub fn forget_receives(activity: &mut EpActivity) {
    forget_receive_kinds(activity);
    forget_receive_depth(activity);
    [RecvCompletions, CompletionErrors, Flushes]
        .into_iter()
        .for_each(|counter| activity.counters.set(counter, None));
}

/// Makes null what depends on the completions of the send queue.
pub fn forget_sends(activity: &mut EpActivity) {
    [SendCompletions, CompletionErrors, Flushes, SendWindow, SendWindowMax]
        .into_iter()
        .for_each(|counter| activity.counters.set(counter, None));
    (activity.latency, activity.oldest_ns, activity.waiting) = (None, None, None);
    let refusals = activity
        .trouble
        .iter_mut()
        .flat_map(|trouble| [&mut trouble.first_refusal, &mut trouble.last_refusal]);
    refusals.flatten().for_each(|refusal| (refusal.depth, refusal.signaled) = (None, None));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_carry_between_two_counts_in_a_word_is_undone() {
        let before = [u64::from(u32::MAX) - 1, 7];
        let word = Word::new(before[0] + (before[1] << 32) + 5 + (2 << 32));
        assert_eq!(
            unpack(&[word], [(0, before[0]), (1, before[1])].into_iter()),
            [(0, before[0] + 5), (1, 9)]
        );
    }
}
