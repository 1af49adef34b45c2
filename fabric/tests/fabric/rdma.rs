//! Private data and capsules, as the RDMA transport's specification lays them out.

use proptest::collection::vec;
use proptest::prelude::*;
use shunt_fabric::Transfer;
use shunt_fabric::rdma::{Keyed, Reject, Request, TargetQueue};
use shunt_nvme_spec::{Command, SglDescriptor, Status, opcode};
use zerocopy::{FromBytes, IntoBytes};

use crate::{le16, seeded};

fn private_data(fields: [u16; 5]) -> Vec<u8> {
    [fields.map(u16::to_le_bytes).as_flattened(), &[0; 46]].concat()
}

#[test]
fn a_request_is_read_or_rejected_with_the_status_for_its_fault() {
    let request = Request::parse(&private_data([0, 3, 128, 127, 9]), 16).unwrap();
    assert_eq!(request, Request { qid: 3, size: 128, controller: 9 });
    assert_eq!(request.to_wire(), private_data([0, 3, 128, 127, 9])[..32]);
    assert_eq!(request.acceptance(), private_data([0, 128, 0, 0, 0])[..32]);
    for (data, reads, status) in [
        (private_data([0, 0, 32, 31, 0])[..31].into(), 1, 1),
        (private_data([1, 0, 32, 31, 0]), 1, 2),
        (private_data([0, u16::MAX, 32, 31, 0]), 1, 3),
        (private_data([0, 1, 1, 0, 0]), 1, 4),
        (private_data([0, 1, u16::MAX, u16::MAX, 0]), 1, 4),
        (private_data([0, 1, 8, 31, 0]), 1, 5),
        (private_data([0, 0, 32, 31, 0]), 0, 7),
    ] {
        let reject = Request::parse(&data, reads).unwrap_err();
        assert_eq!(reject.to_wire(), [0, 0, status, 0]);
        assert_eq!(Reject::from_wire(&[&reject.to_wire()[..], &[0; 100]].concat()), Some(reject));
    }
    assert_eq!(Reject::from_wire(&[0; 148]), None);
}

/// Mostly at the edges of what is taken, and with any padding, or cut short.
fn any_private_data() -> impl Strategy<Value = Vec<u8>> {
    let format = prop_oneof![9 => Just(0), 1 => any::<u16>()];
    let number = || prop_oneof![0..3u16, 126..131u16, 0..128u16, Just(u16::MAX), any::<u16>()];
    let len = prop_oneof![1 => 0..32usize, 2 => Just(32usize), 2 => 32..256usize];
    (format, [number(), number(), number(), number()], vec(any::<u8>(), 246), len).prop_map(
        |(format, [qid, receive_size, last_entry, controller], rest, len)| {
            let fields = private_data([format, qid, receive_size, last_entry, controller]);
            [&fields[..10], &rest].concat()[..len].into()
        },
    )
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn any_private_data_is_read_or_has_the_fault_that_it_is_rejected_for(
        data in any_private_data(),
        reads in prop_oneof![0..2u8, any::<u8>()],
    ) {
        let outcome = Request::parse(&data, reads);
        if data.len() < 32 {
            prop_assert_eq!(outcome, Err(Reject::Length));
            return Ok(());
        }
        let [format, qid, receive_size, last_entry, controller] = [0, 2, 4, 6, 8].map(|at| le16(&data, at));
        let faults = [
            (2, format != 0),
            (3, qid > 128),
            (4, !(1..=127).contains(&last_entry)),
            (5, receive_size < last_entry),
            (7, reads == 0),
        ];
        match outcome {
            Err(reject) => prop_assert!(faults.contains(&(le16(&reject.to_wire(), 2), true)), "{}", reject),
            Ok(request) => {
                prop_assert!(faults.iter().all(|(_, has)| !has));
                prop_assert_eq!(request, Request { qid, size: last_entry + 1, controller });
                prop_assert_eq!(Request::parse(&request.to_wire(), reads), Ok(request));
                prop_assert_eq!(le16(&request.acceptance(), 2), last_entry + 1);
            }
        }
    }
}

#[test]
fn a_keyed_descriptor_has_three_bytes_of_length_and_four_of_key() {
    let bytes = [1, 2, 3, 4, 5, 6, 7, 8, 0x00, 0x10, 0x02, 0xaa, 0xbb, 0xcc, 0xdd, 0x4f];
    let keyed = Keyed { address: 0x0807_0605_0403_0201, key: 0xddcc_bbaa, invalidate: true };
    assert_eq!(Keyed::read(&SglDescriptor::read_from_bytes(&bytes).unwrap()), Some((keyed, 0x02_1000)));
    assert_eq!(keyed.describe(0x02_1000).as_bytes(), bytes);
}

#[test]
fn only_keyed_and_in_capsule_data_is_taken_and_a_full_queue_takes_nothing() {
    let mut queue = TargetQueue::default();
    let keyed = Keyed { address: 1 << 40, key: 5, invalidate: false };
    let mut transfer = |opcode, data, in_capsule| {
        let tag =
            queue.receive(&Command { opcode, flags: 0x40, data, ..Command::default() }, in_capsule).unwrap();
        queue.transfer(tag)
    };
    let in_capsule = |len| SglDescriptor::new(SglDescriptor::IN_CAPSULE, 0, len);
    assert_eq!(transfer(opcode::nvm::READ, keyed.describe(8192), 0), Transfer::ToHost(8192));
    assert_eq!(transfer(opcode::nvm::WRITE, keyed.describe(8192), 0), Transfer::FromHost(8192));
    assert_eq!(transfer(opcode::nvm::WRITE, in_capsule(512), 512).bytes(), 512);
    assert!(matches!(transfer(opcode::nvm::WRITE, in_capsule(1024), 512), Transfer::Invalid(_)));
    assert!(matches!(transfer(opcode::nvm::WRITE, keyed.describe(512), 512), Transfer::Invalid(_)));
    let of_tcp = SglDescriptor::new(SglDescriptor::TRANSPORT, 0, 512);
    assert_eq!(transfer(opcode::nvm::READ, of_tcp, 0), Transfer::Invalid(Status::SGL_TYPE_INVALID.dnr()));
    assert!((0..1000).any(|_| queue.receive(&Command::default(), 0).is_none()));
}
