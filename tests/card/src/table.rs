//! Objects by handle, in one process or on a fabric.

use std::mem::MaybeUninit;

/// The most objects of one kind that may exist at a time.
pub const MAX_OBJECTS: u32 = 1 << 17;

/// A table's part of the fabric file. Zeroes make an empty one.
#[repr(C)]
pub struct SharedSlots<T> {
    /// How many slots have been initialised.
    used: usize,
    slots: [MaybeUninit<Option<T>>; MAX_OBJECTS as usize],
}

/// Objects by handle.
pub enum Table<T: 'static> {
    /// Like a real card, it soon hands out a freed number again.
    Private { slots: Vec<Option<T>>, freed: Vec<u32> },
    /// It hands out a freed number as late as it can, so that a dead peer stays dead and a stale key stale.
    Shared(&'static mut SharedSlots<T>),
}

impl<T> Table<T> {
    /// An empty table of this process's own.
    pub const fn new() -> Self {
        Self::Private { slots: Vec::new(), freed: Vec::new() }
    }

    fn slots(&mut self) -> &mut [Option<T>] {
        match self {
            Self::Private { slots, .. } => slots,
            // SAFETY: `insert` initialises a slot before it counts it.
            Self::Shared(shared) => unsafe { shared.slots[..shared.used].assume_init_mut() },
        }
    }

    /// Every handle is below this.
    pub fn end(&mut self) -> u32 {
        self.slots().len() as u32
    }

    /// The new object's handle, unless the table is full.
    pub fn insert(&mut self, object: T) -> Option<u32> {
        let end = self.end();
        let handle = match self {
            Self::Private { slots, freed } if freed.is_empty() && end < MAX_OBJECTS => {
                slots.push(None);
                end
            }
            Self::Private { freed, .. } => freed.pop()?,
            Self::Shared(shared) if end < MAX_OBJECTS => {
                shared.slots[shared.used].write(None);
                shared.used += 1;
                end
            }
            Self::Shared(_) => self.slots().iter().position(Option::is_none)? as u32,
        };
        self.slots()[handle as usize] = Some(object);
        Some(handle)
    }

    /// The object, if it exists.
    pub fn get(&mut self, handle: u32) -> Option<&mut T> {
        self.slots().get_mut(handle as usize)?.as_mut()
    }

    /// Destroys the object, if it exists.
    pub fn remove(&mut self, handle: u32) -> Option<T> {
        let object = self.slots().get_mut(handle as usize)?.take()?;
        if let Self::Private { freed, .. } = self {
            freed.push(handle);
        }
        Some(object)
    }
}
