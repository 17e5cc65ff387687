//! What a running agent has recorded of a process's GPU work.

use tokenprobe_analysis::Event;
use tokenprobe_analysis::gpu::{Call, Function, GpuEvent, GpuEventKind};

use crate::{Agent, eventually};

pub fn events(recording: &str) -> impl Iterator<Item = GpuEvent> {
    let events = recording.lines().filter_map(|line| serde_json::from_str(line).ok());
    events.filter_map(|event| if let Event::Gpu(event) = event { Some(event) } else { None })
}

/// What the uprobes saw of one process.
pub fn calls(recording: &str, pid: u32) -> Vec<Call> {
    let own = events(recording).filter(|event| event.pid.0 == pid);
    own.filter_map(|event| if let GpuEventKind::Call(call) = event.kind { Some(call) } else { None }).collect()
}

pub fn functions(calls: &[Call]) -> Vec<Function> {
    calls.iter().map(|call| call.function).collect()
}

/// All GPU events so far, once one of them is `wanted`.
#[track_caller]
pub fn until(agent: &Agent, wanted: impl Fn(&GpuEventKind) -> bool) -> Vec<GpuEventKind> {
    eventually("a GPU event in the recording", || {
        let kinds: Vec<_> = events(&agent.recording()).map(|event| event.kind).collect();
        kinds.iter().any(&wanted).then_some(kinds)
    })
}

/// Waits until the agent has put its probes on the process's libcuda this many times.
#[track_caller]
pub fn until_probed(agent: &Agent, pid: u32, times: usize) {
    let said = |line: &&str| line.contains("probing") && line.ends_with(&format!(" in process {pid}"));
    eventually("probes on libcuda", || (agent.log().lines().filter(said).count() >= times).then_some(()));
}
