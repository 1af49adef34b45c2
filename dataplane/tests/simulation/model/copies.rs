//! Copy takes blocks from the first half of a namespace to the second, so nothing is a copy of a copy.

use shunt_netstack::Nanos;

use super::{Action, CommandId, Model, Tick};
use crate::blocks::Content;

impl Model {
    /// `sources` has a block for each that it writes.
    pub fn begin_copy(
        &mut self,
        now: Nanos,
        host: usize,
        namespace: usize,
        fua: bool,
        to: u64,
        sources: Vec<u64>,
    ) -> CommandId {
        let (id, _) = self.begin(now, host, namespace, Action::Copy { fua }, to..to + sources.len() as u64);
        let (command, space) = (&mut self.commands[id], &mut self.namespaces[namespace]);
        command.floors = sources.iter().map(|&lba| space.blocks[lba as usize].floor).collect();
        command.sources = sources;
        space.copies.push(id);
        id
    }

    /// The copies to a block, newest first, each with the block that it takes and that one's floor.
    pub(super) fn copies_to(
        &self,
        namespace: usize,
        lba: u64,
    ) -> impl Iterator<Item = (CommandId, u64, Tick)> {
        let space = &self.namespaces[namespace];
        space.copies.iter().rev().filter_map(move |&id| {
            let copy = &self.commands[id];
            let index = lba.checked_sub(copy.blocks.start)? as usize;
            let (&source, floor) = (copy.sources.get(index)?, copy.floors[index]);
            let era = copy.end.as_ref().map_or(space.era, |end| end.era);
            Some((id, source, if era == copy.era { floor.current } else { floor.durable }))
        })
    }

    /// Those of them that may have found `content` at their source.
    pub(super) fn copiers(
        &self,
        namespace: usize,
        lba: u64,
        content: Content,
    ) -> impl Iterator<Item = CommandId> {
        let could_find = move |&(id, source, floor): &(CommandId, u64, Tick)| {
            let had_begun = match content {
                Content::Written { by, .. } => self.has_lasted_until(id, self.commands[by].started),
                Content::Zeros => true,
            };
            had_begun && self.is_fresh_original(namespace, source, content, floor)
        };
        self.copies_to(namespace, lba).filter(could_find).map(|(id, ..)| id)
    }
}
