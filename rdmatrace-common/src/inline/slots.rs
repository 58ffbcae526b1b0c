//! The slots of the inline table. Any thread of the target takes one without waiting; only the tracer frees them.

use zerocopy::{FromBytes, KnownLayout};

use super::{Table, syscall};
use crate::tables::{CHUNK_REQUESTS, Chunk, Cq, Identity, Key, MAX_RING, Qp};
use crate::word::Word;

/// The most QPs and SRQs that one process can have at once. It can have as many CQs.
pub const QUEUES_MAX: usize = 16_384;
/// The pieces that the rings can have besides their first.
pub const CHUNKS_MAX: usize = 1 << 16;
/// The index is at most an eighth full, so a key finds all its ways taken once in 10^14 times.
const PLACES: usize = 16 * QUEUES_MAX;
const WAYS: u32 = 16;

/// Each way is zero, or a key's hash in the high half and a slot's id in the low one.
#[derive(FromBytes, KnownLayout)]
#[repr(C, align(64))]
pub(super) struct Index([Word; PLACES]);

/// Which thread may change some counts without atomic instructions.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Owner {
    pub thread: Word,
    /// Whether it is doing so now.
    pub busy: Word,
}

/// The slot of a QP or an SRQ.
#[derive(FromBytes, KnownLayout)]
#[repr(C, align(64))]
pub struct QpSlot {
    /// The first piece of its ring.
    first: Chunk,
    /// Of what posting to the send queue changes. What completions change goes with the CQ's owner.
    pub sender: Owner,
    /// The posts to leave untimed before the next that is timed.
    pub skip: Word,
    /// When the last timed one was.
    pub timed_ns: Word,
    pub qp: Qp,
    /// Of what posting receives changes.
    pub receiver: Owner,
    /// The usual number of posts between two that are timed.
    pub stride: Word,
    /// The ids of the other pieces of its ring; zero where it has none.
    pub chunks: [Word; (MAX_RING / CHUNK_REQUESTS) as usize],
    padding: [Word; 7],
}

// With an odd number of cache lines, the same field of many slots spreads over all the cache's sets.
const _: () = assert!(size_of::<QpSlot>() % 128 == 64);

/// The slot of a CQ.
#[derive(FromBytes, KnownLayout)]
#[repr(C, align(64))]
pub struct CqSlot {
    pub poller: Owner,
    pub cq: Cq,
}

/// A kind of slot.
pub trait Slot: Sized + 'static {
    /// Which queue it is for.
    fn identity(&self) -> &Identity;
    /// Where slots of this kind come from.
    fn pool(table: &Table) -> Pool<'_, Self, QUEUES_MAX>;
}

impl Slot for QpSlot {
    #[inline(always)]
    fn identity(&self) -> &Identity {
        &self.qp.identity
    }

    #[inline(always)]
    fn pool(table: &Table) -> Pool<'_, Self, QUEUES_MAX> {
        Pool { ids: &table.qp_ids, items: &table.qp_slots.0 }
    }
}

impl Slot for CqSlot {
    #[inline(always)]
    fn identity(&self) -> &Identity {
        &self.cq.identity
    }

    #[inline(always)]
    fn pool(table: &Table) -> Pool<'_, Self, QUEUES_MAX> {
        Pool { ids: &table.cq_ids, items: &table.cq_slots.0 }
    }
}

/// Which ids of a [`Pool`] are in use.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub(super) struct Ids<const N: usize> {
    /// How many were ever taken for the first time.
    fresh: Word,
    /// How many ids were put in `free`, and how many of those were taken again.
    freed: Word,
    reused: Word,
    free: [Word; N],
}

/// The items of a [`Pool`].
#[derive(FromBytes, KnownLayout)]
#[repr(C, align(4096))]
pub struct Items<T, const N: usize>([T; N]);

/// `N` items, each all zeros until it is taken. An id is an index plus one.
pub struct Pool<'a, T, const N: usize> {
    ids: &'a Ids<N>,
    items: &'a [T; N],
}

