//! The `file` backend, on the real io_uring.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;

const SIZE: u64 = 2 << 20;

fn config(path: &Path, size: Option<u64>) -> BackendConfig {
    BackendConfig::File { path: path.into(), size }
}

/// A device on a new file, which goes with the folder.
fn fresh() -> (tempfile::TempDir, PathBuf, Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("disk");
    let device = open(&config(&path, Some(SIZE)), 512, 1).unwrap();
    (folder, path, device)
}

#[test]
fn a_file_matches_the_model() {
    // On tmpfs, small blocks are buffered and zeroing takes its last fallback.
    for folder in [tempfile::tempdir().unwrap(), tempfile::tempdir_in("/dev/shm").unwrap()] {
        for block_size in [512, 4096] {
            let path = folder.path().join(block_size.to_string());
            let mut device = open(&config(&path, Some(SIZE)), block_size, 2).unwrap();
            println!("{}", device.info.description);
            let expected = model::exercise(&mut device, &pool(), block_size.into(), std::thread::yield_now);
            (device.close)().unwrap();
            assert!(fs::read(path).unwrap() == expected);
        }
    }
}

struct LoopDevice(PathBuf);

impl LoopDevice {
    fn on(image: &Path, sector_size: u32) -> Option<Self> {
        let arguments = ["--find", "--show", "--sector-size", &sector_size.to_string()];
        let output = Command::new("losetup").args(arguments).arg(image).output().ok()?;
        output.status.success().then(|| Self(String::from_utf8_lossy(&output.stdout).trim().into()))
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new("losetup").arg("--detach").arg(&self.0).status();
    }
}

#[test]
fn a_block_device_matches_the_model_and_is_held_alone() {
    for (sector_size, mode) in [(512, "O_DIRECT"), (4096, "buffered")] {
        let image = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        image.as_file().set_len(SIZE).unwrap();
        let Some(disk) = LoopDevice::on(image.path(), sector_size) else {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "no loop device could be made");
            // Unlike `eprintln!`, this is not captured.
            return writeln!(std::io::stderr(), "SKIPPED: block devices need root and losetup").unwrap();
        };
        let config = config(&disk.0, None);
        let mut device = open(&config, 512, 2).unwrap();
        assert_eq!(device.info.description, format!("block device {}, {mode}", disk.0.display()));
        assert!(open(&config, 512, 1).err().unwrap().contains("mounted or otherwise held"));
        let expected = model::exercise(&mut device, &pool(), sector_size.into(), std::thread::yield_now);
        (device.close)().unwrap();
        assert!(fs::read(image.path()).unwrap() == expected);
    }
}

/// A file system of its own, until this is dropped.
struct Mounted(tempfile::TempDir);

impl Mounted {
    fn new(options: &[&str], source: &Path) -> Option<Self> {
        let folder = tempfile::tempdir().unwrap();
        let output = Command::new("mount").args(options).arg(source).arg(folder.path()).output();
        if !output.is_ok_and(|output| output.status.success()) {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "nothing could be mounted");
            writeln!(std::io::stderr(), "SKIPPED: a file system of its own needs root").unwrap();
            return None;
        }
        Some(Self(folder))
    }

    fn small() -> Option<Self> {
        Self::new(&["-t", "tmpfs", "-o", "size=256k"], Path::new("tmpfs"))
    }

    /// Takes all the room that is left.
    fn fill(&self) -> PathBuf {
        let path = self.0.path().join("ballast");
        assert!(fs::write(&path, vec![1; SIZE as usize]).is_err());
        path
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}

#[test]
fn a_full_file_system_fails_the_writes_that_need_room_and_loses_nothing() {
    let (Some(mounted), pool) = (Mounted::small(), pool()) else { return };
    let mut device = open(&config(&mounted.0.path().join("disk"), Some(SIZE)), 512, 1).unwrap();
    let queue = &mut *backends(&mut device).remove(0);
    let mut put = |lba, byte| run(queue, write(lba, 8), &mut pages(&pool, 4096, byte));
    assert_eq!(put(0, 1), Status::SUCCESS);
    let ballast = mounted.fill();
    assert_eq!([put(8, 2), put(0, 3)], [Status::CAPACITY_EXCEEDED.dnr(), Status::SUCCESS]);
    fs::remove_file(ballast).unwrap();
    assert_eq!(put(16, 4), Status::SUCCESS);
    let mut data = pages(&pool, 3 * 4096, 9);
    assert_eq!(
        [run(queue, read(0, 24), &mut data), run(queue, Request::Flush, &mut Vec::new())],
        [Status::SUCCESS; 2]
    );
    assert!(joined(&data) == [[3; 4096], [0; 4096], [4; 4096]].concat());
}

