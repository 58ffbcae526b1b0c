//! What busy objects gained in one frame, as a table with a column per number.
//!
//! Whole objects would repeat every name and every leading digit in every frame. An object that a table cannot
//! restore exactly is left out of it and written whole, so a new field of the model is never lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdmatrace_common::catalogue::Class;

use super::buckets;
use crate::model::{
    Counter, EpActivity, EpCounter, Evd, EvdCounter, Histogram, Id, Known, Latency, Table, Timed, Values,
};

/// Columns of numbers by name, all as long as the one named `id`. A column in which nothing changed is left out.
pub type Numbers = BTreeMap<String, Vec<Option<u64>>>;
/// Columns of packed histograms by name: a word per row, with a space between two.
pub type Words = BTreeMap<String, String>;

const ID: &str = "id";

/// What a cell says of its number.
#[derive(Clone, Copy)]
pub enum Cell {
    /// How much it rose; null while it is unknown.
    Rise,
    /// How much it fell.
    Fall,
    /// The number itself.
    Level,
    /// How long before the frame that moment was.
    Age,
}

impl Cell {
    fn of(counter: impl Counter) -> Self {
        if counter.definition().class == Class::Level { Self::Level } else { Self::Rise }
    }

    fn write(self, before: Option<u64>, now: Option<u64>, time_ns: u64) -> Option<u64> {
        match self {
            Self::Rise => now?.checked_sub(before?),
            Self::Fall => before?.checked_sub(now?),
            Self::Level => now,
            Self::Age => time_ns.checked_sub(now?),
        }
    }

    fn read(self, before: Option<u64>, cell: Option<u64>, time_ns: u64) -> Option<u64> {
        match self {
            Self::Rise => before?.checked_add(cell?),
            Self::Fall => before?.checked_sub(cell?),
            Self::Level => cell,
            Self::Age => time_ns.checked_sub(cell?),
        }
    }
}

/// An object whose numbers change all the time.
pub trait Busy: Clone + PartialEq {
    /// Names one of its numbers.
    type Number: Copy;

    fn id(&self) -> Id;
    /// Its columns.
    fn numbers() -> Vec<(String, Self::Number, Cell)>;
    fn get(&self, number: Self::Number) -> Option<u64>;
    fn set(&mut self, number: Self::Number, value: Option<u64>);

    /// The names of its histograms.
    fn histograms() -> Vec<&'static str> {
        Vec::new()
    }
    /// The histogram at that place among the names.
    fn histogram(&self, _place: usize) -> Option<&Histogram> {
        None
    }
    /// The same, to change.
    fn histogram_mut(&mut self, _place: usize) -> Option<&mut Histogram> {
        None
    }
}

impl Busy for Evd {
    type Number = EvdCounter;

    fn id(&self) -> Id {
        self.id
    }

    fn numbers() -> Vec<(String, EvdCounter, Cell)> {
        counter_columns(|counter| counter).collect()
    }

    fn get(&self, counter: EvdCounter) -> Option<u64> {
        self.counters.known(counter).best()
    }

    fn set(&mut self, counter: EvdCounter, value: Option<u64>) {
        set_number(&mut self.counters, counter, value);
    }
}

/// Gives `counter` another number, which is as well known as the one before, or exact if there was none.
fn set_number<C: Counter, const N: usize>(values: &mut Values<C, N>, counter: C, number: Option<u64>) {
    match (values.known(counter), number) {
        (before, Some(value)) if before != Known::UNKNOWN => values.set(counter, Known { value, ..before }),
        _ => values.set(counter, number),
    }
}

fn counter_columns<C: Counter, N>(number: fn(C) -> N) -> impl Iterator<Item = (String, N, Cell)> {
    C::ALL
        .iter()
        .map(move |&counter| (counter.definition().name.to_owned(), number(counter), Cell::of(counter)))
}

/// A number of a QP's activity.
#[derive(Clone, Copy)]
pub enum EpNumber {
    Counter(EpCounter),
    PacketsTx,
    PacketsRx,
    RateTx,
    RateRx,
    Oldest,
    Queued,
    Total(Timed),
    Min(Timed),
    Max(Timed),
    Last(Timed),
}

impl Busy for EpActivity {
    type Number = EpNumber;

    fn id(&self) -> Id {
        self.id
    }