impl<'a, T, const N: usize> Pool<'a, T, N> {
    /// The item `id`.
    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<&'a T> {
        self.items.get(id.wrapping_sub(1) as usize)
    }

    /// The items that were ever taken, with their ids.
    pub fn used(&self) -> impl Iterator<Item = (u64, &'a T)> + use<'a, T, N> {
        (1..).zip(self.items).take(self.ids.fresh.get() as usize)
    }

    /// The id of an item that nobody else has, if one is left.
    #[cold]
    #[inline(never)]
    pub fn take(&self) -> Option<u64> {
        let ids = self.ids;
        // A bound on the tries, since the target may have written anything here.
        for _ in 0..N {
            let reused = ids.reused.get();
            let place = &ids.free[reused as usize % N];
            // It is still zero if another thread is just freeing it.
            let id = place.get();
            if reused >= ids.freed.get() || id == 0 {
                break;
            }
            if ids.reused.compare_and_set(reused, reused + 1) {
                place.set(0);
                return Some(id);
            }
        }
        let id = ids.fresh.fetch_add(1).wrapping_add(1);
        syscall::make_writable(self.get(id)?).then_some(id)
    }

    /// Clears the item `id`, which nothing uses any more, and lets it be taken again.
    pub fn free(&self, id: u64) {
        let Some(item) = self.get(id) else { return };
        let words = core::ptr::from_ref(item).cast_mut().cast::<u64>();
        for index in 0..size_of::<T>() / 8 {
            // SAFETY: every kind of item is made of cells that take any bytes. The wrappers have no memset to call.
            unsafe { words.add(index).write_volatile(0) };
        }
        self.ids.free[self.ids.freed.fetch_add(1) as usize % N].set(id);
    }
}

impl Table {
    /// Where the later pieces of rings come from.
    #[inline(always)]
    pub fn chunk_pool(&self) -> Pool<'_, Chunk, CHUNKS_MAX> {
        Pool { ids: &self.chunk_ids, items: &self.chunks.0 }
    }

    /// Way `turn` of those that can lead to the slot of `key`, and the hash that it would hold.
    ///
    /// The first ways of one context's QPs lie side by side, which spares the caches.
    #[inline(always)]
    fn way(&self, key: Key, turn: u32) -> (&Word, u64) {
        let mix = |value: u64| (value.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        let hash = mix(key.address).wrapping_add(key.number);
        let place = hash.wrapping_add(turn.wrapping_mul(mix(hash.into()) | 1));
        (&self.index.0[place as usize % PLACES], u64::from(hash) << 32)
    }

    #[inline(always)]
    fn follow<T: Slot>(&self, key: Key, turn: u32) -> Option<&T> {
        let (way, hash) = self.way(key, turn);
        T::pool(self).get(way.get() ^ hash).filter(|slot| slot.identity().is(key))
    }

    /// The slot of the queue `key`. Keys here have no pid.
    #[inline(always)]
    pub fn find<T: Slot>(&self, key: Key) -> Option<&T> {
        self.follow(key, 0).or_else(|| self.find_further(key.address, key.number))
    }

    #[cold]
    #[inline(never)]
    fn find_further<T: Slot>(&self, address: u64, number: u32) -> Option<&T> {
        (1..WAYS).find_map(|turn| self.follow(Key { address, number, pid: 0 }, turn))
    }

    fn ways(&self, key: Key) -> impl Iterator<Item = (&Word, u64)> {
        (0..WAYS).map(move |turn| self.way(key, turn))
    }

    /// Gives the queue `key` a slot, which `fill` completes. A `late` queue keeps one that another thread just gave it.
    pub fn take<T: Slot>(&self, key: Key, late: bool, now_ns: u64, fill: impl FnOnce(&T)) -> Option<&T> {
        if let Some(stale) = self.find::<T>(key).filter(|_| !late) {
            self.release(stale);
        }
        let pool = T::pool(self);
        if let Some((id, slot)) = pool.take().and_then(|id| Some((id, pool.get(id)?))) {
            slot.identity().begin(id, key, late);
            fill(slot);
            if self
                .ways(key)
                .any(|(way, hash)| self.find::<T>(key).is_none() && way.compare_and_set(0, hash | id))
            {
                slot.identity().born_ns.set(now_ns);
                return Some(slot);
            }
            slot.identity().dead.set(1);
        }
        let slot = self.find(key);
        self.shared.unlisted_calls.fetch_add(slot.is_none().into());
        slot
    }

    /// Piece `number` of the ring of `slot`. If it has no memory yet, it gets some only if `make` is set.
    #[inline(always)]
    pub fn chunk<'a>(&'a self, slot: &'a QpSlot, number: u64, make: bool) -> Option<&'a Chunk> {
        if number == 0 {
            return Some(&slot.first);
        }
        let id = slot.chunks.get(number as usize)?;
        if make && !id.is_set() {
            id.compare_and_set(0, self.chunk_pool().take()?);
        }
        self.chunk_pool().get(id.get())
    }

    /// Gives back the memory of piece `number` of the ring of `slot`.
    pub fn release_chunk(&self, slot: &QpSlot, number: u64) {
        if let Some(place) = slot.chunks.get(number as usize)
            && let id = place.get()
            && place.compare_and_set(id, 0)
        {
            self.chunk_pool().free(id);
        }
    }

    /// The queue of `slot` is gone.
    pub fn release<T: Slot>(&self, slot: &T) {
        let identity = slot.identity();
        self.ways(identity.key()).any(|(way, hash)| way.compare_and_set(hash | identity.id.get(), 0));
        identity.dead.set(1);
    }
}
