//! What hosts have been promised, judged from their commands and answers alone.
//!
//! A block may hold any write that was unfinished when the newest acknowledged write to it began. That moment
//! is the block's *floor*. A power cut lowers it to that of the newest write that was promised to be durable.

mod copies;

use std::ops::Range;

use shunt_fabric::host::Failure;
use shunt_netstack::{MILLISECOND, Nanos};
use shunt_nvme_spec::Status;

use crate::blocks::Content;

pub type CommandId = usize;
/// Orders what the hosts see.
type Tick = u64;
/// A bit for each host.
pub type HostSet = u32;

/// How long after its cause has ended an error may still come, as a thread may be stalled.
const ECHO: Nanos = 500 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Read,
    Compare,
    Write {
        fua: bool,
    },
    /// Of a compare-and-write.
    FusedWrite,
    Copy {
        fua: bool,
    },
    WriteZeroes,
    Trim,
    Flush,
    Reservation,
}

/// Why commands may fail, or a host may not write.
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    Reservation,
    Change,
    Drive,
    Garbling,
    StateFolder,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Uncached,
    Cached,
    /// A cache that nothing saves.
    Ram,
}

#[derive(Clone, Copy, Default)]
struct Floor {
    current: Tick,
    durable: Tick,
}

#[derive(Clone, Copy)]
struct Block {
    floor: Floor,
    /// When a command that may have zeroed it last ended.
    zeroed: Tick,
    /// A good guess, for comparisons.
    latest: Content,
}

#[derive(Clone, Copy, Default)]
struct Trouble {
    under_way: u32,
    until: Nanos,
    barred: HostSet,
}

struct Namespace {
    block_size: usize,
    medium: Medium,
    blocks: Vec<Block>,
    /// How often its cache has been lost.
    era: u64,
    /// Since when a running target has lost acknowledged writes, and must fail every flush.
    lost: Option<Tick>,
    /// Hosts have been warned that writes from before this may be gone.
    warned: Tick,
    /// The Write Zeroes and trims that have not ended.
    zeroing: Vec<CommandId>,
    /// Ended or not.
    copies: Vec<CommandId>,
    /// By cause.
    troubles: [Trouble; 5],
}

#[derive(Debug)]
struct End {
    at: Tick,
    era: u64,
    succeeded: bool,
    /// What promises that it can do no more.
    fence: &'static str,
}

struct Command {
    host: usize,
    namespace: usize,
    action: Action,
    blocks: Range<u64>,
    started: Tick,
    since: Nanos,
    era: u64,
    /// What a copy reads.
    sources: Vec<u64>,
    /// Of those or else of its blocks, when it began, and for as long as they are needed.
    floors: Vec<Floor>,
    has_landed: bool,
    end: Option<End>,
}

#[derive(Default)]
pub struct Model {
    tick: Tick,
    namespaces: Vec<Namespace>,
    commands: Vec<Command>,
    pub blocks_checked: u64,
}

impl Model {
    pub fn add_namespace(&mut self, block_size: usize, blocks: u64, medium: Medium) {
        let blank = Block { floor: Floor::default(), zeroed: 0, latest: Content::Zeros };
        let (blocks, troubles) = (vec![blank; blocks as usize], Default::default());
        self.namespaces.push(Namespace {
            block_size,
            medium,
            blocks,
            era: 0,
            lost: None,
            warned: 0,
            zeroing: Vec::new(),
            copies: Vec::new(),
            troubles,
        });
    }

    /// The size of its blocks, and their number.
    pub fn geometry(&self, namespace: usize) -> (usize, u64) {
        let namespace = &self.namespaces[namespace];
        (namespace.block_size, namespace.blocks.len() as u64)
    }

