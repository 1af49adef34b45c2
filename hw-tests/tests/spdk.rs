//! SPDK's host against shunt, over a veth pair. Unlike Linux it sends fused commands, and it checks the
//! offsets in PDUs.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use libtest_mimic::{Arguments, Trial};
use nix::sched::{CloneFlags, unshare};
use serde_json::json;
use shunt_hw_tests::lab::config::{Backend, Config, IO_PORT, SUBSYSTEM, Transport, nqn};
use shunt_hw_tests::lab::host::Host;
use shunt_hw_tests::lab::network::{HOST_ADDRESS, KERNEL_ADDRESS, PREFIX_LENGTH};
use shunt_hw_tests::lab::target::Target;
use shunt_hw_tests::process::capture;
use shunt_hw_tests::{binary, run};

/// Names a source tree of SPDK that has been built.
const FOLDER: &str = "SHUNT_SPDK";
const INTERFACE: &str = "shunt0";
const HOST_INTERFACE: &str = "host0";
/// Every tool takes these, and then needs no hugepages.
const MEMORY: &str = "--no-huge -s 1024";

type Test = fn(&Bench) -> Result<()>;

const TESTS: &[(&str, Test)] = &[
    ("identify", identify),
    ("bdevperf", bdevperf),
    ("bdevio", bdevio),
    ("fused_ordering", fused_ordering),
    ("dhchap", dhchap),
    ("tls", tls),
];
const SETUPS: &[(&str, Transport, Backend, &str)] = &[
    ("xdp_ram", Transport::Xdp, Backend::Ram, ""),
    ("kernel_file_4096", Transport::Kernel, Backend::File("namespace.img"), "block_size = 4096"),
];

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    // Both ends poll.
    arguments.test_threads = Some(1);
    let mut trials = Vec::new();
    if let Some(spdk) = env::var_os(FOLDER) {
        let spdk = Path::new(&spdk).canonicalize().with_context(|| format!("{FOLDER} names {spdk:?}"))?;
        for &(setup, transport, backend, keys) in SETUPS {
            for &(name, test) in TESTS {
                let spdk = spdk.clone();
                trials.push(Trial::test(format!("{name}::{setup}"), move || {
                    Bench::run(spdk, transport, name == "tls", backend, keys, test)
                        .map_err(|error| format!("{error:#}").into())
                }));
            }
        }
    } else {
        eprintln!("SPDK's host is not run, as {FOLDER} gives no path to it.");
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

/// One test's surroundings.
struct Bench<'a> {
    spdk: PathBuf,
    folder: &'a Path,
    address: &'static str,
    shunt: Target,
}

