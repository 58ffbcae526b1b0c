//! The messages of RDMA netlink (rdma/rdma_netlink.h), as bytes.

use std::io;
use std::net::{IpAddr, SocketAddr};

use zerocopy::{FromBytes, IntoBytes};

const HEADER_BYTES: usize = 16;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
const NLDEV: u16 = 5 << 10;

/// The attributes that we read or send.
pub mod attribute {
    pub const DEV_INDEX: u16 = 1;
    pub const DEV_NAME: u16 = 2;
    pub const PORT_INDEX: u16 = 3;
    pub const LQPN: u16 = 21;
    pub const RQPN: u16 = 22;
    pub const RQ_PSN: u16 = 23;
    pub const SQ_PSN: u16 = 24;
    pub const TYPE: u16 = 26;
    pub const STATE: u16 = 27;
    pub const PID: u16 = 28;
    pub const KERN_NAME: u16 = 29;
    pub const SRC_ADDR: u16 = 33;
    pub const DST_ADDR: u16 = 34;
    pub const MRLEN: u16 = 45;
    pub const PDN: u16 = 60;
    pub const CTXN: u16 = 64;
    pub const DRIVER_DETAILS: u16 = 97;
}

/// A kind of object that a device lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Context,
    Pd,
    Cq,
    Srq,
    Mr,
    Qp,
    CmId,
}

impl Kind {
    /// The command that lists it, and the attribute that holds the list.
    fn codes(self) -> (u16, u16) {
        match self {
            Self::Context => (22, 86),
            Self::Pd => (14, 46),
            Self::Cq => (12, 35),
            Self::Srq => (23, 88),
            Self::Mr => (13, 40),
            Self::Qp => (10, 19),
            Self::CmId => (11, 30),
        }
    }
}

fn dump_request(command: u16, attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut message = vec![0; HEADER_BYTES];
    attributes.iter().for_each(|(id, value)| put(&mut message, *id, value));
    let length = message.len() as u32;
    message[..4].copy_from_slice(length.as_bytes());
    message[4..8]
        .copy_from_slice([NLDEV | command, (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16].as_bytes());
    message
}

fn put(message: &mut Vec<u8>, id: u16, value: &[u8]) {
    message.extend([(ATTRIBUTE_HEADER_BYTES + value.len()) as u16, id].as_bytes());
    message.extend(value);
    message.resize(message.len().next_multiple_of(4), 0);
}

/// Asks for the list of devices.
pub fn devices_request() -> Vec<u8> {
    dump_request(1, &[])
}

/// Asks for a device's objects of one kind, with the QPs of a vendor's own type, which are hidden otherwise.
pub fn objects_request(device_index: u32, kind: Kind) -> Vec<u8> {
    dump_request(
        kind.codes().0,
        &[(attribute::DEV_INDEX, device_index.as_bytes()), (attribute::DRIVER_DETAILS, &[1])],
    )
}

/// Hands the body of each message in `datagram` to `take`, and tells whether the dump has ended.
pub fn messages(mut datagram: &[u8], mut take: impl FnMut(Attributes)) -> io::Result<bool> {
    let malformed = || io::Error::new(io::ErrorKind::InvalidData, "a netlink message is cut short");
    while !datagram.is_empty() {
        let (length, rest) = u32::read_from_prefix(datagram).map_err(|_| malformed())?;
        let body = datagram.get(HEADER_BYTES..length as usize).ok_or_else(malformed)?;
        if let libc::NLMSG_DONE | libc::NLMSG_ERROR = i32::from(u16::from_ne_bytes([rest[0], rest[1]])) {
            // A dump that fails half way ends in DONE too, with the error as its body.
            return match i32::read_from_prefix(body) {
                Ok((code @ ..0, _)) => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                _ => Ok(true),
            };
        }
        take(Attributes(body));
        datagram = datagram.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(false)
}

/// A run of attributes. As an iterator it gives each id and value, and stops at one that does not fit.
#[derive(Clone, Copy, Debug)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let ([length, id], _) = <[u16; 2]>::read_from_prefix(self.0).ok()?;
        let value = self.0.get(ATTRIBUTE_HEADER_BYTES..length.into())?;
        self.0 = self.0.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
        Some((id & libc::NLA_TYPE_MASK as u16, value))
    }
}

