//! A drive that says anything: in its registers, its Identify data and its completions.
//!
//! Bring-up and shutdown end. Names are printable. Commands keep to their request's blocks and to the drive's
//! limit. A request ends once, only when the drive holds none of its commands, and succeeds only if they all did.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use shunt_netstack::SECOND;
use shunt_nvme_pcie::{BringUp, CALLER_IOVAS, Error, Namespace, Op, PAGE_SIZE, QueuePair, Queues, Shutdown};
use shunt_nvme_spec::nvm::{CopyRange, DsmRange};
use shunt_nvme_spec::opcode::nvm;
use shunt_nvme_spec::{Command, Status};

use crate::input::{Input, bit, chunk};
use crate::liar::Liar;

/// The low three bits of a step that has its top bit set choose the kind of request.
const SUBMIT: u8 = 0x80;
/// Any other step is a completion: of a command that the drive holds, unless it is stray.
const STRAY: u8 = 0;
const FAIL: u8 = 1;

struct Request {
    /// What no command has covered yet.
    left: Range<u64>,
    /// From a Copy's destination to its source.
    distance: u64,
    has_failed: bool,
}

struct Model {
    drive: Arc<Liar>,
    queue: QueuePair,
    namespace: Namespace,
    max_transfer: u32,
    requests: BTreeMap<u64, Request>,
    /// Command ids, with their tokens.
    held: Vec<(u16, u64)>,
    successes: usize,
}

/// Returns how many requests succeeded.
pub fn run(bytes: &[u8]) -> usize {
    let (mut input, mut now) = (Input(bytes), 0);
    let drive = Liar::new(&mut input);
    let queues = Queues { depth: 40, ..Queues::for_cores(1) };
    let started =
        BringUp::new(drive.clone(), queues).and_then(|start| finish(&mut now, start, BringUp::step));
    let Ok(mut controller) = started else { return 0 };
    let info = controller.info().clone();
    assert!(
        [info.serial, info.model, info.firmware].concat().bytes().all(|byte| matches!(byte, b' '..=b'~'))
    );
    let mut successes = 0;
    let usable = controller.namespace_ids().find_map(|nsid| controller.namespace(nsid).ok());
    if let Some(namespace) = usable {
        assert!(namespace.blocks > 0 && (512..=4096).contains(&namespace.block_size()));
        let _ = (controller.poll_health(now), controller.poll_namespace(namespace.id, now));
        let (queue, (requests, held)) = (controller.take_queues().remove(0), Default::default());
        let model =
            Model { drive, queue, namespace, max_transfer: info.max_transfer, requests, held, successes };
        successes = model.play(&mut input);
    }
    let _ = finish(&mut now, Shutdown::new(controller), Shutdown::step);
    successes
}

fn finish<M, T>(
    now: &mut u64,
    mut machine: M,
    step: fn(M, u64) -> Result<ControlFlow<T, M>, Error>,
) -> Result<T, Error> {
    for _ in 0..5000 {
        *now += 50 * SECOND;
        match step(machine, *now)? {
            ControlFlow::Break(done) => return Ok(done),
            ControlFlow::Continue(waiting) => machine = waiting,
        }
    }
    panic!("the driver waits for ever");
}

impl Model {
    fn play(mut self, input: &mut Input) -> usize {
        for token in 0.. {
            let Some(step) = input.step() else { break };
            if step & SUBMIT != 0 {
                self.submit(token, step, input);
                continue;
            }
            let held =
                self.held.get(usize::from(step >> 2) % self.held.len().max(1)).filter(|_| !bit(step, STRAY));
            let id = held.map_or_else(|| input.u16(), |&(id, _)| id);
            self.complete(id, if bit(step, FAIL) { Status::from_wire(input.u16()) } else { Status::SUCCESS });
        }
        for _ in 0..100 {
            let Some(&(id, _)) = self.held.first() else { break };
            self.complete(id, Status::SUCCESS);
        }
        let ended =
            |token, status: Status| assert!(self.requests.remove(&token).is_some() && !status.is_success());
        self.queue.abandon(Status::INTERNAL_ERROR, ended).unwrap();
        assert!(self.requests.is_empty() && self.queue.is_idle());
        self.successes
    }

