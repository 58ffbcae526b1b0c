//! The names of the verbs API's enumerations.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Declares an enum with each variant's number in the C API and its name in our outputs.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $number:literal, $text:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        pub enum $name {
            $(#[serde(rename = $text)] $variant,)*
            /// Not known, or none that has a name here.
            #[default]
            #[serde(rename = "unknown", other)]
            Unknown,
        }

        impl From<u32> for $name {
            fn from(number: u32) -> Self {
                match number {
                    $($number => Self::$variant,)*
                    _ => Self::Unknown,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.pad(match self {
                    $(Self::$variant => $text,)*
                    Self::Unknown => "unknown",
                })
            }
        }
    };
}

named! {
    /// The transport of a queue pair. Smi and Gsi are the kernel's management QPs.
    QpType {
        Smi = 0, "SMI";
        Gsi = 1, "GSI";
        Rc = 2, "RC";
        Uc = 3, "UC";
        Ud = 4, "UD";
        Raw = 8, "RAW";
        XrcSend = 9, "XRC_SEND";
        XrcRecv = 10, "XRC_RECV";
        Driver = 0xff, "DRIVER";
    }
}

impl QpType {
    /// Whether a QP of this type has one peer.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Rc | Self::Uc | Self::XrcSend | Self::XrcRecv)
    }
}

named! {
    /// The state of a queue pair.
    QpState {
        Reset = 0, "RESET";
        Init = 1, "INIT";
        Rtr = 2, "RTR";
        Rts = 3, "RTS";
        Sqd = 4, "SQD";
        Sqe = 5, "SQE";
        Err = 6, "ERR";
    }
}

named! {
    /// What a request asks for. Recv is ours: the verbs API has no opcode for a posted receive.
    Opcode {
        Write = 0, "write";
        WriteImm = 1, "write_imm";
        Send = 2, "send";
        SendImm = 3, "send_imm";
        Read = 4, "read";
        CmpSwap = 5, "cmp_swap";
        FetchAdd = 6, "fetch_add";
        LocalInv = 7, "local_inv";
        BindMw = 8, "bind_mw";
        SendInv = 9, "send_inv";
        Tso = 10, "tso";
        Driver = 11, "driver";
        Flush = 14, "flush";
        AtomicWrite = 15, "atomic_write";
        Recv = 128, "recv";
    }
}

impl Opcode {
    /// Whether a request of this kind names the peer's memory, by an address and an rkey.
    pub fn is_remote(self) -> bool {
        use Opcode::*;
        matches!(self, Write | WriteImm | Read | CmpSwap | FetchAdd | Flush | AtomicWrite)
    }
}

named! {
    /// The asynchronous events that are errors.
    AsyncEvent {
        CqErr = 0, "CQ_ERR";
        QpFatal = 1, "QP_FATAL";
        QpReqErr = 2, "QP_REQ_ERR";
        QpAccessErr = 3, "QP_ACCESS_ERR";
        PathMigErr = 7, "PATH_MIG_ERR";
        DeviceFatal = 8, "DEVICE_FATAL";
        PortErr = 10, "PORT_ERR";
        SrqErr = 14, "SRQ_ERR";
    }
}

/// The status of a completion: an `ibv_wc_status`. It displays as its name and number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Status(pub u32);

impl Status {
    /// The name of the C constant, without its prefix.
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 24] = [
            "SUCCESS",
            "LOC_LEN_ERR",
            "LOC_QP_OP_ERR",
            "LOC_EEC_OP_ERR",
            "LOC_PROT_ERR",
            "WR_FLUSH_ERR",
            "MW_BIND_ERR",
            "BAD_RESP_ERR",
            "LOC_ACCESS_ERR",
            "REM_INV_REQ_ERR",
            "REM_ACCESS_ERR",
            "REM_OP_ERR",
            "RETRY_EXC_ERR",
            "RNR_RETRY_EXC_ERR",
            "LOC_RDD_VIOL_ERR",
            "REM_INV_RD_REQ_ERR",
            "REM_ABORT_ERR",
            "INV_EECN_ERR",
            "INV_EEC_STATE_ERR",
            "FATAL_ERR",
            "RESP_TIMEOUT_ERR",
            "GENERAL_ERR",
            "TM_ERR",
            "TM_RNDV_INCOMPLETE",
        ];
        NAMES.get(self.0 as usize).unwrap_or(&"UNKNOWN")
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ({})", self.name(), self.0)
    }
}

/// An error number. It displays as its name and meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Errno(pub i32);

impl fmt::Display for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match nix::errno::Errno::from_raw(self.0) {
            nix::errno::Errno::UnknownErrno => write!(formatter, "errno {}", self.0),
            known => write!(formatter, "{known:?} ({})", known.desc()),
        }
    }
}
