//! Configurations that the target refuses.

use shunt_fabric::Nqn;
use shunt_fabric::target::{Config, ConfigError, Namespace, Target};

use super::rig::*;

fn error(change: impl FnOnce(&mut Config)) -> ConfigError {
    let mut config = config();
    change(&mut config);
    Target::new(config).err().expect("the configuration is accepted")
}

fn namespace_error(change: impl FnOnce(&mut Namespace)) -> ConfigError {
    error(|config| change(&mut config.subsystems[0].namespaces[0]))
}

#[test]
fn a_bad_subsystem_is_named() {
    let db: Nqn = DB.parse().unwrap();
    for name in [db.clone(), Nqn::discovery()] {
        let error = error(|config| config.subsystems[1].nqn = name.clone());
        assert_eq!(error, ConfigError::DuplicateSubsystem(name));
    }
    for serial in ["", "a\n", "é", "123456789012345678901"] {
        assert_eq!(
            error(|config| config.subsystems[0].serial = serial.into()),
            ConfigError::Serial(db.clone())
        );
    }
}

#[test]
fn a_bad_namespace_is_named() {
    let db = || DB.parse::<Nqn>().unwrap();
    for nsid in [0, 1025, ALL] {
        assert_eq!(namespace_error(|it| it.nsid = nsid), ConfigError::NamespaceId(db(), nsid));
    }
    for size in [0, 256, 520, 1 << 17] {
        assert_eq!(namespace_error(|it| it.block_size = size), ConfigError::BlockSize(db(), 5));
    }
    assert_eq!(namespace_error(|it| it.nsid = 1), ConfigError::DuplicateNamespace(db(), 1));
    assert_eq!(namespace_error(|it| it.blocks = 0), ConfigError::Empty(db(), 5));
}

#[test]
fn identities_are_non_zero_and_unique_across_subsystems() {
    let (db, public) = (DB.parse::<Nqn>().unwrap(), PUBLIC.parse::<Nqn>().unwrap());
    assert_eq!(namespace_error(|it| it.uuid = [0; 16]), ConfigError::Identity(db.clone(), 5));
    assert_eq!(namespace_error(|it| it.nguid = [0; 16]), ConfigError::Identity(db, 5));
    assert_eq!(namespace_error(|it| it.uuid = [9; 16]), ConfigError::Identity(public.clone(), 1));
    assert_eq!(namespace_error(|it| it.nguid = [0x89; 16]), ConfigError::Identity(public, 1));
}

#[test]
fn controller_ids_avoid_the_reserved_ones() {
    for (first, last) in [(0, 9), (1, 0xfff0), (9, 8)] {
        assert_eq!(
            error(|config| config.subsystems[0].controller_ids = Some(first..=last)),
            ConfigError::ControllerIds
        );
    }
}
