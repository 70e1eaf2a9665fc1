//! A device's memory, and the checks on each access to it.

use crate::errors::{ILLEGAL_ADDRESS, INVALID_VALUE, MISALIGNED_ADDRESS, OUT_OF_MEMORY, Result};
use std::ops::Range;

/// Not a NaN when repeated, since a NaN could pass for one that a test expects.
pub const POISON: u8 = 0xdb;

/// An address is an allocation's number and then an offset. Numbers are never used twice, so neither an overrun nor
/// a stale address can reach another allocation.
const OFFSET_BITS: u32 = 36;
const WINDOW_BITS: u32 = 28;

#[derive(Clone, Copy, PartialEq)]
pub enum Space {
    Generic,
    Local,
    Shared,
    Const,
    Global,
}

impl Space {
    /// Where a small space begins. They all lie below the first allocation.
    pub fn base(self) -> u64 {
        (self as u64) << WINDOW_BITS
    }

    #[inline(always)]
    fn resolve(self, address: u64) -> Space {
        match (self, address >> WINDOW_BITS) {
            (Space::Generic, 1) => Space::Local,
            (Space::Generic, 2) => Space::Shared,
            (Space::Generic, 3) => Space::Const,
            _ => self,
        }
    }
}

#[inline(always)]
fn split(address: u64) -> (usize, usize) {
    (((address >> OFFSET_BITS) as usize).wrapping_sub(1), (address & ((1 << OFFSET_BITS) - 1)) as usize)
}

pub fn share_an_allocation(a: u64, b: u64) -> bool {
    split(a).0 == split(b).0
}

#[derive(Default)]
pub struct Memory {
    /// A freed one is empty.
    allocations: Vec<Box<[u8]>>,
    used: usize,
    /// The main memory that kernels can reach, by the number of the allocation that stands for it.
    mapped: Vec<(usize, Range<usize>)>,
    /// What a kernel has stored there, which the host does not see before its stream gets that far.
    pub in_transit: Vec<(usize, Vec<u8>)>,
}

impl Memory {
    pub fn allocate(&mut self, bytes: usize, cap: usize) -> Result<u64> {
        if bytes == 0 {
            return Err(INVALID_VALUE);
        }
        if bytes > (cap - self.used).min(1 << OFFSET_BITS) {
            return Err(OUT_OF_MEMORY);
        }
        self.used += bytes;
        self.allocations.push(vec![POISON; bytes].into());
        Ok((self.allocations.len() as u64) << OFFSET_BITS)
    }

    pub fn free(&mut self, address: u64) -> Result {
        let (number, offset) = split(address);
        let allocation = self.allocations.get_mut(number).filter(|bytes| offset == 0 && !bytes.is_empty());
        self.used -= std::mem::take(allocation.ok_or(INVALID_VALUE)?).len();
        Ok(())
    }

    pub fn map(&mut self, host: Range<usize>) -> u64 {
        self.mapped.push((self.allocations.len(), host));
        self.allocations.push(Box::default());
        (self.allocations.len() as u64) << OFFSET_BITS
    }

    /// Returns the address that it had, if any.
    pub fn unmap(&mut self, start: usize) -> Option<u64> {
        let (number, _) = self.mapped.extract_if(.., |(_, host)| host.start == start).next()?;
        Some((number as u64 + 1) << OFFSET_BITS)
    }

    fn on_host(&self, address: u64, bytes: usize) -> Option<usize> {
        let (number, offset) = split(address);
        let (_, host) = self.mapped.iter().find(|(mapped, _)| *mapped == number)?;
        (offset + bytes <= host.len()).then(|| host.start + offset)
    }

    #[inline(always)]
    fn read(&mut self, address: u64, bytes: usize) -> Option<&[u8]> {
        let on_host = self.on_host(address, bytes).map(std::ptr::with_exposed_provenance::<u8>);
        // SAFETY: the range is registered, and so is the caller's to keep valid.
        on_host
            .map(|start| unsafe { std::slice::from_raw_parts(start, bytes) })
            .or_else(|| self.range(address, bytes).map(|it| &*it))
    }

    #[inline(always)]
    fn room_at(&mut self, address: u64, bytes: usize) -> Option<&mut [u8]> {
        match self.on_host(address, bytes) {
            Some(start) => Some(&mut self.in_transit.push_mut((start, vec![0; bytes])).1),
            None => self.range(address, bytes),
        }
    }

    pub fn free_all(&mut self) {
        self.mapped.clear();
        self.allocations.fill_with(Box::default);
        self.used = 0;
    }

    #[inline(always)]
    pub fn range(&mut self, address: u64, bytes: usize) -> Option<&mut [u8]> {
        let (number, offset) = split(address);
        if number >= self.allocations.len() && number != usize::MAX && crate::settings::SETTINGS.shares_main_memory {
            // SAFETY: a test that asks for this passes only addresses of live tensors, and their thread is in here.
            return Some(unsafe {
                std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address as usize), bytes)
            });
        }
        self.allocations.get_mut(number)?.get_mut(offset..offset.checked_add(bytes)?)
    }
}

/// All that one thread can reach.
pub struct Spaces<'a> {
    pub global: &'a mut Memory,
    pub local: &'a mut [u8],
    pub shared: &'a mut [u8],
    pub constants: &'a [u8],
    pub flip: &'a mut Option<u32>,
}

#[inline(always)]
pub fn check_alignment(address: u64, bytes: u8) -> Result {
    if address & (u64::from(bytes) - 1) == 0 { Ok(()) } else { Err(MISALIGNED_ADDRESS) }
}

#[inline(always)]
fn within(space: Space, address: u64, bytes: u8) -> Range<usize> {
    let start = address.wrapping_sub(space.base()) as usize;
    start..start.wrapping_add(bytes.into())
}

impl Spaces<'_> {
    #[inline(always)]
    pub fn load(&mut self, space: Space, address: u64, bytes: u8) -> Result<u64> {
        check_alignment(address, bytes)?;
        let source = match space.resolve(address) {
            Space::Local => self.local.get(within(Space::Local, address, bytes)),
            Space::Shared => self.shared.get(within(Space::Shared, address, bytes)),
            Space::Const => self.constants.get(within(Space::Const, address, bytes)),
            Space::Global | Space::Generic => self.global.read(address, bytes.into()),
        };
        let mut word = [0; 8];
        word[..bytes.into()].copy_from_slice(source.ok_or(ILLEGAL_ADDRESS)?);
        Ok(u64::from_le_bytes(word))
    }

    #[inline(always)]
    pub fn store(&mut self, space: Space, address: u64, bytes: u8, mut value: u64) -> Result {
        check_alignment(address, bytes)?;
        let target = match space.resolve(address) {
            Space::Local => self.local.get_mut(within(Space::Local, address, bytes)),
            Space::Shared => self.shared.get_mut(within(Space::Shared, address, bytes)),
            Space::Const => None,
            Space::Global | Space::Generic => {
                if let Some(bit) = self.flip.take() {
                    value ^= 1 << (bit % (8 * u32::from(bytes)));
                }
                self.global.room_at(address, bytes.into())
            }
        };
        target.ok_or(ILLEGAL_ADDRESS)?.copy_from_slice(&value.to_le_bytes()[..bytes.into()]);
        Ok(())
    }
}
