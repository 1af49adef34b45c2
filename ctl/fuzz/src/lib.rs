//! Fuzz targets. Each module of [`targets`] has `seeds`, and a `run` that panics if an invariant is broken.
//!
//! This crate is internal to shunt, and may change in any release.
//!
//! `run` returns how far its input got, so that a test can tell when a seed no longer reaches anything.

// The modules that it borrows have their unit tests run where they live.
#![cfg(not(test))]

mod input;
mod liar;
mod peer;
pub mod targets;

// The binary's own parsers, and the tests' scripted hosts, compiled from where they live.
#[allow(unused)]
#[path = "../../src/config/mod.rs"]
mod config;
#[allow(unused)]
#[path = "../../src/control/mod.rs"]
mod control;
#[allow(unused)]
#[path = "../../../netstack/tests/stack/scripted/packets.rs"]
mod packets;
#[allow(unused)]
#[path = "../../../dataplane/tests/hosts/queue.rs"]
mod queue;
#[allow(unused)]
#[path = "../../src/restart.rs"]
mod restart;
#[allow(unused)]
#[path = "../../../dataplane/tests/hosts/rig.rs"]
mod rig;
#[allow(unused)]
#[path = "../../../dataplane/tests/records/peer.rs"]
mod tls_peer;

use std::path::Path;
use std::{env, fs};

/// Makes a libFuzzer program of a target.
#[macro_export]
macro_rules! program {
    ($target:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::sow($crate::targets::$target::seeds),
            |input: &[u8]| {
                $crate::targets::$target::run(input);
            }
        );
    };
}

/// Writes the seeds into the folder that `SHUNT_FUZZ_CORPUS` names, before libFuzzer reads it.
pub fn sow(seeds: fn() -> Vec<Vec<u8>>) {
    let Some(corpus) = env::var_os("SHUNT_FUZZ_CORPUS") else { return };
    for (number, seed) in seeds().into_iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed)
            .expect("the corpus can be written");
    }
}
