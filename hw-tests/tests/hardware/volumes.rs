//! Volumes on a VFIO drive, as the Linux host sees them.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use shunt_hw_tests::lab::Lab;
use shunt_hw_tests::lab::config::Transport::Xdp;
use shunt_hw_tests::lab::config::{Backend, Config, SUBSYSTEM, nqn};
use shunt_hw_tests::lab::disk::Disk;
use shunt_hw_tests::lab::drive::Drive;
use shunt_hw_tests::lab::host::Host;
use shunt_hw_tests::lab::load::Load;
use shunt_hw_tests::process::wait_until;

use crate::{cases, fresh_bytes, number};

cases![several_verify_while_one_grows_and_all_outlast_a_restart, a_drive_with_other_data_needs_erase];

const MIB: usize = 1 << 20;

/// Each name with its size in MiB.
fn config<'a>(lab: &Lab<'a>, drive: &Drive, volumes: &[(&str, usize)]) -> Config<'a> {
    volumes.iter().fold(
        lab.config().port(Xdp).subsystem(SUBSYSTEM).allow(Host::KNOWN),
        |config, (name, size)| {
            let keys =
                format!("backend = \"volume\"\npci = {:?}\nname = {name:?}\nsize = \"{size}MiB\"", drive.pci);
            config.line("\n[[subsystem.namespace]]").line(&keys)
        },
    )
}

/// Runs `test` on a drive whose ends are blank, and leaves them so.
pub fn on_blank(lab: &mut Lab, test: impl FnOnce(&mut Lab, &Drive) -> Result<()>) -> Result<()> {
    let drive = lab.hardware.first_drive();
    let wipe = || {
        let disk = drive.give_to_kernel()?;
        [0, disk.bytes()? - 2 * MIB]
            .into_iter()
            .try_for_each(|offset| disk.write(offset, &vec![0; 2 * MIB]))?;
        drive.give_to_vfio()
    };
    wipe()?;
    let outcome = test(lab, drive);
    shunt_hw_tests::lab::host::Controller::all().try_for_each(|controller| controller.disconnect())?;
    outcome.and(lab.shunt.stop()).and(wipe())
}

fn refusal(lab: &Lab, command: &str) -> Result<String> {
    Ok(format!("{:#}", lab.shunt.command(command).err().with_context(|| format!("`{command}` works"))?))
}

fn several_verify_while_one_grows_and_all_outlast_a_restart(lab: &mut Lab) -> Result<()> {
    on_blank(lab, |lab, drive| {
        let (pci, subsystem) = (&drive.pci, nqn(SUBSYSTEM));
        lab.shunt.serve(&config(lab, drive, &[("a", 2), ("b", 2), ("c", 1)]))?;
        let controller = Host::KNOWN.connect(Xdp, SUBSYSTEM, "")?;
        let (mut loads, grown) =
            ([Load::start(&controller.disk(1)?)?, Load::start(&controller.disk(2)?)?], controller.disk(3)?);
        lab.shunt.command(&format!("volume create {pci} d 1MiB"))?;
        lab.shunt.command(&format!("volume grow {pci} c 2MiB"))?;
        wait_until("the host to see the growth", || Ok(grown.bytes()? == 2 * MIB))?;
        grown.expect(0, &vec![0; 2 * MIB])?;
        // Across the end of its first extent.
        let (offset, data) = (MIB - 3584, fresh_bytes(64 << 10));
        grown.write(offset, &data)?;
        lab.shunt.command(&format!(
            "namespace add {subsystem} --backend volume --pci {pci} --name d --size 1MiB"
        ))?;
        controller.disk(4)?.write(0, &data)?;
        ensure!(refusal(lab, &format!("volume delete {pci} d"))?.contains("namespace remove"));
        lab.shunt.command(&format!("namespace remove {subsystem} 4"))?;
        lab.shunt.command(&format!("volume delete {pci} d"))?;
        lab.shunt.command(&format!(
            "namespace add {subsystem} --backend volume --pci {pci} --name e --size 1MiB"
        ))?;
        controller.disk(5)?.expect(0, &vec![0; MIB])?;
        loads.iter_mut().try_for_each(|load| load.runs_through(&controller))?;
        loads.into_iter().try_for_each(Load::finish)?;

        let listed: Value = serde_json::from_str(&lab.shunt.command("volume list --json")?)?;
        let (own, stats) = (&listed["drives"][0], lab.shunt.stats()?);
        ensure!(number(own, "capacity_bytes")? - number(own, "free_bytes")? == 7 * MIB as u64, "{listed}");
        ensure!(
            own["volumes"][2]["extents"] == 2
                && stats["drives"][0]["volumes"]["free_bytes"] == own["free_bytes"]
        );
        controller.disconnect()?;
        lab.shunt.kill()?;
        ensure!(lab.shunt.command("volume list")?.contains("4 volumes"));

        // As on another machine.
        std::fs::remove_dir_all(lab.folder.join("state"))?;
        let ended = lab.shunt.serve_until_exit(&config(lab, drive, &[("c", 1)]))?;
        ensure!(ended.success().is_err_and(|error| format!("{error:#}").contains("would lose data")));
        lab.shunt.serve(&config(lab, drive, &[("a", 2), ("b", 2), ("c", 2), ("e", 1)]))?;
        let controller = Host::KNOWN.connect(Xdp, SUBSYSTEM, "")?;
        let disks = (1..=4).map(|nsid| controller.disk(nsid)).collect::<Result<Vec<Disk>>>()?;
        for (index, disk) in disks.iter().enumerate() {
            ensure!(own["volumes"][index]["uuid"] == disk.attribute("uuid")?, "{listed}");
        }
        disks[2].expect(offset, &data)
    })
}

fn a_drive_with_other_data_needs_erase(lab: &mut Lab) -> Result<()> {
    on_blank(lab, |lab, drive| {
        let (pci, data) = (&drive.pci, fresh_bytes(4096));
        drive.give_to_kernel()?.write(64 << 10, &data)?;
        drive.give_to_vfio()?;
        lab.shunt.configure(&config(lab, drive, &[]))?;
        ensure!(refusal(lab, &format!("volume create {pci} a 1MiB"))?.contains("has data at its start"));
        drive.give_to_kernel()?.expect(64 << 10, &data)?;
        drive.give_to_vfio()?;
        lab.shunt.command(&format!("volume create {pci} a 1MiB --erase"))?;
        let ended = lab.shunt.serve_until_exit(&lab.config().single(Xdp, Backend::Drive(drive)))?;
        ensure!(ended.success().is_err_and(|error| format!("{error:#}").contains("cannot be served whole")));
        Ok(())
    })
}
