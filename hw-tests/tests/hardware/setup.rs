//! From bare drives to a connected host.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use shunt_hw_tests::lab::Lab;
use shunt_hw_tests::lab::config::Transport::{Kernel, Xdp};
use shunt_hw_tests::lab::config::{Backend, NAMESPACE_BYTES, SUBSYSTEM, nqn};
use shunt_hw_tests::lab::drive::Drive;
use shunt_hw_tests::lab::host::{Controller, Host};
use shunt_hw_tests::lab::load::{self, Load};
use shunt_hw_tests::lab::network::PREFIX_LENGTH;
use shunt_hw_tests::process::{capture, wait_until};
use shunt_hw_tests::run;

use crate::multipath::two_ports;
use crate::persistence::Mount;
use crate::{cases, fresh_bytes, write_and_check};

cases![
    init_takes_a_drive_once_it_is_blank_and_its_file_serves,
    a_drive_moves_while_another_serves_but_not_while_in_use,
    drive_nsid_picks_among_a_drives_namespaces,
    the_hosts_script_connects_every_port_and_waits_for_the_target,
];

const MIB: usize = 1 << 20;

fn shunt(lab: &Lab, words: &str) -> Result<String> {
    capture(&mut lab.shunt.bare_command(words))?.success()
}

fn expect_refusal(lab: &Lab, words: &str, cause: &str) -> Result<()> {
    let outcome = capture(&mut lab.shunt.bare_command(words))?;
    ensure!(
        outcome.status.code() == Some(1) && outcome.stderr.contains(cause),
        "{words}: {}",
        outcome.stderr
    );
    Ok(())
}

/// What a `drive` command says of this drive.
fn described(lab: &Lab, words: &str, drive: &Drive) -> Result<Value> {
    let report: Value = serde_json::from_str(&shunt(lab, &format!("drive {words} --json"))?)?;
    let mut drives = report["drives"].as_array().into_iter().flatten();
    drives.find(|own| own["pci"] == drive.pci).cloned().with_context(|| report.to_string())
}

fn serial_of(described: &Value) -> Result<String> {
    described["serial"].as_str().map(String::from).with_context(|| format!("no serial in {described}"))
}

fn init_takes_a_drive_once_it_is_blank_and_its_file_serves(lab: &mut Lab) -> Result<()> {
    let drive = lab.hardware.last_drive();
    let local = drive.give_to_kernel()?;
    let entry = format!("\nserial = {:?}\n", serial_of(&described(lab, "list", drive)?)?);
    let init = |name: &str| -> Result<String> {
        let (file, interface) = (lab.folder.join(name), &lab.hardware.network.interface);
        let port = format!("--interface {interface} --address {}/{PREFIX_LENGTH}", Xdp.address());
        let names = format!("--subsystem {} --host {}", nqn(SUBSYSTEM), Host::KNOWN.nqn());
        shunt(lab, &format!("init {port} {names} -c {}", file.display()))?;
        Ok(fs::read_to_string(file)?)
    };
    run!("mkfs.ext4 -q -F {local} {}k", NAMESPACE_BYTES >> 10)?;
    let text = init("used.toml")?;
    ensure!(!text.contains(&entry) && text.contains("has data on it"), text);

    for disk in drive.kernel_disks()? {
        [0, disk.bytes()? - MIB].iter().try_for_each(|&offset| disk.write(offset, &vec![0; MIB]))?;
    }
    let text = init("blank.toml")?;
    ensure!(text.contains(&entry), text);
    // A physical machine may have blank drives that are not the tests'.
    let ours =
        text.split_inclusive("\n\n").filter(|part| !part.contains("\"nvme\"") || part.contains(&entry));
    let config = lab.config().line(&ours.collect::<String>());
    lab.shunt.configure(&config)?;
    lab.shunt.command("drive attach")?;
    lab.shunt.serve(&config)?;
    // Drives that are left out keep their NSIDs.
    let controller = Host::KNOWN.connect(Xdp, SUBSYSTEM, "")?;
    let nsid = *controller.namespaces()?.first().context("the host sees no namespace")?;
    write_and_check(&controller.disk(nsid.try_into()?)?, 64 << 10).map(drop)
}

