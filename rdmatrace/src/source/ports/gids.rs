//! A port's table of GIDs.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::Path;

use crate::model::Port;
use crate::source::sysfs::{self, DEVICES};

/// A port, and an index in its GID table.
pub type Place = (u8, Option<u8>);
/// A GID and its type.
pub type Entry = Option<(Ipv6Addr, Option<String>)>;

/// The entry at that place on `device`, if it is in use.
pub fn entry(root: &Path, device: &str, (port, index): Place) -> Entry {
    let (index, port) = (index?, root.join(DEVICES).join(device).join(format!("ports/{port}")));
    let gid: Ipv6Addr = sysfs::text(&port, &format!("gids/{index}"))?.parse().ok()?;
    (!gid.is_unspecified()).then(|| (gid, sysfs::text(&port, &format!("gid_attrs/types/{index}"))))
}

/// The entries in use of the GID table that `port` has under `root`, by index.
pub fn table(root: &Path, port: &Port) -> BTreeMap<u8, (Ipv6Addr, Option<String>)> {
    (0..=u8::MAX)
        .filter_map(|index| Some((index, entry(root, &port.device, (port.port, Some(index)))?)))
        .collect()
}
