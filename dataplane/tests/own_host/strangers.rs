//! Against what is no target, or a broken one.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::thread;

use shunt_dataplane::host::{Digests, Host, Link, Options};

use crate::rig::options;

/// Connects to a server that answers the ICReq with `answer`. Returns the error, and what else the host sent.
fn meet(answer: &[u8], timeout_ms: u32) -> (String, Vec<u8>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            let (mut stream, mut rest) = (listener.accept().unwrap().0, Vec::new());
            // The host ends with a reset, which a slow server may meet at any point.
            let _ = stream.read_exact(&mut [0; 128]).and_then(|()| stream.write_all(answer));
            let _ = stream.read_to_end(&mut rest);
            rest
        });
        let mut options = options();
        (options.timeout_ms, options.digests) = (timeout_ms, Digests::default());
        let error = Host::<Vec<u8>>::connect(Link::kernel(), address, &options).err().unwrap();
        (error.to_string(), server.join().unwrap())
    })
}

fn pdu(start: &[u8], len: usize) -> Vec<u8> {
    let mut pdu = start.to_vec();
    pdu.resize(len, 0);
    pdu
}

#[test]
fn a_bad_pdu_is_named_to_the_user_and_to_the_target() {
    let (error, sent) = meet(b"HTTP/1.1 400 Bad Request\r\n\r\n", 30_000);
    assert_eq!((error.as_str(), sent[0]), ("protocol error: invalid PDU header field at byte 0", 2));

    let init = pdu(&[1, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, 0, 0, 16, 0, 0], 128);
    let mut unasked = pdu(&[5, 0, 24, 0, 24], 24);
    unasked[20] = 77;
    assert_eq!(
        meet(&[init, unasked].concat(), 30_000).0,
        "protocol error: invalid PDU header field at byte 20"
    );

    let termination = pdu(&[3, 0, 24, 0, 24, 0, 0, 0, 6, 0, 8], 24);
    assert_eq!(meet(&termination, 30_000).0, "terminated by the peer: unsupported parameter at byte 8");
}

#[test]
fn silence_times_out() {
    assert_eq!(meet(&[], 200).0, "starting NVMe/TCP timed out");
}

#[test]
fn bad_options_are_named_before_anything_is_opened() {
    let mistakes: [(fn(&mut Options), _); 5] = [
        (|options| options.io_queues = 0, "at least one queue"),
        (|options| options.io_queues = 1025, "at most 1024 queues"),
        (|options| options.depth = 0, "1 to 4096"),
        (|options| options.timeout_ms = 0, "timeout"),
        (|options| options.nsid = Some(0), "not the id of a namespace"),
    ];
    for (mistake, why) in mistakes {
        let mut options = options();
        mistake(&mut options);
        let link = Link::in_process(&Default::default());
        let error = Host::<Vec<u8>>::connect(link, (Ipv4Addr::LOCALHOST, 1).into(), &options).err().unwrap();
        assert!(error.to_string().contains(why), "{error}");
    }
}
