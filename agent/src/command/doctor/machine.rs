//! What the kernel and the drivers offer.

use super::{Finding, Verdict};
use crate::host;
use crate::probes::{CaptureMode, Probes};
use crate::target::cgroup;
use crate::uprobes::canary;

pub(super) fn examine() -> Vec<Finding> {
    let requirements = host::REQUIREMENTS.iter().map(|&(subject, check)| match check() {
        Ok(found) => Finding::works(subject, found),
        Err(error) => Finding::broken(subject, error),
    });
    let mut findings: Vec<_> = requirements.collect();
    if findings.iter().all(|finding| finding.verdict == Verdict::Works) {
        findings.extend(probes());
    }
    findings.push(match cgroup::mount_point() {
        Ok(folder) => Finding::works("--cgroup", format_args!("cgroup v2 is at {}", folder.display())),
        Err(error) => Finding::limited("--cgroup", error),
    });
    findings
}

fn probes() -> Vec<Finding> {
    let mut probes = match Probes::attach(CaptureMode::Syscalls, true) {
        Ok(probes) => probes,
        Err(error) => return vec![Finding::broken("probes", error)],
    };
    let uprobes = match canary::prove_return_probes_safe(&mut probes) {
        Ok(()) => Finding::works("uprobes", "they attach, and a process under seccomp survives a return probe"),
        Err(error) => Finding::limited("uprobes", format_args!("no --capture uprobes or --gpu uprobes: {error:#}")),
    };
    vec![Finding::works("probes", "they load, and the tracepoints attach"), uprobes]
}
