use std::thread;
use std::time::{Duration, Instant};

use crate::serve::load;
use crate::support::{NQN, RAM, Site, assert_has};

#[test]
fn a_limit_holds_a_running_load_back_and_fails_none_of_it() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let load = load(&site);
    let printed = site.run(&format!("limit namespace {NQN} 1 --max-iops 200 -c shunt.toml")).success();
    assert_has(&printed, &["is limited to 200 IOPS", "the running shunt matches"]);
    let commands = || {
        let totals = &site.stats()["totals"];
        totals["reads"].as_f64().unwrap() + totals["writes"].as_f64().unwrap()
    };
    let (start, before) = (Instant::now(), commands());
    thread::sleep(Duration::from_secs(1));
    // Beside the rate: what was saved up, and what had started.
    let (done, most) = (commands() - before, 200.0 * start.elapsed().as_secs_f64() + 50.0);
    assert!(done > 0.0 && done <= most, "{done} commands, and at most {most} may pass");
    load.stop().unwrap();
}