    fn submit(&mut self, token: u64, step: u8, input: &mut Input) {
        // Below 0 it counts from the namespace's end.
        let mut place = || match input.i16() {
            before @ ..0 => self.namespace.blocks.wrapping_add_signed(before.into()),
            lba => lba as u64,
        };
        let (lba, from, fua) = (place(), place(), bit(step, 3));
        let (many, blocks) = (u32::from(input.u16()) << (step >> 4 & 7), u32::from(input.byte()));
        let (op, blocks) = match step & 7 {
            0 => (Op::Read { lba, blocks, fua }, blocks),
            1 => (Op::Write { lba, blocks, fua }, blocks),
            2 => (Op::Compare { lba, blocks, fua }, blocks),
            3 => (Op::WriteZeroes { lba, blocks: many, fua, deallocate: fua }, many),
            4 => (Op::Deallocate { lba, blocks: many }, many),
            5 => (Op::Verify { lba, blocks: many, fua }, many),
            6 => (Op::Copy { from, to: lba, blocks: many, fua }, many),
            _ => (Op::Flush, 0),
        };
        let pages = (0..256).map(|page| (CALLER_IOVAS.start + 2 * page * PAGE_SIZE as u64, PAGE_SIZE as u32));
        if self.queue.submit(token, &self.namespace, op, pages).is_ok() {
            let left = if blocks == 0 { 0..0 } else { lba..lba + u64::from(blocks) };
            assert!(left.end <= self.namespace.blocks);
            self.requests
                .insert(token, Request { left, distance: from.wrapping_sub(lba), has_failed: false });
        }
        self.queue.kick();
        self.fetch(Some(token));
    }

    /// Takes the drive's new commands, which can only be of this request.
    fn fetch(&mut self, token: Option<u64>) {
        for command in self.drive.fetch() {
            let (token, id) = (token.expect("a command of no request"), command.id.get());
            assert!(command.nsid == self.namespace.id && self.held.iter().all(|&(held, _)| held != id));
            self.held.push((id, token));
            for (lba, blocks) in self.ranges(&command, self.requests[&token].distance) {
                let left = &mut self.requests.get_mut(&token).unwrap().left;
                assert!(
                    lba == left.start && u64::from(blocks) <= left.end - lba,
                    "{command:?} is not in {left:?}"
                );
                left.start += u64::from(blocks);
            }
        }
    }

    fn ranges(&self, command: &Command, distance: u64) -> Vec<(u64, u32)> {
        let list = command.data.address.get();
        match command.opcode {
            nvm::FLUSH => Vec::new(),
            nvm::DATASET_MANAGEMENT => {
                let range = |index| self.drive.load::<DsmRange>(list + 16 * index as u64);
                (0..command.dsm_ranges())
                    .map(range)
                    .map(|range| (range.slba.get(), range.blocks.get()))
                    .collect()
            }
            nvm::COPY => {
                let source: CopyRange = self.drive.load(list);
                assert!(
                    source.slba == command.slba().wrapping_add(distance)
                        && source.blocks() <= self.namespace.max_copy
                );
                vec![(command.slba(), source.blocks())]
            }
            opcode => {
                let has_data = matches!(opcode, nvm::READ | nvm::WRITE | nvm::COMPARE);
                assert!(!has_data || command.blocks() * self.namespace.block_size() <= self.max_transfer);
                vec![(command.slba(), command.blocks())]
            }
        }
    }

    fn complete(&mut self, id: u16, status: Status) {
        let token = self.held.iter().position(|&(held, _)| held == id).map(|index| self.held.remove(index).1);
        if let Some(token) = token {
            self.requests.get_mut(&token).unwrap().has_failed |= !status.is_success();
        }
        self.drive.complete(id, status);
        let mut ended = Vec::new();
        self.queue.poll(usize::MAX, |token, status| ended.push((token, status)));
        self.fetch(token);
        let due = token.filter(|&token| self.held.iter().all(|&(_, held)| held != token));
        assert!(ended.iter().map(|&(token, _)| token).eq(due), "{ended:?} ended, and {due:?} was due");
        for (token, status) in ended {
            let request = self.requests.remove(&token).unwrap();
            assert!(
                status.is_success() != request.has_failed && (request.has_failed || request.left.is_empty())
            );
            self.successes += usize::from(status.is_success());
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let requests = (0..8).flat_map(|kind| [SUBMIT | kind, 8, 0, 0, 0xf0, 0, 4, 200, 0, 1 << STRAY, 0, 0x10]);
    let script = Vec::from_iter(requests.chain([1 << FAIL, 2, 5]));
    // An honest drive. Then, by Identify Controller: MDTS of 8 KiB and no SGLs, and no optional commands.
    let answers: [&[u8]; 3] = [&[], &[0, 2, 77, 0, 1, 0x18, 2, 0], &[0, 2, 8, 2, 0, 9, 2, 0]];
    answers.map(|answers| [&[0; 3], &chunk(answers)[..], &script].concat()).into()
}
