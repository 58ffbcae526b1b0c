//! Loads an eBPF object from aya's parts.
//!
//! aya's own loader cannot mark a program for uprobe_multi, and parses all of the kernel's BTF, which we do not need.

pub mod perf;
pub mod sys;

use std::collections::HashMap;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use aya_obj::generated::bpf_prog_type::{self, BPF_PROG_TYPE_KPROBE};
use aya_obj::generated::{BPF_F_RDONLY_PROG, BPF_F_SLEEPABLE, bpf_attach_type};
use aya_obj::{EbpfSectionKind, Object};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const BPF_F_MMAPABLE: u32 = 1 << 10;

/// An object whose maps exist, and whose programs can be loaded.
pub struct Loaded {
    object: Object,
    btf: OwnedFd,
    maps: HashMap<String, MapData>,
}

impl Loaded {
    /// Creates the maps of the ELF file `bytes`, with the read-only `globals` set by name.
    pub fn new(bytes: &[u8], globals: &[(&str, &[u8])]) -> Result<Self> {
        super::embedded::check(bytes)?;
        let mut object = Object::parse(bytes)?;
        object.patch_map_data(globals.iter().map(|(name, value)| (*name, (*value, true))).collect())?;
        let mut maps = HashMap::new();
        let mut definitions = std::mem::take(&mut object.maps);
        for (name, definition) in &mut definitions {
            if let (EbpfSectionKind::Data, aya_obj::Map::Legacy(map)) =
                (definition.section_kind(), &mut *definition)
            {
                map.def.map_flags |= BPF_F_MMAPABLE;
            }
            let map = MapData::create(definition.clone(), name, None)?;
            if !definition.data().is_empty() {
                sys::update(map.fd().as_fd(), 0_u32.as_bytes(), definition.data(), true)?;
            }
            if definition.map_flags() & BPF_F_RDONLY_PROG != 0 {
                sys::freeze(map.fd().as_fd())?;
            }
            maps.insert(name.clone(), map);
        }
        let features = aya::features().btf().context("the kernel does not take BTF")?;
        let btf = sys::load_btf(
            &object.fixup_and_sanitize_btf(features)?.context("the object has no BTF")?.to_bytes(),
        )?;
        let text = object.functions.keys().map(|(section, _)| *section).collect();
        let placed =
            definitions.iter().map(|(name, map)| (name.as_str(), maps[name].fd().as_fd().as_raw_fd(), map));
        object.relocate_maps(placed, &text)?;
        object.relocate_calls(&text)?;
        Ok(Self { object, btf, maps })
    }

    /// Loads the sleepable uprobe program `name`, for links of `attach_type`.
    pub fn uprobe(&self, name: &str, attach_type: bpf_attach_type) -> Result<OwnedFd> {
        self.load(name, (BPF_PROG_TYPE_KPROBE, BPF_F_SLEEPABLE), (attach_type as u32, 0))
    }

    /// Loads the sleepable program `name`, for the kernel's function with the BTF id `function`.
    pub fn kernel_hook(
        &self,
        name: &str,
        (kind, attach_type): (bpf_prog_type, bpf_attach_type),
        function: u32,
    ) -> Result<OwnedFd> {
        self.load(name, (kind, BPF_F_SLEEPABLE), (attach_type as u32, function))
    }

    /// Loads the program `name`, for a kprobe or a raw tracepoint.
    pub fn kernel_probe(&self, name: &str, kind: bpf_prog_type) -> Result<OwnedFd> {
        self.load(name, (kind, 0), (0, 0))
    }

    fn load(&self, name: &str, kind: (bpf_prog_type, u32), attach: (u32, u32)) -> Result<OwnedFd> {
        let program =
            self.object.programs.get(name).with_context(|| format!("there is no program {name}"))?;
        let function = &self.object.functions[&program.function_key()];
        sys::load_program(function, kind, &program.license, self.btf.as_fd(), attach)
            .with_context(|| format!("the kernel refused the eBPF program {name}"))
    }

    /// Takes the map `name`. The programs must be loaded before it is dropped.
    pub fn take(&mut self, name: &str) -> Result<MapData> {
        self.maps.remove(name).with_context(|| format!("there is no map {name}"))
    }

    /// Takes the hash map `name`.
    pub fn hash<K, V>(&mut self, name: &str) -> Result<Hash<K, V>> {
        let map = self.take(name)?;
        let sizes = map.info().map(|info| [info.key_size(), info.value_size()].map(|size| size as usize))?;
        ensure!(
            sizes == [size_of::<K>(), size_of::<V>()],
            "the map {name} has other types than the tracer reads"
        );
        Ok(Hash { map, types: PhantomData })
    }
}

/// A hash map with keys and values of plain bytes.
pub struct Hash<K, V> {
    map: MapData,
    types: PhantomData<(K, V)>,
}

impl<K: IntoBytes + Immutable + FromBytes + Copy, V: FromBytes> Hash<K, V> {
    fn fd(&self) -> BorrowedFd<'_> {
        self.map.fd().as_fd()
    }

    /// The value at `key`.
    pub fn get(&self, key: K) -> Option<V> {
        sys::lookup(self.fd(), key.as_bytes()).ok()
    }

    /// Sets the value at `key`. It fails if there is one, unless `replace` is set.
    pub fn insert(&self, key: K, mut value: V, replace: bool) -> io::Result<()>
    where
        V: IntoBytes,
    {
        sys::update(self.fd(), key.as_bytes(), value.as_mut_bytes(), replace)
    }

    /// Removes `key`, if it is there.
    pub fn remove(&self, key: K) {
        let _ = sys::delete(self.fd(), key.as_bytes());
    }

    /// Removes each entry for which `keep` is false. What a failure leaves behind only takes room.
    pub fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) {
        let mut page = sys::Page::new();
        while page.fill(self.fd()).unwrap_or(false) {
            page.entries().filter(|(key, value)| !keep(key, value)).for_each(|(key, _)| self.remove(*key));
        }
    }
}