impl Bench<'_> {
    fn run(
        spdk: PathBuf,
        transport: Transport,
        tls: bool,
        backend: Backend,
        keys: &str,
        test: Test,
    ) -> Result<()> {
        let binary = binary::locate()?;
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).context("the test needs root")?;
        // Not every tool can be told to leave this machine's PCI devices alone, so none gets to see them.
        run!("mount --make-rprivate /")?;
        run!("mount -t tmpfs none /sys/bus/pci/devices")?;
        run!("ip link add {INTERFACE} type veth peer name {HOST_INTERFACE}")?;
        // Or the host's frames would arrive without checksums.
        run!("ethtool -K {HOST_INTERFACE} tx off")?;
        run!("ip address add {HOST_ADDRESS}/{PREFIX_LENGTH} dev {HOST_INTERFACE}")?;
        run!("ip address add {KERNEL_ADDRESS} dev lo")?;
        for link in ["lo", INTERFACE, HOST_INTERFACE] {
            run!("ip link set {link} up")?;
        }

        let scratch = tempfile::Builder::new().prefix("shunt-spdk-").tempdir_in("/var/tmp")?;
        let folder = scratch.path();
        let mut shunt = Target::new(&binary, folder, None);
        let subsystem =
            Config::new(folder, INTERFACE).port(transport).line(&format!("tls = {tls}")).subsystem(SUBSYSTEM);
        shunt.serve(&subsystem.line("allow_any_host = true").namespace(backend).line(keys))?;
        let mut bench = Bench { spdk, folder, address: transport.address(), shunt };
        let outcome = test(&bench).and(bench.shunt.stop());
        outcome.with_context(|| format!("shunt's log:\n{}", bench.shunt.log()))
    }

    /// Runs the program at this path in SPDK's tree, and returns what it prints.
    fn tool(&self, path: &str, options: &str, last: &[&str]) -> Result<String> {
        let mut tool = Command::new(self.spdk.join(path));
        tool.args(MEMORY.split_whitespace()).args(options.split_whitespace()).args(last);
        let libraries = env::join_paths(["build/lib", "dpdk/build/lib"].map(|path| self.spdk.join(path)))?;
        tool.env("LD_LIBRARY_PATH", libraries).current_dir(self.folder);
        let finished = capture(&mut tool)?;
        let log = finished.stderr.clone();
        Ok(finished.success()? + &log)
    }

    /// For the tools that use the NVMe driver itself.
    fn driver_tool(&self, path: &str, options: &str) -> Result<String> {
        let (address, nqn) = (self.address, nqn(SUBSYSTEM));
        let target = format!("trtype:tcp adrfam:IPv4 traddr:{address} trsvcid:{IO_PORT} subnqn:{nqn}");
        self.tool(path, options, &["-r", &target])
    }

    /// For the tools that use SPDK's block layer.
    fn block_tool(&self, path: &str, options: &str, digests: bool) -> Result<String> {
        self.block_tool_with_keys(path, options, digests, &[])
    }

    /// Each key is the parameter that takes it, and its file in the folder.
    fn block_tool_with_keys(
        &self,
        path: &str,
        options: &str,
        digests: bool,
        keys: &[(&str, &str)],
    ) -> Result<String> {
        let mut attach = json!({"method": "bdev_nvme_attach_controller", "params": {
            "name": "shunt", "trtype": "tcp", "adrfam": "ipv4", "traddr": self.address,
            "trsvcid": IO_PORT.to_string(), "subnqn": nqn(SUBSYSTEM), "hdgst": digests, "ddgst": digests,
        }});
        let mut keyring = Vec::new();
        for &(name, file) in keys {
            let params = json!({"name": name, "path": self.folder.join(file)});
            keyring.push(json!({"method": "keyring_file_add_key", "params": params}));
            (attach["params"][name], attach["params"]["hostnqn"]) = (name.into(), Host::KNOWN.nqn().into());
        }
        let config = json!({"subsystems": [
            {"subsystem": "keyring", "config": keyring}, {"subsystem": "bdev", "config": [attach]},
        ]});
        fs::write(self.folder.join("spdk.json"), config.to_string())?;
        self.tool(path, options, &["--no-pci", "--disable-cpumask-locks", "--json", "spdk.json"])
    }

    fn count(&self, counter: &str) -> Result<u64> {
        self.shunt.stats()?["totals"][counter].as_u64().with_context(|| format!("no count of {counter}"))
    }
}

fn identify(bench: &Bench) -> Result<()> {
    let report = bench.driver_tool("build/bin/spdk_nvme_identify", "")?;
    let words = report.split_whitespace().collect::<Vec<_>>().join(" ");
    for line in [
        "Fused Compare & Write: Supported",
        "Compare Command: Supported",
        "Reservations: Supported",
        "Copy: Supported",
        "Namespace ID:1",
    ] {
        ensure!(words.contains(line), "no `{line}` in:\n{report}");
    }
    Ok(())
}

/// Writes, reads back and compares: within a capsule, and beyond what one command moves.
fn bdevperf(bench: &Bench) -> Result<()> {
    for (bytes, digests) in [(4 << 10, false), (4 << 10, true), (192 << 10, false), (192 << 10, true)] {
        let before = bench.count("reads")?;
        let options = format!("-r ./spdk.sock -w verify -q 32 -o {bytes} -t 2");
        let report = bench.block_tool("build/examples/bdevperf", &options, digests)?;
        ensure!(bench.count("reads")? > before + 32 && bench.count("errors")? == 0, "{report}");
    }
    Ok(())
}

