//! The driver's ioctls: doorbell pages and DEVX.

use std::slice;

use nix::errno::Errno;

use crate::abi::*;
use crate::card::Card;
use crate::events::Subscription;
use crate::firmware::{self, Object};

/// `RDMA_VERBS_IOCTL`.
pub const REQUEST: libc::Ioctl = libc::_IOWR::<ib_uverbs_ioctl_hdr>(0x1b, 1);

/// `ib_uverbs_attr`, without its unions.
#[repr(C)]
struct Attribute {
    id: u16,
    bytes: u16,
    flags: u16,
    reserved: u16,
    /// A handle, a value of up to eight bytes, or the address of a longer value or of an output.
    data: u64,
}

/// A method of some kind of object, and its arguments.
pub struct Call<'a> {
    object: u32,
    method: u32,
    attributes: &'a mut [Attribute],
}

impl<'a> Call<'a> {
    /// # Safety
    /// `header` is an ioctl of libibverbs. It and its buffers outlive the result.
    pub unsafe fn at(header: *mut ib_uverbs_ioctl_hdr) -> Self {
        // SAFETY: the attributes follow the header.
        unsafe {
            let attributes = slice::from_raw_parts_mut(header.add(1).cast(), (*header).num_attrs.into());
            Self { object: (*header).object_id.into(), method: (*header).method_id.into(), attributes }
        }
    }

    fn attribute(&mut self, id: u32) -> Result<&mut Attribute, Errno> {
        self.attributes.iter_mut().find(|attribute| u32::from(attribute.id) == id).ok_or(Errno::EINVAL)
    }

    fn value(&mut self, id: u32) -> Result<u64, Errno> {
        Ok(self.attribute(id)?.data)
    }

    /// A firmware command, which is always too long to be in the attribute itself.
    fn input(&mut self, id: u32) -> Result<&'a [u8], Errno> {
        let attribute = self.attribute(id)?;
        // SAFETY: the attribute gives the address and length of the caller's buffer.
        Ok(unsafe { slice::from_raw_parts(attribute.data as _, attribute.bytes.into()) })
    }

    /// An output, filled with zeroes.
    fn output(&mut self, id: u32) -> Result<&'a mut [u8], Errno> {
        let attribute = self.attribute(id)?;
        attribute.flags |= UVERBS_ATTR_F_VALID_OUTPUT as u16;
        // SAFETY: the attribute gives the address and length of the caller's buffer.
        let output = unsafe { slice::from_raw_parts_mut(attribute.data as *mut u8, attribute.bytes.into()) };
        output.fill(0);
        Ok(output)
    }

    fn give(&mut self, id: u32, value: u32) -> Result<(), Errno> {
        *self.output(id)?.first_chunk_mut().ok_or(Errno::EINVAL)? = value.to_ne_bytes();
        Ok(())
    }

    fn run_firmware(&mut self, card: &mut Card, input: u32, output: u32) -> Result<(), Errno> {
        firmware::answer(card, self.input(input)?, self.output(output)?)
    }
}

/// The handle of a DEVX object has its kind in the top byte.
fn handle_for(object: Object) -> u64 {
    u64::from(match object {
        Object::Cq(handle) => 1 << 24 | handle,
        Object::Rq(handle) => 2 << 24 | handle,
        Object::Qp(handle) => 3 << 24 | handle,
    })
}

fn object_of(handle: u64) -> Result<Object, Errno> {
    let kinds = [Object::Cq, Object::Rq, Object::Qp].map(|kind| kind(handle as u32 & 0xff_ffff));
    kinds.into_iter().find(|&object| handle_for(object) == handle).ok_or(Errno::EINVAL)
}

/// Carries out one ioctl.
pub fn answer(card: &mut Card, call: &mut Call) -> Result<(), Errno> {
    match (call.object, call.method) {
        (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC) => {
            // Offset 0 is the only one at which a shared mapping of /dev/zero can be written.
            call.output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET)?;
            call.give(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, 4096)?;
            call.give(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, card.serial())?;
        }
        (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY) => (),
        (MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG) => {
            let id =
                card.devx_memory.insert(call.value(MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR)?).ok_or(Errno::ENOMEM)?;
            call.attribute(MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE)?.data = id.into();
            call.give(MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID, id)?;
        }
        (MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG) => {
            card.devx_memory
                .remove(call.value(MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE)? as u32)
                .ok_or(Errno::EINVAL)?;
        }
        (MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_QUERY_EQN) => {
            call.give(MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN, 0)?
        }
        (MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER) => {
            call.run_firmware(card, MLX5_IB_ATTR_DEVX_OTHER_CMD_IN, MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT)?;
        }
        (MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_SUBSCRIBE_EVENT) => subscribe(card, call)?,
        (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_CREATE) => {
            let input = call.input(MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN)?;
            let object = firmware::create(card, input, call.output(MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT)?)?;
            call.attribute(MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE)?.data = handle_for(object);
        }
        (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_MODIFY) => {
            call.run_firmware(
                card,
                MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN,
                MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT,
            )?;
        }
        (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_QUERY) => {
            call.run_firmware(card, MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN, MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_OUT)?;
        }
        (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_DESTROY) => {
            firmware::destroy(card, object_of(call.value(MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE)?)?)?;
        }
        (MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD, MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC) => {
            call.attribute(MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE)?.data =
                card.channels.open(None)? as u64;
        }
        // This makes libibverbs use `write` for every ordinary command.
        _ => return Err(Errno::ENOTTY),
    }
    Ok(())
}

/// Only QPs have events, so any other subscription succeeds and brings nothing.
fn subscribe(card: &mut Card, call: &mut Call) -> Result<(), Errno> {
    if let Ok(Object::Qp(handle)) =
        call.value(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE).and_then(object_of)
    {
        card.qp(handle)?.events = Some(Subscription {
            channel: call.value(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_HANDLE)? as _,
            cookie: call.value(MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_COOKIE)?,
            is_devx: true,
            was_sent: false,
        });
    }
    Ok(())
}
