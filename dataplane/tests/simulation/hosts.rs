//! shunt's own host under a random load. It starts again whenever it has given up.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use shunt_dataplane::sim::{SimHost, World};
use shunt_fabric::host::{Completion, Error, Initiator, Op, Options};
use shunt_netstack::{MICROSECOND, Nanos, SECOND};
use shunt_nvme_spec::nvm::{CopyRange, FUA};
use shunt_nvme_spec::{Command, opcode};
use zerocopy::IntoBytes;

use crate::model::{Action, CommandId, Model};
use crate::plan::{KEEP_ALIVE, one_of, spread};
use crate::tally::Tally;

pub const LARGEST: usize = 128 << 10;
/// After this, a silent host's controller has expired, even if late packets fed its timer once more.
const EXPIRY: Nanos = 3 * KEEP_ALIVE;

/// A command whose host has given up on it, and which the target may still have.
struct Orphan {
    id: CommandId,
    expires: Nanos,
    /// Its controller had ended when the host began to connect again.
    is_drained_by_connect: bool,
}

pub struct Host {
    pub index: usize,
    pub namespace: usize,
    pub port: usize,
    pub options: Options,
    /// Random commands that it has yet to submit.
    pub backlog: u64,
    pub is_stalled: bool,
    /// When it starts again, once it has given up.
    pub returns: Option<Nanos>,
    /// None while the machine is off.
    driver: Option<SimHost>,
    /// Each with the count of reconnections when it began.
    unfinished: BTreeMap<CommandId, u64>,
    orphans: Vec<Orphan>,
    rng: Rng,
}

impl Host {
    pub fn new(index: usize, options: Options, mut rng: Rng) -> Self {
        Self {
            index,
            port: rng.usize(..2),
            namespace: options.nsid.expect("each has its namespace") as usize - 1,
            options,
            backlog: 0,
            is_stalled: false,
            returns: Some(0),
            driver: None,
            unfinished: BTreeMap::new(),
            orphans: Vec::new(),
            rng,
        }
    }

    pub fn machine(&self) -> u8 {
        self.index as u8 + 2
    }

    pub fn is_live(&self) -> bool {
        self.driver.as_ref().is_some_and(SimHost::is_live)
    }

    pub fn unfinished(&self) -> u64 {
        self.unfinished.len() as u64
    }

    /// Whether the target can have nothing of it.
    pub fn is_at_rest(&self) -> bool {
        self.unfinished.is_empty() && self.orphans.is_empty()
    }

    pub fn deadline(&self) -> Option<Nanos> {
        let own = self.driver.as_ref().and_then(SimHost::deadline);
        own.into_iter().chain(self.returns).min().filter(|_| !self.is_stalled)
    }

    /// Resets its connections, as a driver that is unloaded does.
    pub fn reset(&mut self, now: Nanos) {
        self.driver.iter_mut().for_each(|driver| driver.abandon(now));
    }

    /// Loses power, and boots again at `returns`.
    pub fn vanish(&mut self, now: Nanos, returns: Nanos) {
        (self.driver, self.returns) = (None, Some(returns));
        std::mem::take(&mut self.unfinished).into_keys().for_each(|id| self.orphan(now, id));
    }

    fn orphan(&mut self, now: Nanos, id: CommandId) {
        self.orphans.push(Orphan { id, expires: now + EXPIRY, is_drained_by_connect: false });
    }

    /// Returns whether it had work.
    pub fn step(&mut self, world: &mut World, model: &mut Model, tally: &mut Tally) -> bool {
        let now = world.now;
        if self.is_stalled {
            return false;
        }
        if self.returns.take_if(|at| now >= *at).is_some() {
            self.start(world);
        }
        while self.backlog > 0 && self.is_live() && self.unfinished.len() < 32 {
            self.backlog -= 1;
            self.submit_any(now, model);
        }
        let busy = self.driver.as_mut().is_some_and(|driver| driver.step(now));
        self.take_completions(now, model, tally);
        busy
    }

