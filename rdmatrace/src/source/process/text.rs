//! The code of a process, by its addresses there.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::image::{Image, Images};
use super::memory::{Memory, file_name};
use crate::source::arch::Text;

/// A process's mappings, with the files that they are of.
#[derive(Clone, Copy)]
pub struct ProcessText<'a> {
    pub memory: &'a Memory,
    pub images: &'a Images,
}

impl ProcessText<'_> {
    /// The file whose code is at `address`, and the offset of that code in it.
    pub fn locate(&self, address: u64) -> Result<(Rc<Image>, u64)> {
        let map = self.memory.code_at(address).context("its pointer is not into a file's code")?;
        Ok((self.images.of(self.memory, map)?, address - map.address.0 + map.offset))
    }

    /// The address at which the code at `offset` in `image` is mapped.
    pub fn address_of(&self, image: &Image, offset: u64) -> Option<u64> {
        self.memory.code().filter(|map| map.inode == image.inode).find_map(|map| {
            let address = map.address.0.checked_add(offset.checked_sub(map.offset)?)?;
            (address < map.address.1 && self.images.of(self.memory, map).ok()?.id == image.id)
                .then_some(address)
        })
    }

    /// The function that the loader will bind the word at `slot` to, if its own file or libibverbs defines that.
    fn unbound_import(&self, slot: u64) -> Option<u64> {
        let map = self.memory.mapping(slot)?;
        let own = self.images.of(self.memory, map).ok()?;
        let name = own.import_name(slot - map.address.0 + map.offset)?;
        let is_libibverbs = |map: &_| file_name(map).is_some_and(|name| name.starts_with("libibverbs"));
        let others = self.memory.code().filter(|map| is_libibverbs(map));
        let mut candidates = others.filter_map(|map| self.images.of(self.memory, map).ok()).chain([own]);
        candidates.find_map(|image| self.address_of(&image, image.symbol(&name)?))
    }
}

impl Text for ProcessText<'_> {
    fn code(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let (image, offset) = self.locate(range.start).ok()?;
        image.code(&(offset..offset + (range.end - range.start))).ok()
    }

    fn function_around(&self, address: u64) -> Option<Range<u64>> {
        // The whole program calls the C library, and would trap at each return of a function there.
        let is_libc = |name: &str| name.starts_with("libc.so") || name.starts_with("libc-2");
        let (image, offset) = self.locate(address).ok().filter(|(image, _)| !is_libc(&image.name))?;
        let function = image.function_around(offset)?;
        Some(address - (offset - function.start)..address + (function.end - offset))
    }

    fn data(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.memory.is_private(address).then(|| self.memory.read_into(address, bytes))?
    }

    fn import(&self, slot: u64) -> Option<u64> {
        let target = self.memory.read(slot)?;
        let is_bound = self.function_around(target).is_none_or(|function| function.start == target);
        if is_bound { Some(target) } else { self.unbound_import(slot) }
    }
}
