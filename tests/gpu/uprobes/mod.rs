//! The real agent's uprobes on the libcuda double, in a process that does as it is told.

mod attaching;
mod calls;
mod sources;

use tokenprobe_analysis::gpu::{Call, Function};
use tokenprobe_tests::Agent;
use tokenprobe_tests::cuda::recorded::{self, functions, until_probed};
use tokenprobe_tests::cuda::{Doubles, Host};

/// A host that has loaded libcuda and called `cuInit`, with no shim.
fn running(doubles: &Doubles) -> Host {
    let mut host = Host::start(|command| command);
    start_cuda(&mut host, doubles);
    host
}

fn start_cuda(host: &mut Host, doubles: &Doubles) {
    host.load(&doubles.libcuda());
    assert_eq!(host.ask("init"), 0);
}

fn agent_for(host: &Host) -> Agent {
    Agent::start(["--gpu", "uprobes", "--pid", &host.process.id().to_string()])
}

/// Stops the agent, so that what is missing is known to be missing.
fn all_calls(agent: Agent, pid: u32) -> Vec<Call> {
    recorded::calls(&agent.stop().recording, pid)
}

/// Copies are told apart by their size.
fn copy_of(bytes: u64) -> Function {
    Function::CopyToHostAsync { bytes, stream: 0 }
}
