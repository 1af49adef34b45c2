//! loom's atomics, in which a model's run can relax one ordering, or split one update into a load and a store.

use std::sync::atomic::Ordering::{self, Relaxed};

use super::model::is_planted;

#[track_caller]
fn weakened(operation: &'static str, order: Ordering) -> Ordering {
    if order != Relaxed && is_planted(operation, "relaxed") { Relaxed } else { order }
}

#[track_caller]
pub fn fence(order: Ordering) {
    if weakened("fence", order) != Relaxed {
        loom::sync::atomic::fence(order);
    }
}

macro_rules! atomic {
    ($name:ident($value:ty) $(, $update:ident: $combine:expr)*) => {
        #[derive(Default)]
        pub struct $name(loom::sync::atomic::$name);

        impl $name {
            pub fn new(value: $value) -> Self {
                Self(value.into())
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $value {
                self.0.load(weakened("load", order))
            }

            /// As a swap: loom lets a plain store land inside another thread's update, which no CPU does.
            #[track_caller]
            pub fn store(&self, value: $value, order: Ordering) {
                self.0.swap(value, weakened("store", order));
            }

            #[track_caller]
            pub fn compare_exchange(
                &self,
                expected: $value,
                new: $value,
                order: Ordering,
                _on_failure: Ordering,
            ) -> Result<$value, $value> {
                if is_planted("compare_exchange", "split") {
                    return self.in_two_steps(|old| (old == expected).then_some(new));
                }
                self.0.compare_exchange(expected, new, weakened("compare_exchange", order), Relaxed)
            }

            $(
                #[track_caller]
                pub fn $update(&self, value: $value, order: Ordering) -> $value {
                    if is_planted(stringify!($update), "split") {
                        return self.in_two_steps(|old| Some($combine(old, value))).unwrap_or_else(|old| old);
                    }
                    self.0.$update(value, weakened(stringify!($update), order))
                }
            )*

            fn in_two_steps(&self, new: impl FnOnce($value) -> Option<$value>) -> Result<$value, $value> {
                let old = self.0.load(Ordering::Acquire);
                self.0.swap(new(old).ok_or(old)?, Ordering::Release);
                Ok(old)
            }
        }
    };
}

atomic!(AtomicBool(bool), swap: |_, new| new);
atomic!(AtomicU32(u32), fetch_add: u32::wrapping_add);
atomic!(AtomicU64(u64), fetch_add: u64::wrapping_add, fetch_sub: u64::wrapping_sub, fetch_max: u64::max);
atomic!(AtomicUsize(usize), fetch_add: usize::wrapping_add, fetch_sub: usize::wrapping_sub);
