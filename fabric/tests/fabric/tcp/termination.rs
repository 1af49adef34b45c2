//! Malformed PDUs, and the termination request that the target's end answers each with.

use shunt_fabric::Fatal;
use shunt_fabric::limits::{MAX_TRANSFER, QUEUE_SLACK};
use shunt_fabric::tcp::Fault;
use shunt_nvme_spec::Status;

use super::wire::*;
use super::*;
use crate::le32;

const INVALID_FIELD: u16 = 1;
const SEQUENCE: (u16, u32) = (2, 0);
const HEADER_DIGEST: u16 = 3;
const OUT_OF_RANGE: (u16, u32) = (4, 0);
const LIMIT_EXCEEDED: (u16, u32) = (5, 0);
const UNSUPPORTED: u16 = 6;

/// The FES and FEI that `pdu` brings, which must be the same whole and byte by byte.
#[track_caller]
fn verdict(start: impl Fn() -> TargetEnd, pdu: &[u8]) -> (u16, u32) {
    let [whole, bytewise] = [pdu.len(), 1].map(|piece| {
        let mut end = start();
        let seen = end.feed_pieces(pdu.chunks(piece));
        assert!(matches!(seen[..], [Seen::Fatal(Fatal::Sent(_))]), "{seen:?}");
        end.sent()
    });
    assert_eq!(whole, bytewise);
    termination(C2H_TERM_REQ, &whole, pdu)
}

fn plain() -> TargetEnd {
    TargetEnd::new(PLAIN)
}

fn digested() -> TargetEnd {
    TargetEnd::new(DIGESTED)
}

/// Tag 0 has asked for the 16 bytes of command 7. Tag 1 is a write that has not asked yet.
fn awaiting_data() -> TargetEnd {
    let mut end = plain();
    let [asked, _] = [7, 8].map(|cid| end.submit(PLAIN, &write(cid, 16)));
    end.request_data(asked);
    end
}

#[test]
fn a_bad_icreq() {
    let with = |at, value: &[u8]| verdict(TargetEnd::default, &patched(PLAIN.init(IC_REQ, 0), at, value));
    assert_eq!(with(1, &[1]), (INVALID_FIELD, 1));
    assert_eq!(with(2, &[127]), (INVALID_FIELD, 2));
    assert_eq!(with(4, &[132]), (INVALID_FIELD, 4));
    assert_eq!(with(8, &[1]), (UNSUPPORTED, 8));
    assert_eq!(with(10, &[32]), (INVALID_FIELD, 10));
}

#[test]
fn icreq_comes_first_and_once() {
    assert_eq!(verdict(TargetEnd::default, &PLAIN.command(&flush(1), &[])), SEQUENCE);
    assert_eq!(verdict(TargetEnd::default, &PLAIN.h2c_data(LAST, 1, 0, 0, b"data")), SEQUENCE);
    assert_eq!(verdict(plain, &PLAIN.init(IC_REQ, 0)), SEQUENCE);
}

#[test]
fn a_type_that_no_host_sends() {
    for kind in (0..=255).filter(|kind| ![IC_REQ, H2C_TERM_REQ, COMMAND, H2C_DATA].contains(kind)) {
        assert_eq!(verdict(plain, &PLAIN.pdu(kind, 0, &[0; 16], &[])), (INVALID_FIELD, 0));
    }
    assert_eq!(verdict(TargetEnd::default, b"GET / HTTP/1.1\r\n\r\n"), (INVALID_FIELD, 0));
}

#[test]
fn bad_lengths_and_offsets() {
    let capsule = PLAIN.command(&write_in_capsule(1, 16), &[0; 16]);
    let with = |at, value: &[u8]| verdict(plain, &patched(capsule.clone(), at, value));
    for header_len in [0, 24, 73, 255] {
        assert_eq!(with(2, &[header_len]), (INVALID_FIELD, 2));
    }
    for data_start in [0, 68, 74] {
        assert_eq!(with(3, &[data_start]), (INVALID_FIELD, 3));
    }
    assert_eq!(with(3, &[88]), (INVALID_FIELD, 4));
    assert_eq!(with(4, &[0]), (INVALID_FIELD, 4));
    assert_eq!(with(4, &[71]), (INVALID_FIELD, 4));
    assert_eq!(with(4, &[0xff; 4]), LIMIT_EXCEEDED);
    assert_eq!(verdict(plain, &PLAIN.command(&write_in_capsule(1, 8196), &[0; 8196])), LIMIT_EXCEEDED);
}

