//! Half a target is worse than none.

use std::{panic, process};

/// A debug build would otherwise live on with one of its threads dead.
pub fn end_the_process() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        process::abort();
    }));
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::{env, thread};

    use nix::sys::resource::{Resource, setrlimit};
    use nix::sys::signal::Signal;

    const IS_CHILD: &str = "SHUNT_TEST_PANIC";

    #[test]
    fn a_panic_on_one_thread_is_reported_and_ends_all() {
        if env::var_os(IS_CHILD).is_some() {
            setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
            super::end_the_process();
            return drop(thread::spawn(|| panic!("one core's mistake")).join());
        }
        let mut again = Command::new(env::current_exe().unwrap());
        let child = again.args(["panics::", "--nocapture"]).env(IS_CHILD, "1").output().unwrap();
        assert_eq!(child.status.signal(), Some(Signal::SIGABRT as i32));
        assert!(String::from_utf8_lossy(&child.stderr).contains("one core's mistake"));
    }
}