    fn start(&mut self, world: &mut World) {
        if !self.orphans.is_empty() {
            let name = self.options.host.to_string();
            let has_ended = world.snapshot().controllers.iter().all(|controller| controller.host != name);
            self.orphans.iter_mut().for_each(|orphan| orphan.is_drained_by_connect |= has_ended);
        }
        match &mut self.driver {
            Some(driver) => *driver.initiator() = Initiator::new(self.options.clone()).unwrap(),
            None => {
                self.driver = Some(world.boot_host(self.machine(), self.port, self.options.clone()).unwrap())
            }
        }
    }

    pub fn fence_orphans(&mut self, world: &World, model: &mut Model) {
        let is_live = self.is_live();
        self.orphans.retain(|orphan| {
            if orphan.is_drained_by_connect && is_live {
                model.end(orphan.id, false, "its host had connected again");
            } else if world.now >= orphan.expires && world.backends_are_idle() {
                model.end(orphan.id, false, "its controller had expired");
            }
            model.outcome(orphan.id).is_none()
        });
    }

    fn take_completions(&mut self, now: Nanos, model: &mut Model, tally: &mut Tally) {
        let Some(initiator) = self.driver.as_mut().map(SimHost::initiator) else { return };
        let (ending, reconnections) = (initiator.ending().cloned(), initiator.reconnections());
        let completions: Vec<_> = std::iter::from_fn(|| initiator.completion()).collect();
        for Completion { tag, buffer, result, .. } in completions {
            let id = tag as CommandId;
            let has_reconnected = self.unfinished.remove(&id).expect("it completes once") != reconnections;
            tally.count_answer(now, tag, result.is_ok());
            model.judge(id, result, &buffer);
            // Only a retry that succeeds is sure to have waited for the drive to finish the first try.
            if result.is_err() && (has_reconnected || ending.is_some()) {
                self.orphan(now, id);
            } else {
                model.end(id, result.is_ok(), "it was answered");
            }
        }
        if let Some(error) = ending.filter(|_| self.returns.is_none()) {
            let is_expected = match error {
                Error::Protocol(_) => self.has_digests(),
                Error::Setup(_)
                | Error::Unsupported(_)
                | Error::NamespaceChanged
                | Error::ControllerFatal => false,
                _ => true,
            };
            assert!(is_expected, "host {} has given up: {error}", self.index);
            let pause =
                if error == Error::ShutDown { 10 * MICROSECOND..=SECOND / 10 } else { SECOND / 10..=SECOND };
            self.returns = Some(now + spread(&mut self.rng, pause));
        }
    }

    pub fn has_digests(&self) -> bool {
        self.options.digests.header && self.options.digests.data
    }

    fn submit_any(&mut self, now: Nanos, model: &mut Model) {
        let (block_size, size) = model.geometry(self.namespace);
        let rng = &mut self.rng;
        let most = one_of(rng, &[4096, 4096, 8192, 8192, 16 << 10, 16 << 10, 32 << 10, LARGEST]) / block_size;
        let count = spread(rng, 1..=most as u64);
        // Half of all commands meet in the first sixteenth.
        let area = one_of(rng, &[size / 16, size]);
        let start = rng.u64(..area).min(size - count);
        let blocks = start..start + count;
        match rng.u8(..34) {
            0..12 => self.submit(now, model, Action::Read, blocks),
            12..21 => self.submit(now, model, Action::Write { fua: false }, blocks),
            21..26 => self.submit(now, model, Action::Write { fua: true }, blocks),
            26 => self.submit(now, model, Action::Flush, 0..size),
            27 => self.submit(now, model, Action::WriteZeroes, blocks),
            28 => self.submit(now, model, Action::Trim, blocks),
            29 => self.submit(now, model, Action::Compare, blocks),
            30..32 => self.submit_pair(now, model, blocks),
            _ => self.submit_copy(now, model, count),
        };
    }

