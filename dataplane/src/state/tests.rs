use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::*;

const NQN: &str = "nqn.2026-12.org.example:db";
const FIXTURE: &[u8] = include_bytes!("fixtures/version-1.json");

fn entry(nsid: u32, identity: &str) -> Entry<'_> {
    Entry { nsid, uuid: None, identity, block_size: 512 }
}

fn with_uuid(uuid: u128, entry: Entry<'_>) -> Entry<'_> {
    Entry { uuid: Some(Uuid::from_u128(uuid)), ..entry }
}

#[test]
fn the_stored_names_of_volumes_and_pools_stay_as_released() {
    let volume = entry(1, "volume 00000000-0000-0000-0000-000000000007");
    assert_eq!(volume.own_uuid(), Some(Uuid::from_u128(7)));
    assert_eq!(crate::backend::pmem::IDENTITY, "pmem pool ");
}

#[test]
fn a_bad_value_under_a_right_checksum_is_refused_by_the_files_name() {
    let good = serde_json::to_string(&format::decode::<Remembered>(FIXTURE).unwrap()).unwrap();
    for (old, new, cause) in [
        ("5f1c0e7a9b3d2468", "", "serial"),
        ("5f1c0e7a9b3d2468", "5f1c0e7a9b3d24685f1c0", "serial"),
        ("6b1f3c528d0e4a779c412e5f7a90b3d6", &"0".repeat(32), "all zeros"),
    ] {
        let (mut store, bad) =
            (MemoryStore::default(), serde_json::from_str::<Remembered>(&good.replace(old, new)));
        store.save(FILE_NAME, &format::encode(&bad.unwrap())).unwrap();
        let message = State::open(Box::new(store), Rng::with_seed(1)).err().unwrap().to_string();
        assert!(message.contains(FILE_NAME) && message.contains(cause), "{message}");
    }
}

/// Runs of a target, one after another, on one store.
#[derive(Default)]
struct Runs {
    store: MemoryStore,
    count: u64,
}

impl Runs {
    fn open(&mut self) -> State {
        self.count += 1;
        State::open(Box::new(self.store.clone()), Rng::with_seed(self.count)).unwrap()
    }

    fn serve(&mut self, entries: &[Entry<'_>]) -> SubsystemIdentity {
        let mut state = self.open();
        let identity = state.resolve(NQN, None, entries).unwrap();
        state.save().unwrap();
        identity
    }

    #[track_caller]
    fn refuse(&mut self, entries: &[Entry<'_>], words: &[&str]) {
        let before = self.store.load(FILE_NAME).unwrap();
        let mut state = self.open();
        let message = state.resolve(NQN, None, entries).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
        state.save().unwrap();
        assert_eq!(self.store.load(FILE_NAME).unwrap(), before);
    }
}

fn open_folder(path: &Path) -> Result<State, StateError> {
    State::open(Box::new(FolderStore::open(path)?), Rng::with_seed(1))
}

#[test]
fn identities_are_unique_and_survive_a_restart() {
    let mut runs = Runs::default();
    let entries = [entry(1, "/a"), entry(2, "ram")];
    let first = runs.serve(&entries);
    assert_ne!(first.namespaces[0].uuid, first.namespaces[1].uuid);
    assert_ne!(first.namespaces[0].nguid, first.namespaces[1].nguid);
    assert_eq!(runs.serve(&entries), first);
}

#[test]
fn a_configured_uuid_makes_the_same_disk_on_another_machine() {
    let entries = [with_uuid(7, entry(1, "/a"))];
    let here = Runs::default().serve(&entries);
    let there = Runs { count: 50, ..Runs::default() }.serve(&entries);
    assert_eq!(here.namespaces, there.namespaces);
    assert_ne!(here.serial, there.serial);
}

#[test]
fn deleting_the_entry_above_is_refused_until_the_nsid_is_given() {
    let mut runs = Runs::default();
    let first = runs.serve(&[entry(1, "/a"), entry(2, "/b")]);
    runs.refuse(&[entry(1, "/b")], &["NSID 1", "\"/a\"", "\"/b\"", "`nsid`"]);
    assert_eq!(runs.serve(&[entry(2, "/b")]).namespaces, first.namespaces[1..]);
    runs.refuse(&[entry(2, "/b"), entry(1, "/c")], &["\"/a\"", "\"/c\""]);
    assert_eq!(runs.serve(&[entry(1, "/a"), entry(2, "/b")]), first);
}

#[test]
fn an_entry_that_slides_with_its_own_uuid_is_refused_too() {
    let mut runs = Runs::default();
    runs.serve(&[with_uuid(1, entry(1, "/a")), with_uuid(2, entry(2, "/b"))]);
    runs.refuse(&[with_uuid(2, entry(1, "/b"))], &["\"/a\"", "\"/b\"", "NSID 2"]);
}

#[test]
fn the_old_uuid_moves_a_disk_and_a_new_one_replaces_it() {
    let mut runs = Runs::default();
    let first = runs.serve(&[entry(1, "/a")]);
    let old = first.namespaces[0].uuid;
    runs.refuse(&[entry(1, "/moved")], &[&old.to_string()]);
    let mut moved = runs.serve(&[with_uuid(old.as_u128(), entry(1, "/moved"))]);
    assert!(moved.warnings.pop().unwrap().contains("was \"/a\", and by its `uuid` \"/moved\" counts as"));
    assert_eq!(moved, first);
    assert_eq!(runs.serve(&[entry(1, "/moved")]), first);
    let replaced = runs.serve(&[with_uuid(9, entry(1, "/b"))]);
    assert_eq!(replaced.namespaces[0].uuid.as_u128(), 9);
    assert_eq!(runs.serve(&[entry(1, "/b")]), replaced);
}

#[test]
fn lasting_data_keeps_its_block_size() {
    let mut runs = Runs::default();
    runs.serve(&[with_uuid(1, entry(1, "/a"))]);
    let large = Entry { block_size: 4096, ..entry(1, "/a") };
    runs.refuse(&[large], &["512", "4096"]);
    runs.refuse(&[with_uuid(1, large)], &["512", "4096"]);
    runs.serve(&[with_uuid(2, large)]);
}

#[test]
fn ram_and_null_are_one_disk_but_never_a_file() {
    let mut runs = Runs::default();
    let first = runs.serve(&[with_uuid(1, entry(1, "ram")), with_uuid(2, entry(2, "/a"))]);
    let null = Entry { block_size: 4096, ..entry(1, "null") };
    assert_eq!(runs.serve(&[null, entry(2, "/a")]), first);
    runs.refuse(&[entry(1, "/b")], &["\"null\"", "\"/b\""]);
    runs.refuse(&[with_uuid(2, entry(2, "ram"))], &["\"/a\"", "\"ram\""]);
}

#[test]
fn no_two_namespaces_share_a_uuid_and_none_is_zero() {
    let mut runs = Runs::default();
    runs.serve(&[with_uuid(1, entry(1, "/a"))]);
    runs.refuse(&[entry(1, "/a"), with_uuid(1, entry(2, "/b"))], &["NSID 1", "NSID 2", "share"]);
    runs.refuse(&[with_uuid(0, entry(2, "/b"))], &["zeros"]);
    let mut state = runs.open();
    state.resolve(NQN, None, &[entry(1, "/a")]).unwrap();
    state.resolve(NQN, None, &[entry(1, "/a")]).unwrap();
    let other = [entry(1, "ram"), with_uuid(1, entry(2, "/b"))];
    let error = state.resolve("nqn.2026-12.org.example:other", None, &other);
    assert!(matches!(error, Err(StateError::Namespace { index: 1, .. })), "{error:?}");
}

#[test]
fn the_serial_and_the_cursor_are_kept() {
    let mut runs = Runs::default();
    let mut state = runs.open();
    assert_ne!(state.controller_cursor(), runs.open().controller_cursor());
    assert_eq!(state.resolve(NQN, Some("SN1"), &[]).unwrap().serial, "SN1");
    state.set_controller_cursor(77);
    state.save().unwrap();
    assert_eq!(runs.serve(&[]).serial, "SN1");
    assert_eq!(runs.open().controller_cursor(), 77);
}

#[test]
fn version_1_opens_and_is_written_the_same() {
    let mut runs = Runs::default();
    runs.store.save(FILE_NAME, FIXTURE).unwrap();
    let identity = runs.serve(&[entry(1, "/srv/db.img"), entry(10, "ram")]);
    assert_eq!(identity.serial, "5f1c0e7a9b3d2468");
    assert_eq!(identity.namespaces[0].uuid.to_string(), "6b1f3c52-8d0e-4a77-9c41-2e5f7a90b3d6");
    assert_eq!(identity.namespaces[0].nguid[..2], [0x6b, 0x1f]);
    assert_eq!(runs.open().controller_cursor(), 4242);
    assert_eq!(format::encode(&runs.open().remembered), FIXTURE);
}

#[test]
fn no_flipped_bit_or_cut_changes_what_is_read() {
    let good = format::decode::<Remembered>(FIXTURE).unwrap();
    for bit in 0..FIXTURE.len() * 8 {
        let mut bytes = FIXTURE.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(format::decode::<Remembered>(&bytes).ok().is_none_or(|state| state == good), "bit {bit}");
    }
    assert!((0..FIXTURE.len() - 1).all(|len| format::decode::<Remembered>(&FIXTURE[..len]).is_err()));
}

#[test]
fn a_bad_file_is_refused_by_name_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("state.json");
    let edited = String::from_utf8_lossy(FIXTURE).replace("4242", "4243");
    let cases = [("", "empty"), ("junk", "line 1"), (&edited, "checksum"), (r#"{"format":2}"#, "newer")];
    for (text, cause) in cases {
        fs::write(&file, text).unwrap();
        let message = open_folder(folder.path()).err().unwrap().to_string();
        assert!(message.contains(cause) && message.contains(file.to_str().unwrap()), "{message}");
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
    }
}

#[test]
fn the_folder_is_private_locked_and_written_only_on_change() {
    let parent = tempfile::tempdir().unwrap();
    let path = parent.path().join("lib/shunt");
    let mut reader = FolderStore::open_read_only(&path).unwrap();
    assert_eq!(reader.load(FILE_NAME), Ok(None));
    assert!(reader.save(FILE_NAME, b"x").is_err() && !parent.path().join("lib").exists());

    let mut state = open_folder(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    fs::write(path.join("state.json.new"), "left by a crash").unwrap();
    state.save().unwrap();
    let inode = || path.join("state.json").metadata().unwrap().ino();
    let first = inode();
    state.save().unwrap();
    assert_eq!(inode(), first);

    assert!(FolderStore::open(&path).unwrap_err().to_string().contains("another shunt"));
    assert!(FolderStore::open_read_only(&path).unwrap().load(FILE_NAME).unwrap().is_some());
    assert!(FolderStore::open_read_only(&path.join("state.json")).is_err());
}