    fn numbers() -> Vec<(String, EpNumber, Cell)> {
        let own = [
            ("packets_tx".to_owned(), EpNumber::PacketsTx, Cell::Rise),
            ("packets_rx".to_owned(), EpNumber::PacketsRx, Cell::Rise),
            ("packets_tx_per_s".to_owned(), EpNumber::RateTx, Cell::Level),
            ("packets_rx_per_s".to_owned(), EpNumber::RateRx, Cell::Level),
            ("oldest_age_ns".to_owned(), EpNumber::Oldest, Cell::Age),
            ("queued_ns".to_owned(), EpNumber::Queued, Cell::Rise),
        ];
        let timing = Timed::ALL.into_iter().flat_map(|(kind, name)| {
            [
                (format!("{name}_total_ns"), EpNumber::Total(kind), Cell::Rise),
                (format!("{name}_min_fall_ns"), EpNumber::Min(kind), Cell::Fall),
                (format!("{name}_max_rise_ns"), EpNumber::Max(kind), Cell::Rise),
                (format!("{name}_last_age_ns"), EpNumber::Last(kind), Cell::Age),
            ]
        });
        counter_columns(EpNumber::Counter).chain(own).chain(timing).collect()
    }

    #[inline]
    fn get(&self, number: EpNumber) -> Option<u64> {
        let latency = |kind| self.latency.as_ref()?.get(&kind);
        match number {
            EpNumber::Counter(counter) => self.counters.known(counter).best(),
            EpNumber::Queued => self.queued_ns,
            EpNumber::PacketsTx => self.packets?.tx,
            EpNumber::PacketsRx => self.packets?.rx,
            EpNumber::RateTx => self.packets?.tx_per_s,
            EpNumber::RateRx => self.packets?.rx_per_s,
            EpNumber::Oldest => self.oldest_ns,
            EpNumber::Total(kind) => Some(latency(kind)?.total_ns),
            EpNumber::Min(kind) => Some(latency(kind)?.min_ns),
            EpNumber::Max(kind) => Some(latency(kind)?.max_ns),
            EpNumber::Last(kind) => Some(latency(kind)?.last_ns),
        }
    }

    #[inline]
    fn set(&mut self, number: EpNumber, value: Option<u64>) {
        let (kind, field): (Timed, fn(&mut Latency) -> &mut u64) = match number {
            EpNumber::Counter(counter) => return set_number(&mut self.counters, counter, value),
            EpNumber::Queued => return self.queued_ns = value,
            EpNumber::PacketsTx => return self.packets.iter_mut().for_each(|packets| packets.tx = value),
            EpNumber::PacketsRx => return self.packets.iter_mut().for_each(|packets| packets.rx = value),
            EpNumber::RateTx => return self.packets.iter_mut().for_each(|packets| packets.tx_per_s = value),
            EpNumber::RateRx => return self.packets.iter_mut().for_each(|packets| packets.rx_per_s = value),
            EpNumber::Oldest => return self.oldest_ns = value,
            EpNumber::Total(kind) => (kind, |latency| &mut latency.total_ns),
            EpNumber::Min(kind) => (kind, |latency| &mut latency.min_ns),
            EpNumber::Max(kind) => (kind, |latency| &mut latency.max_ns),
            EpNumber::Last(kind) => (kind, |latency| &mut latency.last_ns),
        };
        if let (Some(latency), Some(value)) =
            (self.latency.as_mut().and_then(|all| all.get_mut(&kind)), value)
        {
            *field(latency) = value;
        }
    }

    fn histograms() -> Vec<&'static str> {
        Timed::ALL.iter().map(|(_, name)| *name).chain(["size"]).collect()
    }

    fn histogram(&self, place: usize) -> Option<&Histogram> {
        match Timed::ALL.get(place) {
            Some((kind, _)) => Some(&self.latency.as_ref()?.get(kind)?.buckets),
            None => Some(&self.sizes),
        }
    }

    fn histogram_mut(&mut self, place: usize) -> Option<&mut Histogram> {
        match Timed::ALL.get(place) {
            Some((kind, _)) => Some(&mut self.latency.as_mut()?.get_mut(kind)?.buckets),
            None => Some(&mut self.sizes),
        }
    }
}

/// The column of numbers that says how many values the histogram `name` gained.
fn count_column(name: &str) -> String {
    format!("{name}_count")
}

