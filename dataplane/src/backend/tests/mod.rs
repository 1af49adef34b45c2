//! Every backend against a model of its blocks, and then what is particular to each.

mod commands;
mod file;
mod memory;
mod model;
mod nvme;
mod pmem;
mod upkeep;

use std::time::{Duration, Instant};

use shunt_netstack::{Buf, FRAME_SIZE, Pool, Region};
use shunt_nvme_spec::Status;

use super::*;
use crate::config::BackendConfig;

const FRAMES: usize = 4096;
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

fn pool() -> Pool {
    Pool::new(Region::anonymous(FRAMES, 1 << 32).unwrap().share(FRAMES))
}

fn open(config: &BackendConfig, block_size: u32, cores: usize) -> Result<Device, String> {
    Opener::new(cores)
        .open(config, Some(block_size), false)
        .inspect(|device| device.upkeep.begin(&[]).unwrap())
}

/// The one line with which both `open` and `probe` turn a configuration down.
fn refusal(config: &BackendConfig, block_size: u32) -> String {
    let probed = probe(config, Some(block_size), false).unwrap_err().to_string();
    let opened = open(config, block_size, 1).err().expect("it is refused");
    assert_eq!(probed.split(char::is_numeric).next(), opened.split(char::is_numeric).next());
    assert!(!opened.contains(char::is_control), "{opened:?}");
    opened
}

fn backends(device: &mut Device) -> Vec<Box<dyn Backend>> {
    device.backends.drain(..).map(|seed| seed()).collect()
}

fn read(lba: u64, blocks: u32) -> Request {
    Request::Read { lba, blocks, fua: false }
}

fn write(lba: u64, blocks: u32) -> Request {
    Request::Write { lba, blocks, fua: false }
}

/// `len` bytes of `byte`, in a shape that every backend takes.
fn pages(pool: &Pool, len: usize, byte: u8) -> Vec<Buf> {
    let page = |start| {
        let mut page = pool.take().unwrap();
        page.truncate(len - start);
        page.bytes_mut().fill(byte);
        page
    };
    (0..len).step_by(FRAME_SIZE).map(page).collect()
}

fn joined(data: &[Buf]) -> Vec<u8> {
    data.iter().map(|piece| &piece[..]).collect::<Vec<_>>().concat()
}

/// Carries out one request on an idle backend.
pub(super) fn run(backend: &mut dyn Backend, request: Request, data: &mut Vec<Buf>) -> Status {
    let (since, mut finished) = (Instant::now(), Vec::new());
    loop {
        match backend.start(0, 7, request, data) {
            Started::Done(status) => return status,
            Started::InFlight => break,
            Started::Busy => assert!(since.elapsed() < PATIENCE),
        }
    }
    backend.submit();
    while finished.is_empty() {
        assert!(since.elapsed() < PATIENCE);
        std::thread::yield_now();
        backend.poll(0, &mut finished);
    }
    let [done] = finished.try_into().unwrap();
    assert_eq!(done.token, 7);
    *data = done.data;
    done.status
}
