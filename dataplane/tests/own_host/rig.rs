use std::net::SocketAddr;
use std::time::Duration;

use shunt_dataplane::config::*;
use shunt_dataplane::host::{Completion, Digests, Host, Op, Options};
use shunt_dataplane::sim;
use uuid::Uuid;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn config(transport: TransportConfig, address: SocketAddr) -> Config {
    let ram = NamespaceConfig::new(1, BackendConfig::Ram { size: 16 << 20 });
    let namespaces = vec![NamespaceConfig { uuid: Some(Uuid::from_u128(1)), ..ram }];
    let port = PortConfig::new(transport, address.ip(), address.port(), address.port());
    Config::new(vec![port], vec![SubsystemConfig::open(sim::subsystem(), namespaces)])
}

pub fn options() -> Options {
    let mut options =
        Options::new("nqn.2026-12.org.example:host".parse().unwrap(), [1; 16], sim::subsystem());
    (options.io_queues, options.digests) = (3, Digests { header: true, data: true });
    options
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

#[track_caller]
pub fn next(host: &mut Host) -> Completion<Vec<u8>> {
    host.wait(PATIENCE).unwrap();
    host.completion().expect("nothing completed")
}

#[track_caller]
pub fn run(host: &mut Host, op: Op, buffer: Vec<u8>) -> Vec<u8> {
    host.submit(0, op, buffer, 0).unwrap();
    let done = next(host);
    done.result.unwrap();
    done.buffer
}

/// Writes extents of many sizes through all queues, and reads each back through another. Keeps to the 8 MiB
/// from `base`.
pub fn exercise(host: &mut Host, base: u64) {
    let len = |tag: u64| [512, 4096, 8192, 8704, 128 << 10][tag as usize % 5];
    for is_write in [true, false] {
        for tag in 0..60 {
            let lba = base + tag * 256;
            let op = if is_write { Op::Write { lba, fua: tag % 2 == 0 } } else { Op::Read { lba } };
            let buffer = if is_write { pattern(lba, len(tag)) } else { vec![0; len(tag)] };
            host.submit((tag as usize + usize::from(is_write)) % 3, op, buffer, tag).unwrap();
        }
        for _ in 0..60 {
            let Completion { tag, buffer, result, .. } = next(host);
            assert!(result == Ok(0) && buffer == pattern(base + tag * 256, len(tag)), "{tag}: {result:?}");
        }
    }
    let (lba, mut expected) = (base + 256, pattern(base + 256, 4096));
    run(host, Op::WriteZeroes { lba, blocks: 1 }, vec![]);
    // What trimmed blocks hold is up to the target, but their neighbours must stay.
    run(host, Op::Trim { lba: lba + 8, blocks: 8 }, vec![]);
    run(host, Op::Flush, vec![]);
    expected[..512].fill(0);
    assert!(run(host, Op::Read { lba }, vec![1; 4096]) == expected);
}
