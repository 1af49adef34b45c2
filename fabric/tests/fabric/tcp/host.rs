//! The host's end, against what any controller may send and what none may.

use shunt_fabric::tcp::{Fault, HostConnection};
use shunt_fabric::{HostEvent, Submitted};

use super::wire::*;
use super::*;
use crate::pattern;

const OK: Status = Status::SUCCESS;
const INVALID_FIELD: u16 = 1;

struct HostEnd {
    connection: HostConnection,
    out: Vec<u8>,
    /// What `Data` events have brought.
    received: Vec<u8>,
}

impl HostEnd {
    fn waiting(wire: Wire) -> Self {
        let mut out = Vec::new();
        let connection = HostConnection::new(wire.digests, 2, &mut out);
        assert_eq!(out, wire.aligned(4).init(IC_REQ, 0));
        Self { connection, out: Vec::new(), received: Vec::new() }
    }

    fn ready(wire: Wire) -> Self {
        let mut end = Self::waiting(wire);
        assert_eq!(end.feed(&wire.init(IC_RESP, 4096), 1), [HostEvent::Ready]);
        end
    }

    /// Command 0 reads 16 bytes, and command 1 waits to be asked for 16.
    fn busy(wire: Wire) -> Self {
        let mut end = Self::ready(wire);
        end.submit(&read(0, 16));
        end.submit(&write(0, 16));
        end.out.clear();
        end
    }

    fn submit(&mut self, command: &Command) -> Option<Submitted> {
        self.connection.submit(command, &mut self.out)
    }

    /// Returns every event but `Data`.
    fn feed(&mut self, stream: &[u8], piece: usize) -> Vec<HostEvent> {
        let mut events = Vec::new();
        for mut bytes in stream.chunks(piece) {
            while let (used, Some(event)) = self.connection.receive(bytes, &mut self.out) {
                if let HostEvent::Data { offset, len, .. } = event {
                    assert_eq!(offset as usize, self.received.len());
                    self.received.extend(&bytes[used - len..used]);
                } else {
                    events.push(event);
                }
                bytes = &bytes[used..];
            }
        }
        events
    }

    #[track_caller]
    fn verdict(mut self, pdu: &[u8]) -> (u16, u32) {
        assert!(matches!(self.feed(pdu, pdu.len())[..], [HostEvent::Fatal(Fatal::Sent(_))]));
        assert_eq!(self.submit(&flush(0)), None);
        termination(H2C_TERM_REQ, &self.out, pdu)
    }
}

fn complete(cid: u16, status: Status, result: u64) -> HostEvent {
    HostEvent::Complete { cid, status, result }
}

#[test]
fn nothing_is_submitted_before_icresp_or_beyond_the_depth() {
    assert_eq!(HostEnd::waiting(PLAIN).submit(&flush(0)), None);
    let mut end = HostEnd::busy(PLAIN);
    assert_eq!(end.submit(&flush(0)), None);
    let failure = Status::WRITE_FAULT.dnr();
    assert_eq!(end.feed(&PLAIN.response(1, (0, 0), failure, 0), 1), [complete(1, failure, 0)]);
    assert_eq!(end.submit(&flush(0)), Some(Submitted { cid: 1, in_capsule: false }));
}

#[test]
fn a_read_comes_in_any_number_of_pdus_cut_anywhere() {
    let data = pattern(16, 1);
    for wire in WIRES.into_iter().flat_map(|wire| [wire, wire.aligned(32)]) {
        let first = wire.c2h_data(0, 0, 0, &data[..4]);
        let last = |flags| wire.c2h_data(flags, 0, 4, &data[4..]);
        let answered = [first.clone(), last(LAST), wire.response(0, (1, 1), OK, 77)].concat();
        for (stream, result) in [(answered, 77), ([first, last(LAST | SUCCESS)].concat(), 0)] {
            for piece in 1..=stream.len() {
                let mut end = HostEnd::busy(wire);
                assert_eq!(end.feed(&stream, piece), [complete(0, OK, result)]);
                assert_eq!(end.received, data);
            }
        }
    }
}

#[test]
fn an_authentication_receive_may_bring_less_than_it_has_room_for() {
    let data = |flags| PLAIN.c2h_data(flags, 0, 0, &[7; 8]);
    for stream in [data(LAST | SUCCESS), [data(LAST), PLAIN.response(0, (1, 1), OK, 0)].concat()] {
        let mut end = HostEnd::ready(PLAIN);
        end.submit(&shunt_fabric::host::command::authentication(6, 4096));
        assert_eq!((end.feed(&stream, 5), end.received), (vec![complete(0, OK, 0)], vec![7; 8]));
        assert!(matches!(HostEnd::busy(PLAIN).feed(&stream, 5)[..], [HostEvent::Fatal(_)]));
    }
}

#[test]
fn a_bad_data_digest_fails_the_read() {
    let data = with_bad_data_digest(DIGESTED.c2h_data(LAST, 0, 0, &[0; 16]));
    let events = HostEnd::busy(DIGESTED).feed(&[data, DIGESTED.response(0, (1, 1), OK, 0)].concat(), 7);
    assert_eq!(events, [complete(0, Status::TRANSIENT_TRANSPORT_ERROR, 0)]);
}