fn tabulate<T: Busy>(rows: &[(&T, &T)], time_ns: u64) -> (Numbers, Words) {
    let (mut numbers, mut words) = (Numbers::new(), Words::new());
    if !rows.is_empty() {
        numbers.insert(ID.to_owned(), rows.iter().map(|(_, now)| Some(now.id().0)).collect());
    }
    for (name, number, cell) in T::numbers() {
        if rows.iter().any(|(before, now)| before.get(number) != now.get(number)) {
            let cells =
                rows.iter().map(|(before, now)| cell.write(before.get(number), now.get(number), time_ns));
            numbers.insert(name, cells.collect());
        }
    }
    for (place, name) in T::histograms().into_iter().enumerate() {
        let (mut counts, mut column) = (Vec::new(), String::new());
        for (before, now) in rows {
            let pair = before.histogram(place).zip(now.histogram(place));
            // A histogram that lost values has no word, and one that could not be unpacked would spoil the table.
            let pair =
                pair.filter(|(before, now)| before.0.iter().all(|(index, held)| now.count(*index) >= *held));
            let count = pair.map_or(0, |(before, now)| now.total().saturating_sub(before.total()));
            if let Some((before, now)) = pair.filter(|_| count > 0) {
                buckets::pack(&mut column, before, now, count);
            }
            column.push(' ');
            counts.push(Some(count));
        }
        if counts.iter().any(|count| *count != Some(0)) {
            column.pop();
            numbers.insert(count_column(name), counts);
            words.insert(name.to_owned(), column);
        }
    }
    (numbers, words)
}

/// Moves those of `objects` that a table restores exactly into one. `known` holds them as they were a frame ago.
pub fn pack<T: Busy>(objects: &mut Vec<Arc<T>>, known: &Table<T>, time_ns: u64) -> (Numbers, Words) {
    let mut rows: Vec<(&T, &T)> =
        objects.iter().filter_map(|now| Some((&**known.get(&now.id())?, &**now))).collect();
    // Leaving a row out can drop a column, but only one in which the other rows did not change.
    let mut table = tabulate(&rows, time_ns);
    let restored = unpack(&table.0, &table.1, known, time_ns).unwrap_or_default();
    let (tried, mut restored) = (rows.len(), restored.iter());
    rows.retain(|(_, now)| restored.next().is_some_and(|restored| **restored == **now));
    if rows.len() < tried {
        table = tabulate(&rows, time_ns);
    }
    let packed: Vec<Id> = rows.iter().map(|(_, now)| now.id()).collect();
    objects.retain(|object| packed.binary_search(&object.id()).is_err());
    table
}

/// The objects that a table describes, or none if it does not fit those in `known`.
pub fn unpack<T: Busy>(
    numbers: &Numbers,
    words: &Words,
    known: &Table<T>,
    time_ns: u64,
) -> Option<Vec<Arc<T>>> {
    let Some(ids) = numbers.get(ID) else {
        return numbers.is_empty().then(Vec::new);
    };
    if !ids.is_sorted_by(|left, right| left < right) || numbers.values().any(|cells| cells.len() != ids.len())
    {
        return None;
    }
    let columns: Vec<_> = (T::numbers().into_iter())
        .filter_map(|(name, number, cell)| Some((number, cell, numbers.get(&name)?)))
        .collect();
    let mut histograms = Vec::new();
    for (place, name) in T::histograms().into_iter().enumerate() {
        if let Some(counts) = numbers.get(&count_column(name)) {
            histograms.push((place, counts, words.get(name)?.as_bytes().split(|byte| *byte == b' ')));
        }
    }
    let restore = |(row, id): (usize, &Option<u64>)| {
        let mut shared = Arc::clone(known.get(&Id((*id)?))?);
        let object = Arc::make_mut(&mut shared);
        for &(number, cell, cells) in &columns {
            object.set(number, cell.read(object.get(number), cells[row], time_ns));
        }
        for (place, counts, words) in &mut histograms {
            let (count, word) = (counts[row]?, words.next()?);
            if count > 0 {
                buckets::unpack(object.histogram_mut(*place)?, word, count)?;
            }
        }
        Some(shared)
    };
    ids.iter().enumerate().map(restore).collect()
}

/// Takes the counters of a table into those of its objects that are `known`, whatever those have missed.
pub fn add_counters<T: Clone, C: Counter, const N: usize>(
    numbers: &Numbers,
    known: &mut Table<T>,
    counters_of: impl Fn(&mut T) -> &mut Values<C, N>,
) {
    let columns: Vec<_> = counter_columns(|counter: C| counter)
        .filter_map(|(name, counter, cell)| Some((counter, cell, numbers.get(&name)?)))
        .collect();
    for (row, id) in numbers.get(ID).into_iter().flatten().enumerate() {
        let Some(counters) =
            id.and_then(|id| known.get_mut(&Id(id))).map(|object| counters_of(Arc::make_mut(object)))
        else {
            continue;
        };
        for (counter, cell, cells) in &columns {
            match (cell, cells.get(row).copied().flatten()) {
                (Cell::Rise, Some(gain)) if counter.definition().class == Class::Counter => {
                    counters.set(*counter, counters.known(*counter) + Known::exactly(gain))
                }
                _ => counters.set(*counter, None),
            }
        }
    }
}
