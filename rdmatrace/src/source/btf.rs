//! Finds the offsets of struct members in the kernel's BTF, which aya parses but does not expose.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

const HEADER_WORDS: usize = 6;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const FUNCTION: u32 = 12;

/// The types of the kernel, and of the modules that were added.
pub struct Btf {
    /// The types of vmlinux and then of a module, as they lie in the files.
    words: Vec<u32>,
    names: Vec<u8>,
    /// Where each type starts in `words`, by its id less one.
    starts: Vec<u32>,
    /// How much of those three is vmlinux.
    base: [usize; 3],
}

impl Btf {
    /// The kernel's own types.
    pub fn open() -> io::Result<Self> {
        let mut btf = Self { words: Vec::new(), names: Vec::new(), starts: Vec::new(), base: [0; 3] };
        btf.read("vmlinux")?;
        btf.base = [btf.words.len(), btf.names.len(), btf.starts.len()];
        Ok(btf)
    }

    /// Puts the types of `module` in the place of the earlier module's.
    pub fn set_module(&mut self, module: Option<&str>) -> io::Result<()> {
        self.words.truncate(self.base[0]);
        self.names.truncate(self.base[1]);
        self.starts.truncate(self.base[2]);
        module.map_or(Ok(()), |module| self.read(module))
    }

    /// The sections are read to where they stay: a second copy would be the peak of the tracer's memory.
    fn read(&mut self, name: &str) -> io::Result<()> {
        let (file, mut header) = (File::open(format!("/sys/kernel/btf/{name}"))?, [0_u32; HEADER_WORDS]);
        file.read_exact_at(header.as_mut_bytes(), 0)?;
        let [_, start, types, types_len, names, names_len] = header.map(|field| field as usize);
        let (old_words, old_names) = (self.words.len(), self.names.len());
        self.words.resize(old_words + types_len / 4, 0);
        self.names.resize(old_names + names_len, 0);
        file.read_exact_at(self.words[old_words..].as_mut_bytes(), (start + types) as u64)?;
        file.read_exact_at(&mut self.names[old_names..], (start + names) as u64)?;
        Ok(self.list_types(old_words).ok_or(io::ErrorKind::InvalidData)?)
    }

    fn list_types(&mut self, mut at: usize) -> Option<()> {
        while let Some(info) = self.words.get(at + 1) {
            self.starts.push(at as u32);
            let entries = *info as usize & 0xffff;
            at += 3 + match info >> 24 & 0x1f {
                1 | 14 | 17 => 1,
                3 => 3,
                STRUCT | UNION | 15 | 19 => 3 * entries,
                6 | 13 => 2 * entries,
                2 | 7..=12 | 16 | 18 => 0,
                _ => return None,
            };
        }
        Some(())
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let rest = self.names.get(offset as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    /// The name, type id and bit offset of each member of the struct or union that starts at `start`.
    fn members(&self, start: u32) -> Option<&[[u32; 3]]> {
        let ([_, info, _], rest) = self.words.get(start as usize..)?.split_first_chunk()?;
        rest.as_chunks()
            .0
            .get(..*info as usize & 0xffff)
            .filter(|_| matches!(info >> 24 & 0x1f, STRUCT | UNION))
    }

    fn find(&self, start: u32, path: &[&str]) -> Option<u32> {
        let (name, rest) = path.split_first()?;
        self.members(start)?.iter().find_map(|&[member, type_id, bits]| {
            let inner = |path| self.find(*self.starts.get((type_id as usize).checked_sub(1)?)?, path);
            let within = match member {
                0 => inner(path)?,
                _ if !self.is_named(member, name) => return None,
                _ if rest.is_empty() => 0,
                _ => inner(rest)?,
            };
            Some((bits & 0xff_ffff) / 8 + within)
        })
    }

    /// The id of the function `name`.
    pub fn function(&self, name: &str) -> Option<u32> {
        let is_it = |start: &u32| {
            let start = *start as usize;
            self.words[start + 1] >> 24 & 0x1f == FUNCTION && self.is_named(self.words[start], name)
        };
        self.starts.iter().position(is_it).map(|index| index as u32 + 1)
    }

    /// The byte offset of a member in the struct `name`. `path` leads to it through embedded structs.
    pub fn offset(&self, name: &str, path: &[&str]) -> Option<u32> {
        let named = |start: &&u32| self.is_named(self.words[**start as usize], name);
        self.starts.iter().rev().filter(named).find_map(|start| self.find(*start, path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_of_the_kernels_fixed_abi_are_found() {
        let btf = Btf::open().unwrap();
        assert_eq!(btf.offset("timespec64", &["tv_nsec"]), Some(8));
        assert_eq!(btf.offset("perf_event_attr", &["config1"]), Some(56));
        assert_eq!(btf.offset("itimerspec64", &["it_value", "tv_nsec"]), Some(24));
        assert_eq!(btf.offset("timespec64", &["tv"]), None);
    }
}
