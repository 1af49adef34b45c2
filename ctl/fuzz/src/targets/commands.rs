//! Any commands, from two hosts that have connected to a whole simulated target, and any damage to their streams.
//!
//! The target keeps to the protocol, and answers every command or ends its connection. A third host's hidden
//! namespace stays as it was, and none of its bytes shows in any answer. Every frame comes back.

use shunt_dataplane::sim::{Addressing, Pace, Setup, SimConfig, SimDrive, Storage, World};
use shunt_fabric::Fatal;
use shunt_fabric::host::command;
use shunt_fabric::limits::{MAX_EVENT_REQUESTS, MAX_TRANSFER};
use shunt_netstack::{MILLISECOND, SECOND};
use shunt_nvme_spec::fabrics::{ANY_CONTROLLER, CONNECT};
use shunt_nvme_spec::nvm::{CopyRange, FUSE_FIRST, FUSE_SECOND};
use shunt_nvme_spec::opcode::{self, admin, nvm};
use shunt_nvme_spec::registers::offset;
use shunt_nvme_spec::{Command, log};
use zerocopy::{IntoBytes, transmute};

use crate::input::{Input, bit, chunk};
use crate::rig::{Host, QueueId, Rig, deallocate, get_log, read, write};

const BLOCKS: u64 = 2048;
const MAX_STEPS: usize = 200;
const HIDDEN: u32 = 3;
const BYSTANDER: &str = "nqn.2026-12.org.example:bystander";
/// No input has room for it, so nothing but a leak can bring a run of these into an answer.
const SECRET: [u8; 16] = [0xe7; 16];
const SECRET_BLOCKS: u32 = 64;

/// The low three bits of a step name a queue.
const ADMIN: u8 = 0;
const IO: u8 = 1;
const RIVAL_IO: u8 = 2;
const UNBOUND: u8 = 3;
/// The rest say what is done. Anything else is a command, which waits for the next unless it is 0.
const BATCHED: u8 = 1;
const WAIT: u8 = 28;
const DAMAGE: u8 = 29;
const RESET: u8 = 30;
const SPOIL: u8 = 31;

/// Returns how many commands succeeded.
pub fn run(bytes: &[u8]) -> usize {
    let is_in = |bytes: &[u8], wanted: &[u8]| bytes.windows(wanted.len()).any(|found| found == wanted);
    // Whoever knows its name can be the bystander.
    if is_in(bytes, b"bystander") || bytes.iter().filter(|&&byte| byte == SECRET[0]).count() >= SECRET.len() {
        return 0;
    }
    let mut input = Input(bytes);
    let setup = input.byte();
    let (mut rig, bystander) = rig(setup);
    let secret = SECRET.repeat(SECRET_BLOCKS as usize * 32);
    rig.run(bystander, command::write(HIDDEN, 0, SECRET_BLOCKS, 9, false), &secret);

    let [host, rival] = [4, 5].map(|number| Host { digests: bit(setup, number), ..rig.host() });
    let (session, rival) = (rig.connect(&host), rig.connect(&rival));
    let queues = [session.admin, session.io, rival.io, rig.open(&host), rival.admin];
    let mut is_damaged = [false; 5];
    for _ in 0..MAX_STEPS {
        let Some(step) = input.step() else { break };
        let index = usize::from(step & 7) % queues.len();
        match (step >> 3, queues[index]) {
            (WAIT, _) => rig.wait(MILLISECOND << (input.byte() % 14)),
            (DAMAGE, queue) if !rig[queue].out.is_empty() => {
                input.patch(&mut rig[queue].out);
                is_damaged[index] = true;
            }
            (RESET, queue) => rig.reset(queue),
            (SPOIL, queue) => rig[queue].spoils_digests ^= true,
            (action, queue) => {
                submit(&mut rig, queue, session.controller, &mut input);
                if action == 0 {
                    rig.wait(MILLISECOND);
                }
            }
        }
    }
    // The longest that a command may wait is for its fused partner.
    rig.wait(12 * SECOND);
    let mut successes = 0;
    for (queue, is_damaged) in queues.into_iter().zip(is_damaged) {
        let queue = &rig[queue];
        if !is_damaged {
            assert!(
                !matches!(queue.fatal, Some(Fatal::Sent(_))),
                "the target broke the protocol: {:?}",
                queue.fatal
            );
            let is_io = [session.io, rival.io].iter().any(|&io| std::ptr::eq(&rig[io], queue));
            let may_wait = if is_io { 0 } else { MAX_EVENT_REQUESTS };
            assert!(queue.has_ended || queue.outstanding() <= may_wait, "a command is never answered");
        }
        assert!(!queue.answers.values().any(|answer| is_in(&answer.data, &SECRET)), "another host's data");
        successes += queue.answers.values().filter(|answer| answer.status.is_success()).count();
    }
    assert!(rig.run(bystander, command::read(HIDDEN, 0, SECRET_BLOCKS, 9), &[]).data == secret);
    rig.finish();
    successes
}