fn a_drive_moves_while_another_serves_but_not_while_in_use(lab: &mut Lab) -> Result<()> {
    let (other, drive) = (lab.hardware.first_drive(), lab.hardware.last_drive());
    let backend = if other.pci == drive.pci { Backend::Ram } else { Backend::Drive(other) };
    let (controller, disk) = lab.attach(Xdp, backend, "")?;
    let mut bystander = Load::start(&disk)?;
    bystander.runs_through(&controller)?;

    let serial = serial_of(&described(lab, &format!("detach {}", drive.pci), drive)?)?;
    ensure!(drive.is_with_kernel(), "the kernel has not got the drive");
    let local = drive.give_to_kernel()?;
    run!("mkfs.ext4 -q -F {local} {}k", NAMESPACE_BYTES >> 10)?;
    let mount = Mount::new(&local, lab.folder)?;
    expect_refusal(lab, &format!("drive attach {serial}"), "is mounted on")?;
    ensure!(drive.is_with_kernel() && described(lab, "list", drive)?["in_use"].is_string());
    drop(mount);
    let data = write_and_check(&local, 64 << 10)?;

    let attached = described(lab, &format!("attach {local}"), drive)?;
    ensure!(attached["driver"] == "vfio-pci" && attached["serial"] == serial, attached);
    lab.shunt.command(&format!("namespace add {} --backend nvme --serial {serial}", nqn(SUBSYSTEM)))?;
    let added = controller.disk(2)?;
    expect_refusal(lab, &format!("drive detach {serial}"), "remove its namespace first")?;
    added.expect(0, &data)?;

    lab.shunt.command(&format!("namespace remove {} 2", nqn(SUBSYSTEM)))?;
    shunt(lab, &format!("drive detach {serial}"))?;
    ensure!(drive.is_with_kernel(), "the kernel has not got the drive back");
    drive.give_to_kernel()?.expect(0, &data)?;
    bystander.runs_through(&controller)?;
    bystander.finish()
}

fn drive_nsid_picks_among_a_drives_namespaces(lab: &mut Lab) -> Result<()> {
    let drive = lab.hardware.last_drive();
    drive.give_to_kernel()?;
    let locals = drive.kernel_disks()?;
    let marks = locals.iter().map(|disk| write_and_check(disk, 4096)).collect::<Result<Vec<_>>>()?;
    let last = locals.len() - 1;
    let (nsid, bytes) = (locals[last].nsid, locals[last].bytes()?);
    drive.give_to_vfio()?;

    let config = |nsid| lab.config().single(Xdp, Backend::Drive(drive)).line(&format!("drive_nsid = {nsid}"));
    let (missing, present) = (config(nsid + 1), config(nsid));
    let refusal = lab.shunt.serve_until_exit(&missing)?.stderr;
    ensure!(refusal.contains("set `drive_nsid` to one of"), refusal);
    lab.shunt.serve(&present)?;
    let controller = Host::KNOWN.connect(Xdp, SUBSYSTEM, "")?;
    let (disk, data) = (controller.disk(1)?, fresh_bytes(4096));
    ensure!(disk.bytes()? == bytes, "the disk has another namespace's size");
    disk.expect(0, &marks[last])?;
    disk.write(0, &data)?;
    controller.disconnect()?;
    lab.shunt.stop()?;

    drive.give_to_kernel()?;
    let expected = marks[..last].iter().chain([&data]);
    drive.kernel_disks()?.iter().zip(expected).try_for_each(|(disk, data)| disk.expect(0, data))
}

fn the_hosts_script_connects_every_port_and_waits_for_the_target(lab: &mut Lab) -> Result<()> {
    let config = two_ports(lab.config(), Backend::Drive(lab.hardware.first_drive()));
    lab.shunt.serve(&config)?;
    let host = Host::KNOWN.nqn();
    // As after the line that `serve` prints.
    run!("nvme connect -t tcp -a {} -n {} --hostnqn {host}", Kernel.address(), nqn(SUBSYSTEM))?;

    // The machine's /etc stays as it is, and in place of systemd a function starts the service.
    let etc = format!("{}/etc/", lab.folder.display());
    fs::create_dir_all(format!("{etc}systemd/system"))?;
    let systemctl =
        r#"systemctl() { [ "$1" != restart ] || $(sed -n 's/^ExecStart=//p' "/etc/systemd/system/$2"); }"#;
    let script = format!("{systemctl}\n{}", lab.shunt.command(&format!("host-setup {host}"))?);
    lab.expect_complaints(&["will reconnect forever"]);
    for _ in 0..2 {
        capture(Command::new("sh").arg("-c").arg(script.replace("/etc/", &etc)))?.success()?;
    }
    let paths: Vec<_> = Controller::all().collect();
    let patience = paths.iter().map(|path| path.attribute("ctrl_loss_tmo")).collect::<Result<Vec<_>>>()?;
    ensure!(patience == ["off", "off"], "the paths give up after {patience:?}");

    let is_near = |path: &&Controller| {
        path.attribute("address").is_ok_and(|own| own.starts_with(&format!("traddr={},", Xdp.address())))
    };
    let near = paths.iter().find(is_near).context("no path through the xdp port")?;
    let mut load = Load::start(&near.disk(1)?)?;
    load.runs_through(near)?;
    // The host loses its target, and says so in many ways.
    lab.expect_complaints(&["nvme nvme"]);
    lab.expect_complaints(load::RETRY_COMPLAINTS);
    lab.shunt.stop()?;
    wait_until("the host to miss the target", || Ok(near.attribute("state")? == "connecting"))?;
    lab.shunt.serve(&config)?;
    load.runs_through(near)?;
    load.finish()
}
