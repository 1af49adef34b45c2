//! A drive that is honest but for the changes that a fuzzer's input makes to its answers. It moves no data.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use shunt_nvme_pcie::sim::QueueMemory;
use shunt_nvme_pcie::{Device, Dma, Error};
use shunt_nvme_spec::identify::{self, cns};
use shunt_nvme_spec::opcode::admin;
use shunt_nvme_spec::registers::{Cap, Cc, Csts, Vs, offset};
use shunt_nvme_spec::{Command, Completion, Status};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::input::{Input, bit};

/// In the first byte of each answer to an admin command. Changes to its data follow.
const OTHER_OUTCOME: u8 = 0;
const SILENCE: u8 = 1;
const STRAY_FIRST: u8 = 2;

pub struct Liar(Mutex<State>);

#[derive(Default)]
struct State {
    memory: QueueMemory,
    registers: BTreeMap<u32, u32>,
    /// After so many more reads of CSTS, these of its bits are wrong.
    lie: (u8, u8),
    /// What is left of the input's answers.
    answers: Vec<u8>,
    /// The admin queue, and the one for I/O.
    queues: [Queue; 2],
    fetched: Vec<Command>,
}

#[derive(Default)]
struct Queue {
    commands: u64,
    completions: u64,
    entries: u64,
    head: u64,
    posted: u64,
}

impl Liar {
    pub fn new(input: &mut Input) -> Arc<Self> {
        let cap = Cap(0).with_mqes(255).with_timeout(2).with_nvm_command_set(true).0;
        let mut values = [cap as u32, (cap >> 32) as u32, Vs::new(2, 0, 0).0, 0];
        input.patch(values.as_mut_bytes());
        let registers =
            [offset::CAP, offset::CAP + 4, offset::VS, offset::CRTO].into_iter().zip(values).collect();
        let (lie, answers) = (input.array().into(), input.chunk().into());
        Arc::new(Self(Mutex::new(State { registers, lie, answers, ..State::default() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The I/O commands that have come since the last call.
    pub fn fetch(&self) -> Vec<Command> {
        std::mem::take(&mut self.state().fetched)
    }

    pub fn complete(&self, id: u16, status: Status) {
        self.state().post(1, id, status, 0);
    }

    pub fn load<T: FromBytes + IntoBytes>(&self, iova: u64) -> T {
        self.state().memory.load(iova)
    }
}

impl State {
    fn register(&self, offset: u32) -> u32 {
        self.registers.get(&offset).copied().unwrap_or(0)
    }

    fn wide(&self, offset: u32) -> u64 {
        u64::from(self.register(offset)) | u64::from(self.register(offset + 4)) << 32
    }

    fn ring(&mut self, number: usize, tail: u64) {
        assert!(tail < self.queues[number].entries, "a tail past the end of the queue");
        while self.queues[number].head != tail {
            let queue = &mut self.queues[number];
            let command = self.memory.load(queue.commands + 64 * queue.head);
            queue.head = (queue.head + 1) % queue.entries;
            if number == 0 { self.answer(command) } else { self.fetched.push(command) }
        }
    }

    fn answer(&mut self, command: Command) {
        let answers = std::mem::take(&mut self.answers);
        let (mut input, address) = (Input(&answers), command.data.address.get());
        let (flags, entries) = (input.byte(), u64::from(command.cdw10.get() >> 16) + 1);
        match command.opcode {
            admin::IDENTIFY | admin::GET_LOG_PAGE => {
                let mut page = honest_page(&command);
                input.patch(&mut page);
                self.memory.store(address, &page);
            }
            admin::CREATE_CQ => {
                assert!(entries <= u64::from(Cap(self.wide(offset::CAP)).mqes()) + 1);
                self.queues[1] = Queue { completions: address, entries, ..Queue::default() };
            }
            admin::CREATE_SQ => self.queues[1].commands = address,
            _ => {}
        }
        if bit(flags, STRAY_FIRST) {
            self.post(0, input.u16(), Status::SUCCESS, 0);
        }
        let (status, result) = match bit(flags, OTHER_OUTCOME) {
            true => (Status::from_wire(input.u16()), u32::from_le_bytes(input.array())),
            false => (Status::SUCCESS, 0),
        };
        if !bit(flags, SILENCE) {
            self.post(0, command.id.get(), status, result);
        }
        self.answers = input.0.into();
    }

    fn post(&mut self, number: usize, id: u16, status: Status, result: u32) {
        let queue = &mut self.queues[number];
        let phase = u16::from((queue.posted / queue.entries).is_multiple_of(2));
        let (result, status) = (u64::from(result).into(), (status.to_wire() | phase).into());
        let completion = Completion { result, id: id.into(), status, ..Completion::default() };
        self.memory.store(queue.completions + 16 * (queue.posted % queue.entries), completion.as_bytes());
        queue.posted += 1;
    }
}

fn honest_page(command: &Command) -> Vec<u8> {
    match (command.opcode, command.cdw10.get() as u8) {
        (admin::IDENTIFY, cns::CONTROLLER) => {
            let mut id = identify::Controller::new_zeroed();
            (id.sn, id.mdts, id.nn, id.oncs, id.ocfs) = ([b'S'; 20], 5, 1.into(), 0x1ff.into(), 1.into());
            id.sgls.set(identify::Controller::SGLS_DWORD_ALIGNED);
            id.as_bytes().into()
        }
        (admin::IDENTIFY, cns::NAMESPACE) => {
            let mut id = identify::Namespace::new_zeroed();
            (id.nsze, id.mssrl, id.mcl, id.lbaf[0].lbads) = ((1 << 24).into(), 128.into(), 256.into(), 9);
            id.as_bytes().into()
        }
        (opcode, structure) => {
            let mut page = vec![0; identify::SIZE];
            page[0] = ((opcode, structure) == (admin::IDENTIFY, cns::ACTIVE_NAMESPACES)).into();
            page
        }
    }
}

impl Device for Liar {
    fn read(&self, offset: u32) -> u32 {
        let mut state = self.state();
        if offset != offset::CSTS {
            return state.register(offset);
        }
        let cc = Cc(state.register(offset::CC));
        let honest =
            Csts(0).with_ready(cc.enabled()).with_shst(if cc.shn() == 0 { 0 } else { Csts::SHST_COMPLETE });
        state.lie.0 = state.lie.0.saturating_sub(1);
        match state.lie {
            (0, u8::MAX) => u32::MAX,
            (0, wrong) => honest.0 ^ u32::from(wrong),
            _ => honest.0,
        }
    }

    fn write(&self, offset: u32, value: u32) {
        let mut state = self.state();
        let stride = 4 << Cap(state.wide(offset::CAP)).dstrd();
        match offset.checked_sub(offset::DOORBELLS).map(|at| (at / stride, at % stride)) {
            None => _ = state.registers.insert(offset, value),
            Some((doorbell @ (0 | 2), 0)) => state.ring(doorbell as usize / 2, value.into()),
            Some((1 | 3, 0)) => {}
            Some(_) => panic!("no doorbell is at {offset:#x}"),
        }
        if offset == offset::ACQ + 4 {
            let (commands, completions) = (state.wide(offset::ASQ), state.wide(offset::ACQ));
            let entries = u64::from(state.register(offset::AQA) & 0xfff) + 1;
            state.queues[0] = Queue { commands, completions, entries, ..Queue::default() };
        }
    }

    fn allocate(&self, len: usize) -> Result<Dma, Error> {
        self.state().memory.allocate(len)
    }

    fn set_bus_master(&self, _: bool) -> Result<(), Error> {
        Ok(())
    }
}