/// A drive, ram and the hidden namespace, with the queue of the host that sees that.
fn rig(setup: u8) -> (Rig, QueueId) {
    let addressing = [Addressing::DwordSgl, Addressing::Prp][usize::from(bit(setup, 0))];
    let (native, pace) = (!bit(setup, 1), Pace::Shuffled { seed: 1 });
    let drive = SimConfig { addressing, pace, blocks: BLOCKS, transition_reads: 0, ..SimConfig::default() };
    let drive = SimDrive::new(SimConfig {
        compare: native,
        verify: native,
        copy: native,
        write_zeroes: native,
        ..drive
    });
    let storage = vec![Storage::Drive(drive), Storage::Ram { size: BLOCKS * 512 }];
    let (cores, mtu) = (1 + usize::from(bit(setup, 2)), if bit(setup, 3) { 9000 } else { 1500 });
    let mut rig = Rig::around(World::new(Setup { seed: 1, cores, mtu, storage }).unwrap());
    let mut bystander = rig.host();
    bystander.options.host = BYSTANDER.parse().unwrap();
    let mut config = rig.world.config().clone();
    let namespaces = &mut config.subsystems[0].namespaces;
    namespaces.push(namespaces[1].clone());
    (namespaces[2].nsid, namespaces[2].hosts) = (HIDDEN, Some(vec![bystander.options.host.clone()]));
    rig.world.apply(&config).unwrap();
    rig.until(|rig| rig.world.has_settled().unwrap());
    let io = rig.connect(&bystander).io;
    (rig, io)
}

