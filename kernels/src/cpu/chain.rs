//! Runs a stretch of `f32` arithmetic with its running value in vector registers.
//!
//! A loop for each instruction would store every value and load it again, which costs more than the arithmetic.

use super::routine::{Routine, compiled};
use super::tensor::Pointer;
use super::vector::Vector;
use crate::Simd;
use crate::simd::prefetch_far;

/// A value, by its number. The first are the streams themselves.
pub type Id = usize;

/// A dense `f32` value of the tile, or one number for all of it.
#[derive(Clone, Copy, PartialEq)]
pub struct Source {
    pub id: Id,
    pub is_scalar: bool,
}

/// What happens to the running value, `x`.
#[derive(Clone, Copy)]
pub enum Link {
    Load(Source),
    Store(Id),
    Add(Source),
    Sub(Source),
    SubFrom(Source),
    Mul(Source),
    Div(Source),
    DivInto(Source),
    Sqrt,
    /// `x * a + b`.
    MulAdd(Source, Source),
    /// `a * b + x`.
    AddProduct(Source, Source),
    /// Asks for the same elements of a stream's next tile.
    Fetch(Id),
}

/// `starts` has the place of each value that a link names. All but the scalars have `count` elements, and two of them
/// are either apart or the same.
pub struct Chain {
    pub links: *const [Link],
    pub starts: *const Pointer,
    pub count: usize,
}

pub fn runner(level: Simd) -> unsafe fn(&Chain) {
    compiled::<Follow>(level)
}

struct Follow;

impl Routine for Follow {
    type Arguments = Chain;

    #[inline(always)]
    unsafe fn run(level: Simd, chain: &Chain) {
        // SAFETY: the level has the vectors, and the caller vouches for the chain.
        unsafe {
            match level {
                #[cfg(target_arch = "x86_64")]
                Simd::Avx512 => follow_all::<std::arch::x86_64::__m512, 16>(chain),
                #[cfg(target_arch = "x86_64")]
                Simd::Avx2 => follow_all::<std::arch::x86_64::__m256, 8>(chain),
                _ => follow_all::<[f32; 4], 8>(chain),
            }
        }
    }
}

/// The running value takes `MOST` registers, and fewer towards the end.
#[inline(always)]
unsafe fn follow_all<V: Vector<Item = f32>, const MOST: usize>(chain: &Chain) {
    let mut first = 0;
    while first < chain.count {
        let left = chain.count - first;
        // SAFETY: each call stays below the count.
        first += unsafe {
            match left / V::LANES {
                whole if whole >= MOST => follow::<V, MOST>(chain, first, MOST * V::LANES),
                4.. => follow::<V, 4>(chain, first, 4 * V::LANES),
                _ => follow::<V, 1>(chain, first, left.min(V::LANES)),
            }
        };
    }
}

/// Takes `count` elements through all the links, and gives that number back.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn follow<V: Vector<Item = f32>, const VECTORS: usize>(chain: &Chain, first: usize, count: usize) -> usize {
    // SAFETY: the rules of `Chain`, for elements below its count.
    unsafe {
        let mut running = [V::splat(0.0); VECTORS];
        // Each source doubles the code, so that the choice between its kinds is made outside the vectors' loop.
        macro_rules! update {
            ($x:pat => $value:expr) => {
                update!(@[] vector; $x => $value)
            };
            ($($source:ident),+; $x:pat => $value:expr) => {
                update!(@[] vector $(, $source)+; $x => $value)
            };
            (@[$($loads:tt)*] $vector:ident; $x:pat => $value:expr) => {
                for $vector in 0..VECTORS {
                    $($loads)*
                    let $x = running[$vector];
                    running[$vector] = $value;
                }
            };
            (@[$($loads:tt)*] $vector:ident, $source:ident $(, $rest:ident)*; $x:pat => $value:expr) => {{
                let start = (*chain.starts.add($source.id)).cast::<f32>();
                if $source.is_scalar {
                    let $source = V::splat(*start);
                    update!(@[$($loads)*] $vector $(, $rest)*; $x => $value)
                } else {
                    update!(
                        @[$($loads)* let $source = V::load_part::<VECTORS>(start.add(first), $vector, count);]
                        $vector $(, $rest)*; $x => $value
                    )
                }
            }};
        }
        for link in &*chain.links {
            match *link {
                Link::Load(a) => update!(a; _ => a),
                Link::Add(a) => update!(a; x => x.add(a)),
                Link::Sub(a) => update!(a; x => x.sub(a)),
                Link::SubFrom(a) => update!(a; x => a.sub(x)),
                Link::Mul(a) => update!(a; x => x.mul(a)),
                Link::Div(a) => update!(a; x => x.div(a)),
                Link::DivInto(a) => update!(a; x => a.div(x)),
                Link::Sqrt => update!(x => x.sqrt()),
                Link::MulAdd(a, b) => update!(a, b; x => x.fma(a, b)),
                Link::AddProduct(a, b) => update!(a, b; x => a.fma(b, x)),
                Link::Store(id) => {
                    let start = (*chain.starts.add(id)).cast::<f32>().add(first);
                    for vector in 0..VECTORS {
                        running[vector].store_part::<VECTORS>(start, vector, count);
                    }
                }
                Link::Fetch(id) => {
                    let start = (*chain.starts.add(id)).add((chain.count + first) * size_of::<f32>());
                    (0..size_of_val(&running).div_ceil(64)).for_each(|line| prefetch_far(start.add(64 * line).0));
                }
            }
        }
    }
    count
}
