//! The thunks that take the place of a provider's function pointers.
//!
//! Thunk N passes entry N to its wrapper as the sixth argument, which no wrapped function has.

use zerocopy::{FromBytes, KnownLayout};

use super::{Lasting, THUNKS};
use crate::functions::{CONTEXT, Function, Pointers, Role};
use crate::verbs::opcode;
use crate::word::Word;

/// The size of a thunk.
pub const THUNK_BYTES: u64 = 16;
/// The most functions that can be wrapped in one process.
pub const THUNKS_MAX: usize = 496;

/// The control functions that libibverbs calls through its private table. The context holds a copy of each pointer at
/// the given offset, by which its place in that table is found.
pub const PRIVATE: [(i64, Function); 7] = [
    (88, Role::CreateCq.with(0)),
    (128, Role::DestroyCq.with(0)),
    (136, Role::CreateSrq.with(0)),
    (160, Role::DestroySrq.with(0)),
    (176, Role::CreateQp.with(0)),
    (192, Role::ModifyQp.with(0)),
    (200, Role::DestroyQp.with(0)),
];

/// What one thunk stands for. It is never changed once `site` is set.
#[derive(FromBytes, KnownLayout)]
#[repr(C)]
pub struct Entry {
    pub original: Word,
    pub wrapper: Word,
    /// A [`Site`].
    pub site: Word,
}

/// A function, and the offset of its pointer in the object or table that holds it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Site(pub u64);

impl Site {
    /// The pointer to `function` at `offset`.
    #[inline(always)]
    pub fn new(offset: i64, function: Function) -> Self {
        Self((offset as u64) << 16 | u64::from(function.code()))
    }

    /// See [`Self::new`].
    #[inline(always)]
    pub fn offset(self) -> i64 {
        self.0 as i64 >> 16
    }

    /// See [`Self::new`].
    #[inline(always)]
    pub fn function(self) -> Option<Function> {
        Function::from_code(self.0 as u16)
    }
}

/// Whether `pointer` is a thunk of the region at `base`.
#[inline(always)]
pub fn is_thunk_of(base: u64, pointer: u64) -> bool {
    pointer.wrapping_sub(base + THUNKS) < THUNKS_MAX as u64 * THUNK_BYTES
}

impl Lasting {
    /// The address of the thunk for `original` at `site`, unless all are taken.
    pub fn thunk(&self, original: u64, site: Site) -> Option<u64> {
        let entry = self.entries.iter().find(|entry| {
            if !entry.original.is_set() && entry.original.compare_and_set(0, original) {
                entry.wrapper.set(self.resolver.get());
                entry.site.set(site.0);
            }
            entry.original.get() == original && entry.site.get() == site.0
        })?;
        self.thunk_of(entry)
    }

    /// The address of the thunk of `entry`.
    pub fn thunk_of(&self, entry: &Entry) -> Option<u64> {
        self.entries
            .element_offset(entry)
            .map(|index| self.base.get().wrapping_add(THUNKS + index as u64 * THUNK_BYTES))
    }

    /// Whether `pointer` is into a provider's code.
    pub fn is_provider(&self, pointer: u64) -> bool {
        self.providers.iter().any(|[start, end]| (start.get()..end.get()).contains(&pointer))
    }

    /// Hands `replace` the site, the pointer and the thunk for each pointer of an object that is not wrapped yet.
    ///
    /// `word` reads the object at an offset. Returns false if the thunks ran out.
    #[inline(always)]
    pub fn wrap(
        &self,
        pointers: Pointers,
        word: impl Fn(i64) -> u64,
        mut replace: impl FnMut(Site, u64, u64),
    ) -> bool {
        let is_ours = |pointer| is_thunk_of(self.base.get(), pointer);
        if !pointers.has_required(|offset| self.is_provider(word(offset)) || is_ours(word(offset))) {
            return true;
        }
        let is_context = pointers.start == CONTEXT.start;
        // ibv_wr_flush has a sixth argument, which a thunk would overwrite.
        let is_wrapped = |function: Function| {
            !matches!(function.role, Role::ReadField | Role::AllocMw | Role::FreeMw)
                && function != Role::WrBuild.with(opcode::FLUSH)
        };
        pointers.slots.iter().filter(|(_, function)| is_wrapped(*function)).all(|&(offset, function)| {
            let original = word(offset);
            // These two can be libibverbs' own code. Anything else of its is a stub for what the provider lacks.
            let is_general =
                is_context && matches!(function.role, Role::Arm | Role::CreateCq) && original != 0;
            let is_due = !is_ours(original) && (self.is_provider(original) || is_general);
            let site = Site::new(offset, function);
            !is_due || self.thunk(original, site).map(|thunk| replace(site, original, thunk)).is_some()
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;
    use crate::functions::QP_EX;

    #[test]
    fn a_function_with_six_arguments_is_left_alone() {
        let lasting = Lasting::new_zeroed();
        lasting.base.set(1 << 40);
        lasting.providers[0][1].set(1 << 20);
        let mut left = QP_EX.slots.iter().map(|(offset, _)| offset).sum::<i64>();
        assert!(lasting.wrap(QP_EX, |offset| offset as u64, |site, _, _| left -= site.offset()));
        assert_eq!(left, 352, "all but ibv_qp_ex.wr_flush are wrapped");
    }
}
