//! Each finding where it fires and, close by, where it stays quiet.

mod control;
mod requests;
mod surroundings;
mod whole;

use std::sync::Arc;

use crate::analysis::State;
use crate::fixtures::{Fixture, IA, PROCESS, ep_id};
use crate::model::*;
use crate::source::draft::edit;

const MS: u64 = 1_000_000;
const REGION_AT: u64 = 0x10_000;
const KEY: u32 = 0x77;

/// A run that is followed twice: by its differences, and by keyframes and with resets. The two must agree.
struct Lab {
    run: Fixture,
    live: State,
}

fn request(opcode: Opcode, length: u32) -> Request {
    let (address, remote_address, lkey, rkey) = (REGION_AT, REGION_AT, KEY, KEY);
    Request {
        opcode,
        length,
        sges: 1,
        signaled: true,
        address,
        remote_address,
        lkey,
        rkey,
        ..Request::default()
    }
}

impl Lab {
    /// QPs whose peers are on another host, a second into the run.
    fn new(qps: u64) -> Self {
        let mut lab = Self::of(Fixture::new(qps));
        (0..qps).for_each(|index| lab.ep(index).life.created_ns = Some(0));
        lab.pass(SECOND_NS).quiet();
        lab
    }

    fn of(run: Fixture) -> Self {
        Self { live: run.state.clone(), run }
    }

    /// Two QPs that are connected to each other, and a region of 4 KiB with these rights.
    fn pair(access: u32) -> Self {
        let mut lab = Self::new(2);
        for index in 0..2 {
            let settings = &mut lab.ep(index).settings;
            (settings.peer_gid, settings.peer_qp_num) = (settings.gid, Some(257 - index as u32));
        }
        let (id, address) = (Id(50), REGION_AT);
        let region = Mr { id, ia: IA, address, length: 4096, lkey: KEY, rkey: KEY, access, ..Mr::default() };
        lab.run.world.regions.insert(id, Arc::new(region));
        lab
    }

    fn now_ns(&self) -> u64 {
        self.run.world.time_ns
    }

    fn ep(&mut self, index: u64) -> &mut Ep {
        edit(&mut self.run.world.eps, ep_id(index)).unwrap()
    }

    fn ia(&mut self) -> &mut Ia {
        edit(&mut self.run.world.ias, IA).unwrap()
    }

    fn process(&mut self) -> &mut Process {
        edit(&mut self.run.world.processes, PROCESS).unwrap()
    }

    fn trouble(&mut self, index: u64) -> &mut QpErrors {
        self.run.activity(index).trouble.get_or_insert_default()
    }

    /// Has a request, or with none a receive, complete with `status`.
    fn fail(&mut self, index: u64, status: u32, request: Option<Request>) -> &mut Self {
        let successes = self.run.activity(index).counters.get(EpCounter::SendCompletions).unwrap();
        let (time_ns, receive, vendor_error) = (self.now_ns(), Some(request.is_none()), Some(129));
        let failure = Failure {
            time_ns,
            status: Status(status),
            request,
            receive,
            successes,
            vendor_error,
            ..Failure::default()
        };
        let trouble = self.trouble(index);
        *if status == 5 { &mut trouble.first_flush } else { &mut trouble.first_error } = Some(failure);
        self.ep(index).state = QpState::Err;
        self
    }

    fn event(&mut self, id: Id, what: EventKind) -> &mut Self {
        self.run.event(id, what);
        self
    }

    fn frame(&mut self, time_ns: u64, last: bool) -> &mut Self {
        let Fixture { world, state, events, .. } = &mut self.run;
        world.time_ns = world.time_ns.saturating_add(time_ns);
        self.live.step(&Frame { events: events.clone(), last, ..world.frame_since(&self.live.world) });
        state.step(&Frame { events: std::mem::take(events), last, ..world.keyframe() });
        state.reset();
        assert_eq!(self.live.findings(), state.findings());
        self
    }

    fn pass(&mut self, time_ns: u64) -> &mut Self {
        self.frame(time_ns, false)
    }

    /// Lets seconds pass, each after `work`.
    fn repeat(&mut self, seconds: u32, mut work: impl FnMut(&mut Self)) -> &mut Self {
        for _ in 0..seconds {
            work(self);
            self.pass(SECOND_NS);
        }
        self
    }

    /// The process exits at once, and the run ends.
    fn exit(&mut self) -> &mut Self {
        self.process().exited_ns = Some(self.now_ns().saturating_add(MS));
        self.frame(2 * MS, true)
    }

    #[track_caller]
    fn quiet(&mut self) -> &mut Self {
        assert_eq!(self.live.findings(), []);
        self
    }

    /// The one finding, whose title, summary, advice or evidence has each of `phrases`.
    #[track_caller]
    fn finds(&mut self, id: &str, phrases: &[&str]) -> &mut Self {
        let findings = self.live.findings();
        let [finding] = &findings[..] else { panic!("{findings:#?}") };
        let evidence: Vec<_> =
            crate::output::text::evidence(finding).map(|(name, value)| format!("{name}={value}")).collect();
        let title = crate::output::text::finding_title(finding);
        let text =
            format!("{title} {} {} {}", finding.summary, finding.advice, evidence.join(" ")).to_lowercase();
        assert_eq!(finding.id, id, "{text}");
        phrases
            .iter()
            .for_each(|phrase| assert!(text.contains(&phrase.to_lowercase()), "no {phrase:?} in {text}"));
        self
    }
}
