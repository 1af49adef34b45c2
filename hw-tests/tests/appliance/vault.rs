//! A pmem pool that only a host with keys may use, set up on a running appliance as the manual says.

use std::fs;

use anyhow::{Context, Result, ensure};
use shunt_dataplane::host::arguments::KeyFiles;
use shunt_hw_tests::lab::config::nqn;
use shunt_hw_tests::lab::network::PREFIX_LENGTH;
use shunt_hw_tests::rig::appliance::STORAGE_MAC;

use crate::visit::{Deposit, HOST_NQN, Route, Visit};

const SUBSYSTEM: &str = "vault";
/// Of its port, which has TLS.
const ADDRESS: &str = "192.0.2.11";
const KEYS: &str = "/etc/shunt/keys";
/// An emulated CPU takes seconds over each MiB of AES-GCM.
const DATA_BYTES: usize = 256 << 10;

pub fn set_up(visit: &Visit) -> Result<Deposit> {
    let nqn = nqn(SUBSYSTEM);
    visit.shell(&format!(
        "set -e
         shunt key new dhchap --output {KEYS}/host.key
         shunt key new dhchap --output {KEYS}/ctrl.key
         shunt key new tls --output {KEYS}/tls.key
         shunt port add secure --transport xdp --interface {STORAGE_MAC} --address {ADDRESS}/{PREFIX_LENGTH} --tls
         shunt subsystem add {nqn}
         shunt namespace add {nqn} --backend pmem --path /data/vault.pool --size 16MiB
         shunt key add {nqn} {HOST_NQN} {KEYS}/host.key {KEYS}/tls.key --dhchap-ctrl-key-file {KEYS}/ctrl.key"
    ))?;
    // The next boot would not find it, and would serve nothing.
    let fleeting =
        format!("shunt key new tls --output /tmp/t.key && shunt key add {nqn} {HOST_NQN} /tmp/t.key");
    let refusal = visit.attempt(&fleeting)?.stderr;
    ensure!(refusal.contains("/tmp/t.key is in memory"), "{refusal}");

    let fetch = |name: &str| -> Result<_> {
        fs::write(visit.path(name), visit.shell(&format!("cat {KEYS}/{name}"))?)?;
        Ok(Some(visit.path(name)))
    };
    let files =
        KeyFiles { dhchap: fetch("host.key")?, dhchap_ctrl: fetch("ctrl.key")?, tls: fetch("tls.key")? };
    let mut route = Route::to(ADDRESS, SUBSYSTEM)?;
    files.read_into(&mut route.options)?;
    Deposit::make_by(route, DATA_BYTES)
}

/// The pool is as it was, and still needs the keys.
pub fn check(deposit: &Deposit) -> Result<()> {
    deposit.check().context("in the pool")?;
    let mut with_tls_alone = deposit.route.clone();
    (with_tls_alone.options.dhchap_key, with_tls_alone.options.dhchap_ctrl_key) = (None, None);
    ensure!(with_tls_alone.connect().is_err(), "a host gets in without its DH-HMAC-CHAP key");
    Ok(())
}
