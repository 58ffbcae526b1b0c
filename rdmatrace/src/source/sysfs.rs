//! Reading sysfs, or a tree that stands in for it and may hold anything.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Where the devices are, under /sys.
pub const DEVICES: &str = "class/infiniband";
/// More than any attribute that we read holds.
const LONGEST_BYTES: usize = 128;

/// The text of a small file, without the white space around it.
pub fn read(path: &Path) -> io::Result<String> {
    let mut buffer = [0; LONGEST_BYTES];
    let length = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?.read(&mut buffer)?;
    Ok(String::from_utf8_lossy(&buffer[..length]).trim().to_owned())
}

/// The text of `name` in `folder`, if it has any.
pub fn text(folder: &Path, name: &str) -> Option<String> {
    read(&folder.join(name)).ok().filter(|text| !text.is_empty())
}

/// The names and paths in `folder`, sorted. A folder that cannot be read has none.
pub fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    let mut entries: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(named).collect();
    entries.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
    entries
}

/// The name in a state such as "4: ACTIVE".
pub fn state(folder: &Path, name: &str) -> Option<String> {
    Some(text(folder, name)?.rsplit(':').next()?.trim().to_owned())
}

/// A port's rate, from text such as "2.5 Gb/sec (1X SDR)".
pub fn rate_bits_per_s(port: &Path) -> Option<u64> {
    let gigabits: f64 = text(port, "rate")?.split_once(" Gb/sec")?.0.parse().ok()?;
    Some((gigabits * 1e9) as u64).filter(|bits| *bits > 0)
}

/// A port's LID. RoCE ports, and ports that no subnet manager has set up, have none.
pub fn lid(port: &Path) -> Option<u16> {
    let lid = u16::from_str_radix(text(port, "lid")?.strip_prefix("0x")?, 16).ok()?;
    (lid != 0 && lid != u16::MAX).then_some(lid)
}

/// The path MTU that fits in a RoCE port's network interface, as the kernel works it out.
pub fn mtu_bytes(root: &Path, port: &Path) -> Option<u32> {
    const HEADER_BYTES: u32 = 96;
    let interface = root.join("class/net").join(text(port, "gid_attrs/ndevs/0")?);
    let room = text(&interface, "mtu")?.parse::<u32>().ok()?.checked_sub(HEADER_BYTES)?;
    [4096, 2048, 1024, 512, 256].into_iter().find(|mtu| *mtu <= room)
}