    /// Returns the command's id and its buffer.
    pub fn begin(
        &mut self,
        now: Nanos,
        host: usize,
        namespace: usize,
        action: Action,
        blocks: Range<u64>,
    ) -> (CommandId, Vec<u8>) {
        let (id, space) = (self.commands.len(), &mut self.namespaces[namespace]);
        let (own, size) = (&space.blocks[blocks.start as usize..blocks.end as usize], space.block_size);
        let mut data = Vec::new();
        match action {
            Action::Read => data = vec![0xee; own.len() * size],
            Action::Compare => own.iter().for_each(|block| block.latest.append_to(&mut data, size)),
            Action::Write { .. } | Action::FusedWrite => {
                blocks.clone().for_each(|lba| Content::Written { by: id, lba }.append_to(&mut data, size))
            }
            Action::WriteZeroes | Action::Trim => space.zeroing.push(id),
            Action::Copy { .. } | Action::Flush | Action::Reservation => {}
        }
        let looks_back = matches!(action, Action::Read | Action::Compare | Action::Flush);
        let floors = if looks_back { own.iter().map(|block| block.floor).collect() } else { Vec::new() };
        self.tick += 1;
        let (started, since, era) = (self.tick, now, space.era);
        let (has_landed, end) = (false, None);
        self.commands.push(Command {
            host,
            namespace,
            action,
            blocks,
            started,
            since,
            era,
            sources: Vec::new(),
            floors,
            has_landed,
            end,
        });
        (id, data)
    }

    /// A host has its answer.
    pub fn judge(&mut self, id: CommandId, result: Result<u64, Failure>, data: &[u8]) {
        match (result, self.commands[id].action) {
            (Err(Failure::Status(status)), _) => self.check_error(id, status),
            (Err(Failure::Interrupted), _) | (_, Action::Trim | Action::Reservation) => {}
            (_, Action::Read | Action::Compare) => self.check_read(id, data),
            _ => self.raise_floors(id),
        }
    }

    /// From now on the command must change nothing.
    pub fn end(&mut self, id: CommandId, succeeded: bool, fence: &'static str) {
        self.tick += 1;
        let command = &mut self.commands[id];
        let space = &mut self.namespaces[command.namespace];
        command.end = Some(End { at: self.tick, era: space.era, succeeded, fence });
        if command.sources.is_empty() {
            command.floors = Vec::new();
        }
        if let Some(position) = space.zeroing.iter().position(|&other| other == id) {
            space.zeroing.swap_remove(position);
            command.blocks.clone().for_each(|lba| space.blocks[lba as usize].zeroed = self.tick);
        }
    }

    /// Whether it succeeded, once it has ended.
    pub fn outcome(&self, id: CommandId) -> Option<bool> {
        self.commands[id].end.as_ref().map(|end| end.succeeded)
    }

    fn raise_floors(&mut self, id: CommandId) {
        let command = &self.commands[id];
        let space = &mut self.namespaces[command.namespace];
        let hides_loss = command.action == Action::Flush && space.lost.is_some_and(|at| at < command.started);
        assert!(!hides_loss, "false flush: command {id} succeeded after its drive had lost writes");
        // An answer can outlive the cache that it speaks of.
        let is_kept = command.era == space.era;
        let has_fua = matches!(command.action, Action::Write { fua: true } | Action::Copy { fua: true });
        let is_durable = space.medium == Medium::Uncached || space.medium == Medium::Cached && has_fua;
        for (index, lba) in command.blocks.clone().enumerate() {
            let content = match command.action {
                Action::WriteZeroes => Content::Zeros,
                Action::Copy { .. } => space.blocks[command.sources[index] as usize].latest,
                _ => Content::Written { by: id, lba },
            };
            let Block { floor, latest, .. } = &mut space.blocks[lba as usize];
            if command.action == Action::Flush {
                if is_kept && space.medium != Medium::Ram {
                    floor.durable = floor.durable.max(command.floors[index].current);
                }
            } else if is_kept || is_durable {
                floor.current = floor.current.max(command.started);
                floor.durable = floor.durable.max(if is_durable { command.started } else { 0 });
                *latest = content;
            }
        }
    }

