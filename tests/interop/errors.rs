//! How far the agent's times are from a client's.

use std::time::Duration;

const TOLERANCE_MS: f64 = 1.0;

/// Prints the spread of the errors, for docs/accuracy.md, and holds their median to the tolerance.
#[track_caller]
pub(crate) fn assert_small(what: &str, mut errors: Vec<Duration>) {
    errors.sort();
    let count = errors.len();
    let [median, p90, max] = [50, 90, 100].map(|rank| errors[(count * rank).div_ceil(100) - 1].as_secs_f64() * 1e3);
    println!("  error of {what:<11} median {median:.3} ms, p90 {p90:.3} ms, max {max:.3} ms, of {count}");
    assert!(median <= TOLERANCE_MS, "the median error of {what} is {median} ms");
}
