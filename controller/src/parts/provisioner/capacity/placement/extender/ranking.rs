//! Turns what a pod would leave free on each node into the scheduler's scores.

use crate::base::config::Scoring;

const MAX_SCORE: i64 = 10;
/// With `pack`, the most for any node but the tightest. The scheduler's `StorageCapacityScoring`
/// gives a roomier node up to 100 points more, and at the shipped weight this gap is worth as much.
const PACK_RUNNER_UP: i64 = 5;
/// Stands for what is left on a node where Available PVs serve all of the claims.
pub const NO_ROOM_NEEDED: i64 = -1;

/// Scores from 1 up, so that any node with room outranks one of which nothing is known.
pub fn rank(left: &[Option<i64>], scoring: Scoring) -> Vec<i64> {
    let known = || left.iter().flatten().filter(|&&left| left != NO_ROOM_NEEDED);
    let (least, most) = (known().min().copied().unwrap_or(0), known().max().copied().unwrap_or(0));
    let score = |left: i64| {
        let (behind, best) = match scoring {
            _ if left == NO_ROOM_NEEDED => return MAX_SCORE,
            Scoring::Spread => (most - left, MAX_SCORE),
            Scoring::Pack if left == least => return MAX_SCORE,
            Scoring::Pack => (left - least, PACK_RUNNER_UP),
        };
        let steps = i128::from(behind) * i128::from(best - 1) / i128::from((most - least).max(1));
        best - steps as i64
    };
    left.iter().map(|left| left.map_or(0, score)).collect()
}