    pub fn lose_cache(&mut self, namespace: usize) {
        let space = &mut self.namespaces[namespace];
        space.era += 1;
        space.blocks.iter_mut().for_each(|block| block.floor.current = block.floor.durable);
    }

    /// Its device has been closed, which only ram does not outlast.
    pub fn close(&mut self, namespace: usize) {
        if self.namespaces[namespace].medium == Medium::Ram {
            self.lose_cache(namespace);
        }
    }

    /// A drive has lost its cache under a running target, and now has `contents`.
    pub fn lose_cache_alone(&mut self, namespace: usize, contents: &[u8]) {
        let space = &self.namespaces[namespace];
        let is_lost = |((block, bytes), lba): ((&Block, &[u8]), u64)| {
            let floor = block.floor.current;
            floor > space.warned && !self.is_fresh(namespace, lba, self.content(namespace, lba, bytes), floor)
        };
        if space.blocks.iter().zip(contents.chunks(space.block_size)).zip(0..).any(is_lost) {
            self.namespaces[namespace].lost = Some(self.tick);
        }
        self.lose_cache(namespace);
    }

    pub fn accept_loss(&mut self, namespace: usize) {
        let space = &mut self.namespaces[namespace];
        (space.lost, space.warned) = (None, self.tick);
    }

    /// Hosts know from their reconnection that a cache may have gone.
    pub fn restart(&mut self) {
        for namespace in 0..self.namespaces.len() {
            self.accept_loss(namespace);
            self.close(namespace);
        }
    }

    fn has_lasted_until(&self, id: CommandId, tick: Tick) -> bool {
        self.commands[id].end.as_ref().is_none_or(|end| end.at >= tick)
    }

    fn is_fresh(&self, namespace: usize, lba: u64, content: Content, floor: Tick) -> bool {
        self.is_fresh_original(namespace, lba, content, floor)
            || self.copiers(namespace, lba, content).any(|id| self.has_lasted_until(id, floor))
    }

    /// The same, leaving out copies.
    fn is_fresh_original(&self, namespace: usize, lba: u64, content: Content, floor: Tick) -> bool {
        let zeroed = self.namespaces[namespace].blocks[lba as usize].zeroed;
        match content {
            Content::Written { by, lba: place } => place == lba && self.has_lasted_until(by, floor),
            Content::Zeros => zeroed >= floor || self.zeroers(namespace, lba).next().is_some(),
        }
    }

    /// What a block of a namespace holds, which must have been written or copied to it.
    fn content(&self, namespace: usize, lba: u64, bytes: &[u8]) -> Content {
        let content = Content::of(bytes);
        let is_ours = |by: CommandId| self.commands.get(by).is_some_and(|it| it.namespace == namespace);
        let leads_here =
            |place| place == lba || self.copies_to(namespace, lba).any(|(_, from, _)| from == place);
        match content {
            Some(Content::Zeros) => Content::Zeros,
            Some(written @ Content::Written { by, lba: place }) if is_ours(by) && leads_here(place) => {
                written
            }
            _ => panic!("foreign bytes: block {lba} of NSID {} holds {content:?}", namespace + 1),
        }
    }

    fn zeroers(&self, namespace: usize, lba: u64) -> impl Iterator<Item = CommandId> {
        let all = self.namespaces[namespace].zeroing.iter().copied();
        all.filter(move |&id| self.commands[id].blocks.contains(&lba))
    }

    fn check_read(&mut self, id: CommandId, data: &[u8]) {
        let read = &self.commands[id];
        let space = &self.namespaces[read.namespace];
        for ((lba, bytes), floor) in read.blocks.clone().zip(data.chunks(space.block_size)).zip(&read.floors)
        {
            let floor = if read.era == space.era { floor.current } else { floor.durable };
            let content = self.content(read.namespace, lba, bytes);
            assert!(
                self.is_fresh(read.namespace, lba, content, floor),
                "lost write: {} found {} in block {lba}, after {}",
                self.describe(id),
                self.describe_content(content),
                self.describe(self.commands.partition_point(|it| it.started < floor)),
            );
        }
        self.blocks_checked += read.floors.len() as u64;
    }

