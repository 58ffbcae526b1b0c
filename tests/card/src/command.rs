//! The form of the commands that libibverbs writes to the device.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::{ptr, slice};

use crate::abi::*;

/// A command and the room for its response. Each has a generic part, and then mlx5's part.
pub struct Command<'a> {
    /// The descriptor that it was written to.
    pub device: RawFd,
    pub number: u32,
    input: &'a [u8],
    output: &'a mut [u8],
    /// The lengths of the generic parts of the input and the output, which only an extended command gives.
    generic_bytes: Option<(usize, usize)>,
}

/// Reads a structure of plain integers, of which a library of another version may have written less.
fn read<T>(bytes: &[u8]) -> T {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the copy is within both, and any bytes make a valid structure of the ABI.
    unsafe {
        ptr::copy_nonoverlapping(bytes.as_ptr(), value.as_mut_ptr().cast(), bytes.len().min(size_of::<T>()));
        value.assume_init()
    }
}

/// Writes as much of `value` as fits.
fn write<T>(room: &mut [u8], value: T) {
    // SAFETY: the copy is within both.
    unsafe {
        ptr::copy_nonoverlapping((&raw const value).cast(), room.as_mut_ptr(), room.len().min(size_of::<T>()))
    }
}

impl<'a> Command<'a> {
    /// Also fills the response with zeroes.
    ///
    /// # Safety
    /// `bytes` is a command of libibverbs, whose room for the response outlives the result.
    pub unsafe fn parse(device: RawFd, bytes: &'a [u8]) -> Self {
        let header: ib_uverbs_cmd_hdr = read(bytes);
        let mut input = &bytes[size_of_val(&header)..];
        let (in_words, out_words) = (usize::from(header.in_words), usize::from(header.out_words));
        // Both forms go on with the address for the response, if there is one.
        let response = read::<u64>(input) as *mut u8;
        let (mut room, mut generic_bytes) = (out_words * 4, None);
        if header.command & IB_USER_VERBS_CMD_FLAG_EXTENDED != 0 {
            let extension: ib_uverbs_ex_cmd_hdr = read(input);
            input = &input[size_of_val(&extension)..];
            room = (out_words + usize::from(extension.provider_out_words)) * 8;
            generic_bytes = Some((in_words * 8, out_words * 8));
        }
        // SAFETY: the header gives the room that libibverbs has at that address.
        let output = if room == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(response, room) } };
        output.fill(0);
        Self { device, number: header.command, input, output, generic_bytes }
    }

    /// The generic part.
    pub fn body<Generic>(&self) -> Generic {
        read(self.input)
    }

    /// The generic part and mlx5's.
    pub fn parts<Generic, Mlx5>(&self) -> (Generic, Mlx5) {
        let (generic, mlx5) =
            self.input.split_at(self.generic_bytes.map_or(size_of::<Generic>(), |bytes| bytes.0));
        (read(generic), read(mlx5))
    }

    /// Gives a response with nothing of mlx5's.
    pub fn respond<Generic>(&mut self, generic: Generic) {
        self.respond_in_parts((generic, ()));
    }

    /// Gives a response with both parts.
    pub fn respond_in_parts<Generic, Mlx5>(&mut self, (generic, mlx5): (Generic, Mlx5)) {
        let middle = self.generic_bytes.map_or(size_of::<Generic>(), |bytes| bytes.1).min(self.output.len());
        write(&mut self.output[..middle], generic);
        write(&mut self.output[middle..], mlx5);
    }
}
