//! Shrinks a JSON document of any length, as it passes, to one that is small enough to parse.
//!
//! Members with unwanted names are dropped, at any depth, and long strings are cut. Of what is dropped, only the quotes
//! and brackets are looked at; what is kept is left for `serde_json` to judge.

use std::mem;

use memchr::memchr2;

use crate::wire::Fault;

/// Room for the longest name that is exported, even if each of its bytes is written as an escape.
const MAX_STRING: usize = 2 << 10;
const MAX_KEPT: usize = 256 << 10;
const PLACEHOLDER: &[u8] = br#""_""#;
/// A surrogate pair, the longest spelling of one character.
const LONGEST_ESCAPE: usize = 12;

/// The names of the members to keep. After a name, `?` says that of a string or an array it is enough to know whether
/// it is empty: one that is not becomes a placeholder.
pub(in crate::wire) type Members = &'static [&'static str];

pub(in crate::wire) struct Skim {
    wanted: Members,
    kept: Vec<u8>,
    /// Open brackets, kept or not.
    depth: u64,
    /// The depth of the member that is being dropped.
    dropping: Option<u64>,
    /// The depth of a member with a `?`, and where its value begins, until that is seen to be empty or not.
    glimpse: Option<(u64, usize)>,
    string: Option<InString>,
    /// Where the latest kept string begins.
    string_start: usize,
    /// How much of `kept` is whole members of the outermost object.
    settled: usize,
}

#[derive(Clone, Copy)]
enum InString {
    Text,
    AfterBackslash,
}

impl Skim {
    pub(in crate::wire) fn new(wanted: Members) -> Self {
        Self {
            wanted,
            kept: Vec::new(),
            depth: 0,
            dropping: None,
            glimpse: None,
            string: None,
            string_start: 0,
            settled: 0,
        }
    }

    /// Whether a string of this length, as written and without its quotes, could be what is left of a longer one.
    pub(in crate::wire) fn may_have_cut(length: usize) -> bool {
        (MAX_STRING - LONGEST_ESCAPE - 1..MAX_STRING).contains(&length)
    }

    pub(in crate::wire) fn feed(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.kept.len() < MAX_KEPT {
            let used = match (self.string, self.dropping) {
                (Some(place), _) => self.read_string(place, bytes),
                (None, Some(depth)) => self.drop_value(depth, bytes),
                (None, None) => self.keep(bytes[0]),
            };
            bytes = &bytes[used..];
            self.end_glimpse();
        }
    }

    /// Whether the document's last bracket has not come.
    pub(in crate::wire) fn is_unfinished(&self) -> bool {
        self.depth > 0 || self.kept.is_empty()
    }

    pub(in crate::wire) fn buffered(&self) -> usize {
        self.kept.capacity()
    }

    pub(in crate::wire) fn take_document(&mut self) -> Result<Vec<u8>, Fault> {
        let kept = mem::take(&mut self.kept);
        if kept.len() < MAX_KEPT { Ok(kept) } else { Err(Fault::LimitExceeded) }
    }

    /// The members that were whole, for a document whose rest will not be seen.
    pub(in crate::wire) fn into_settled_members(mut self) -> Vec<u8> {
        self.kept.truncate(self.settled);
        self.kept.push(b'}');
        self.kept
    }

    fn keep(&mut self, byte: u8) -> usize {
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => return 1,
            b'"' => (self.string, self.string_start) = (Some(InString::Text), self.kept.len()),
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => {
                self.settle();
                self.depth = self.depth.saturating_sub(1);
            }
            b',' => self.settle(),
            b':' => {
                if let Some([b'"', name @ .., b'"']) = self.kept.get(self.string_start..)
                    && !self.wanted.iter().any(|wanted| wanted.as_bytes() == name)
                {
                    if !self.wanted.iter().any(|wanted| wanted.as_bytes().strip_suffix(b"?") == Some(name)) {
                        self.kept.truncate(self.string_start);
                        self.dropping = Some(self.depth);
                        return 1;
                    }
                    self.glimpse.get_or_insert((self.depth, self.kept.len() + 1));
                }
            }
            _ => {}
        }
        self.kept.push(byte);
        1
    }

    fn end_glimpse(&mut self) {
        let Some((depth, start)) = self.glimpse else { return };
        match self.kept.get(start..) {
            Some([] | [b'"' | b'[']) => return,
            Some([b'"', b'"', ..] | [b'[', b']', ..]) => {}
            Some([b'"' | b'[', ..]) => {
                self.kept.truncate(start);
                self.kept.extend_from_slice(PLACEHOLDER);
                if depth == 1 {
                    self.settled = self.kept.len();
                }
                // Dropping expects a comma before it, and takes the one after.
                self.kept.push(b',');
                self.dropping = Some(depth);
            }
            _ => {}
        }
        self.glimpse = None;
    }

    fn settle(&mut self) {
        if self.depth == 1 {
            self.settled = self.kept.len();
        }
    }

    fn drop_value(&mut self, member_depth: u64, bytes: &[u8]) -> usize {
        for (index, byte) in bytes.iter().enumerate() {
            match byte {
                b'"' => self.string = Some(InString::Text),
                b',' if self.depth == member_depth => self.dropping = None,
                b'}' | b']' if self.depth == member_depth => {
                    // The member was its object's last, so the comma before it goes too.
                    self.kept.pop_if(|last| *last == b',');
                    self.dropping = None;
                    return index;
                }
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth -= 1,
                _ => continue,
            }
            return index + 1;
        }
        bytes.len()
    }

    fn read_string(&mut self, place: InString, bytes: &[u8]) -> usize {
        let (used, next) = match place {
            InString::AfterBackslash => (1, Some(InString::Text)),
            InString::Text => match memchr2(b'"', b'\\', bytes) {
                None => (bytes.len(), Some(InString::Text)),
                Some(found) => (found + 1, (bytes[found] == b'\\').then_some(InString::AfterBackslash)),
            },
        };
        self.string = next;
        if self.dropping.is_none() {
            let text = &bytes[..used - usize::from(next.is_none())];
            let room = MAX_STRING - (self.kept.len() - self.string_start);
            self.kept.extend_from_slice(&text[..text.len().min(room)]);
            if next.is_none() {
                self.close_string();
            }
        }
        used
    }

    fn close_string(&mut self) {
        let was_cut = self.kept.len() - self.string_start == MAX_STRING;
        self.kept.push(b'"');
        if !was_cut {
            return;
        }
        // The cut may have fallen inside a character or an escape.
        for _ in 0..LONGEST_ESCAPE {
            if serde_json::from_slice::<String>(&self.kept[self.string_start..]).is_ok() {
                return;
            }
            self.kept.remove(self.kept.len() - 2);
        }
    }
}
