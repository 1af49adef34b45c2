//! Commands on an I/O queue: the work that they become, or the status that refuses them.

use proptest::prelude::*;
use shunt_fabric::Transfer;
use shunt_fabric::host::command;
use shunt_fabric::io::{Access, Geometry, Op, deallocated_ranges, decode};
use shunt_fabric::limits::{MAX_DEALLOCATE_BLOCKS, MAX_DEALLOCATE_RANGES, MAX_WRITE_ZEROES};
use shunt_nvme_spec::{Command, Status};

const BLOCKS: u64 = 1 << 33;
const DISK: Geometry = Geometry { block_shift: 9, blocks: BLOCKS };
const FUA: u32 = 1 << 30;

fn run(command: Command, transfer: Transfer) -> Result<Op, Status> {
    decode(&command, transfer, (command.nsid == 1).then_some(&Access::full(0, DISK)))
}

fn on_blocks(opcode: u8, lba: u64, dword12: u32) -> Command {
    let (cdw10, cdw11) = ((lba as u32).into(), ((lba >> 32) as u32).into());
    Command { cdw10, cdw11, cdw12: dword12.into(), ..command::new(opcode, 1, 0) }
}

fn dataset(ranges: u32, attributes: u32) -> Command {
    Command { cdw10: (ranges - 1).into(), cdw11: attributes.into(), ..command::new(9, 1, 0) }
}

fn ranges(list: &[(u64, u32)]) -> Result<Vec<(u64, u32)>, Status> {
    let entry =
        |&(lba, blocks): &(u64, u32)| [&[0; 4][..], &blocks.to_le_bytes(), &lba.to_le_bytes()].concat();
    let data: Vec<u8> = list.iter().flat_map(entry).collect();
    deallocated_ranges(&data, list.len() as u16, DISK).map(Iterator::collect)
}

#[test]
fn a_queue_may_authenticate_again_with_any_psdt_but_the_reserved_one() {
    let send = |flags| run(Command { flags, ..command::new(0x7f, 5, 64) }, Transfer::InCapsule(64));
    assert_eq!([0, 0x40, 0x80].map(send), [Ok(Op::Forward); 3]);
    assert_eq!([0xc0, 0x41].map(send), [Err(Status::INVALID_FIELD.dnr()); 2]);
}

#[test]
fn each_command_becomes_its_work() {
    let lba = BLOCKS - 8;
    assert_eq!(
        run(on_blocks(2, lba, 7), Transfer::ToHost(4096)),
        Ok(Op::Read { lba, blocks: 8, fua: false })
    );
    for transfer in [Transfer::InCapsule(512), Transfer::FromHost(512)] {
        assert_eq!(run(on_blocks(1, lba, FUA), transfer), Ok(Op::Write { lba, blocks: 1, fua: true }));
    }
    assert_eq!(
        run(on_blocks(8, 5, 1 << 25 | 2), Transfer::None),
        Ok(Op::WriteZeroes { lba: 5, blocks: 3, deallocate: true, fua: false })
    );
    assert_eq!(run(command::flush(1), Transfer::None), Ok(Op::Flush));
    assert_eq!(run(command::flush(u32::MAX), Transfer::None), Ok(Op::FlushAll));
    assert_eq!(run(dataset(2, 4), Transfer::InCapsule(32)), Ok(Op::Deallocate { ranges: 2 }));
    assert_eq!(run(dataset(2, 3), Transfer::InCapsule(32)), Ok(Op::Nothing));
}

#[test]
fn linux_sends_room_for_every_range() {
    assert_eq!(run(dataset(1, 4), Transfer::InCapsule(4096)), Ok(Op::Deallocate { ranges: 1 }));
}

#[test]
fn hints_and_protection_bits_are_ignored() {
    let read = Command { cdw13: 7.into(), ..on_blocks(2, 0, 1 << 31 | 0xf << 26) };
    assert_eq!(run(read, Transfer::ToHost(512)), Ok(Op::Read { lba: 0, blocks: 1, fua: false }));
}

#[test]
fn a_bad_command_gets_its_status_with_dnr() {
    use Transfer::{FromHost, InCapsule, Invalid, ToHost};
    let read = on_blocks(2, 0, 0);
    let on_namespace = |nsid: u32, command| Command { nsid: nsid.into(), ..command };
    let too_many_zeroes = MAX_WRITE_ZEROES / 512;
    let cases = [
        (on_blocks(2, BLOCKS, 0), ToHost(512), Status::LBA_OUT_OF_RANGE),
        (on_blocks(1, BLOCKS - 1, 1), FromHost(1024), Status::LBA_OUT_OF_RANGE),
        (on_blocks(1, u64::MAX, 1), FromHost(1024), Status::LBA_OUT_OF_RANGE),
        (on_blocks(8, BLOCKS - 1, 1), Transfer::None, Status::LBA_OUT_OF_RANGE),
        (read, ToHost(1024), Status::DATA_SGL_LENGTH_INVALID),
        (read, Transfer::None, Status::DATA_SGL_LENGTH_INVALID),
        (on_blocks(1, 0, 1), InCapsule(512), Status::DATA_SGL_LENGTH_INVALID),
        (dataset(3, 4), InCapsule(32), Status::DATA_SGL_LENGTH_INVALID),
        (dataset(1, 4), InCapsule(4112), Status::DATA_SGL_LENGTH_INVALID),
        (on_namespace(0, read), ToHost(512), Status::INVALID_NAMESPACE),
        (on_namespace(2, read), ToHost(512), Status::INVALID_NAMESPACE),
        (on_namespace(u32::MAX, on_blocks(8, 0, 0)), Transfer::None, Status::INVALID_NAMESPACE),
        (on_namespace(2, dataset(1, 4)), InCapsule(16), Status::INVALID_NAMESPACE),
        (command::flush(2), Transfer::None, Status::INVALID_NAMESPACE),
        (on_blocks(8, 0, too_many_zeroes), Transfer::None, Status::INVALID_FIELD),
        (Command { flags: 0, ..read }, ToHost(512), Status::INVALID_FIELD),
        (Command { flags: 0x41, ..read }, ToHost(512), Status::INVALID_FIELD),
        (on_blocks(5, 0, 1), InCapsule(512), Status::DATA_SGL_LENGTH_INVALID),
        (on_blocks(4, 0, 0), Transfer::None, Status::INVALID_OPCODE),
        (command::get_property(0), Transfer::None, Status::INVALID_OPCODE),
        (command::new(0x7f, 1, 1024), InCapsule(1024), Status::COMMAND_SEQUENCE_ERROR),
        (command::new(0x7f, 1, 0), Transfer::None, Status::INVALID_OPCODE),
        (read, Invalid(Status::SGL_TYPE_INVALID.dnr()), Status::SGL_TYPE_INVALID),
    ];
    for (command, transfer, status) in cases {
        assert_eq!(run(command, transfer), Err(status.dnr()), "{command:?}");
    }
    assert!(run(on_blocks(8, 0, too_many_zeroes - 1), Transfer::None).is_ok());
}