/// The input has the command and the start of its data. A Connect to controller 0 is one to `controller`.
fn submit(rig: &mut Rig, queue: QueueId, controller: u16, input: &mut Input) {
    let (command, mut data): (Command, _) = (transmute!(input.array::<64>()), input.chunk().to_vec());
    let code = if command.opcode == opcode::FABRICS { command.fabrics_type() } else { command.opcode };
    let len = if code & 3 == opcode::TO_HOST { 0 } else { command.data.length.get().min(MAX_TRANSFER) };
    data.resize(len as usize, 0);
    if (command.opcode, code) == (opcode::FABRICS, CONNECT) && data.get(16..18) == Some(&[0, 0]) {
        data[16..18].copy_from_slice(&controller.to_le_bytes());
    }
    let queue = &mut rig[queue];
    if !queue.has_ended && queue.fatal.is_none() && queue.outstanding() < 150 {
        queue.submit(command, &data);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let with = |queue: u8, (command, data): (Command, Vec<u8>)| {
        let used = data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        [&[queue], command.as_bytes(), &chunk(&data[..used])].concat()
    };
    let on = |queue, command| with(queue, (command, Vec::new()));
    let reserve = |queue, opcode, cdw10: u32, keys: &[u64]| {
        let command = command::new(opcode, 1, 8 * keys.len() as u32);
        with(queue, (Command { cdw10: cdw10.into(), ..command }, keys.as_bytes().into()))
    };
    let options = rig(0).0.host().options;
    let fused = |flags, opcode| Command { flags, opcode, ..write(4, 2) };
    let copy = Command { cdw10: 100.into(), ..command::new(nvm::COPY, 1, 32) };
    let logs = [log::HEALTH, 1, 3, 4, 5, 0x0c, 0x70, 0x80].map(|id| on(ADMIN, get_log(id, 512)));
    let get_feature = |id: u8| Command { opcode: admin::GET_FEATURES, ..command::set_feature(id, 0) };
    let report =
        Command { cdw10: 255.into(), cdw11: 1.into(), ..command::new(nvm::RESERVATION_REPORT, 1, 1024) };
    let scripts = [
        [0, 1, 2, 3, 6, 8].map(|cns| on(ADMIN, command::identify(cns, u32::from(cns % 3 == 0)))).concat(),
        logs.concat(),
        [4, 6, 7, 0x0b, 0x0f, 0x82]
            .map(|id| [on(ADMIN, command::set_feature(id, 1)), on(ADMIN, get_feature(id))].concat())
            .concat(),
        [
            on(ADMIN, command::new(admin::ASYNC_EVENT_REQUEST, 0, 0)),
            on(ADMIN, command::new(admin::ABORT, 0, 0)),
            on(ADMIN, command::keep_alive()),
            on(IO | BATCHED << 3, write(0, 256)),
            on(ADMIN, command::set_property(offset::CC, 0)),
            on(ADMIN, command::get_property(offset::CSTS)),
        ]
        .concat(),
        [with(UNBOUND, command::connect(&options, 0, 2, 16)), on(UNBOUND, read(0, 8))].concat(),
        [
            with(UNBOUND, command::connect(&options, ANY_CONTROLLER, 0, 32)),
            on(UNBOUND, command::get_property(0)),
        ]
        .concat(),
        [
            with(IO, (write(0, 8), vec![1, 2, 3])),
            on(IO | BATCHED << 3, write(8, 40)),
            on(RIVAL_IO, command::read(2, 0, 256, 9)),
            on(IO, command::write_zeroes(1, 3, 9)),
            on(IO, Command { opcode: nvm::VERIFY, ..command::write_zeroes(2, 0, 64) }),
            with(IO, deallocate(&[(0, 4), (9, 9)])),
            with(IO, (copy, CopyRange::new(0, 16).as_bytes().into())),
            on(IO, command::flush(u32::MAX)),
            on(IO, command::read(HIDDEN, 0, 1, 9)),
        ]
        .concat(),
        [on(IO | BATCHED << 3, fused(FUSE_FIRST, nvm::COMPARE)), on(IO, fused(FUSE_SECOND, nvm::WRITE))]
            .concat(),
        [
            reserve(IO, nvm::RESERVATION_REGISTER, 3 << 30, &[0, 1]),
            reserve(RIVAL_IO, nvm::RESERVATION_REGISTER, 0, &[0, 2]),
            reserve(IO, nvm::RESERVATION_ACQUIRE, 1 << 8, &[1, 0]),
            on(IO | BATCHED << 3, write(0, 64)),
            reserve(RIVAL_IO, nvm::RESERVATION_ACQUIRE, 2 << 8 | 2, &[2, 1]),
            on(RIVAL_IO, report),
            reserve(RIVAL_IO, nvm::RESERVATION_RELEASE, 2 << 8, &[2]),
        ]
        .concat(),
        [on(RIVAL_IO, read(0, 1)), on(IO | BATCHED << 3, write(0, 2)), vec![IO | DAMAGE << 3, 1, 4, 0, 9]]
            .concat(),
    ];
    let setups = [0, 0b110111].into_iter();
    setups.flat_map(|setup| scripts.iter().map(move |script| [&[setup], &script[..]].concat())).collect()
}
