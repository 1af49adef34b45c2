//! Who may keep how many frames behind holes. The fewer are free, the lower everyone's limit.

/// Frames that one stack keeps behind holes.
pub(crate) const REASSEMBLY_FRAMES: usize = 2048;
/// A connection holds fewer than are free, and an address this many times that, however many connections it has.
const ADDRESS_SHARE: usize = 15;

pub(crate) struct Reassembly {
    free: usize,
    /// Addresses that share a group share a limit.
    by_group: [u16; 256],
}

impl Reassembly {
    pub fn new() -> Self {
        Self { free: REASSEMBLY_FRAMES, by_group: [0; 256] }
    }

    /// For a connection that holds `held`.
    pub(super) fn has_room(&self, group: u8, held: usize) -> bool {
        held < self.free && usize::from(self.by_group[usize::from(group)]) < ADDRESS_SHARE * self.free
    }

    pub(super) fn take(&mut self, group: u8) {
        self.free -= 1;
        self.by_group[usize::from(group)] += 1;
    }

    pub(super) fn give_back(&mut self, group: u8, frames: usize) {
        self.free += frames;
        self.by_group[usize::from(group)] -= frames as u16;
    }
}
