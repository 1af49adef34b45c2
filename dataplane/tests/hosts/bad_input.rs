//! A bad command changes nothing, and a bad PDU ends only its own connection.

use shunt_fabric::Fatal;
use shunt_fabric::host::command;
use shunt_fabric::tcp::Fault;
use shunt_netstack::{MILLISECOND, SECOND};
use shunt_nvme_spec::fabrics::ANY_CONTROLLER;
use shunt_nvme_spec::{Command, Status, opcode};

use crate::rig::AT_OPENING;
use crate::rig::{BLOCKS, Host, Rig, deallocate, pattern, read, write};

#[test]
fn a_bad_command_gets_its_status_and_never_reaches_the_drive() {
    let (mut rig, drive) = Rig::with_drive(1);
    let host = rig.host();
    let io = rig.connect(&host).io;
    let data = |command: Command| (command, pattern(1, 257)[..command.data.length.get() as usize].to_vec());
    let short = Command { data: write(0, 4).data, ..write(0, 8) };
    let cases = [
        (data(write(BLOCKS - 7, 8)), Status::LBA_OUT_OF_RANGE),
        (data(write(u64::MAX, 256)), Status::LBA_OUT_OF_RANGE),
        ((read(BLOCKS, 1), vec![]), Status::LBA_OUT_OF_RANGE),
        (data(write(0, 257)), Status::INVALID_FIELD),
        (data(short), Status::DATA_SGL_LENGTH_INVALID),
        (data(command::write(2, 0, 8, 9, false)), Status::INVALID_NAMESPACE),
        (data(command::write(u32::MAX, 0, 8, 9, false)), Status::INVALID_NAMESPACE),
        (data(command::flush(0)), Status::INVALID_NAMESPACE),
        (data(Command { flags: 1, ..write(0, 8) }), Status::INVALID_FIELD),
        (data(command::new(0x81, 1, 4096)), Status::INVALID_OPCODE),
        (data(command::write_zeroes(1, BLOCKS - 1, 2)), Status::LBA_OUT_OF_RANGE),
        (data(command::write_zeroes(1, 0, 4096)), Status::INVALID_FIELD),
        (deallocate(&[(0, 8), (BLOCKS, 1)]), Status::LBA_OUT_OF_RANGE),
        (command::connect(&host.options, ANY_CONTROLLER, 0, 32), Status::COMMAND_SEQUENCE_ERROR),
    ];
    for max_in_capsule in [0, 8192] {
        rig[io].protocol.set_max_in_capsule(max_in_capsule);
        for ((command, data), expected) in &cases {
            assert_eq!(rig.status(io, *command, data), expected.dnr(), "{command:?}");
        }
    }
    assert_eq!(
        (drive.counters().commands, rig.world.snapshot().totals.errors),
        (AT_OPENING, 2 * cases.len() as u64)
    );
    rig.assert_serves(io);
    rig.finish();
}

#[test]
fn data_with_a_bad_digest_is_not_used_wherever_it_was_kept() {
    let (mut rig, drive) = Rig::with_drive(1);
    let host = Host { digests: true, ..rig.host() };
    let io = rig.connect(&host).io;
    let refuses = |rig: &mut Rig, queue, (command, data): (Command, Vec<u8>)| {
        rig[queue].spoils_digests = true;
        assert_eq!(rig.status(queue, command, &data), Status::TRANSIENT_TRANSPORT_ERROR, "{command:?}");
        rig[queue].spoils_digests = false;
    };
    refuses(&mut rig, io, (write(0, 8), pattern(1, 8)));
    refuses(&mut rig, io, (write(0, 256), pattern(1, 256)));
    let (trim, ranges) = deallocate(&[(0, 8)]);
    refuses(&mut rig, io, (trim, ranges.clone()));
    refuses(&mut rig, io, (Command { cdw11: 0.into(), ..trim }, ranges));
    let unbound = rig.open(&host);
    refuses(&mut rig, unbound, command::connect(&host.options, ANY_CONTROLLER, 0, 32));

    // With the queue's frames all taken, a capsule's data goes to the heap.
    rig.world.drive_pace = 0;
    for _ in 0..100 {
        rig[io].submit(read(0, 256), &[]);
    }
    refuses(&mut rig, io, (write(0, 16), pattern(1, 16)));
    let sound = rig[io].submit(write(512, 16), &pattern(2, 16));
    rig.wait(MILLISECOND);
    rig.world.drive_pace = 8;
    assert_eq!(rig.answer(io, sound).status, Status::SUCCESS);
    rig.until(|rig| rig[io].outstanding() == 0);
    assert!(drive.contents(512, 16) == pattern(2, 16));
    assert_eq!((drive.counters().commands, rig.world.snapshot().controllers.len()), (AT_OPENING + 101, 1));
    rig.finish();
}

