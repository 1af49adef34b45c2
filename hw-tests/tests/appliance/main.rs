//! The appliance's image, booted in an emulated machine and used from outside.

mod configuring;
mod kit;
mod serving;
mod slots;
mod storage;
mod vault;
mod visit;

use std::process::ExitCode;
use std::sync::Arc;
use std::{env, thread};

use anyhow::{Result, anyhow, ensure};
use libtest_mimic::{Arguments, Trial};
use shunt_hw_tests::rig::appliance;

use kit::Kit;

/// Asks for the slow tests too.
const ALL: &str = "SHUNT_TEST_ALL";

type Case = (&'static str, fn(&Kit) -> Result<()>);

macro_rules! cases {
    ($($module:ident :: $test:ident),* $(,)?) => {
        &[$((concat!(stringify!($module), "::", stringify!($test)), $module::$test)),*]
    };
}

const QUICK: &[Case] = cases![serving::data_and_identity_outlast_a_power_cut];
const SLOW: &[Case] = cases![
    configuring::no_file_then_a_bad_one_then_a_good_one,
    slots::an_upgrade_is_kept_and_rolled_back,
    slots::a_slot_that_does_not_serve_falls_back,
    slots::a_slot_that_does_not_boot_falls_back,
    storage::a_file_on_lvm_on_a_mirror_outlasts_a_power_cut,
];

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    // An emulated machine keeps two CPUs busy.
    arguments.test_threads.get_or_insert(1);
    let mut cases = QUICK.to_vec();
    match env::var_os(ALL) {
        Some(_) => cases.extend(SLOW),
        None => eprintln!("The appliance's slow tests are not run: `make test-all` runs them."),
    }
    let obstacle = appliance::obstacle();
    if let Some(obstacle) = &obstacle {
        ensure!(env::var("CI").as_deref() != Ok("true"), "the appliance's tests cannot run: {obstacle}");
        eprintln!("SKIPPED: the appliance's tests cannot run: {obstacle}");
    }
    let kit = Arc::new(Kit::new()?);
    let trial = |(name, test): Case| {
        let kit = Arc::clone(&kit);
        Trial::test(name, move || on_own_thread(|| test(&kit)).map_err(|error| format!("{error:#}").into()))
            .with_ignored_flag(obstacle.is_some())
    };
    Ok(libtest_mimic::run(&arguments, cases.into_iter().map(trial).collect()).exit_code())
}

/// For work that leaves its thread in another network namespace.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("it panicked"))?
}