    /// The host must be live, as for the next two.
    pub fn submit(&mut self, now: Nanos, model: &mut Model, action: Action, range: Range<u64>) -> CommandId {
        let (lba, blocks) = (range.start, (range.end - range.start) as u32);
        let op = match action {
            Action::Read => Op::Read { lba },
            Action::Compare => Op::Compare { lba },
            Action::Write { fua } => Op::Write { lba, fua },
            Action::WriteZeroes => Op::WriteZeroes { lba, blocks },
            Action::Trim => Op::Trim { lba, blocks },
            Action::Flush => Op::Flush,
            Action::FusedWrite | Action::Copy { .. } | Action::Reservation => {
                unreachable!("those go their own ways")
            }
        };
        let (id, data) = self.begin(now, model, action, range);
        let (queue, initiator) = self.any_queue();
        initiator.submit(queue, op, data, id as u64).unwrap();
        id
    }

    pub fn submit_reservation(
        &mut self,
        now: Nanos,
        model: &mut Model,
        command: Command,
        keys: [u64; 2],
    ) -> CommandId {
        let (id, _) = self.begin(now, model, Action::Reservation, 0..0);
        let (queue, initiator) = self.any_queue();
        initiator
            .submit(queue, Op::Raw(command.into()), keys.map(u64::to_le_bytes).concat(), id as u64)
            .unwrap();
        id
    }

    /// One to three ranges, each of `count` blocks.
    fn submit_copy(&mut self, now: Nanos, model: &mut Model, count: u64) -> CommandId {
        let (half, rng) = (model.geometry(self.namespace).1 / 2, &mut self.rng);
        let (ranges, area) = (rng.u64(1..=3).min(half / count), one_of(rng, &[half / 8, half]));
        let starts: Vec<_> = (0..ranges).map(|_| rng.u64(..area).min(half - count)).collect();
        let (to, fua) = (half + rng.u64(..area).min(half - ranges * count), rng.bool());
        let sources = starts.iter().flat_map(|&start| start..start + count).collect();
        let id = model.begin_copy(now, self.index, self.namespace, fua, to, sources);
        self.track(id);
        let cdw12 = (ranges as u32 - 1) | if fua { FUA } else { 0 };
        let mut command = Command { opcode: opcode::nvm::COPY, cdw12: cdw12.into(), ..Command::default() };
        command.set_slba(to);
        let list: Vec<_> = starts.iter().map(|&start| CopyRange::new(start, count as u32)).collect();
        let (queue, initiator) = self.any_queue();
        initiator.submit(queue, Op::Raw(command.into()), list.as_bytes().to_vec(), id as u64).unwrap();
        id
    }

    fn submit_pair(&mut self, now: Nanos, model: &mut Model, blocks: Range<u64>) -> CommandId {
        let (compare, old) = self.begin(now, model, Action::Compare, blocks.clone());
        let (write, new) = self.begin(now, model, Action::FusedWrite, blocks.clone());
        let (queue, initiator) = self.any_queue();
        initiator.submit_fused(queue, blocks.start, [old, new], [compare as u64, write as u64]).unwrap();
        write
    }

    fn begin(
        &mut self,
        now: Nanos,
        model: &mut Model,
        action: Action,
        blocks: Range<u64>,
    ) -> (CommandId, Vec<u8>) {
        let (id, data) = model.begin(now, self.index, self.namespace, action, blocks);
        self.track(id);
        (id, data)
    }

    fn track(&mut self, id: CommandId) {
        let reconnections = self.driver.as_mut().expect("it is live").initiator().reconnections();
        self.unfinished.insert(id, reconnections);
    }

    fn any_queue(&mut self) -> (usize, &mut Initiator<Vec<u8>>) {
        let queue = self.rng.usize(..usize::from(self.options.io_queues));
        (queue, self.driver.as_mut().expect("it is live").initiator())
    }
}
