//! What the agent could see of one server.

use std::collections::BTreeMap;

use procfs::process::FDTarget;
use tokenprobe_analysis::Pid;

use super::{Finding, Verdict, cuda};
use crate::target::{self, listeners, proc, with_descendants};
use crate::tokenizer::{self, TokenizerArgs};
use crate::uprobes::tls::{Hooks, Unread};
use crate::uprobes::{Library, libc};

pub(super) fn examine(pid: u32, tokenizers: &TokenizerArgs) -> Vec<Finding> {
    let family = match target::process(pid).and_then(|pid| Ok(with_descendants(&[pid])?)) {
        Ok(family) => family,
        Err(error) => return vec![Finding::broken("process", error)],
    };
    if let Err(error) = Library::mapped_by(family[0]) {
        return vec![Finding::broken("process", format_args!("{error}: run as root, or with CAP_SYS_PTRACE"))];
    }
    let name = proc(family[0]).and_then(|process| process.stat()).map(|stat| stat.comm).unwrap_or_default();
    let libraries: Vec<_> = family.iter().flat_map(|&pid| Library::mapped_by(pid).unwrap_or_default()).collect();
    let mapped = |names| libraries.iter().find(|library| library.is_called(names));

    let mut findings = vec![Finding::works("process", format_args!("{name:?}, with {} descendants", family.len() - 1))];
    findings.push(listening(&family));
    findings.push(match mapped(libc::NAMES) {
        Some(libc) => Finding::works("--capture uprobes", format_args!("can probe {:?}", libc.path)),
        None => Finding::limited("--capture uprobes", "no libc is mapped: keep the default, --capture syscalls"),
    });
    findings.extend(tls(&libraries));
    findings.extend(cuda::server(&family));
    findings.extend(tokenizer::survey(tokenizers, &family).into_iter().map(|verdict| match verdict.is_whole {
        true => Finding::works("tokenizer", verdict.detail),
        false => Finding::limited("tokenizer", verdict.detail),
    }));
    if family.iter().any(|&pid| uses_io_uring(pid)) {
        findings.push(Finding::limited(
            "io_uring",
            "in use: sockets served through it are not seen; switch it off in the server",
        ));
    }
    findings
}

fn listening(family: &[Pid]) -> Finding {
    let ports: Vec<_> = listeners::of_processes(family.iter().copied()).iter().map(|it| it.port.to_string()).collect();
    if ports.is_empty() {
        Finding::limited("listening", "on no TCP port: wait for the server to start, or name its parent process")
    } else {
        Finding::works("listening", format_args!("on TCP port {}", ports.join(", ")))
    }
}

fn tls(libraries: &[Library]) -> Vec<Finding> {
    let files: BTreeMap<_, _> = libraries.iter().map(|library| (&library.path, library)).collect();
    let finding = |(path, file)| match Hooks::find(file) {
        Ok(hooks) => Some(Finding::works("TLS", format_args!("can probe {} in {path:?}", hooks?.library))),
        Err(error) => Some(Finding::limited("TLS", format_args!("cannot probe {path:?}: {error:#}"))),
    };
    let mut findings: Vec<_> = files.into_iter().filter_map(finding).collect();
    findings.dedup_by(|later, earlier| later.verdict == Verdict::Limited && earlier.verdict == Verdict::Limited);
    if findings.is_empty() {
        findings
            .push(Finding::limited("TLS", format_args!("if it serves TLS, that is not read: {}", Unread::NoSymbols)));
    }
    findings
}

fn uses_io_uring(pid: Pid) -> bool {
    let mut descriptors = proc(pid).and_then(|process| process.fd()).into_iter().flatten().flatten();
    descriptors.any(|descriptor| matches!(descriptor.target, FDTarget::AnonInode(name) if name.contains("io_uring")))
}
