//! Shares the values that many records repeat, such as node names and volume attributes.
//!
//! Each pool is a bounded table that forgets on a collision. A miss only costs a copy, so nothing
//! has to be counted or swept.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use smol_str::SmolStr;

use super::AccessMode;
use super::topology::Segment;
use super::volume::VolumeTraits;

pub trait Intern {
    /// An equal value, which shares its allocation with earlier ones where it can. A value that is
    /// unique to its record would only push others out.
    fn interned(self) -> Self;
}

/// Room for the names of a few thousand nodes, with few collisions.
const MANY: u64 = 1 << 15;
/// For values that vary by class. Where each volume has its own, the pool pins few dead ones.
const FEW: u64 = 1 << 9;

fn share<T: Clone + Eq + Hash>(pool: &mut BTreeMap<u64, T>, slots: u64, value: T) -> T {
    let slot = BuildHasherDefault::<DefaultHasher>::default().hash_one(&value) % slots;
    let known = pool.entry(slot).or_insert_with(|| value.clone());
    if *known != value {
        *known = value;
    }
    known.clone()
}

macro_rules! pools {
    ($($type:ty, $slots:ident $(, if $is_worth_it:path)?;)*) => {$(
        impl Intern for $type {
            fn interned(self) -> Self {
                thread_local!(static POOL: RefCell<BTreeMap<u64, $type>> = const { RefCell::new(BTreeMap::new()) });
                $(if !$is_worth_it(&self) {
                    return self;
                })?
                POOL.with_borrow_mut(|pool| share(pool, $slots, self))
            }
        }
    )*};
}

pools! {
    SmolStr, MANY, if SmolStr::is_heap_allocated;
    Arc<[AccessMode]>, FEW;
    Arc<[Segment]>, MANY;
    Arc<[SmolStr]>, MANY;
    Arc<VolumeTraits>, FEW;
}

impl<T: Intern> Intern for Option<T> {
    fn interned(self) -> Self {
        self.map(T::interned)
    }
}

/// Makes `text` share the allocation of `other`, if the two are equal. This is for a value that only
/// the records of one volume have in common.
pub fn share_text(text: &mut SmolStr, other: &SmolStr) {
    if text == other {
        text.clone_from(other);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_share_one_allocation_and_a_collision_changes_no_value() {
        let name = |n: u64| SmolStr::from(format!("ip-10-0-{n}.eu-west-1.compute.internal"));
        assert_eq!(name(0).interned().as_ptr(), name(0).interned().as_ptr());
        assert!((0..2 * MANY).all(|n| name(n).interned() == name(n)));
    }
}
