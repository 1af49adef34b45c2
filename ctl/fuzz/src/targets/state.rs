//! Any state file, with or without a right checksum, under a target that starts.
//!
//! A file is refused by its name, or its NSID by its number. Otherwise the target serves, and a host sees the same
//! disk before and after a restart.

use shunt_dataplane::sim::{self, Setup, Storage, World};
use shunt_fabric::host::command;
use shunt_nvme_spec::identify::cns;
use shunt_nvme_spec::{Command, opcode};

use crate::input::{Input, bit};
use crate::rig::Rig;

const NAMES: [&str; 3] = ["state.json", "reservations.json", "drives.json"];
const FIXTURES: [&str; 3] = [
    include_str!("../../../../dataplane/src/state/fixtures/version-1.json"),
    include_str!("../../../../dataplane/src/state/fixtures/reservations-1.json"),
    include_str!("../../../../dataplane/src/state/fixtures/drives-1.json"),
];
/// In the first byte, above the bits that choose the file: the rest is only the state, and is given its checksum.
const SEAL: u8 = 2;

fn setup() -> Setup {
    Setup { seed: 1, cores: 1, mtu: 1500, storage: vec![Storage::Null { size: 1 << 20 }] }
}

/// A fixture's state in compact form, made to be about the simulated target.
fn sound_state(file: usize) -> Vec<u8> {
    let state = FIXTURES[file].split_once(r#""state":"#).unwrap().1.trim_end().strip_suffix('}').unwrap();
    let state =
        state.replace("nqn.2026-12.org.example:db", sim::subsystem().as_str()).replace("/srv/db.img", "null");
    state.split_whitespace().collect::<String>().into()
}

fn sealed(state: &[u8]) -> Vec<u8> {
    [format!(r#"{{"format":1,"crc32c":"{:08x}","state":"#, crc32c::crc32c(state)).as_bytes(), state, b"}"]
        .concat()
}

/// Returns 1 if the target served.
pub fn run(bytes: &[u8]) -> usize {
    let mut input = Input(bytes);
    let (flags, mut files) = (input.byte(), [0, 1, 2].map(|file| sealed(&sound_state(file))));
    let file = usize::from(flags & 3) % NAMES.len();
    files[file] = if bit(flags, SEAL) { sealed(input.0) } else { input.0.into() };
    let mut world = World::new(setup()).unwrap();
    NAMES.iter().zip(&files).for_each(|(name, bytes)| world.plant_state_file(name, bytes));
    let world = match world.crash_and_restart(setup()) {
        Ok(world) => world,
        Err(error) => {
            let message = error.to_string();
            assert!(message.contains(NAMES[file]) || message.contains("NSID 1 "), "{message}");
            assert!(!message.contains(char::is_control), "{message:?}");
            return 0;
        }
    };
    serde_json::from_slice::<serde_json::Value>(&files[file]).expect("what is not JSON was accepted");
    let (world, before) = visit(world);
    assert!(before == visit(world.crash_and_restart(setup()).unwrap()).1, "a restart changed the disk");
    1
}

/// What a host learns of the disk: the serial number, its identifiers and its reservation.
fn visit(world: World) -> (World, [Vec<u8>; 3]) {
    let mut rig = Rig::around(world);
    let host = rig.host();
    let session = rig.connect(&host);
    let serial = rig.run(session.admin, command::identify(cns::CONTROLLER, 0), &[]).data[4..24].to_vec();
    assert!(serial.iter().all(|byte| matches!(byte, b' '..=b'~')), "{serial:?}");
    let identifiers = rig.run(session.admin, command::identify(3, 1), &[]).data;
    let report = command::new(opcode::nvm::RESERVATION_REPORT, 1, 1024);
    let report = rig.run(session.io, Command { cdw10: 255.into(), cdw11: 1.into(), ..report }, &[]).data;
    (rig.world, [serial, identifiers, report])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = |file: u8| {
        let (state, fixture) = (sound_state(file.into()), FIXTURES[usize::from(file)].as_bytes());
        [[&[file | 1 << SEAL], &state[..]].concat(), [&[file], fixture].concat()]
    };
    [0, 1, 2].map(seeds).concat()
}
