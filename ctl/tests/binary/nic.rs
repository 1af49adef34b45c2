//! What `serve` says of a NIC that is changed under it.

use nix::sys::signal::Signal;

use crate::dhcp::link::{Veth, run};
use crate::support::{RAM, Site, eventually};

#[test]
fn another_mtu_or_mac_address_is_logged_once() {
    let Some(_veth) = Veth::new(1500, 1) else { return };
    let site = Site::new(RAM);
    site.use_xdp("192.0.2.10/24");
    let shunt = site.serve();
    let logs = |text: &str| {
        eventually(|| {
            let [_, log] = shunt.output();
            log.contains(text).then_some(()).ok_or(log)
        })
    };
    run("ip link set near mtu 1400");
    logs("near has been given an MTU of 1400 in place of 1500: undo that, or restart shunt");
    run("ip link set near alias unrelated");
    run("ip link set near address 02:00:00:00:00:77");
    logs("in place of 1500 and another MAC address");
    assert_eq!(shunt.stop(Signal::SIGTERM).stderr.matches("has been given").count(), 2);
}
