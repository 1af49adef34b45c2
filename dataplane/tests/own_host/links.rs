//! Against shunt.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use shunt_dataplane::config::*;
use shunt_dataplane::host::{self, Error, Failure, Host, Link, Op, Status, Subsystem, XdpOptions};
use shunt_dataplane::{Target, sim};
use uuid::Uuid;

use crate::rig::*;
use crate::support::{FAR, FAR_V4, NEAR, Veth};

const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 10), 4420));

fn on_loop() -> (Loop, Config) {
    let place = Loop::new();
    (place.clone(), config(TransportConfig::Loop(place), ADDRESS))
}

/// Discovers, identifies, moves data and shuts down.
fn tour(config: &Config, link: impl Fn() -> Link) {
    let target = Target::start(config).unwrap();
    let address = SocketAddr::new(config.ports[0].address, config.ports[0].port);
    let mut asking = options();
    asking.subsystem = Nqn::discovery();
    let log = host::discover(link(), address, &asking).unwrap();
    let record = log.records.iter().find(|record| record.kind == "nvm").unwrap();
    assert_eq!(format!("{}:{}", record.address, record.service), address.to_string());
    assert_eq!((record.nqn.as_str(), record.transport), (sim::subsystem().as_str(), "tcp"));

    let Subsystem { controller, namespaces, .. } = host::identify(link(), address, &options()).unwrap();
    assert_eq!((controller.max_transfer, controller.max_in_capsule), (128 << 10, 8192));
    assert_eq!((namespaces[0].blocks, namespaces[0].uuid), (32 << 10, Some(1u128.to_be_bytes())));

    let mut host = Host::connect(link(), address, &options()).unwrap();
    assert_eq!(namespaces, [host.namespace().clone()]);
    exercise(&mut host, 0);
    assert_eq!(host.wait(Duration::from_millis(50)), Ok(0));
    // By now both ends have slept.
    run(&mut host, Op::Flush, vec![]);
    host.shut_down().unwrap();
    assert_eq!((host.poll(), host.reconnections()), (Err(Error::ShutDown), 0));
    let totals = target.monitor().snapshot().unwrap().totals;
    assert_eq!((totals.reads, totals.errors), (61, 0));
    drop(host);
    target.stop().unwrap();
}

#[test]
fn over_the_loop() {
    let (place, config) = on_loop();
    tour(&config, || Link::in_process(&place));
    let refusal = Host::<Vec<u8>>::connect(Link::in_process(&place), ADDRESS, &options()).err().unwrap();
    assert_eq!(refusal.to_string(), "the connection failed: connection refused");
}

#[test]
fn over_kernel_sockets() {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
    tour(&config(TransportConfig::Kernel, address), Link::kernel);
}

#[test]
fn over_af_xdp_at_both_ends() {
    let Some(veth) = Veth::new(1500, 1) else { return };
    let link =
        || veth.far(|| Link::xdp(&XdpOptions::new(FAR, [192, 0, 2, 20].into(), 24), 1)).unwrap().remove(0);
    tour(&config(TransportConfig::Xdp(XdpConfig::new(Interface::Name(NEAR.into()), 24)), ADDRESS), link);
}

#[test]
fn two_hosts_share_an_interface_against_the_kernels_tcp() {
    let Some(veth) = Veth::new(1500, 2) else { return };
    let address = SocketAddr::new(FAR_V4.parse().unwrap(), 4420);
    let _target = veth.far(|| Target::start(&config(TransportConfig::Kernel, address))).unwrap();
    let links = Link::xdp(&XdpOptions::new(NEAR, ADDRESS.ip(), 24), 2).unwrap();
    let (finished, start) = (&AtomicUsize::new(0), Instant::now());
    thread::scope(|scope| {
        for (job, link) in (0..).zip(links) {
            scope.spawn(move || {
                let mut host = Host::connect(link, address, &options()).unwrap();
                exercise(&mut host, job << 14);
                host.shut_down().unwrap();
                finished.fetch_add(1, Ordering::Relaxed);
                while finished.load(Ordering::Relaxed) < 2 && start.elapsed() < PATIENCE {
                    assert_eq!(host.poll(), Err(Error::ShutDown));
                    thread::yield_now();
                }
            });
        }
    });
}

/// Restarts the target as `change` leaves it, while a write waits. Returns how that write ended.
fn restart(change: impl FnOnce(&mut SubsystemConfig)) -> (Host, Result<u64, Failure>, Target) {
    let (place, mut config) = on_loop();
    let target = Target::start(&config).unwrap();
    let mut options = options();
    // The retry waits for three of these.
    options.keep_alive_ms = 3000;
    let mut host = Host::connect(Link::in_process(&place), ADDRESS, &options).unwrap();
    target.stop().unwrap();
    host.submit(0, Op::Write { lba: 0, fua: false }, pattern(1, 4096), 0).unwrap();
    assert_eq!(host.wait(Duration::from_millis(150)), Ok(0));
    change(&mut config.subsystems[0]);
    let target = Target::start(&config).unwrap();
    let result = next(&mut host).result;
    (host, result, target)
}

#[test]
fn a_restarted_target_gets_the_write_if_it_has_the_same_namespace() {
    let (mut host, result, _target) =
        restart(|subsystem| subsystem.namespaces[0].backend = BackendConfig::Ram { size: 32 << 20 });
    assert_eq!((result, host.reconnections(), host.namespace().blocks), (Ok(0), 1, 64 << 10));
    assert!(run(&mut host, Op::Read { lba: 0 }, vec![0; 4096]) == pattern(1, 4096));
}

#[test]
fn another_namespace_or_a_refusal_ends_reconnection() {
    let refused = Error::Failed { step: "Connect", status: Status::CONNECT_INVALID_HOST.dnr() };
    let cases: [(fn(&mut SubsystemConfig), _); 3] = [
        (|subsystem| subsystem.namespaces[0].uuid = Some(Uuid::from_u128(2)), Error::NamespaceChanged),
        (|subsystem| subsystem.namespaces[0].block_size = Some(4096), Error::NamespaceChanged),
        (|subsystem| subsystem.allow_any_host = false, refused),
    ];
    for (change, error) in cases {
        let (mut host, result, target) = restart(change);
        assert_eq!((result, host.poll()), (Err(Failure::Interrupted), Err(error)));
        assert_eq!(target.monitor().snapshot().unwrap().totals.writes, 0);
    }
}