#[test]
fn one_bad_range_deallocates_nothing() {
    assert_eq!(ranges(&[(0, 8), (5, 0), (BLOCKS - 1, 1)]), Ok(vec![(0, 8), (BLOCKS - 1, 1)]));
    assert_eq!(ranges(&[(0, 8), (BLOCKS - 1, 2)]), Err(Status::LBA_OUT_OF_RANGE.dnr()));
    assert_eq!(ranges(&[(0, 8), (u64::MAX, 2)]), Err(Status::LBA_OUT_OF_RANGE.dnr()));
    assert_eq!(deallocated_ranges(&[0; 31], 2, DISK).err(), Some(Status::DATA_SGL_LENGTH_INVALID.dnr()));
}

#[test]
fn deallocation_stops_at_the_advertised_limits() {
    let expected = vec![(0, MAX_DEALLOCATE_BLOCKS); MAX_DEALLOCATE_RANGES];
    assert_eq!(ranges(&[(0, u32::MAX); 256]), Ok(expected));
}

#[test]
fn a_command_needs_the_access_that_fits_what_it_does() {
    let (conflict, protected) = (Status::RESERVATION_CONFLICT.dnr(), Status::NAMESPACE_WRITE_PROTECTED.dnr());
    let fused = |flags, opcode| Command { flags, ..on_blocks(opcode, 0, 0) };
    let cases = [
        (on_blocks(2, 0, 0), Transfer::ToHost(512), false),
        (on_blocks(5, 0, 0), Transfer::InCapsule(512), false),
        (fused(0x41, 5), Transfer::InCapsule(512), false),
        (on_blocks(0xc, 0, 0), Transfer::None, false),
        (on_blocks(1, 0, 0), Transfer::InCapsule(512), true),
        (fused(0x42, 1), Transfer::InCapsule(512), true),
        (on_blocks(8, 0, 0), Transfer::None, true),
        (dataset(1, 4), Transfer::InCapsule(16), true),
        (on_blocks(0x19, 0, 0), Transfer::InCapsule(32), true),
    ];
    let read_only = Access { write: protected, ..Access::full(0, DISK) };
    let fenced = Access { read: conflict, write: conflict, ..read_only };
    for (command, transfer, writes) in cases {
        assert_eq!(decode(&command, transfer, Some(&read_only)).err(), writes.then_some(protected));
        assert_eq!(decode(&command, transfer, Some(&fenced)), Err(conflict));
    }
    let flush = |access| decode(&command::flush(1), Transfer::None, Some(&access));
    assert_eq!([flush(read_only), flush(fenced)], [Ok(Op::Flush), Err(conflict)]);
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn the_short_way_takes_exactly_the_plain_reads_and_writes(
        opcode in 0..6u8,
        flags in prop::sample::select(&[0x40, 0x40, 0x40, 0x44, 0, 0x41, 0x42, 0xc0]),
        lba in prop_oneof![BLOCKS - 4..BLOCKS + 1, Just(u64::MAX)],
        (blocks, sent) in (0..2u32, 0..3u32),
        writable: bool,
    ) {
        let write = if writable { Status::SUCCESS } else { Status::RESERVATION_CONFLICT };
        let access = Access { write, ..Access::full(0, DISK) };
        let command = Command { flags, ..on_blocks(opcode, lba, blocks | FUA) };
        let transfer = if sent == 0 { Transfer::Invalid(Status::INVALID_FIELD) } else { Transfer::FromHost(sent * 512) };
        let plain = decode(&command, transfer, Some(&access)).ok().filter(|op| matches!(op, Op::Read { .. } | Op::Write { .. }));
        prop_assert_eq!(shunt_fabric::io::decode_read_or_write(&command, transfer, &access), plain);
    }

    #[test]
    fn a_write_is_accepted_exactly_when_it_fits(
        lba in prop_oneof![BLOCKS - 9..BLOCKS + 2, u64::MAX - 9..=u64::MAX],
        blocks in 1..5u32,
        sent in 1..5u32,
    ) {
        let fits = u128::from(lba) + u128::from(blocks) <= BLOCKS.into() && sent == blocks;
        let op = run(on_blocks(1, lba, blocks - 1), Transfer::FromHost(sent * 512));
        prop_assert_eq!(op.ok(), fits.then_some(Op::Write { lba, blocks, fua: false }));
    }
}
