//! Works out which function pointers of an object are to be replaced, and by which thunks.

use anyhow::{Context, Result, ensure};
use rdmatrace_common::functions::{CONTEXT, Pointers};
use rdmatrace_common::inline::{Lasting, PRIVATE, Site, is_thunk_of};
use rdmatrace_common::verbs::CONTEXT_PRIVATE;

use super::region;
use crate::source::process::memory::{Memory, garbles_opcodes};
use crate::source::process::scan;
use crate::source::process::thunks::original_of;

/// How far into libibverbs' private table of functions a pointer is looked for.
const PRIVATE_WORDS: u64 = 128;
/// The error when the thunks run out. It is printed after "process N".
pub const TOO_MANY: &str = "has too many different functions to wrap";

/// One pointer to replace.
#[derive(Clone, Copy)]
pub struct Swap {
    pub place: u64,
    /// What is there now: `original`, or the thunk that a forked child has from its parent.
    pub old: u64,
    pub original: u64,
    pub site: Site,
    pub thunk: u64,
}

/// The swaps for the `pointers` of the object at `address`. From the top down, so that wr_complete and the setters
/// are wrapped before the builders.
pub fn of_object(memory: &Memory, lasting: &Lasting, address: u64, pointers: Pointers) -> Result<Vec<Swap>> {
    let mut swaps = Vec::new();
    let Some(words) = memory.read_words(address.wrapping_add_signed(pointers.start), pointers.words) else {
        return Ok(swaps);
    };
    let word = |offset: i64| pointers.at(&words, offset);
    if pointers.start == CONTEXT.start {
        // It may have been closed since. Its own functions tell which code is the provider's.
        let provider = memory.code_at(original_of(memory, word(CONTEXT.slots[0].0)));
        let Some(provider) = provider.filter(|_| scan::context_fd(memory, address).is_some()) else {
            return Ok(swaps);
        };
        region::add_provider(lasting, provider.address)?;
        if garbles_opcodes(provider) {
            lasting.garbled_opcodes.set(1);
        }
        swaps = of_private_table(memory, lasting, word)?;
    }
    let unwrapped = |offset: i64| match word(offset) {
        ours if is_thunk_of(lasting.base.get(), ours) => ours,
        other => original_of(memory, other),
    };
    let note = |site: Site, original: u64, thunk: u64| {
        let (place, old) = (address.wrapping_add_signed(site.offset()), word(site.offset()));
        swaps.push(Swap { place, old, original, site, thunk });
    };
    ensure!(lasting.wrap(pointers, unwrapped, note), TOO_MANY);
    swaps.sort_unstable_by_key(|swap| std::cmp::Reverse(swap.place));
    Ok(swaps)
}

/// The swaps for the control functions in the private table of the context that `word` reads.
fn of_private_table(memory: &Memory, lasting: &Lasting, word: impl Fn(i64) -> u64) -> Result<Vec<Swap>> {
    let start = word(CONTEXT_PRIVATE);
    let private: Vec<u64> =
        (0..PRIVATE_WORDS).map_while(|index| memory.read(start.wrapping_add(8 * index))).collect();
    let mut swaps = Vec::new();
    for (copy, function) in PRIVATE.into_iter().filter(|(copy, _)| lasting.is_provider(word(*copy))) {
        let original = word(copy);
        // The table of a context that is being closed is gone already.
        let Some(index) = private.iter().position(|pointer| original_of(memory, *pointer) == original) else {
            ensure!(
                swaps.is_empty(),
                "has a libibverbs that keeps its {:?} function out of sight",
                function.role
            );
            continue;
        };
        if !is_thunk_of(lasting.base.get(), private[index]) {
            let site = Site::new(8 * index as i64, function);
            let thunk = lasting.thunk(original, site).context(TOO_MANY)?;
            swaps.push(Swap { place: start + 8 * index as u64, old: private[index], original, site, thunk });
        }
    }
    Ok(swaps)
}
