//! What draft tokens cost on this machine, as the times of its own decode passes show.
//!
//! A cost is a share of a plain pass: at 0.5, a pass with those draft tokens takes half as long again.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

/// What a row is taken to add to a pass of one row until that is measured: for a draft from text, and
/// for one from a network, which must also be run.
const ASSUMED: [f32; 2] = [0.15, 0.25];
/// The same for drafts that may not depend on a clock. It is higher, since nothing will correct it.
const FIXED: [f32; 2] = [0.25, 0.35];
/// No measurement puts a cost below this share of the assumed one, as one of a few rows is mostly noise.
const FLOOR: f32 = 0.4;
/// What it may cost to wait for a token instead of running ahead.
const WAIT_COSTS: RangeInclusive<f32> = 0.03..=1.0;
/// The cost of a wait until one is timed, which is low enough for that to happen.
const UNTRIED_WAIT: f32 = 0.08;
/// The same until running ahead is timed.
const UNTRIED_RUN_AHEAD: f32 = 0.5;
/// After so many passes a time is forgotten, so that a cost is tried again. The time of a pass that
/// took as long as several plain ones is kept that much longer.
const LIFETIME: f32 = 256.0;
/// Contexts up to this many tokens cost about the same. Each longer class is twice the last.
const SHORTEST_CONTEXT: usize = 1024;

/// Passes that cost about the same without drafts.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(in crate::generate) struct BatchClass {
    pub(super) sequences: usize,
    context_class: u32,
}

/// All that the time of a decode pass is recorded by.
#[derive(Clone, Copy, Debug)]
pub(in crate::generate) struct PassShape {
    pub batch: BatchClass,
    pub draft_rows: usize,
    pub by_network: bool,
    /// Whether the device had to wait for the host before this pass.
    pub follows_a_wait: bool,
}

#[derive(Default)]
pub(super) struct PassTimes(HashMap<BatchClass, Times>);

#[derive(Default)]
struct Times {
    /// The passes so far of this class, by which times age.
    passes: u64,
    plain: Recent,
    plain_after_a_wait: Recent,
    /// For drafts from text and from a network, by the class of their number of rows.
    drafts: [BTreeMap<u32, Recent>; 2],
}

/// The latest few passes of one shape: each one's number, draft rows and seconds.
#[derive(Default)]
struct Recent(VecDeque<(u64, usize, f32)>);

/// The cost of each number of draft rows in one pass.
pub(super) struct CostCurve {
    /// What a row adds where nothing is measured.
    slope: f32,
    /// Rows and their measured cost, ascending.
    points: Vec<(usize, f32)>,
    /// The most rows to try, so that a wrong estimate of their cost loses little.
    pub max_rows: usize,
    /// What it costs to wait for a token, which a draft after it needs.
    pub wait: f32,
}

impl BatchClass {
    /// `context` is the number of tokens of all `sequences` together.
    pub fn new(sequences: usize, context: usize) -> Self {
        Self {
            sequences: sequences.max(1),
            context_class: (context / SHORTEST_CONTEXT).max(1).ilog2(),
        }
    }

    /// What one more row costs, if it adds `share` to a pass of one row.
    fn slope(self, share: f32) -> f32 {
        share / (1.0 + share * self.sequences.saturating_sub(1) as f32)
    }

    /// Numbers of draft rows are one class if they make passes of about the same size.
    fn class_of(self, draft_rows: usize) -> u32 {
        (1.0 + draft_rows as f32 / self.sequences as f32).log(1.1).ceil() as u32
    }
}

impl PassTimes {
    /// Counts a pass that is launched, whether or not its time will be known.
    pub fn count(&mut self, batch: BatchClass) {
        self.0.entry(batch).or_default().passes += 1;
    }

    pub fn record(&mut self, shape: PassShape, time: Duration) {
        let times = self.0.entry(shape.batch).or_default();
        let recent = match shape.draft_rows {
            0 if shape.follows_a_wait => &mut times.plain_after_a_wait,
            0 => &mut times.plain,
            rows => {
                let classes = &mut times.drafts[usize::from(shape.by_network)];
                classes.entry(shape.batch.class_of(rows)).or_default()
            }
        };
        recent.0.truncate(2);
        recent.0.push_front((times.passes, shape.draft_rows, time.as_secs_f32()));
    }