/// An H2CData PDU for command 0, with transfer tag `tag`.
fn data_pdu(tag: u16, offset: u32, len: u32) -> Vec<u8> {
    let mut pdu = vec![6, 4, 24, 24];
    [24 + len, u32::from(tag) << 16, offset, len, 0].iter().for_each(|word| pdu.extend(word.to_le_bytes()));
    pdu.resize(pdu.len() + len as usize, 0xee);
    pdu
}

#[test]
fn a_malformed_pdu_ends_its_own_connection_with_the_reason() {
    let (mut rig, drive) = Rig::with_drive(1);
    let host = rig.host();
    let session = rig.connect(&host);
    let header = |bytes: [u8; 8]| [&bytes[..], &[0; 120]].concat();
    let cases = [
        (header([0x42, 0, 72, 0, 72, 0, 0, 0]), Fault::InvalidField(0)),
        (header([4, 1, 72, 0, 76, 0, 0, 0]), Fault::InvalidField(1)),
        (header([4, 0, 71, 0, 72, 0, 0, 0]), Fault::InvalidField(2)),
        (header([4, 0, 72, 8, 80, 0, 0, 0]), Fault::InvalidField(3)),
        (header([4, 0, 72, 72, 8, 0, 0, 0]), Fault::InvalidField(4)),
        (header([4, 0, 72, 72, 255, 255, 255, 255]), Fault::LimitExceeded),
        (header([0, 0, 128, 0, 128, 0, 0, 0]), Fault::Sequence),
        (data_pdu(77, 0, 512), Fault::InvalidField(10)),
        (data_pdu(0, 16 << 10, 512), Fault::OutOfRange),
        (data_pdu(0, 512, 512), Fault::Sequence),
    ];
    for (bytes, fault) in &cases {
        // It ends with a write half done.
        let io = rig.io_queue(&host, session.controller, 2);
        rig[io].withholds_data = true;
        rig[io].submit(write(0, 32), &pattern(1, 32));
        rig.until(|rig| rig[io].asked == 1);
        rig[io].out.extend(bytes);
        rig.until(|rig| rig[io].has_ended);
        assert_eq!((rig[io].fatal, rig[io].outstanding()), (Some(Fatal::Received(*fault)), 1));
        rig.assert_serves(session.io);
    }
    assert!(drive.contents(0, 32).iter().all(|&byte| byte == 0));
    assert_eq!(rig.world.snapshot().ports[0].protocol_errors, cases.len() as u64);
    rig.finish();
}

#[test]
fn so_do_a_bad_header_digest_an_overfull_queue_and_another_protocol() {
    let (mut rig, drive) = Rig::with_drive(1);
    let host = Host { digests: true, ..rig.host() };
    let session = rig.connect(&host);
    let ending = |rig: &mut Rig, queue| {
        rig.until(|rig| rig[queue].has_ended);
        let Some(Fatal::Received(fault)) = rig[queue].fatal else { panic!("no TermReq came") };
        fault
    };
    let io = rig.io_queue(&host, session.controller, 2);
    rig[io].submit(write(0, 8), &pattern(1, 8));
    rig[io].out[48] ^= 1;
    assert!(matches!(ending(&mut rig, io), Fault::HeaderDigest(_)));
    assert_eq!(drive.counters().commands, AT_OPENING);

    let io = rig.io_queue(&host, session.controller, 2);
    rig.world.drive_pace = 0;
    for _ in 0..137 {
        rig[io].submit(read(0, 256), &[]);
    }
    assert_eq!(ending(&mut rig, io), Fault::Sequence);
    rig.world.drive_pace = 8;

    let browser = rig.dial(&host);
    rig[browser].out = b"GET / HTTP/1.1\r\n\r\n".to_vec();
    assert_eq!(ending(&mut rig, browser), Fault::InvalidField(0));
    rig.wait(SECOND);
    rig.assert_serves(session.io);
    rig.finish();
}

#[test]
fn io_before_a_connect_has_completed_is_refused() {
    let (mut rig, drive) = Rig::with_drive(1);
    let host = rig.host();
    let (controller, admin) = rig.controller(&host);
    let (io, connect) = rig.begin_connect(&host, controller, 1);
    let early: Vec<_> = (0..7).map(|_| rig[io].submit(command::flush(1), &[])).collect();
    assert_eq!(rig.answer(io, connect).status, Status::SUCCESS);
    for number in early {
        assert_eq!(rig.answer(io, number).status.code(), Status::COMMAND_SEQUENCE_ERROR);
    }
    let too_large = command::new(opcode::admin::SET_FEATURES, 0, 64 << 10);
    assert_eq!(rig.status(admin, too_large, &pattern(1, 128)), Status::INVALID_FIELD.dnr());
    assert_eq!(drive.counters().commands, AT_OPENING);
    rig.assert_serves(io);
    rig.finish();
}
