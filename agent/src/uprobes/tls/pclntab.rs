//! As much of a Go program's function table as tells where a function has its frame. The file is not trusted.

/// Those of Go 1.18 and of Go 1.20.
const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];
/// Far more changes of frame depth than any function has.
const MAX_STRETCHES: usize = 1024;

pub(super) struct Table<'a> {
    functions: usize,
    /// Every instruction's length is a multiple of this.
    quantum: usize,
    names: &'a [u8],
    programs: &'a [u8],
    /// A pair of offsets for each function, and then the records that the second ones point to.
    index: &'a [u8],
}

/// Places are counted from the start of the program's Go code.
pub(super) struct Function {
    /// The first instruction that runs with a frame.
    pub(super) framed: usize,
    /// Where each later stretch with no frame begins.
    pub(super) frameless: Vec<usize>,
}

impl<'a> Table<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let word = |number: usize| Some(usize::from_ne_bytes(*bytes.get(8 + 8 * number..)?.first_chunk()?));
        let part = |number| bytes.get(word(number)?..);
        let &[quantum, 8] = bytes.get(6..8)? else { return None };
        MAGICS.contains(&(half_word(bytes, 0)? as u32)).then_some(())?;
        Some(Self {
            functions: word(0)?,
            quantum: quantum.into(),
            names: part(3)?,
            programs: part(6)?,
            index: part(7)?,
        })
    }

    pub(super) fn function(&self, name: &str) -> Option<Function> {
        let is_it = |record: &&[u8]| {
            let rest = half_word(record, 1).and_then(|at| self.names.get(at..)?.strip_prefix(name.as_bytes()));
            rest.is_some_and(|rest| rest.first() == Some(&0))
        };
        let mut records =
            (0..self.functions).map_while(|number| self.index.get(half_word(self.index, 2 * number + 1)?..));
        let record = records.find(is_it)?;

        // Pairs of varints: the change in depth, zigzagged, and for how long the new depth holds.
        let mut program = self.programs.get(half_word(record, 4)?..)?;
        let (mut place, mut depth) = (half_word(record, 0)?, -1_i64);
        let (mut framed, mut frameless) = (None, Vec::new());
        for _ in 0..MAX_STRETCHES {
            let change = i64::from(varint(&mut program)?);
            if change == 0 {
                return Some(Function { framed: framed?, frameless });
            }
            depth += -(change & 1) ^ (change >> 1);
            match (depth, framed) {
                (0, Some(_)) => frameless.push(place),
                (1.., None) => framed = Some(place),
                _ => {}
            }
            place += varint(&mut program)? as usize * self.quantum;
        }
        None
    }
}

fn half_word(bytes: &[u8], number: usize) -> Option<usize> {
    Some(u32::from_ne_bytes(*bytes.get(4 * number..)?.first_chunk()?) as usize)
}

fn varint(bytes: &mut &[u8]) -> Option<u32> {
    let number = bytes.split_off(..=bytes.iter().take(5).position(|byte| *byte < 0x80)?)?;
    Some(number.iter().rev().fold(0, |value, byte| value << 7 | u32::from(byte & 0x7f)))
}
