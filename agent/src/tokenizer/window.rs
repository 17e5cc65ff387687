//! Counts a text of any length as if it were tokenised whole, while holding only a stretch of it.
//!
//! Where a token begins depends on the text on both sides, so each stretch is tokenised with a margin that is not
//! counted: on the left text that was counted before, on the right text that will be counted next.

use std::collections::VecDeque;

/// In bytes: more than any word, and than all but a few tokens of white space.
const MARGIN: usize = 128;
/// The least that is worth tokenising before the text has ended, about 120 tokens.
const LEAST: usize = 4 * MARGIN;
/// The most that is tokenised at once, since that takes a hundred times its size.
pub(super) const MOST: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Window {
    text: String,
    /// The length of the left margin.
    counted: usize,
    /// The token events whose tokens are not all known.
    events: VecDeque<Event>,
    /// Those found so far in the first of `events`.
    begun: u32,
    in_text: u64,
    /// Tokens that had an event with no text, and whose text has not caught up. Some never have any.
    ahead: u32,
}

struct Event {
    end: usize,
    is_textless: bool,
}

/// The front of a window, out to be tokenised.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    length: usize,
    is_last: bool,
}

impl Window {
    pub(super) fn push(&mut self, text: &str) {
        self.text.push_str(text);
    }

    /// A token event ends here.
    pub(super) fn mark(&mut self, is_textless: bool) {
        self.events.push_back(Event { end: self.text.len(), is_textless });
    }

    /// The next stretch to tokenise, if one is due.
    pub(super) fn next(&self, has_ended: bool) -> Option<(Stretch, &str)> {
        let is_due = if has_ended { !self.is_counted() } else { self.text.len() - self.counted >= LEAST };
        let length = self.text.floor_char_boundary(MOST);
        is_due.then(|| (Stretch { length, is_last: has_ended && length == self.text.len() }, &self.text[..length]))
    }

    /// Takes where the stretch's tokens start, in order. Gives the tokens of each event that is now wholly counted.
    pub(super) fn settle(&mut self, stretch: Stretch, starts: &[usize]) -> Vec<u32> {
        let until = if stretch.is_last { stretch.length } else { stretch.length - MARGIN };
        let before = |position| starts.partition_point(|&start| start < position);
        let mut told = Vec::new();
        let mut next = before(self.counted);
        self.in_text += before(until).saturating_sub(next) as u64;
        loop {
            let event = self.events.pop_front_if(|event| event.end <= until);
            let end = before(event.as_ref().map_or(until, |event| event.end)).max(next);
            self.begun = self.begun.saturating_add((end - next) as u32);
            next = end;
            let Some(event) = event else { break };
            told.push(self.tokens_of(&event));
        }

        // The next stretch opens where a token does, so that a long run of one character is cut as it was before.
        let margin = until.saturating_sub(MARGIN);
        let opening = starts[..before(margin + 1)].last().copied().filter(|start| start + MARGIN >= margin);
        let dropped = self.text.floor_char_boundary(opening.unwrap_or(margin));
        self.text = self.text[dropped..].to_owned();
        self.counted = until - dropped;
        self.events.iter_mut().for_each(|event| event.end -= dropped);
        told
    }

    fn tokens_of(&mut self, event: &Event) -> u32 {
        let begun = std::mem::take(&mut self.begun);
        if !event.is_textless && self.ahead == 0 {
            return begun;
        }
        // This server sends an event for every step, with or without its text.
        let tokens = begun.saturating_sub(self.ahead).max(1);
        self.ahead = self.ahead.saturating_add(tokens) - begun;
        tokens
    }

    pub(super) fn is_counted(&self) -> bool {
        self.counted == self.text.len() && self.events.is_empty()
    }

    pub(super) fn tokens(&self) -> u64 {
        self.in_text + u64::from(self.ahead)
    }

    pub(super) fn buffered(&self) -> usize {
        // The tracker holds each event's gap for as long, in about twice the room.
        size_of::<Self>() + self.text.capacity() + 3 * size_of::<Event>() * self.events.capacity()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Cuts each word and each run of spaces into threes, and a character of several bytes into a token for each.
    fn starts(text: &str) -> Vec<usize> {
        let (mut starts, mut run, mut previous) = (Vec::new(), 0, None);
        for (at, character) in text.char_indices() {
            let kind = character.is_ascii().then_some(character == ' ');
            run = if kind.is_some() && kind == previous { run + 1 } else { 0 };
            previous = kind;
            starts.extend(std::iter::repeat_n(at, if run % 3 == 0 { character.len_utf8() } else { 0 }));
        }
        starts
    }

    /// Gives the tokens of each event and of all, and the most that was held.
    fn count(events: &[&str]) -> (Vec<u32>, u64, usize) {
        let (mut window, mut told, mut held) = (Window::default(), Vec::new(), 0);
        for (index, text) in events.iter().enumerate() {
            window.push(text);
            window.mark(text.is_empty());
            held = held.max(window.text.len());
            while let Some((stretch, text)) = window.next(index + 1 == events.len()) {
                told.extend(window.settle(stretch, &starts(text)));
            }
        }
        assert!(window.is_counted());
        (told, window.tokens(), held)
    }

    #[test]
    fn any_split_of_a_text_counts_as_the_whole_text_does_and_little_of_it_is_held() {
        let mut random = SmallRng::seed_from_u64(4);
        let (run, long) = (" ".repeat(700), "x".repeat(MOST + 5));
        for longest in [700, long.len()] {
            let pieces = ["a", "bc", " ", "defg", "😀", "界 ", " hi", &run, &long];
            let pick = |piece: &&str| if piece.len() > longest { 0 } else { 1 + 200 * u32::from(piece.len() < 9) };
            for _ in 0..10 {
                let length = random.random_range(1..3000);
                let events: Vec<_> = (0..length).map(|_| *pieces.choose_weighted(&mut random, pick).unwrap()).collect();
                let (whole, mut end, mut seen) = (starts(&events.concat()), 0, 0);
                let expected = events.iter().map(|text| {
                    end += text.len();
                    let before = std::mem::replace(&mut seen, whole.partition_point(|&start| start < end));
                    (seen - before) as u32
                });
                let (told, tokens, held) = count(&events);
                assert_eq!((told, tokens), (expected.collect(), whole.len() as u64));
                assert!(held < longest + LEAST + 2 * MARGIN + 4, "{held}");
            }
        }
    }

    #[test]
    fn a_token_that_had_an_event_before_its_text_is_counted_once() {
        let (told, tokens, _) = count(&["abc", "", "", "界", "abc"]);
        assert_eq!((told, tokens), (vec![1, 1, 1, 1, 1], 5));
    }

    #[test]
    fn text_held_back_for_a_stop_string_leaves_one_token_to_each_event() {
        let (told, tokens, _) = count(&["", "", "ab", "c", "def", "ghijklmno"]);
        assert_eq!((told, tokens), (vec![1; 6], 6));
    }

    #[test]
    fn tokens_that_never_get_text_are_counted() {
        assert_eq!(count(&["abc", "", ""]).1, 3);
    }
}
