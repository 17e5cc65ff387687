//! A summary of a request's body, by which a prompt is recognised after a relay has wrapped it in another API.
//!
//! It counts the runs of one, two and three words into buckets. What two bodies share cancels out, however long it
//! is, so prompts that differ in one word are still told apart. No text is kept, and no sketch is exported.

const BUCKETS: usize = 1024;
/// How much of a body is read.
const MAX_BYTES: usize = 1 << 20;

pub(super) struct Sketch {
    /// They wrap: only their differences matter.
    counts: [u8; BUCKETS],
    bytes: usize,
    /// Hashes of the word that is being read, or zero, and of the runs of one and two words before it.
    word: u32,
    previous: [Option<u32>; 2],
    pending: Pending,
}

/// A character that takes more than one byte. Relays differ in what they escape, so it is decoded.
#[derive(Clone, Copy)]
enum Pending {
    Nothing,
    Backslash,
    Hex { code: u32, left: u8 },
    Utf8 { code: u32, left: u8 },
}

impl Sketch {
    pub(super) fn new() -> Self {
        Self { counts: [0; BUCKETS], bytes: 0, word: 0, previous: [None; 2], pending: Pending::Nothing }
    }

    pub(super) fn feed(&mut self, json: &[u8]) {
        let json = &json[..json.len().min(MAX_BYTES - self.bytes)];
        self.bytes += json.len();
        for &byte in json {
            self.pending = self.read(byte);
        }
    }

    /// About six for each word that is in only one of the two.
    pub(super) fn distance(&self, other: &Self) -> u32 {
        let apart = |(a, b): (&u8, &u8)| u32::from(a.wrapping_sub(*b).cast_signed().unsigned_abs());
        self.counts.iter().zip(&other.counts).map(apart).sum()
    }

    fn read(&mut self, byte: u8) -> Pending {
        let hex = || char::from(byte).to_digit(16).unwrap_or(0);
        let continuation = u32::from(byte & 0x3f);
        let code = match (self.pending, byte) {
            (Pending::Nothing, b'\\') => return Pending::Backslash,
            // Runs end with their string, so that an API's many options weigh little.
            (Pending::Nothing, b'"') => {
                self.end_word();
                self.previous = [None; 2];
                return Pending::Nothing;
            }
            (Pending::Nothing, ..0xc0) => byte.into(),
            (Pending::Nothing, _) => {
                let length = byte.leading_ones();
                return Pending::Utf8 { code: u32::from(byte) & (0x7f >> length), left: length as u8 - 1 };
            }
            (Pending::Backslash, b'u') => return Pending::Hex { code: 0, left: 4 },
            (Pending::Backslash, _) => b' '.into(),
            (Pending::Hex { code, left: 1 }, _) => code << 4 | hex(),
            (Pending::Hex { code, left }, _) => return Pending::Hex { code: code << 4 | hex(), left: left - 1 },
            (Pending::Utf8 { code, left: 1 }, _) => code << 6 | continuation,
            (Pending::Utf8 { code, left }, _) => {
                return Pending::Utf8 { code: code << 6 | continuation, left: left - 1 };
            }
        };
        self.add_character(code);
        Pending::Nothing
    }

    fn add_character(&mut self, code: u32) {
        match code {
            ..0x80 if matches!(code as u8, b'0'..=b'9' | b'A'..=b'Z' | b'_' | b'a'..=b'z') => {
                self.word = mix(self.word ^ code)
            }
            ..0x80 => self.end_word(),
            // A character and the second half of its surrogate pair have the same low ten bits.
            0xd800..0xdc00 => {}
            // Many scripts have no spaces, so each such character is a word.
            _ => {
                self.end_word();
                self.word = mix(0x400 | (code & 0x3ff));
                self.end_word();
            }
        }
    }

    fn end_word(&mut self) {
        if self.word == 0 {
            return;
        }
        let [two, three] = self.previous.map(|run| Some(mix(run?).wrapping_add(self.word)));
        for hash in [Some(self.word), two, three].into_iter().flatten() {
            let count = &mut self.counts[mix(hash) as usize % BUCKETS];
            *count = count.wrapping_add(1);
        }
        (self.previous, self.word) = ([Some(self.word), two], 0);
    }
}

fn mix(hash: u32) -> u32 {
    hash.wrapping_mul(0x9e37_79b1).rotate_left(15)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sketch(json: &str) -> Sketch {
        let mut sketch = Sketch::new();
        json.as_bytes().chunks(1).for_each(|byte| sketch.feed(byte));
        sketch
    }

    #[test]
    fn escapes_and_spacing_make_no_difference() {
        let plain = sketch(r#"{"prompt":"<é> 中文 🙂 a/b\nc"}"#);
        let escaped = sketch(r#"{ "prompt": "\u003c\u00e9\u003E \u4e2d\u6587 \ud83d\ude42 a\/b\u000ac" }"#);
        assert_eq!(plain.distance(&escaped), 0);
    }

    #[test]
    fn one_word_shows_in_a_long_prompt() {
        let filler: String = (0..20_000).map(|number| format!("word{number} ")).collect();
        let prompt = |word| sketch(&format!("{filler}{word} {filler}"));
        assert_eq!(prompt("cat").distance(&prompt("dog")), 12);
    }
}