impl<'a> Attributes<'a> {
    fn bytes(mut self, wanted: u16) -> Option<&'a [u8]> {
        self.find(|(id, _)| *id == wanted).map(|(_, value)| value)
    }

    /// A byte that a driver may give again, after the kernel's core has cut its value short.
    pub fn last_byte(self, wanted: u16) -> Option<u8> {
        u8::read_from_bytes(self.filter(|(id, _)| *id == wanted).last()?.1).ok()
    }

    /// The bytes that a region has registered. An implicit on-demand one has the length of all memory, and none.
    pub fn registered_bytes(self) -> Option<u64> {
        self.number(attribute::MRLEN).map(|length: i64| length.max(0) as u64)
    }

    /// A number of exactly this width.
    pub fn number<T: FromBytes>(self, id: u16) -> Option<T> {
        T::read_from_bytes(self.bytes(id)?).ok()
    }

    /// A string.
    pub fn text(self, id: u16) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes(id)?.split(|byte| *byte == 0).next()?).into_owned())
    }

    /// An IP address and port.
    pub fn address(self, id: u16) -> Option<SocketAddr> {
        let (&[family_0, family_1, port_0, port_1], rest) = self.bytes(id)?.split_first_chunk()?;
        let ip = match i32::from(u16::from_ne_bytes([family_0, family_1])) {
            libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
            libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
            _ => return None,
        };
        Some(SocketAddr::new(ip, u16::from_be_bytes([port_0, port_1])))
    }

    /// The objects in a message that lists those of `kind`.
    pub fn objects(self, kind: Kind) -> impl Iterator<Item = Self> {
        Self(self.bytes(kind.codes().1).unwrap_or_default()).map(|(_, object)| Self(object))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    type Qp = (Option<u32>, Option<String>, Option<SocketAddr>);

    /// A message that lists `qps`, with the layout and the numbers of the kernel's headers.
    fn listing(qps: &[(u32, String, [u8; 4])]) -> Vec<u8> {
        let mut table = Vec::new();
        for (qp_num, owner, ip) in qps {
            let mut entry = Vec::new();
            put(&mut entry, 29, format!("{owner}\0").as_bytes());
            put(&mut entry, 21, qp_num.as_bytes());
            put(&mut entry, 34, &[2u16.as_bytes(), &[0x12, 0xb7], ip].concat());
            put(&mut table, 20 | 0x8000, &entry);
        }
        dump_request(10, &[(2, b"rxe0\0"), (19, &table)])
    }

    fn parse(datagram: &[u8]) -> io::Result<(Vec<Qp>, bool)> {
        use attribute::*;
        let mut qps = Vec::new();
        let read = |qp: Attributes| (qp.number(LQPN), qp.text(KERN_NAME), qp.address(DST_ADDR));
        let ended = messages(datagram, |message| qps.extend(message.objects(Kind::Qp).map(read)))?;
        Ok((qps, ended))
    }

    fn done(code: i32) -> Vec<u8> {
        [20u32.as_bytes(), 3u16.as_bytes(), &[0; 10], code.as_bytes()].concat()
    }

    #[test]
    fn mlx5s_own_qp_type_and_implicit_regions_are_read_as_meant() {
        let mut entry = Vec::new();
        put(&mut entry, attribute::TYPE, &[0]);
        put(&mut entry, attribute::MRLEN, u64::MAX.as_bytes());
        put(&mut entry, attribute::TYPE, &[0xff]);
        let entry = Attributes(&entry);
        assert_eq!((entry.last_byte(attribute::TYPE), entry.registered_bytes()), (Some(0xff), Some(0)));
    }

    #[test]
    fn a_dump_that_fails_half_way_is_no_short_list() {
        assert_eq!(
            parse(&[listing(&[]), done(-libc::EIO)].concat()).unwrap_err().raw_os_error(),
            Some(libc::EIO)
        );
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: std::env::var("FUZZ_ROUNDS").map_or(2000, |rounds| rounds.parse().unwrap()), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_dump_reads_back_and_garbage_never_panics(
            qps in vec((any::<u32>(), "[a-z_]{0,9}", any::<[u8; 4]>()), 0..5),
            damage in vec((any::<usize>(), prop_oneof![0u8..24, any::<u8>()]), 0..6),
            cut in 0usize..40,
        ) {
            let mut datagram = [listing(&qps), done(0)].concat();
            let expected = qps.into_iter().map(|(qp_num, owner, ip)| (Some(qp_num), Some(owner), Some((ip, 4791).into())));
            prop_assert_eq!(parse(&datagram).unwrap(), (expected.collect(), true));
            let length = datagram.len();
            damage.into_iter().for_each(|(at, byte)| datagram[at % length] = byte);
            if let Ok((found, _)) = parse(&datagram[..length - cut]) {
                prop_assert!(found.len() <= length / ATTRIBUTE_HEADER_BYTES);
            }
        }
    }
}
