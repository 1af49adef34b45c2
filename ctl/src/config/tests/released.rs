//! What a release took, every later one takes.

use shunt_dataplane::config::BackendConfig;

use super::keys::key_folder;
use crate::config::Settings;

#[test]
fn every_key_of_the_first_release_is_still_read() {
    let folder = key_folder();
    let text = include_str!("../fixtures/release-0.1.toml");
    let target = Settings::parse(&folder.path().join("shunt.toml"), text).unwrap().target;
    let subsystem = &target.subsystems[0];
    assert_eq!(Vec::from_iter(subsystem.namespaces.iter().map(|it| it.nsid)), [1, 2, 3, 4, 5, 7]);
    assert_eq!(subsystem.namespaces[3].backend, BackendConfig::Ram { size: 256 << 20 });
    assert_eq!((target.ports.len(), subsystem.host_keys.len()), (4, 2));
}