#[test]
fn once_the_kernel_has_failed_to_write_back_no_flush_succeeds() {
    let (Some(mounted), pool) = (Mounted::small(), pool()) else { return };
    let image = mounted.0.path().join("image");
    File::create(&image).unwrap().set_len(SIZE).unwrap();
    // Blocks that are finer than its sectors go through the page cache.
    let Some(disk) = LoopDevice::on(&image, 4096) else {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "no loop device could be made");
        return writeln!(std::io::stderr(), "SKIPPED: block devices need root and losetup").unwrap();
    };
    let mut device = open(&config(&disk.0, None), 512, 2).unwrap();
    let (mut cores, ballast) = (backends(&mut device), mounted.fill());
    assert_eq!(run(&mut *cores[0], write(0, 8), &mut pages(&pool, 4096, 1)), Status::SUCCESS);
    let mut flush = |core: usize| run(&mut *cores[core], Request::Flush, &mut Vec::new());
    assert_eq!(flush(0), Status::WRITE_FAULT.dnr());
    fs::remove_file(ballast).unwrap();
    assert_eq!([0, 1, 0, 1].map(flush), [Status::WRITE_FAULT.dnr(); 4]);
    assert!((device.close)().unwrap_err().contains("writes may have been lost"));
}

#[test]
fn a_new_file_is_private_and_sparse_and_probing_makes_none() {
    let (folder, path, device) = fresh();
    let found = fs::metadata(&path).unwrap();
    assert_eq!((found.len(), found.mode() & 0o777, device.info.blocks), (SIZE, 0o600, SIZE / 512));
    assert!(found.blocks() * 512 < SIZE);
    let other = folder.path().join("other");
    assert!(probe(&config(&other, Some(SIZE)), None, false).unwrap().ends_with("to be created"));
    assert!(!other.exists());
}

#[test]
fn a_file_has_one_identity_and_one_user_under_any_name() {
    let (folder, path, device) = fresh();
    let link = folder.path().join("link");
    std::os::unix::fs::symlink(&path, &link).unwrap();
    assert!(open(&config(&link, None), 512, 1).err().unwrap().contains("another process or namespace"));
    assert!(probe(&config(&link, None), None, false).unwrap().contains("now in use"));
    let info = device.info.clone();
    drop(device);
    // A child that another test is starting holds the lock until it has been replaced by its program.
    let since = Instant::now();
    let again = loop {
        match open(&config(&link, None), 512, 1) {
            Ok(device) => break device,
            Err(refusal) => assert!(since.elapsed() < PATIENCE, "{refusal}"),
        }
    };
    assert_eq!(again.info, info);
}

#[test]
fn what_cannot_be_served_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::write(at("small"), [7; 1024]).unwrap();
    std::os::unix::fs::symlink(at("nothing"), at("link")).unwrap();
    for (name, size, advice) in [
        ("small", Some(4096), "holds 1024 bytes and `size` says 4096"),
        ("small", None, "less than a block"),
        ("new\x1b[2J\n", None, "give a `size`"),
        ("new", Some(5000), "multiple of 4096"),
        ("no/folder", Some(4096), "make its folder"),
        ("link", Some(4096), "link to nothing"),
        (".", None, "neither a file nor a block device"),
    ] {
        let refusal = refusal(&config(&at(name), size), 4096);
        assert!(refusal.contains(advice), "{refusal}");
    }
    assert_eq!((fs::read(at("small")).unwrap(), fs::read_dir(&folder).unwrap().count()), (vec![7; 1024], 2));
}

#[test]
fn a_read_past_the_end_of_a_shrunken_file_fails() {
    let ((_folder, path, mut device), pool) = (fresh(), pool());
    File::options().write(true).open(path).unwrap().set_len(4096).unwrap();
    let status = run(&mut *backends(&mut device).remove(0), read(0, 16), &mut pages(&pool, 8192, 0xee));
    assert_eq!(status, Status::UNRECOVERED_READ_ERROR.dnr());
}

#[test]
fn a_full_ring_is_busy_and_its_frames_are_never_used_again() {
    let ((_folder, _, mut device), pool) = (fresh(), pool());
    let mut queue = backends(&mut device).remove(0);
    let mut start = |lba| queue.start(0, lba, read(lba, 1), &mut pages(&pool, 512, 0));
    let taken = (0..).take_while(|&lba| start(lba) == Started::InFlight).count();
    assert_eq!(start(0), Started::Busy);
    queue.submit();
    drop(queue);
    assert_eq!((taken, pool.available()), (255, FRAMES - 255));
}
