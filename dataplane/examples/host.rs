//! Finds the first subsystem of a target, and reads the start of its first namespace. It writes nothing.
//!
//!     shunt serve &
//!     cargo run --example host 127.0.0.1:4420

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use shunt_dataplane::host::{self, Host, Link, Nqn, Op, Options};

const BLOCKS: usize = 16;

fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).ok_or("name a target, as in 127.0.0.1:4420")?;
    let (subsystem, data) = read_start(address.parse()?)?;
    let set = data.iter().filter(|&&byte| byte != 0).count();
    println!("{set} of the first {} bytes of {subsystem} are not zero", data.len());
    Ok(())
}

fn read_start(address: SocketAddr) -> Result<(Nqn, Vec<u8>), Box<dyn Error>> {
    let mut options = Options::new("nqn.2026-12.org.example:me".parse()?, [1; 16], Nqn::discovery());
    let log = host::discover(Link::kernel(), address, &options)?;
    let found = log.records.iter().find(|record| record.kind == "nvm").ok_or("nothing is offered")?;
    options.subsystem = found.nqn.parse()?;

    // The host borrows each block's memory until its completion, so nothing is allocated or staged.
    let mut data = Vec::new();
    let mut host = Host::connect(Link::kernel(), address, &options)?;
    let block_size = host.namespace().block_size as usize;
    data.resize(BLOCKS * block_size, 0);
    for (lba, block) in (0..).zip(data.chunks_mut(block_size)) {
        host.submit(0, Op::Read { lba }, block, lba).map_err(|refused| refused.reason)?;
    }
    for _ in 0..BLOCKS {
        host.wait(Duration::MAX)?;
        let completion = host.completion().expect("it has waited for one");
        completion.result.map_err(|failure| format!("block {}: {failure}", completion.tag))?;
    }
    host.shut_down()?;
    drop(host);
    Ok((options.subsystem, data))
}

#[test]
fn it_reads_what_a_target_serves() {
    use shunt_dataplane::config::*;

    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let port = PortConfig::new(TransportConfig::Kernel, address.ip(), address.port(), address.port());
    let nqn: Nqn = "nqn.2026-12.org.example:ram".parse().unwrap();
    let ram = NamespaceConfig::new(1, BackendConfig::Ram { size: 1 << 20 });
    let config = Config::new(vec![port], vec![SubsystemConfig::open(nqn.clone(), vec![ram])]);
    let target = shunt_dataplane::Target::start(&config).unwrap();
    assert_eq!(read_start(address).unwrap(), (nqn, vec![0; BLOCKS * 512]));
    assert_eq!(target.monitor().snapshot().unwrap().totals.reads, BLOCKS as u64);
}
