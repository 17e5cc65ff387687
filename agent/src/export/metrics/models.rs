//! Which model names may be label values.
//!
//! Some servers answer to any name and echo it, and a label value lives as long as the agent. So the first names are
//! taken on sight, and each further one must be used twice as often as the one before: a flood of names that are used
//! once takes no more places, and the real model gets one however late it comes.

use std::collections::HashMap;
use std::sync::Arc;

use crate::export::printable;

/// OpenTelemetry's word for a label value that is not kept.
const OTHER: &str = "_OTHER";
const TAKEN_ON_SIGHT: usize = 32;
const MOST_NAMES: usize = 64;
const MOST_CANDIDATES: usize = 256;

#[derive(Default)]
pub(super) struct Models {
    /// Each name with its label.
    admitted: HashMap<Arc<str>, Arc<str>>,
    /// Misra and Gries's summary of frequent items: a count here is never more than the true one.
    candidates: HashMap<Arc<str>, u64>,
}

impl Models {
    pub(super) fn label(&self, name: &Option<Arc<str>>) -> Option<Arc<str>> {
        // To Prometheus an empty value is no label, so it would be a second series of the same name.
        let name = name.as_deref().filter(|name| !name.is_empty())?;
        Some(self.admitted.get(name).map_or_else(|| OTHER.into(), Arc::clone))
    }

    fn is_admitted(&self, name: &str) -> bool {
        self.admitted.contains_key(name)
    }

    /// Counts a request that the server answered under this name, and says whether that won it a place.
    pub(super) fn count_answer(&mut self, name: &Arc<str>) -> bool {
        if self.is_admitted(name) || self.admitted.len() == MOST_NAMES {
            return false;
        }
        let needed = 1 << (self.admitted.len() + 1).saturating_sub(TAKEN_ON_SIGHT);
        let count = self.candidates.entry(Arc::clone(name)).or_default();
        *count += 1;
        if *count >= needed {
            self.candidates.remove(name);
            self.admitted.insert(Arc::clone(name), printable(name).into());
            return true;
        }
        if self.candidates.len() > MOST_CANDIDATES {
            self.candidates.retain(|_, count| {
                *count -= 1;
                *count > 0
            });
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn real_model_after_a_flood(requests: u32, junk: impl Fn(u32) -> u32) -> Models {
        let mut models = Models::default();
        for request in 0..requests {
            models.count_answer(&format!("junk-{}", junk(request)).into());
            if request > requests / 2 && request % 50 == 0 {
                models.count_answer(&"real".into());
            }
            assert!(models.candidates.len() <= MOST_CANDIDATES);
        }
        models
    }

    #[test]
    fn a_million_names_do_not_crowd_out_a_model_that_comes_after_them() {
        let models = real_model_after_a_flood(1_000_000, |request| request);
        assert!(models.is_admitted("real"));
        assert_eq!(models.admitted.len(), TAKEN_ON_SIGHT + 1);
    }

    #[test]
    fn repeating_the_junk_wins_only_a_few_more_places() {
        let models = real_model_after_a_flood(40_000, |request| request / 20);
        assert!(models.is_admitted("real"));
        assert_eq!(models.admitted.len(), TAKEN_ON_SIGHT + 5);
    }
}
