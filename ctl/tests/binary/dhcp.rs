//! What `serve` prints about an address that DHCP gives.

#[path = "../../../dataplane/tests/network/dnsmasq.rs"]
mod dnsmasq;
#[path = "../../../netstack/tests/support/mod.rs"]
pub mod link;

use nix::sys::signal::Signal;

use self::dnsmasq::Dnsmasq;
use self::link::{FAR, Veth};
use crate::support::{RAM, Site, assert_has, eventually};

#[test]
fn the_connect_line_follows_the_lease() {
    let Some(veth) = Veth::new(1500, 1) else { return };
    let server = |ip| veth.far(|| Dnsmasq::start(FAR, &format!("--dhcp-range={ip},{ip}"), ""));
    let (site, first) = (Site::new(RAM), server("192.0.2.50"));
    site.use_xdp("dhcp");
    assert_has(&site.run("check -c shunt.toml").success(), &["an address by DHCP"]);
    let shunt = site.serve();
    drop(first);
    let _second = server("192.0.2.51");
    eventually(|| {
        let [printed, log] = shunt.output();
        printed.contains("nvme connect -t tcp -a 192.0.2.51 ").then_some(()).ok_or(log)
    });
    let port = &site.stats()["ports"][0];
    assert_eq!(
        (&port["address"], &port["name"]),
        (&"192.0.2.51".into(), &format!("dhcp:{}", port["port"]).into())
    );
    let outcome = shunt.stop(Signal::SIGTERM);
    assert_has(&outcome.stderr, &["the lease of 192.0.2.50 on near is lost", "in place of 192.0.2.50"]);
    assert_has(&outcome.success(), &["nvme connect -t tcp -a 192.0.2.50 "]);
}