#[test]
fn a_small_write_goes_in_an_aligned_capsule() {
    let data = pattern(512, 2);
    for wire in WIRES.map(|wire| wire.aligned(64)) {
        let mut end = HostEnd::ready(wire);
        end.connection.set_max_in_capsule(512);
        let submitted = end.connection.submit_with(&write(9, 512), &data, &mut end.out);
        assert_eq!(submitted, Some(Submitted { cid: 0, in_capsule: true }));
        assert_eq!(end.out, wire.command(&write_in_capsule(0, 512), &data));
        assert_eq!(end.submit(&write(9, 516)), Some(Submitted { cid: 1, in_capsule: false }));
    }
}

#[test]
fn each_r2t_is_answered_in_pdus_no_larger_than_the_controller_takes() {
    let (wire, data) = (DIGESTED, pattern(10240, 3));
    let mut end = HostEnd::ready(wire);
    end.submit(&write(0, data.len()));
    end.out.clear();
    for r2t in [wire.r2t(0, 55, 0, 6144), wire.r2t(0, 56, 6144, 4096)] {
        assert_eq!(end.feed(&r2t, 1), [HostEvent::DataWanted { cid: 0 }]);
        while let Some(range) = end.connection.begin_data(0, &mut end.out) {
            end.out.extend(&data[range.clone()]);
            end.connection.end_data(Digest::of(&data[range]), &mut end.out);
        }
    }
    let expected = [
        wire.h2c_data(0, 0, 55, 0, &data[..4096]),
        wire.h2c_data(LAST, 0, 55, 4096, &data[4096..6144]),
        wire.h2c_data(LAST, 0, 56, 6144, &data[6144..]),
    ];
    assert_eq!(end.out, expected.concat());
    assert_eq!(end.feed(&wire.response(0, (1, 1), OK, 0), 1), [complete(0, OK, 0)]);
}

#[test]
fn a_bad_icresp_ends_the_connection() {
    let verdict = |pdu: Vec<u8>| HostEnd::waiting(PLAIN).verdict(&pdu);
    assert_eq!(verdict(patched(PLAIN.init(IC_RESP, 4096), 8, &[1])), (6, 8));
    assert_eq!(verdict(PLAIN.aligned(132).init(IC_RESP, 4096)), (INVALID_FIELD, 10));
    assert_eq!(verdict(DIGESTED.init(IC_RESP, 4096)), (6, 11));
    assert_eq!(verdict(PLAIN.init(IC_RESP, 4092)), (INVALID_FIELD, 12));
    assert_eq!(verdict(PLAIN.init(IC_RESP, 4098)), (INVALID_FIELD, 12));
}

#[test]
fn a_controller_cannot_reach_outside_a_buffer_or_claim_a_false_success() {
    let cases = [
        (PLAIN.command(&flush(0), &[]), (INVALID_FIELD, 0)),
        (PLAIN.response(2, (0, 0), OK, 0), (INVALID_FIELD, 20)),
        (PLAIN.response(0, (0, 0), OK, 0), (2, 0)),
        (PLAIN.response(1, (0, 0), OK, 0), (2, 0)),
        (PLAIN.c2h_data(LAST, 2, 0, &[0; 16]), (INVALID_FIELD, 8)),
        (PLAIN.c2h_data(LAST, 1, 0, &[0; 16]), (2, 0)),
        (PLAIN.c2h_data(LAST, 0, 4, &[0; 12]), (2, 0)),
        (PLAIN.c2h_data(LAST, 0, 0, &[0; 20]), (4, 0)),
        (PLAIN.c2h_data(LAST | SUCCESS, 0, 0, &[0; 12]), (INVALID_FIELD, 1)),
        (PLAIN.r2t(0, 0, 0, 16), (2, 0)),
        (PLAIN.r2t(1, 0, 0, 0), (INVALID_FIELD, 16)),
        (PLAIN.r2t(1, 0, 0, 20), (4, 0)),
        (PLAIN.r2t(1, 0, u32::MAX, 4), (4, 0)),
    ];
    for (pdu, expected) in cases {
        assert_eq!(HostEnd::busy(PLAIN).verdict(&pdu), expected, "{pdu:02x?}");
    }
    let mut end = HostEnd::busy(PLAIN);
    end.feed(&PLAIN.r2t(1, 0, 0, 8), 24);
    assert_eq!(end.verdict(&PLAIN.r2t(1, 1, 8, 8)), (5, 0), "a second R2T at once");
}

#[test]
fn a_termination_request_is_reported_and_not_answered() {
    let mut end = HostEnd::busy(DIGESTED);
    let events = end.feed(&term_req(C2H_TERM_REQ, 3, 0xabcd), 1);
    assert_eq!(events, [HostEvent::Fatal(Fatal::Received(Fault::HeaderDigest(0xabcd)))]);
    assert_eq!(end.out, []);
}
