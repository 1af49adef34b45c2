//! A core's counts of commands, and their latencies.

use hdrhistogram::Histogram;
use shunt_fabric::io::Op;
use shunt_netstack::{Nanos, SECOND};

use super::Tally;
use crate::stats::{IoCounts, TimeSplit};

pub(crate) fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(100 * SECOND, 2).expect("the bounds are valid")
}

/// Counts since start, and latencies since the last reading.
#[derive(Clone)]
pub(crate) struct Reading {
    /// By handle, up to the highest that the core has had.
    pub namespaces: Vec<IoCounts>,
    /// Of the namespaces that have been removed.
    pub retired: IoCounts,
    /// Commands that were refused before they reached a namespace.
    pub refused: u64,
    pub media_errors: Vec<u64>,
    /// Of reads, and of writes.
    pub latencies: [Histogram<u64>; 2],
    /// The same latencies, by namespace.
    pub buckets: Vec<Bucket>,
    /// Since start, by handle, of reads and of writes.
    pub times: Vec<[TimeSplit; 2]>,
    pub retired_times: [TimeSplit; 2],
}

#[derive(Clone, Copy)]
pub(crate) struct Bucket {
    pub namespace: usize,
    /// 0 for reads, and 1 for writes.
    pub direction: usize,
    pub bound: Nanos,
    pub count: u64,
}

/// Commands of one namespace that came in one step and ended in one step.
struct Run {
    namespace: usize,
    arrived: Nanos,
    count: u64,
}

/// In place of the handle of a namespace that was removed in the step in which its last commands ended.
const RETIRED: usize = usize::MAX;

impl Reading {
    pub fn new(namespaces: usize) -> Self {
        Self {
            namespaces: vec![IoCounts::default(); namespaces],
            retired: IoCounts::default(),
            refused: 0,
            media_errors: vec![0; namespaces],
            latencies: [histogram(), histogram()],
            buckets: Vec::new(),
            times: vec![Default::default(); namespaces],
            retired_times: Default::default(),
        }
    }
}

pub(crate) struct Meter {
    reading: Reading,
    /// By handle, since the last reading.
    tallies: Vec<[Tally; 2]>,
    /// The reads, and the writes, that ended in this step.
    ended: [Vec<Run>; 2],
}

impl Default for Meter {
    fn default() -> Self {
        Self {
            reading: Reading::new(0),
            tallies: Vec::new(),
            ended: [(); 2].map(|()| Vec::with_capacity(1024)),
        }
    }
}

impl Meter {
    pub(super) fn make_room(&mut self, namespaces: usize) {
        self.reading.namespaces.resize(namespaces, IoCounts::default());
        self.reading.media_errors.resize(namespaces, 0);
        self.reading.times.resize(namespaces, Default::default());
        self.tallies.resize_with(namespaces, Default::default);
    }

    /// The handle's next namespace counts from 0, and the totals never fall.
    pub(super) fn retire(&mut self, namespace: usize, copied_bytes: u64) {
        let counts = std::mem::take(&mut self.reading.namespaces[namespace]);
        let payload_bytes = counts.read_bytes + counts.written_bytes;
        self.reading.retired += IoCounts { payload_bytes, copied_bytes, ..counts };
        self.reading.media_errors[namespace] = 0;
        for (direction, time) in std::mem::take(&mut self.reading.times[namespace]).into_iter().enumerate() {
            self.reading.retired_times[direction] += time;
            self.tallies[namespace][direction].drain(|_, _| {});
        }
        for run in self.ended.iter_mut().flatten().filter(|run| run.namespace == namespace) {
            run.namespace = RETIRED;
        }
    }

    #[inline]
    pub fn succeeded(&mut self, namespace: usize, op: Op, bytes: u32, arrived: Nanos) {
        let Some(counts) = self.reading.namespaces.get_mut(namespace) else { return };
        let (commands, moved, ended) = match op {
            Op::Read { .. } => (&mut counts.reads, &mut counts.read_bytes, &mut self.ended[0]),
            Op::Write { .. } => (&mut counts.writes, &mut counts.written_bytes, &mut self.ended[1]),
            _ => return counts.others += 1,
        };
        *commands += 1;
        *moved += u64::from(bytes);
        match ended.last_mut() {
            Some(run) if run.arrived == arrived && run.namespace == namespace => run.count += 1,
            _ => ended.push(Run { namespace, arrived, count: 1 }),
        }
    }

    /// The parts of the latency of a read or a write that succeeded. `settle` adds the total.
    #[inline]
    pub fn spent(&mut self, namespace: usize, is_write: bool, parts: TimeSplit) {
        if let Some(times) = self.reading.times.get_mut(namespace) {
            times[usize::from(is_write)] += parts;
        }
    }

    pub fn failed(&mut self, namespace: Option<usize>, on_media: bool) {
        match namespace.filter(|&index| index < self.reading.namespaces.len()) {
            Some(index) => {
                self.reading.namespaces[index].errors += 1;
                self.reading.media_errors[index] += u64::from(on_media);
            }
            None => self.reading.refused += 1,
        }
    }

    /// Records the latencies of the last step, which ended at `now`. So a step reads the clock only once.
    #[inline]
    pub fn settle(&mut self, now: Nanos) {
        let Reading { latencies, times, retired_times, .. } = &mut self.reading;
        for (direction, (ended, histogram)) in self.ended.iter_mut().zip(latencies).enumerate() {
            for Run { namespace, arrived, count } in ended.drain(..) {
                let latency = now - arrived;
                histogram.saturating_record_n(latency, count);
                if let Some(tallies) = self.tallies.get_mut(namespace) {
                    tallies[direction].record(latency, count);
                }
                let time = &mut times.get_mut(namespace).unwrap_or(retired_times)[direction];
                time.total_ns = time.total_ns.wrapping_add(latency * count);
            }
        }
    }

    /// Fills in `reading`, whose histograms and buckets are empty.
    pub(super) fn read(&mut self, reading: &mut Reading) {
        reading.namespaces.clone_from(&self.reading.namespaces);
        reading.media_errors.clone_from(&self.reading.media_errors);
        reading.times.clone_from(&self.reading.times);
        reading.retired_times = self.reading.retired_times;
        for (namespace, tallies) in self.tallies.iter_mut().enumerate() {
            for (direction, tally) in tallies.iter_mut().enumerate() {
                tally.drain(|bound, count| {
                    reading.buckets.push(Bucket { namespace, direction, bound, count })
                });
            }
        }
        reading.retired = self.reading.retired;
        reading.refused = self.reading.refused;
        std::mem::swap(&mut reading.latencies, &mut self.reading.latencies);
    }
}
