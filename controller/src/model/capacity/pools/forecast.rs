//! Tells from samples of a pool's free space when it will be full. It reads no clock.

use chandler_crds::PoolForecast;
use k8s_openapi::jiff::Timestamp;

/// The least gap between two samples, in seconds like all times here.
const SAMPLE_GAP: i64 = 30 * 60;
const MIN_WINDOW: i64 = 60 * 60;
/// With the gap, this bounds a history to 25 samples.
const MAX_WINDOW: i64 = 12 * 60 * 60;
/// A pool that lasts longer than this counts as not filling.
pub const HORIZON: i64 = 365 * 24 * 60 * 60;

#[derive(Clone, Copy, Debug)]
struct Sample {
    time: i64,
    free: i64,
}

/// Oldest first.
#[derive(Debug, Default)]
pub struct History(Vec<Sample>);

impl History {
    pub fn is_due(&self, now: Timestamp) -> bool {
        self.0.last().is_none_or(|last| !(0..SAMPLE_GAP).contains(&(now.as_second() - last.time)))
    }

    /// Takes a sample, if one is due.
    pub fn record(&mut self, free: i64, now: Timestamp) {
        if self.is_due(now) {
            let time = now.as_second();
            // The clock may have been set back, too.
            self.0.retain(|sample| (SAMPLE_GAP..=MAX_WINDOW).contains(&(time - sample.time)));
            self.0.reserve_exact(1);
            self.0.push(Sample { time, free });
        }
    }

    /// When `free` bytes will be used up. It counts from the last sample and not from the present,
    /// so the answer changes only with a sample or with `free`.
    pub fn forecast(&self, free: i64) -> Option<PoolForecast> {
        let (first, last) = (self.0.first()?, self.0.last()?);
        let middle = self.0.get(self.0.len() / 2)?;
        let window = last.time - first.time;
        // Free space must have fallen in both halves of the window: one large volume is no trend.
        let is_filling = first.free > middle.free && middle.free > last.free;
        if window < MIN_WINDOW || !is_filling || free == 0 {
            return None;
        }
        // Space that was freed since the last sample counts against the trend at once.
        let taken = i128::from(first.free - last.free.max(free)).max(0);
        let left = (i128::from(free) * i128::from(window)).checked_div(taken)?;
        let left = i64::try_from(left).ok().filter(|left| *left < HORIZON)?;
        let full_time = Timestamp::from_second(last.time + left).ok()?;
        Some(PoolForecast::new(full_time, window.try_into().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// One sample every half hour, from time 0.
    fn history(samples: &[i64]) -> History {
        let mut history = History::default();
        for (index, &free) in (0..).zip(samples) {
            history.record(free, at(index * SAMPLE_GAP));
        }
        history
    }

    #[test]
    fn only_a_lasting_fall_gives_a_forecast() {
        // The samples, what is free now, and the hours at which it is full and of the window.
        let cases = [
            ("no history", &[][..], 100, None),
            ("half an hour", &[100, 90], 90, None),
            ("an hour", &[100, 90, 80], 80, Some((5, 1))),
            ("in steps", &[100, 100, 80, 80, 60], 60, Some((5, 2))),
            ("more taken since", &[100, 90, 80], 20, Some((2, 1))),
            ("at rest", &[100, 100, 100], 100, None),
            ("one large volume", &[100, 100, 100, 10, 10], 10, None),
            ("come to rest", &[100, 90, 80, 80, 80], 80, None),
            ("freed since", &[100, 90, 80], 500, None),
            ("full", &[20, 10, 0], 0, None),
            ("beyond the horizon", &[i64::MAX, i64::MAX - 1, i64::MAX - 2], i64::MAX - 2, None),
        ];
        for (name, samples, free, hours) in cases {
            let expected = hours.map(|(full, window): (i64, u32)| {
                PoolForecast::new(at(full * 3600), window * 3600)
            });
            assert_eq!(history(samples).forecast(free), expected, "{name}");
        }
    }

    #[test]
    fn the_window_ends_at_twelve_hours() {
        let samples = Vec::from_iter((101..=200).rev());
        let expected = PoolForecast::new(at(200 * SAMPLE_GAP), 12 * 3600);
        assert_eq!(history(&samples).forecast(101), Some(expected));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn any_clock_and_figures_keep_the_history_small(steps in prop::collection::vec((-600i64..3000, 0..=i64::MAX), 0..200)) {
            let (mut history, mut time) = (History::default(), 0);
            for (gap, free) in steps {
                time += gap;
                history.record(free, at(time));
                prop_assert!(history.0.capacity() <= 25);
                let window = history.forecast(free).map(|forecast| i64::from(forecast.window_seconds));
                prop_assert!(window.is_none_or(|window| (MIN_WINDOW..=MAX_WINDOW).contains(&window)));
            }
        }
    }
}