    fn check_error(&self, id: CommandId, status: Status) {
        let command = &self.commands[id];
        let cause = match (status.code(), command.action) {
            (Status::ABORTED_FAILED_FUSED | Status::ABORTED_MISSING_FUSED, Action::FusedWrite) => {
                return assert!(!command.has_landed, "aborted write: {} has landed", self.describe(id));
            }
            (
                Status::COMPARE_FAILURE | Status::ABORTED_FAILED_FUSED | Status::ABORTED_MISSING_FUSED,
                Action::Compare,
            ) => return,
            (Status::RESERVATION_CONFLICT, _) | (Status::ABORTED_SQ_DELETION, Action::Reservation) => {
                Cause::Reservation
            }
            (Status::INVALID_NAMESPACE | Status::NAMESPACE_WRITE_PROTECTED, _) => Cause::Change,
            (Status::ANA_INACCESSIBLE | Status::ANA_TRANSITION, _) => Cause::Change,
            (Status::TRANSIENT_TRANSPORT_ERROR, _) => Cause::Garbling,
            (Status::INTERNAL_ERROR, Action::Reservation) => Cause::StateFolder,
            _ => Cause::Drive,
        };
        let trouble = self.namespaces[command.namespace].troubles[cause as usize];
        let is_excused = trouble.under_way > 0 || command.since < trouble.until;
        assert!(is_excused, "error without a cause: {} failed: {status}", self.describe(id));
    }

    /// A block has just been written to a namespace's drive.
    pub fn check_landing(&mut self, namespace: usize, lba: u64, bytes: &[u8]) {
        let fence = |id: CommandId| {
            let Command { host, end, .. } = &self.commands[id];
            let is_barred =
                |cause: Cause| self.namespaces[namespace].troubles[cause as usize].barred >> host & 1 == 1;
            (end.as_ref().map(|end| end.fence))
                .or(is_barred(Cause::Reservation).then_some("a preempt had fenced its host"))
                .or(is_barred(Cause::Change).then_some("a change had fenced its host"))
        };
        let by = match self.content(namespace, lba, bytes) {
            Content::Written { by, lba: place } if place == lba => by,
            content => {
                let zeroers = self.zeroers(namespace, lba).filter(|_| content == Content::Zeros);
                return assert!(
                    zeroers.chain(self.copiers(namespace, lba, content)).any(|id| fence(id).is_none()),
                    "late write: no command may put {} in block {lba} of NSID {}",
                    self.describe_content(content),
                    namespace + 1
                );
            }
        };
        if let Some(fence) = fence(by) {
            panic!("late write: {} landed after {fence}", self.describe(by));
        }
        self.commands[by].has_landed = true;
    }

    pub fn begin_trouble(&mut self, namespace: usize, cause: Cause) {
        self.namespaces[namespace].troubles[cause as usize].under_way += 1;
    }

    pub fn end_trouble(&mut self, now: Nanos, namespace: usize, cause: Cause) {
        let trouble = &mut self.namespaces[namespace].troubles[cause as usize];
        (trouble.under_way, trouble.until) = (trouble.under_way - 1, now + ECHO);
    }

    /// No write of these hosts may land, until the next call for that cause.
    pub fn bar(&mut self, namespace: usize, cause: Cause, hosts: HostSet) {
        self.namespaces[namespace].troubles[cause as usize].barred = hosts;
    }

    fn describe_content(&self, content: Content) -> String {
        let Content::Written { by, lba } = content else { return "zeros".into() };
        format!("block {lba} of {}", self.describe(by))
    }

    fn describe(&self, id: CommandId) -> String {
        let Command { host, namespace, action, blocks, since, end, .. } = &self.commands[id];
        let nsid = namespace + 1;
        format!(
            "command {id} ({action:?} of {blocks:?}, NSID {nsid}, host {host}, begun at {since}, {end:?})"
        )
    }
}