    /// The costs as measured. They allow no draft until a plain pass has been timed.
    pub fn curve(&self, batch: BatchClass, by_network: bool) -> CostCurve {
        let assumed = CostCurve::assumed(batch, ASSUMED[usize::from(by_network)]);
        let untimed = Times::default();
        let times = self.0.get(&batch).unwrap_or(&untimed);
        let seconds = |recent: &Recent| {
            recent.typical(times.passes, f32::INFINITY).map(|(_, seconds)| seconds)
        };
        let (plain, after_a_wait) = (seconds(&times.plain), seconds(&times.plain_after_a_wait));
        let wait = match (plain, after_a_wait) {
            (Some(plain), Some(after_a_wait)) => {
                (after_a_wait / plain - 1.0).clamp(*WAIT_COSTS.start(), *WAIT_COSTS.end())
            }
            (Some(_), None) => UNTRIED_WAIT,
            (None, _) => UNTRIED_RUN_AHEAD,
        };
        let Some(base) = after_a_wait.or(plain) else {
            return CostCurve { max_rows: 0, wait, ..assumed };
        };
        let classes = times.drafts[usize::from(by_network)].values();
        let measured = classes.filter_map(|recent| recent.typical(times.passes, base));
        let points = Vec::from_iter(measured.map(|(rows, seconds)| (rows, seconds / base - 1.0)));
        let max_rows = 4 * batch.sequences + 2 * points.last().map_or(0, |point| point.0);
        CostCurve { points, max_rows, wait, ..assumed }
    }
}

impl Recent {
    /// The rows and seconds of the median pass. One pass alone may be an outlier, so it does not count.
    fn typical(&self, now: u64, plain_seconds: f32) -> Option<(usize, f32)> {
        let lifetime = |seconds: f32| (LIFETIME * (seconds / plain_seconds).max(1.0)) as u64;
        let fresh = self.0.iter().filter(|&&(pass, _, seconds)| now - pass < lifetime(seconds));
        let mut fresh = Vec::from_iter(fresh.map(|&(_, rows, seconds)| (rows, seconds)));
        fresh.sort_by(|a, b| a.1.total_cmp(&b.1));
        fresh.len().checked_sub(2).map(|median| fresh[median])
    }
}

impl CostCurve {
    /// The costs for drafts that may not depend on a clock.
    pub fn fixed(batch: BatchClass, by_network: bool) -> Self {
        Self::assumed(batch, FIXED[usize::from(by_network)])
    }

    fn assumed(batch: BatchClass, share: f32) -> Self {
        let slope = batch.slope(share);
        Self { slope, points: Vec::new(), max_rows: usize::MAX, wait: UNTRIED_WAIT }
    }

    /// The least that a draft token costs, in a draft of any length.
    pub fn least_row_cost(&self) -> f32 {
        let measured = self.points.iter().map(|&(rows, _)| self.cost(rows) / rows as f32);
        measured.fold(self.slope, f32::min)
    }

    /// The cost of `rows` draft tokens: on the line between the measured points around it.
    pub fn cost(&self, rows: usize) -> f32 {
        let next = self.points.partition_point(|&(measured, _)| measured < rows);
        let before = next.checked_sub(1).map_or((0, 0.0), |index| self.points[index]);
        let slope_between = |a: (usize, f32), b: (usize, f32)| (b.1 - a.1) / (b.0 - a.0) as f32;
        let slope = match (self.points.get(next), &self.points[..]) {
            (Some(&after), _) => slope_between(before, after),
            // The first rows may carry a fixed cost, so the trend is taken from after them.
            (None, &[first, .., last]) => slope_between(first, last).max(FLOOR * self.slope),
            (None, &[only]) => self.slope.max(slope_between((0, 0.0), only) / 2.0),
            (None, []) => self.slope,
        };
        (before.1 + slope * (rows - before.0) as f32).max(FLOOR * self.slope * rows as f32)
    }
}