#[test]
fn digests_other_than_the_agreed_ones() {
    for (agreed, used) in (0..4).flat_map(|a| (0..4).map(move |b| (WIRES[a], WIRES[b]))) {
        if agreed.digests != used.digests {
            let capsule = used.command(&write_in_capsule(1, 16), &[0; 16]);
            assert_eq!(verdict(|| TargetEnd::new(agreed), &capsule), (INVALID_FIELD, 1));
        }
    }
}

#[test]
fn every_flipped_bit_of_a_digested_header_is_caught() {
    for bit in 0..76 * 8 {
        let mut pdu = DIGESTED.command(&read(1, 512), &[]);
        pdu[bit / 8] ^= 1 << (bit % 8);
        let (status, information) = verdict(digested, &pdu);
        // The first three bytes say where the digest is, so they are judged before it.
        if bit >= 24 {
            assert_eq!((status, information), (HEADER_DIGEST, le32(&pdu, 72)));
        }
    }
}

#[test]
fn the_whole_header_is_quoted_without_its_digest() {
    let (mut end, pdu) = (digested(), patched(DIGESTED.command(&flush(1), &[]), 20, &[1]));
    end.feed(&pdu);
    assert_eq!(end.sent()[24..], pdu[..72]);
}

#[test]
fn data_that_was_not_asked_for() {
    let data = |flags, cid, tag, offset, len| {
        verdict(awaiting_data, &PLAIN.h2c_data(flags, cid, tag, offset, &vec![0; len]))
    };
    for tag in [1, 2, 0xffff] {
        assert_eq!(data(LAST, 8, tag, 0, 16), (INVALID_FIELD, 10));
    }
    assert_eq!(data(LAST, 8, 0, 0, 16), (INVALID_FIELD, 8));
    assert_eq!(data(LAST, 7, 0, 0, 0), (INVALID_FIELD, 4));
    assert_eq!(data(LAST, 7, 0, 0, 20), OUT_OF_RANGE);
    assert_eq!(data(LAST, 7, 0, u32::MAX - 3, 16), OUT_OF_RANGE);
    assert_eq!(data(LAST, 7, 0, 0, MAX_TRANSFER as usize + 4), LIMIT_EXCEEDED);
    assert_eq!(data(0, 7, 0, 4, 4), SEQUENCE, "a gap");
    assert_eq!(data(LAST, 7, 0, 0, 8), SEQUENCE, "an early last flag");
    assert_eq!(data(0, 7, 0, 0, 16), SEQUENCE, "no last flag");
    let wrong_length = patched(PLAIN.h2c_data(LAST, 7, 0, 0, &[0; 16]), 16, &[12]);
    assert_eq!(verdict(awaiting_data, &wrong_length), (INVALID_FIELD, 16));
}

#[test]
fn data_that_comes_twice() {
    for (flags, len, expected) in [(0, 8, SEQUENCE), (LAST, 16, (INVALID_FIELD, 10))] {
        let pdu = PLAIN.h2c_data(flags, 7, 0, 0, &vec![0; len]);
        let start = || {
            let mut end = awaiting_data();
            end.feed(&pdu);
            end
        };
        assert_eq!(verdict(start, &pdu), expected);
    }
}

#[test]
fn more_commands_than_the_queue_holds() {
    let filled = |mut end: TargetEnd, count| {
        for cid in 0..count {
            end.submit(PLAIN, &flush(cid));
        }
        end
    };
    let unbound = || {
        let mut end = TargetEnd::default();
        end.feed(&PLAIN.init(IC_REQ, 0));
        end.sent();
        filled(end, QUEUE_SLACK)
    };
    let bound = || filled(TargetEnd::bound(PLAIN, QID, 16, true), 16 + QUEUE_SLACK);
    let one_more = PLAIN.command(&flush(99), &[]);
    assert_eq!([verdict(unbound, &one_more), verdict(bound, &one_more)], [SEQUENCE; 2]);
}

#[test]
fn nothing_follows_a_termination_request_from_either_side() {
    let sent = (PLAIN.init(IC_REQ, 0), Fatal::Sent(Fault::Sequence));
    let received = (term_req(H2C_TERM_REQ, 1, 12), Fatal::Received(Fault::InvalidField(12)));
    let unknown = (term_req(H2C_TERM_REQ, 0x77, 0), Fatal::Received(Fault::Unknown(0x77)));
    for (pdu, fatal) in [sent, received, unknown] {
        let mut end = digested();
        let tag = end.submit(DIGESTED, &write(1, 512));
        assert_eq!(end.feed(&[pdu, DIGESTED.command(&flush(2), &[])].concat()), [Seen::Fatal(fatal)]);
        assert_eq!(end.sent().is_empty(), matches!(fatal, Fatal::Received(_)));
        assert_eq!(end.complete(tag, Status::INTERNAL_ERROR), []);
    }
}
