//! The instructions to probe in Go's `crypto/tls`.
//!
//! They come from the table that Go's runtime unwinds stacks with, which even a stripped program has. It tells how deep
//! a function's frame is at each instruction: the frame appears after the stack check, and is gone at each return.

use anyhow::{Context, Result};
use object::{Object, ObjectSection};

use super::pclntab::{Function, Table};
use crate::probes::Uprobe;
use crate::uprobes::Library;
use crate::uprobes::library::file_offset;

const TABLE_SECTIONS: [&str; 2] = [".gopclntab", ".data.rel.ro.gopclntab"];
const RETURN: &[u8] = if cfg!(target_arch = "x86_64") { &[0xc3] } else { &[0xc0, 0x03, 0x5f, 0xd6] };
/// With fewer, the wrong code could match by chance, and a probe in mid-instruction would corrupt the server.
const FEWEST_RETURNS: usize = 6;
const FUNCTION_ALIGNMENT: usize = 16;

/// Empty for a file that is not a Go program, or does no TLS.
pub(super) fn places(file: &Library) -> Result<Vec<(Uprobe, u64, u64)>> {
    let data = file.open()?;
    let Ok(elf) = object::File::parse(&data) else { return Ok(Vec::new()) };
    let Some(section) = TABLE_SECTIONS.iter().find_map(|name| elf.section_by_name(name)) else { return Ok(Vec::new()) };
    let table = Table::parse(section.data()?).context("its function table is not that of Go 1.18 or later")?;
    let functions = table.function("crypto/tls.(*Conn).Read").zip(table.function("crypto/tls.(*Conn).Write"));
    let Some((read, write)) = functions else { return Ok(Vec::new()) };

    let text = elf.section_by_name(".text").context("it has no code")?;
    let code = text.data()?;
    let start = start_of_go_code(code, [&read, &write]).context("its code does not match its function table")?;
    let returns = read.frameless.iter().filter(|&&place| is_return(code, start + place));
    let places = [(Uprobe::GoWriteEntered, write.framed)]
        .into_iter()
        .chain(returns.map(|&place| (Uprobe::GoReadReturning, place)))
        .chain([(Uprobe::GoReadEntered, read.framed)]);
    places
        .map(|(uprobe, place)| Some((uprobe, file_offset(&elf, text.address() + (start + place) as u64)?, 0)))
        .collect::<Option<_>>()
        .context("its function table points outside its code")
}

/// With cgo, C code comes first, and since Go 1.26 the table does not say how much. So this finds where the returns fit.
fn start_of_go_code(code: &[u8], functions: [&Function; 2]) -> Option<usize> {
    // A function's last frameless stretch may be its call to grow the stack.
    let certain = functions.map(|function| function.frameless.split_last().map_or(&[][..], |(_, rest)| rest)).concat();
    let mut starts = (0..code.len()).step_by(FUNCTION_ALIGNMENT).filter(|_| certain.len() >= FEWEST_RETURNS);
    starts.find(|start| certain.iter().all(|place| is_return(code, start + place)))
}

fn is_return(code: &[u8], place: usize) -> bool {
    code.get(place..).is_some_and(|code| code.starts_with(RETURN))
}