/// One way and both, and then with each key wrong.
fn dhchap(bench: &Bench) -> Result<()> {
    let [key, own] = ["host.key", "controller.key"].map(|file| bench.folder.join(file).display().to_string());
    for options in [format!("--hash sha384 -o {key}"), format!("-o {own}")] {
        capture(&mut bench.shunt.bare_command(&format!("key new dhchap {options}")))?.success()?;
    }
    bench.shunt.command(&format!(
        "key add {} {} {key} --dhchap-ctrl-key-file {own}",
        nqn(SUBSYSTEM),
        Host::KNOWN.nqn()
    ))?;
    let verify = |files: &[&str]| {
        let keys = Vec::from_iter(["dhchap_key", "dhchap_ctrlr_key"].into_iter().zip(files.iter().copied()));
        let options = "-r ./spdk.sock -w verify -q 32 -o 4096 -t 1";
        bench.block_tool_with_keys("build/examples/bdevperf", options, true, &keys)
    };
    for files in [&[key.as_str()][..], &[&key, &own]] {
        let (before, report) = (bench.count("reads")?, verify(files)?);
        ensure!(bench.count("reads")? > before + 32 && bench.count("auth_failures")? == 0, "{report}");
    }
    for files in [&[own.as_str()][..], &[&key, &key]] {
        let (reads, failures) = (bench.count("reads")?, bench.count("auth_failures")?);
        ensure!(verify(files).is_err(), "SPDK is let in with {files:?}");
        ensure!(bench.count("reads")? == reads && bench.count("auth_failures")? > failures);
    }
    Ok(())
}

/// With each hash, and then with a wrong key. SPDK's identities have version 0, and its encoding is RFC 8446's.
fn tls(bench: &Bench) -> Result<()> {
    let new_key = |name: &str, hash: &str| {
        let file = bench.folder.join(name).display().to_string();
        capture(&mut bench.shunt.bare_command(&format!("key new tls --hash {hash} -o {file}")))?.success()?;
        anyhow::Ok(file)
    };
    let verify = |file: &str, bytes: usize| {
        let options = format!("-r ./spdk.sock -w verify -q 32 -o {bytes} -t 1");
        bench.block_tool_with_keys("build/examples/bdevperf", &options, false, &[("psk", file)])
    };
    for (hash, bytes) in [("sha256", 4 << 10), ("sha384", 192 << 10)] {
        let key = new_key(hash, hash)?;
        bench.shunt.command(&format!("key add {} {} {key}", nqn(SUBSYSTEM), Host::KNOWN.nqn()))?;
        let (before, report) = (bench.count("reads")?, verify(&key, bytes)?);
        ensure!(bench.count("reads")? > before + 32 && bench.count("tls_failures")? == 0, "{report}");
    }
    ensure!(verify(&new_key("wrong", "sha256")?, 4096).is_err(), "SPDK is let in with a wrong key");
    ensure!(bench.count("tls_failures")? > 0, "the refusal is not counted");
    Ok(())
}

/// Among its cases are a fused Compare and Write that matches and one that does not, Copy and a reset.
fn bdevio(bench: &Bench) -> Result<()> {
    // It wants three cores, which may all be one CPU.
    let report = bench.block_tool("test/bdev/bdevio/bdevio", "--cpumask=--lcores=(0-2)@0", true)?;
    ensure!(report.contains("comparev and writev ...passed"), "{report}");
    // SPDK would make up for a target without fused commands, which never gives this status.
    ensure!(report.contains("ABORTED - FAILED FUSED"), "shunt failed no fused pair:\n{report}");
    Ok(())
}

/// Sends the two halves of a fused pair ever further apart, among writes that wait for their R2T.
fn fused_ordering(bench: &Bench) -> Result<()> {
    let report = bench.driver_tool("test/nvme/fused_ordering/fused_ordering", "")?;
    ensure!(report.contains("fused_ordering(1023)") && bench.count("errors")? == 0, "{report}");
    Ok(())
}
