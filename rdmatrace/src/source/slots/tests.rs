//! Control calls and slots reach the tracer by different ways, and so in any order. These scripts play those orders.

use rdmatrace_common::tables::{Key, Qp};
use rdmatrace_common::verbs;
use zerocopy::FromZeros;

use super::read;
use super::unknowns::Unknowns;
use crate::model::{EpCounter, EpValues, Id, Process};
use crate::source::control::objects::Objects;
use crate::source::draft::Draft;

const PID: u32 = 42;
const CONTEXT: u64 = 0x1000;
const ADDRESS: u64 = 0x2000;
const KEY: Key = Key { address: CONTEXT, number: 7, pid: PID };

/// One process, in which every QP has the same address and number.
struct Script {
    draft: Draft,
    objects: Objects,
}

fn ibv_qp() -> verbs::Qp {
    verbs::Qp { context: CONTEXT, qp_num: KEY.number, qp_type: 2, ..FromZeros::new_zeroed() }
}

/// The slot `id`, taken at `born_ns`, which has counted `writes`.
fn slot(id: u64, born_ns: u64, writes: u64) -> Qp {
    let slot = Qp::new_zeroed();
    slot.identity.begin(id, KEY, false);
    slot.identity.born_ns.set(born_ns);
    slot.cell(EpCounter::PostWrite).set(writes);
    slot
}

impl Script {
    fn new() -> Self {
        let mut draft = Draft::default();
        draft.blank_ep = EpValues::ZERO;
        let mut objects = Objects::new(draft.add_process(Process::default()), PID);
        objects.open(&mut draft, CONTEXT, "mlx5_0", None, false);
        Self { draft, objects }
    }

    /// The call that began to create a QP at `time_ns` is taken in.
    fn create(&mut self, time_ns: u64) -> Id {
        self.objects.add_qp(&mut self.draft, ADDRESS, &ibv_qp(), time_ns).unwrap()
    }

    fn destroy(&mut self, time_ns: u64) -> Id {
        self.objects.destroy(&mut self.draft, KEY, time_ns).unwrap().id
    }

    fn find_in_memory(&mut self) -> Option<Id> {
        self.objects.adopt_qp(&mut self.draft, ADDRESS, &ibv_qp(), false)
    }

    /// Reads `slot`, when every call that returned before `answered_ns` is taken in. Tells whether it may be freed.
    fn read(&mut self, slot: &Qp, answered_ns: u64) -> bool {
        self.objects.answered_ns = answered_ns;
        read::qp(&mut self.objects, &mut self.draft, slot, &Unknowns::default(), |_, _| None)
    }

    fn writes(&self, id: Id) -> Option<u64> {
        self.draft.world.activity[&id].counters.get(EpCounter::PostWrite)
    }
}

#[test]
fn two_qps_with_one_number_between_two_readings_keep_their_own_counts() {
    let slots = [slot(1, 11, 5), slot(2, 31, 9)];
    for order in [[0, 1], [1, 0]] {
        let mut script = Script::new();
        let first = script.create(10);
        script.destroy(20);
        let second = script.create(30);
        assert_eq!(order.map(|index| script.read(&slots[index], 40)), order.map(|index| index == 0));
        assert_eq!([first, second].map(|id| script.writes(id)), [Some(5), Some(9)]);
    }
}

#[test]
fn a_slot_whose_creation_is_still_to_be_heard_of_is_not_taken_for_its_predecessors() {
    let mut script = Script::new();
    let (first, newer) = (script.create(10), slot(2, 31, 9));
    assert!(!script.read(&newer, 15));
    assert_eq!(script.writes(first), Some(0));
    script.destroy(20);
    let second = script.create(30);
    assert!(!script.read(&newer, 40));
    assert_eq!([first, second].map(|id| script.writes(id)), [Some(0), Some(9)]);
}

#[test]
fn a_destruction_that_is_overtaken_by_the_next_creation_ends_the_older_qp() {
    let mut script = Script::new();
    let (first, second) = (script.create(10), script.create(30));
    assert_eq!(script.destroy(35), first);
    assert!(script.read(&slot(1, 11, 5), 40) && !script.read(&slot(2, 31, 9), 40));
    assert_eq!([first, second].map(|id| script.writes(id)), [Some(5), Some(9)]);
}

#[test]
fn a_slot_is_read_once_more_after_its_qp_is_destroyed() {
    let mut script = Script::new();
    let id = script.create(10);
    assert!(!script.read(&slot(1, 11, 5), 15));
    script.destroy(20);
    assert!(script.read(&slot(1, 11, 6), 25));
    assert_eq!(script.writes(id), Some(6));
}

#[test]
fn the_remains_of_a_qp_in_memory_are_not_listed_beside_a_real_one() {
    let mut script = Script::new();
    let remains = script.find_in_memory().unwrap();
    assert!(script.draft.world.eps[&remains].unconfirmed);
    let real = script.create(10);
    assert_eq!(script.find_in_memory(), Some(real));
    script.destroy(20);
    assert_eq!(script.find_in_memory(), None);
    assert_eq!(script.draft.world.eps.keys().collect::<Vec<_>>(), [&real]);
}
