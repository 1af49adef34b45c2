//! Whether a drive's volatile cache holds writes that hosts have been told are done.

use std::sync::atomic::Ordering::SeqCst;

use shunt_netstack::sync::{AtomicBool, AtomicU64};

/// Time is cut into eras, each ended by the start of a flush on any core. A flush that succeeds has saved the
/// writes that finished in its era or before. So a core stores here once an era, and not once a write.
pub(super) struct Cache {
    era: AtomicU64,
    written: AtomicU64,
    saved: AtomicU64,
    has_lost_writes: AtomicBool,
}

impl Cache {
    pub fn new() -> Self {
        let [era, written, saved] = [1, 0, 0].map(AtomicU64::new);
        Self { era, written, saved, has_lost_writes: AtomicBool::new(false) }
    }

    /// Call it after a write has finished, and before its host hears of that.
    #[inline]
    pub fn note_write(&self) {
        let era = self.era.load(SeqCst);
        if self.written.load(SeqCst) < era {
            self.written.fetch_max(era, SeqCst);
        }
    }

    /// Returns the era that the flush ends.
    pub fn begin_flush(&self) -> u64 {
        self.era.fetch_add(1, SeqCst)
    }

    pub fn note_saved(&self, era: u64) {
        self.saved.fetch_max(era, SeqCst);
    }

    /// No core may be writing.
    pub fn note_shutdown(&self) {
        self.note_saved(self.begin_flush());
    }

    /// The drive may have lost its cache, and no core is writing.
    pub fn distrust(&self) {
        if self.is_dirty() {
            self.set_lost_writes(true);
            self.note_shutdown();
        }
    }

    pub fn is_dirty(&self) -> bool {
        self.written.load(SeqCst) > self.saved.load(SeqCst)
    }

    pub fn has_lost_writes(&self) -> bool {
        self.has_lost_writes.load(SeqCst)
    }

    pub fn set_lost_writes(&self, has_lost: bool) {
        self.has_lost_writes.store(has_lost, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_saves_only_what_finished_before_it_began() {
        let cache = Cache::new();
        cache.note_write();
        let first = cache.begin_flush();
        cache.note_write();
        let second = cache.begin_flush();
        cache.note_saved(first);
        assert!(cache.is_dirty());
        cache.note_saved(second);
        cache.note_saved(first);
        cache.distrust();
        assert!(!cache.has_lost_writes());
        cache.note_write();
        cache.distrust();
        assert!(cache.has_lost_writes());
    }
}

#[cfg(all(test, feature = "loom"))]
mod models {
    use std::sync::Arc;

    use shunt_netstack::sync::model::{check, spawn};

    use super::*;

    #[test]
    fn another_cores_older_write_never_hides_one_that_a_flush_has_missed() {
        let caught = check(|| {
            let cache = Arc::new(Cache::new());
            let other = Arc::clone(&cache);
            let other = spawn(move || other.note_write());
            let era = cache.begin_flush();
            cache.note_write();
            cache.note_saved(era);
            other.join().unwrap();
            cache.is_dirty()
        });
        assert_eq!(caught, ["split fetch_max"]);
    }
}
